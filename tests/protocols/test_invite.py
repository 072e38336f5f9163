import pytest

from pulse_p2p.errors import BadInput, NewerFormat
from pulse_p2p.protocols.records.invite import MAX_ADDRESSES, Invite, _spell
from pulse_p2p.store.invites import read_invite

INVITE = Invite(bytes(range(32)), 3, ("/ip4/192.0.2.1/tcp/4001",), b"s" * 32)
TEXT = INVITE.encode()


@pytest.mark.parametrize(
    "pasted",
    [
        f" {TEXT}\r\n",
        f"\u201c{TEXT}\u201d",
        f"<`{TEXT}`>",
        TEXT.upper(),
        f"{TEXT[:60]}\n  {TEXT[60:]}",
    ],
    ids=["spaces", "quotes", "markup", "capitals", "wrapped"],
)
def test_an_invite_survives_being_pasted_or_saved(pasted, tmp_path):
    (tmp_path / "invite.txt").write_text(pasted, "utf-8-sig")
    assert read_invite(pasted) == read_invite(str(tmp_path / "invite.txt")) == INVITE


def test_every_slip_of_one_letter_is_caught_without_showing_the_invite():
    for at in range(len(TEXT)):
        other = "b" if TEXT[at] == "a" else "a"
        for slip in (TEXT[:at], TEXT[:at] + TEXT[at + 1 :], TEXT[:at] + other + TEXT[at + 1 :]):
            with pytest.raises(BadInput, match="mistyped or cut short") as refusal:
                Invite.decode(slip)
            assert TEXT[-20:-10] not in str(refusal.value)


def test_a_missing_or_unreadable_file_is_named(tmp_path):
    (tmp_path / "wide").write_text(TEXT, "utf-16")
    for name, cause in ((tmp_path / "gone", "not exist"), (tmp_path / "wide", "UTF-8")):
        with pytest.raises(BadInput, match=cause):
            read_invite(str(name))
    for name in ("~nobody-of-this-name/invite", "~no\0body"):
        with pytest.raises(BadInput, match=r"not exist|NUL"):
            read_invite(name)


def test_the_longest_invite_can_be_read():
    longest = Invite(bytes(32), 2**62, ("/" + "x" * 511,) * MAX_ADDRESSES, bytes(32))
    assert Invite.decode(longest.encode()) == longest


def test_a_newer_invite_asks_for_an_upgrade():
    with pytest.raises(NewerFormat, match="upgrade"):
        Invite.decode(_spell(b"\x02anything"))


def test_printing_an_invite_does_not_show_its_secret():
    assert "sss" not in f"{INVITE} {INVITE!r}"
