"""Which spans are made, which are fetched, and when a node skips versions."""

import msgspec
import pytest

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.router import OFFER_S
from pulse_p2p.protocols.messages.link import (
    AskSpan,
    Head,
    NoSpan,
    Records,
    Spanned,
)
from pulse_p2p.protocols.policy import strides
from pulse_p2p.protocols.records.signed import sign
from tests.protocols.core.harness import Harness, id_of, key_of
from tests.protocols.runs import PaperRun

STEP_S, PATCH_BYTES = 60, 1_000_000


class SpannedRun(PaperRun):
    def __init__(self, base_every=1000):
        super().__init__(base_every, 500 * PATCH_BYTES, PATCH_BYTES)

    def publish(self, count=1):
        for _ in range(count):
            end = super().publish()
            self.make_spans(end, strides.lacking_starts(self.inventory, end), 0)
        return end

    def span(self, start, end):
        return next(
            s for s in self.inventory.spans.values() if (s.start, s.version) == (start, end)
        )


class Follower(Harness):
    """Holds the run so far. Peers 1 and 2 know of spans, and hold every version."""

    def __init__(self, run, **options):
        super().__init__(run.follower(range(len(run.manifests))), **options)
        self.run = run
        for number in (1, 2):
            self.link(number)
            self.hear(number, Head(0, None, None, False, 1000))

    def catch_up(self, spans=True):
        run, known = self.run, self.inventory.ledger.head.version
        if spans:
            self.hear(
                1, Spanned([s.raw for s in run.inventory.spans.values() if s.version > known])
            )
        self.learn(*run.manifests[known + 1 :])

    def route(self):
        wanted = self.fetching().keys()
        steps = (s for m in self.inventory.ledger.line.values() for s in self.inventory.steps_to(m))
        return [(s.start, s.version) for s in steps if not wanted.isdisjoint(s.patch_items)]

    def supply_all(self):
        """Returns the bytes that it took."""
        before = sum(self.disk.sizes.values())
        while self.fetching():
            self.supply(next(iter(self.fetching())))
        return sum(self.disk.sizes.values()) - before

    def follow(self, count):
        for _ in range(count):
            self.run.publish()
            self.catch_up()
            self.supply_all()
            self.wait(STEP_S)


def started(count=1, base_every=1000, **options):
    (run := SpannedRun(base_every)).publish(count)
    return run, Follower(run, **options)


def test_spans_end_at_every_fourth_version_and_none_crosses_a_base():
    (run := SpannedRun(base_every=54)).publish(61)
    made = [(span.start, span.version) for span in run.inventory.spans.values()]
    assert made[:5] == [(0, 4), (4, 8), (0, 8), (8, 12), (0, 12)]
    assert [start for start, end in made if end == 48] == [44, 36, 35, 0]
    assert [pair for pair in made if pair[1] > 52] == [
        (52, 54),
        (48, 54),
        (54, 56),
        (56, 60),
        (54, 60),
    ]


@pytest.mark.parametrize("held", [0, 5, 6, 7, 20])
def test_a_node_16_versions_behind_takes_at_most_065_of_their_patches(held):
    run, node = started(held + 1)
    node.held()
    run.publish(16)
    node.catch_up()
    assert node.supply_all() <= 0.65 * 16 * PATCH_BYTES
    assert node.held()[-1] == held + 16


def test_spans_lead_to_a_new_base_and_on_from_it():
    run, node = started(base_every=14)
    run.publish(24)
    node.catch_up()
    assert node.route() == [(0, 14), (14, 24)]
    node.supply_all()
    assert node.inventory.has_base(run.manifests[14])
    assert node.inventory.newest_held().version == 24


@pytest.mark.parametrize(
    ("lag", "options"), [(7, {}), (16, {"every": 1}), (16, {"conditions": {"keep_all": True}})]
)
def test_a_node_that_is_nearly_there_or_needs_every_version_takes_patches(lag, options):
    run, node = started(**options)
    run.publish(lag)
    node.catch_up()
    assert node.route() == [(version, version + 1) for version in range(lag)]


def test_a_node_that_is_catching_up_takes_patches_if_no_peer_offers_the_span():
    run, node = started()
    run.publish(12)
    node.catch_up()
    assert node.route() == [(0, 12)]
    node.wait(OFFER_S + 2)
    assert len(node.route()) == 12
    assert not node.sent(AskSpan)


def test_the_wait_for_a_span_goes_on_while_the_patches_on_its_route_arrive():
    run, node = started()
    last = run.publish(13)
    node.catch_up()
    for tenths in range(1, 11):
        assert node.route() == [(0, 12), (12, 13)]
        node.wait(1)
        node.supply(last.patch.item, tenths / 10)
    assert node.route() == [(0, 12)]
    node.wait(OFFER_S + 2)
    assert len(node.route()) == 12


def test_new_versions_do_not_keep_a_node_waiting_for_a_span():
    run, node = started()
    run.publish(24)
    node.catch_up()
    assert node.route() == [(0, 12), (12, 24)]
    for _ in range(3):
        node.wait(0.7)
        newest = run.publish()
        node.catch_up()
        node.supply_patches(newest)
    assert (0, 1) in node.route()


def test_a_node_that_skips_asks_each_neighbour_for_the_span_before_it_takes_patches():
    run, node = started(every=4)
    run.publish(4)
    node.catch_up()
    node.wait(OFFER_S + 2)
    for _ in range(2):
        assert node.route() == [(0, 4)]
        ((peer, ask),) = node.sent(AskSpan)
        node.tell(events.Received(peer, NoSpan(ask.span)))
    assert len(node.route()) == 4


def test_every_nth_version_is_followed_and_then_the_last_one():
    run, node = started(every=12)
    node.follow(27)
    assert node.held() == [0, 12, 24]
    node.wait(100 * STEP_S)
    assert node.route() == []
    node.hear(1, Records([run.end().raw]))
    node.supply_all()
    assert node.held() == [25, 26, 27]


def test_a_node_that_skips_waits_for_the_spans_but_not_for_ever():
    run, node = started(every=4)
    run.publish(4)
    node.catch_up(spans=False)
    node.wait(2 * STEP_S)
    assert node.route() == []
    node.wait(2 * STEP_S)
    assert len(node.route()) == 4


@pytest.mark.parametrize(
    ("limit", "share", "every"),
    [("rate_cap", 1.2, 1), ("rate_cap", 0.8, 4), ("rate_cap", 0.7, 12), ("data_budget", 1.4, 12)],
)
def test_a_node_takes_the_shortest_stride_that_its_limits_allow(limit, share, every):
    rate = share * PATCH_BYTES / STEP_S
    options = {"max_down_bytes_per_s": rate}
    if limit == "data_budget":  # which uploads count against too
        options = {"conditions": {"budget_bytes_per_s": rate}}
    _, node = started(**options)
    node.follow(12)
    node.held()
    node.follow(13)
    assert node.held() == [version for version in range(13, 26) if version % every == 0]
    skipping = node.core.planner.cadence.skipping
    assert (skipping and skipping.limit) == (None if every == 1 else limit)
    node.wait(3 * STEP_S)  # the trainer has paused
    node.supply_all()
    assert node.inventory.newest_held().version == 25


def test_records_of_spans_go_once_to_each_peer_and_forgeries_nowhere():
    run, node = started()
    node.link(3)
    run.publish(4)
    true = run.span(0, 4)
    forged = sign(msgspec.structs.replace(true, start=1), key_of(9))
    for records in ([forged.raw], [b"junk"], [run.manifests[1].raw], [true.raw], [true.raw]):
        node.hear(1, Spanned(records))
    assert node.sent(Spanned) == [(id_of(n), Spanned([true.raw])) for n in (2, 3)]
    assert list(node.inventory.spans.values()) == [true]
    assert len(node.core.peers.members) == 3


def test_a_neighbour_makes_one_span_at_a_time_rests_and_declines_what_it_cannot_make():
    run, node = started(13)
    node.hear(1, Spanned([span.raw for span in run.inventory.spans.values()]))
    first, second = run.span(0, 12), run.span(8, 12)
    for digest in (first.digest, second.digest, bytes(32)):
        node.hear(2, AskSpan(digest))
    assert node.sent(NoSpan) == [(id_of(2), NoSpan(bytes(32)))]
    (errand,) = node.take(events.RemakeSpan)
    node.wait(10)
    node.disk.remake(errand.span)
    node.tell(events.Done(errand))
    node.wait(19)
    assert not node.take(events.RemakeSpan)
    node.wait(2)
    assert node.take(events.RemakeSpan) == [events.RemakeSpan(second)]

    node.set(max_disk=10**12)
    node.hear(2, AskSpan(run.span(0, 4).digest))
    assert node.sent(NoSpan)


def test_a_publisher_makes_spans_once_the_patch_has_had_time_to_spread():
    (run := PaperRun()).publish(4)
    node = Harness(run.inventory, conditions={"publishing_key": run.key})
    end = run.publish()
    node.unix_offset_s = end.time_ms / 1000
    node.set()
    node.wait(STEP_S / 4 - 1)
    assert not node.take(events.MakeSpans)
    node.wait(2)
    assert node.take(events.MakeSpans) == [events.MakeSpans(end, run.manifests[:1])]
