"""The part of `AsyncGRPOTrainer` that runs in TRL's rollout process: it asks the gateway for each
turn, and reports each reward."""

import asyncio
import logging
import math
import uuid
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutSample, TurnRecord

from pulse_p2p.api.requests import MAX_CHOICES
from pulse_p2p.rollouts.client import Group, Overlong, Rollout, Rollouts
from pulse_p2p.rollouts.client.pace import oldest_to_start_on
from pulse_p2p.rollouts.client.tally import Provenance

log = logging.getLogger(__name__)

OVERLONG = "overlong"  # goes through TRL's queue, for the trainer's log


@dataclass(slots=True)
class Sample(RolloutSample):  # type: ignore[misc]
    made: Provenance = field(kw_only=True)  # of its whole group, whose rewards it depends on


@dataclass
class _Episode:
    """One of TRL's rollouts, which may have many turns."""

    group_id: int
    session_id: str | None  # only if there may be a second turn
    turns: list[tuple[Group, int]] = field(default_factory=list)  # each reply, and its choice
    rollout: Any = None


@dataclass
class _Shared:
    """A request that the episodes of one group can still join."""

    reply: asyncio.Task[Group] = field(init=False)
    choice_count: int = 0


_episode = ContextVar[_Episode]("episode")


class SwarmLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """All of TRL's public hooks may be overridden in a subclass, as with its own loop."""

    def __init__(self, *, client: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        config = self.config
        sampling = {
            "max_tokens": config.max_completion_length,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": config.top_k,
            "min_p": config.min_p,
            "stop_token_ids": list(self.eos_token_ids),
            "top_logprobs": self.num_sampler_logprobs,
            "return_sampling_mask": self.sampling_replay or None,
        }
        self._rollouts = Rollouts(client["url"], **client, **sampling)
        # Earlier versions may be from steps that a restarted trainer has gone back on.
        self._first_version = self.model_version
        self._episodes = defaultdict[int, list[_Episode]](list)  # by group, until it is scored
        # Without a first guess at a rollout's size, TRL would wait for one group before the next.
        self._tokens_per_rollout = float(config.max_completion_length)
        self._joinable: dict[tuple[object, ...], _Shared] = {}

    async def generate_one_turn(self, prompt_ids: list[int]) -> Any:
        episode = _episode.get()
        # TRL asks for each rollout alone. As one request, a group's prompt is read only once.
        key = episode.group_id, episode.session_id, *prompt_ids
        if not (shared := self._joinable.get(key)) or shared.choice_count == MAX_CHOICES:
            shared = self._joinable[key] = _Shared()
            shared.reply = asyncio.create_task(self._ask(shared, key, prompt_ids, episode))
        choice, shared.choice_count = shared.choice_count, shared.choice_count + 1
        try:
            group = await shared.reply
        except Overlong:  # an empty reply ends the episode, whose earlier turns are still learnt
            return TurnRecord(prompt_ids, [])
        episode.turns.append((group, choice))
        return _turn(prompt_ids, group.rollouts[choice])

    async def _ask(
        self, shared: _Shared, key: tuple[object, ...], prompt_ids: list[int], episode: _Episode
    ) -> Group:
        """A new task starts after those that were ready, so by now they have all joined."""
        self._joinable.pop(key, None)
        oldest = oldest_to_start_on(self.model_version, self.config.max_staleness)
        sampling = {
            "n": shared.choice_count,
            "session_id": episode.session_id,
            "min_version": max(oldest, self._first_version),
        }
        try:
            future = self._rollouts.start({"prompt": prompt_ids, "sampling": sampling})
            return await asyncio.wrap_future(future)
        except Overlong as error:
            log.warning("a rollout ends here: %s", error)
            self.rollout_buffer.put_nowait(OVERLONG)
            raise

    async def _generate_and_score_environment(
        self, prompt: Any, tools: list[Any], group_id: int, environment: object
    ) -> tuple[Any, Any]:
        _episode.set(episode := _Episode(group_id, uuid.uuid4().hex if tools else None))
        generate = super()._generate_and_score_environment
        rollout, reward = await generate(prompt, tools, group_id, environment)
        episode.rollout = replace(rollout, turns=[t for t in rollout.turns if t.output_ids])
        self._episodes[group_id].append(episode)
        return episode.rollout, reward

    async def _score_group(self, group: Any) -> list[Sample]:
        # TRL lists a group's rollouts in an order of its own, but keeps each one's very list.
        by_list = {id(e.rollout.completion_ids): e for e in self._episodes.pop(group.group_id)}
        episodes = [by_list[id(ids)] for ids in group.completions_ids]
        if not (replies := [reply for episode in episodes for reply, _ in episode.turns]):
            return []
        made = Provenance.of(replies)
        group.model_version = made.version
        samples = await super()._score_group(group)

        rewards = {reply.id: [math.nan] * len(reply.rollouts) for reply in replies}
        for episode, reward in zip(episodes, group.rewards, strict=True):
            for reply, choice in episode.turns:
                rewards[reply.id][choice] = reward
        for reply_id, values in rewards.items():
            self._rollouts.report(reply_id, values)
        names = [each.name for each in fields(RolloutSample)]
        return [Sample(**{n: getattr(each, n) for n in names}, made=made) for each in samples]

    # TRL's own would question a vLLM server. The gateway does its own admission.

    async def _check_sampling_replay(self) -> None:
        pass

    async def _init_kv_cap(self) -> None:
        pass

    async def _control_loop(self, stop_event: asyncio.Event) -> None:
        await stop_event.wait()


def _turn(prompt_ids: list[int], rollout: Rollout) -> Any:
    ids = logprobs = None
    if tops := rollout.top_logprobs:
        shape = len(tops), max(map(len, tops))
        ids, logprobs = np.full(shape, -1, np.int64), np.full(shape, -math.inf, np.float32)
        for place, top in enumerate(tops):
            ids[place, : len(top)], logprobs[place, : len(top)] = list(top), list(top.values())
    return TurnRecord(
        prompt_ids,
        rollout.tokens,
        rollout.logprobs,
        output_sampling_mask=rollout.sampling_mask,
        output_sampler_ids=ids,
        output_sampler_logprobs=logprobs,
    )
