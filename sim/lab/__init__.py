"""The lab: real nodes on a scenario's links. docs/lab.md is its manual.

`setup` says which hosts a scenario gives, and `network` wires them up in `namespaces`. Then `pulse`
and `torrent` each deliver the same patches, timed by `stopwatch`, and `report` compares them.
`programs` holds what runs inside the namespaces beside the nodes.
"""
