"""Mirrors that the run's owner signs. They are all on loopback, which one test calls public."""

import pytest
from msgspec.structs import replace

from pulse_p2p.owner import epochs, grants
from pulse_p2p.protocols.records.addresses import Scope
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import check_signature, parse
from pulse_p2p.protocols.trust import mirror_urls
from pulse_p2p.store import work
from pulse_p2p.store.home import OWNER_KEY, Home
from pulse_p2p.store.mirror import MirrorWriter
from tests.commands import cli, refusal
from tests.node.swarms import publish, until
from tests.node.test_mirror import serving
from tests.runs import Run

A, B = "https://a.example.org/run/", "http://b.example.org:8080/"


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path, weights=2000)


@pytest.fixture
def name(run, monkeypatch):
    """Signs any URL, as an owner with other software could."""
    monkeypatch.setattr(mirror_urls, "checked", lambda urls, **_: tuple(urls[-1:]))
    return lambda url: epochs.change_mirrors(Home(run.path), run.path / OWNER_KEY, [url])


async def test_the_invite_alone_leads_to_the_mirror_and_on_to_the_next(
    run, name, start, tmp_path, monkeypatch
):
    monkeypatch.setattr("pulse_p2p.net.web.scope_of", lambda *_: Scope.PUBLIC)
    monkeypatch.setattr("pulse_p2p.protocols.policy.mirrors._POLL_S", 0.1)
    old, new = (MirrorWriter(Home(run.path), tmp_path / folder) for folder in ("old", "new"))
    with serving(tmp_path) as server:
        name(f"{server.url}old/")
        await publish(run)
        old.update()
        node = await start("node", Invite.decode(Home(run.path).invite([]).encode()))
        await node.holds(0)
        name(f"{server.url}new/")
        old.update()
        await publish(run)
        new.update()
        await node.holds(1)
    assert node.invite.mirrors == (f"{server.url}new/",)
    run.assert_exact(node.path)


async def test_a_signed_mirror_in_our_own_network_is_never_contacted(run, name, start, tmp_path):
    asked = []
    await publish(run)
    publisher = await start("publisher")
    node = await start("node", publisher.invite)
    with serving(tmp_path, answer=lambda _, path: asked.append(path)) as server:
        name(server.url)
        await publish(run)
        await node.holds(1)
        await until(lambda: "private network" in str(node.summary().node))
    assert not asked


def test_the_owner_changes_mirrors_without_disturbing_versions_keys_or_the_gateway(tmp_path):
    run = Run(tmp_path, weights=2000)
    run.publish(2)
    key, grant = Home(run.path).publishing_key(), grants.delegate(Home(run.path), bytes(32))
    home = ["--home", run.path]
    assert cli("mirrors", *home, "--add", A, "--add", B).split() == [A, B]
    assert cli("mirrors", *home, "--remove", " HTTPS://A.example.org/run ") == B
    assert cli("mirrors", *home, "--add", B) == B
    store = Home(run.path)
    assert (store.ledger.epoch.epoch, store.publishing_key()) == (2, key)
    check_signature(carried := parse(work.stored_grants(store)[0]), bytes(key.verify_key))
    assert (carried.epoch, carried.gateway) == (2, grant.gateway)
    assert run.publish().patch and list(Home(run.path).held()) == [0, 1, 2]
    cli("rotate-key", *home)
    cli("end", *home)
    assert cli("mirrors", *home, "--add", A).split() == [B, A]
    assert Home(run.path).ledger.has_ended


def test_init_names_a_mirror_in_the_form_that_is_sent(tmp_path):
    cli("init", "--home", tmp_path, "--mirror", "https://Bücher.example.org/my run")
    invite = Invite.decode(cli("invite", "--home", tmp_path))
    assert invite.mirrors == ("https://xn--bcher-kva.example.org/my%20run/",)


@pytest.mark.parametrize(
    ("urls", "why"),
    [
        (["https://me:secret@example.org/"], "password"),
        (["https://example.org/run?token=secret"], "query"),
        (["http://127.0.0.1/"], "private network"),
        (["http://nas.local/"], "private network"),
        (["example.org/run"], "http://"),
        (["s3://bucket/run"], "http://"),
        (["http://example.org:99999/"], "http://"),
        ([A + "x" * 256], "256 characters"),
        ([f"{A}{n}" for n in range(5)], "4 mirrors"),
    ],
)
def test_a_mirror_that_volunteers_could_not_use_is_refused(tmp_path, urls, why):
    said = refusal("init", "--home", tmp_path / "home", *(f"--mirror={url}" for url in urls))
    assert why in said and "secret" not in said
    assert not (tmp_path / "home").exists()


def test_only_the_owner_of_a_public_run_names_mirrors(run, tmp_path):
    assert "revoked" in refusal("init", "--home", tmp_path / "p", "--private", "--mirror", A)
    assert "not one of" in refusal("mirrors", "--home", run.path, "--remove", A)
    key = (run.path / OWNER_KEY).rename(tmp_path / "offline.key")
    assert "--owner-key" in refusal("mirrors", "--home", run.path, "--add", A)
    follower = Home.join(tmp_path / "follower", Home(run.path).invite([])).path
    assert "publishing key" in refusal(
        "mirrors", "--home", follower, "--add", A, "--owner-key", key
    )
    assert cli("mirrors", "--home", run.path, "--add", A, "--owner-key", key) == A


def test_odd_urls_are_skipped_and_an_old_invite_does_not_replace_a_newer_one(run, tmp_path):
    invite = Home(run.path).invite([])
    odd = ("ipfs://x/", "http://\x1b[2J/", "http://me:pw@example.org/", A, B)
    Home.join(tmp_path / "node", replace(invite, lowest_epoch=1, mirrors=odd))
    assert Home.join(tmp_path / "node", replace(invite, mirrors=(B,))).mirrors() == (A,)
