"""The lab: real nodes on a scenario's links. sim/README.md is its manual.

`setup` says which hosts a scenario gives, and `network` and `delay` wire them up in `namespaces`.
Then `pulse` delivers the `trainer`'s patches and `torrent` the same bytes, timed by `stopwatch`,
and `report` compares them. `programs` holds what runs inside the namespaces beside the nodes.
`grpo` is a second command, which trains with TRL on rollouts from such nodes. `whole_path`
is a third, which times a version from `publish()` to a reply.
"""
