"""The `[training]` table of a scenario: the trainer's appetite, the rollouts and the volunteers."""

import math
import random
from statistics import fmean
from typing import Annotated

from msgspec import Meta

from pulse_p2p.rollouts.core.messages import MAX_SLOTS
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.sim.quantities import NONE, Duration, Share, Table, enforce

Speed = Annotated[float, Meta(ge=0.1, le=1e9)]  # tokens a second
Tokens = Annotated[int, Meta(ge=1, le=1_000_000)]
_SAMPLED_REQUESTS = 500


class MachineClass(Table, frozen=True, kw_only=True):
    share: Share = Share(1)
    tokens_per_s: Speed  # for each choice
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
    prompt_tokens_per_s: Speed = 1000


class Training(Table, frozen=True, kw_only=True):
    """A step takes the scenario's `interval`, once the trainer has its batch."""

    batch: Annotated[int, Meta(ge=1, le=Policy.max_waiting)]  # groups in a step
    choices: Annotated[int, Meta(ge=1, le=128)] = 8  # rollouts in a group
    max_staleness: Annotated[int, Meta(ge=0, le=1000)] = 4  # 0 is lock-step
    steps: Annotated[int, Meta(ge=3, le=10_000)] = 90

    prompt_tokens: Tokens = 1000
    reply_tokens: Tokens  # the median
    reply_spread: Annotated[float, Meta(ge=1, le=10)] = 2  # two thirds are within this factor of it
    max_tokens: Tokens = 16_000

    volunteers: tuple[MachineClass, ...]
    stay: Duration | None = None  # on average, before a newcomer takes a volunteer's place
    cheats: Share = NONE

    check: Share = Share(Policy.check_share)
    checker_tokens_per_s: Speed = 20_000

    def __post_init__(self) -> None:
        rules: dict[str, object] = {
            "the shares of `volunteers` must add up to 100%": math.isclose(
                sum(each.share for each in self.volunteers), 1, abs_tol=0.002
            ),
            "`reply_tokens` must be at most `max_tokens`": self.reply_tokens <= self.max_tokens,
            "`stay` must be at least 10 s": self.stay is None or self.stay >= 10,
            "`cheats` must be under 50%, or the gateway doubts its own model": self.cheats < 0.5,
        }
        enforce(rules)

    def lengths(self, seed: int) -> list[int]:
        """A group's, in tokens. They are log-normal, and half of the variance is the prompt's."""
        rng, sigma = random.Random(seed), math.log(self.reply_spread) / math.sqrt(2)
        median = self.reply_tokens * rng.lognormvariate(0, sigma)
        drawn = (median * rng.lognormvariate(0, sigma) for _ in range(self.choices))
        return [min(math.ceil(length), self.max_tokens) for length in drawn]

    def volunteers_for(self, step_s: float) -> float:
        """How many would feed the trainer, if they were always busy and nothing were wasted."""
        group_tokens = fmean(sum(self.lengths(seed)) for seed in range(_SAMPLED_REQUESTS))
        each = sum(kind.share * kind.slots * kind.tokens_per_s for kind in self.volunteers)
        return self.batch * group_tokens / step_s / each
