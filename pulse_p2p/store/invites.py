"""Read an invite that a user pasted, or put in a file to keep its secret out of `ps`."""

import os

from pulse_p2p.common.paths import expanded
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.invite import MAX_INVITE_CHARS, PREFIX, Invite


def read_invite(text: str) -> Invite:
    if PREFIX in text.lower() or not text:
        return Invite.decode(text)
    path = expanded(text)
    if not os.path.exists(path):  # noqa: PTH110 (allows any length)
        if os.sep in text[:64]:
            raise BadInput(f"the invite file {text[:200]!r} does not exist")
        return Invite.decode(text)
    try:
        with path.open(encoding="utf-8-sig") as file:
            return Invite.decode(file.read(MAX_INVITE_CHARS))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save the invite as UTF-8") from None
