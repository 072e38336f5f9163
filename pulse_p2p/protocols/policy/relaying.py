"""The limits of a bootstrap node's relay and of hole punching, which the core must plan around."""

from collections.abc import Iterable

RELAY_BYTES_PER_S = 2 << 20  # over all circuits: at most 5.5 TB a month
RELAY_CIRCUITS = 256  # a hole punch needs one for a few seconds, and a relayed link keeps it

PUNCH_ROUND_S = 5.0  # three SYNs, then a handshake
PUNCH_S = 2 * PUNCH_ROUND_S  # nearly every punch that works does so in its first round


def has_relay(addresses: Iterable[str]) -> bool:
    """Whether these are the addresses of a node that has found itself to be behind NAT."""
    return any("/p2p-circuit/" in address for address in addresses)
