import json
import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
import typer

from pulse_p2p.cli import app
from pulse_p2p.node.settings import REMEMBERED
from pulse_p2p.store.home import open_index
from tests import commands
from tests.commands import refusal
from tests.processes import LOOPBACK, cli, eventually, run
from tests.runs import Run


def test_help_imports_nothing_heavy():
    probe = "import sys, pulse_p2p.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert not {"numba", "numpy", "libp2p", "torch", "trio", "matplotlib"} & set(loaded)


def test_flags_beat_variables_which_beat_the_file(tmp_path, start_process):
    Run(tmp_path)
    settings = 'monthly_data = "2 GB"\r\nmax-down = "8 Mb/s"\r\nupload = false\r\nmax-disk = "1 GB"'
    (config := tmp_path / "node.toml").write_text(settings, "utf-8-sig")
    variables = {"PULSE_P2P_MAX_DOWN": "16Mb/s", "PULSE_P2P_MAX_DISK": "2GB"}
    node = start_process(
        "publisher", "--config", config, "--max-disk", "3GB", env=os.environ | variables
    )
    node.wait_for("ready")
    status = json.loads(cli("status", "--home", node.home, "--json"))
    assert (status["node"]["monthly_budget_bytes"], status["node"]["uploads"]) == (2e9, False)
    assert (status["node"]["max_down_bytes_per_s"], status["max_disk_bytes"]) == (2e6, 3e9)


def test_a_bare_restart_keeps_the_limits_and_each_can_be_lifted(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_p2p.cli.running.Running.wait_forever", lambda _: None)

    def limits_after(*flags):
        commands.cli("bootstrap", "--home", tmp_path, "--listen", LOOPBACK, *flags)
        return [open_index(tmp_path).get(key) for key in REMEMBERED.values()]

    caps = "--max-up", "8Mb/s", "--max-down", "2MB/s", "--monthly-data", "1GB"
    limited = limits_after(
        *caps, "--no-upload", "--no-yield", "--no-report", "--name", "attic", "--no-origin"
    )
    assert limits_after() == limited == [1e6, 2e6, 1e9, False, False, False, "attic", False]
    lifts = "--max-up", "none", "--max-down", "none", "--monthly-data", "none"
    lifted = limits_after(*lifts, "--upload", "--yield", "--report", "--name", "", "--origin")
    assert limits_after() == lifted == [None, None, None, True, True, True, "", True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('max_upp = "1 Mb/s"', "did you mean 'max-up'"),
        ("max-up = 10", "max-up: '10' is not a rate"),
        ("max-up = 10 Mb/s", "line 1"),
        ('[node]\nname = "x"', "unknown setting 'node'"),
        ('max-up = "99 kb/s"', "100 kb/s or more"),
        (f'name = "{"n" * 65}"', "at most 64"),
        pytest.param("#" * 2_000_000, "too large", id="huge"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, text, cause):
    (config := tmp_path / "node.toml").write_text(text)
    assert cause in refusal("node", "--home", tmp_path / "home", "--config", config)


@pytest.mark.parametrize("role", ["volunteer", "publisher", "bootstrap"])
def test_the_example_settings_name_only_real_options(role):
    lines = (Path(__file__).parents[2] / "node" / f"{role}.toml").read_text().splitlines()
    settings = [line.removeprefix("# ") for line in lines if line.split()[1:3].count("=")]
    command = typer.main.get_command(app).commands["bootstrap" if role == "bootstrap" else "node"]
    keys = tomllib.loads("\n".join(settings))
    assert keys and {f"--{key}" for key in keys} <= {option.opts[0] for option in command.params}


def test_an_invite_is_taken_as_pasted_or_from_a_file_and_a_typo_is_refused(tmp_path, start_process):
    Run(tmp_path).publish()
    invite = start_process("publisher").invite
    printed = run("invite", "--home", tmp_path / "publisher")
    assert printed.stdout.strip() == invite
    assert "private" in printed.stderr

    typo = invite[:20] + ("a" if invite[20] != "a" else "b") + invite[21:]
    assert "mistyped" in refusal("node", "--home", tmp_path / "typo", "--join", typo)
    assert not (tmp_path / "typo").exists()
    (tmp_path / "invite.txt").write_text(f' "{invite[:50]}\r\n{invite[50:]}" \r\n', "utf-8-sig")
    start_process("node", "--join", tmp_path / "invite.txt").wait_for("held", version=0)


def test_a_node_reports_to_people_and_to_prometheus(tmp_path, start_process):
    Run(tmp_path).publish(3)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    publisher = start_process("publisher")
    node = start_process("node", "--join", publisher.invite, "--metrics", port, "--name", "attic")
    node.wait_for("held", version=2)
    eventually(lambda: "pulse_p2p_peers 1.0" in httpx.get(f"{url}/metrics").text)
    assert "pulse_p2p_version_held 2.0" in httpx.get(f"{url}/metrics").text
    assert httpx.get(f"{url}/health").status_code == 200
    assert cli("status", "--home", node.home).startswith("Up to date at version 2")
    assert "keeps up" in cli("doctor", "--home", node.home)

    def fleet():
        rows = json.loads(cli("peers", "--home", publisher.home, "--json"))
        return [(row["name"], row["held"], row["lag"], row["self_reported"]) for row in rows]

    eventually(lambda: fleet() == [("attic", 2, 0, True)])
    assert [row["version"] for row in json.loads(cli("log", "--home", node.home, "--json"))] == [
        0,
        1,
        2,
    ]
    assert node.home.stat().st_mode & 0o077 == 0


def test_a_folder_without_a_run_is_refused_and_not_made(tmp_path):
    for command in ("node", "status", "log", "verify", "invite", "gc"):
        assert "holds no run" in refusal(command, "--home", tmp_path / "home")
    assert not (tmp_path / "home").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names it")
def test_doctor_says_which_congestion_control_the_node_got(tmp_path, start_process, monkeypatch):
    Run(tmp_path).publish()
    monkeypatch.setenv("PULSE_P2P_CONGESTION", "reno")
    home = start_process("publisher").home
    monkeypatch.delenv("PULSE_P2P_CONGESTION")
    eventually(lambda: "connections use Reno" in run("doctor", "--home", home).stdout)
