import json
import os

from pulse_p2p.store.home import Home
from tests.processes import cli, refusal
from tests.runs import Run

TINY = ["lab-wan", "--nodes", "4", "--patch", "200kB"]


def sim(*arguments, **environment):
    return cli("sim", *arguments, env=os.environ | environment)


def test_a_seed_gives_the_same_json_in_any_process():
    faulty = [*TINY, "--loss", "2%", "--set", "lying=25%", "--set", "restarting=50%", "--json"]
    first, second = (sim(*faulty, PYTHONHASHSEED=salt) for salt in "12")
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
    for text in ("relay tree", "PULSE patch, one server", "Sweep over loss", "over the seeds"):
        assert text in printed
        assert text in page
    assert page.count(' src="') == page.count(' src="data:image/svg+xml') == 5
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
