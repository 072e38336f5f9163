import os
import re
import signal
import subprocess
import sys

import pytest

from tests.processes import COMMAND, eventually


def start_demo(scratch, *arguments):
    """In a process group of its own, as in a terminal."""
    return subprocess.Popen(
        [*COMMAND, "demo", *arguments],
        env=os.environ | {"TMPDIR": str(scratch), "PULSE_P2P_MAX_UP": "meant for another node"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def has_ended(group):
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.mark.slow
def test_the_demo_raises_the_reward_catches_the_cheat_and_leaves_nothing_behind(tmp_path):
    with start_demo(tmp_path) as demo:
        shown, complaints = demo.communicate()
    assert (demo.returncode, complaints) == (0, "")
    rows = [line.split() for line in shown.splitlines() if "x smaller" in line]
    assert [int(row[0]) for row in rows] == list(range(1, 13))
    assert all(0 < float(row[6].rstrip("%")) < 5 for row in rows)
    assert rows[0][3:6] == ["72", "of", "72"]  # all are on probation
    assert int(rows[-1][2]) <= 2
    first, last = re.search(r"reward went from (\S+) .* to (\S+) ", shown).groups()
    assert float(last) > float(first) + 0.2
    assert re.findall(r"dropped (volunteer-\d)", shown) == ["volunteer-3"]
    assert shown.startswith("Starting") and "What to try next" in shown
    assert "dashboard is at http://127.0.0.1:" in shown
    assert "all are bit-identical" in shown
    assert has_ended(demo.pid)
    assert not any(tmp_path.iterdir())


def test_ctrl_c_stops_the_demo_quietly_and_leaves_nothing_behind(tmp_path):
    with start_demo(tmp_path, "--steps", "1000") as demo:
        eventually(lambda: any(tmp_path.glob("*/trainer.log")) or demo.poll())
        os.killpg(demo.pid, signal.SIGINT)
        _, complaints = demo.communicate()
    assert (demo.returncode, complaints.strip()) == (128 + signal.SIGINT, "")
    assert has_ended(demo.pid)
    assert not any(tmp_path.iterdir())


def test_without_torch_the_demo_names_the_extra():
    program = "import sys; sys.modules['torch'] = None; from pulse_p2p.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "demo"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("pip install 'pulse-p2p[torch]'\n")
    assert done.stderr.count("\n") == 1
