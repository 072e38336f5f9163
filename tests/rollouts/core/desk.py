"""A dispatcher with a clock, and volunteers that speak the work protocol as a test tells them."""

import random
from functools import cache

from nacl.signing import SigningKey

from pulse_p2p.api.backend import Capacity, Piece, Start, Token
from pulse_p2p.api.replay import Mixture
from pulse_p2p.api.requests import Completion
from pulse_p2p.common.formats import digest_of
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import Epoch
from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core import messages as m
from pulse_p2p.rollouts.core.dispatcher import TICK_S, Dispatcher
from pulse_p2p.rollouts.core.policy import Policy, Run, Version
from pulse_p2p.rollouts.core.transcript import ENGINE_FIELDS, Limits, Transcript, read_job
from pulse_p2p.rollouts.core.verdicts import Verdict

RUN = bytes(32)
EPOCH = Epoch(run=RUN, epoch=0, time_ms=0, publishing_key=RUN)
LIMITS = Limits(vocab_size=1000, context=4096, mixture=Mixture(layers=2, per_token=2, count=8))
NAMES = {}


@cache
def key_of(name):
    return SigningKey(digest_of(name.encode()))


@cache
def peer(name):
    NAMES[id_ := peer_id_from_key(bytes(key_of(name).verify_key))] = name
    return id_


def served(version):
    return version, bytes([version]) * 32


def run_of(versions, **fields):
    return Run(RUN, {v: Version(served(v)[1], 10 * v, LIMITS) for v in versions}, **fields)


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


class Given:
    """A job, as its volunteer sees it."""

    def __init__(self, send, request):
        self.name, self.request = NAMES[send.volunteer], request
        self.id, self.gather_ms = send.messages[0].job, send.messages[0].gather_ms
        data = b"".join(part.data for part in send.messages)
        self.asked = read_job(data)
        self.transcript = Transcript(self.asked, data, Limits())


class Desk:
    """The run is at version 5. An `Assign` comes back as a `Given`, and other messages bare."""

    def __init__(self, dropped=None, proven=(), **policy):
        policy = Policy(**{"check_share": 0} | policy)
        self.dispatcher = Dispatcher(policy, random.Random(0), dropped, map(peer, proven))
        self.now, self.actions, self.count, self.versions = 0.0, [], 0, {}
        self(e.RunChanged(run_of(range(6))))

    def __call__(self, event):
        actions = list(map(self._unwrapped, self.dispatcher.handle(event, self.now)))
        self.actions += actions
        return actions

    def _unwrapped(self, action):
        if not isinstance(action, e.Send):
            return action
        if not isinstance(first := action.messages[0], m.Assign):
            return first
        return Given(action, self.dispatcher.board.jobs[first.job].request.id)

    def volunteer(self, name):
        return self.dispatcher.roster.find(peer(name))

    def say(self, name, message):
        return self(e.Heard(peer(name), message))

    def offer(self, name, version=5, slots=4, **capacity):
        self.versions[name] = version
        return self.say(name, m.Ready(served(version), Capacity(slots, **capacity)))

    def submit(self, **fields):
        self.count += 1
        asked = Completion(**{"prompt": [1], "max_tokens": 1000} | fields)
        return self(e.Submitted(str(self.count), asked))

    def wait(self, duration_s, *each_tick):
        actions, until = [], self.now + duration_s
        while self.now < until:
            self.now += TICK_S
            actions += [action for call in each_tick for action in call()] + self(e.Tick())
        return actions

    def begin(self, job, version=None, is_engine=False, precision="full"):
        version, weights_id = served(self.versions[job.name] if version is None else version)
        fields = ENGINE_FIELDS if is_engine else {}
        start = Start(version, None, weights_id, job.asked.prompts, fields, precision)
        return self.say(job.name, m.Made(job.id, job.transcript.write(start)))

    def make(self, job, tokens=1, ended=0):
        """Add tokens to each open choice, and end some."""
        actions = [] if job.transcript.start else self.begin(job)
        pieces = [
            Piece(choice, "", [Token(7, logprob=-1.0)] * tokens, "stop" if at < ended else None)
            for at, choice in enumerate(job.transcript.open)
        ]
        return actions + self.say(job.name, m.Made(job.id, job.transcript.write(pieces)))

    def sign(self, job, after_s=1.0, tokens=100):
        self.now += after_s
        actions = self.make(job, tokens, ended=len(job.transcript.open))
        receipt = job.transcript.sign(key_of(job.name), EPOCH, 0).raw
        return actions + self.say(job.name, m.Done(job.id, receipt))

    def finish(self, job, after_s=1.0, tokens=100, has_record=True):
        """Sign a reply, and pass its check if it gets one."""
        actions = self.sign(job, after_s, tokens)
        if only(e.Check, actions):
            actions += self.judge(job, has_record=has_record)
        return actions

    def judge(self, job, **verdict):
        return self(e.Checked(job.id, Verdict(**verdict)))

    def decline(self, job, cause="request"):
        return self.say(job.name, m.Declined(job.id, "no, thanks", cause))

    def prove(self, name, after_s=1.0, slots=4):
        """Give a volunteer a record. Nobody else may have room."""
        self.offer(name, slots=slots)
        (job,) = self.submit()
        assert job.name == name
        self.finish(job, after_s)
