import json
import os
import re
from base64 import b64decode

import pytest

from pulse_p2p.common.units import parse_rate
from pulse_p2p.sim.results import MONTH_S
from pulse_p2p.store.home import Home
from tests import processes
from tests.commands import cli, refusal
from tests.runs import Run

TINY = ["lab-wan", "--nodes", "4", "--patch", "200kB"]


def sim(*arguments):
    return cli("sim", *arguments)


def test_a_seed_gives_the_same_json_in_any_process():
    faulty = [*TINY, "--loss", "2%", "--set", "lying=25%", "--set", "restarting=50%", "--json"]
    first = sim(*faulty)
    second = processes.cli("sim", *faulty, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert first == second != sim(*faulty, "--seed", "1")
    found = json.loads(first)
    assert found["nodes"] == 4
    assert found["bound_s"] < found["p50_s"] <= found["p99_s"] <= found["last_s"]
    assert found["duplicate_ratio"] >= 0


def test_a_sweep_makes_tables_and_a_report_that_needs_nothing_else(tmp_path):
    report = tmp_path / "report.html"
    hostile = "about=<script>alert(1)</script>"
    printed = sim(
        *TINY, "--seeds", 2, "--sweep", "loss=0%,5%", "--set", hostile, "--report", report
    )
    page = report.read_text()
    for text in ("relay tree", "PULSE patch", "Sweep over loss", "over the seeds", "keeps up"):
        assert text in printed
        assert text in page
    assert page.count(' src="') == page.count(' src="data:image/svg+xml') == 5
    for plot in re.findall('base64,(.*?)"', page):
        assert all(f"<!-- {value} -->" in b64decode(plot).decode() for value in ("0%", "5%"))
    assert "<script" not in page
    assert "href" not in page


def test_sizes_come_from_a_real_run(tmp_path):
    run = Run(tmp_path)
    run.publish(3)
    sizes = [m.patch.size_bytes for m in Home(run.path).ledger.line.values() if m.patch]
    (result,) = json.loads(sim("lab-2mb", "--home", run.path, "--json"))["runs"]
    assert len(result["last_by_version_s"]) == len(sizes) == 2
    assert result["deliveries"][-1]["size_bytes"] == sum(sizes) / 2
    assert result["deliveries"][0]["size_bytes"] == Home(run.path).ledger.head.model_bytes


def test_a_bad_value_late_in_a_sweep_is_refused_in_one_line_before_any_run():
    assert "'lots' is not a percentage" in refusal("sim", "launch-day", "--sweep", "loss=0%,lots")


@pytest.mark.parametrize(
    ("setting", "bottleneck"),
    [
        ("publisher.up=100kb/s", "the publisher's uplink"),
        ("down=100kb/s", "its downlink"),
        ("apply=11s", "applying a patch"),
        ("rtt=4s", "round trips, loss or faults"),
    ],
)
def test_a_verdict_names_the_bottleneck(setting, bottleneck):
    printed = sim(*TINY, "--set", "interval=10s", "--set", setting)
    assert printed.endswith(f"1 kind of link cannot keep up. The bottleneck is: {bottleneck}.")


def test_a_search_finds_the_least_uplink_that_keeps_up():
    common = [*TINY, "--nodes", "1", "--set", "interval=2s", "--least", "publisher.up"]
    found = json.loads(sim(*common, "--json"))
    assert 1 < parse_rate(found["least"]) / 100_000 < 2
    assert {point["keeps_up"] for point in found["sweep"]} == {True, False}
    printed = sim(*common, "--down", "100kb/s")
    assert "is not enough" in printed and "no: its downlink" in printed


def test_a_months_forecast_never_exceeds_what_the_uplink_can_carry():
    slow = ["--up", "1Mb/s", "--set", "publisher.up=1Mb/s", "--set", "interval=0.5s", "--json"]
    (result,) = json.loads(sim(*TINY, *slow))["runs"]
    assert all(0 < role["up_bytes_per_month"] <= 125_000 * MONTH_S for role in result["roles"])
    assert all(
        way["publisher_bytes_per_month"] <= 125_000 * MONTH_S for way in result["deliveries"]
    )
