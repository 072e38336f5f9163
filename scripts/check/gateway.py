"""Requests through a real gateway while volunteers are killed: none lost, doubled or too old.

    python -m scripts.check.gateway [--requests 1000] [--kill-every 3] [--check 0]

Four `serve --work --listen none` processes run a tiny model. Every few seconds one is killed or,
one time in four, frozen with its connection open, and a new one joins. Versions keep coming. Half
of the requests are streams, and half name a `min_version`. At the end every token of every reply is
scored on the version that it names, which a lost or doubled token would not survive.
"""

import argparse
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import httpx
import torch
import transformers

from pulse_p2p.node import status
from tests.model.models import Training, byte_tokenizer, load, tiny
from tests.processes import Forked

VOLUNTEERS, AT_ONCE, TOKENS, MAX_LAG, STEP_S = 4, 24, 32, 1, 5.0
LEAST_REPLIES = 40


class Churn:
    def __init__(self, root: Path, invite: str, stack: ExitStack) -> None:
        self.counts, self._root, self._invite, self._stack = Counter(), root, invite, stack
        self._names = itertools.count()
        self._alive = [self._start() for _ in range(VOLUNTEERS)]

    def _start(self) -> Forked:
        home = self._root / f"volunteer-{next(self._names)}"
        flags = "--join", self._invite, "--work", "--port", 0, "--dtype", "float32"
        volunteer = Forked(home, *flags, "--max-batch", 8, command="serve", listen="none")
        return self._stack.enter_context(closing(volunteer))

    def strike(self) -> None:
        """The oldest, unless the machine is so slow that the next has not started to serve."""
        if not self._alive[1].find("serving"):
            return
        kind = "frozen" if self.counts.total() % 4 == 3 else "killed"
        pid = self._alive.pop(0).process.pid
        os.kill(pid, signal.SIGSTOP if kind == "frozen" else signal.SIGKILL)
        self.counts[kind] += 1
        self._alive.append(self._start())


def ask(
    client: httpx.Client, number: int, head: int, max_lag: int, tokens: int
) -> tuple[list[int], int, list[dict]]:
    """The prompt, the oldest version that may answer it, and the reply's chunks."""
    prompt, is_streamed = random.Random(number).choices(range(256), k=12), number % 4 < 2
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": is_streamed}
    body |= {"logprobs": 0, "return_token_ids": True}
    if number % 2 == 0:
        body["min_version"] = head
    reply = client.post("/completions", json=body)
    lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
    chunks = [json.loads(line) for line in lines or [reply.text]]
    return prompt, body.get("min_version", head - max_lag), chunks


def makers(chunk: dict) -> list[tuple[int, str]]:
    """The version and the weights id that a chunk names for each of its tokens."""
    part = chunk["choices"][0]
    if "usage" not in chunk or "weight_versions" not in part:
        return [(chunk["version"], chunk["system_fingerprint"])] * len(part["token_ids"])
    spans = ((s["version"][1:].split("-"), s["end"] - s["start"]) for s in part["weight_versions"])
    return [(int(version), weights_id) for (version, weights_id), n in spans for _ in range(n)]


@torch.no_grad()
def judge(prompt: list[int], oldest: int, chunks: list[dict], tokens: int, model_of) -> str:
    """`model_of` takes a version and its weights id."""
    if errors := [chunk["error"]["message"] for chunk in chunks if "error" in chunk]:
        return f"lost ({errors[0]})"
    parts = [chunk["choices"][0] for chunk in chunks]
    ids = [token for part in parts for token in part["token_ids"]]
    names = [name for chunk in chunks for name in makers(chunk)]
    if len(ids) != tokens or sum(part["finish_reason"] is not None for part in parts) != 1:
        return "of the wrong length"
    if min(names)[0] < oldest:
        return "too old"
    claimed = [value for part in parts for value in part["logprobs"]["token_logprobs"]]
    given = torch.tensor([prompt + ids])
    true = {name: model_of(*name)(given).logits[0].log_softmax(-1) for name in set(names)}
    for at, (token, name, value) in enumerate(zip(ids, names, claimed, strict=True)):
        if abs(true[name][len(prompt) - 1 + at, token] - value) > 1e-3:
            return "with wrong tokens"
    return "right" if "receipt" in chunks[-1] else "unsigned"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--kill-every", type=float, default=3.0)
    parser.add_argument("--check", type=float, default=0.0)
    options, done, heads, replies = parser.parse_args(), threading.Event(), [], []
    transformers.utils.logging.disable_progress_bar()

    def repeat(action, every_s: float) -> None:
        """On a slow machine it waits for some replies too, or nothing would ever finish."""
        count = 0
        while not done.wait(0.1):
            if len(replies) >= count + LEAST_REPLIES:
                action()
                count = len(replies)
                done.wait(every_s)

    def request(number: int) -> None:
        replies.append(ask(client, number, heads[-1], MAX_LAG, TOKENS))
        if len(replies) % 100 == 0:
            print(f"{len(replies)} replies", file=sys.stderr, flush=True)

    def publish() -> None:
        heads.append(training.publish().version)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        training = Training(Path(folder), tiny(), byte_tokenizer())
        publish()
        publish()
        flags = "--port", 0, "--max-lag", MAX_LAG, "--check", options.check
        gateway = stack.enter_context(closing(Forked(training.home, *flags, command="gateway")))
        stack.callback(lambda: print(gateway.log.read_text(), end="", file=sys.stderr))
        churn = Churn(Path(folder), gateway.wait_for("ready")["invite"], stack)
        client = httpx.Client(base_url=gateway.wait_for("api")["url"], timeout=600, trust_env=False)
        ask(client, 0, heads[-1], MAX_LAG, TOKENS)
        began_at = time.monotonic()
        with ThreadPoolExecutor(AT_ONCE + 2) as pool:
            loops = [
                pool.submit(repeat, churn.strike, options.kill_every),
                pool.submit(repeat, publish, STEP_S),
            ]
            try:
                list(pool.map(request, range(options.requests)))
            finally:
                done.set()
            took_s = time.monotonic() - began_at
            for loop in loops:
                loop.result()
        time.sleep(1.5)  # for the gateway to write its status
        figures = {f.name: f.value for f in status.sections(training.home)["gateway"].figures}
        model_of = cache(lambda version, _: load(training.folders[version], dtype=torch.float32))
        verdicts = Counter(judge(*reply, TOKENS, model_of) for reply in replies)
    carried = sum(len({chunk.get("worker") for chunk in chunks}) > 1 for _, _, chunks in replies)
    print(f"{took_s:.0f} s, {len(heads)} versions, volunteers {dict(churn.counts)}")
    print(f"{figures['jobs_total'] - options.requests - 1:.0f} jobs moved; ", end="")
    print(f"{carried} streams carried on; {figures['dropped']:.0f} volunteers dropped")
    print("replies:", ", ".join(f"{count} {name}" for name, count in verdicts.items()))
    sys.exit(verdicts["right"] != options.requests or bool(figures["dropped"]))


if __name__ == "__main__":
    main()
