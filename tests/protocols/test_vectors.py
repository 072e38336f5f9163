"""The test vectors in protocols/, which every later release must still agree with."""

import re
from pathlib import Path

import msgspec
import numpy as np
import pytest
from nacl.signing import SigningKey

from pulse_p2p.codec.chain import Chain
from pulse_p2p.codec.patch import Patch
from pulse_p2p.common.formats import digest_of
from pulse_p2p.protocols.messages import link as m
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.signed import Epoch, Heartbeat, Manifest, Report, parse, sign
from pulse_p2p.protocols.trust import proofs
from pulse_p2p.protocols.trust.ledger import Ledger
from pulse_p2p.store import mirror
from pulse_p2p.store.base import Base, BaseInfo
from pulse_p2p.weights.files import files_id, make_shards
from pulse_p2p.weights.snapshot import InMemory, hash_blocks
from pulse_p2p.weights.table import Layout, Tensor
from tests.identities import peer_id_from_seed

PAGES = "".join(
    p.read_text("utf-8") for p in (Path(__file__).parents[2] / "protocols").glob("*.md")
)
VECTORS = {name: text.split() for name, text in re.findall(r"```\n# (.+)\n([^`]+)```", PAGES)}

OWNER, PUBLISHER, NODE = (SigningKey(bytes([seed]) * 32) for seed in (1, 2, 9))
COMMON = {"run": bytes(OWNER.verify_key), "epoch": 0, "time_ms": 1000}
ADDRESS = f"/ip4/192.0.2.1/tcp/4001/p2p/{peer_id_from_seed(bytes(32))}"
INVITE = Invite(COMMON["run"], 1, (ADDRESS,))
PEERS = [peer_id_from_seed(bytes([seed]) * 32) for seed in (0, 1)]
H = b"\xaa" * 32
MESSAGES = [
    m.Hello(2, H, True, False, ("/ip4/192.0.2.1/tcp/1",)),
    m.Here(()),
    m.GetPeers(),
    m.Peers([("/dns/a/tcp/1",)]),
    m.DialBack(4001),
    m.DialedBack("192.0.2.1", True),
    m.Head(0, 300, H, False, None),
    m.GetManifests(H, 32),
    m.Records([b"\1"]),
    m.Fork(b"\1", b"\2"),
    m.Reported(b"\1", 0),
    m.Part(H[:16], 7, True, b"\1\0\xff", 300, 2),
    m.Ping(5),
    m.Pong(5, 1_500_000),
    m.WantLanes(8),
]


def vector(name):
    return bytes.fromhex("".join(VECTORS[name]))


def snapshot(data):
    arrays = {Tensor("a", "BF16", (2,)): data, Tensor("b", "U8", (0,)): b""}
    arrays = {tensor: np.frombuffer(data, np.uint8) for tensor, data in arrays.items()}
    return InMemory(arrays, make_shards(Layout(arrays)))


OLD, NEW = snapshot(b"\x80\x3f\x00\x40"), snapshot(b"\x81\x3f\x00\x40")


def made(patch, pack):
    """The vectors that have one right spelling, given the two that do not."""
    old, new = hash_blocks(OLD), hash_blocks(NEW)
    index = BaseInfo(old, OLD.files).encode()
    metainfo, index_metainfo = (
        Metainfo(len(blob), 4096, digest_of(blob)) for blob in (patch, index)
    )
    epoch = sign(Epoch(**COMMON, publishing_key=bytes(PUBLISHER.verify_key)), OWNER)
    both = COMMON | {"files_id": files_id(OLD.files), "model_bytes": 4}
    both |= {"base_version": 0, "base_bytes": len(pack)}
    base = {"version": 0, "weights_id": old.weights_id, "base_index": index_metainfo}
    first = sign(Manifest(**both, **base, chain_bytes=0), PUBLISHER)
    step = {"version": 1, "step": 10, "previous": first.digest, "patch": metainfo}
    step |= {"old_weights_id": old.weights_id, "weights_id": new.weights_id}
    second = sign(Manifest(**both, **step, chain_bytes=len(patch)), PUBLISHER)
    return {
        "layout": OLD.layout.encoded,
        "block table 0": old.encode(),
        "weights id 0": old.weights_id,
        "weights id 1": new.weights_id,
        "model.safetensors": OLD.files["model.safetensors"],
        "files id": files_id(OLD.files),
        "base info": index,
        "epoch": epoch.raw,
        "manifest 0": first.raw,
        "manifest 1": second.raw,
        "hash of manifest 1": second.digest,
        "metainfo of the patch": msgspec.msgpack.encode(metainfo),
        "item id of the patch": metainfo.item,
        "heartbeat": sign(Heartbeat(**COMMON, head=second.digest, version=1), PUBLISHER).raw,
        "report": sign(Report(**COMMON, node=bytes(NODE.verify_key), name="n", held=1), NODE).raw,
        "head": mirror.HEAD.dump(mirror.MirrorHead([epoch.raw])),
        "bundle": mirror.BUNDLE.dump([pack[21:]]),
        "proof": proofs.proof(COMMON["run"], *PEERS),
        "meeting": proofs.meeting(COMMON["run"], PEERS[1]),
        "messages": b"".join(map(m.encode_message, MESSAGES)),
    }


def test_this_release_writes_the_vectors():
    for name, data in made(vector("patch"), vector("block pack")).items():
        assert vector(name) == data, name
    assert "".join(VECTORS["invite"]) == INVITE.encode()


def test_this_release_reads_the_run_of_the_vectors(tmp_path):
    ledger = Ledger(Invite.decode("\n".join(VECTORS["invite"])).run)
    records = mirror.HEAD.load(vector("head")).records
    records += map(vector, ("manifest 1", "manifest 0", "heartbeat"))
    assert all(map(ledger.offer, records))
    assert parse(vector("report")).held == 1
    for name in ("patch", "block pack"):
        (tmp_path / name).write_bytes(vector(name))
    base = Base(tmp_path / "block pack", BaseInfo.decode(vector("base info")))
    rebuilt = Chain(base, [Patch(tmp_path / "patch")])
    assert rebuilt.read(rebuilt.layout.blocks[0]).tobytes() == b"\x81\x3f\x00\x40"
    assert hash_blocks(rebuilt).weights_id == ledger.head.weights_id
    assert files_id(rebuilt.files) == ledger.head.files_id


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_may_gain_fields(message):
    fields = msgspec.msgpack.decode(m.encode_message(message))
    assert m.decode_message(msgspec.msgpack.encode([*fields, {"later": 1}])) == message
