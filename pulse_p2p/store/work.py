"""What a home keeps about work: the grant that names the gateway, and a volunteer's totals."""

import msgspec

from pulse_p2p.store import state
from pulse_p2p.store.home import Home

CREDITS = "credits.sqlite"  # a gateway's record of who made which reply


class Contribution(msgspec.Struct):
    replies: int = 0
    tokens: int = 0

    @property
    def text(self) -> str:
        return f"{self.replies:,} replies and {self.tokens:,} tokens contributed"


# Two keys, so that a node never overwrites what `delegate` has just stored.
SIGNED_GRANT = state.Key[bytes | None]("signed_grant", bytes | None, None)
HEARD_GRANT = state.Key[bytes | None]("heard_grant", bytes | None, None)
CONTRIBUTED = state.Key("contributed", Contribution, Contribution())
GATEWAY_URL = state.Key[str | None]("gateway_url", str | None, None)


def stored_grants(home: Home) -> list[bytes]:
    return [raw for key in (SIGNED_GRANT, HEARD_GRANT) if (raw := home.index.get(key))]
