"""An ordinary TCP flow between two hosts, as a yardstick or as a competitor."""

import time

from .network import Network
from .setup import Host

_PATIENCE_S = 60.0


class PlainFlow:
    def __init__(self, network: Network, source: Host, sink: Host) -> None:
        self._receiver = network.start(sink, "plain_flow")
        self._receiver.wait_for("ready", _PATIENCE_S)
        self._sender = network.start(source, "plain_flow", sink.ip)
        self.starts_at = self.ends_at = 0.0

    def run(self, for_s: float, after_s: float = 0) -> None:
        """Returns at once."""
        self._sender.order(after_s=after_s, for_s=for_s)
        self.starts_at = time.time() + after_s
        self.ends_at = self.starts_at + for_s

    def bytes_per_s(self, since: float, until: float) -> float:
        time.sleep(max(until - time.time(), 0))
        got = (event for event in self._receiver.events() if event["event"] == "got")
        return sum(each["bytes"] for each in got if since < each["time"] <= until) / (until - since)
