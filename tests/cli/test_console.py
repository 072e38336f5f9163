"""What a node's console says, on a terminal and in a log."""

import os
import pty
import re
import select
import signal
import subprocess

from pulse_p2p.cli.console import Journal
from pulse_p2p.node.status import Figure, Section
from pulse_p2p.observe.glance import Glance, glance
from pulse_p2p.observe.health import Observer
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import PAUSE, Pause
from tests.observe.reports import running, write_status
from tests.processes import COMMAND, LOOPBACK, PATIENCE_S
from tests.runs import Run


def test_a_glance_says_what_a_volunteer_is_doing_and_has_given(tmp_path):
    (run := Run(tmp_path, weights=400)).publish(2)
    work = [Figure("running", 3, ""), Figure("tokens_total", 12345, "")]
    with running(run.path, given_bytes=2_500_000):

        def said():
            write_status(run.path / "status-work.json", Section("", work))
            rate = Figure("tokens_per_second", 84.2, "")
            write_status(run.path / "status-serving.json", Section("", [rate]))
            return glance(Observer(run.path).summary())

        assert said()[2:] == ("Loading version 1", "given 12,345 tokens and 2.5 MB")
        Home(run.path).index.set(state.SERVED(1))
        assert said().doing == "Serving version 1: 3 jobs, 84 tokens/s"
        Home(run.path).index.set(state.SERVED(None), PAUSE(Pause()))
        assert said().doing == "Work is paused until `pulse-p2p resume`; holding version 1"
        Home(run.path).index.set(state.SERVING_ERROR("no room"))
        assert said()[:3] == ("problem", "Not serving", "Serving failed: no room.")


def test_a_log_has_each_new_state_but_new_figures_only_now_and_then(caplog):
    caplog.set_level("INFO", "pulse_p2p")
    journal = Journal()
    for second in range(1300):
        journal.note(Glance("ok", "Serving", f"Serving version {second // 60}", "given"), second)
    journal.note(Glance("problem", "Cut off", "No peer\x1b[2J.", "given"), 1300)
    served = [f"Serving version {version}; given" for version in (0, 10, 20)]
    assert caplog.messages == [*served, "No peer\\x1b[2J; given"]


def test_a_terminal_gets_one_line_that_is_redrawn_and_no_hashes(tmp_path):
    (run := Run(tmp_path, weights=400)).publish()
    (screen, terminal), shown = pty.openpty(), b""
    command = [*COMMAND, "node", "--home", run.path, "--listen", LOOPBACK]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)

    def wait_for(text):
        nonlocal shown
        while text.encode() not in shown:
            assert select.select([screen], [], [], PATIENCE_S)[0], shown
            shown += os.read(screen, 1 << 16)

    with subprocess.Popen(command, **streams, env=os.environ | {"TERM": "xterm"}) as node:
        try:
            wait_for("Seeding version 0")
            weights_id = run.publish().weights_id.hex()
            wait_for("Seeding version 1")
            node.send_signal(signal.SIGINT)
            wait_for("\x1b[?25h")  # the cursor is back
        finally:
            node.terminate()
    os.close(screen)
    os.close(terminal)
    assert re.search(rb"Seeding version 0[^\n]*Seeding version 1", shown)
    assert weights_id[:12].encode() not in shown
