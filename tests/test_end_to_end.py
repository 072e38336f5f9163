import json
import signal

import pytest

from tests.checkpoints import contents, write_chain
from tests.processes import cli, refusal


def test_a_latecomer_rebuilds_every_version_after_the_publisher_dies(tmp_path, start_process):
    chain = write_chain(tmp_path, 5, shards=2, weights=1_500_000)
    cli("init", "--home", tmp_path / "publisher")
    cli("publish", chain[0], "--home", tmp_path / "publisher")
    publisher = start_process("publisher")
    followers = [start_process(name, "--join", publisher.invite) for name in "abc"]
    for step, folder in enumerate(chain[1:], 1):
        cli("publish", folder, "--home", publisher.home, "--step", step)
    for node in (publisher, *followers):
        held = node.wait_for("held", version=4)
    assert held["weights_id"] == cli("hash", chain[4])
    publisher.kill()

    latecomer = start_process("late", "--join", followers[1].invite)
    latecomer.wait_for("held", version=4)
    cli("checkout", 0, "--home", latecomer.home, "-o", tmp_path / "first")
    cli("checkout", "--home", latecomer.home, "-o", tmp_path / "last")
    assert contents(tmp_path / "first") == contents(chain[0])
    assert contents(tmp_path / "last") == contents(chain[4])
    assert cli("verify", "--home", latecomer.home).startswith("ok: 5 versions")
    status = json.loads(cli("status", "--home", latecomer.home, "--json"))
    assert (status["held"], status["lag"], status["running"]) == (4, 0, True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_node_stops_cleanly_and_comes_back_as_itself(tmp_path, start_process, stop):
    cli("init", "--home", tmp_path / "home")
    first = start_process("home")
    peer_id = first.wait_for("ready")["peer_id"]
    assert "in use by another node" in refusal("node", "--home", first.home, "--listen", "none")
    first.process.send_signal(stop)
    assert first.process.wait(30) == 0
    assert "Traceback" not in first.log.read_text()
    assert start_process("home").wait_for("ready")["peer_id"] == peer_id
