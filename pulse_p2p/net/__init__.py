"""The libp2p host, behind an interface that speaks only bytes and strings."""
