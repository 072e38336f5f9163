"""The releases of other libraries that we refuse to run with.

pip keeps to the ranges in pyproject.toml, but a trainer's environment is often changed afterwards,
and these then fail deep inside a run.
"""

from importlib.metadata import PackageNotFoundError, version

from pulse_p2p.errors import Unavailable

RANGES = {
    "transformers": ">=5.9",
    "trl": ">=1.20,<1.22",  # `AsyncGRPOTrainer` overrides private methods, so each release is run
    "verl": "==0.9.1",  # so does our trainer mode
}


def require_supported(name: str, wanted: str | None = None, *, needer: str = "pulse-p2p") -> None:
    """`wanted` narrows the range. A library that is missing is left for its import to report."""
    wanted = wanted or RANGES[name]
    try:
        found = version(name)
    except PackageNotFoundError:
        return
    from packaging.specifiers import SpecifierSet  # they all depend on it

    if not SpecifierSet(wanted).contains(found, prereleases=True):
        raise Unavailable(f"{needer} does not support {name} {found}: pip install '{name}{wanted}'")
