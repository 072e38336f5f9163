"""Turn a finished file into a blob: describe its chunks, and move it into a home."""

from collections.abc import Callable
from pathlib import Path

from pulse_p2p.common.disk import Handle, install
from pulse_p2p.common.formats import digest_of
from pulse_p2p.protocols.policy.chunking import chunk_bytes_for
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.store.home import Home


def metainfo_of(
    path: Path, chunking: Callable[[int], int] = chunk_bytes_for, kind: type[Metainfo] = Metainfo
) -> Metainfo:
    """A list of hashes that becomes a blob itself is written beside `path`."""
    file = Handle(path)
    size_bytes = file.size_bytes
    chunk_bytes = chunking(size_bytes)
    starts = range(0, size_bytes, chunk_bytes)
    digests = b"".join(digest_of(file.read(s, min(chunk_bytes, size_bytes - s))) for s in starts)
    if kind.lists_inline(len(starts)):
        return kind(size_bytes, chunk_bytes, digests)
    Handle(_list_of(path), write=True).write(0, digests)
    return kind(size_bytes, chunk_bytes, metainfo_of(_list_of(path)))


def install_blob(home: Home, path: Path, metainfo: Metainfo) -> Metainfo:
    """Move a file and its lists of hashes into place, durably. The caller updates the index."""
    for layer in reversed(metainfo.layers()):
        install(path, home.item_path(layer.item))
        path = _list_of(path)
    return metainfo


def _list_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-list")
