"""Key files: 32 random bytes in hex, readable by their user alone."""

import secrets
from pathlib import Path

from nacl.signing import SigningKey

from pulse_p2p.common.disk import Handle, staged
from pulse_p2p.errors import BadInput

KEY_BYTES = 32
MAX_KEY_FILE_BYTES = 4096


def new_key() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


def public_key(seed: bytes) -> bytes:
    return bytes(SigningKey(seed).verify_key)


def write_key(path: Path, key: bytes) -> None:
    with staged(path) as new:
        Handle(new, write=True, mode=0o600).write(0, f"{key.hex()}\n".encode())


def read_key(path: Path) -> bytes:
    try:
        with path.open(encoding="utf-8-sig") as file:
            key = bytes.fromhex(file.read(MAX_KEY_FILE_BYTES))
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise BadInput(f"{path} is not a key file: it must hold {2 * KEY_BYTES} hex digits")
    return key


def ensure_key(path: Path) -> bytes:
    """The key in `path`, which is made if it is missing. No key is ever overwritten."""
    if not path.exists():
        write_key(path, new_key())
    return read_key(path)
