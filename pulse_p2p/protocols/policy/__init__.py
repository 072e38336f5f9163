"""Rules that the core, the store and the simulator share: what to make, keep and fetch.

What to make    `chunking`, `segments`, `rebase` for bases, and `strides` for spans
What to keep    `inventory` says what a node has, and `retention` what it may delete
What to fetch   `routes` to a version, at the run's `pace`, from peers or `mirrors`
How to send     the `governor` paces the uplink, and `flows` says how many lanes loss calls for
Whom to serve   `subnets` shares out places, `bucket` limits rates, and `relaying` limits a relay
"""
