"""Sign the grant that names a run's gateway."""

from contextlib import suppress

import msgspec
from nacl.signing import SigningKey

from pulse_p2p.errors import PulseError
from pulse_p2p.owner.signing import check_not_ended
from pulse_p2p.protocols.records.signed import Epoch, Grant, parse, sign
from pulse_p2p.store import state
from pulse_p2p.store.home import Home, now_ms
from pulse_p2p.store.work import SIGNED_GRANT, stored_grants


def carried_over(home: Home, epoch: Epoch, key: SigningKey) -> list[state.Change]:
    """The grant that this home signed in the current epoch, signed again for the next one."""
    raw, current = home.index.get(SIGNED_GRANT), home.ledger.epoch
    if not (raw and current and (grant := parse(raw)).epoch == current.epoch):
        return []
    return [SIGNED_GRANT(sign(msgspec.structs.replace(grant, epoch=epoch.epoch), key).raw)]


def delegate(home: Home, gateway: bytes | None) -> Grant:
    """Name the gateway by its public key, in place of any other. The home's node spreads this."""
    check_not_ended(home)
    key, epoch = home.signer()
    time_ms = now_ms()
    for raw in stored_grants(home):  # the newest grant counts, even if our clock was set back
        with suppress(PulseError):
            if (earlier := parse(raw)).epoch == epoch.epoch:
                time_ms = max(time_ms, earlier.time_ms + 1)
    grant = sign(Grant(run=home.run, epoch=epoch.epoch, time_ms=time_ms, gateway=gateway), key)
    home.index.set(SIGNED_GRANT(grant.raw))
    return grant
