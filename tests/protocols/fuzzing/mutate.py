"""Seeded damage to bytes, to text, and to the values inside msgpack and JSON."""

import json

import msgspec

EDGES = [0, 1, 7, 8, 32, 255, 256, 512, 4096, 2**16, 2**20, 2**24, 2**31, 2**32, 2**62, 2**63]
# Lengths that are claimed but not there, and the ends of each kind of integer.
TOKENS = [b"\xdd\xff\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\xc6\xff\xff\xff\xf0", b"\xc1"]
TOKENS += [b"\x91" * 3000, b"[" * 3000, b"\xff" * 8, bytes(8), b"\xd6\xff\0\0\0\0", b"\xc7\x01\x05"]
WORDS = ["", ".", "..", "../x.json", "/x.json", "a/b.json", "a", "\\", "\0", "\x1b[2J", "\n", "~x"]
WORDS += ["é", "\u202e", "\ufeff", "٣", "1e999", "nan", "-1", "9" * 5000, "x.py", "x.index.json"]
WORDS += ["x.safetensors", "F4", "F64", "BF16", "__metadata__", "=", '"', "[", "]", "{", "%", "::"]


def of_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 64])
        match rng.randrange(7):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at : at + length] = rng.randbytes(length)
            case 3:
                del data[at : at + rng.choice([length, len(data)])]
            case 4:
                data[at:at] = data[rng.randrange(len(data) + 1) :][:length]
            case _:
                token = rng.choice(TOKENS)
                data[at : at + rng.choice([0, len(token)])] = token
    return bytes(data)


def of_text(rng, text):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, copied = rng.randrange(len(text) + 1), text[rng.randrange(len(text) + 1) :][:9]
        new = rng.choice(["", copied, rng.choice(WORDS), chr(rng.randrange(32, 127))])
        text = text[:at] + new + text[at + rng.choice([0, 1, 1, 5]) :]
    return text


def of_value(rng, value, binary=True):
    """Change one value somewhere inside `value`, usually to another of its type."""
    if rng.random() < 0.07:
        return rng.choice([None, True, -1, 1.5, "x", [], {}, [value], *[b"", bytes(32)] * binary])
    if isinstance(value, dict) and value:
        pairs = list(value.items())
        key, inner = pairs.pop(at := rng.randrange(len(pairs)))
        changes = [[(key, of_value(rng, inner, binary))]] * 5 + [[], [(rng.choice(WORDS), inner)]]
        return dict(pairs[:at] + rng.choice(changes) + pairs[at:])
    if isinstance(value, list) and value:
        at = rng.randrange(len(value))
        changes = [[of_value(rng, value[at], binary)]] * 4 + [[], [value[at]] * 2]
        return value[:at] + rng.choice(changes) + value[at + 1 :]
    if isinstance(value, bytes):
        return of_packed(rng, value)
    if isinstance(value, str):
        return rng.choice([of_text(rng, value), rng.choice(WORDS)])
    near = [value] * 8 if isinstance(value, int) else []
    return min(rng.choice(EDGES + near) + rng.choice([-1, 0, 1]), 2**64 - 1)


def of_packed(rng, data):
    """Mostly keeps msgpack well formed, after any magic, so that later checks are reached."""
    start = 9 if data.startswith(b"PULSE") else 0
    try:
        value = msgspec.msgpack.decode(data[start:])
    except (ValueError, RecursionError):
        return of_bytes(rng, data)
    if rng.random() < 0.25:
        return of_bytes(rng, data)
    return data[:start] + msgspec.msgpack.encode(of_value(rng, value))


def of_json(rng, data):
    if rng.random() < 0.25:
        return of_bytes(rng, data)
    return json.dumps(of_value(rng, json.loads(data), binary=False)).encode()
