"""Release 0.1.0 and today's code, side by side. Both are driven through their command lines."""

import io
import json
import logging
import runpy
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from pulse_p2p.cli import app
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols import mirror_urls
from pulse_p2p.store.invites import read_invite
from tests.checkpoints import contents, write_chain
from tests.node.test_mirror import serving
from tests.processes import LOOPBACK, eventually


class Today:
    """Today's code, with the same methods as remote.py gives the release."""

    def __init__(self, caplog):
        self._caplog, self._nodes = caplog, []

    def command(self, *arguments):
        with redirect_stdout(io.StringIO()) as out:
            assert not app(list(map(str, arguments)), standalone_mode=False)
        return out.getvalue().strip()

    def start(self, home, invite="", *mirrors):
        events = {}
        node = BackgroundNode(
            home,
            Settings(listen=(LOOPBACK,), mirrors=mirrors),
            read_invite(invite) if invite else None,
            lambda event, **facts: events.update({event: facts}),
        )
        self._nodes.append(node)
        return events["ready"]["invite"]

    def stop(self):
        while self._nodes:
            node = self._nodes.pop()
            node.check()
            node.close()

    def warnings(self):
        ours = (record for record in self._caplog.records if record.name.startswith("pulse_p2p"))
        return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


@pytest.fixture
def new(caplog):
    yield (today := Today(caplog))
    today.stop()


@pytest.fixture(params=["old to new", "new to old"])
def sides(request, old, new):
    return (old, new) if request.param == "old to new" else (new, old)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return write_chain(tmp_path_factory.mktemp("chain"), 6, shards=2, weights=300_000)


def ask(side, command, home):
    return json.loads(side.command(command, "--home", home, "--json"))


def assert_receives(side, home, version, chain):
    def is_held():
        return any(m["held"] and m["version"] == version for m in ask(side, "log", home))

    eventually(is_held)
    out = home.with_name(f"{home.name}-{version}")
    side.command("checkout", version, "--home", home, "-o", out)
    assert contents(out) == contents(chain[version])


def write_run(side, home, chain):
    """Versions 0 to 3, with a second base at 2 and a second epoch from 3."""
    side.command("init", "--home", home, "--keep-all")
    for folder in chain[:3]:
        side.command("publish", folder, "--home", home, "--base-every", 2)
    side.command("rotate-key", "--home", home)
    side.command("publish", chain[3], "--home", home)


def test_a_patch_applies_in_the_other_release(sides, chain, tmp_path):
    writer, reader = sides
    writer.command("diff", chain[0], chain[1], "-o", tmp_path / "patch")
    weights_id = reader.command("apply", chain[0], tmp_path / "patch", "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(chain[1])
    assert weights_id == writer.command("hash", chain[1])


def test_an_old_home_opens_whole_and_can_be_published_to(old, new, chain, tmp_path):
    write_run(old, home := tmp_path / "home", chain)
    before = ask(old, "log", home)
    assert new.command("verify", "--home", home).startswith("ok: 4 versions")
    for was, now in zip(before, ask(new, "log", home), strict=True):
        assert was.items() <= now.items()
    new.command("publish", chain[4], "--home", home)
    for version in range(5):
        assert_receives(new, home, version, chain)


def test_a_node_follows_a_mirror_that_the_other_release_wrote(sides, chain, tmp_path):
    writer, reader = sides
    write_run(writer, home := tmp_path / "publisher", chain)
    writer.command("mirror", tmp_path / "mirror", "--home", home)
    invite = writer.start(home)
    writer.stop()
    with serving(tmp_path / "mirror") as site:
        reader.start(tmp_path / "follower", invite, site.url)
        assert_receives(reader, tmp_path / "follower", 3, chain)


def test_an_old_node_joins_a_run_that_names_mirrors_and_passes_them_on(old, new, chain, tmp_path):
    home = tmp_path / "publisher"
    with serving(tmp_path) as site, patch.object(mirror_urls, "is_private_host", lambda _: False):
        new.command("init", "--home", home, "--mirror", site.url)
        new.command("publish", chain[0], "--home", home)
        passed_on = old.start(tmp_path / "old", new.start(home))
        new.command("mirrors", "--home", home, "--add", second := f"{site.url}second/")
        new.command("publish", chain[1], "--home", home)
        assert_receives(old, tmp_path / "old", 1, chain)
        new.stop()
        new.start(tmp_path / "late", passed_on)
        assert_receives(new, tmp_path / "late", 1, chain)
    assert new.command("mirrors", "--home", tmp_path / "late").split() == [site.url, second]
    assert not old.warnings()


def test_old_and_new_nodes_share_a_swarm(sides, chain, tmp_path):
    first, other = sides
    publisher, kin, stranger, late = (tmp_path / n for n in ("pub", "kin", "stranger", "late"))
    swarm = {publisher: first, kin: first, stranger: other}

    def publish(home, version, *flags):
        swarm[home].command("publish", chain[version], "--home", home, *flags)
        for member, side in swarm.items():
            assert_receives(side, member, version, chain)

    first.command("init", "--home", publisher)
    invite = first.start(publisher)
    first.start(kin, other.start(stranger, invite))  # so each release introduces the other
    publish(publisher, 0)
    publish(publisher, 1)
    publish(publisher, 2, "--base-every", 2)
    first.command("rotate-key", "--home", publisher)
    publish(publisher, 3)

    swarm[late] = other
    other.start(late, invite)
    assert_receives(other, late, 3, chain)
    eventually(lambda: all(ask(s, "status", home)["peers"] == 3 for home, s in swarm.items()))

    # The owner moves publishing to a home that the other release has kept.
    other.command("rotate-key", "--home", stranger, "--owner-key", publisher / "owner.key")
    publish(stranger, 4)
    publish(stranger, 5, "--base-every", 1)

    history = [(m["epoch"], m["base"]) for m in ask(first, "log", kin)][-4:]
    assert history == [(0, True), (1, False), (2, False), (2, True)]
    assert [ask(side, "status", home)["peers"] for home, side in swarm.items()] == [3] * 4
    assert (first.warnings(), other.warnings()) == ([], [])


def test_a_rollback_and_the_end_pass_through_an_old_node(old, new, chain, tmp_path):
    publisher, between, late = (tmp_path / name for name in ("publisher", "between", "late"))
    write_run(new, publisher, chain)
    invite = old.start(between, new.start(publisher))
    new.command("rollback", 1, "--home", publisher)
    new.command("end", "--home", publisher)
    versions = {4: chain[1]}
    eventually(lambda: ask(old, "status", between)["epoch"] == 2)
    assert_receives(old, between, 4, versions)
    new.stop()

    new.start(late, invite)
    assert_receives(new, late, 4, versions)
    assert ask(new, "status", late)["ended"]
    assert (old.warnings(), new.warnings()) == ([], [])
    with pytest.raises(AssertionError, match="publishing key"):
        old.command("publish", chain[4], "--home", publisher)


def test_an_old_node_follows_a_public_run_by_a_named_invite(old, new, chain, tmp_path):
    publisher, follower = tmp_path / "publisher", tmp_path / "follower"
    new.command("init", "--home", publisher)
    new.start(publisher)
    old.start(follower, new.command("invite", "--name", "ann", "--home", publisher))
    new.command("revoke", "ann", "--home", publisher)
    new.command("publish", chain[0], "--home", publisher)
    assert_receives(old, follower, 0, chain)
    assert (old.warnings(), new.warnings()) == ([], [])


def test_the_released_closed_loop_script_still_imports(old):
    script = runpy.run_path(str(old.folder / "scripts" / "closed_loop.py"))
    assert script["Trainer"].__module__ == "pulse_p2p.tools.demo.grpo"


def test_the_old_process_runs_only_the_old_code(old, chain):
    old.command("hash", chain[0])
    sources = old.sources()
    assert {"pulse_p2p.node.keeper", "pulse_p2p.weights.snapshot"} <= sources.keys()
    assert all(Path(source).is_relative_to(old.folder) for source in sources.values())
    assert (old.folder / "pulse_p2p" / "integrations" / "training").is_dir()  # since renamed
