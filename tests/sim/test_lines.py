"""Lines as scenarios describe them: kinds, traces, bursts and the household's traffic."""

import gzip
import random
from statistics import pstdev

import pytest

from pulse_p2p.errors import BadInput
from pulse_p2p.sim import lines, patterns, population
from pulse_p2p.sim.scenario import PRESETS, load
from tests.sim.test_budgets import simulate

TEXT = (PRESETS / "lab-wan.toml").read_text()
# A second at 12 Mb/s, and a second at 24.
TIMES = [*range(1, 1001), *sorted(2 * list(range(1001, 2001)))]
PLAIN = "".join(f"{time}\n" for time in TIMES)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("lte.up", PLAIN.encode()),
        ("no last newline", PLAIN.strip().encode()),
        ("notepad.txt", (PLAIN + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.txt", PLAIN.encode("utf-16")),
        ("savetxt", "".join(["# time_ms\n", *(f"{time:.18e}\n" for time in TIMES)]).encode()),
        ("clock", "".join(f"{1_700_000_000_000 + time}\n" for time in TIMES).encode()),
        ("lte.up.gz", gzip.compress(PLAIN.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "s.toml").write_text(TEXT.replace('up = "20 Mb/s"', f'up_trace = "{name}"'))
    (line,) = load(tmp_path / "s.toml").lines
    assert line.up == pytest.approx(18e6 / 8, rel=0.01)
    assert line.up_trace.factors == pytest.approx([2 / 3] * 10 + [4 / 3] * 10, rel=0.02)


def test_a_trace_gives_the_rate_unless_a_rate_comes_after_it(tmp_path):
    (trace := tmp_path / "12mbps").write_text("1\n")
    assert load("lab-wan", {"up_trace": trace}).lines[0].up == 1.5e6
    assert load("lab-wan", {"up_trace": trace, "up": "8 Mb/s"}).lines[0].up == 1e6


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "is empty"),
        ("0\n0\n", "from 1 ms to a day"),
        ("1\n1e12\n", "from 1 ms to a day"),
        ("5\n4\n", "line 2 of .* no earlier than"),
        ("0.0 3.2\n1.0 2.9\n", "line 1 of .* is '0.0 3.2'"),
        ("1\nnan\n", "line 2"),
        (None, "cannot read the trace"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "trace").write_text(content)
    with pytest.raises(BadInput, match=complaint):
        load("lab-wan", {"down_trace": tmp_path / "trace"})


def test_drawn_patterns_have_the_stated_sizes():
    assert pstdev(patterns.varying(0.4).factors) == pytest.approx(0.4, rel=0.1)
    spells = patterns.spells(0.02, 0.05)
    total_s = sum(spells.ends) - sum(spells.starts)
    assert (total_s / spells.period_s, total_s / len(spells.ends)) == pytest.approx((0.02, 0.05))


@pytest.mark.parametrize("kind", lines.kinds())
def test_a_kind_of_line_delivers_and_adds_its_latency(kind):
    outcome = simulate("lab-wan", nodes=3, patch="300 kB", kind=kind)
    _, a, b, _ = population.draw(outcome.scenario, random.Random(0))
    assert population.rtt_s(outcome.scenario, a, b) == pytest.approx(0.1 + 2 * a.line.latency)
    assert a.line.latency and a.phase != b.phase


def test_a_line_s_own_keys_outrank_its_kind_s():
    keys = {"kind": "DSL", "up": "1 Mb/s", "lines.loss": "2%", "loss_bursts.share": "1%"}
    (line,) = load("lab-wan", keys).lines
    assert (line.up, line.down, line.loss) == (125_000, 25e6 / 8, 0.02)
    assert (line.loss_bursts.share, line.loss_bursts.lasts) == (0.01, 0.02)
    with pytest.raises(BadInput, match=r"'isdn' is not a kind of line \(fibre, cable"):
        load("lab-wan", {"kind": "isdn"})


def test_the_household_s_uploads_slow_a_node_s_but_are_not_counted_as_its_own():
    keys = {"nodes": 1, "patch": "2 MB", "publisher.up": "8 Mb/s", "buffer": "500 ms"}
    alone = simulate("lab-wan", **keys)
    busy = {"publisher.other_uploads": {"share": "100%", "lasts": "1 h"}}
    shared = simulate("lab-wan", **keys, **busy)
    assert shared.result.last_s > 1.5 * alone.result.last_s
    assert shared.publisher.sent_bytes < 1.5 * alone.publisher.sent_bytes
