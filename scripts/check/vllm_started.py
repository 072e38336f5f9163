"""Runs `node --start-engine` on a real vLLM, with the documented commands and a tiny model.

    python -m scripts.check.vllm_started [--only work|own] -- VLLM_COMMAND [MORE_ARGUMENTS]

First it is a stranger's volunteer, behind a gateway that checks every reply and takes no engine's
own sampler. Then it serves its owner. vLLM is started four times, in a network namespace that has
only loopback, so this needs Linux and root. On a CPU, set VLLM_CPU_KVCACHE_SPACE=1 and add
--enforce-eager.
"""

import argparse
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import transformers

from scripts.check.namespace import isolate
from scripts.check.vllm import CONTEXT, PATIENCE_S, SAMPLING, SIZES, SMALL_CACHE, failures, report
from tests.model.models import Training, byte_tokenizer, tiny
from tests.processes import NodeProcess, cli, eventually

KEY = "the-nodes-key"
CROWD = [letter * 450 for letter in "abcd"]  # these fit in the cache, but not with their replies
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.2}
REQUESTS = {
    "8 choices": {"n": 8},
    "raw logprobs and 20 alternatives": {"logprobs": 20, "logprobs_mode": "raw_logprobs"},
    "top-k, top-p and min-p": {"top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "penalties": PENALTIES,
    "temperature 3": {"temperature": 3},
    "temperature 0": {"temperature": 0},
    "no logprobs": {"logprobs": None},
    "a bias, 201 stop tokens and min_tokens": {
        "logit_bias": {"7": 5},
        "stop_token_ids": [*range(201)],
        "min_tokens": 30,
    },
}


class Started(NodeProcess):
    patience_s = PATIENCE_S

    def __init__(self, home: Path, options: argparse.Namespace, *flags: object, more=()) -> None:
        engine = "--engine", "vllm", "--start-engine", "--engine-command", options.command
        super().__init__(home, *flags, *engine, "--", *SMALL_CACHE, *options.more, *more)

    def family(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def listeners(self) -> list[tuple[str, int]]:
        sockets = (each for child in self.family() for each in child.net_connections())
        return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]

    def preemptions(self) -> float:
        (port,) = {
            words[words.index("--port") + 1]
            for words in map(psutil.Process.cmdline, self.family())
            if "--port" in words
        }
        headers = {"Authorization": f"Bearer {KEY}"}
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", headers=headers, trust_env=False).text
        return float(re.findall(r"\nvllm:num_preemptions_total\S* (\S+)", text)[0])

    def check_end(self, how: str, end: Callable[[], object]) -> None:
        family, began_at = self.family(), time.monotonic()
        end()
        with suppress(AssertionError):
            eventually(lambda: not any(map(_lives, family)), 30)
        took = f"{len(family)} processes, {time.monotonic() - began_at:.1f} s"
        report(len(family) > 2 and not any(map(_lives, family)), f"{how} leaves nothing ({took})")


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def logged(node: NodeProcess) -> Iterator[NodeProcess]:
    with closing(node):
        try:
            yield node
        finally:
            print(node.log.read_text(), end="", file=sys.stderr)


def work(training: Training, gateway: NodeProcess, node: Started) -> None:
    def ask(**fields: object) -> dict:
        usual = SAMPLING | {"prompt": "a" * 70, "max_tokens": 60, "return_weight_versions": True}
        return client.post("/completions", json=usual | fields).json()

    def ask_while(act: Callable[[], object], **fields: object) -> dict:
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(ask, **fields)
            while not pending.done():
                time.sleep(0.05)
                act()
        return pending.result()

    def judge(reply: dict, what: str, is_right: object = True) -> None:
        is_ours = reply.get("worker") == worker and not reply.get("engine")
        tokens = reply.get("usage", {}).get("completion_tokens")
        detail = reply.get("error") or f"{tokens} tokens"
        report(is_right and is_ours and reply["checked"], f"fully checked: {what} ({detail})")

    def step() -> None:
        node.wait_for("serving", version=training.publish().version)

    def versions_in(reply: dict) -> int:
        return max(len(each.get("weight_versions", ())) for each in reply.get("choices", [{}]))

    def standing() -> dict:
        return client.get("/volunteers").json()["volunteers"][0]

    worker = node.wait_for("ready")["peer_id"]
    node.wait_for("serving")
    client = httpx.Client(base_url=gateway.url, timeout=PATIENCE_S, trust_env=False)
    hosts = {host for host, _ in node.listeners()}
    report(hosts == {"127.0.0.1"}, f"it listens on {', '.join(hosts)}")
    for what, fields in REQUESTS.items():
        judge(ask(**fields), what)
    step()  # the first may have to compile the codec
    reply = ask_while(step, n=2, max_tokens=900)
    judge(reply, f"a rollout across {versions_in(reply)} versions", versions_in(reply) > 1)

    for act, least_versions in (lambda: None, 0), (step, 2):
        before = node.preemptions()
        reply = ask_while(act, prompt=CROWD, max_tokens=400, frequency_penalty=0.05)
        count = node.preemptions() - before
        what = f"a penalty, {count:.0f} preemptions and {versions_in(reply) or 1} versions"
        judge(reply, what, count and versions_in(reply) >= least_versions)

    (core,) = (each for each in node.family() if "EngineCor" in each.name())
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(ask, n=2, max_tokens=900)
        eventually(lambda: standing()["running"])
        time.sleep(0.3)
        assert not pending.done()
        core.kill()
        began_at, version = time.monotonic(), training.publish().version
        node.wait_for("serving", version=version)
        took_s = time.monotonic() - began_at
    judge(pending.result(), f"a request that outlived a crash, and a restart of {took_s:.0f} s")
    report(standing()["state"] != "dropped", f"the gateway's word for it is {standing()['state']}")
    node.check_end("killing the node", node.kill)


def serve_its_owner(training: Training, node: Started) -> None:
    client = httpx.Client(base_url=node.url, timeout=PATIENCE_S, trust_env=False)
    for _ in range(3):  # so that the folder on which it started is gone
        node.wait_for("serving", version=training.publish().version)
    chat = {"model": "pulse-p2p", "messages": [{"role": "user", "content": "a"}], "max_tokens": 5}
    reply = client.post("/chat/completions", json=chat | {"logprobs": True})
    is_right = reply.is_success and reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"]
    report(is_right < 0, f"its owner can chat after three steps ({reply.status_code})")
    status = client.post(client.base_url.join("/pause")).status_code
    report(status == httpx.codes.UNAUTHORIZED, f"nobody else can pause it ({status})")
    node.check_end("`pause`", lambda: cli("pause", "--home", node.home))
    node.process.send_signal(signal.SIGTERM)
    report(node.process.wait(30) == 0, "the node stops")


def fail_to_start(node: Started) -> None:
    said = eventually(lambda: re.search(".*could not start.*", node.log.read_text()), PATIENCE_S)
    report("max_model_len" in said[0], "a failed start is one line that names the cause")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["work", "own"])
    parser.add_argument("command")
    parser.add_argument("more", nargs="*")
    options = parser.parse_args()
    isolate()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        training = Training(root := Path(folder), tiny(**SIZES), byte_tokenizer())
        training.publish()
        flags = "--port", 0, "--check", 1, "--max-wait", f"{PATIENCE_S}s"
        with logged(NodeProcess(training.home, *flags, command="gateway")) as gateway:
            join = "--join", gateway.invite
            if options.only != "own":
                flags = *join, "--work", "--engine-key", KEY
                with logged(Started(root / "ann", options, *flags)) as node:
                    work(training, gateway, node)
            if options.only != "work":
                with logged(Started(root / "bob", options, *join)) as node:
                    serve_its_owner(training, node)
                too_long = "--max-model-len", 1000 * CONTEXT
                with logged(Started(root / "cy", options, *join, more=too_long)) as node:
                    fail_to_start(node)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
