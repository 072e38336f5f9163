import json
import socket
import time
from functools import partial

import httpx
import pytest
import trio
from starlette.testclient import TestClient

from pulse_p2p.errors import BadInput
from pulse_p2p.node import status
from pulse_p2p.observe.metrics import metrics_app, serving_metrics
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from tests import commands
from tests.commands import cli
from tests.node.swarms import start_member, until
from tests.observe.reports import LARGEST_PARCEL, ms_ago, running, signed_home, write_status
from tests.runs import Run

MOST = 2**62


def metrics(path):
    return TestClient(metrics_app(path)).get("/metrics").text.splitlines()


def test_remembered_limits_show_with_no_node_running(tmp_path):
    path = signed_home(tmp_path, [])
    assert "limits  none" in cli("status", "--home", path)
    limits = state.MAX_UP(1.25e6), state.MAX_DOWN(25e3), state.MONTHLY_DATA(20 * 10**6)
    Home(path).index.set(*limits, state.UPLOAD(False), state.REPORT(False))
    flags = "--max-up 10Mb/s --max-down 200kb/s --monthly-data 20MB --no-upload --no-report"
    assert flags in cli("status", "--home", path)
    assert "pulse_p2p_max_month_bytes 2e+07" in metrics(path)


def test_the_printed_status_does_not_give_away_the_run(tmp_path):
    run = Home(path := signed_home(tmp_path, [])).run.hex()
    assert run[:12] in (said := cli("status", "--home", path)) and run[:13] not in said
    assert json.loads(cli("status", "--home", path, "--json"))["run"] == run


def test_a_job_beside_the_node_shows_its_figures_while_it_runs(tmp_path):
    path = signed_home(tmp_path, [])
    figures = [status.Figure("tokens_total", 7, "Made."), status.Figure("jobs", 2, "Running.")]
    with status.reporting(path, "work", lambda: status.Section("7 tokens given", figures)):
        assert "work    7 tokens given" in cli("status", "--home", path)
        lines = {"# TYPE pulse_p2p_work_tokens_total counter", "pulse_p2p_work_jobs 2.0"}
        assert lines <= set(metrics(path))
    assert "work" not in cli("status", "--home", path)


@pytest.mark.parametrize(("head_age_s", "eta"), [(3600, "20 min"), (0, "40 min")])
def test_a_capped_download_names_the_cap_and_allows_for_new_versions(tmp_path, head_age_s, eta):
    patch = Metainfo(125_000, 1 << 20, bytes(32))  # every 10 s, which takes half of the cap
    times = [ms_ago(head_age_s) - 10_000 * n for n in (2, 1, 0)]
    path = signed_home(tmp_path, [{"time_ms": ms, "patch": patch} for ms in times])
    burst = {"max_down_bytes_per_s": 25_000, "down_bytes_per_s": 58_000}
    with running(path, missing_bytes=30_000_000, sources=1, **burst):
        said = cli("status", "--home", path)
    assert f"30 MB to go, about {eta}. --max-down allows 200 kb/s." in said
    assert "200 kb/s down" in said


@pytest.mark.parametrize("time_ms", [(0, 0, 0), (0, 0, 1), (10**14 - 1, 0, 0), (0, 0, 10**14 - 1)])
@pytest.mark.parametrize("count", [0, MOST])
def test_extreme_manifests_and_reports_are_shown_as_text(tmp_path, time_ms, count):
    sizes = dict.fromkeys(["step", "model_bytes", "base_bytes", "chain_bytes"], count)
    versions = [{"time_ms": ms, "patch": LARGEST_PARCEL, **sizes} for ms in time_ms]
    if count:
        versions.append({"version": MOST, "time_ms": 10**14 - 1, **sizes})
    path = signed_home(tmp_path, versions)
    names = "", "\x1b[2J\n\u202e\0", "\U0010ffff" * 64, "[bold]{0}%s"
    fleet = [status.FleetEntry(f"id{n}", name, count, count, 0) for n, name in enumerate(names)]
    facts = {
        "heartbeat_version": count,
        "heartbeat_age_s": 1e11 if count else -1e11,
        "missing_bytes": 20 * count,
        "down_bytes_per_s": 1,
        "sources": 1,
        "neighbours": [status.Neighbour("id0", "::1", False, MOST - count)],
        "reachable": True,
        "seen_at_ip": names[1],
        "needs_upgrade": names[1],
    }
    with running(path, **facts):
        write_status(path / status.FLEET, fleet)
        for command in ("status", "peers", "log", "doctor"):
            plain, as_json = (commands.run(command, "--home", path, *f) for f in ([], ["--json"]))
            assert plain.stdout and plain.stdout.replace("\n", "").isprintable(), plain.stderr
            assert json.loads(as_json.stdout) and as_json.stdout.isascii()
        assert any(line.startswith("pulse_p2p_version_newest") for line in metrics(path))


def test_a_neighbours_own_word_is_newer_than_its_fleet_report(tmp_path):
    with running(path := signed_home(tmp_path, [{}, {}, {}])):
        fleet = [status.FleetEntry(name, name, 0, 0, time.time()) for name in ("far", "them")]
        write_status(path / status.FLEET, fleet)
        rows = json.loads(cli("peers", "--home", path, "--json"))
    found = [(row["name"], row["held"], row["lag"], row["link"]) for row in rows]
    assert found == [("far", 0, 2, None), ("them", 1, 1, "direct")]


async def test_a_bootstrap_node_without_a_run_has_a_status(tmp_path, nursery):
    start = partial(start_member, nursery, tmp_path)
    path = (bootstrap := await start("bootstrap", bootstrap=True)).path
    assert "reachable   not tested yet" in cli("status", "--home", path)
    Run(tmp_path, bootstrap=[bootstrap.address])
    await start("publisher")
    await until(lambda: "relaying for 1 peers" in cli("status", "--home", path))
    said = cli("status", "--home", path)
    assert "yes, from 127.0.0.1" in said and "relayed" in said
    assert "reached this node from 127.0.0.1" in cli("doctor", "--home", path)
    assert "direct" in cli("peers", "--home", path)
    health = await trio.to_thread.run_sync(TestClient(metrics_app(path)).get, "/health")
    assert health.status_code == 200


@pytest.mark.parametrize("host", ["", "127.0.0.1:", "[::1]:"])
def test_metrics_answer_as_scrapers_and_load_balancers_ask(tmp_path, host):
    is_v6 = "[" in host
    try:
        family = socket.AF_INET6 if is_v6 else socket.AF_INET
        with socket.create_server(("::1" if is_v6 else "127.0.0.1", 0), family=family) as probe:
            port = probe.getsockname()[1]
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    path = signed_home(tmp_path, [])
    with (
        running(path),
        serving_metrics(path, f"{host}{port}") as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        assert "pulse_p2p_peers 1.0" in client.get("/metrics?x=1").text
        assert client.head("/health").status_code == 200
        assert client.post("/health").status_code == 405


@pytest.mark.parametrize("where", ["", "0", "65536", "::1", "::1:9465", "[::1]", "http://a:1", "²"])
def test_a_bad_metrics_address_is_refused_with_examples(tmp_path, where):
    with pytest.raises(BadInput, match=r"like 9465, .* or \[::1\]:9465"):
        serving_metrics(tmp_path, where)
