"""Which peer is the run's gateway, and where to reach it.

The publishing key signs a `Grant` that names the gateway, and the gateway signs a `Notice` of its
addresses. Every node passes the newest of each to its neighbours. A newer grant or a new epoch
revokes a grant, and none counts once the run has ended.

A signature must not send a volunteer into its own network. So a notice travels with the outermost
IP that it has passed, and is dialled only on that IP's word. Once it has crossed the internet, only
its public addresses count, even if a neighbour on our LAN repeats it.
"""

from contextlib import suppress
from typing import TypeVar

from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.protocols.messages.notice import Tell
from pulse_p2p.protocols.records.addresses import Scope, peer_id_from_key, trust_of
from pulse_p2p.protocols.records.signed import Epoch, Grant, Notice, check_signature, parse

R = TypeVar("R", Grant, Notice)


class Directory:
    def __init__(self) -> None:
        self.epoch: Epoch | None = None
        self.grant: Grant | None = None
        self.notice: Notice | None = None
        self.told_by_ip: str | None = None
        self._has_doubts = False

    @property
    def gateway(self) -> str | None:
        """The only peer that a volunteer takes work from."""
        return peer_id_from_key(self.grant.gateway) if self.grant and self.grant.gateway else None

    @property
    def has_news_for_newcomers(self) -> bool:
        """In a run without a gateway, a new link costs no exchange."""
        return self.grant is not None

    @property
    def known(self) -> Tell:
        grant, notice = self.grant, self.notice
        return Tell(grant.raw if grant else None, notice.raw if notice else None, self.told_by_ip)

    def begin_epoch(self, epoch: Epoch) -> bool:
        """Forget the last epoch's gateway. Returns whether to swap `Tell`s with every peer."""
        # A grant that we could not judge may be of this epoch, so we ask for it again.
        asks, self._has_doubts = self._has_doubts, False
        self.epoch, self.grant, self.notice, self.told_by_ip = epoch, None, None, None
        return asks or epoch.ends_run

    def hear(self, told: Tell, ip: str | None = None) -> bool:
        """Returns whether it is news. `ip` is the teller's, or None for this home's own word."""
        before = self.known
        # A record that we cannot verify is no offence: the teller may be an epoch ahead.
        with suppress(PulseError, ValueError):
            self._learn(told, ip)
        self._has_doubts |= told.grant not in (None, self.known.grant)
        return self.known != before

    def _learn(self, told: Tell, ip: str | None) -> None:
        if not (self.epoch and told.grant) or self.epoch.ends_run:
            return
        grant = self._verified(told.grant, Grant, self.epoch.publishing_key)
        if _is_newer(grant, self.grant):
            if not self.grant or self.grant.gateway != grant.gateway:
                self.notice = self.told_by_ip = None
            self.grant = grant
        if told.notice and self.grant and self.grant.gateway:
            notice = self._verified(told.notice, Notice, self.grant.gateway)
            ip = min(ip, told.told_by_ip, key=_trust)
            is_nearer = notice == self.notice and _trust(ip) > _trust(self.told_by_ip)
            if is_nearer or _is_newer(notice, self.notice):
                self.notice, self.told_by_ip = notice, ip

    def _verified(self, raw: bytes, kind: type[R], key: bytes) -> R:
        assert self.epoch
        record = parse(raw)
        is_current = (record.run, record.epoch) == (self.epoch.run, self.epoch.epoch)
        if not (isinstance(record, kind) and is_current):
            raise BadInput("the record is not of this epoch")
        check_signature(record, key)
        return record


def _trust(ip: str | None) -> Scope:
    return Scope.SPECIAL if ip is None else trust_of(ip)


def _is_newer(record: R, known: R | None) -> bool:
    return known is None or (record.time_ms, record.raw) > (known.time_ms, known.raw)
