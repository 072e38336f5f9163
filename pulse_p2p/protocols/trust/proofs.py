"""How a node shows that it has a run's invite, without giving the invite away.

Every invite holds the run's id, and an open run's invite holds nothing else that is hard to guess.
So the id is the run's password. Every signed record names it, and none may reach a stranger.

The transport has authenticated both peer ids. A value that is bound to them is therefore of no use
on any other link, and needs no nonce.
"""

import hmac

from blake3 import blake3


def proof(run: bytes, sender: str, receiver: str) -> bytes:
    """What `sender` shows to `receiver`. The order matters, so a proof cannot be sent back."""
    return _keyed(run, f"proof {sender} {receiver}")


def meeting(run: bytes, bootstrap: str) -> bytes:
    """The name under which a run's nodes find each other at one bootstrap node.

    That node need not have the invite. It only introduces those who give it the same name, which
    nobody can make without the invite, and which no other node accepts.
    """
    return _keyed(run, f"meeting {bootstrap}")


def match(one: bytes | None, other: bytes | None) -> bool:
    """Compares in constant time. A missing value matches nothing."""
    return one is not None and other is not None and hmac.compare_digest(one, other)


def _keyed(run: bytes, text: str) -> bytes:
    key = blake3(run, derive_key_context="pulse-p2p invite key 1").digest()
    return blake3(text.encode(), key=key).digest()
