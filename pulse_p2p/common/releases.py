"""The releases of other libraries that we refuse to run with.

pip keeps to the ranges in pyproject.toml, but a trainer's environment is often changed afterwards,
and these two then fail deep inside a run.
"""

from importlib.metadata import PackageNotFoundError, version

from pulse_p2p.errors import Unavailable

RANGES = {
    "transformers": ">=5.27.1",
    "trl": ">=1.21,<1.22",  # `AsyncGRPOTrainer` overrides private methods, so each release is run
}


def require_supported(name: str) -> None:
    """A library that is not installed is left for its import to report."""
    try:
        found = version(name)
    except PackageNotFoundError:
        return
    from packaging.specifiers import SpecifierSet  # both libraries depend on it

    if not SpecifierSet(RANGES[name]).contains(found, prereleases=True):
        raise Unavailable(
            f"pulse-p2p does not support {name} {found}: pip install '{name}{RANGES[name]}'"
        )
