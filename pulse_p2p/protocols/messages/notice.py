"""The one message by which nodes tell each other where the run's gateway is."""

from typing import Annotated

import msgspec

NOTICE_PROTOCOL = "/pulse-p2p/notice/1.0.0"

_Signed = Annotated[bytes, msgspec.Meta(max_length=10_000)]


class Tell(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """The newest grant and notice that the sender knows. Both ends of a stream send one.

    `told_by_ip` is the outermost IP that the notice has passed. None means that it has passed none.
    """

    grant: _Signed | None = None
    notice: _Signed | None = None
    told_by_ip: Annotated[str, msgspec.Meta(max_length=64)] | None = None
