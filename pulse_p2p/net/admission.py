"""Decides which inbound connections to accept, by their IP, before any handshake.

py-libp2p caps only the total, so one machine can take every slot. Here each public subnet has a
cap, and when the host is full a newcomer replaces a connection from the most crowded subnet.
Connections that we dial don't count.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import trio

from pulse_p2p.net.pipe import Closed
from pulse_p2p.protocols.policy.subnets import evicted_for
from pulse_p2p.protocols.records.addresses import Scope, scope_of, subnet_of

MAX_INBOUND = 256
MAX_INBOUND_OF_RELAY = 768  # leaves a quarter of the usual 1,024 file handles
MIN_HOLD_S = 0.5  # a slot is held at least this long, which limits the rate of handshakes
MAX_PER_PUBLIC_SUBNET = 16  # enough for a campus or a carrier's NAT; private ranges have no cap


class _Slot(NamedTuple):
    subnet: str
    scope: trio.CancelScope


class Admission:
    def __init__(self, max_inbound: int) -> None:
        self._max_inbound = max_inbound
        self._subnets: dict[str, list[_Slot]] = {}

    @contextmanager
    def slot(self, ip: str) -> Iterator[Callable[[], None]]:
        """Holds a slot, or raises Closed. The body is cancelled if it is displaced.

        It gives a function that frees the slot early, and lets the body go on.
        """
        subnet = subnet_of(ip)
        neighbours = len(self._subnets.get(subnet, ()))
        if neighbours >= MAX_PER_PUBLIC_SUBNET and scope_of(ip) is Scope.PUBLIC:
            raise Closed("its subnet has all the connections that it may")
        if sum(map(len, self._subnets.values())) >= self._max_inbound:
            if not (evicted := evicted_for(subnet, self._subnets)):
                raise Closed("all slots are taken")
            self._release(evicted)
        slot = _Slot(subnet, trio.CancelScope())
        self._subnets.setdefault(subnet, []).append(slot)
        try:
            with slot.scope:
                yield lambda: self._free(slot)
        finally:
            self._release(slot)

    def _release(self, slot: _Slot) -> None:
        slot.scope.cancel()
        self._free(slot)

    def _free(self, slot: _Slot) -> None:
        if slot in (neighbours := self._subnets.get(slot.subnet, [])):
            neighbours.remove(slot)
            if not neighbours:
                del self._subnets[slot.subnet]
