"""Trouble is never shown as health: on the page, in `peers`, `status`, `doctor` or /health."""

import json
import time
from functools import partial

import pytest
import trio
from starlette.testclient import TestClient

from pulse_p2p.node import status
from pulse_p2p.observe.metrics import metrics_app
from pulse_p2p.protocols.core import discovery, fleet
from pulse_p2p.protocols.core.spread import Spread
from pulse_p2p.protocols.policy.pace import Skipping
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from tests import commands
from tests.commands import cli
from tests.node.swarms import publish, start_member, until
from tests.observe.reports import ms_ago, running, signed_home, write_status
from tests.observe.test_dashboard import client, figures, overview
from tests.runs import Run

CALLERS = [status.Neighbour(f"id{n}", "127.0.0.1", False, 0, inbound=True) for n in range(3)]


def verdict(path):
    """The page's first notice, after checking that the other places say the same."""
    notice = overview(path)["notices"][0]
    health = TestClient(metrics_app(path)).get("/health").text
    doctor = commands.run("doctor", "--home", path).stdout
    for text in (cli("status", "--home", path), doctor, health):
        assert notice["detail"][:25] in text
    return notice


def peers(path):
    """The rows of `peers` by name, after checking that the page has the same states."""
    rows = json.loads(cli("peers", "--home", path, "--json"))
    if page := overview(path)["fleet"]:
        assert [row["state"] for row in page] == [row["state"] for row in rows]
    return {row["name"]: row for row in rows}


def findings(path):
    said = json.loads(commands.run("doctor", "--home", path, "--json").stdout)
    return {finding["check"]: (finding["verdict"], finding["detail"]) for finding in said}


def entry(name, held, age_s=0, **facts):
    return status.FleetEntry(name, name, held, held, time.time() - age_s, **facts)


def follower(run, holding):
    """A home that knows all of the run's records, and holds its first `holding` versions."""
    theirs, home = Home(run.path), Home.join(run.root / "follower", Home(run.path).invite([]))
    line = list(theirs.ledger.line.values())
    items = {*theirs.items_of(line[:holding]), *(base.blocks_item for base in theirs.bases())}
    items &= theirs.complete
    for item in items:
        home.item_path(item).write_bytes(theirs.item_path(item).read_bytes())
    home.index.add([theirs.ledger.epoch, *line], items)
    return home.path


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path, weights=2000)
    run.publish(7)
    return run


async def test_a_stopped_node_is_disconnected_and_stays_listed(tmp_path, nursery, monkeypatch):
    monkeypatch.setattr(discovery.Discovery, "introduced", lambda *_: None)  # keeps a line a line
    start, run = partial(start_member, nursery, tmp_path), Run(tmp_path, weights=2000)
    await publish(run)
    publisher = await start("publisher")
    near = await start("near", publisher.invite, name="near")
    await near.holds(0)
    far = await start("far", near.invite, name="far")

    def states():
        rows = json.loads(cli("peers", "--home", run.path, "--json"))
        return {row["name"]: row["state"] for row in rows}

    await until(lambda: states() == {"near": "up to date", "far": "up to date"})
    cli("pause", "--home", far.path)
    await until(lambda: states()["far"] == "paused")
    far.node.home.index.set(state.SERVING_ERROR("out of memory"))
    await until(lambda: states()["far"] == "failing")
    await far.stop()
    await until(lambda: states()["far"] == "disconnected", patience_s=fleet.REPEAT_S / 2)
    await publish(run, 10)
    await near.stop()
    await until(lambda: states()["near"] == "disconnected", patience_s=fleet.REPEAT_S / 2)

    await publisher.stop()
    await start("publisher")
    row = (await trio.to_thread.run_sync(peers, run.path))["far"]
    assert (row["state"], row["lag"], row["why"]) == ("disconnected", 10, None)
    assert row["software"] == cli("--version").split()[-1]


def test_a_node_that_freezes_is_silent_soon_after_it_should_have_reported(tmp_path):
    path = signed_home(tmp_path, [{"time_ms": ms_ago(age_s)} for age_s in (90, 25, 5)])
    said = [entry("frozen", 0, 30), entry("busy", 1, 20), entry("gone", 0, 999, reason="rate_cap")]
    with running(path, neighbours=[], report_every_s=1):
        write_status(path / status.FLEET, said)
        found = {name: (r["state"], r["lag"], r["why"]) for name, r in peers(path).items()}
    assert found["frozen"] == found["gone"] == ("silent", 2, None)
    assert found["busy"] == ("up to date", 1, None)


def test_a_pause_is_shown_everywhere_but_is_no_trouble(run):
    path = follower(run, 7)
    assert "will start paused" in cli("pause", "--home", path)
    with running(path):
        notice = verdict(path)
        assert TestClient(metrics_app(path)).get("/health").status_code == 200
        assert (notice["tone"], notice["headline"]) == ("note", "Paused")
        assert "Up to date at version 6" in notice["detail"]
        assert notice["command"].startswith("pulse-p2p resume")
        assert cli("resume", "--home", path) == "Work resumes."
        assert verdict(path)["headline"] == "Up to date"


def test_a_paused_volunteer_keeps_up_for_as_long_as_it_follows(run):
    said = [entry("resting", 6, reason="paused"), entry("late", 1, reason="paused")]
    with running(run.path, is_publisher=True, neighbours=[]):
        write_status(run.path / status.FLEET, said)
        assert [row["state"] for row in peers(run.path).values()] == ["behind", "paused"]
        assert figures(overview(run.path)["tiles"])["Keeping up"] == "1 of 2"


def test_dropped_and_failing_volunteers_are_named_and_the_owner_is_told(run):
    said = [entry("cheat", 6), entry("good", 6), entry("small", 6, reason="failing")]
    said += [entry("elsewhere", 6, reason="dropped"), entry("old", 0, 86400, is_lost=True)]
    dropped = status.VolunteerEntry("cheat", "dropped", fault="its tokens are wrong")
    with running(run.path, is_publisher=True, neighbours=[status.Neighbour("good", "", False, 6)]):
        write_status(run.path / status.FLEET, said)
        write_status(run.path / status.VOLUNTEERS, [dropped])
        rows, notice = peers(run.path), verdict(run.path)
        metrics = TestClient(metrics_app(run.path)).get("/metrics").text
        assert figures(overview(run.path)["tiles"])["Keeping up"] == "1 of 4"
    states = [rows[name]["state"] for name in ("cheat", "elsewhere", "small", "good", "old")]
    assert states == ["dropped", "dropped", "failing", "up to date", "disconnected"]
    assert rows["cheat"]["why"] == "its tokens are wrong"
    assert notice["tone"] == "note" and "2 dropped, 1 failing" in notice["detail"]
    assert 'pulse_p2p_fleet_nodes{state="dropped"} 2.0' in metrics


def test_a_volunteers_own_page_says_that_it_waits_or_was_dropped(run):
    waiting = status.Section("waiting for the gateway", is_waiting=True)
    dropped = status.Section("", trouble="It was dropped.", is_dropped=True)
    with running(path := follower(run, 7)):
        assert verdict(path)["tone"] == "ok"
        with status.reporting(path, "work", lambda: waiting):
            assert findings(path)["work"] == ("note", waiting.text)
            assert ("note", waiting.text) in [
                (notice["tone"], notice["detail"]) for notice in overview(path)["notices"]
            ]
        with status.reporting(path, "work", lambda: dropped):
            assert verdict(path)["headline"] == "Dropped by the gateway"


def test_an_open_page_follows_the_home_through_forget_and_another_join(run, tmp_path):
    cli("end", "--home", run.path)
    pages, metrics = client(path := follower(run, 7)), TestClient(metrics_app(path))
    assert "forget" in pages.get("/overview.json").json()["notices"][0]["command"]
    assert len(pages.get("/history.json").json()) == 7
    assert "pulse_p2p_version_held 6.0" in metrics.get("/metrics").text
    write_status(path / status.FLEET, [entry("old", 0)])
    cli("forget", "--home", path, "--yes")
    assert "holds no run" in pages.get("/overview.json").json()["error"]

    other = Home(Run(tmp_path, name="other").path)
    Home.join(path, other.invite([]))
    page = pages.get("/overview.json").json()
    assert page["run"] == other.run.hex()[:12] and "pulse-p2p forget" not in json.dumps(page)
    assert pages.get("/history.json").json() == status.fleet(path) == []
    assert "pulse_p2p_version_held" not in metrics.get("/metrics").text


@pytest.mark.parametrize("skipping", [None, Skipping(4, "every", None)])
def test_an_ended_run_shows_progress_until_its_last_version_is_here(run, skipping):
    cli("end", "--home", run.path)
    path, facts = follower(run, 5), {"sources": 1, "down_bytes_per_s": 100, "skipping": skipping}
    with running(path, missing_bytes=3000, **facts):
        notice = verdict(path)
    assert (notice["tone"], notice["command"]) == ("note", "")
    assert "The run has ended. Fetching version 6: 3 kB to go, about 30 s." in notice["detail"]
    stopped = verdict(path)
    assert stopped["tone"] == "problem" and "pulse-p2p node" in stopped["command"]


@pytest.mark.parametrize("cap", [10, 10**7])  # below and above what the run needs
def test_a_node_at_its_cap_says_that_the_cap_holds_it_back(run, cap):
    facts = {"max_down_bytes_per_s": cap, "down_bytes_per_s": cap, "sources": 1}
    with running(path := follower(run, 1), missing_bytes=5000, **facts):
        notice, (tone, link) = verdict(path), findings(path)["link"]
    assert "Its cap holds this node 6 versions behind" in notice["detail"]
    assert "ok" not in (notice["tone"], tone) and "--max-down" in link and "keeps up" not in link


@pytest.mark.parametrize(
    ("holding", "facts"),
    [
        (1, {"missing_bytes": 5000, "sources": 1, "down_bytes_per_s": 10**9}),
        (1, {"missing_bytes": 5000, "sources": 1, "skipping": Skipping(2, "every", None)}),
        (7, {"obstacle": "the budget is spent"}),
        (7, {"neighbours": []}),
    ],
)
def test_no_node_that_is_behind_paused_or_alone_is_said_to_keep_up(run, holding, facts):
    with running(path := follower(run, holding), **facts):
        assert "ok" not in (verdict(path)["tone"], findings(path)["link"][0])


def test_the_spread_says_how_many_nodes_lack_the_newest_version(run):
    spreads = {m.digest.hex(): Spread(3, 0.1, 0.148, 0.148) for m in Home(run.path).held().values()}
    spreads[Home(run.path).ledger.head.digest.hex()] = Spread(1, None, None, None, 2, 3)
    write_status(run.path / status.SPREAD, spreads)
    tiles = overview(run.path)["tiles"]
    assert figures(tiles)["Spread"] == "2 of 3 lack it"
    assert "148 ms" not in json.dumps(tiles)


def test_a_rollback_is_marked_in_the_history(run):
    cli("rollback", 2, "--home", run.path)
    points = client(run.path).get("/history.json").json()
    assert [point["restores"] for point in points] == [None] * 7 + [2]


def test_a_port_that_peers_have_dialled_is_reachable_unless_they_punched_a_hole(run):
    with running(run.path, is_publisher=True, neighbours=CALLERS) as node:
        assert findings(run.path)["reach"][1].startswith("Reachable: a peer reached this node")
        assert "yes, from 127.0.0.1" in cli("status", "--home", run.path)
        node.report(neighbours=CALLERS, addresses=["/dns/a/tcp/1/p2p/B/p2p-circuit/p2p/C"])
        assert findings(run.path)["reach"][1].startswith("Untested")


def test_the_tables_of_release_0_2_0_still_open(run):
    digest = Home(run.path).ledger.head.digest.hex()
    spread = {"nodes": 3, "median_s": 0.5, "p90_s": 2.0, "slowest_s": 2.5}
    volunteer = {"peer_id": "ann", "state": "dropped", "replies": 4, "tokens": 9, "fault": "lied"}
    (run.path / "spread.json").write_text(json.dumps({digest: spread}))
    (run.path / "workers.json").write_text(json.dumps([volunteer]))
    assert client(run.path).get("/history.json").json()[-1]["spread"] == spread
    assert volunteer.items() <= overview(run.path)["volunteers"][0].items()
