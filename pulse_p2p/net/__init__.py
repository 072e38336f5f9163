"""The libp2p host. The rest of pulse-p2p sees only host.py, link.py, bundle.py and meter.py.

From the wire up: tcp.py (or proxy.py, or circuits.py) gives a pipe of bytes, security.py encrypts
it, yamux.py splits it into streams, and connection.py serves those. switch.py keeps one connection
for each peer. Links, gossip, relaying and hole punching are protocols on its streams. On a lossy
path a link also gets lanes, which lanes.py opens as further connections.
Gossip and channels pass only once the peer is admitted, which connection.py enforces.

Where a file replaces a part of py-libp2p, tests/net/test_stock_defects.py shows why.
"""
