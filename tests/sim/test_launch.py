"""Launch day in miniature: everybody is new, and nearly everybody is behind NAT."""

from tests.sim.test_budgets import simulate

SMALL = {"nodes": 6, "versions": 1, "patch": "20 kB", "up": "10 Mb/s", "down": "10 Mb/s"}


def test_hole_punches_put_the_uplinks_behind_nat_to_work():
    keys = SMALL | {"base": "7 MB", "punchable": "100%", "outbound_only": "0%", "relay": False}
    punched, unlucky = (
        simulate("launch-day", **keys, failed_punches=share, **{"publisher.up": "5 Mb/s"})
        for share in ("0%", "100%")
    )
    assert not any(node.tally.base_up_bytes for node in unlucky.nodes)
    assert punched.result.join.times.last_s < unlucky.result.join.times.last_s / 2


def test_with_an_origin_a_newcomer_waits_only_for_its_own_downlink():
    keys = {"weights": "150 MB", "origin_patch": "1 MB", "origin_cached": "50%"}
    outcome = simulate("launch-day", **SMALL, **keys)
    assert 1 < outcome.result.join.over_own_download < 1.2
    assert outcome.result.join.cached_last_s < 10
    for node in outcome.nodes:
        assert node.tally.bytes_to_join < 2e6
        assert bool(node.tally.hub_bytes) != node.member.has_origin
