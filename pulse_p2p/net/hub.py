"""A checkpoint as a user names it: a path, or a model id on the Hugging Face Hub."""

import glob
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from pulse_p2p.common.paths import expanded
from pulse_p2p.errors import BadInput, Incomplete, Unavailable, printable
from pulse_p2p.protocols.records.origin import NAME_PART, REPOSITORY
from pulse_p2p.weights.files import SHARD_MAP_SUFFIX, is_shard
from pulse_p2p.weights.selection import choose_files, is_companion

log = logging.getLogger(__name__)

_MODEL_ID = re.compile(rf"({NAME_PART}/{NAME_PART})(?:@(\w[\w./-]*))?", re.ASCII)
_ASK_TIMEOUT_S = 5  # the longest that a mistyped path can delay its error


def locate(name: str, include: Sequence[str] = (), *, weights: bool = True) -> Path:
    """The path `name`, or else the model `owner/name[@revision]` in the Hugging Face cache."""
    if not name:
        raise BadInput("the checkpoint's name is empty")
    if (path := expanded(name)).exists():
        return path
    if not _MODEL_ID.fullmatch(name) or is_shard(name) or Path(path.parts[0]).exists():
        hint = " (a Hugging Face id is written owner/name)" if re.fullmatch(NAME_PART, name) else ""
        raise Incomplete(f"{name} does not exist{hint}")
    return download(name, include, weights=weights)


def download(name: str, include: Sequence[str] = (), *, weights: bool = True) -> Path:
    """Download only the files that a model's checkpoint is made of, and all from one commit."""
    if not (model := _MODEL_ID.fullmatch(name)):
        raise BadInput(f"{name!r} is not a Hugging Face id, which is written owner/name[@revision]")
    try:
        from huggingface_hub import HfApi, errors, snapshot_download
    except ImportError:
        raise BadInput(
            f"{name} does not exist; if it is a Hugging Face id, install pulse-p2p[hub]"
        ) from None
    repo, revision = model.groups()

    def fetch(names: Sequence[str], at: str | None, *, offline: bool = False) -> Path:
        patterns = [glob.escape(each) for each in names]
        with _downloading(name):
            folder = Path(
                snapshot_download(
                    repo, revision=at, allow_patterns=patterns, local_files_only=offline
                )
            )
        # When the Hub fails, the client returns whatever its cache has, and says nothing.
        if missing := [each for each in names if not (folder / each).exists()]:
            raise Unavailable(f"cannot download {name}: the Hub did not send {missing[0]}")
        return folder

    def tensor_names(shard: str) -> Iterable[str]:
        """Reads only the header, so that a second copy of the weights is never downloaded."""
        with _downloading(name):
            return HfApi().parse_safetensors_file_metadata(repo, shard, revision=info.sha).tensors

    try:
        info = HfApi().model_info(repo, revision=revision, timeout=_ASK_TIMEOUT_S)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        cause = "the Hugging Face Hub does not show it (a private model needs `hf auth login`)"
    except Exception as error:
        cause = f"the Hugging Face Hub did not answer: {_first_line(error)}"
    else:
        names = [file.rfilename for file in info.siblings or ()]
        small = [n for n in names if is_companion(n, include) or n.endswith(SHARD_MAP_SUFFIX)]
        with suppress(Unavailable):  # only a download by branch tells the cache where that points
            fetch(small, revision)
        folder = fetch(small, info.sha)
        if not weights:
            return folder
        return fetch(choose_files(folder, names, include, tensor_names), info.sha)
    try:
        folder = fetch([], revision, offline=True)
    except Unavailable:
        raise Incomplete(f"{name} does not exist here, and {cause}") from None
    log.warning("using the cached commit %s of %s, because %s", folder.name[:12], name, cause)
    return folder


def snapshot_folder(repository: str, commit: str) -> Path:
    """Where the cache keeps a commit's files, if it has any. Both names must be plain."""
    from huggingface_hub import constants

    folder = "--".join(["models", *repository.split("/")])
    return Path(constants.HF_HUB_CACHE, folder, "snapshots", commit)


def cached_snapshots(name: str, revision: str | None) -> list[Path]:
    """The cache's folders from which `from_pretrained(name)` may have read, the likeliest first."""
    if (path := Path(name).absolute()).match("models--*/snapshots/*"):
        return [path]
    if not REPOSITORY.fullmatch(name) or path.exists() or not find_spec("huggingface_hub"):
        return []
    snapshots, commit = snapshot_folder(name, ""), revision or "main"
    with suppress(OSError):
        commit = (snapshots.with_name("refs") / commit).read_text()
    return sorted(snapshots.glob("*"), key=lambda folder: folder.name != commit)


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises many kinds, which differ between releases
        raise Unavailable(f"cannot download {name}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0]) or type(error).__name__
