"""Multiaddrs, peer ids, and the rule for which addresses a peer may make us dial.

An address can hide where it leads, behind a DNS name or as IPv4 wrapped in IPv6, so the rule looks
at the resolved, unwrapped IP. We parse the text ourselves, because the multiaddr package refuses
host names with an underscore, which containers often have. net/ uses it for the binary form.
"""

import enum
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import base58

from pulse_p2p.errors import BadInput

MAX_ADDRESS_CHARS = 512  # the longest DNS name, two peer ids and the words between them
UNKNOWN_IP = "0.0.0.0"  # of a peer behind a relay or proxy; trusted like any public address

_ED25519_ID_PREFIX = bytes.fromhex("002408011220")  # an identity multihash of a key's protobuf
_SHA256_ID_PREFIX = bytes.fromhex("1220")
_NAT64 = IPv6Network("64:ff9b::/96")
_ID = r"[1-9A-HJ-NP-Za-km-z]+"
_MULTIADDR = re.compile(
    r"/(?P<kind>ip4|ip6|dns|dns4|dns6)/(?P<host>[\w.:-]+)/tcp/(?P<port>\d{1,5})"
    rf"(?:(?:/p2p/(?P<relay>{_ID})/p2p-circuit)?/p2p/(?P<peer>{_ID}))?/?",
    re.ASCII,
)
_DNS_NAME = re.compile(r"(?=.{1,254}$)[\w-]{1,63}(?:\.[\w-]{1,63})*\.?", re.ASCII)

Network = IPv4Network | IPv6Network


@dataclass(frozen=True)
class Address:
    """A TCP multiaddr. With `relay` set, the host and port are the relay's."""

    kind: str  # ip4, ip6, dns, dns4 or dns6
    host: str
    port: int
    peer: str | None = None
    relay: str | None = None

    @classmethod
    def of_ip(cls, ip: str, port: int, peer: str | None = None) -> "Address":
        return cls("ip6" if ":" in ip else "ip4", ip, port, peer)

    @property
    def is_name(self) -> bool:
        return self.kind.startswith("dns")

    @property
    def first_hop(self) -> "Address":
        """The address of whoever answers at the host and port."""
        return replace(self, peer=self.relay or self.peer, relay=None)

    def __str__(self) -> str:
        circuit = f"/p2p/{self.relay}/p2p-circuit" if self.relay else ""
        peer = f"/p2p/{self.peer}" if self.peer else ""
        return f"/{self.kind}/{self.host}/tcp/{self.port}{circuit}{peer}"


def parse_address(text: str, *, need_peer: bool = False) -> Address:
    """Raises BadInput unless `text` is a multiaddr that we can use."""
    match = _MULTIADDR.fullmatch(text.strip()) if len(text) <= MAX_ADDRESS_CHARS else None
    try:
        if match is None:
            example = "/ip4/192.0.2.1/tcp/4001" + ("/p2p/PEER_ID" if need_peer else "")
            raise ValueError(f"write it like {example}, or with ip6, dns, dns4 or dns6")
        kind, host, port, relay, peer = match.groups()
        if kind == "ip4":
            host = str(IPv4Address(host))
        elif kind == "ip6":
            host = str(IPv6Address(host))
        elif not _DNS_NAME.fullmatch(host):
            raise ValueError("the DNS name is malformed")
        if int(port) > 65535:
            raise ValueError("ports end at 65535")
        if need_peer and peer is None:
            raise ValueError("it must end in /p2p/PEER_ID")
        if not all(is_peer_id(name) for name in (relay, peer) if name):
            raise ValueError("the peer id is cut short or mistyped")
    except ValueError as error:
        raise BadInput(f"{text[:160]!a} is not a usable address: {error}") from None
    return Address(kind, host, int(port), peer, relay)


def peer_of(address: str) -> str:
    """The peer that an address leads to: past the relay, if it names one."""
    peer = parse_address(address, need_peer=True).peer
    assert peer is not None
    return peer


def is_peer_id(text: str) -> bool:
    if len(text) > 64 or not re.fullmatch(_ID, text):
        return False
    return base58.b58decode(text)[:-32] in (_ED25519_ID_PREFIX, _SHA256_ID_PREFIX)


def peer_id_from_key(public_key: bytes) -> str:
    return base58.b58encode(_ED25519_ID_PREFIX + public_key).decode()


def key_of_peer(peer_id: str) -> bytes:
    if not is_peer_id(peer_id) or not (raw := base58.b58decode(peer_id)).startswith(
        _ED25519_ID_PREFIX
    ):
        raise BadInput(f"{peer_id[:80]!a} is not a node's peer id, which starts with 12D3KooW")
    return raw[len(_ED25519_ID_PREFIX) :]


class Scope(enum.IntEnum):
    """How far inside our own network an IP lies."""

    PUBLIC = 0
    PRIVATE = 1
    LOOPBACK = 2
    SPECIAL = 3  # link-local (cloud metadata lives there), multicast, unspecified, reserved


def _unwrap(ip: str) -> IPv4Address | IPv6Address:
    address = ip_address(ip)
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def scope_of(ip: str, own_networks: Iterable[Network] = ()) -> Scope:
    address = _unwrap(ip)
    if address.is_loopback:
        return Scope.LOOPBACK
    this_network = address.packed[0] == 0  # 0.0.0.0 and :: reach the local machine
    if this_network or address.is_link_local or address.is_multicast or address.is_reserved:
        return Scope.SPECIAL
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    is_own = site_local or any(address in network for network in own_networks)
    return Scope.PUBLIC if address.is_global and not is_own else Scope.PRIVATE


def trust_of(ip: str) -> Scope:
    """The most private scope of address that we accept from a peer at `ip`."""
    scope = scope_of(ip)
    return Scope.PUBLIC if scope is Scope.SPECIAL else scope


def may_dial(ip: str, told_by_ip: str | None) -> bool:
    """Whether we may dial an IP that a peer at `told_by_ip` gave us, or the user if None."""
    return told_by_ip is None or scope_of(ip) <= trust_of(told_by_ip)


def is_private(address: str) -> bool:
    """Whether strangers on the internet surely cannot use an address. Names are not resolved."""
    return is_private_host(parse_address(address).host)


def is_private_host(host: str) -> bool:
    with suppress(ValueError):
        return scope_of(host) is not Scope.PUBLIC
    *domains, top = host.lower().rstrip(".").split(".")
    return not domains or top in ("localhost", "local", "internal", "lan", "arpa")


def subnet_of(ip: str) -> str:
    """The IP's /24, or its /48 in IPv6. One party can easily own all of such a range."""
    address = _unwrap(ip)
    return str(ip_network((address, 24 if address.version == 4 else 48), strict=False))
