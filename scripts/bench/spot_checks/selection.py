"""Whether the trainer's rewards find a volunteer that selects its replies, from end to end.

    python -m scripts.bench.spot_checks.selection

A Publisher with the default checks, `Rollouts` and three volunteers run on loopback. One cheats,
one is honest, and one is honest but slow. The model is a tiny random one. A choice is right if its
last token is among some ids, and the long requests are the hard ones.
"""

import argparse
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx
import torch
import trio
from msgspec.structs import replace

from pulse_p2p import Publisher, Rollouts
from pulse_p2p.api.backend import Event, Piece
from pulse_p2p.api.requests import Generation
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.errors import Unavailable
from pulse_p2p.rollouts.checks.noise import dithered
from pulse_p2p.rollouts.core.transcript import ENGINE_FIELDS
from tests.model.models import byte_tokenizer, tiny
from tests.processes import LOOPBACK, eventually
from tests.rollouts.checks.replies import pieces
from tests.rollouts.volunteers import volunteer

Send = Callable[[Event], None]
_RIGHT_IDS = {32: range(0, 256, 2), 64: range(0, 256, 5)}  # for each length of a choice
_CHOICES, _SLOW_TOKEN_S = 4, 0.1


def reward(ids: list[int]) -> float:
    return float(ids[-1] in _RIGHT_IDS[len(ids)])


def _reward_of(choice: list[Piece]) -> float:
    return reward([piece.tokens[0].id for piece in choice])


class Honest(ServedModel):
    async def _make(self, job: Generation) -> tuple[Any, list[list[Piece]]]:
        """The reply's start, and each choice's pieces."""
        await super().run(job, (events := []).append)
        return events[0], [[p for p in pieces(events) if p.choice == n] for n in range(job.n)]


class Slow(Honest):
    async def run(self, job: Generation, send: Send) -> None:
        start, choices = await self._make(job)
        send(start)
        for step in zip(*choices, strict=True):
            await trio.sleep(_SLOW_TOKEN_S)
            send(list(step))


class BestOfFour(Honest):
    """It rounds differently each time, as four honest machines might."""

    _dither: Any = None

    async def run(self, job: Generation, send: Send) -> None:
        if not self._dither:
            self._dither = dithered(self._live.model, torch.Generator())
            self._dither.__enter__()
        tries = [await self._make(job) for _ in range(4)]
        send(tries[0][0])
        for alike in zip(*(choices for _, choices in tries), strict=True):
            send(max(alike, key=_reward_of))


class Forces(Honest):
    """It says that it is an engine, draws a right last token, and gives its true logprob."""

    async def run(self, job: Generation, send: Send) -> None:
        start, choices = await self._make(job)
        given = [[piece.tokens[0].id for piece in choice[:-1]] for choice in choices]
        bias = dict.fromkeys(_RIGHT_IDS[job.max_tokens], 100.0)
        ending = replace(job, resume=given, logit_bias=bias, logprobs_mode="raw_logprobs")
        send(replace(start, fields=ENGINE_FIELDS))
        for choice, (last,) in zip(choices, (await self._make(ending))[1], strict=True):
            send([*choice[:-1], replace(last, read_by=None)])


class Drops(Honest):
    async def run(self, job: Generation, send: Send) -> None:
        start, choices = await self._make(job)
        if fmean(map(_reward_of, choices)) < 0.5:
            raise Unavailable("out of memory")
        for event in start, *choices:
            send(event)


KINDS = {"best of four": BestOfFour, "forces": Forces, "drops": Drops, "honest": Honest}


def rows(count: int) -> Iterator[dict[str, Any]]:
    for _ in range(count):
        length = random.choice(list(_RIGHT_IDS))
        yield {"prompt": random.choices(range(256), k=12), "sampling": {"max_tokens": length}}


def run(root: Path, kind: type[Honest], most: int) -> list[str]:
    options = {"tokenizer": byte_tokenizer(), "listen": LOOPBACK, "gateway": {"engines": "any"}}
    with Publisher(root / "run", **options) as publisher, ExitStack() as stack:
        publisher.publish(tiny())
        url, names, earned = f"{publisher.gateway_url}/volunteers", {}, dict[str, list[float]]()
        get = stack.enter_context(httpx.Client(trust_env=False, timeout=60)).get
        for name, each in ("cheat", kind), ("honest", Honest), ("slow", Slow):
            stack.enter_context(volunteer(root / name, publisher.invite, each))
            (worker,) = eventually(
                lambda: {v["worker"] for v in get(url).json()["volunteers"]} - {*names}
            )
            names[worker], earned[name] = name, []
        rollouts = stack.enter_context(Rollouts(publisher, n=_CHOICES, ignore_eos=True))
        for groups in rollouts.batches(rows(most), 10):
            for group in groups:
                rollouts.report(group, rewards := [reward(each.tokens) for each in group.rollouts])
                earned[names[group.rollouts[0].worker]].append(fmean(rewards))
            listed = get(url).json()["volunteers"]
            if dropped := [v for v in listed if v["state"] == "dropped"]:
                break
    found = (f"{names[v['worker']]}: {v['reason']}; {len(v['suspect'])} suspect" for v in dropped)
    shares = (f"{len(each)} ({fmean(each or [0]):.2f})" for each in earned.values())
    return [str(sum(map(len, earned.values()))), *shares, "; ".join(found) or "nobody"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--requests", type=int, default=500, help="at most, for each kind")
    options = parser.parse_args()
    print(f"| Cheat | Requests | Its replies (reward) | Honest | Slow | Dropped |\n{'|---' * 6}|")
    for name in options.only:
        with tempfile.TemporaryDirectory() as root:
            print(
                f"| {' | '.join([name, *run(Path(root), KINDS[name], options.requests)])} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
