"""The real `Batches`, on a simulated clock, at the sizes of a real run."""

import heapq
import random
from concurrent.futures import Future
from itertools import count
from statistics import fmean

import pytest

from pulse_p2p import Group, Rollout
from pulse_p2p.rollouts.client.batches import Batches
from pulse_p2p.rollouts.client.tally import Tally

STEP_S, BATCH, LAG_S = 60, 16, 15
LONGEST_S = 640  # 16,000 tokens at 25 a second


class Swarm:
    """Stands in for `Rollouts`. A group takes one place, for a time that is drawn for each try."""

    def __init__(self, places, draw_s, max_staleness):
        self.max_staleness, self.tally = max_staleness, Tally()
        self.places, self.draw_s, self.now, self.busy_s = places, draw_s, 0.0, 0.0
        self.published, self.waiting, self.running, self.ids = [-LAG_S], [], [], count()
        self.durations, self.dropped = {}, set()

    @property
    def version(self):
        return len(self.published) - 1

    def start(self, row):
        self.waiting.append(future := Future())
        return future

    def look(self):
        (done := Future()).set_result(None)
        return done

    def fields_of(self, row):
        return {}

    def has_room(self, batch_size):
        return len(self.waiting) < batch_size

    def why_unfit(self, made, may_be_stale):
        if self.version - made.version > self.max_staleness:
            self.dropped.update(made.replies)
            return "dropped_stale"
        return None

    def run(self, seconds):
        for _ in range(seconds):
            while self.waiting and len(self.running) < self.places:
                self.durations[id := next(self.ids)] = duration_s = self.draw_s()
                heapq.heappush(self.running, (self.now + duration_s, id, self.waiting.pop(0)))
            self.now, self.busy_s = self.now + 1, self.busy_s + len(self.running)
            while self.running and self.running[0][0] <= self.now:
                _, id, future = heapq.heappop(self.running)
                version = self.version - (self.now < self.published[-1] + LAG_S)
                future.set_result(group_of(id, version))


def group_of(id, version):
    lists = {"tokens": [], "logprobs": [], "versions": []}
    rollouts = [Rollout(text="", finish_reason="stop", worker="", checked=False, **lists)]
    versions = {"first_version": version, "version": version, "weights_id": ""}
    return Group(rollouts=rollouts, prompt_tokens=[], id=id, precision="full", **versions)


def train(swarm, steps=300, warm_up=20):
    """The shares of the trainer's time spent waiting, and of the swarm's spent working."""
    batches = Batches(swarm, count(), BATCH)
    for step in range(warm_up + steps):
        if step == warm_up:
            began, swarm.busy_s = swarm.now, 0.0
        while batches.poll(swarm.now) is None:
            swarm.run(1)
        swarm.run(STEP_S)
        swarm.published.append(swarm.now)
    took_s = swarm.now - began
    return 1 - steps * STEP_S / took_s, swarm.busy_s / took_s / swarm.places


def varied(seed=0):
    rng = random.Random(seed)
    return lambda: min(rng.lognormvariate(5.5, 0.8), LONGEST_S)  # 300 s on average


@pytest.mark.parametrize("draw_s", [varied, lambda: lambda: LONGEST_S, lambda: lambda: 5])
@pytest.mark.parametrize("max_staleness", [2, 4])
def test_with_volunteers_to_spare_the_trainer_does_not_wait_and_little_is_dropped(
    draw_s, max_staleness
):
    swarm = Swarm(10_000, draw_s(), max_staleness)
    waiting, _ = train(swarm)
    assert waiting < 0.03
    assert len(swarm.dropped) < 0.03 * len(swarm.durations)


def test_with_too_few_volunteers_they_are_kept_busy_and_the_gateway_is_not_flooded():
    swarm = Swarm(40, varied(), 4)
    _, busy = train(swarm)
    assert busy > 0.97
    assert not swarm.dropped and len(swarm.waiting) <= 2 * BATCH


def test_when_supply_matches_demand_both_sides_are_busy():
    swarm = Swarm(82, varied(), 4)
    waiting, busy = train(swarm)
    assert waiting < 0.05 and busy > 0.9
    assert len(swarm.dropped) < 0.01 * len(swarm.durations)


def test_long_rollouts_are_dropped_no_more_often_than_short_ones():
    swarm = Swarm(10_000, varied(), 1)  # so tight a bound that some are dropped
    train(swarm, steps=1000)
    by_length = sorted(swarm.durations, key=swarm.durations.get)
    half = len(by_length) // 2
    short, long = (
        fmean(i in swarm.dropped for i in ids) for ids in (by_length[:half], by_length[half:])
    )
    print(f"dropped: {short:.2%} of the shorter half, {long:.2%} of the longer")
    assert short > 0.01 and long < 1.1 * short
