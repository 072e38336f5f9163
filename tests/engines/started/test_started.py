"""`--start-engine`: real processes and the real follow loop, with a stand-in for the command."""

import json
import os
import signal
import socket
import sys
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
import pytest

from pulse_p2p.engines import plugins
from pulse_p2p.engines.engine import EngineSettings
from pulse_p2p.engines.folders import Folders
from pulse_p2p.engines.started import process, vllm
from pulse_p2p.engines.started.launch import Launch
from pulse_p2p.engines.started.vllm import StartedVllm
from pulse_p2p.errors import PulseError
from pulse_p2p.owner.forget import forget
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import PAUSE, Pause
from tests.commands import refusal
from tests.model.following import Stepped, publish_folder, revoke_after
from tests.model.models import Training, tiny
from tests.processes import NodeProcess, eventually

# As a real one ends: the cause comes first, and the processes that waited for it follow.
OUT_OF_MEMORY = """(APIServer pid=1) WARNING 01-01 [x.py:1] ImportError: something optional
(EngineCore pid=2) ERROR 01-01 06:18:30 [core.py:9] Traceback (most recent call last):
(EngineCore pid=2) ERROR 01-01 06:18:30 [core.py:9]     raise ValueError(
(EngineCore pid=2) ERROR 01-01 06:18:30 [core.py:9] torch.OutOfMemoryError: out of memory.\x1b[0m
(APIServer pid=1)     raise RuntimeError(
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above."""


class Rig:
    def __init__(self, root, folders):
        self.root, self.folders, self.events = root, folders, []
        self.home, self.command = Home.create(root / "home", []), root / "vllm"
        self.while_starting = lambda: None
        publish_folder(self.home.path, folders[0])
        stand_in = f"{sys.executable} -m tests.engines.started.stand_in"
        self.command.write_text(
            f'#!/bin/sh\ncd {Path(__file__).parents[3]}\nexec {stand_in} {root} "$@"'
        )
        self.command.chmod(0o755)
        self.plan()
        self.engine = None

    def plan(self, **plan):
        (self.root / "plan.json").write_text(json.dumps(plan))

    def start(self, *arguments, **settings):
        home, root = Home(self.home.path), self.home.path / "engine"
        settings = EngineSettings("vllm", **settings)
        launch = Launch(str(self.command), arguments, settings.url, settings.max_batch, root)
        hooks = self._emit, lambda: self.while_starting(), lambda: self.node.now
        self.engine = StartedVllm(home, Folders(home, root), settings, launch, *hooks)
        self.node = Stepped(home, self.engine, release=self.engine.release)
        return self.node.step()

    def _emit(self, event, **facts):
        self.events.append((event, facts))

    @property
    def starts(self):
        path = self.root / "starts.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def flag(self, name):
        """Its value in the last start, as argparse would take it."""
        arguments = self.starts[-1]["arguments"]
        return dict(pairwise(arguments)).get(name)

    def living(self):
        found = []
        for pid in (pid for start in self.starts for pid in start["pids"]):
            with suppress(psutil.NoSuchProcess):
                found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        return found

    def kill(self):
        os.kill(pid := self.starts[-1]["pids"][0], signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    def is_all_gone(self):
        return eventually(lambda: not self.living(), 20)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    training = Training(tmp_path_factory.mktemp("run"), tiny())
    training.publish()
    training.publish()
    training.model = tiny(num_hidden_layers=3)
    training.publish()
    return training.folders


@pytest.fixture
def rig(tmp_path, folders, monkeypatch):
    monkeypatch.setattr(process, "GRACE_S", 0.2)
    yield (rig := Rig(tmp_path, folders))
    if rig.engine:
        rig.engine.close()
    assert rig.is_all_gone()


def test_it_is_started_once_on_the_runs_version_and_then_updated(rig):
    assert rig.start() == 0
    publish_folder(rig.home.path, rig.folders[1])
    assert rig.node.step() == 1
    (start,) = rig.starts
    assert Path(start["arguments"][1]).name.startswith("v000000-")
    assert rig.events == [("api", {"url": f"http://127.0.0.1:{rig.flag('--port')}/v1"})]
    assert rig.flag("--middleware") == plugins.SHARED_GUARD
    assert rig.flag("--logits-processors") is rig.flag("--logprobs-mode") is None


def test_the_users_flags_and_variables_cannot_make_it_unsafe(rig, monkeypatch):
    for name in ("VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "VLLM_API_KEY"):
        monkeypatch.setenv(name, "0")
    assert rig.start("--max-model-len", "99", "--trust-remote", max_batch=8) == 0
    arguments, environment = rig.starts[0]["arguments"], rig.starts[0]["environment"]
    assert (rig.flag("--max-model-len"), rig.flag("--host")) == ("99", "127.0.0.1")
    assert arguments.index("--no-trust-remote-code") > arguments.index("--trust-remote")
    assert environment["VLLM_NO_USAGE_STATS"] == environment["HF_HUB_OFFLINE"] == "1"
    assert "VLLM_API_KEY" not in environment
    assert environment[plugins.KEY_VARIABLE] not in " ".join(arguments)
    assert rig.flag("--middleware") == plugins.GUARD and not rig.events
    assert rig.flag("--logits-processors") == plugins.PROCESSOR
    (ours,) = Path(environment["PYTHONPATH"].split(os.pathsep)[0]).iterdir()
    assert (ours / "engines/plugins/processor.py").samefile(f"{plugins.__path__[0]}/processor.py")


@pytest.mark.parametrize(
    ("release", "free_bytes", "is_sparse"),
    [("0.34.1", 10**9, False), ("0.35.0rc1", 10**9, True), ("1.0.0", 10**5, False)],
)
def test_sparse_disk_is_on_if_the_release_has_it_and_memory_allows(
    rig, monkeypatch, caplog, release, free_bytes, is_sparse
):
    monkeypatch.setattr(vllm, "free_bytes", lambda: free_bytes)
    rig.plan(release=release)
    assert rig.start() == 0
    publish_folder(rig.home.path, rig.folders[1])
    assert rig.node.step() == 1
    assert len(list(rig.home.path.glob("engine/v0*"))) == (1 if is_sparse else 2)
    assert ("sparse updates need" in caplog.text) == (release == "1.0.0")
    rig.kill()
    assert (rig.node.step(), rig.node.step(1)) == (None, 1)


def test_after_a_crash_its_children_are_ended_and_it_restarts_on_the_newest_version(rig):
    assert rig.start(max_batch=8) == 0
    port = rig.flag("--port")
    rig.kill()
    publish_folder(rig.home.path, rig.folders[1])
    assert rig.node.step() is None and not rig.engine.stints.current and rig.is_all_gone()
    assert "signal 9, perhaps for lack of memory" in rig.node.error
    assert rig.node.step(1) == 1 and rig.node.error is None and rig.engine.stints.current
    assert "v000001-" in rig.starts[1]["arguments"][1] and rig.flag("--port") == port


def test_it_moves_to_another_port_unless_the_user_chose_it(rig):
    assert rig.start() == 0
    rig.engine.close()
    with socket.create_server(("127.0.0.1", taken := int(rig.flag("--port")))):
        assert rig.node.step() == 0 and rig.flag("--port") != str(taken)
        rig.engine.close()
        assert rig.start(url=f"http://localhost:{taken}") is None
        assert f"port {taken} is taken" in rig.node.error
    assert rig.node.step(1) == 0 and rig.flag("--port") == str(taken)


def test_a_failed_start_shows_its_cause_once_and_waits_longer_each_time(rig, caplog):
    rig.plan(last_words=OUT_OF_MEMORY)
    assert rig.start() is None
    assert "could not start" in rig.node.error and "\x1b" not in rig.node.error
    assert ": OutOfMemoryError: out of memory." in rig.node.error
    assert "See root cause" in (rig.home.path / "engine/vllm.log").read_text()
    counts = []
    for second in range(7):
        publish_folder(rig.home.path, rig.folders[second % 2])  # new versions do not hurry it
        rig.node.step(1)
        counts.append(len(rig.starts))
    assert counts == [2, 2, 3, 3, 3, 3, 4] and caplog.text.count("out of memory") == 1
    rig.plan()
    assert rig.node.step(8) == 7
    rig.node.step(vllm.STEADY_S)
    rig.kill()
    assert (rig.node.step(), rig.node.step(1)) == (None, 7)


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"last_words": "usage: ...\nvllm: error: unrecognized arguments: --x"}, ": unrecognized"),
        ({"last_words": "ValidationError: 1\n  Value error, too long [type=v]"}, ": too long ("),
        ({"last_words": "Goodbye"}, "exited with status 1"),
        ({"is_guarded": False}, "open to strangers"),
        ({"broken_routes": ["/collective_rpc"]}, "could not load a version"),
    ],
)
def test_one_that_is_of_no_use_is_stopped_and_the_node_says_why(rig, plan, words):
    rig.plan(**plan)
    assert rig.start() is None and words in rig.node.error and rig.is_all_gone()


def test_one_that_stops_answering_is_restarted_after_a_while(rig):
    assert rig.start(key="key") == 0
    httpx.post(f"{rig.engine.url}/hang", headers={"Authorization": "Bearer key"}, trust_env=False)
    assert rig.node.step(1000) is rig.node.step(vllm.SILENCE_S - 1) is None
    assert len(rig.living()) == 2
    assert (rig.node.step(1), rig.node.step(1), len(rig.starts)) == (None, 0, 2)


def test_a_server_whose_engine_dies_during_a_call_is_not_waited_for(rig, monkeypatch):
    monkeypatch.setattr(process, "WATCH_S", 0.05)
    rig.plan(dies_in_update=True)
    assert rig.start() == 0
    publish_folder(rig.home.path, rig.folders[1])
    assert rig.node.step() is None and rig.is_all_gone()
    assert "one of its processes died" in rig.node.error
    assert rig.node.step(1) == 1


def test_a_version_with_other_tensors_restarts_it(rig):
    assert rig.start() == 0
    publish_folder(rig.home.path, rig.folders[2])
    assert rig.node.step() == 1 and rig.node.error is None
    assert "v000001-" in rig.starts[1]["arguments"][1]


def test_a_withdrawal_only_pauses_it_and_reaches_the_folder_even_if_it_is_down(rig):
    assert rig.start(every_folder=True) == 0
    revoke_after(rig.home.path, "none")
    assert rig.node.step() is None
    version = publish_folder(rig.home.path, rig.folders[1]).version
    assert rig.node.step() == version and len(rig.starts) == 1
    rig.kill()
    rig.node.step()
    revoke_after(rig.home.path, "none")
    assert rig.node.step(60) is None and not (rig.home.path / "engine/current").exists()
    version = publish_folder(rig.home.path, rig.folders[0]).version
    assert rig.node.step() == version and len(rig.starts) == 2


def test_a_pause_stops_it_even_while_it_starts(rig):
    def pause(value):
        rig.home.index.set(PAUSE(value))

    rig.plan(is_slow=True)
    rig.while_starting = lambda: rig.starts and pause(Pause())
    assert rig.start() is None and rig.node.error is None and rig.is_all_gone()
    rig.plan()
    rig.while_starting = lambda: None
    assert rig.node.step(60) is None and len(rig.starts) == 1
    pause(None)
    assert rig.node.step() == 0
    pause(Pause())
    assert rig.node.step() is None and rig.node.error is None and rig.is_all_gone()


def test_a_version_that_is_revoked_while_it_starts_is_never_served(rig):
    rig.plan(is_slow=True)
    rig.while_starting = lambda: rig.starts and revoke_after(rig.home.path, "none")
    assert rig.start() is None and rig.is_all_gone() and not rig.events


def test_forget_deletes_its_log_and_the_link_but_not_the_package(rig):
    assert rig.start() == 0
    rig.engine.close()
    forget(rig.home)
    assert not (rig.home.path / "engine").exists() and Path(plugins.__file__).exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(9, marks=pytest.mark.slow)])
def test_it_ends_with_the_node(rig, number):
    config = rig.root / "node.toml"
    config.write_text(f'engine-command = "{rig.command}"\nvllm-arguments = ["--seed", 7]')
    flags = "--engine", "vllm", "--start-engine", "--config", config
    with closing(NodeProcess(rig.home.path, *flags)) as node:
        node.wait_for("serving", version=0)
        assert len(rig.living()) == 2 and rig.flag("--seed") == "7"
        node.process.send_signal(number)
        assert node.process.wait(30) == (0 if number == signal.SIGTERM else -9)
    assert rig.is_all_gone()


def test_what_could_never_start_is_refused_before_the_node_runs(rig):
    def refused(*flags, command=rig.command):
        usual = "node", "--home", rig.home.path, "--engine", "vllm", "--start-engine"
        return refusal(*usual, "--engine-command", command, *flags)

    assert "cannot find the command" in refused(command=rig.root / "missing")
    assert "printed no release" in refused(command="true")
    assert "--version` failed: it exited with status 1" in refused(command="false")
    assert "never run" in refused("--", "--trust_remote_code")
    assert "stays on loopback" in refused("--", "--host=0.0.0.0")
    assert "the model is the run's" in refused("--", "Qwen/Qwen3-8B")
    assert "like http://127.0.0.1:8000" in refused("--engine-url", "http://0.0.0.0:8000")
    assert "needs --engine vllm" in refused("--engine", "sglang")
    assert "'--seed' has a use only" in refusal("node", "--home", rig.home.path, "--", "--seed")
    with pytest.raises(PulseError, match="our own sampler"):
        rig.start("-sc.method", "ngram", max_batch=8)
    rig.plan(release="0.31.2")
    assert "0.32 or later, not 0.31.2" in refused()
    assert not rig.starts
