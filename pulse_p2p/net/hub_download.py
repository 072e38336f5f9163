"""Download some files of one commit into the Hugging Face cache, and print their folder.

    python hub_download.py REPOSITORY COMMIT SIZE_BYTES FILE...

A node runs this as a program, because the client's downloads cannot be cancelled from another
thread, and because it prints. A failure is one line on stdout, with the status 1.
"""

import shutil
import signal
import sys
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

_REASONS = {
    errors.GatedRepoError: "it is gated; accept its terms on the Hub and run `hf auth login`",
    errors.RepositoryNotFoundError: "the Hub does not show it, as it is private or gone",
    errors.RevisionNotFoundError: "the Hub no longer has that commit",
    errors.EntryNotFoundError: "that commit lacks one of its files",
}


class Refused(Exception):
    """The origin is not to be downloaded."""


def download(repository: str, commit: str, size_bytes: int, names: list[str]) -> Path:
    """The size is the publisher's word, so the Hub must confirm it before anything is written."""
    urls = (hf_hub_url(repository, name, revision=commit) for name in names)
    if (found_bytes := sum(get_hf_file_metadata(url).size or 0 for url in urls)) != size_bytes:
        raise Refused(f"its files have {found_bytes:,} bytes, and the run says {size_bytes:,}")
    (cache := Path(constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    if size_bytes > shutil.disk_usage(cache).free / 2:  # the base may need as much of that disk
        raise Refused(f"it would take over half of the free space in {cache}")
    for name in names:
        path = Path(hf_hub_download(repository, name, revision=commit))
    return path.parents[name.count("/")]


def main(repository: str, commit: str, size_bytes: str, *names: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the client clears up after it
    try:
        print(download(repository, commit, int(size_bytes), list(names)))
        return 0
    except Refused as refusal:
        print(refusal)
    except Exception as error:  # the client raises many kinds, which differ between releases
        known = (text for kind, text in _REASONS.items() if isinstance(error, kind))
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        print(next(known, f"its download from the Hub failed: {cause}"))
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
