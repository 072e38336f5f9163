"""The figures for the trainer's log, and the record of which replies it was given."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Literal, Self

from cachetools import FIFOCache
from msgspec import Struct

from pulse_p2p.rollouts.client.groups import Group

log = logging.getLogger(__name__)

Loss = Literal["dropped_stale", "dropped_suspect", "overlong_prompts"]

_COUNTS = "wait_s", "dropped_stale", "dropped_suspect", "overlong_prompts", "used_suspect"
_REMEMBERED_REPLIES = 1 << 18


class Provenance(Struct):
    """Who made some rollouts and with which versions, without their tokens."""

    replies: list[str]
    checked_count: int  # of the replies
    tokens_by_version: dict[int, int]
    version: int  # that of the last token
    weights_ids: dict[int, str]  # of the versions on which the replies began

    @classmethod
    def of(cls, groups: Iterable[Group]) -> Self:
        groups = {group.id: group for group in groups}.values()
        versions = (rollout.versions for group in groups for rollout in group.rollouts)
        return cls(
            replies=[group.id for group in groups],
            checked_count=sum(group.rollouts[0].checked for group in groups),
            tokens_by_version=Counter(chain.from_iterable(versions)),
            version=max(group.version for group in groups),
            weights_ids={group.first_version: group.weights_id for group in groups},
        )


class Tally:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums = defaultdict[str, float](float)
        self._used = FIFOCache[str, int](_REMEMBERED_REPLIES)  # the trainer's version, by reply
        self._suspect_count = 0

    def waited(self, duration_s: float) -> None:
        with self._lock:
            self._sums["wait_s"] += duration_s

    def lost(self, why: Loss) -> None:
        with self._lock:
            self._sums[why] += 1

    def used(self, made: Provenance, version: int) -> None:
        """The trainer got these rollouts when its weights were `version`."""
        ages = {max(version - each, 0): count for each, count in made.tokens_by_version.items()}
        with self._lock:
            sums = self._sums
            sums["replies"] += len(made.replies)
            sums["checked"] += made.checked_count
            sums["tokens"] += sum(ages.values())
            sums["ages"] += sum(age * count for age, count in ages.items())
            sums["age_max"] = max([sums["age_max"], *ages])
            sums["staleness_max"] = max(sums["staleness_max"], version - made.version)
            self._used.update(dict.fromkeys(made.replies, version))

    def review(self, suspects: Mapping[str, str]) -> None:
        """Logs, once each, the suspect replies that it is too late to discard."""
        with self._lock:
            if len(suspects) == self._suspect_count:
                return
            self._suspect_count = len(suspects)
            by_volunteer = defaultdict[str, dict[str, int]](dict)
            for reply, volunteer in suspects.items():
                if reply in self._used:
                    by_volunteer[volunteer][reply] = self._used.pop(reply)
                    self._sums["used_suspect"] += 1
        for volunteer, used in by_volunteer.items():
            log.warning(
                "the volunteer %s was dropped, and the trainer has used %d of its suspect replies; "
                "version %d is the last that learnt nothing from them: %s",
                *(volunteer, len(used), min(used.values()), " ".join(used)),
            )

    def take(self) -> dict[str, float]:
        """The figures since the last call."""
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
        figures = {name: sums[name] for name in _COUNTS}
        if sums["replies"]:
            figures["checked_share"] = sums["checked"] / sums["replies"]
            figures["staleness_max"] = sums["staleness_max"]
            figures["token_age_mean"] = sums["ages"] / max(sums["tokens"], 1)
            figures["token_age_max"] = sums["age_max"]
        return figures
