"""From an HTTP client, over libp2p to volunteers that listen on no port, and back."""

import base64
import json
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import trio
from blake3 import blake3
from libp2p.crypto import secp256k1
from libp2p.peer.id import ID
from msgspec.structs import replace

from pulse_p2p.api.backend import Capacity, Start
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import PromptTooLong
from pulse_p2p.cli.console import narrating
from pulse_p2p.errors import Unavailable
from pulse_p2p.node import status
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import check_signature, parse
from pulse_p2p.rollouts.core.messages import Ready, encode_message
from pulse_p2p.rollouts.core.transcript import Transcript
from pulse_p2p.rollouts.core.verdicts import Verdict
from pulse_p2p.store.home import Home
from pulse_p2p.store.retention import prune
from pulse_p2p.store.work import CONTRIBUTED
from tests.commands import cli, refusal
from tests.node.swarms import publish, start_member, until
from tests.rollouts.swarms import Swarm, counting, ids_of


def verify(reply):
    assert reply.request.for_gateway and reply.request.logprobs == 0 and reply.is_seeded
    is_true = all(e[0].tokens[0].logprob == -1 for e in reply.events if not isinstance(e, Start))
    return Verdict(None if is_true else "false", has_record=True)


def invent(event):
    if not isinstance(event, Start):
        event[0].tokens[0].logprob = -0.5
    return event


@pytest.fixture
def swarm(nursery, tmp_path):
    return Swarm(nursery, tmp_path)


async def test_a_reply_names_its_version_and_is_signed_by_its_volunteer(swarm):
    await swarm.open_gateway()
    ann = await swarm.add("ann")
    reply = await swarm.ask(n=2, user="a private name")
    made = [counting([1], 6), counting([1], 6, 1)]
    assert [choice["token_ids"] for choice in reply["choices"]] == made
    assert (reply["version"], reply["worker"], reply["checked"]) == (0, ann.id, False)
    assert reply["system_fingerprint"] == swarm.manifest.weights_id.hex()
    receipt = parse(base64.b64decode(reply["receipt"]))
    check_signature(receipt, key_of_peer(ann.id))
    spelt = json.dumps([[[1]], made], separators=(",", ":"))
    assert receipt.tokens == blake3(spelt.encode()).digest()
    assert ann.backend.jobs[0].user == ""

    assert swarm.invite.run not in base64.b64decode(reply["receipt"])
    assert (await swarm.post("/../collective_rpc")).status_code == 404
    assert "1 reply and 12 tokens contributed" in ann.role._section().text
    assert "work" in status.sections(ann.path)
    await ann.stop()
    assert Home(ann.path).index.get(CONTRIBUTED).tokens == 12
    assert "1 reply and 12 tokens contributed" in cli("status", "--home", ann.path)


async def test_a_volunteer_is_told_its_total_while_it_works_and_when_it_stops(
    swarm, caplog, monkeypatch
):
    monkeypatch.setattr("pulse_p2p.cli.console._LOOK_S", 0.05)
    monkeypatch.setattr("pulse_p2p.cli.console._REPEAT_S", defaultdict(float))
    caplog.set_level("INFO", "pulse_p2p")
    await swarm.open_gateway()
    ann = await swarm.add("ann")
    await swarm.ask()
    with narrating(ann.path, may_draw=False):
        await until(lambda: "given 6 tokens and " in caplog.text)
    await swarm.ask()
    await ann.stop()
    assert "2 replies and 12 tokens contributed in all" in caplog.text


async def test_the_home_keeps_the_versions_that_a_running_job_needs_for_its_check(swarm):
    await swarm.open_gateway(verifier=verify, check=1, max_lag=0)
    ann = await swarm.add("ann")
    ann.backend.stops_at = 3
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swarm.post)
        await until(lambda: ann.backend.running)
        await publish(swarm.run, 4, base_every=1)
        assert {0, 1} <= Home(swarm.run.path).held().keys()
        nursery.cancel_scope.cancel()

    def is_pruned():
        with suppress(Unavailable):
            prune(Home(swarm.run.path), wait=False)
        return not {0, 1} <= Home(swarm.run.path).held().keys()  # ann may be fetching one base

    await until(is_pruned)


async def test_a_gateway_that_cannot_tokenize_passes_on_that_a_prompt_is_too_long(swarm):
    def refuse(_):
        raise PromptTooLong(5000, 4096)

    await swarm.open_gateway(max_wait_s=0.3)
    swarm.gateway.backend.versions._can_tokenize = False
    ann = await swarm.add("ann")
    await swarm.ask()
    ann.backend.edit = refuse
    reply = await swarm.post(prompt="a long text")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "said_too_long")


async def test_a_peer_whose_key_cannot_sign_a_receipt_gets_no_session(swarm):
    await swarm.open_gateway()
    peer = ID.from_pubkey(secp256k1.create_new_key_pair().public_key).to_base58()
    frames = [encode_message(Ready(None, Capacity(1)))]

    async def receive():
        return frames.pop()

    await swarm.gateway.backend.sessions.attend(SimpleNamespace(peer=peer, receive=receive))
    assert frames and await swarm.volunteers() == {}


async def test_a_stream_carries_on_elsewhere_and_a_whole_reply_starts_again(swarm):
    await swarm.open_gateway()
    ann, chunks, whole = await swarm.add("ann"), [], []
    ann.backend.stops_at = 3

    async def ask():
        whole.append(await swarm.ask())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: swarm.stream(chunks, n=2))
        nursery.start_soon(ask)
        await until(lambda: len(chunks) == 6 and ann.backend.running == 2)
        bob = await swarm.add("bob")
        await ann.stop()
    assert [ids_of(chunks, n) for n in (0, 1)] == [counting([1], 6, n) for n in (0, 1)]
    assert [chunk["worker"] for chunk in chunks] == [ann.id] * 6 + [bob.id] * 6
    assert "receipt" in chunks[-1]
    assert (ids_of(whole), whole[0]["worker"]) == (counting([1], 6), bob.id)
    resumed = {job.n: job for job in bob.backend.jobs}
    assert (resumed[2].resume, resumed[1].resume) == ([[2, 3, 4], [102, 103, 104]], None)
    assert {job.seed for job in bob.backend.jobs} == {job.seed for job in ann.backend.jobs}


async def test_a_long_prompt_is_not_held_to_the_rate_of_idle_talk(swarm, monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.gateway.sessions._IDLE_BURST_BYTES", 10_000)
    monkeypatch.setattr("pulse_p2p.rollouts.gateway.sessions._IDLE_BYTES_PER_S", 1)
    await swarm.open_gateway()
    await swarm.add("ann")
    reply = await swarm.ask(prompt=(prompt := list(range(20_000))))
    assert reply["choices"][0]["prompt_token_ids"] == prompt


async def test_a_connection_is_closed_after_its_reply_if_the_client_asks(swarm):
    await swarm.open_gateway()
    await swarm.add("ann")
    body = b'{"prompt": [1]}'
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: %d"
    async with await trio.open_tcp_stream("127.0.0.1", urlsplit(swarm.gateway.url).port) as client:
        await client.send_all(head % len(body) + b"\r\n\r\n" + body)
        with trio.fail_after(30):
            reply = b"".join([data async for data in client])
    assert b'"finish_reason":"length"' in reply


async def test_a_client_that_hangs_up_ends_its_job(swarm):
    await swarm.open_gateway()
    ann = await swarm.add("ann")
    ann.backend.stops_at = 1
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swarm.ask)
        await until(lambda: ann.backend.running)
        nursery.cancel_scope.cancel()
    await until(lambda: not ann.backend.running)


async def test_a_request_waits_for_its_version_and_then_says_why_not(swarm):
    await swarm.open_gateway(max_lag=0, max_wait_s=0.01)
    assert "none is connected" in (await swarm.post()).json()["error"]["message"]
    newest = await publish(swarm.run)
    ann = await swarm.add("ann")
    late = await swarm.post()
    assert late.status_code == 503
    assert "version 1 or newer" in late.text and "serves is 0" in late.text
    assert (await swarm.ask(min_version=0))["version"] == 0
    ann.backend.manifest = newest
    await until(lambda: swarm.present[ann.id].version == 1)
    assert (await swarm.ask())["version"] == 1


async def test_a_stream_that_breaks_the_rules_ends_with_an_error(swarm, monkeypatch):
    await swarm.open_gateway()
    eve, chunks = await swarm.add("eve"), []
    write = Transcript.write

    def write_as_eve_would(transcript, event):
        data = write(transcript, event)
        return (
            data if len(swarm.present) != 1 or swarm.evidence(eve) else data.replace(b" 7", b" 9")
        )

    monkeypatch.setattr(Transcript, "write", write_as_eve_would)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swarm.stream, chunks)
        case = await until(lambda: swarm.evidence(eve))
    assert "signed another reply" in case["reason"]
    *flowed, ending = chunks
    assert "".join(chunk["choices"][0]["text"] for chunk in flowed) == " 2 3 4 5 6"
    assert "discard this stream" in ending["error"]["message"]
    await until(lambda: "signed another reply" in (eve.role._section().trouble or ""))


async def test_a_failed_check_drops_the_volunteer_for_good_and_keeps_its_signed_reply(swarm):
    hub = await swarm.open_gateway(check=0.01, verifier=verify)
    eve, chunks = await swarm.add("eve"), []
    eve.backend.edit = invent
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swarm.stream, chunks)
        case = await until(lambda: swarm.evidence(eve))
        assert not chunks
        bob = await swarm.add("bob")
    assert {(chunk["worker"], chunk["checked"]) for chunk in chunks} == {(bob.id, True)}
    assert ids_of(chunks) == counting([1], 6) and chunks[0]["choices"][0]["logprobs"] is None
    receipt = parse(base64.b64decode(case["receipt"]))
    check_signature(receipt, key_of_peer(eve.id))
    assert receipt.reply == blake3(base64.b64decode(case["reply"])).digest()
    assert receipt.job == blake3(case["job"].encode()).digest()
    await hub.stop()
    await swarm.open_gateway()
    assert eve.id in swarm.gateway.backend.dispatcher.roster.dropped


async def test_another_machine_gives_work_only_while_it_is_delegated_to(swarm):
    publisher = await start_member(swarm.nursery, swarm.root, "publisher")
    hub = await swarm.open_gateway("far", publisher.invite, max_wait_s=0.01)
    ann, name = await swarm.add("ann", wait=False), hub.node.host.peer_id
    assert f"pulse-p2p delegate {name}" in (await swarm.post()).text
    assert "publishing key" in refusal("delegate", name, "--home", hub.path)
    assert "not a node's peer id" in refusal("delegate", name[:-3], "--home", publisher.path)
    cli("delegate", name, "--home", publisher.path)
    await until(lambda: ann.id in swarm.present and swarm.present[ann.id].version == 0)
    assert (await swarm.ask())["worker"] == ann.id
    cli("delegate", "none", "--home", publisher.path)
    await until(lambda: not swarm.present)
    assert (await swarm.post()).status_code == 503


async def test_no_work_is_given_or_taken_once_the_run_has_ended(swarm):
    hub = await swarm.open_gateway()
    ann = await swarm.add("ann")
    ann.backend.stops_at, replies = 1, []

    async def ask():
        replies.append(await swarm.post())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        await until(lambda: ann.backend.running)
        cli("end", "--home", hub.path)
    await ask()
    for reply in replies:
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "run_ended")
        assert "the run has ended at version 0" in reply.text
    await until(lambda: not swarm.present and "the run has ended" in ann.role._section().text)
    assert len(ann.backend.jobs) == 1


async def test_a_gateway_can_give_work_to_named_volunteers_only(swarm, monkeypatch):
    hub = await swarm.open_gateway(named_only=True, max_wait_s=0.01)
    plain = swarm.invite
    swarm.invite = Invite.decode(cli("invite", "--name", "ann", "--home", hub.path))
    ann = await swarm.add("ann")
    monkeypatch.setattr("pulse_p2p.rollouts.core.dispatcher.NAMING_S", 0.1)
    swarm.invite = plain
    bob = await swarm.add("bob", wait=False)
    await until(lambda: "did not join with a named invite" in bob.role._section().text)
    assert (await swarm.ask())["worker"] == ann.id
    cli("revoke", "ann", "--home", hub.path)
    assert (await swarm.post()).status_code == 503
    await until(lambda: "its invite was revoked" in ann.role._section().text)


async def test_a_gateway_can_take_engines_only_from_named_volunteers(swarm):
    def as_engine(event):
        return replace(event, fields={"seeded": False}) if isinstance(event, Start) else event

    hub, replies = await swarm.open_gateway(engines="named"), []
    eve = await swarm.add("eve")
    assert "engine" not in await swarm.ask()
    eve.backend.edit = as_engine
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swarm.stream, replies)
        await until(lambda: "engine without a named invite" in (eve.role._section().trouble or ""))
        swarm.invite = Invite.decode(cli("invite", "--name", "ann", "--home", hub.path))
        ann = await swarm.add("ann", slots=0)
        await until(lambda: swarm.gateway.backend.versions.home.guests.named)
        ann.backend.edit, ann.backend.slots = as_engine, 8
    assert {(chunk["worker"], chunk["engine"]) for chunk in replies} == {(ann.id, True)}
    assert not swarm.evidence(eve)


async def test_a_check_waits_until_the_gateway_holds_the_version(swarm):
    def verify(reply):
        return Verdict(None if Home(hub.path).holds(swarm.manifest) else "it came too soon")

    hub = await swarm.open_gateway(check=1, verifier=verify)
    index, items = Home(hub.path).index, swarm.manifest.base_items
    await swarm.add("ann")
    index.remove((), items)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swarm.stream, chunks := [])
        await until(lambda: swarm.gateway.backend.dispatcher.counts["tokens"] == 6)
        await until(lambda: not swarm.gateway.backend.dispatcher.board.running_count)
        index.add((), items)
    assert ids_of(chunks) == counting([1], 6) and chunks[-1]["checked"]


async def test_a_volunteer_that_has_spent_its_data_takes_no_work(swarm):
    await swarm.open_gateway(max_wait_s=0.01)
    ann = await swarm.add("ann", monthly_bytes=10**9)
    ann.node.traffic.meters.set_budget(10**9, 96 * 10**7)
    await until(lambda: "budget is spent" in ann.role._section().text)
    assert (await swarm.post()).status_code == 503
    assert not ann.backend.jobs


async def test_each_volunteers_totals_outlast_the_gateway(swarm):
    hub = await swarm.open_gateway()
    ann = await swarm.add("ann")
    await swarm.ask(n=2)
    await ann.stop()
    await hub.stop()
    await swarm.open_gateway()
    await swarm.hub.stop()
    assert status.volunteers(hub.path) == [
        status.VolunteerEntry(ann.id, "away", replies=1, tokens=12)
    ]


async def test_a_volunteers_refusal_is_never_the_clients_fault(swarm):
    await swarm.open_gateway(max_wait_s=0.5)
    await swarm.add("ann")
    declined = await swarm.post(max_tokens=2000)
    assert declined.status_code == 503 and "the context is too short" in declined.text


async def test_the_gateway_reads_the_models_limits_again_after_a_failure(swarm, monkeypatch):
    def fail_once(self, manifest):
        monkeypatch.setattr(SmallFiles, "files", lambda *_: {"config.json": config})
        raise OSError("the disk hiccuped")

    config = b'{"vocab_size": 50, "max_position_embeddings": 20}'
    monkeypatch.setattr(SmallFiles, "files", fail_once)
    await swarm.open_gateway()
    long, unknown = await swarm.post(prompt=[1] * 20), await swarm.post(prompt=[50])
    assert (long.status_code, long.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert unknown.status_code == 400 and "from 0 to 49" in unknown.text


async def test_a_turncoats_replies_are_suspect_and_earn_no_credit_until_it_is_pardoned(swarm):
    def credits(*flags):
        return cli("credits", "--home", hub.path, *flags)

    hub = await swarm.open_gateway(check=1e-9, verifier=verify, max_wait_s=0.01)
    swarm.invite = Invite.decode(cli("invite", "--name", "=eve()", "--home", hub.path))
    eve = await swarm.add("eve")
    await until(lambda: swarm.gateway.backend.versions.home.guests.named)
    assert (await swarm.ask())["checked"]
    await hub.stop()
    await eve.stop()
    hub = await swarm.open_gateway(check=1e-9, verifier=verify, max_wait_s=0.01)
    eve = await swarm.add("eve")
    eve.backend.edit = invent
    junk = [await swarm.ask() for _ in range(2)]
    assert not any(reply["checked"] for reply in junk)  # the restart kept it proven
    assert (await swarm.post(check=True)).status_code == 503
    row = (await swarm.volunteers())[eve.id]
    assert (row["name"], row["state"]) == ("=eve()", "dropped")
    assert row["suspect"] == [reply["id"] for reply in junk]
    total = {"worker": eve.id, "name": "=eve()", "replies": 1, "tokens": 6}
    assert (
        json.loads(credits("--json")) == json.loads(credits("--json", "--since", "1h")) == [total]
    )
    assert credits("--csv").splitlines()[1] == f"{eve.id},'=eve(),1,6"
    assert credits("--json", "--until", "2020-01-01").strip() == "[]"
    assert "is not a time" in refusal("credits", "--home", hub.path, "--since", "lately")

    assert "no dropped volunteer" in refusal("pardon", "ann", "--home", hub.path)
    cli("pardon", "=eve()", "--home", hub.path)
    eve.backend.edit = lambda event: event
    await until(lambda: not swarm.present[eve.id].bar and not eve.role._section().trouble)
    assert json.loads(credits("--json"))[0]["replies"] == 3
    assert (await swarm.ask())["checked"] and not (await swarm.volunteers())[eve.id]["suspect"]


async def test_rewards_are_validated_and_unknown_replies_passed_over(swarm):
    await swarm.open_gateway()
    async with swarm.client() as client:
        for values, status_code in ([1, None], 200), ([], 400), (["high"], 400):
            reply = await client.post("/rewards", json={"rewards": [{"id": "x", "values": values}]})
            assert reply.status_code == status_code


async def test_a_checker_that_fails_is_shown_as_the_gateways_trouble(swarm, monkeypatch):
    def fail(reply):
        raise MemoryError("out of memory")

    monkeypatch.setattr("pulse_p2p.rollouts.core.dispatcher._CHECK_AGAIN_S", 0)
    await swarm.open_gateway(check=0.1, verifier=fail)
    ann = await swarm.add("ann")
    reply = await swarm.post()
    assert reply.status_code == 503 and "cannot check replies: out of memory" in reply.text
    assert "out of memory" in swarm.gateway._section().trouble and len(ann.backend.jobs) == 1


def test_a_gateway_that_cannot_check_refuses_to_start_and_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.gateway.service.find_spec", lambda name: None)
    assert "--check 0" in refusal("gateway", "--home", tmp_path, "--port", 0)


def test_a_gateway_without_checks_and_an_engines_volunteer_import_no_torch():
    modules = "pulse_p2p.rollouts.gateway.service, pulse_p2p.engines.generating"
    code = f"import sys, {modules}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
