"""The patch file, sound, damaged, and damaged with its checksum put right."""

import msgspec
import pytest
import zstandard

from pulse_p2p.codec.chain import Chain
from pulse_p2p.codec.patch import MAX_FOOTER_BYTES, Patch
from pulse_p2p.codec.standalone import apply_patch, diff_checkpoints
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput, NewerFormat
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.snapshot import hash_blocks
from tests.checkpoints import contents, write_chain

pack = msgspec.msgpack.encode


@pytest.fixture
def chain(tmp_path):
    return [Checkpoint(folder) for folder in write_chain(tmp_path, 4, 2, weights=2000, lr=1e-5)]


@pytest.fixture
def patch(chain, tmp_path):
    diff_checkpoints(chain[0], chain[1], tmp_path / "patch")
    return tmp_path / "patch"


def assert_refused(old, patch, cause, kind=BadInput):
    before = set(patch.parent.iterdir())
    with pytest.raises(kind, match=cause):
        apply_patch(old, patch, patch.parent / "out")
    assert set(patch.parent.iterdir()) == before


def rewrite(patch, packed=None, **changes):
    data = patch.read_bytes()
    start = len(data) - 40 - int.from_bytes(data[-40:-32], "little")
    footer = msgspec.msgpack.decode(zstandard.decompress(data[start:-40]))
    packed = packed or zstandard.compress(pack(footer | changes))
    body = data[:start] + packed + len(packed).to_bytes(8, "little")
    patch.write_bytes(body + digest_of(body))


def test_patches_join_any_two_versions_and_chain(chain, tmp_path):
    for name, (old, new) in {"forward": (0, 3), "back": (3, 1), "none": (1, 1)}.items():
        diff_checkpoints(chain[old], chain[new], tmp_path / name)
        apply_patch(chain[old], tmp_path / name, tmp_path / f"{name}-out")
        assert contents(tmp_path / f"{name}-out") == contents(chain[new].path)
    rebuilt = Chain(chain[0], [Patch(tmp_path / name) for name in ("forward", "back", "none")])
    assert hash_blocks(rebuilt).weights_id == hash_blocks(chain[1]).weights_id


def test_a_wrong_parent_is_named(chain, patch):
    assert_refused(chain[2], patch, "wrong or damaged parent")
    assert_refused(chain[1], patch, "already patched")


def test_every_flipped_byte_and_every_cut_is_found_on_opening(patch):
    data = patch.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            patch.unlink()
            patch.write_bytes(damaged)
            with pytest.raises(BadInput):
                Patch(patch)


def test_a_newer_patch_asks_for_an_upgrade(chain, patch):
    patch.write_bytes(b"PULSEPAT\x03")
    assert_refused(chain[0], patch, "upgrade pulse-p2p", NewerFormat)


def test_unknown_keys_of_the_footer_are_ignored(chain, patch, tmp_path):
    rewrite(patch, later=[1, 2])
    apply_patch(chain[0], patch, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(chain[1].path)


SHARED = bytes(1 << 20)
HOSTILE = {
    "hunks past the end": ({"record_sizes": b"\xff" * 12}, "does not match its hunks"),
    "too few hunks": ({"record_sizes": bytes(8)}, "does not list every block"),
    "an exabyte tensor": ({"tensors": pack([["w", "F32", [2**58]]])}, "a model may have"),
    "a million tensors more": ({"tensors": b"\xdd\x00\x20\x00\x00" + bytes(1 << 21)}, "length"),
    "other weights": ({"new_id": bytes(32)}, "do not have the id"),
    "a file that is nowhere": ({"files": [["a.json", bytes(32), None]]}, "missing or different"),
    "one content many times": (
        {"files": [[f"{n}.txt", digest_of(SHARED), None if n else SHARED] for n in range(300)]},
        "256 MiB",
    ),
    "a footer that unpacks past the limit": (
        {
            "packed": b"\x28\xb5\x2f\xfd\xa0"
            + (MAX_FOOTER_BYTES + 1).to_bytes(4, "little")
            + bytes(3)
        },
        "over 384 MiB",
    ),
    "a footer of unstated size": (
        {"packed": zstandard.ZstdCompressor(write_content_size=False).compress(bytes(99))},
        "its footer",
    ),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_footer_is_refused_before_it_costs_much(chain, patch, kind):
    changes, cause = HOSTILE[kind]
    rewrite(patch, **changes)
    assert_refused(chain[0], patch, cause)


def test_a_new_tensor_cannot_be_made_of_stale_memory(chain, patch):
    renamed = [
        [tensor.name + "2", tensor.dtype, tensor.shape] for tensor in chain[1].layout.tensors
    ]
    rewrite(patch, tensors=pack(renamed))
    with pytest.raises(BadInput, match="which its parent lacks"):
        hash_blocks(Chain(chain[0], [Patch(patch)]))
