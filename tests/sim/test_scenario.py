import random
from collections import Counter

import pytest

from pulse_p2p.errors import BadInput
from pulse_p2p.sim import baselines, population
from pulse_p2p.sim.scenario import PRESETS, load, presets

TEXT = (PRESETS / "lab-wan.toml").read_text()


@pytest.mark.parametrize("name", presets())
def test_each_preset_loads_by_name(name):
    assert load(name).about


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "s.toml").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    scenario = load(tmp_path / "s.toml")
    assert (scenario.nodes, scenario.patch, scenario.rtt.high_s) == (16, 10_500_000, 0.1)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (TEXT + 'jiter = "1 ms"', "unknown key 'jiter'; did you mean `jitter`"),
        (TEXT + '[[partitions]]\nloss = "1%"', "above the first"),
        (TEXT.replace("20 Mb/s", "20 Mbs"), r"'20 Mbs' is not a rate.*lines\[0\].up"),
        (TEXT.replace('"0%"', "0.01"), "not a percentage.*loss"),
        (TEXT.replace("100 ms", "200-20 ms"), "low to high"),
        (TEXT.replace("nodes = 16", ""), "missing key `nodes`"),
        (TEXT.replace("nodes = 16", "nodes = 0"), "nodes"),
        (TEXT.replace("nodes = 16", "nodes = 100001"), "nodes"),
        (TEXT.replace("[{", '[{ share = "60%",'), "add up to 100%"),
        (TEXT + 'newcomers = "10%"', "need `weights` or `base`"),
        (TEXT + 'lying = "100%"', "no honest node"),
        (TEXT + 'tcp = "vegas"', "one of cubic, bbr, reno"),
        ("nodes = ", "as TOML"),
        pytest.param("a = " + "[" * 100_000, "as TOML", id="deep"),
        pytest.param("#" * 2_000_000, "too large", id="huge"),
    ],
)
def test_a_mistake_is_refused_by_name(tmp_path, content, complaint):
    (tmp_path / "s.toml").write_text(content)
    with pytest.raises(BadInput, match=complaint):
        load(tmp_path / "s.toml")


def test_overrides_reach_into_lines_and_tables():
    scenario = load("volunteers", {"up": "8 Mb/s", "publisher.up": "1 MB/s", "versions": "7"})
    assert {line.up for line in scenario.lines} == {scenario.publisher.up} == {1e6}
    assert scenario.versions == 7


def test_the_flash_crowd_has_exactly_its_shares_and_the_known_bound():
    scenario = load("flash-crowd-1000")
    publisher, *nodes = population.draw(scenario, random.Random(0))
    uplinks = Counter(node.up_bytes_per_s / 125_000 for node in nodes)
    assert uplinks == {10: 200, 20: 400, 50: 300, 100: 100}
    assert Counter(node.nat for node in nodes)["outbound-only"] == 300
    rtts_s = {round(population.rtt_s(scenario, publisher, node), 3) for node in nodes}
    assert rtts_s == {0.02, 0.08, 0.14, 0.2}
    assert population.bound_s(30e6, [publisher], nodes) == pytest.approx(1000 * 240 / 36_000)


def test_baselines_agree_with_arithmetic():
    scenario, overhead = load("lab-10mb"), 1514 / 1448
    publisher, *nodes = population.draw(scenario, random.Random(0))
    served_s = baselines.one_server(scenario, publisher, nodes, 1e7)
    assert served_s == pytest.approx([16 * 80 / 50 * overhead] * 16)
    tree = baselines.relay_tree(scenario, publisher, nodes, 1e7)  # two chains at 20 Mb/s
    assert (tree.root_children, max(tree.times_s)) == (2, pytest.approx(4 * overhead, rel=0.02))
