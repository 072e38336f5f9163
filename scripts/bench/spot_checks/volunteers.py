"""Honest volunteers that round in different ways, and so stand for different machines."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import trio

from pulse_p2p.api.backend import Event
from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.store.home import Home
from tests.rollouts.checks.replies import Volunteer

Made = list[tuple[Completion, list[Event]]]
# Answers some requests from a home, and meanwhile goes through all of that home's versions.
Answer = Callable[[Path, Sequence[Completion], random.Random], list[list[Event]]]


def _switches(home: Home, tokens: int, rng: random.Random) -> dict[int, int]:
    """The version that takes over after each count of tokens. The first is left for caches."""
    versions = sorted(home.ledger.line)
    versions = versions[1:] or versions
    counts = [0, *sorted(rng.sample(range(1, tokens), len(versions) - 1))]
    return dict(zip(counts, versions, strict=True))


def by_transformers(dtype: str = "bfloat16", attention: str | None = None) -> Answer:
    """A token at a time with transformers' own cache. An older version reads half the prompts."""

    def answer(home: Path, requests: Sequence[Completion], rng: random.Random) -> list[list[Event]]:
        volunteer, replies = Volunteer(home, dtype), []
        if attention:
            volunteer.live.model.set_attn_implementation(attention)
        for request in requests:
            cached = [(0, len(request.prompt) // 2)] if rng.random() < 0.5 else []
            switches = _switches(volunteer.home, request.max_tokens, rng)
            replies.append(volunteer.answer(request, switches, cached))
        return replies

    return answer


def by_server(**options: Any) -> Answer:
    """The built-in server, which is sent all the requests at once."""
    return lambda *arguments: trio.run(partial(_serve, options, *arguments))


async def _serve(
    options: dict[str, Any], path: Path, requests: Sequence[Completion], rng: random.Random
) -> list[list[Event]]:
    home, replies = Home(path), [list[Event]() for _ in requests]
    served = ServedModel(home, **options)
    switches = _switches(home, max(request.max_tokens for request in requests), rng)
    served.switch(home.ledger.line[switches.pop(0)])

    async def follow() -> None:
        for count, version in switches.items():
            while max(map(len, replies)) < count:  # an event is a token of every choice
                await trio.sleep(0.2)
            await trio.to_thread.run_sync(served.switch, home.ledger.line[version])

    async with trio.open_nursery() as following:
        following.start_soon(follow)
        async with trio.open_nursery() as running:
            for request, events in zip(requests, replies, strict=True):
                running.start_soon(served.run, request, events.append)
        following.cancel_scope.cancel()
    served.close()
    return replies
