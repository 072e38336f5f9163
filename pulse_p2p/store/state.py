"""What a home remembers besides its records, as typed keys into its index.

    index.get(KEEP_ALL)                         # a bool
    index.set(KEEP_ALL(True), MAX_DISK(None))   # in one transaction

A key that only one module uses is defined in that module. Names and types are a stored format.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

import msgspec

T = TypeVar("T")


class Change(NamedTuple):
    name: str
    value: object


@dataclass(frozen=True)
class Key(Generic[T]):
    name: str
    kind: object  # the type `T`, against which a stored value is checked
    default: T

    def __call__(self, value: T) -> Change:
        return Change(self.name, value)

    def decode(self, stored: bytes) -> T:
        return cast(T, msgspec.json.decode(stored, type=self.kind))


class Usage(msgspec.Struct, frozen=True):
    given_bytes: int = 0
    taken_bytes: int = 0
    month: str = ""
    month_bytes: int = 0


# The run.
RUN = Key[str | None]("run", str | None, None)
LOWEST_EPOCH = Key("lowest_epoch", int, 0)
PRIVATE = Key("private", bool, False)
BOOTSTRAP = Key[list[str]]("bootstrap", list[str], [])
INVITED_MIRRORS = Key[tuple[str, ...]]("invited_mirrors", tuple[str, ...], ())
STARTING = Key("starting", bool, False)  # `init` has begun, so it may be run again
SIGNS = Key[str | None]("signs", str | None, None)  # the hash of the epoch that this home started
GUEST_LIST = Key[bytes | None]("guest_list", bytes | None, None)  # the signed record
TICKET = Key[bytes | None]("ticket", bytes | None, None)  # the seed from a named invite
COMMON_TICKET = Key[bytes | None]("common_ticket", bytes | None, None)  # from a plain invite

# What to keep.
KEEP_ALL = Key("keep_all", bool, False)
MAX_DISK = Key[int | None]("max_disk", int | None, None)
IN_DEMAND = Key[int | None]("in_demand", int | None, None)  # a base that a peer is downloading

# A volunteer's limits and name, which last until they are changed.
MAX_UP = Key[float | None]("max_up", float | None, None)  # bytes a second
MAX_DOWN = Key[float | None]("max_down", float | None, None)
MONTHLY_DATA = Key[int | None]("monthly_data", int | None, None)  # bytes, up and down together
MAX_MEMORY = Key[int | None]("max_memory", int | None, None)  # the built-in server's
UPLOAD = Key("upload", bool, True)
YIELDS = Key("yields", bool, True)
REPORT = Key("report", bool, True)
USE_ORIGIN = Key[bool | None]("use_origin", bool | None, None)
NAME = Key("name", str, "")

# What a node needs at its next start.
PORT = Key("port", int, 0)
ADDRESSES = Key[list[str]]("addresses", list[str], [])
PEERS = Key[list[tuple[list[str], str, int]]]("peers", list[tuple[list[str], str, int]], [])
USAGE = Key("usage", Usage, Usage())

# What the server, engine or folder beside the node is doing.
EVERY = Key[int | None]("every", int | None, None)  # the node's --every, which it should obey too
SERVED = Key[int | None]("served", int | None, None)
SERVING_ERROR = Key[str | None]("serving_error", str | None, None)
