"""What the dashboard serves. scripts/check/dashboard.py tests the page itself, in a browser."""

import json
import time

import numpy as np
import pytest
from starlette.testclient import TestClient

from pulse_p2p.node import status
from pulse_p2p.observe.dashboard import dashboard_app
from pulse_p2p.protocols.core.spread import Spread
from pulse_p2p.store import state, work
from pulse_p2p.store.home import Home
from tests.checkpoints import training
from tests.commands import cli, refusal
from tests.observe.reports import LARGEST_PARCEL, ms_ago, running, signed_home, write_status
from tests.runs import Run


def client(path, **options):
    return TestClient(dashboard_app(path, **options), base_url="http://127.0.0.1:8470")


def overview(path):
    return client(path).get("/overview.json").json()


def figures(tiles):
    return {tile["label"]: tile["value"] for tile in tiles}


def test_an_empty_stopped_run_says_what_to_run(tmp_path):
    page = overview(path := Run(tmp_path, name="my run").path)
    assert (page["role"], page["fleet"], page["volunteers"]) == ("Owner", [], None)
    (notice,) = page["notices"]
    assert (notice["tone"], notice["headline"]) == ("note", "The run is new")
    assert notice["command"] == f"pulse-p2p publish CHECKPOINT --home '{path}'"
    assert "Start the trainer" in cli("status", "--home", path)


def test_a_run_that_has_ended_does_not_ask_for_a_node(tmp_path):
    cli("end", "--home", path := Run(tmp_path).path)
    page = overview(path)
    assert page["role"] == "Owner"
    assert [(n["headline"], n["command"]) for n in page["notices"]] == [("The run is over", "")]


def test_the_owner_sees_true_sparsity_and_claims_as_text_but_no_secret(tmp_path):
    run = Run(tmp_path, private=True, weights=20_000)
    manifest, steps = run.publish(2), training(weights=20_000)
    old, new = (np.frombuffer(b"".join(t[2] for t in next(steps).values()), "u2") for _ in "01")
    with running(run.path, is_publisher=True):
        entry = status.FleetEntry("far", "\u202e<b>", 2**62, None, time.time(), "\x1b[2J")
        write_status(run.path / status.FLEET, [entry])
        write_status(run.path / status.SPREAD, {manifest.digest.hex(): Spread(3, 2, 9, 9)})
        write_status(
            run.path / status.VOLUNTEERS, [status.VolunteerEntry("far", "proven", 5, 50, 2)]
        )
        page, points = (client(run.path).get(f"/{n}.json").json() for n in ("overview", "history"))

    assert points[1]["changed"] == pytest.approx(np.mean(old != new), rel=0.01)
    assert points[1]["patch_bytes"] == manifest.patch.size_bytes
    assert points[1]["spread"] == {"nodes": 3, "median_s": 2, "p90_s": 9, "slowest_s": 9}
    claims = figures(tile for tile in page["tiles"] if tile["is_claim"])
    assert claims == {"Keeping up": "1 of 2", "Usual spread": "2 s"}
    far, (worker,) = page["fleet"][1], page["volunteers"]
    assert (far["name"], far["why"], far["state"]) == (r"\u202e<b>", r"\x1b[2J", "unknown version")
    assert (worker["name"], worker["passed"], worker["state"]) == (far["name"], 2, "away")
    secrets = [path.read_text().split()[-1] for path in run.path.glob("*.key")]
    secrets.append(Home(run.path).invite([]).encode()[-20:])
    assert len(secrets) == 4 and not any(s in json.dumps([page, points]) for s in secrets)


def test_a_volunteer_sees_their_caps_and_totals_whether_or_not_the_node_runs(tmp_path):
    path = signed_home(tmp_path, [{"patch": LARGEST_PARCEL, "time_ms": 10**14 - 1}])
    usage = state.USAGE(state.Usage(7000, 9000, "1999-01", 16000))
    Home(path).index.set(
        usage, state.MONTHLY_DATA(10**6), work.CONTRIBUTED(work.Contribution(2, 64))
    )
    page = overview(path)
    assert (page["role"], page["notices"][0]["headline"]) == ("Volunteer", "Stopped")
    expected = {"You have given": "7 kB", "You have generated": "64 tokens", "This month": "0 B"}
    assert expected.items() <= figures(page["tiles"] + page["limits"]).items()
    with running(path, obstacle="it is spent", month_bytes=950_000, monthly_budget_bytes=10**6):
        page = overview(path)
    assert page["notices"][0]["detail"] == "Paused: it is spent." and page["fleet"] is None
    assert [tile["share"] for tile in page["limits"]] == [None, None, 0.95, None]


def test_peers_judges_a_node_by_the_head_at_the_time_of_its_report(tmp_path):
    path = signed_home(tmp_path, [{"time_ms": ms_ago(age_s)} for age_s in (900, 800, 700, 60, 30)])
    said = {  # the version held, the report's age, and its reason
        "up to date": (2, 100, ""),
        "fetching": (3, 5, ""),
        "behind": (3, 5, "rate_cap"),
        "joining": (None, 5, "disk_limit"),
        "silent": (2, 600, "data_budget"),
    }
    fleet = [status.FleetEntry(n, n, v, v, time.time() - s, why) for n, (v, s, why) in said.items()]
    with running(path, neighbours=[], report_every_s=200):
        write_status(path / status.FLEET, fleet)
        rows, table = (
            json.loads(cli("peers", "--home", path, "--json")),
            cli("peers", "--home", path),
        )
    assert {row["state"]: row["name"] for row in rows} == {state: state for state in said}
    assert all(flag in table for flag in ("--max-down", "--max-disk", "--monthly-data"))


def test_a_bootstrap_node_without_a_run_has_a_page(tmp_path):
    with running(tmp_path, is_bootstrap=True, relayed_bytes=5000):
        assert figures(overview(tmp_path)["tiles"]) == {"Peers": "1", "Relayed": "5 kB"}
        assert (pages := client(tmp_path)).get("/history.json").json() == []
    assert "holds no run" in pages.get("/overview.json").json()["error"]
    assert "holds no run" in refusal("dashboard", "--home", tmp_path, "--port", 0)


def test_it_is_read_only_and_on_loopback_answers_to_no_other_name(tmp_path):
    pages = client(path := signed_home(tmp_path, []))
    for route in ("/", "/main.js", "/uplot/uPlot.iife.min.js", "/overview.json"):
        assert (
            "default-src 'none'" in (reply := pages.get(route)).headers["content-security-policy"]
        )
        assert (reply.status_code, pages.post(route).status_code) == (200, 405)
    assert pages.get("/%2e%2e/app.py").status_code == 404
    hosts = dict.fromkeys(["localhost", "LOCALHOST:9", "[::1]:80"], 200)
    hosts |= dict.fromkeys(["example.test", "127.0.0.1.example.test", "[", ""], 403)
    assert {h: pages.get("/overview.json", headers={"host": h}).status_code for h in hosts} == hosts
    assert client(path, is_local=False).get("/", headers={"host": "example.test"}).is_success
