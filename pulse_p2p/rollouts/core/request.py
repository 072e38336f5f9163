"""A client's request, from its arrival to its end, and the queues in which requests wait."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from pulse_p2p.api.backend import Piece
from pulse_p2p.api.requests import Chat, Generation
from pulse_p2p.common.formats import digest_of
from pulse_p2p.rollouts.core.messages import Cause
from pulse_p2p.rollouts.core.policy import Policy, Run
from pulse_p2p.rollouts.core.roster import Volunteer
from pulse_p2p.rollouts.core.transcript import prompt_ids, scores_prompts

NEWEST = 2**63
_FIRST_REFUSAL_S = 1.0
_MAX_CONTEXTS = 64
_numbers = itertools.count()


class Refusal(NamedTuple):
    reason: str
    version: int | None  # that the volunteer served
    cause: Cause
    lasts_s: float
    until: float  # when it may be asked again


class Request:
    """All its jobs have one seed, so another volunteer would draw the same tokens up to near ties.

    If any replies are checked, every job asks for logprobs, so a volunteer cannot tell which.
    """

    def __init__(
        self, id_: str, asked: Generation, policy: Policy, run: Run, seed: int, now: float
    ) -> None:
        self.id, self.wants_check, self.session = id_, asked.check, asked.session_id
        self.number = next(_numbers)  # in order of arrival
        self.is_streamed = asked.stream and not scores_prompts(asked)  # an echo cannot be resumed
        self.asked = _for_volunteers(asked, seed, needs_logprobs=policy.check_share > 0)
        self._max_lag, self.needs = policy.max_lag, self.asked.needs
        self.prompts = prompt_ids(asked)
        lengths = [len(ids or ()) for ids in self.prompts]
        self.prompt_tokens = sum(lengths)
        longest = max(lengths) + (NEWEST if asked.max_tokens is None else asked.max_tokens)
        context = run.limits(asked.version).context
        self.is_known_to_fit = bool(context) and None not in self.prompts
        self.context = min(longest, context or NEWEST)  # the most that a prompt and choice come to
        # The ids of each choice that a stream's client has, or None once the choice has ended.
        self._sent: list[list[int] | None] = [[] for _ in range(asked.n * len(lengths))]
        self.choice_count = len(self._sent)
        self.queued_at = self.hopeful_at = now  # the latter is when somebody could last take it
        self.job: int | None = None
        self.failures = 0
        self.is_later_turn = False
        self.refusals: dict[Volunteer, Refusal] = {}
        self.last_turn: Volunteer | None = None  # who has its episode's earlier turns in a cache

    @property
    def likeness(self) -> tuple[Hashable, Hashable]:
        """What requests share if their rewards can be compared, and which prompt this one has."""
        lengths = self.context.bit_length(), (self.asked.max_tokens or 0).bit_length()
        prompt = hash(tuple(self.prompts[0] or [self.number]))
        return (self.needs, self.choice_count, *lengths), prompt

    def versions(self, run: Run) -> range:
        """Those that may answer. The lag is counted when a job starts."""
        if self.asked.version is not None:
            return range(self.asked.version, self.asked.version + 1)
        lagging = max(run.head - self._max_lag, 0)
        return range(lagging if self.asked.min_version is None else self.asked.min_version, NEWEST)

    def why_not(self, volunteer: Volunteer) -> str | None:
        """Why this does not fit what a volunteer says that it can do."""
        if lacking := self.needs & volunteer.capacity.lacks:
            return f"cannot give {min(lacking)}"
        if (context := volunteer.capacity.context) is not None and context < self.context:
            return f"holds only {context:,} tokens, so lower max_tokens"
        return None

    def refused(self, volunteer: Volunteer, reason: str, cause: Cause, now: float) -> None:
        earlier = self.refusals.get(volunteer)
        lasts_s = 2 * earlier.lasts_s if earlier else _FIRST_REFUSAL_S
        self.refusals[volunteer] = Refusal(reason, volunteer.version, cause, lasts_s, now + lasts_s)

    def rest(self, min_version: int) -> Generation:
        """Asks for what the client does not have yet."""
        resume = [ids if ids is None else ids[:] for ids in self._sent]
        is_begun = any(ids != [] for ids in resume)
        return replace(self.asked, min_version=min_version, resume=resume if is_begun else None)

    def streamed(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.finish:
                self._sent[piece.choice] = None
            elif (ids := self._sent[piece.choice]) is not None:
                ids += [token.id for token in piece.tokens]

    def retry(self, now: float) -> None:
        self.failures += 1
        self.queued_at = self.hopeful_at = now
        self.needs, self.last_turn = self.rest(0).needs, None


def _for_volunteers(asked: Generation, seed: int, *, needs_logprobs: bool) -> Generation:
    """Leaves out what names the client, and whether it wants a check."""
    asked = replace(
        asked,
        seed=seed if asked.seed is None else asked.seed,
        logprobs_mode=asked.logprobs_mode or "processed_logprobs",  # which trainers divide by
        for_gateway=True,
        user="",
        model="",
        session_id="",
        cache_salt=asked.cache_salt and digest_of(asked.cache_salt.encode()).hex(),  # a secret
        check=False,
    )
    if isinstance(asked, Chat):
        return replace(asked, metadata={}, logprobs=asked.logprobs or needs_logprobs)
    return replace(asked, logprobs=0) if needs_logprobs and asked.top_count is None else asked


class Backlog:
    """Requests without a job. Those that would go to the same volunteers share a queue.

    A request that waits for a new version therefore holds up none that could run now.
    """

    def __init__(self) -> None:
        self.choice_count = 0
        self._queues: dict[Hashable, OrderedDict[str, Request]] = {}
        self._keys: dict[Request, Hashable] = {}
        self._contexts: list[int] = []  # that volunteers have stated, in order

    def __contains__(self, request: Request) -> bool:
        return request in self._keys

    @property
    def queues(self) -> list[OrderedDict[str, Request]]:
        return list(self._queues.values())

    def add(self, request: Request) -> None:
        asked, too_small = request.asked, bisect.bisect_left(self._contexts, request.context)
        key: Hashable = (
            asked.min_version,
            asked.version,
            request.needs,
            too_small,
            request.last_turn,
        )
        self._keys[request] = key = request.id if request.failures or request.refusals else key
        self._queues.setdefault(key, OrderedDict())[request.id] = request
        self.choice_count += request.choice_count

    def remove(self, request: Request) -> None:
        key = self._keys.pop(request)
        del self._queues[key][request.id]
        self.choice_count -= request.choice_count
        if not self._queues[key]:
            del self._queues[key]

    def divide_at(self, context: int | None) -> None:
        """Queue the requests that fit a volunteer's context apart from those that do not."""
        if context and context not in self._contexts and len(self._contexts) < _MAX_CONTEXTS:
            bisect.insort(self._contexts, context)
            for request in sorted(self._keys, key=lambda request: request.number):
                self.remove(request)
                self.add(request)

    def heads(self) -> Iterator[Request]:
        return (next(iter(queue.values())) for queue in self._queues.values())

    def behind(self, request: Request) -> Request | None:
        """The next in the queue that `request` heads."""
        queue = iter(self._queues[self._keys[request]].values())
        next(queue)
        return next(queue, None)
