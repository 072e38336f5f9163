import pytest

from pulse_p2p.cli import running
from pulse_p2p.cli.node_options import NodeOptions


def test_an_interrupt_while_the_node_starts_exits_quietly(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(running, "BackgroundNode", interrupted)
    monkeypatch.setattr(running, "start_logging", lambda: None)
    with pytest.raises(SystemExit) as exit_, running.running(NodeOptions(tmp_path)):
        pytest.fail("the command ran without its node")
    assert exit_.value.code == 0
