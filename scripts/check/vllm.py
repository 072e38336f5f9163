"""Drives a real vLLM: updates, rollouts across versions, its limits, its death and a withdrawal.

    python -m scripts.check.vllm [--only driver|gateway] -- vllm serve [MORE_ARGUMENTS]

It appends a tiny model and its own flags to that command, and starts it twice. Everything runs in a
network namespace that has only loopback, with vLLM's usage reports off, so it needs Linux and root.
On a CPU, set VLLM_CPU_KVCACHE_SPACE=1 and add --enforce-eager.

The first part steps the node's own classes by hand, so that each race is certain to happen, and
scores every token with transformers under the history that its reply claims. The second runs the
documented commands behind a gateway that checks every reply. vllm_started.py checks
`--start-engine`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import httpx
import torch
import transformers
import trio

from pulse_p2p.api.backend import Start
from pulse_p2p.api.requests import Chat, Completion, Message
from pulse_p2p.engines.engine import EngineSettings
from pulse_p2p.engines.external.vllm import Vllm
from pulse_p2p.engines.folders import Folders
from pulse_p2p.engines.generating import EngineBackend
from pulse_p2p.errors import Unavailable
from pulse_p2p.store.home import Home
from scripts.check.namespace import isolate
from tests.model.following import Stepped, publish_folder, revoke_after
from tests.model.models import Training, byte_tokenizer, load, tiny
from tests.processes import NodeProcess, eventually

CONTEXT, SWITCHES, PATIENCE_S = 1024, 20, 600
SIZES = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.1}
MOST_ERROR = 0.3  # of one token's logprob; rounding in BF16 gives up to 0.17
SAMPLING = {"temperature": 0.8, "ignore_eos": True, "logprobs": 0}
# Room for two whole contexts, so that four long choices get preempted.
SMALL_CACHE = (
    f"--max-model-len={CONTEXT}",
    "--block-size=32",
    f"--num-gpu-blocks-override={2 * CONTEXT // 32 + 4}",
)
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}
failures = []


def report(is_right: object, what: str) -> None:
    print("ok  " if is_right else "FAIL", what, flush=True)
    if not is_right:
        failures.append(what)


class Server:
    def __init__(self, command: list[str], model: Path) -> None:
        flags = "--host", "127.0.0.1", "--logprobs-mode", "processed_logprobs", *SMALL_CACHE
        self._command, self._folder = [*command, model.name, *flags], model.parent
        self._log = model.with_name("vllm.log")
        self.http = httpx.Client(base_url=Vllm.USUAL_URL, timeout=PATIENCE_S, trust_env=False)

    def start(self) -> None:
        environment = os.environ | QUIET | {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": ""}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(self._is_up, PATIENCE_S)

    def _is_up(self) -> bool:
        assert self._process.poll() is None, self._log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @property
    def is_paused(self) -> bool:
        return self.http.get("/is_paused").json()["is_paused"]


class Driver:
    """A node's engine and backend, on a follow loop that is stepped by hand."""

    def __init__(self, training: Training) -> None:
        self.training, home = training, Home(training.home)
        folders = Folders(home, training.root / "engine")
        self.engine = Vllm(home, folders, EngineSettings("vllm", max_batch=8))
        self.node = Stepped(home, self.engine)
        self.backend = EngineBackend(training.home, lambda: self.engine)
        self._model = cache(lambda v: load(training.folders[v], dtype=torch.float32))

    async def step(self) -> int | None:
        return await trio.to_thread.run_sync(self.node.step, 60)

    async def rollout(self, n: int, tokens: int, switches: int = 0, before=lambda: None):
        """The versions are published first, and loaded at even distances through the reply."""
        manifests, events = [self.training.publish() for _ in range(switches)], []
        fields = SAMPLING | {"n": n, "max_tokens": tokens, "logprobs_mode": "processed_logprobs"}
        began_at, most = time.monotonic(), n * tokens * 0.8
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                self.backend.run, Completion(prompt="a" * 70, **fields), events.append
            )
            for at, manifest in enumerate(manifests, 1):
                while sum(len(e) for e in events if isinstance(e, list)) < most * at / switches:
                    await trio.sleep(0.01)
                await trio.to_thread.run_sync(before)
                await trio.to_thread.run_sync(self.engine.switch, manifest)
        return Rollout(events, time.monotonic() - began_at, self._model)

    async def refusal(self, request) -> str:
        return await refused(self.backend.run(request, lambda _: None))


async def refused(run: Awaitable[None]) -> str:
    try:
        await run
    except Unavailable as error:
        return str(error)
    return ""


class Rollout:
    def __init__(self, events: list, took_s: float, model_of) -> None:
        self.took_s, self._model_of, self._prompt = took_s, model_of, events[0].prompts[0]
        self._choices: dict[int, list] = {}
        self.versions = [event.version for event in events if isinstance(event, Start)]
        for event in events:
            if isinstance(event, Start):
                version = event.version
            else:
                for piece in event:
                    self._choices.setdefault(piece.choice, []).append((version, piece))
        self.rereads = sum(p.read_by == [] for said in self._choices.values() for _, p in said)

    def error(self, *, as_if_reread: bool = False) -> float:
        """The largest error in a logprob, under the claimed history or a wrong one."""
        return max(self._error(said, as_if_reread) for said in self._choices.values())

    @torch.no_grad()
    def _error(self, said: list, as_if_reread: bool) -> float:
        ids, kept, errors, readings = list(self._prompt), None, [], 0
        keys = [(v, readings := readings + (piece.read_by == [])) for v, piece in said]
        for (version, _), group in groupby(zip(keys, said, strict=True), lambda pair: pair[0]):
            pieces = [piece for _, (_, piece) in group]
            tokens = [token for piece in pieces for token in piece.tokens]
            ids += [token.id for token in tokens]
            if as_if_reread or kept is None or pieces[0].read_by == []:
                kept = transformers.DynamicCache()
            unread = torch.tensor([ids[kept.get_seq_length() : -1]])
            logits = self._model_of(version)(unread, cache=kept).logits[0, -len(tokens) :]
            rows = (logits / SAMPLING["temperature"]).log_softmax(-1)
            errors += [
                abs(row[t.id].item() - t.logprob) for row, t in zip(rows, tokens, strict=True)
            ]
        return max(errors)

    def judge(self, is_right: object, what: str) -> None:
        error = self.error()
        figures = f"{len(self.versions)} versions, {self.rereads} readings again, error {error:.3f}"
        report(is_right and error < MOST_ERROR, f"{what} ({figures}, {self.took_s:.1f} s)")


async def drive(root: Path, training: Training, server: Server) -> None:
    other = Training(root / "other", tiny(**SIZES, num_hidden_layers=3), byte_tokenizer())
    other.publish()
    stranger = Driver(other)
    is_left_alone = await stranger.step() is None and not server.is_paused
    report(is_left_alone and "another model" in stranger.node.error, stranger.node.error)

    training.publish()
    driver = Driver(training)
    report(await driver.step() == 1, f"version 1 is loaded ({driver.node.error or 'no error'})")
    report(driver.backend.capacity().context == CONTEXT, f"it offers {driver.backend.capacity()}")
    (await driver.rollout(2, 900)).judge(True, "a rollout with no update")
    long = await driver.rollout(2, 900, SWITCHES)
    long.judge(len(long.versions) > SWITCHES / 2 and not long.rereads, "keys and values are kept")
    wrong = long.error(as_if_reread=True)
    report(wrong > MOST_ERROR, f"a false history would have shown (error {wrong:.3f})")
    (await driver.rollout(2, 20)).judge(True, "the same prompt gets no older version's prefix")
    crowded = await driver.rollout(4, 800, 4)
    crowded.judge(crowded.rereads, "preempted choices say that they were read again")
    direct = partial(server.http.post, "/v1/completions", json={"prompt": "a" * 70})
    shared = await driver.rollout(2, 600, 2, before=direct)
    shared.judge(shared.rereads, "jobs are read again when another client uses the engine")

    for request, words in [
        (Chat(messages=[Message("user", "a" * 980)], ignore_eos=True), "holds only 1,024"),
        (Completion(prompt="a", temperature=3), "temperature_above_2"),
        (Completion(prompt="a", stop_token_ids=[*range(201)]), "many_stop_tokens"),
        (Completion(prompt="a", temperature=0.5, logprobs=0), "raw_logprobs"),
    ]:
        report(words in (why := await driver.refusal(request)), f"not the client's fault: {why}")

    head, events = await driver.step(), []
    server.close()
    await trio.to_thread.run_sync(server.start)
    why = await refused(driver.backend.run(Completion(prompt="a", max_tokens=1), events.append))
    report(why and not events, f"no token after a restart that the node has not seen: {why}")
    await driver.step()
    again = await driver.rollout(2, 20)
    again.judge(again.versions == [head], "the version is loaded again")

    revoke_after(training.home, "none")
    is_withdrawn = await driver.step() is None and not driver.backend.capacity().slots
    report(is_withdrawn and server.is_paused, "a withdrawal pauses it, and it offers no slots")
    publish_folder(training.home, training.folders[0])
    report(await driver.step() == 0, "it serves the next good version")


def work(root: Path, server: Server, stack: ExitStack) -> None:
    def start(home: Path, *flags: object, **options: str) -> NodeProcess:
        started = stack.enter_context(closing(NodeProcess(home, *flags, **options)))
        stack.callback(lambda: print(started.log.read_text(), end="", file=sys.stderr))
        return started

    def ask(**fields: object) -> dict:
        route = "/chat/completions" if "messages" in fields else "/completions"
        return client.post(route, json=fields).json()

    training = Training(root / "work", tiny(**SIZES), byte_tokenizer())
    training.publish()
    gateway = start(training.home, "--port", 0, "--check", 1, "--engines", "any", command="gateway")
    join = "--join", gateway.invite, "--work"
    node = start(root / "node", *join, "--engine", "vllm")
    engines_id = node.wait_for("ready")["peer_id"]
    node.wait_for("serving", PATIENCE_S)
    client = httpx.Client(base_url=gateway.url, timeout=PATIENCE_S, trust_env=False)
    with ThreadPoolExecutor(1) as pool:
        fields = SAMPLING | {"max_tokens": 900, "return_weight_versions": True}
        pending = pool.submit(ask, prompt="a" * 70, n=2, **fields)
        while not pending.done():
            node.wait_for("serving", version=training.publish().version)
            time.sleep(0.5)
    reply = pending.result()
    count = len(reply["choices"][0].get("weight_versions", [])) if "choices" in reply else 0
    what = f"a rollout across {count} versions passes the gateway's check"
    report(reply.get("checked") and count > 1, f"{what} {reply.get('error', '')}")

    start(root / "builtin", *join, "--port", 0, command="serve").wait_for("serving", PATIENCE_S)
    for what, fields in {
        "temperature 3": {"prompt": "a", "temperature": 3},
        "201 stop tokens": {"prompt": "a", "stop_token_ids": [*range(201)]},
        "a prompt past vLLM's context": {"prompt": "a" * 1100},
    }.items():
        reply = ask(**fields)
        report(reply.get("worker") not in (None, engines_id), f"another volunteer takes {what}")
    reply = ask(messages=[{"role": "user", "content": "a"}])
    report("choices" in reply, f"a chat with no max_tokens is answered {reply.get('error', '')}")
    server.close()
    eventually(lambda: "cannot reach vLLM" in node.log.read_text())
    began_at, reply = time.monotonic(), ask(prompt="a")
    took_s = time.monotonic() - began_at
    report(reply.get("worker") not in (None, engines_id), f"dead, it gets no job ({took_s:.1f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["driver", "gateway"])
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    isolate()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        training = Training(root := Path(folder), tiny(**SIZES), byte_tokenizer())
        training.publish()
        server = stack.enter_context(closing(Server(arguments.command, training.folders[0])))
        server.start()
        print("vLLM", server.http.get("/version").json()["version"], flush=True)
        if arguments.only != "gateway":
            trio.run(drive, root, training, server)
        if arguments.only != "driver":
            work(root, server, stack)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
