import os
import subprocess
import sys

import pytest
import typer

from pulse_p2p.cli import app
from pulse_p2p.store.home import Home
from tests.checkpoints import contents
from tests.commands import cli, refusal
from tests.runs import Run

PATHS = [
    (name, parameter)
    for name, command in typer.main.get_command(app).commands.items()
    for parameter in command.params
    if "Path" in str(parameter.type_descriptor.annotation)
]


def test_every_path_of_every_command_refuses_what_names_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    causes = {"": "is empty", "loop/x": "loop of symbolic links", "~my-run": "'~my-run' does not"}
    assert len(PATHS) > 20
    for number, (name, parameter) in enumerate(PATHS):
        text, cause = list(causes.items())[number % 3]
        if parameter.opts[0].startswith("-"):
            assert cause in refusal(name, parameter.opts[0], text), (name, parameter.name)
    for text, cause in causes.items():
        for command in (["hash"], ["inspect"], ["mirror"], ["apply", "old"], ["node", "--out"]):
            assert cause in refusal(*command, text), command
    assert [path.name for path in tmp_path.iterdir()] == ["loop"]


def test_a_tilde_that_the_shell_left_alone_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (run := Run(tmp_path, weights=400)).publish()
    cli("checkout", "--home=~/publisher", "--output=~/out")
    assert contents(tmp_path / "out") == contents(run.folders[0])
    (tmp_path / "node.toml").write_text("unheard-of = 1")
    assert "unknown setting" in refusal("node", "--config=~/node.toml")


def test_a_user_without_a_home_folder_needs_only_to_name_a_home(tmp_path):
    program = """if True:
        import pwd, sys
        pwd.getpwuid = {}.__getitem__
        from pulse_p2p.cli import execute
        print(execute(["init"]), execute(["init", "--home", sys.argv[1]]))
    """
    variables = {k: v for k, v in os.environ.items() if k != "HOME" and not k.startswith("XDG_")}
    command = [sys.executable, "-c", program, tmp_path / "home"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.stdout.endswith("1 0\n") and Home.has_run(tmp_path / "home")
    assert done.stderr.startswith("pulse-p2p: --home: this user has no home folder")


@pytest.mark.parametrize("spare", [[], ["lost+found"], [".pulse-p2p.partial/new"]])
def test_an_empty_folder_is_filled_in_place(tmp_path, monkeypatch, spare):
    """It may be a mount point, or the folder that the user's shell is in."""
    (run := Run(tmp_path, weights=400)).publish()
    for name in ("", *spare):
        (tmp_path / "outer" / "out" / name).mkdir(parents=True)
    monkeypatch.chdir(out := tmp_path / "outer" / "out")
    before = out.stat().st_ino, out.parent.stat().st_mtime_ns
    cli("checkout", "--home", run.path, "-o", ".")
    assert (out.stat().st_ino, out.parent.stat().st_mtime_ns) == before
    assert contents(out) == contents(run.folders[0])
    assert not list(out.glob(".*"))
    assert "already exists" in refusal("checkout", "--home", run.path, "-o", ".")
