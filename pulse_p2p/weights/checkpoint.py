"""Read a checkpoint on disk: a Hugging Face folder, or one safetensors file."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from pulse_p2p.common.disk import Handle
from pulse_p2p.errors import BadInput, Damaged, Incomplete
from pulse_p2p.weights import shard
from pulse_p2p.weights.files import (
    SHARD_MAP_SUFFIX,
    check_files,
    folder_of,
    is_data,
    is_shard,
    json_object,
    read_small,
    refuse_lfs_pointer,
)
from pulse_p2p.weights.parts import SINGLE, layout_name, place_tensors
from pulse_p2p.weights.selection import (
    CONVERT,
    choose_files,
    is_companion,
    list_folder,
    refuse_other_format,
)
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import Block, BlockRef, Layout

_PICKLES = (b"PK\x03\x04", b"\x80\x02")  # how torch.save starts a file, now and formerly


class Checkpoint(Snapshot):
    """The model in `path`, with its config and tokenizer.

    Everything else is listed in `skipped`, unless it matches a pattern in `include`. `whole` takes
    every file, which is for folders that we wrote ourselves, and `only` takes just the files named.
    """

    def __init__(
        self,
        path: Path,
        include: Sequence[str] = (),
        *,
        whole: bool = False,
        only: Sequence[str] = (),
    ) -> None:
        if not path.exists():
            raise Incomplete(f"{path} does not exist")
        self.path = path
        self.is_file = not path.is_dir()
        self.skipped: list[str] = []
        if self.is_file:
            if _is_special(path):
                raise BadInput(f"{path} is neither a file nor a folder")
            sources = {path.name if is_shard(path.name) and is_data(path.name) else SINGLE: path}
        elif whole:
            sources = {p.relative_to(path).as_posix(): p for p in path.rglob("*") if p.is_file()}
        else:
            sources = {name: path / name for name in only or self._choose(include)}
        self._stamps = {source: _stamp(source) for source in sources.values()}
        if gone := [source for source, stamp in self._stamps.items() if stamp is None]:
            raise Incomplete(f"{gone[0]} is missing")
        self._shards = {name: Handle(sources[name]) for name in sources if is_shard(name)}
        self.files = {
            name: _read_header(self._shards[name]) if is_shard(name) else read_small(source)
            for name, source in sorted(sources.items())
        }
        check_files(self.files)
        self._places = place_tensors(self.files)
        self.layout = Layout(self._places)
        self._check_sizes()
        self._check_shard_maps()

    def read(self, block: BlockRef) -> Block:
        name, offset = self._places[block.tensor]
        return self._shards[name].read_array(offset + block.offset, block.size_bytes)

    def check_unchanged(self) -> None:
        for source, stamp in self._stamps.items():
            if _stamp(source) != stamp:
                raise Incomplete(f"{source} changed while it was being read; try again")

    def _choose(self, include: Sequence[str]) -> list[str]:
        """The files to take. The others go in `skipped`, where an unused subfolder is one entry."""

        def tensor_names(name: str) -> Iterator[str]:
            if not (path := self.path / name).exists():
                raise Incomplete(f"{path} is missing")
            return (t.name for t in shard.parse_header(_read_header(Handle(path)), str(path)))

        names = sorted(list_folder(self.path))
        files = [name for name in names if not _is_special(self.path / name)]
        chosen = choose_files(self.path, files, include, tensor_names)
        used = {str(folder) for name in chosen for folder in PurePosixPath(name).parents}
        others = set(names).difference(chosen, used)
        self.skipped = sorted(name for name in others if str(PurePosixPath(name).parent) in used)
        return chosen

    def _check_sizes(self) -> None:
        sizes = {name: len(self.files[name]) for name in self._shards}
        for tensor, (name, _) in self._places.items():
            sizes[name] += tensor.size_bytes
        for name, file in self._shards.items():
            found = f"it has {file.size_bytes:,} bytes, and its header says {sizes[name]:,}"
            if file.size_bytes < sizes[name]:
                raise Incomplete(f"{file.path} is cut short: {found}")
            if file.size_bytes > sizes[name]:
                raise Damaged(f"{file.path} is too long: {found}")

    def _check_shard_maps(self) -> None:
        """Notice missing tensors, as when a folder mixes the shards of two different saves."""
        held = {tensor.name for tensor in self.layout.tensors}
        for source in (name for name in self.files if name.endswith(SHARD_MAP_SUFFIX)):
            for name, path in json_object(self.files[source], source)["weight_map"].items():
                if layout_name(folder_of(source) + path, name, held) not in held:
                    raise Incomplete(f"{self.path / source} lists {name!r}, which no shard holds")


def _is_special(path: Path) -> bool:
    """A folder, pipe or device. A broken link is not: it is a file that is missing."""
    return path.exists() and not path.is_file()


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_header(file: Handle) -> bytes:
    start = file.read(0, min(file.size_bytes, 32))
    refuse_lfs_pointer(file.path, start)
    if len(start) >= shard.LENGTH_BYTES:
        length = int.from_bytes(start[: shard.LENGTH_BYTES], "little")
        if length > shard.MAX_HEADER_BYTES:
            refuse_other_format(file.path, [file.path.name])
            hint = f"; it looks like a pickle, so {CONVERT}" if start.startswith(_PICKLES) else ""
            raise BadInput(f"{file.path} is not a safetensors file{hint}")
        if file.size_bytes >= shard.LENGTH_BYTES + length:
            return file.read(0, shard.LENGTH_BYTES + length)
    raise Incomplete(f"{file.path} is cut short within its header")


def read_companions(folder: Path) -> dict[str, bytes]:
    """A folder's config, tokenizer and the like, whether or not it has weights."""
    names = sorted(filter(is_companion, list_folder(folder)))
    return {name: read_small(folder / name) for name in names if (folder / name).is_file()}
