"""How long each version took to reach the nodes that reported it, as the publisher works it out.

A report says for how long its node has held its newest version. The publisher subtracts that from
the time at which the report came, so no two clocks are compared, and a report that had to wait its
turn is as good as a prompt one. In a large fleet each node reports only some versions, so the
delays of a version are a sample.
"""

from pulse_p2p.protocols.records.signed import Report
from pulse_p2p.protocols.trust.ledger import Ledger

OPEN_VERSIONS = 64  # a version this far behind the head gets no more delays


class Spread:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._delays_s: dict[tuple[int, bytes], dict[bytes, float]] = {}  # by manifest, then node
        self._changed: set[tuple[int, bytes]] = set()

    def add(self, report: Report, heard_ms: int, listed_ms: int) -> None:
        """A node that was first listed after a version was signed is joining, and doesn't count."""
        if report.held is None or report.held_for_ms is None or not (head := self._ledger.head):
            return
        manifest, oldest = self._ledger.line.get(report.held), head.version - OPEN_VERSIONS
        if not manifest or manifest.version <= oldest or manifest.time_ms < listed_ms:
            return
        if (key := (manifest.version, manifest.digest)) not in self._delays_s:
            self._delays_s = {k: v for k, v in self._delays_s.items() if k[0] > oldest} | {key: {}}
            self._changed.intersection_update(self._delays_s)
        if report.node not in self._delays_s[key]:
            delay_ms = max(heard_ms - report.held_for_ms - manifest.time_ms, 0)
            self._delays_s[key][report.node] = delay_ms / 1000
            self._changed.add(key)

    def take_news(self) -> dict[bytes, list[float]]:
        """All the delays, in order, of each manifest that has gained one since the last call."""
        changed, self._changed = sorted(self._changed), set()
        return {key[1]: sorted(self._delays_s[key].values()) for key in changed}
