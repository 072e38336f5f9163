"""What a home keeps about work: the grant that names the gateway, and a volunteer's totals."""

import msgspec

from pulse_p2p.protocols.messages.notice import Tell
from pulse_p2p.protocols.trust.directory import Directory
from pulse_p2p.store import state
from pulse_p2p.store.home import Home

CREDITS = "credits.sqlite"  # a gateway's record of who made which reply


class Contribution(msgspec.Struct):
    replies: int = 0
    tokens: int = 0

    @property
    def text(self) -> str:
        replies = "1 reply" if self.replies == 1 else f"{self.replies:,} replies"
        return f"{replies} and {self.tokens:,} tokens contributed"


# Two keys, so that a node never overwrites what `delegate` has just stored.
SIGNED_GRANT = state.Key[bytes | None]("signed_grant", bytes | None, None)
HEARD_GRANT = state.Key[bytes | None]("heard_grant", bytes | None, None)
# Only for its terms. Its addresses are dialled on a peer's word, which is not kept.
HEARD_NOTICE = state.Key[bytes | None]("heard_notice", bytes | None, None)
CONTRIBUTED = state.Key("contributed", Contribution, Contribution())
GATEWAY_URL = state.Key[str | None]("gateway_url", str | None, None)


def stored_grants(home: Home) -> list[bytes]:
    return [raw for key in (SIGNED_GRANT, HEARD_GRANT) if (raw := home.index.get(key))]


def last_heard(home: Home) -> Directory:
    """The run's gateway and whose work it takes, as far as the home's node has heard."""
    directory = Directory()
    if epoch := home.ledger.epoch:
        directory.begin_epoch(epoch)
        for grant in stored_grants(home):
            directory.hear(Tell(grant, home.index.get(HEARD_NOTICE)))
    return directory
