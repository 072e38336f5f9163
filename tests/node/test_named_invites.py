"""Named invites, among real nodes."""

import json

import pytest

from pulse_p2p.protocols.records.invite import Invite
from tests.commands import cli, refusal
from tests.node.swarms import publish, until
from tests.runs import Run


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path, weights=2000, private=True)
    run.publish()
    return run


def named(run, name):
    return Invite.decode(cli("invite", "--name", name, "--home", run.path))


async def test_a_revoked_volunteer_gets_no_later_version_and_the_others_carry_on(run, start):
    publisher = await start("publisher")
    plain = await start("plain", publisher.invite)
    eves = named(run, "eve")
    ann, eve = await start("ann", named(run, "ann")), await start("eve", eves)
    for member in plain, ann, eve:
        await member.holds(0)
    assert eve.node.host.peer_id in cli("invite", "--list", "--home", run.path)

    def fleet():
        rows = json.loads(cli("peers", "--json", "--home", run.path))
        return {row["invite"]: row["state"] for row in rows}

    await until(lambda: fleet().keys() == {None, "ann", "eve"})
    assert "is using the invite" in refusal("invite", "--name", "eve", "--home", run.path)

    cli("revoke", "eve", "--home", run.path)
    assert fleet()["eve"] == "revoked"
    assert " eve" in cli("peers", "--home", run.path)
    cli("rotate-key", "--home", run.path)
    await publish(run)
    disguised = await start("disguised", eves)
    for member in plain, ann:
        await member.holds(1)
    for member in eve, disguised:
        await member.says("has revoked this node's invite")
    shut_out = {eve.node.host.peer_id, disguised.node.host.peer_id}
    await until(lambda: not any(shut_out & set(m.node.core.peers.members) for m in (plain, ann)))
    assert [trouble.kind for trouble in eve.summary().troubles] == ["paused"]
    assert (eve.held, disguised.held) == ([0], [])
    run.assert_exact(ann.path)


def test_a_mistaken_command_changes_no_list(run):
    for arguments, cause in [
        (("invite", "--expires", "7d"), "--name"),
        (("invite", "--name", "ann", "--expires", "soon"), "duration"),
        (("invite", "--name", " "), "name"),
        (("invite", "--name", "a\x1b[2J"), "printable"),
        (("revoke", "ann"), "no invite is named"),
    ]:
        assert cause in refusal(*arguments, "--home", run.path)
    assert len(cli("invite", "--list", "--home", run.path).splitlines()) == 1


@pytest.mark.parametrize(
    "name",
    [
        "\U0001f469\u200d\U0001f52c",
        "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
        "\U0001fa77",
        "\u5c71\u7530\u3000\u592a\u90ce",
    ],
    ids=["joined emoji", "Scotland's flag", "an emoji newer than Python", "a wide space"],
)
def test_a_name_is_taken_and_shown_as_it_is_written(run, name):
    named(run, name)
    assert name in cli("invite", "--list", "--home", run.path)
