"""The mirror picker alone, against servers that are functions and a clock that is a number."""

import random

import pytest

from pulse_p2p.protocols.policy.mirrors import BUNDLE_BYTES, Failure, MirrorPicker, Needs, Wanted

BUSY, MISSING = Failure("HTTP 429", "busy"), Failure("HTTP 403", "missing")


def wanted(name, bundle_count, priority=0):
    return Wanted(name, priority, set(range(bundle_count)), bundle_count, lambda _: BUNDLE_BYTES)


def good(get, now):
    return MISSING if get.kind == "next" else 0


class World:
    """Each server answers a request, 10 ms later, with a failure or with a version."""

    def __init__(self, *servers, **needs):
        self.servers, self.needs, self.now = list(servers), Needs(**needs), 0.0
        urls = [f"http://{number}/" for number in range(len(servers))]
        self.picker = MirrorPicker(urls, random.Random(0), 0.0)
        self.log, self.warnings = [], []

    def run(self, seconds, **needs):
        """Returns the requests of those seconds."""
        self.needs, end, start = self.needs._replace(**needs), self.now + seconds, len(self.log)
        while self.now < end:
            left = {each.item: each for each in self.needs.wanted if each.missing}
            gets = self.picker.requests(self.needs._replace(wanted=[*left.values()]), self.now)
            assert self.picker.deadline > self.now
            self.now = self.now + 0.01 if gets else self.picker.deadline
            for get in gets:
                self.log.append(get)
                if isinstance(answer := self.servers[get.server](get, self.now), Failure):
                    self.warnings += filter(None, [self.picker.failed(get, answer, self.now)])
                else:
                    self.picker.succeeded(get, (0, answer))
                    if get.item:
                        left[get.item].missing.difference_update(get.chunks)
        return self.log[start:]


def bundles(gets):
    return [get for get in gets if get.kind == "bundle"]


def test_chunks_come_from_a_mirror_only_once_the_swarm_has_proved_slow():
    world = World(good, has_peers=True)
    world.run(10)
    assert not bundles(world.run(4.5, wanted=[wanted(b"a", 3)]))
    assert not bundles(world.run(60, peer_bytes_per_s=1e6))
    assert not bundles(world.run(5, peer_bytes_per_s=2e4, max_bytes_per_s=25e3))
    fast_run = {"peer_bytes_per_s": 1e6, "max_bytes_per_s": None, "needed_bytes_per_s": 6e5}
    assert len(bundles(world.run(1, **fast_run))) == 3


def test_urgent_items_go_first_and_each_bundle_is_fetched_once_in_random_order():
    gets = bundles(World(good, good, wanted=[wanted(b"base", 40, 2), wanted(b"p", 2)]).run(5))
    assert [get.item for get in gets] == [b"p"] * 2 + [b"base"] * 40
    order = [get.chunks[0] for get in gets[2:]]
    assert order != sorted(order) == list(range(40))
    assert {get.server for get in gets} == {0, 1}


def test_polls_are_rare_while_the_publisher_is_heard_and_stop_when_the_budget_is_spent():
    world = World(good)
    assert 25 <= len(world.run(60)) <= 30
    assert not world.run(39, has_peers=True, heard_at=world.now)
    assert len(world.run(21)) >= 9  # two heartbeats have been missed
    assert len(world.run(125, expects_news=False)) == 2
    assert not world.run(120, budget_is_spent=True, wanted=[wanted(b"a", 1)], gap=b"g")


def test_the_runs_mirrors_come_and_go_beside_the_users():
    picker = MirrorPicker(["http://0/"], random.Random(0), 0.0)
    gets = picker.requests(Needs(named=["http://0/", "http://a/"]), 0.0)
    by_url = {picker.url_of(get): get for get in gets}
    assert sorted(by_url) == ["http://0/", "http://a/"] and len(gets) == 2
    (get,) = picker.requests(Needs(named=["http://b/"]), 0.1)
    assert picker.url_of(get) == "http://b/" and get.server not in {g.server for g in gets}
    assert picker.failed(by_url["http://a/"], MISSING, 0.2) is None
    assert not picker.failures


def test_a_mirror_that_refuses_everything_gets_one_warning_and_a_rest():
    world = World(lambda *_: MISSING, good, wanted=[base := wanted(b"a", 50)], newest=b"n")
    asked = [get.kind for get in world.run(3600) if get.server == 0]
    assert not base.missing and set(asked) == {"head"} and len(asked) < 130
    assert world.warnings == world.picker.failures == ["http://0/head: HTTP 403"]
    world.servers[0] = good
    world.run(31)
    assert not world.picker.failures


@pytest.mark.parametrize("retry_after_s", [0, 1, 5])
@pytest.mark.parametrize("spacing_s", [0.5, 3])
def test_polls_and_downloads_share_a_mirror_that_limits_requests(spacing_s, retry_after_s):
    served = [(-9, None)]

    def limited(get, now):
        if now - served[-1][0] < spacing_s:
            return BUSY._replace(retry_after_s=retry_after_s)
        served.append((now, get.kind))
        return good(get, now)

    world = World(limited, wanted=[base := wanted(b"base", 60)])
    world.run(120 * max(spacing_s, retry_after_s / 2) + 60)
    assert not base.missing
    kinds = "".join(kind[0] for _, kind in served[1:])
    assert "b" * 8 not in kinds
    world.run(3 * spacing_s + retry_after_s + 3, wanted=[patch := wanted(b"patch", 1)])
    assert not patch.missing


def test_a_file_that_keeps_failing_is_named_and_holds_up_nothing_else():
    def one_bad(get, now):
        return Failure("damaged") if get.item == b"\x01" else good(get, now)

    world = World(one_bad, wanted=[bad := wanted(b"\x01", 1), base := wanted(b"base", 30, 2)])
    tries = [get for get in world.run(300) if get.item == bad.item]
    assert not base.missing and len(tries) < 20
    assert [get.uncached for get in tries[:2]] == [False, True]
    assert world.warnings == world.picker.failures == ["http://0/items/01/0: damaged"]
    bad.missing.clear()  # a peer sent it
    world.run(1)
    assert not world.picker.failures


def test_a_frozen_head_is_found_out_and_worked_around_until_it_thaws():
    world = World(lambda get, _: 5 if get.kind == "next" else 4, newest=b"n")
    world.run(25)
    assert not world.picker.failures
    world.run(25)
    assert world.picker.is_frozen and "a cache keeps an old `head`" in world.picker.failures[0]
    assert world.picker.gives_news
    kinds = [get.kind for get in world.run(60)]
    assert kinds.count("next") > 2 * kinds.count("head") > 0
    world.servers[0] = lambda get, _: MISSING if get.kind == "next" else 5
    world.run(10)
    assert not world.picker.failures


def test_a_head_that_is_cached_for_a_few_seconds_is_not_frozen():
    world = World(lambda get, now: int(now if get.kind == "next" else now - 10), newest=b"n")
    for _ in range(300):
        world.run(1)
        assert not world.picker.failures


def test_a_head_that_a_cache_admits_to_be_old_is_frozen_at_once():
    picker = MirrorPicker(["http://0/"], random.Random(0), 0.0)
    picker.succeeded(*picker.requests(Needs(), 0.0), (0, 4), age_s=3600)
    assert picker.failures and picker.is_frozen
