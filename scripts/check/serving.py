"""Serve a real model under steady requests while updates arrive, and check every reply.

    python -m scripts.check.serving CHECKPOINT...

A publisher's node and `pulse-p2p serve` run as processes on loopback. Clients ask without pause
while the checkpoints are published in turn. Then each greedy reply, with its logprobs, is compared
for equality with what transformers generates from the checkpoint that the reply names. That
takes `--max-batch 1`, since a batch rounds differently.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.processes import LONG_PATIENCE_S, NodeProcess, cli, eventually

TOKENS = 8
PROMPT = "The capital of France is"
CHAT = [{"role": "user", "content": "What is 17 + 25?"}]


class Answer(NamedTuple):
    is_chat: bool
    version: int
    weights_id: str
    text: str
    logprobs: list[float]


def ask(client: openai.OpenAI, is_chat: bool) -> Answer:
    """A streamed chat, or a whole completion."""
    options: Any = {"model": "pulse-p2p", "max_tokens": TOKENS, "temperature": 0}
    if is_chat:
        stream = client.chat.completions.create(
            messages=CHAT, logprobs=True, stream=True, **options
        )
        parts = list(stream)
        text = "".join(part.choices[0].delta.content for part in parts)
        logprobs = [e.logprob for part in parts for e in part.choices[0].logprobs.content]
    else:
        parts = [client.completions.create(prompt=PROMPT, logprobs=0, **options)]
        text, logprobs = parts[0].choices[0].text, parts[0].choices[0].logprobs.token_logprobs
    ((version, weights_id),) = {(part.version, part.system_fingerprint) for part in parts}
    return Answer(is_chat, version, weights_id, text, logprobs)


def expected(folder: Path, version: int) -> Iterator[Answer]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, weights_id = AutoTokenizer.from_pretrained(folder), cli("hash", folder)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    for is_chat, inputs in ((False, tokenizer(PROMPT, return_tensors="pt")), (True, chat)):
        made = model.generate(
            **inputs,
            max_new_tokens=TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = made.sequences[0, inputs["input_ids"].shape[1] :]
        logprobs = torch.cat(made.logits).log_softmax(-1).gather(1, ids[:, None])[:, 0].tolist()
        text = tokenizer.decode(ids, skip_special_tokens=True)
        yield Answer(is_chat, version, weights_id, text, logprobs)


def serve_all(folders: list[Path], root: Path) -> tuple[list[Answer], list[Exception], list[float]]:
    """The answers, the failures, and the seconds from holding each update to serving it."""
    answers: list[Answer] = []
    failures: list[Exception] = []
    delays_s, done, home = [], threading.Event(), root / "publisher"

    def keep_asking(url: str, is_chat: bool) -> None:
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            while not done.is_set() and len(failures) < 10:
                try:
                    answers.append(ask(client, is_chat))
                except Exception as error:
                    failures.append(error)

    def both_answered(version: int) -> bool:
        return bool(failures) or len({a.is_chat for a in answers if a.version == version}) == 2

    cli("init", "--home", home)
    cli("publish", folders[0], "--home", home)
    with closing(NodeProcess(home)) as seed:
        flags = "--join", seed.invite, "--port", 0, "--device", "cpu", "--max-batch", 1
        flags += "--backend", "torch"  # whose replies are transformers' own, bit for bit
        with (
            closing(NodeProcess(root / "volunteer", *flags, command="serve")) as server,
            ThreadPoolExecutor(2) as clients,
        ):
            server.wait_for("serving", LONG_PATIENCE_S, version=0)
            for is_chat in (False, True):
                clients.submit(keep_asking, server.url, is_chat)
            try:
                for version, folder in enumerate(folders):
                    if version:
                        cli("publish", folder, "--home", home)
                        held, serving = (
                            server.wait_for(e, LONG_PATIENCE_S, version=version)
                            for e in ("held", "serving")
                        )
                        delays_s.append(serving["time"] - held["time"])
                    eventually(partial(both_answered, version), LONG_PATIENCE_S)
            finally:
                done.set()
    return answers, failures, delays_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    warnings.filterwarnings("ignore", "deprecated")  # openai, on /v1/completions
    folders = parser.parse_args().checkpoints
    with tempfile.TemporaryDirectory() as root:
        answers, failures, delays_s = serve_all(folders, Path(root))
    right = list(itertools.chain(*map(expected, folders, itertools.count())))
    wrong = [answer for answer in answers if answer not in right]
    for problem in (*failures, *wrong):
        print(repr(problem))
    print(f"{len(answers)} replies, {len(failures)} failed, {len(wrong)} unlike transformers'")
    print("replies by version:", dict(sorted(Counter(a.version for a in answers).items())))
    distinct = len({tuple(answer.logprobs) for answer in right})
    print(f"{distinct} of the {len(right)} expected answers have logprobs of their own")
    if delays_s:
        median_s = statistics.median(delays_s)
        print(f"held to serving: median {median_s:.2f} s, worst {max(delays_s):.2f} s")
    sys.exit(bool(failures or wrong))


if __name__ == "__main__":
    main()
