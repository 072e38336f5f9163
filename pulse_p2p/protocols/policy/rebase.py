"""When the publisher marks a base: once replaying the chain costs a joiner as much as the base."""

from pulse_p2p.protocols.records.signed import Manifest

_LINK_BYTES_PER_S = 50e6 / 8  # a home downlink
_APPLY_BYTES_PER_S = 4e9  # each patch scans the model
_MIN_CHAIN = 32  # dense patches must not make every node rewrite the model at each step
MAX_CHAIN = 512  # a checkout holds the footer of each patch of its chain in memory


def base_is_due(head: Manifest, every: int | None = None) -> bool:
    """Whether the version after `head` should be a base. `every` overrides the estimate."""
    length = head.version + 1 - head.base_version
    if every:
        return length >= every
    chain_s = head.chain_bytes / _LINK_BYTES_PER_S + length * head.model_bytes / _APPLY_BYTES_PER_S
    base_s = head.base_bytes / _LINK_BYTES_PER_S
    return length >= MAX_CHAIN or (length >= _MIN_CHAIN and chain_s >= base_s)
