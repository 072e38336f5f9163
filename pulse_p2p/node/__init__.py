"""The trio driver of the core: it carries out actions on real sockets and disks.

`node` wires the parts together, `links` carries out the network's actions, and `storage` the
disk's. What to fetch, send, keep and sync is decided in `protocols/`. This folder chooses only how
that is done: what runs in a thread, what waits in memory, and how often to poll or save.
"""
