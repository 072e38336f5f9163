"""Measure what the prefix cache saves an episode, through a real gateway and volunteer on loopback.

    python -m scripts.bench.episode [--model NAME] [--turns N]

The same episode is played twice: once as a trainer would, and once with a new `cache_salt` in each
turn, so that nothing is reused. Every turn answers in JSON, under a schema.
"""

import argparse
import json
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch
import transformers

from pulse_p2p import Publisher
from scripts.bench.long_rollout import serving_figures
from tests.processes import LONG_PATIENCE_S, LOOPBACK, NodeProcess

MOVES = ["north", "south", "east", "west"]
SCHEMA = {
    "type": "object",
    "properties": {"move": {"enum": MOVES}},
    "required": ["move"],
    "additionalProperties": False,
}


def play(run: Publisher, turns: int, sentences: int, *, reuses: bool) -> None:
    messages = []
    for turn in range(turns):
        seen = (f"Room {turn}.{n} has a door to the {MOVES[n % 4]}." for n in range(sentences))
        messages.append({"role": "user", "content": " ".join(seen)})
        body = {"messages": messages, "max_tokens": 32, "seed": 1}
        body["structured_outputs"] = {"json": SCHEMA, "disable_any_whitespace": True}
        reply = httpx.post(
            f"{run.gateway_url}/chat/completions",
            json=body | {"cache_salt": f"{turns} {reuses or turn}"},
            headers={"authorization": f"Bearer {run.gateway_key}"},
            timeout=LONG_PATIENCE_S,
            trust_env=False,
        )
        messages.append(reply.raise_for_status().json()["choices"][0]["message"])
        assert json.loads(messages[-1]["content"])["move"] in MOVES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--sentences", type=int, default=12, help="in each turn's observation")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    settings: dict[str, Any] = {"listen": [LOOPBACK], "gateway": {"check": 0}}
    with (
        tempfile.TemporaryDirectory() as root,
        Publisher(Path(root, "run"), tokenizer=tokenizer, **settings) as run,
    ):
        run.publish(model, step=0)
        run.wait()
        flags = "--join", run.invite, "--work", "--port", 0
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        volunteer = NodeProcess(Path(root, "volunteer"), *flags, command="serve", env=environment)
        with closing(volunteer):
            volunteer.wait_for("serving", LONG_PATIENCE_S)
            play(run, 1, 1, reuses=False)  # waits for the volunteer's session, and warms it up
            process = psutil.Process(volunteer.process.pid)
            for reuses in True, False:
                read = serving_figures(volunteer)["read_tokens_total"]
                began_s = sum(process.cpu_times()[:2])
                play(run, options.turns, options.sentences, reuses=reuses)
                took_s = sum(process.cpu_times()[:2]) - began_s
                read = serving_figures(volunteer)["read_tokens_total"] - read
                name = "with the cache" if reuses else "without it"
                print(f"{name}: the volunteer read {read:,.0f} tokens in {took_s:.1f} s of CPU")


if __name__ == "__main__":
    main()
