"""The simulator: the production scheduler, driven by SimPy over modelled links.

A `scenario` names the conditions, and `population` draws the nodes from it. `link` models TCP,
`node` is the scheduler's driver, and `swarm` runs them all. `results` sums up a run beside the
`baselines`; `study` repeats it over seeds and sweeps, for `tables` and `report`.
"""
