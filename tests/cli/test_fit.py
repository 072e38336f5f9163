"""`doctor --join`, and the same test in `serve`, against a real gateway on loopback."""

import json
import resource
import subprocess
import sys
from contextlib import closing
from functools import partial

import httpx
import pytest

from pulse_p2p.common import memory
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.engines.builtin.sizing import machine, plan, planner
from pulse_p2p.errors import Unavailable
from pulse_p2p.node import status
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.observe import joining
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.rollouts.gateway.service import Gateway
from pulse_p2p.rollouts.gateway.settings import GatewaySettings
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision
from tests import commands, processes
from tests.model.following import publish_folder
from tests.model.models import Training, byte_tokenizer, tiny
from tests.processes import LOOPBACK, Forked, eventually


@pytest.fixture
def training(tmp_path):
    training = Training(tmp_path, tiny(hidden_size=64, intermediate_size=64), byte_tokenizer())
    training.publish()
    return training


@pytest.fixture
def start_owner(monkeypatch):
    monkeypatch.setattr(planner, "NOTICE_S", 1.0)
    started = []

    def start(home, **terms):
        role = Gateway(home, GatewaySettings(port=0, check=0, **terms)) if terms else None
        started.extend(filter(None, [role, BackgroundNode(home, Settings((LOOPBACK,), role=role))]))
        addresses = status.read(home / status.LIVE, status.Live).addresses
        return Home(home).invite(addresses).encode(), role

    yield start
    for each in reversed(started):
        each.close()


@pytest.fixture
def only_8_bits_fit(monkeypatch):
    """A tiny model's two sizes differ by less than the process's own memory varies."""
    real = plan._Way.plan
    monkeypatch.setattr(
        plan._Way, "plan", lambda way: real(way) if way.precision == "8bit" else None
    )


def doctor(home, *flags):
    done = commands.run("doctor", "--home", home, "--json", *flags)
    assert done.stdout, done.stderr
    found = {finding["check"]: finding for finding in json.loads(done.stdout)}
    assert done.returncode == any(each["verdict"] == "problem" for each in found.values())
    return found


def serve_flags(home, invite):
    return "serve", "--home", home, "--join", invite, "--listen", "none", "--port", 0, "--work"


def test_doctor_foresees_a_run_and_leaves_nothing_behind(training, start_owner, tmp_path):
    head = training.publish()
    invite, _ = start_owner(training.home, precision=Precision.EIGHT_BIT)
    found = doctor(tmp_path / "home", "--join", invite)
    assert {each["verdict"] for each in found.values()} == {"ok"}
    assert found["download"]["model_bytes"] == head.model_bytes
    assert found["download"]["download_bytes"] == head.base_bytes + head.chain_bytes
    assert found["memory"]["precision"] == "full" and found["work"]["lowest_precision"] == "8bit"
    assert not (tmp_path / "home").exists()
    assert status.fleet(training.home) == []


def test_serve_refuses_before_any_weights_and_doctor_agrees(training, start_owner, tmp_path):
    invite, _ = start_owner(training.home)
    done = commands.run(*serve_flags(home := tmp_path / "home", invite), "--max-memory", "50MB")
    assert (
        done.returncode == 1 and "--max-memory allows 50 MB; raise" in done.stderr.splitlines()[-1]
    )
    head = Home(home).ledger.head
    assert not Home(home).item_path(head.blocks_item).exists()
    assert doctor(home)["memory"]["verdict"] == "ok"  # a cap that was refused is not remembered
    assert doctor(home, "--max-memory", "50MB")["memory"]["verdict"] == "problem"


def test_doctor_on_a_home_counts_a_cgroup(training, monkeypatch):
    monkeypatch.setattr(memory, "_free_in_cgroups", lambda: [10**7])
    found = doctor(training.home)["memory"]
    assert found["verdict"] != "ok" and not found["fits"] and "its cgroup" in found["detail"]


@pytest.mark.usefixtures("only_8_bits_fit")
def test_a_volunteer_does_not_fall_to_8_bits_for_a_run_that_refuses_them(
    training, start_owner, tmp_path
):
    invite, _ = start_owner(training.home, precision=Precision.FULL)
    found = doctor(home := tmp_path / "home", "--join", invite)
    assert found["memory"]["precision"] == "8bit" and found["work"]["verdict"] == "problem"
    done = commands.run(*serve_flags(home, invite))
    assert done.returncode == 1 and "takes no 8-bit work" in done.stderr.splitlines()[-1]
    assert not Home(home).newest_held()


@pytest.mark.usefixtures("only_8_bits_fit")
def test_the_fall_to_8_bits_waits_for_the_gateways_word(training, start_owner, monkeypatch):
    monkeypatch.setattr(planner, "NOTICE_S", 0.0)
    deciding, owners = planner.Planner(Home(training.home), plan.Wishes()), []

    def check():
        if "no gateway has said" in deciding.section().text and not owners:
            owners.append(start_owner(training.home, precision=Precision.EIGHT_BIT))

    assert deciding.first(check, works=True).precision == "8bit" and owners


@pytest.mark.slow
@pytest.mark.parametrize("is_private", [False, True])
def test_asking_does_not_use_up_a_named_invite(training, start_owner, tmp_path, is_private):
    owner = Home.create(tmp_path / "owner", [], private=is_private).path
    publish_folder(owner, training.folders[0], ())
    plain, _ = start_owner(owner, named_only=True)
    named = commands.cli("invite", "--home", owner, "--name", "ann").split()[-1]
    assert Invite.decode(named).ticket
    home = tmp_path / "home"
    assert doctor(home, "--join", named)["work"]["verdict"] == "ok"
    with closing(BackgroundNode(home, Settings(listen=()), Invite.decode(named))):
        eventually(lambda: Home(home).newest_held() and Home(home).guests.named)
    if not is_private:
        assert "only to named" in doctor(tmp_path / "other", "--join", plain)["work"]["detail"]


def test_a_version_that_is_another_model_gets_a_plan_of_its_own(training, monkeypatch):
    pytest.importorskip("llama_cpp")
    deciding = planner.Planner(home := Home(training.home), plan.Wishes(device="cpu"))
    assert deciding.first(lambda: None, works=False).place.backend == "llama.cpp"
    with closing(ServedModel(home, planner=deciding)) as model:
        model.switch(home.require())
        training.model = tiny("gpt2")
        other = training.publish()
        home.refresh()
        with monkeypatch.context() as patched, pytest.raises(Unavailable, match="its cgroup"):
            patched.setattr(memory, "_free_in_cgroups", lambda: [0])
            model.switch(other)
        assert model.served().version == 0
        model.switch(other)
        assert model.served() == other and "in torch on the CPU, since" in deciding.section().text


def test_a_pause_ends_a_first_load(training):
    commands.cli("pause", "--home", training.home)
    home = Home(training.home)
    with closing(ServedModel(home)) as model, pytest.raises(Unavailable, match="is paused"):
        model.switch(home.require())


def test_a_run_that_does_not_answer_is_one_line(training, monkeypatch, tmp_path):
    monkeypatch.setattr(joining, "PATIENCE_S", 0.3)
    invite = Home(training.home).invite([]).encode()
    assert "no address is known" in commands.refusal("doctor", "--home", tmp_path, "--join", invite)
    assert "mistyped" in commands.refusal("doctor", "--home", tmp_path, "--join", invite[:-3])


def test_without_torch_a_card_is_found_through_its_driver(training, monkeypatch):
    monkeypatch.setattr(machine, "find_spec", lambda _: None)
    monkeypatch.setattr(machine, "_NVIDIA_SMI", ("echo", "11000"))
    found = doctor(training.home)["memory"]
    assert found["device"] == "cuda:0" and "torch is not installed" in found["detail"]


@pytest.mark.slow
def test_doctor_answers_where_torch_cannot_be_imported(training, start_owner, tmp_path):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); import pulse_p2p.__main__"
    )
    words = "doctor", "--home", tmp_path / "home", "--join", start_owner(training.home)[0]
    said = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert "The model runs at full precision" in said and "No gateway is known" in said


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_ulimit_too_low_for_torch_is_named_with_the_size_needed(training):
    limit = partial(resource.setrlimit, resource.RLIMIT_AS, (1_400_000_000,) * 2)
    flags = "--home", training.home, "--listen", "none", "--port", 0
    said = processes.run("serve", *flags, preexec_fn=limit).stderr
    assert "GB of memory, and ulimit -v allows 1.4 GB; raise" in said and "Traceback" not in said


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "llama.cpp"])
def test_a_paused_volunteer_hands_back_its_job_follows_and_resumes(
    training, start_owner, tmp_path, backend
):
    pytest.importorskip("llama_cpp" if backend == "llama.cpp" else "torch")
    invite, gateway = start_owner(training.home, precision=Precision.FULL)
    flags = "--join", invite, "--port", 0, "--work", "--backend", backend, "--max-memory", "9GB"
    with closing(Forked(home := tmp_path / "home", *flags, command="serve")) as node:
        node.wait_for("serving")
        body = {"prompt": "a", "max_tokens": 600, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with httpx.stream("POST", f"{gateway.url}/completions", json=body, timeout=90) as reply:
            next(lines := reply.iter_lines())
            assert "No model is in memory" in commands.cli("pause", "--home", home)
            refused = httpx.post(f"{node.url}/completions", json={"prompt": "a"})
            assert refused.status_code == 503 and "paused" in refused.text
            node.wait_for("held", version=training.publish().version)
            assert not node.find("serving", version=1)
            commands.cli("resume", "--home", home)
            last = json.loads([line for line in lines if "usage" in line][-1].removeprefix("data:"))
        assert last["usage"]["completion_tokens"] == 600 and node.find("serving", version=1)
        assert f"in {backend} on" in doctor(home)["memory"]["detail"]
    assert "--max-memory 9GB" in commands.cli("status", "--home", home)
