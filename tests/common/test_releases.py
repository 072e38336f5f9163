import tomllib
from pathlib import Path

import pytest

from pulse_p2p.common import releases
from pulse_p2p.errors import Unavailable


def test_the_ranges_are_those_that_the_package_declares():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = [each for extra in project["optional-dependencies"].values() for each in extra]
    assert all(name + wanted in declared for name, wanted in releases.RANGES.items())


@pytest.mark.parametrize(("name", "found"), [("transformers", "5.0.0"), ("trl", "1.22.0")])
def test_a_release_outside_its_range_is_refused_with_the_remedy(monkeypatch, name, found):
    monkeypatch.setattr(releases, "version", lambda _: found)
    with pytest.raises(Unavailable, match=f"{name} {found}: pip install '{name}>="):
        releases.require_supported(name)
