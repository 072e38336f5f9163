"""Read a checkpoint on disk: a Hugging Face folder, or one safetensors file."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from pulse_p2p.disk import Handle
from pulse_p2p.errors import BadInput, Damaged, Incomplete
from pulse_p2p.weights import shard
from pulse_p2p.weights.files import (
    INDEX_SUFFIX,
    MAX_FILES_BYTES,
    check_files,
    indexed_shards,
    is_data,
    is_shard,
    json_object,
    place_tensors,
)
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import Block, BlockRef, Layout

_SINGLE = f"model{shard.SUFFIX}"
_ADAPTER = f"adapter_model{shard.SUFFIX}"
_ADAPTER_CONFIG = "adapter_config.json"
_TRAINER_STATE = "trainer_state.json"
_TEMPLATES = "additional_chat_templates"  # the one subfolder that transformers saves
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5,6})\.safetensors")
_LFS_POINTER = b"version "
_PICKLES = (b"PK\x03\x04", b"\x80\x02")  # how torch.save starts a file, now and formerly
_CONVERT = "load it with from_pretrained() and call save_pretrained(), which writes safetensors"


class Checkpoint(Snapshot):
    """What transformers would load from `path`, with its config and tokenizer.

    Everything else is listed in `skipped`, unless it matches a pattern in `include`.
    """

    def __init__(self, path: Path, include: Sequence[str] = ()) -> None:
        if not path.exists():
            raise Incomplete(f"{path} does not exist")
        self.path = path
        self.is_file = not path.is_dir()
        self.skipped: list[str] = []
        if self.is_file:
            if _is_special(path):
                raise BadInput(f"{path} is neither a file nor a folder")
            sources = {path.name if is_shard(path.name) and is_data(path.name) else _SINGLE: path}
        else:
            names = _list(path)
            files = [name for name in names if not _is_special(path / name)]
            sources = {name: path / name for name in choose_files(path, files, include)}
            self.skipped = [name for name in names if name not in sources]
        self._stamps = {source: _stamp(source) for source in sources.values()}
        if gone := [source for source, stamp in self._stamps.items() if stamp is None]:
            raise Incomplete(f"{gone[0]} is missing")
        self._shards = {name: Handle(sources[name]) for name in sources if is_shard(name)}
        self.files = {
            name: _read_header(self._shards[name]) if is_shard(name) else _read_small(source)
            for name, source in sorted(sources.items())
        }
        check_files(self.files)
        self._places = place_tensors(self.files)
        self.layout = Layout(self._places)
        self._check_sizes()
        self._check_index()

    def read(self, block: BlockRef) -> Block:
        name, offset = self._places[block.tensor]
        return self._shards[name].read_array(offset + block.offset, block.size_bytes)

    def check_unchanged(self) -> None:
        for source, stamp in self._stamps.items():
            if _stamp(source) != stamp:
                raise Incomplete(f"{source} changed while it was being read; try again")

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

    def _check_index(self) -> None:
        """Shards of two different saves can have the same names, and leave tensors out."""
        held = {tensor.name for tensor in self.layout.tensors}
        for name, content in self.files.items():
            if name.endswith(INDEX_SUFFIX) and (
                missing := json_object(content, name)["weight_map"].keys() - held
            ):
                raise Incomplete(f"{self.path / name} lists {min(missing)!r}, which no shard holds")


def _is_special(path: Path) -> bool:
    """A folder, pipe or device. A broken link is not: it is a file that is missing."""
    return path.exists() and not path.is_file()


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_small(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILES_BYTES:
        raise BadInput(f"{path} is over the {MAX_FILES_BYTES >> 20} MiB allowed beside the weights")
    content = path.read_bytes()
    if content.startswith(_LFS_POINTER + b"https://git-lfs"):
        raise _lfs_pointer(path)
    return content


def _read_header(file: Handle) -> bytes:
    if file.size_bytes >= shard.LENGTH_BYTES:
        start = file.read(0, shard.LENGTH_BYTES)
        if start == _LFS_POINTER:
            raise _lfs_pointer(file.path)
        length = int.from_bytes(start, "little")
        if length > shard.MAX_HEADER_BYTES:
            hint = f"; it looks like a pickle, so {_CONVERT}" if start.startswith(_PICKLES) else ""
            raise BadInput(f"{file.path} is not a safetensors file{hint}")
        if file.size_bytes >= shard.LENGTH_BYTES + length:
            return start + file.read(shard.LENGTH_BYTES, length)
    raise Incomplete(f"{file.path} is cut short within its header")


def _lfs_pointer(path: Path) -> Incomplete:
    return Incomplete(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_companions(folder: Path) -> dict[str, bytes]:
    """A folder's config, tokenizer and the like, whether or not it has weights."""
    names = [name for name in _list(folder) if is_companion(name) and (folder / name).is_file()]
    return {name: _read_small(folder / name) for name in names}


def is_companion(name: str, include: Sequence[str] = ()) -> bool:
    """Whether a file goes with a model, whichever of the folder's weights are taken."""
    if is_shard(name) or name.endswith(".index.json") or name == _ADAPTER_CONFIG:
        return False
    if name.rpartition("/")[0] not in ("", _TEMPLATES):
        return False
    wanted = is_data(name) and name != _TRAINER_STATE
    return wanted or any(fnmatch(name, pattern) for pattern in include)


def choose_files(folder: Path, names: list[str], include: Sequence[str] = ()) -> list[str]:
    """Which of `names` make the checkpoint. Only the config and shard index are read."""
    top = [name for name in names if "/" not in name]
    weights = _choose_weights(folder, [name for name in top if is_data(name)], top)
    if _ADAPTER in weights:  # beside whole weights, it would send transformers looking for these
        weights.append(_ADAPTER_CONFIG)
    taken = set(weights)
    return [name for name in names if name in taken or is_companion(name, include)]


def _list(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*")]
    return sorted({path.relative_to(folder).as_posix() for path in paths} - {_TEMPLATES})


def _choose_weights(folder: Path, names: list[str], everything: list[str]) -> list[str]:
    """The shards and their index, in the order of preference that transformers has."""
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    preferred = [_configured_weights(folder), _SINGLE, f"model{INDEX_SUFFIX}", _ADAPTER]
    for name in (*preferred, *(indexes if len(indexes) == 1 else ())):
        if name in indexes:
            return [name, *_shards_in_index(folder / name, names)]
        if name in names and is_shard(name):
            return [name]
    if shards := [name for name in names if is_shard(name)]:
        if numbered := next(filter(None, map(_NUMBERED.fullmatch, shards)), None):
            raise Incomplete(f"{folder} has numbered shards but no {numbered[1]}{INDEX_SUFFIX}")
        return shards
    for name in everything:
        if re.fullmatch(r"(pytorch_model|adapter_model).*\.bin|model.*\.pth?", name):
            raise BadInput(f"{folder} has its weights only as a pickle ({name}); {_CONVERT}")
    raise Incomplete(f"{folder} holds no {shard.SUFFIX} file")


def _configured_weights(folder: Path) -> str:
    config = folder / "config.json"
    settings = json_object(_read_small(config), str(config)) if config.is_file() else {}
    return str(settings.get("transformers_weights"))


def _shards_in_index(index: Path, names: list[str]) -> list[str]:
    content = _read_small(index)
    metadata = json_object(content, str(index)).get("metadata")
    if isinstance(metadata, dict) and "delta_encoding" in metadata:
        raise BadInput(f"{index.parent} holds a delta, not whole weights; save full checkpoints")
    if not (shards := indexed_shards(content, str(index))):
        raise Incomplete(f"{index} names no shards")
    if missing := set(shards) - set(names):
        raise Incomplete(f"{index} names {min(missing)!r}, which is missing")
    return shards
