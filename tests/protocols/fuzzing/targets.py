"""Every parser of ours, in five groups. A case damages a sound input, and gives it to the parser.

The parser must return, or raise `PulseError`. What it accepts must keep the promises asserted here.
"""

import base64
import random
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import msgspec
import numpy as np
import trio
import typer.main
import zstandard

from pulse_p2p.cli import app, node_options
from pulse_p2p.codec import envelope
from pulse_p2p.codec.block import apply_hunk, encode_block
from pulse_p2p.codec.chain import Chain
from pulse_p2p.codec.diff import write_patch
from pulse_p2p.codec.patch import Patch
from pulse_p2p.common import units
from pulse_p2p.common.disk import Handle
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.net import identify, yamux
from pulse_p2p.net.pipe import Closed
from pulse_p2p.protocols.messages import link, transfer
from pulse_p2p.protocols.records.addresses import Address, parse_address
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import Manifest, parse
from pulse_p2p.protocols.scheduler import Scheduler, events
from pulse_p2p.protocols.trust.ledger import Ledger
from pulse_p2p.sim import scenario
from pulse_p2p.store import mirror
from pulse_p2p.store.base import BaseInfo
from pulse_p2p.store.invites import read_invite
from pulse_p2p.store.items import Blocks
from pulse_p2p.store.keys import read_key
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.files import make_shards
from pulse_p2p.weights.parts import place_tensors
from pulse_p2p.weights.snapshot import InMemory, hash_blocks
from pulse_p2p.weights.table import Layout, Tensor
from tests.codec import fuzz as kernel_fuzz
from tests.codec.updates import random_update, rl_update
from tests.identities import peer_id_from_seed
from tests.protocols import signers
from tests.protocols.fuzzing import mutate

ITEM, PEER = bytes(16), peer_id_from_seed(bytes(32))
ADDRESSES = (f"/ip6/::1/tcp/1/p2p/{PEER}", f"/dns/a.b/tcp/2/p2p/{PEER}/p2p-circuit/p2p/{PEER}")


@cache
def history():
    """Two epochs, each record with its signer's key."""
    first = signers.Publisher()
    manifests = first.extend(4)
    second = first.rotate(after=manifests[2])
    return [
        *((publisher.epoch, signers.OWNER) for publisher in (first, second)),
        *((record, first.key) for record in (*manifests, first.heartbeat(), signers.report())),
        *((record, second.key) for record in (*second.extend(3), second.heartbeat())),
    ]


def forged_record(rng, tmp):
    ledger, (record, _) = Ledger(signers.RUN), rng.choice(history())
    ledger.offer(history()[0][0].raw)
    raw = mutate.of_packed(rng, record.raw[:-64]) + record.raw[-64:]
    assert not ledger.offer(raw) or raw == record.raw


def signed_nonsense(rng, tmp):
    ledger, kept = Ledger(signers.RUN), []
    for _ in range(12):
        record, key = rng.choice(history())
        body = mutate.of_packed(rng, record.raw[:-64]) if rng.random() < 0.3 else record.raw[:-64]
        raw = body + key.sign(body).signature
        with suppress(PulseError):
            is_proof = rng.random() < 0.15
            kept += ledger.offer_fork(record.raw, raw) if is_proof else [ledger.offer(raw)]
        assert ledger.head is next(reversed(ledger.line.values()), None)
        assert ledger.gap not in {(m.version, m.digest) for m in ledger.line.values()}
    restarted = Ledger(signers.RUN)
    for record in filter(None, kept):
        restarted.admit(parse(record.raw))
        assert not isinstance(record, Manifest) or record.patch_items or record.base_items
    assert (restarted.line, restarted.fork) == (ledger.line, ledger.fork)


def mirror_head(rng, tmp):
    raws = [record.raw for record, _ in history()]
    sound = mirror.HEAD.dump(mirror.MirrorHead([raws[0], raws[3]], (raws[3], raws[4])))
    ledger, head = Ledger(signers.RUN), mirror.HEAD.load(mutate.of_packed(rng, sound))
    assert all(raw in raws for raw in head.records if ledger.offer(raw))
    assert not head.fork or not ledger.offer_fork(*head.fork)


CONTROL = [
    link.Hello(2, bytes(32), True, False, ADDRESSES),
    link.Here(ADDRESSES),
    link.GetPeers(bytes(32)),
    link.Peers([ADDRESSES]),
    link.DialBack(4001),
    link.DialedBack("::1", True),
    link.Head(0, 3, bytes(32), False, 2),
    link.GetManifests(bytes(32), 4),
    link.Records([b"one", b"two"]),
    link.Fork(b"one", b"two"),
    link.Reported(b"report", 1),
    link.Ping(1),
    link.Pong(1, 1000),
    link.WantLanes(8),
]
TRANSFER = [
    link.Part(ITEM, 5, True, b"data"),
    transfer.Want(ITEM, 0, b"\x0f"),
    transfer.Offer(ITEM, 0, b"\x0f", b"\xf0", 2),
    transfer.Take(ITEM, 0, b"\x0e", b"\x01", 1000),
    transfer.Cancel(ITEM, 0, b"\x01"),
    transfer.Withdraw(ITEM, 0, b"\x10"),
]


def link_message(rng, tmp):
    frame = mutate.of_packed(rng, link.encode_message(rng.choice(CONTROL + TRANSFER)))
    if (message := link.decode_message(frame)) is not None:
        assert link.decode_message(link.encode_message(message)) == message


def transfer_session(rng, tmp):
    scheduler, linked = Scheduler(rng), False
    scheduler.handle(events.Share(ITEM, 8, 16384, 0, range(4), rng.random() < 0.5, True), 0)
    for now in range(20):
        frame, due = link.encode_message(rng.choice(TRANSFER)), [events.Tick()]
        with suppress(BadInput):
            m = link.decode_message(mutate.of_packed(rng, frame) if now % 2 else frame)
            if isinstance(m, link.Part):
                due.append(events.PartArrived(PEER, m.item, m.index, len(m.data)))
            elif isinstance(m, transfer.TransferMessage):
                due.append(events.Received(PEER, m))
        for event in due if linked else [events.PeerUp(PEER, 0.01), *due]:
            actions = scheduler.handle(event, now / 10)
            linked = not any(isinstance(action, events.Disconnect) for action in actions)
            assert all(a.index < 4 for a in actions if isinstance(a, events.Upload))


def yamux_frames(rng, tmp):
    frames = [(yamux.WINDOW_UPDATE, yamux.SYN, 1, 9), (yamux.PING, yamux.SYN, 0, 7)]
    frames += [(yamux.DATA, flags, stream, 3) for flags in (0, 1, 4, 8) for stream in (1, 3)]
    chosen = [(frame, b"abc" * (frame[0] == yamux.DATA)) for frame in rng.choices(frames, k=12)]
    data = mutate.of_bytes(rng, b"".join(yamux.HEADER.pack(0, *f) + body for f, body in chosen))
    pieces, streams = [data[at : at + 17] for at in range(0, len(data), 17)], []

    async def pull():
        if not pieces:
            raise Closed("the end")
        return pieces.pop(0)

    pipe = SimpleNamespace(backlog_bytes=0, push=len, pull=pull, close=tuple)
    with suppress(Closed):
        trio.run(yamux.Muxer(pipe, dialled=False).read_forever, streams.append)
    assert len(streams) <= yamux.MAX_INBOUND_STREAMS


def packed_address(rng, tmp):
    sound = identify.pack(Address.of_ip(rng.choice(["192.0.2.1", "2001:db8::1"]), 4001))
    if address := identify.unpack(mutate.of_bytes(rng, sound)):
        assert identify.unpack(identify.pack(address)) == address


def invite(rng, tmp):
    sound = Invite(bytes(32), 1, ADDRESSES, bytes(32))
    with suppress(PulseError):
        assert read_invite(mutate.of_text(rng, sound.encode())) == sound
    payload = b"\x01" + mutate.of_packed(rng, msgspec.msgpack.encode(sound))
    letters = base64.b32encode(payload + digest_of(payload)[:5]).decode().rstrip("=")
    decoded = Invite.decode(f"pulse:{letters}")
    assert Invite.decode(decoded.encode()) == decoded


def address(rng, tmp):
    parsed = parse_address(mutate.of_text(rng, rng.choice([*ADDRESSES, "/ip4/192.0.2.1/tcp/1"])))
    assert parse_address(str(parsed)) == parsed


def key_file(rng, tmp):
    assert len(read_key(written(tmp, mutate.of_bytes(rng, b"5a" * 32 + b"\n")))) == 32


def quantity(rng, tmp):
    parser = rng.choice([units.parse_bytes, units.parse_rate, units.parse_duration])
    text = mutate.of_text(rng, rng.choice(["2.5 GiB", "20 Mb/s", "100 ms", "1%"]))
    assert 0 <= rng.choice([parser, units.parse_share])(text) < float("inf")


def scenario_file(rng, tmp):
    text = (scenario.PRESETS / f"{rng.choice(scenario.presets())}.toml").read_text()
    assert scenario.load(written(tmp, mutate.of_text(rng, text).encode())).nodes > 0


@cache
def node_command():
    return typer.main.get_command(app).commands["node"]


def settings_file(rng, tmp):
    text = 'listen = ["/ip4/127.0.0.1/tcp/0"]\nmax-up = "10 Mb/s"\nupload = false\nmetrics = 90\n'
    context = SimpleNamespace(command=node_command())
    node_options._read_config(context, written(tmp, mutate.of_text(rng, text).encode()))
    assert all(isinstance(value, str | list) for value in context.default_map.values())


@cache
def snapshots():
    """Two versions, whose patch has hunks of several modes, a new tensor and a new file."""
    rng = np.random.default_rng(0)
    pairs = {Tensor("w", "BF16", (40, 50)): rl_update(rng, 2000, 1e-5)}
    for number, dtype in enumerate(["F32", "F8_E4M3", "I64", "F16", "U8"]):
        old, new = random_update(rng, DTYPES[dtype], 200)
        pairs[Tensor(f"t{number}", dtype, (old.size // DTYPES[dtype].word_bytes,))] = old, new
    old, new = ({tensor: pair[side] for tensor, pair in pairs.items()} for side in (0, 1))
    new[Tensor("added", "U8", (300,))] = np.zeros(300, np.uint8)
    return [
        InMemory(arrays, {**make_shards(Layout(arrays), 4000), "config.json": b'{"a": [1]}'})
        for arrays in (old, new)
    ]


def checkpoint_folder(rng, tmp):
    sound, folder = snapshots()[0], tmp / "checkpoint"
    victim, places = rng.choice(list(sound.files)), place_tensors(sound.files)
    folder.mkdir(exist_ok=True)
    for name, content in sound.files.items():
        body = b"".join(sound.arrays[t].data for t, (path, _) in places.items() if path == name)
        if name == victim and body:
            text = mutate.of_json(rng, content[8:])
            content = len(text).to_bytes(8, "little") + text
            content = mutate.of_bytes(rng, content) if rng.random() < 0.1 else content
        elif name == victim:
            content = mutate.of_json(rng, content)
        written(folder, content + body, name)
    checkpoint = Checkpoint(folder)
    assert all(checkpoint.read(b).size == b.size_bytes for b in checkpoint.layout.blocks)


@cache
def sound_base(tmp):
    snapshot = snapshots()[1]
    blocks = Blocks(tmp / "sound-pack", hash_blocks(snapshot))
    for block in snapshot.layout.blocks:
        blocks.pack.add(block, snapshot.read(block))
    return BaseInfo(blocks.table, snapshot.files), blocks


def base_index(rng, tmp):
    index = BaseInfo.decode(mutate.of_packed(rng, sound_base(tmp)[0].encode()))
    assert all((tmp / name).resolve().is_relative_to(tmp.resolve()) for name in index.files)
    place_tensors(index.files)


def block_pack(rng, tmp):
    sound = sound_base(tmp)[1]
    blocks = Blocks(written(tmp, mutate.of_bytes(rng, sound.path.read_bytes())), sound.table)
    index = rng.randrange(blocks.chunk_count)
    expected = snapshots()[1].read(blocks.table.layout.blocks[index])
    assert (envelope.unpack(blocks.read(index), expected.size) == expected).all()


def mirror_bundle(rng, tmp):
    blocks = sound_base(tmp)[1]
    sound = mirror.BUNDLE.dump([blocks.read(index) for index in range(blocks.chunk_count)])
    packed = mirror.BUNDLE.load(mutate.of_packed(rng, sound))
    for index, block in enumerate(blocks.table.layout.blocks[: len(packed)]):
        assert (blocks.open(index, packed[index]) == snapshots()[1].read(block)).all()


@cache
def sound_patch(tmp):
    write_patch(tmp / "sound-patch", *snapshots())
    data = (tmp / "sound-patch").read_bytes()
    start = len(data) - 40 - int.from_bytes(data[-40:-32], "little")
    return data[:start], zstandard.decompress(data[start:-40])


def patch_file(rng, tmp):
    """The checksum is put right, as a publisher who meant harm would."""
    (hunks, footer), where = sound_patch(tmp), rng.randrange(4)
    if where == 0:
        hunks = (mutate.of_bytes(rng, hunks) + hunks)[: len(hunks)]
    packed = zstandard.compress(mutate.of_packed(rng, footer) if where in (1, 2) else footer)
    tail = packed + len(packed).to_bytes(8, "little")
    body = hunks + (mutate.of_bytes(rng, tail) if where == 3 else tail)
    chain = Chain(snapshots()[0], [Patch(written(tmp, body + digest_of(body)))])
    assert all(chain.read(block).size == block.size_bytes for block in chain.layout.blocks)
    assert all((tmp / name).resolve().is_relative_to(tmp.resolve()) for name in chain.files)


def block_hunk(rng, tmp):
    kernel_fuzz.run(1, rng.getrandbits(32))


@cache
def whole_block(step_size):
    old, new = rl_update(np.random.default_rng(0), 1 << 19, step_size)
    return old, encode_block(old, new, DTYPES["BF16"])


def large_hunk(rng, tmp):
    old, hunk = whole_block(rng.choice([1e-7, 1e-5, 1e-3]))
    block = old[: rng.choice([old.size, old.size, 2 * rng.randrange(1, 1 << 19)])].copy()
    hunk = kernel_fuzz.mutate(np.random.default_rng(rng.getrandbits(32)), hunk)
    apply_hunk(block, hunk, DTYPES[rng.choice(["BF16", "BF16", "F16", "U8"])])


def chunk_envelope(rng, tmp):
    raw = snapshots()[0].read(snapshots()[0].layout.blocks[-1])
    packed = envelope.pack(raw, rng.choice([None, *DTYPES.values()]))
    assert envelope.unpack(mutate.of_bytes(rng, packed), raw.size).size == raw.size


def written(folder, content, name="input"):
    (folder / name).unlink(missing_ok=True)  # truncating makes some file systems flush
    Handle(folder / name, write=True).write(0, content)
    return folder / name


TARGETS = {
    "records": [forged_record, signed_nonsense, mirror_head],
    "checkpoints": [checkpoint_folder, base_index, block_pack, mirror_bundle],
    "text": [invite, address, key_file, quantity, scenario_file, settings_file],
    "wire": [link_message, transfer_session, yamux_frames, packed_address],
    "patches": [patch_file, block_hunk, large_hunk, chunk_envelope],
}


def run_case(case, number, tmp):
    """Whether the input was accepted. The same number gives the same input."""
    try:
        case(random.Random(number), tmp)
    except PulseError:
        return False
    except Exception as error:
        error.add_note(f"in {case.__name__}, with the seed {number}")
        raise
    return True
