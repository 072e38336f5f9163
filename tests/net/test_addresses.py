import random
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
import trio

from pulse_p2p.errors import BadInput
from pulse_p2p.net import tcp
from pulse_p2p.net.meter import Meters
from pulse_p2p.net.pipe import Closed
from pulse_p2p.protocols.records.addresses import (
    is_private,
    may_dial,
    parse_address,
    peer_of,
    subnet_of,
)
from tests.identities import peer_id_from_seed

PEER, RELAY = peer_id_from_seed(bytes(32)), peer_id_from_seed(bytes([1]) * 32)

# These are only classified. No test here opens a socket.
PUBLIC = ["11.0.0.1", "2a00:1::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]
PRIVATE = ["10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "fd00::1", "fec0::1"]
PRIVATE += ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:c0a8:101::1", "2001::1"]
LOOPBACK = ["127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1", "2002:7f00:1::"]
SPECIAL = ["169.254.1.1", "fe80::1", "::ffff:169.254.1.1", "0.0.0.0", "0.1.2.3", "::"]
SPECIAL += ["::127.0.0.1", "224.0.0.1", "ff02::1", "255.255.255.255", "64:ff9b:1::1"]


@pytest.mark.parametrize(
    ("tellers", "allowed"),
    [
        (PUBLIC + SPECIAL, PUBLIC),
        (PRIVATE, PUBLIC + PRIVATE),
        (LOOPBACK, PUBLIC + PRIVATE + LOOPBACK),
        ([None], PUBLIC + PRIVATE + LOOPBACK + SPECIAL),
    ],
    ids=["public", "private", "loopback", "user"],
)
def test_a_peer_can_send_us_no_further_in_than_it_is(tellers, allowed):
    for teller in tellers:
        everything = PUBLIC + PRIVATE + LOOPBACK + SPECIAL
        assert [ip for ip in everything if may_dial(ip, teller)] == allowed


async def test_names_are_filtered_after_they_resolve(monkeypatch):
    answers = {"mixed.example": ["127.0.0.1", "10.0.0.1", "11.0.0.1"], "inner.example": SPECIAL}
    families = []

    async def getaddrinfo(name, port, family, kind):
        families.append(family)
        return [(family, kind, 0, "", (ip, 0)) for ip in answers[name]]

    monkeypatch.setattr(trio.socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(tcp, "_new_socket", lambda *_, **__: pytest.fail("it made a socket"))
    mixed = parse_address("/dns4/mixed.example/tcp/1")
    assert await tcp.resolve(mixed, "11.0.0.2") == ["11.0.0.1"]
    assert await tcp.resolve(mixed, "10.0.0.2") == ["10.0.0.1", "11.0.0.1"]
    for text in ("/dns6/inner.example/tcp/1", "/ip6/::ffff:10.0.0.1/tcp/1"):
        with pytest.raises(Closed, match="may not send us"):
            await tcp.connect(parse_address(text), "11.0.0.2", Meters())
    assert families == [socket.AF_INET, socket.AF_INET, socket.AF_INET6]


@pytest.mark.parametrize(
    "text",
    [
        "/ip4/10.0.0.1/tcp/0",
        f"/ip6/fd00::1/tcp/4001/p2p/{PEER}",
        f"/dns/seed.example/tcp/4001/p2p/{RELAY}/p2p-circuit/p2p/{PEER}",
    ],
)
def test_addresses_survive_parsing_and_stray_whitespace(text):
    assert str(parse_address(f" {text}/\r\n")) == text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "10.0.0.1:4001",
        "/ip4/10.0.0.256/tcp/1",
        "/ip4/010.0.0.1/tcp/1",
        "/ip4/::1/tcp/1",
        "/ip4/10.0.0.1/tcp/65536",
        "/ip4/10.0.0.1/udp/1/quic-v1",
        "/dnsaddr/seed.example/tcp/1",
        "/dns/a..b/tcp/1",
        "/dns/\x1b[2J\n/tcp/1",
        f"/ip4/10.0.0.1/tcp/1/p2p/{PEER[:-1]}",
        f"/ip4/10.0.0.1/tcp/1/p2p/{RELAY}/p2p-circuit",
        "/ip4/10.0.0.1/tcp/1/p2p/" + "2" * 100_000,
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_a_bad_address_gets_one_plain_line(text):
    with pytest.raises(BadInput) as refusal:
        parse_address(text)
    assert str(refusal.value).isprintable() and len(str(refusal.value)) < 400


def test_mangled_addresses_parse_stably_or_are_refused():
    rng, parsed = random.Random(0), 0
    whole = f"/ip6/::ffff:10.0.0.1/tcp/4001/p2p/{RELAY}/p2p-circuit/p2p/{PEER}"
    for _ in range(3000):
        text = rng.choice([whole, "/dns4/a.example/tcp/1", "/ip4/10.0.0.1/tcp/1"])
        cut = rng.randrange(len(text))
        text = text[:cut] + rng.choice("/.:%0fé\0 ") + text[cut + rng.randrange(3) :]
        with suppress(BadInput):
            address = parse_address(text)
            is_private(text)
            assert parse_address(str(address)) == address
            parsed += 1
    assert 0 < parsed < 3000


def test_the_peer_of_a_circuit_address_is_the_far_one():
    assert peer_of(f"/ip4/10.0.0.1/tcp/1/p2p/{RELAY}/p2p-circuit/p2p/{PEER}") == PEER
    with pytest.raises(BadInput, match="must end in /p2p/"):
        peer_of("/ip4/10.0.0.1/tcp/1")


def test_private_addresses_are_told_from_public_ones():
    private = ["ip4/192.168.0.1", "ip6/::1", "dns/localhost", "dns4/gpu7", "dns/nas.local"]
    public = ["ip4/11.0.0.1", "ip6/2a00:1::1", "dns/seed.example.org"]
    assert [host for host in private + public if is_private(f"/{host}/tcp/1")] == private


def test_wrapping_an_ip_does_not_change_its_subnet():
    assert subnet_of("11.0.0.1") == subnet_of("::ffff:11.0.0.9") != subnet_of("11.0.1.1")
    assert subnet_of("2a00:1:2:3::1") == subnet_of("2a00:1:2:4::1") != subnet_of("2a00:1:3::1")


def test_importing_addresses_does_not_import_libp2p():
    script = "import sys, pulse_p2p.protocols.records.addresses; sys.exit('libp2p' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
