"""Each trouble shows in `status`, `doctor`, /health and the metrics, until it is over."""

import json
import os
import shutil
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from pulse_p2p.node import status
from pulse_p2p.observe.metrics import metrics_app
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.verify import find_damage
from tests import commands
from tests.checkpoints import flip_bit
from tests.observe.reports import ms_ago, running, signed_home
from tests.runs import Run


def troubles(path):
    """Each trouble's detail by its kind, after checking that all four places agree on them."""
    listed = json.loads(commands.cli("status", "--home", path, "--json"))["troubles"]
    found = {trouble["kind"]: trouble["detail"] for trouble in listed}
    printed, doctor = commands.cli("status", "--home", path), commands.run("doctor", "--home", path)
    client = TestClient(metrics_app(path))
    health, families = (
        client.get("/health"),
        text_string_to_metric_families(client.get("/metrics").text),
    )
    samples = next(family.samples for family in families if family.name == "pulse_p2p_trouble")
    assert {sample.labels["kind"] for sample in samples if sample.value} == set(found)
    assert health.status_code == (503 if found else 200)
    for detail in found.values():
        assert all(detail[:20] in text for text in (printed, doctor.stdout, health.text))
        assert doctor.returncode == 1 and "Up to date" not in printed
    return found


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path, weights=2000)
    run.publish(2)
    return run


@pytest.fixture
def node(run):
    with running(run.path) as node:
        assert troubles(run.path) == {}
        yield node


def test_a_stale_report_is_never_taken_for_a_current_one(node):
    os.utime(node.path / status.LIVE, (then := time.time() - 7200, then))
    assert "has not reported for 2 h" in troubles(node.path)["stale"]
    assert "has not reported" in commands.refusal("peers", "--home", node.path)
    assert "pulse_p2p_peers" not in TestClient(metrics_app(node.path)).get("/metrics").text
    assert status.known_peers(node.path) == []
    node.report()
    assert troubles(node.path) == {}


def test_a_status_that_could_never_be_written_is_not_taken_for_no_node(run):
    assert list(troubles(run.path)) == ["stopped"]
    (run.path / "status.new").mkdir()
    with running(run.path):
        assert "cannot write its status" in troubles(run.path)["stale"]


def test_a_full_disk_shows_before_the_report_goes_stale(node, monkeypatch):
    with monkeypatch.context() as patch:
        full = shutil.disk_usage(node.path)._replace(free=0)
        patch.setattr(shutil, "disk_usage", lambda _: full)
        assert list(troubles(node.path)) == ["disk_full"]
    assert troubles(node.path) == {}


@pytest.mark.parametrize(
    ("facts", "kind", "words"),
    [
        ({"obstacle": "the budget is spent"}, "paused", "the budget is spent"),
        ({"neighbours": [], "dial_failure": "cannot reach X"}, "cut_off", "No known address"),
        (
            {
                "neighbours": [],
                "dial_failure": "cannot reach /dns/x/tcp/41/p2p/Y: no answer in 15 s",
            },
            "cut_off",
            "blocks outgoing TCP port 41, open it or set HTTPS_PROXY",
        ),
        ({"neighbours": [], "dial_failure": "cannot reach X"}, "cut_off", "--join INVITE"),
        ({"neighbours": [], "mirror_bytes": 9, "mirror_failure": "HTTP 500"}, "cut_off", "500"),
        (
            {"heartbeat_age_s": None, "mirror_is_frozen": True, "mirror_failure": "an old `head`"},
            "frozen_mirror",
            "an old `head`",
        ),
    ],
)
def test_what_the_node_reports_shows_until_it_is_over(node, facts, kind, words):
    node.report(**facts)
    assert words in troubles(node.path)[kind]
    node.report()
    assert troubles(node.path) == {}


def test_a_peer_that_answered_and_refused_is_not_said_to_have_moved(node):
    node.report(neighbours=[], dial_failure=(why := "the peer X speaks protocol 9; upgrade"))
    assert troubles(node.path)["cut_off"] == f"Waiting for peers: {why}."


def test_a_bad_mirror_is_only_a_note_while_peers_bring_the_news(node):
    node.report(mirror_is_frozen=True, mirror_failure="an old `head`")
    assert troubles(node.path) == {}
    assert "an old `head`" in commands.cli("status", "--home", node.path)


def test_damage_shows_until_it_is_repaired(node):
    home = Home(node.path)
    flip_bit(patch := home.item_path(home.ledger.head.patch_items[0]), 100)
    find_damage(home, home.ledger.line.values())
    assert "the patch of version 1 is damaged" in troubles(node.path)["damage"]
    flip_bit(patch, 100)
    commands.cli("verify", "--home", node.path)
    assert troubles(node.path) == {}


def test_a_publisher_whose_peers_ignore_it_is_told_until_it_signs_again(run, tmp_path):
    restored = shutil.copytree(run.path, tmp_path / "restored")
    run.publish(3)
    run.publish(home=restored)
    with running(restored, is_publisher=True):
        Home(restored).index.add([Home(run.path).ledger.head])  # as its node hears from peers
        assert "peers ignore it" in troubles(restored)["ignored"]
        commands.cli("rotate-key", "--home", restored, "--after", 2)
        assert troubles(restored) == {}


def test_a_failing_server_or_job_shows_beside_other_troubles(node):
    Home(node.path).index.set(state.SERVING_ERROR("out of memory"))
    node.report(obstacle="the budget is spent")
    assert list(troubles(node.path)) == ["paused", "serving"]
    Home(node.path).index.set(state.SERVING_ERROR(None))
    node.report()
    with status.reporting(node.path, "work", lambda: status.Section("", trouble="It is broken.")):
        assert troubles(node.path) == {"serving": "It is broken."}
    assert troubles(node.path) == {}


@pytest.mark.parametrize(("age_s", "kinds"), [(5, []), (600, ["behind"])])
@pytest.mark.parametrize("facts", [{"sources": 0}, {"sources": 1, "down_bytes_per_s": 10}])
def test_a_download_that_will_not_catch_up_is_a_trouble_after_a_minute(
    tmp_path, facts, age_s, kinds
):
    path = signed_home(tmp_path, [{"time_ms": ms_ago(age_s - n)} for n in range(3)])
    with running(path, missing_bytes=5000, **facts) as node:
        assert list(troubles(path)) == kinds
        node.report(missing_bytes=5000, sources=1, down_bytes_per_s=1000)
        assert troubles(path) == {}


def test_a_mirror_that_lacks_a_manifest_is_named(tmp_path):
    mirror = {
        "mirror_bytes": 9,
        "mirror_gives_news": True,
        "mirror_failure": "records/ab: HTTP 404",
    }
    with running(path := signed_home(tmp_path, [{}]), neighbours=[], **mirror):
        assert "records/ab: HTTP 404" in troubles(path)["behind"]


def test_a_home_that_cannot_be_read_is_unhealthy(tmp_path):
    client = TestClient(metrics_app(tmp_path))
    assert client.get("/health").status_code == 503
    assert 'pulse_p2p_trouble{kind="unreadable"} 1.0' in client.get("/metrics").text
