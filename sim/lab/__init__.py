"""The lab: real nodes on a scenario's links. sim/README.md is its manual.

`setup` says which hosts a scenario gives. `network`, `shaping` and `delay` wire them up in
`namespaces`. Then `pulse` delivers the `trainer`'s patches and `torrent` the same bytes, timed by
`stopwatch`, and `report` compares them. `programs` holds what runs inside beside the nodes.

The other commands are:

single_flows, grid, forecast    the simulator beside the kernel, real nodes and a real gateway
far_seed, household             one lossy path, and what a node does to its home's other traffic
grpo                            training with TRL on rollouts from such nodes
whole_path                      a version's time from `publish()` to a reply
"""
