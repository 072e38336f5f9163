"""The simulator: the node's own core, driven by SimPy over modelled links.

A `scenario` names the conditions, and `population` draws the nodes from it. `link` models TCP, and
`network` what lies between nodes. `node` drives the core, with a modelled `disk`, and `swarm` runs
them all on a `run` without weights. `results` sums that up beside the `baselines`; `study` repeats
it over seeds and sweeps, for `tables`, `verdicts` and `report`. `chaos` makes random scenarios, and
`work` simulates a gateway and its volunteers.
"""
