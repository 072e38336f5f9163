"""Which records and which peers to believe.

The `ledger` judges epochs and manifests. `proofs` shows that a peer has the invite, and `guestlist`
has the rules of named invites. The `directory` knows the gateway, and `mirror_urls` the mirrors.
"""
