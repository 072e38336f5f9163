import pytest

from pulse_p2p.paths import expanded
from tests.processes import refusal


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expanded("~/run") == tmp_path / "run"


@pytest.mark.parametrize("command", [("status", "--home"), ("hash",)])
def test_a_tilde_without_its_slash_is_named(command):
    assert "'~my-run' does not exist" in refusal(*command, "~my-run")
