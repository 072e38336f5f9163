"""scripts/setup, with stand-ins for pip and uv, and the placeholder that it installs."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PLACEHOLDER = ROOT / "node/no-fastecdsa"
PROGRAMS = {
    "python": "echo .venv",
    "pip": """[ $1 = install ] || printf '%s\\n' ":env:.find-links='/a /b'" \
        "global.extra-index-url='/c'" "global.find-links='/d'" "global.index-url='/e'" """,
    "uv": 'echo "$@"; exit $UV_STATUS',
}


@pytest.mark.parametrize("status", [0, 1])
def test_setup_installs_from_where_pip_would_and_remembers_only_a_success(tmp_path, status):
    for name in ("scripts/setup", "scripts/constraints.txt", "pyproject.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name, script in PROGRAMS.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    variables = os.environ | {"PYTHON": sys.executable, "UV_STATUS": str(status)}
    done = subprocess.run([tmp_path / "scripts/setup"], env=variables, capture_output=True)
    assert done.returncode == status
    assert b" --index-url=/e --find-links=/a --find-links=/b --constraint " in done.stdout
    assert b"placeholder stands in for fastecdsa" in done.stderr
    assert (tmp_path / ".venv" / "installed-dev").exists() == (status == 0)


@pytest.fixture
def volunteer(tmp_path):
    """Runs scripts/volunteer where only the named programs exist. Gives what it said and ran."""

    def add(path, script):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / path).chmod(0o755)

    def run(*arguments, programs=(), status=0):
        for name in programs:
            add(f"bin/{name}", "")
        variables = {"PATH": str(tmp_path / "bin"), "STATUS": str(status)}
        command = [tmp_path / "scripts/volunteer", *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        assert done.stdout.split() == ["serve", "--work", *arguments]
        builds = tmp_path / "builds"
        return done.stderr, builds.read_text().splitlines() if builds.exists() else []

    add("scripts/setup", '[ $1 = torch ] || { echo "[$CMAKE_ARGS]" >>builds; exit $STATUS; }')
    add(".venv/bin/pulse-p2p", 'echo "$@"')
    for name in ("volunteer", "setup-llama", "constraints.txt"):
        shutil.copy(ROOT / "scripts" / name, tmp_path / "scripts")
    (tmp_path / "bin").mkdir()
    for name in ("bash", "dirname", "grep", "rm"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return run


def test_a_volunteer_compiles_llama_cpp_once_it_can_and_again_for_a_new_card(volunteer):
    said, builds = volunteer()
    assert "needs a C++ compiler" in said and builds == []
    assert volunteer("--backend", "torch", programs=["c++"]) == ("", [])
    said, builds = volunteer()
    assert "about 4 minutes" in said and builds == ["[]"]
    assert volunteer() == ("", ["[]"])
    assert "nvcc" in volunteer(programs=["nvidia-smi"])[0]
    assert volunteer(programs=["nvcc"])[1] == ["[]", "[-DGGML_CUDA=ON]"]


def test_a_volunteer_whose_build_fails_works_on_and_does_not_build_at_every_start(volunteer):
    assert "It did not compile" in volunteer(programs=["c++"], status=1)[0]
    said, builds = volunteer()
    assert "scripts/setup-llama --again" in said and builds == ["[]"]


def test_the_placeholder_satisfies_libp2p_and_refuses_to_be_used():
    pin = next(each for each in map(Requirement, requires("libp2p")) if each.name == "fastecdsa")
    project = tomllib.loads((PLACEHOLDER / "pyproject.toml").read_text())["project"]
    assert project["version"] in pin.specifier
    use = "from libp2p.crypto import ecc; ecc.create_new_key_pair('P-256')"
    done = subprocess.run([sys.executable, "-c", use], cwd=PLACEHOLDER, capture_output=True)
    assert b"NotImplementedError: this fastecdsa is pulse-p2p's placeholder" in done.stderr
