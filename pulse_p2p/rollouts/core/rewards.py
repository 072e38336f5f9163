"""Finds a volunteer that selects its replies, which no check of a single reply can show.

Requests are dealt without regard to their prompts, so every honest volunteer earns the same rewards
on average. Rewards rise with training and have any scale, so a reply is only ranked, from 0 to 1,
against other volunteers' replies to requests that were dealt at about the same time. A volunteer is
accused when its ranks stay high for too long to be chance (Page's CUSUM over a betting score).

A slow volunteer loses its long jobs, and those may be the ones with low rewards. So a request that
the gateway moved counts for the volunteer that was dealt it, and one with no reward ranks lowest.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from pulse_p2p.rollouts.core.roster import MAX_REMEMBERED

_COHORT = 32  # requests that are ranked against each other
_COHORT_S = 300.0  # how long a cohort waits for rewards after its last request has ended
_MAX_COHORTS = 512
_ALLOWANCE = 0.05  # an honest mean rank may be this far above a half, as when a link often breaks
_STAKE = 0.9  # the share of the winnings so far that the lowest rank loses
_LIMIT = 10.0  # the log of the winnings; with the allowance, chance gets there once in millions
_MEMORY = 128  # ranks in a volunteer's running mean
_LEAST_RANKS, _LEAST_VOLUNTEERS = 10, 3


class Selector(NamedTuple):
    volunteer: str
    since: float  # when the first of the requests that show it was dealt


@dataclass(slots=True)
class _Deal:
    volunteer: str
    prompt: Hashable
    dealt_at: float
    is_open: bool = True
    reward: float | None = None


@dataclass(eq=False, slots=True)
class _Cohort:
    kind: Hashable
    deals: dict[str, _Deal] = field(default_factory=dict)  # by request
    dealt_count: int = 0
    changed_at: float = 0.0


@dataclass(slots=True)
class _Record:
    score: float = 0.0
    since: float = 0.0
    mean_rank: float = 0.5
    rank_count: int = 0


class Rewards:
    def __init__(self) -> None:
        self._filling: dict[Hashable, _Cohort] = {}
        self._cohorts: dict[_Cohort, None] = {}  # oldest first
        self._cohort_of: dict[str, _Cohort] = {}
        self._records = LRUCache[str, _Record](MAX_REMEMBERED)

    def dealt(
        self, request: str, volunteer: str, kind: Hashable, prompt: Hashable, now: float
    ) -> None:
        """Only requests of one `kind` are compared."""
        cohort = self._filling.setdefault(kind, _Cohort(kind))
        cohort.deals[request] = _Deal(volunteer, prompt, now)
        cohort.dealt_count, cohort.changed_at = cohort.dealt_count + 1, now
        self._cohorts[cohort], self._cohort_of[request] = None, cohort
        if cohort.dealt_count == _COHORT:
            del self._filling[kind]

    def given_up(self, request: str) -> None:
        """Its volunteer chose not to finish it, so another's reward must not hide that choice."""
        if cohort := self._cohort_of.pop(request, None):
            del cohort.deals[request]

    def ended(self, request: str, now: float) -> None:
        if cohort := self._cohort_of.get(request):
            cohort.deals[request].is_open, cohort.changed_at = False, now

    def rewarded(self, request: str, reward: float) -> None:
        if cohort := self._cohort_of.get(request):
            cohort.deals[request].reward = reward

    def selectors(self, now: float) -> Iterator[Selector]:
        """Ranks the cohorts that have all the rewards that they will get."""
        for cohort in list(self._cohorts):
            deals, is_full = cohort.deals.values(), cohort.dealt_count == _COHORT
            is_old = now - cohort.changed_at >= _COHORT_S and not any(d.is_open for d in deals)
            is_whole = is_full and all(deal.reward is not None for deal in deals)
            if is_whole or is_old or len(self._cohorts) > _MAX_COHORTS:
                del self._cohorts[cohort]
                if not is_full:
                    del self._filling[cohort.kind]
                for request in cohort.deals:
                    del self._cohort_of[request]
                if ranks := list(_ranks(list(deals))):
                    usual = self._usual_rank()
                    yield from (each for pair in ranks if (each := self._add(*pair, usual)))

    def _usual_rank(self) -> float | None:
        """One volunteer that picks its worst replies raises the ranks of all the others alike."""
        means = [r.mean_rank for r in self._records.values() if r.rank_count >= _LEAST_RANKS]
        return statistics.median_high(means) if len(means) >= _LEAST_VOLUNTEERS else None

    def _add(self, deal: _Deal, rank: float, usual: float | None) -> Selector | None:
        record = self._records.setdefault(deal.volunteer, _Record())
        record.since = min(record.since, deal.dealt_at) if record.score else deal.dealt_at
        fair = max(usual or 0.0, 0.5) + _ALLOWANCE
        record.score = max(record.score + math.log1p(_STAKE * (rank / fair - 1)), 0.0)
        record.rank_count += 1
        record.mean_rank += (rank - record.mean_rank) / min(record.rank_count, _MEMORY)
        margin = 2 * _ALLOWANCE + min(record.rank_count, _MEMORY) ** -0.5
        if record.score < _LIMIT or usual is None or record.mean_rank < usual + margin:
            return None
        del self._records[deal.volunteer]
        return Selector(deal.volunteer, record.since)


def _ranks(deals: list[_Deal]) -> Iterator[tuple[_Deal, float]]:
    """Replies to one prompt have similar rewards, so they count once unless others had it too."""
    by_prompt = defaultdict[Hashable, list[_Deal]](list)
    for deal in deals:
        by_prompt[deal.prompt].append(deal)
    unshared = []
    for same in by_prompt.values():
        if len({deal.volunteer for deal in same}) > 1:
            yield from _ranks_among(same)
        else:
            unshared.append(same[0])
    yield from _ranks_among(unshared)


def _ranks_among(deals: list[_Deal]) -> Iterator[tuple[_Deal, float]]:
    """Every other volunteer has the same weight, however many replies it has."""
    rewards = defaultdict[str, list[float]](list)
    for deal in deals:
        if deal.reward is not None:
            rewards[deal.volunteer].append(deal.reward)
    for volunteer in dict.fromkeys(deal.volunteer for deal in deals):
        if others := [given for other, given in rewards.items() if other != volunteer]:
            # Ranks against the same few rewards share their luck, so only so many count.
            count = round(len(others) * statistics.harmonic_mean(map(len, others)))
            for deal in [deal for deal in deals if deal.volunteer == volunteer][:count]:
                yield deal, statistics.fmean(_rank(deal.reward, given) for given in others)


def _rank(reward: float | None, others: list[float]) -> float:
    if reward is None:
        return 0.0
    return statistics.fmean((reward > other) + (reward == other) / 2 for other in others)
