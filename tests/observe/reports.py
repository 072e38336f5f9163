"""Homes with whatever records a test wants, and a stand-in that reports as their node would."""

import time
from contextlib import contextmanager

import msgspec

from pulse_p2p.node import status
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.store.home import Home
from tests.protocols.signers import RUN, Publisher

LARGEST_PARCEL = Metainfo(1 << 44, 1 << 20, Metainfo(1 << 29, 1 << 20, bytes(1 << 14)))
HEALTHY = status.Live(
    peer_id="us",
    addresses=[],
    port=4001,
    reachable=None,
    seen_at_ip=None,
    neighbours=[status.Neighbour("them", "127.0.0.1", False, 1)],
    dial_failure=None,
    up_bytes_per_s=0,
    down_bytes_per_s=0,
    given_bytes=0,
    taken_bytes=0,
    month_bytes=0,
    monthly_budget_bytes=None,
    max_down_bytes_per_s=None,
    uploads=True,
    heartbeat_age_s=1,
)


def write_status(path, value):
    status._replace(path, msgspec.json.encode(value))


class FakeNode:
    def __init__(self, path):
        self.path = path

    def report(self, **facts):
        write_status(self.path / status.LIVE, msgspec.structs.replace(HEALTHY, **facts))


@contextmanager
def running(path, **facts):
    with status.claim(path):
        (node := FakeNode(path)).report(**facts)
        yield node


def signed_home(root, versions):
    """A follower's home that holds nothing, and knows one manifest for each dict of fields."""
    publisher = Publisher()
    manifests = [publisher.extend(1, **fields)[0] for fields in versions]
    Home.join(root / "home", Invite(RUN, 0, (), None)).index.add([publisher.epoch, *manifests])
    return root / "home"


def ms_ago(seconds):
    return round(1000 * (time.time() - seconds))
