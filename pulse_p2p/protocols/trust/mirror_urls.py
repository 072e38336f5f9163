"""The mirrors that a run names: in its epoch, and in its invites for a node that has no epoch yet.

These URLs are somebody else's word, so net/web.py lets them lead only to public addresses.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote, urlsplit

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.addresses import is_private_host
from pulse_p2p.protocols.trust.ledger import Ledger

MAX_MIRRORS, MAX_URL_CHARS = 4, 256  # so that an invite still fits in a chat message

_PATH_MARKS = "~%!$&'()*+,;=:@/"
_URL = re.compile(
    rf"https?://([\w.-]+|\[[0-9a-f:.]+\])(:\d{{1,5}})?/([\w.{_PATH_MARKS}-]*/)?", re.ASCII
)


def is_usable(url: str) -> bool:
    """Whether it is the URL of a folder, with no password or query, and is safe to print."""
    return len(url) <= MAX_URL_CHARS and _URL.fullmatch(url) is not None


def of_run(ledger: Ledger, invited: Sequence[str]) -> tuple[str, ...]:
    """Any other URL is skipped, and is no offence, so that later releases can add other kinds."""
    epoch = ledger.epoch
    urls = epoch.mirrors if epoch and epoch.epoch >= ledger.lowest_epoch else invited
    return tuple(dict.fromkeys(filter(is_usable, urls[:MAX_MIRRORS])))


def spell(text: str) -> str:
    """A URL as the owner typed it, in the form that is signed."""
    if "@" in text.partition("//")[2].partition("/")[0] or "?" in text:
        raise BadInput(
            "a run's mirrors are public, so their URLs cannot hold a password or a query; "
            "a volunteer can pass a password with `node --mirror`"
        )
    with suppress(ValueError):
        parts = urlsplit(text.strip())
        host = (parts.hostname or "").encode("idna").decode()
        at = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
        url = f"{parts.scheme}://{at}{quote(parts.path.rstrip('/'), _PATH_MARKS)}/"
        if is_usable(url) and not parts.fragment:
            return url
    raise BadInput(
        f"the mirror {text[:200]!r} is not the http:// or https:// URL of a folder, "
        f"in up to {MAX_URL_CHARS} characters"
    )


def checked(texts: Sequence[str], *, private_run: bool) -> tuple[str, ...]:
    """What the owner is about to sign. It refuses what would be of no use, or unsafe."""
    urls = tuple(dict.fromkeys(map(spell, texts)))
    if urls and private_run:
        raise BadInput(
            "a private run cannot name a mirror, since a revoked node could go on reading it; "
            "give the URL to each volunteer for `node --mirror`"
        )
    if len(urls) > MAX_MIRRORS:
        raise BadInput(f"a run may name {MAX_MIRRORS} mirrors")
    for url in urls:
        if is_private_host(urlsplit(url).hostname or ""):
            raise BadInput(
                f"{url} is in a private network, where volunteers will not follow a run's word; "
                "those who are on that network can pass it to `node --mirror`"
            )
    return urls
