"""The messages that schedulers exchange. Their tags are 16 to 31."""

import msgspec


class _Message(msgspec.Struct, frozen=True, array_like=True):
    item: bytes


class Have(_Message, frozen=True, tag=16):
    indices: tuple[int, ...]


class Request(_Message, frozen=True, tag=17):
    indices: tuple[int, ...]


TransferMessage = Have | Request
