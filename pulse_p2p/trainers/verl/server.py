"""`Rollouts` as a Ray actor: agent loops ask it for turns, and the trainer for its verdicts.

Each turn comes with a note of who made it. The notes stay with the trajectory in verl's queue, and
so in its checkpoints, and come back here when the trainer is about to learn from it.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.client import Overlong, Rollout, Rollouts
from pulse_p2p.rollouts.client.batches import are_all_overlong
from pulse_p2p.rollouts.client.pace import Pace, oldest_to_start_on
from pulse_p2p.rollouts.client.rollouts import Unweighed
from pulse_p2p.rollouts.client.tally import Provenance

log = logging.getLogger(__name__)

Notes = list[str]  # a `Provenance` in JSON for each turn, since verl's queue stores plain values

_WEIGHING = "algorithm.rollout_correction.rollout_is=token and its bypass_mode=False"
# verl's losses that multiply by the ratio to the old logprobs. Its `gpg` and `dro` do not.
_RATIO_LOSSES = {
    "vanilla",
    "dppo_tv",
    "dppo_kl",
    "gspo",
    "sapo",
    "clip_cov",
    "kl_cov",
    "geo_mean",
    "cispo",
}


def weighs_logprobs(correction: Mapping[str, Any], loss: Mapping[str, Any]) -> bool:
    """Whether verl does, given its `rollout_correction` and the actor's `policy_loss`.

    Its rejection sampling only masks the tokens that are furthest off.
    """
    if not correction.get("bypass_mode"):  # the trainer then computes the old logprobs itself
        return bool(correction.get("rollout_is"))
    if (mode := loss.get("loss_mode", "vanilla")) != "bypass_mode":
        return mode in _RATIO_LOSSES
    own = loss.get("rollout_correction") or {}
    return own.get("loss_type", "ppo_clip") == "ppo_clip" or bool(own.get("rollout_is"))


class Run(Struct):
    """What the Publisher, which is in another process, last said of itself."""

    gateway_url: str | None
    gateway_key: str | None
    version: int | None = None
    stored: Manifest | None = None


class Turn(Struct):
    rollout: Rollout
    note: str
    first_step: int  # verl's `global_steps` for the weights that drew the first token
    last_step: int


class Server:
    """`batch_size` is in groups, and `options` are those of `Rollouts`."""

    def __init__(self, run: Run, batch_size: int, **options: Any) -> None:
        self._run, self._batch_size = run, batch_size
        self._rollouts = Rollouts(run, **options)
        self._pace = Pace(self._rollouts.max_staleness)
        self._steps: dict[int, int] = {}  # by version
        self._oldest_version = 0  # on which a turn may start, whatever the staleness allowed
        self._is_validating = False
        self._error: PulseError | None = None
        self._running_count = self._overlong_count = 0
        self._taken_at: float | None = None
        self._reviewed_at: float | None = None

    # For the checkpoint engine

    def published(self, version: int, step: int) -> None:
        if not self._steps:
            # Earlier versions may be from steps that a resumed trainer has gone back on.
            self._oldest_version = version
        self._steps[version], self._run.version = step, version

    def stored(self, manifest: Manifest) -> None:
        self._run.stored = manifest

    def fail(self, error: PulseError) -> None:
        """Ends training. verl itself would only replace each failed prompt by another, for ever."""
        self._error = self._error or error

    # For agent loops

    async def generate(self, prompt_ids: list[int], fields: Mapping[str, Any]) -> Turn | None:
        """None means that the prompt does not fit the model's context."""
        rollouts = self._rollouts
        staleness = 0 if self._is_validating else rollouts.max_staleness
        oldest = max(oldest_to_start_on(rollouts.version, staleness), self._oldest_version)
        row = {"prompt": prompt_ids, "sampling": {**fields, "min_version": oldest}}
        self._running_count += 1
        try:
            group = await asyncio.wrap_future(rollouts.start(row))
        except Overlong as error:
            self._skip(error)
            return None
        except Unweighed as error:
            self.fail(refusal := BadInput(f"{error}, or set {_WEIGHING}"))
            raise refusal from None
        except PulseError as error:
            self.fail(error)
            raise
        finally:
            self._running_count -= 1
        self._overlong_count = 0
        note = msgspec.json.encode(Provenance.of([group])).decode()
        steps = self._step_of(group.first_version), self._step_of(group.version)
        return Turn(group.rollouts[0], note, *steps)

    # For the trainer

    def validate(self, is_validating: bool) -> None:
        """Validation measures the newest weights, so meanwhile no turn starts on older ones."""
        self._is_validating = is_validating

    def report(self, episodes: Iterable[tuple[Notes, float]]) -> None:
        """Takes each new episode's reward. This is also where the trainer hears of a failure."""
        if self._error:
            raise self._error
        for notes, reward in episodes:
            for reply in _merged(notes).replies:
                self._rollouts.report(reply, [reward])

    async def review(self, finished: Mapping[str, Notes]) -> tuple[set[str], int]:
        """The groups to discard, and how many groups should be under way, counting the others."""
        await asyncio.wrap_future(self._rollouts.look())
        self._note_time(time.monotonic(), is_short=len(finished) < self._batch_size)
        unfit = set()
        for name, notes in finished.items():
            if why := self._rollouts.why_unfit(_merged(notes)):
                unfit.add(name)
                self._rollouts.tally.lost(why)
            if why == "dropped_stale":
                self._pace.went_stale(1 / self._batch_size)
        return unfit, math.floor(self._pace.limit * self._batch_size)

    def take(self, groups: Iterable[Notes]) -> None:
        for notes in groups:
            self._rollouts.tally.used(_merged(notes), self._rollouts.version)
        self._taken_at, self._reviewed_at = time.monotonic(), None

    def stats(self) -> dict[str, float]:
        return self._rollouts.stats()

    # verl's checkpoint manager calls these on a replica's workers. Volunteers update themselves.

    def execute_checkpoint_engine(self, *_: Any, **__: Any) -> None:
        pass

    def update_weights(self, global_steps: int | None = None) -> None:
        pass

    def _step_of(self, version: int) -> int:
        """A version that the owner made by hand counts as the step before it."""
        while version not in self._steps and version > self._oldest_version:
            version -= 1
        return self._steps[version]

    def _skip(self, error: Overlong) -> None:
        self._rollouts.tally.lost("overlong_prompts")
        self._overlong_count += 1
        if self._overlong_count == 1:
            log.warning("a rollout ends here: %s", error)
        elif are_all_overlong(self._overlong_count, self._running_count):
            self.fail(BadInput(f"{self._overlong_count} prompts in a row were too long: {error}"))

    def _note_time(self, now: float, is_short: bool) -> None:
        if self._reviewed_at is not None:
            self._rollouts.tally.waited(now - self._reviewed_at)
            if is_short and self._rollouts.has_room(self._batch_size):
                self._pace.waited(now - self._reviewed_at)
        elif self._taken_at is not None:
            self._pace.stepped(now - self._taken_at)
        self._reviewed_at = now


def _merged(notes: Notes) -> Provenance:
    """An episode with several trajectories gives each of them the same notes."""
    turns = [msgspec.json.decode(note, type=Provenance) for note in dict.fromkeys(notes)]
    return Provenance(
        replies=[reply for turn in turns for reply in turn.replies],
        checked_count=sum(turn.checked_count for turn in turns),
        tokens_by_version=sum((Counter(turn.tokens_by_version) for turn in turns), Counter()),
        version=max(turn.version for turn in turns),
        weights_ids={v: each for turn in turns for v, each in turn.weights_ids.items()},
    )
