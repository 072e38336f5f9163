"""Which volunteer gets a request, and when a job moves to another.

Work goes where it will finish first. So a slow volunteer with room is passed over if the quicker
ones, even those that are still loading the version, would empty the queue before it had finished.
That keeps a synchronous step short. An asynchronous trainer never lets the queue empty, so the
longer that requests have kept coming without a break, the slower a volunteer is worth using.

Newcomers together get at most a quarter of the jobs that a proven volunteer could take. The turns
of an episode go to one volunteer, which still has the earlier turns in its cache.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, takewhile

from cachetools import LRUCache

from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.policy import Policy, Run
from pulse_p2p.rollouts.core.request import NEWEST, Backlog, Request
from pulse_p2p.rollouts.core.roster import Roster, Volunteer, averaged

TRIAL_SHARE = 0.25  # of jobs, for trying newcomers and for measuring idle volunteers again
_MAX_TRIALS = 4.0
_STALE_S = 120.0  # after this long without a job, a volunteer's pace is measured again

SILENT_S = 4.0  # without a word from a volunteer, which speaks every second while it has jobs
STALL_S = 10.0  # without a token; three times this for the first
LONE_STALL_S = 120.0  # when there is no other volunteer to turn to
_EARNED_SHARE = 0.1
_SLOWEST_READ_PER_S = 20  # prompt tokens, for a large model on a CPU; reading holds up other jobs
_MOST_UNREAD = 12_000  # tokens of a volunteer's prompts that excuse it, unless one job has more
SLOW_FACTOR = 3.0  # a job moves if an idle volunteer would finish it this many times sooner
_BUSY_SLOW_FACTOR = 30.0  # the same while requests keep coming, as that volunteer has other work
_LEAST_GAIN_S = 1.0
_NEWCOMERS_IN_LINE = 8  # replies that may wait for the checker however long it takes

_TURN_WAIT_S = 10.0  # for the volunteer of the last turn, plus the time to read the prompt again
_USUAL_READ_PER_S = 500
_USUAL_TOKENS = 256  # of a choice, until one has been seen
_MAX_EPISODES = 1 << 16


class Router:
    def __init__(self, policy: Policy, roster: Roster, backlog: Backlog) -> None:
        self.run = Run()
        self._policy, self._roster, self._backlog = policy, roster, backlog
        self._trials = _MAX_TRIALS
        self._choice_tokens = 0.0  # on average
        self._published_at = 0.0
        self._busy_since = self._busy_s = 0.0  # for how long requests have come without a break
        self._episodes = LRUCache[object, Volunteer](_MAX_EPISODES)  # by session id or last prompt

    # What it learns from

    def follow(self, run: Run, now: float) -> None:
        if run.head > self.run.head:
            self._published_at = now
        self.run = run

    def locate(self, volunteer: Volunteer, now: float) -> None:
        """Call this when the run or what the volunteer serves has changed."""
        before, serves = volunteer.version, volunteer.serves
        volunteer.version = serves[0] if serves and self.run.has(serves) else None
        if volunteer.version == self.run.head and before == self.run.head - 1:
            volunteer.load_s = averaged(volunteer.load_s, now - self._published_at)

    def arrived(self, request: Request, now: float, *, was_idle: bool) -> None:
        self._busy_since = now if was_idle else self._busy_since
        self._busy_s = now - self._busy_since
        keys = [request.session] if request.session else _prefixes(request)[-2::-1]
        request.last_turn = next((self._episodes[k] for k in keys if k in self._episodes), None)
        request.is_later_turn = request.last_turn is not None

    def answered(self, job: Job, *, is_checked: bool) -> None:
        request = job.request
        job.volunteer.measure_pace(job.pace(job.heard_at), is_checked=is_checked)
        self._choice_tokens = averaged(self._choice_tokens, job.token_count / request.choice_count)
        for key in [request.session] if request.session else _prefixes(request)[-1:]:
            self._episodes[key] = job.volunteer

    def outpaced(self, job: Job, now: float) -> None:
        pace = job.pace(now) * (1 if job.token_count else self._tokens(job.request))
        job.volunteer.tokens_per_s = min(pace, job.recent_pace or math.inf)

    # Who can take a request

    def able(self, request: Request, among: Iterable[Volunteer] | None = None) -> list[Volunteer]:
        """Those who could take it, whether they have room or not. Some may have refused it."""
        versions = request.versions(self.run)
        return [
            v
            for v in (self._roster.present.values() if among is None else among)
            if v.version is not None and v.version in versions and v.slots
            if not request.why_not(v)
        ]

    def willing(self, request: Request) -> list[Volunteer]:
        """Those who could take it, and have not refused it."""
        return [v for v in self.able(request) if v not in request.refusals]

    def candidates(self, request: Request) -> list[Volunteer]:
        """The same, with those who are still loading a version."""
        refusers = {v.id for v in request.refusals}
        return [v for v in self._roster.others(refusers) if not request.why_not(v)]

    def why_nobody(self, request: Request) -> str:
        present, versions = self._roster.present.values(), request.versions(self.run)
        wanted = f"version {versions.start}{' or newer' if versions.stop == NEWEST else ''}"
        ready = [v for v in present if v.version is not None and v.slots]
        serving = [v for v in ready if v.version is not None and v.version in versions]
        if versions.start > self.run.head:
            cause = "it has not been published"
        elif not present:
            cause = "none is connected; one joins with `pulse-p2p serve --join INVITE --work`"
        elif request.refusals:
            cause = f"a volunteer declined it, saying: {[*request.refusals.values()][-1].reason}"
        elif serving:
            cause = f"it fits none of them, and one {request.why_not(serving[0])}"
        elif ready:
            newest = max(v.version or 0 for v in ready)
            cause = f"the newest that any of the {len(present)} connected serves is {newest}"
        elif all(v.bar for v in present):
            cause = f"all that are connected are barred, one because {next(iter(present)).bar}"
        else:
            cause = f"the {len(present)} connected are still loading, or have reached a cap"
        return f"no volunteer took work on {wanted} within {self._policy.wait_s:g} s: {cause}"

    # Who gets it

    def choose(self, request: Request, now: float) -> Volunteer | None:
        """None if the request should wait."""
        if (last := request.last_turn) and self.waits_for_last_turn(request, now):
            return last if last.has_room else None
        if not (free := self._free(request, now)):
            return None
        proven = [v for v in free if v.is_proven]
        if request.failures or len(request.refusals) > 1:  # it must not be let down again
            if not proven and self._expects_proven(request, now):
                return None
        elif proven and self._trials >= 1 and (untried := list(self._untried(free, now))):
            self._trials += TRIAL_SHARE - 1
            return min(untried, key=lambda v: v.assigned_at)
        for some in filter(None, (proven, free)):
            best = min(some, key=lambda v: (self._expected_s(request, v), v.assigned_at))
            if not self._would_end_last(request, best, now):
                self._trials = min(self._trials + TRIAL_SHARE, _MAX_TRIALS)
                return best
        return None

    def choose_for_probe(self, request: Request, now: float) -> Volunteer | None:
        """While no reply can pass, volunteers take turns, so that no cheat gets every chance."""
        free = self._free(request, now)
        return min(free, key=lambda v: (not v.is_proven, v.owes_check, v.assigned_at), default=None)

    def waits_for_last_turn(self, request: Request, now: float) -> bool:
        """Whether it still waits for the volunteer that has its episode's earlier turns."""
        if not (last := request.last_turn) or now < last.rests_until or last in request.refusals:
            return False
        wait_s = _TURN_WAIT_S + request.prompt_tokens / _USUAL_READ_PER_S
        return now - request.queued_at < wait_s and any(self.able(request, [last]))

    def _expects_proven(self, request: Request, now: float) -> bool:
        """Whether a reliable volunteer could take it once it has room, or the version."""
        reliable = [v for v in self.candidates(request) if v.is_proven and not v.rest_s]
        is_early = now - request.queued_at < self._policy.wait_s
        is_coming = is_early and any(self._is_loading(request, v) for v in reliable)
        return is_coming or any(self.able(request, reliable))

    def _is_loading(self, request: Request, volunteer: Volunteer) -> bool:
        wanted, version = request.versions(self.run).start, volunteer.version
        return version is not None and wanted - 1 - self._policy.max_lag <= version < wanted

    def _free(self, request: Request, now: float) -> list[Volunteer]:
        """One that has refused a request is asked again later, but only if nobody else can be."""
        with_room = self._roster.with_room.values()
        free = [v for v in self.able(request, with_room) if now >= v.rests_until]
        if not (refusals := request.refusals):
            return free
        if self.willing(request):
            return [v for v in free if v not in refusals]
        return [v for v in free if now >= refusals[v].until]

    def _untried(self, free: list[Volunteer], now: float) -> Iterator[Volunteer]:
        """A newcomer that is known to be slow has to wait like a proven one."""
        quickest = max(v.tokens_per_s for v in free if v.is_proven)
        for v in free:
            is_slow = 0 < v.tokens_per_s * SLOW_FACTOR < quickest
            if now - v.assigned_at > _STALE_S or not (v.is_proven or is_slow):
                yield v

    def _tokens(self, request: Request) -> float:
        """That each of its choices is likely to have."""
        return min(self._choice_tokens or _USUAL_TOKENS, request.asked.max_tokens or NEWEST)

    def _takes_s(self, request: Request, volunteer: Volunteer, slots: int) -> float:
        waves = max(request.choice_count / slots, 1)
        return self._tokens(request) * waves / (volunteer.tokens_per_s or 1.0)

    def _expected_s(self, request: Request, volunteer: Volunteer) -> float:
        """A larger batch slows each of its choices, and choices without a slot must wait."""
        used, slots = volunteer.used_slots, volunteer.slots
        return self._takes_s(request, volunteer, slots - used) * (1 + used / slots)

    def _would_end_last(self, request: Request, volunteer: Volunteer, now: float) -> bool:
        """Whether quicker volunteers would finish all that is waiting before this one finished."""
        takes_s = self._takes_s(request, volunteer, volunteer.slots)
        if not volunteer.tokens_per_s or takes_s <= self._busy_s:
            return False
        versions, since_s = request.versions(self.run), now - self._published_at
        choices, choices_per_s, soonest_s = float(self._backlog.choice_count), 0.0, math.inf
        for rival in self._roster.present.values():
            if not (rival.replies and rival.slots and rival.tokens_per_s) or rival.rest_s:
                continue
            if rival.version is None or rival in request.refusals or request.why_not(rival):
                continue
            if rival.version in versions:
                loading_s = 0.0
            elif self._is_loading(request, rival):
                loading_s = abs(rival.load_s - since_s)  # the later it is, the later we expect it
            else:
                continue
            slots = min(rival.slots, rival.max_jobs * request.choice_count)
            if (rivals_s := self._takes_s(request, rival, slots)) + loading_s < takes_s:
                choices += rival.used_slots / 2  # its running choices are half done, on average
                choices_per_s += max(slots, request.choice_count) / rivals_s
                soonest_s = min(soonest_s, rivals_s + loading_s)
        return bool(choices_per_s) and soonest_s + choices / choices_per_s < takes_s

    # When a job moves

    def is_silent(self, job: Job, now: float) -> bool:
        return now - job.volunteer.heard_at >= _patience(job) * SILENT_S + _earned_s(job)

    def has_stalled(self, job: Job, now: float) -> bool:
        """A job may be waiting for memory while others go on, or for an engine's update."""
        volunteer = job.volunteer
        allowed_s = _patience(job) * STALL_S * (1 if job.token_count else 3)
        allowed_s += _reading_s(job) + _earned_s(job)
        if now - volunteer.made_at < allowed_s or (volunteer.replies and not volunteer.serves):
            allowed_s += LONE_STALL_S
        return now - job.heard_at >= allowed_s

    def is_outpaced(self, job: Job, idle: list[Volunteer], now: float) -> bool:
        """Whether one of `idle`, which are in order of pace, would finish it far sooner."""
        request, volunteer = job.request, job.volunteer
        if not (pace := _judged_pace(job, now)):
            return False
        pace /= max(len(job.open) / max(volunteer.slots, 1), 1)
        return any(
            self._would_overtake(rival, job, pace, now) and self.able(request, [rival])
            for rival in takewhile(lambda v: v.tokens_per_s > SLOW_FACTOR * pace, idle)
            if rival is not volunteer and rival.has_room and rival not in request.refusals
        )

    def _would_overtake(self, rival: Volunteer, job: Job, pace: float, now: float) -> bool:
        """A stream would carry on at the rival. Any other request would start again."""
        request, slots = job.request, rival.slots - rival.used_slots
        if job.token_count:
            made = sum(job.open.values()) / len(job.open)
            left = (
                min(request.asked.max_tokens or NEWEST, 2 * made + 1) - made
            )  # it may be half done
            left_s, waves = left / pace, max(request.choice_count / slots, 1)
            rivals_s = (left if request.is_streamed else made + left) * waves / rival.tokens_per_s
        else:  # its first token may be as far off as it has been awaited
            left_s, rivals_s = now - job.began_at, self._takes_s(request, rival, slots)
        limit_s = min(max(self._busy_s, SLOW_FACTOR * rivals_s), _BUSY_SLOW_FACTOR * rivals_s)
        return left_s > _patience(job) * max(limit_s, rivals_s + _LEAST_GAIN_S)

    def stranded(self, jobs: Iterable[Job], now: float) -> Iterator[Job]:
        """Newcomers' replies that have awaited a check longer than an idle volunteer needs."""
        line = [j for j in jobs if j.is_being_checked and not j.volunteer.is_proven]
        for job in reversed(line[_NEWCOMERS_IN_LINE:]):
            request, waited_s = job.request, now - job.heard_at
            if job.delivered_tokens or waited_s < STALL_S:
                continue
            if not (idle := [v for v in self.idle() if v.is_proven]):
                return
            takes_s = (self._expected_s(request, v) for v in self.able(request, idle))
            if waited_s >= STALL_S + min(takes_s, default=math.inf):
                yield job

    def idle(self) -> list[Volunteer]:
        """Those with room whose last job went well, the quickest first."""
        idle = (v for v in self._roster.with_room.values() if v.replies and not v.rest_s)
        return sorted(idle, key=lambda v: -v.tokens_per_s)


def _judged_pace(job: Job, now: float) -> float | None:
    """None if it is too soon to tell. A request moves only once for want of a first token."""
    request, age_s = job.request, now - job.began_at
    if not job.open:
        return None
    if not job.token_count:
        is_late = age_s >= STALL_S + request.prompt_tokens / _USUAL_READ_PER_S
        return job.pace(now) if is_late and not request.failures else None
    if job.volunteer.unread_tokens:  # which holds this job up, but does not excuse it for ever
        return job.pace(now) if age_s >= _reading_s(job) else None
    return job.recent_pace


def _reading_s(job: Job) -> float:
    """How long its volunteer may need for the prompts that it has yet to read."""
    most = max(job.unread_tokens, _MOST_UNREAD)
    return min(job.volunteer.unread_tokens, most) / _SLOWEST_READ_PER_S


def _patience(job: Job) -> int:
    """Grows with each move, so that a hard request does finish somewhere."""
    return 1 + job.request.failures


def _earned_s(job: Job) -> float:
    """A job that has worked for minutes is worth waiting for through a longer pause."""
    return min(_EARNED_SHARE * (job.heard_at - job.began_at), LONE_STALL_S)


def _prefixes(request: Request) -> list[int]:
    """A hash of each prefix of its prompt. An episode's next turn begins with the last prompt."""
    ids = request.prompts[0] or ()
    return list(accumulate(ids, lambda before, id_: hash((before, id_)), initial=0))[1:]
