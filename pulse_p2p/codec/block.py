"""Records: what turns one block into its next version."""

import numpy as np

from pulse_p2p.codec import planes
from pulse_p2p.codec.planes import Bytes
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import Dtype

DENSE, XOR = 0, 1


def encode_block(old: Bytes | None, new: Bytes, dtype: Dtype) -> bytes:
    """The record that turns `old` into `new`: empty if they are equal, dense if `old` is None."""
    if old is None:
        return bytes([DENSE]) + planes.encode(new, dtype)
    if np.array_equal(old, new):
        return b""
    return bytes([XOR]) + planes.encode(old ^ new, dtype)


def apply_record(block: Bytes, record: bytes | memoryview, dtype: Dtype) -> None:
    """Turn `block` into its next version, in place. After `Damaged` its contents are undefined."""
    if not record:
        return
    if record[0] > XOR:
        raise Damaged("a record has an unknown mode")
    decoded = planes.decode(memoryview(record)[1:], block.size)
    block[:] = decoded if is_dense(record) else block ^ decoded


def is_dense(record: bytes | memoryview) -> bool:
    """Whether the record ignores the old block. Its first byte is enough."""
    return len(record) > 0 and record[0] == DENSE


def mode_name(record: bytes | memoryview) -> str:
    """The record's mode, for people. Its first byte is enough."""
    return "same" if not record else "dense" if is_dense(record) else "difference"
