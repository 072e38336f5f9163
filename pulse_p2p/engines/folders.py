"""An immutable Hugging Face folder for each version, and a link to the one in use.

    current -> v000012-3fa1c09b77de     the version, and the start of its manifest's hash
    v000011-90be4417a2c5                kept for readers that resolved the link a moment ago
    .withdrawn                          what `current` is renamed to if its version is disowned

A folder is made by patching the one before, and appears whole and verified or not at all.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulse_p2p.common.disk import locked, make_folder, require_symlinks, sync
from pulse_p2p.errors import BadInput
from pulse_p2p.model.follow import check_leftover
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import read_version
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.export import export
from pulse_p2p.weights.files import files_id, refuse_code
from pulse_p2p.weights.snapshot import Snapshot, hash_blocks

_OURS = re.compile(r"\.?v(\d{6,})-[0-9a-f]{12}(\.partial)?")  # nothing else is ever deleted


class Folders:
    """The target of `--out`. An engine loads its weights from these folders too."""

    def __init__(self, home: Home, root: Path, *, allow_code: bool = False) -> None:
        self.root, self.allow_code = root.resolve(), allow_code
        self._home, self._link = home, self.root / "current"
        self._withdrawn = self.root / ".withdrawn"
        self._served: Manifest | None = None
        self._before: str | None = None
        if self._link.exists() and not self._link.is_symlink():
            raise BadInput(f"{self._link} is not a link; move it away, or name another folder")

    def served(self) -> Manifest | None:
        if not self._served and (name := _OURS.fullmatch(_name_in(self._link))):
            check_leftover(self._home, int(name[1]), lambda known: self.path(known).name == name[0])
        return self._served if self._link.exists() else None

    def withdraw(self, reason: str) -> None:
        """Take `current` away. Its folder stays for a while, as a reader may have it open."""
        self._served = None
        if self._link.is_symlink():
            self._link.replace(self._withdrawn)
            sync(self.root)

    def withdrawn_version(self) -> int | None:
        """The version that was withdrawn, until another is linked."""
        return int(name[1]) if (name := _OURS.fullmatch(_name_in(self._withdrawn))) else None

    def switch(self, manifest: Manifest) -> None:
        self.write(manifest)
        self.link(manifest)

    def path(self, manifest: Manifest) -> Path:
        return self.root / f"v{manifest.version:06}-{manifest.digest.hex()[:12]}"

    def linked(self) -> Manifest | None:
        """The version that `current` names, even if an earlier process made the link."""
        if self._served or not (name := _OURS.fullmatch(_name_in(self._link))):
            return self._served
        manifest = self._home.ledger.line.get(int(name[1]))
        return manifest if manifest and self.path(manifest).name == name[0] else None

    def last(self) -> Checkpoint | None:
        """The folder that was last in use, even if its version has been withdrawn or pruned."""
        with suppress(BadInput, FileNotFoundError):
            if name := self._last_name():
                return Checkpoint(self.root / name, whole=True)
        return None

    def open(self, manifest: Manifest | None) -> Checkpoint | None:
        """A version's folder, if it is there with the right files. Its weights are not checked."""
        with suppress(BadInput, FileNotFoundError):
            found = manifest and Checkpoint(self.path(manifest), whole=True)
            if manifest and found and files_id(found.files) == manifest.files_id:
                return found
        return None

    def write(self, manifest: Manifest, at_hand: tuple[Snapshot, bytes] | None = None) -> Path:
        """Write a version's folder, unless it is there and intact. The link does not move."""
        path = self.path(manifest)
        if (found := self.open(manifest)) and hash_blocks(found).weights_id == manifest.weights_id:
            if not self.allow_code:
                refuse_code(found.files)
            return path
        if path.exists():
            shutil.rmtree(path)
        self.root.mkdir(parents=True, exist_ok=True)
        self._prune()
        if not at_hand and (linked := self.linked()) and (previous := self.open(linked)):
            at_hand = previous, linked.weights_id
        read_version(
            self._home,
            manifest,
            at_hand,
            lambda version: export(version, manifest.weights_id, path, allow_code=self.allow_code),
        )
        for file in filter(Path.is_file, path.rglob("*")):
            file.chmod(file.stat().st_mode & 0o444)
        return path

    def link(self, manifest: Manifest) -> None:
        """Point `current` at a written folder, in one step."""
        name, before = self.path(manifest).name, self._last_name()
        if name != _name_in(self._link):
            new = self._link.with_name(".current.new")
            new.unlink(missing_ok=True)
            new.symlink_to(name)
            new.replace(self._link)
            self._withdrawn.unlink(missing_ok=True)
            sync(self.root)
            self._before = before
            self._prune()
        self._served = manifest

    def _last_name(self) -> str:
        return _name_in(self._link) or _name_in(self._withdrawn)

    def _prune(self) -> None:
        kept = self._last_name(), self._before
        for path in self.root.iterdir():
            if _OURS.fullmatch(path.name) and path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)  # over NFS, an open file lingers


def _name_in(link: Path) -> str:
    return link.readlink().name if link.is_symlink() else ""


@contextmanager
def claimed(root: Path) -> Iterator[None]:
    """Lock a folder of versions against other nodes, making it if need be."""
    make_folder(root)
    with locked(root, f"{root} is in use by another node; name another folder"):
        require_symlinks(root)
        yield
