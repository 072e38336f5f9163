"""Write a snapshot as files. The output appears whole and verified, or not at all."""

from pathlib import Path

from pulse_p2p.common.disk import Handle, filled, is_vacant, require_space, staged
from pulse_p2p.errors import BadInput, Damaged
from pulse_p2p.weights.files import check_files, is_shard, refuse_code
from pulse_p2p.weights.parts import place_tensors
from pulse_p2p.weights.snapshot import Snapshot, Tapped, hash_blocks
from pulse_p2p.weights.table import Block, BlockRef


class FolderWriter:
    """Lays out a snapshot's files in a new folder, then takes its blocks in any order."""

    def __init__(self, folder: Path, snapshot: Snapshot) -> None:
        check_files(snapshot.files)
        self._places = place_tensors(snapshot.files)
        if self._places.keys() != set(snapshot.layout.tensors):
            raise Damaged("the shard headers do not describe this version's tensors")
        self._shards: dict[str, Handle] = {}
        for path, content in snapshot.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            file = Handle(folder / path, write=True)
            file.write(0, content)
            if is_shard(path):
                self._shards[path] = file

    def write(self, block: BlockRef, data: Block) -> None:
        path, offset = self._places[block.tensor]
        self._shards[path].write(offset + block.offset, data.data)


def check_vacant(out: Path, *, as_file: bool) -> None:
    """Refuse an output that exists, unless it is an empty folder that can be filled."""
    if out.exists() and (as_file or not out.is_dir() or not is_vacant(out)):
        raise BadInput(f"{out} already exists; remove it or name another")


def export(
    snapshot: Snapshot,
    weights_id: bytes,
    out: Path,
    *,
    as_file: bool = False,
    allow_code: bool = False,
) -> None:
    """Write the folder `out` or, with `as_file`, the snapshot's only shard as the file `out`."""
    shards = [path for path in snapshot.files if is_shard(path)]
    if not shards or (as_file and len(shards) > 1):
        raise BadInput(f"this version has {len(shards)} shards, so it cannot be written as {out}")
    if not allow_code:
        refuse_code(snapshot.files)
    check_vacant(out, as_file=as_file)
    require_space(out, snapshot.layout.size_bytes)
    with filled(out) if out.is_dir() else staged(out) as new:
        folder = new.with_name("files") if as_file else new
        table = hash_blocks(Tapped(snapshot, FolderWriter(folder, snapshot).write), "writing")
        if table.weights_id != weights_id:
            raise Damaged(f"the rebuilt weights do not have the id {weights_id.hex()}")
        if as_file:
            (folder / shards[0]).rename(new)
