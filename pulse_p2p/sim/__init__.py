"""The simulator: the node's own core and the gateway's own dispatcher, driven by SimPy.

The conditions
    scenario, quantities    a scenario's file, and its units
    lines, patterns         a home's line, and how it changes over time
    training                the trainer's appetite, the rollouts and the volunteers' machines
    population              the nodes that a scenario and a seed give

The links
    port, link, congestion  a line's queues, TCP between two of them, and TCP's windows
    household, network      a home's other traffic, and what lies between nodes

Delivery
    node, disk              the core's driver
    run, drafts, swarm      a run without weights, and all its nodes

Training
    volunteers, gateway     the dispatcher's driver
    client, work            the client's pacing, and the forecast of a whole run

The answers
    results, baselines      one run summed up, beside other ways to deliver
    study                   runs over seeds, sweeps and searches
    verdicts, tables, report
"""
