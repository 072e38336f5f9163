"""TCP sockets: listening, dialling, and counting every byte against the node's limits.

py-libp2p's listeners set SO_REUSEPORT, so a second node on a taken port would silently get half of
its connections. Ours don't. trio's sockets yield on every call, which costs more than sending a
small frame, so we use plain non-blocking sockets and call trio only to wait.
"""

import fcntl
import os
import select
import socket
import sys
import termios
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address

import ifaddr
import trio

from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.net.meter import SPENT, Budget, Meters
from pulse_p2p.net.pipe import Closed
from pulse_p2p.net.tasks import staggered
from pulse_p2p.net.tcp_info import congestion_of, flow_state
from pulse_p2p.protocols.policy.flows import LANE_UNSENT_BYTES, FlowState
from pulse_p2p.protocols.records.addresses import Address, Scope, may_dial, scope_of

CONGESTION_VARIABLE = "PULSE_P2P_CONGESTION"
UNSENT_BYTES = 16 * 1024  # what may wait in the kernel, ahead of the next control message
RECEIVE_BYTES = 120 * 1024  # under malloc's mmap threshold: above it, each read maps pages
# Only a fast link makes writes this large, and one system call for each saves most of their CPU.
BULK_BYTES, BULK_UNSENT_BYTES, BULK_RECEIVE_BYTES = 100 * 1024, 256 * 1024, 512 * 1024
MAX_IPS_PER_NAME = 4
OPEN_AND_CLOSE_BYTES = 100  # SYN and FIN, each way; the meter adds two more headers

_FAMILIES = {"4": socket.AF_INET, "6": socket.AF_INET6}


class TcpPipe:
    """A connection's bytes, counted and paced by the host's meters."""

    def __init__(self, sock: socket.socket, ip: str, port: int, meters: Meters) -> None:
        self.ip = ip
        self.port = port
        self.is_proxied = False
        self._socket = sock
        self._unsent = bytearray()
        self._closed = False
        self._wake_bytes = 1
        self._is_bulk = self._is_behind = False  # the last write was large; the last read was full
        self._is_lane = False
        self._writer = trio.Lock()  # trio lets only one task wait for a socket
        self._writable = select.poll()
        self._writable.register(sock, select.POLLOUT)
        sock.setblocking(False)
        self._meters = meters
        self._send_at = self._receive_at = 0.0  # under a rate cap, when we may next do each
        meters.closers.add(self.close)
        meters.sent(OPEN_AND_CLOSE_BYTES)
        meters.received(OPEN_AND_CLOSE_BYTES)

    @property
    def backlog_bytes(self) -> int:
        return len(self._unsent)

    @property
    def is_readable(self) -> bool:
        """Whether data or the end has arrived."""
        if self._closed:
            return True
        (poll := select.poll()).register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    @property
    def flow(self) -> FlowState | None:
        """None through a proxy, since the kernel sees only the way to that."""
        return None if self.is_proxied else flow_state(self._socket)

    @property
    def congestion(self) -> str | None:
        return congestion_of(self._socket)

    @property
    def is_clear(self) -> bool:
        """Whether the kernel would take more at once. A closed pipe takes anything."""
        return self._closed or (not self._unsent and bool(self._writable.poll(0)))

    def keep_nothing_unsent(self) -> None:
        """From now on the pipe is clear only once the kernel has sent about all that it has."""
        self._is_lane = True
        _limit_unsent(self._socket, LANE_UNSENT_BYTES)

    async def until_clear(self) -> None:
        try:
            self._writer.acquire_nowait()
        except trio.WouldBlock:
            await self._writer.acquire()
        try:
            with suppress(trio.ClosedResourceError):
                if not self._closed:
                    await trio.lowlevel.wait_writable(self._socket.fileno())
        finally:
            self._writer.release()

    def push(self, data: bytes) -> None:
        if self._closed:
            return
        is_telling = len(data) >= UNSENT_BYTES and not self._is_lane
        if is_telling and self._is_bulk != (len(data) >= BULK_BYTES):
            self._is_bulk = not self._is_bulk
            _limit_unsent(self._socket, BULK_UNSENT_BYTES if self._is_bulk else UNSENT_BYTES)
        # Linux's `send` heeds UNSENT_BYTES only when it starts a 64 KiB buffer; `poll` always does.
        must_wait = self._unsent or (self._send_at and self._send_at > trio.current_time())
        if must_wait or (len(data) >= UNSENT_BYTES // 4 and not self._writable.poll(0)):
            self._unsent += data
        elif (sent := self._send(data)) < len(data) and not self._closed:
            self._unsent += memoryview(data)[sent:]

    async def flush(self) -> None:
        while self._unsent:
            if self._send_at > trio.current_time():
                await trio.sleep_until(self._send_at)
                continue
            await self.until_clear()
            if self._unsent:
                del self._unsent[: self._send(self._unsent)]
        if self._closed:
            raise Closed("the connection was closed")

    def _send(self, data: bytes | bytearray) -> int:
        try:
            turn_bytes = self._meters.up.turn_bytes
            sent = self._socket.send(data[:turn_bytes] if len(data) > turn_bytes else data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # the reader will get this error, after the data before it
        self._send_at = self._meters.sent(sent)
        return sent

    async def pull(self, at_most: int = 0, *, needed: int = 1) -> bytes:
        at_most = at_most or (BULK_RECEIVE_BYTES if self._is_behind else RECEIVE_BYTES)
        if self._receive_at and self._receive_at > trio.current_time():
            await trio.sleep_until(self._receive_at)
        while not self._closed:
            try:
                self._meters.limit_buffer(self._socket)
                if needed != self._wake_bytes:  # without this, every packet of a slow flow wakes us
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, needed)
                    self._wake_bytes = needed
                await trio.lowlevel.wait_readable(self._socket.fileno())
                data = self._socket.recv(min(at_most, self._meters.down.turn_bytes))
            except BlockingIOError:
                continue
            except (OSError, trio.ClosedResourceError):
                break
            if not data:
                break
            self._is_behind = len(data) >= RECEIVE_BYTES
            self._receive_at = self._meters.received(len(data))
            return data
        raise Closed("the connection was closed")

    async def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += await self.pull(size - len(data))
        return data

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._unsent.clear()
        self._meters.closers.discard(self.close)
        with suppress(OSError):  # what has arrived counts, though we never read it
            unread = fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4))
            self._meters.received(int.from_bytes(unread, sys.byteorder))
        _close_socket(self._socket)


def _close_socket(sock: socket.socket) -> None:
    if sock.fileno() != -1:
        trio.lowlevel.notify_closing(sock.fileno())
        sock.close()


def _new_socket(ip: str, *, share_port: bool) -> socket.socket:
    """Accepted sockets inherit these options from their listener."""
    sock = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _limit_unsent(sock, UNSENT_BYTES)
    with suppress(AttributeError, OSError):  # under loss, BBR is many times faster than Reno
        _set_congestion(sock, os.environ.get(CONGESTION_VARIABLE) or "bbr")
    if share_port:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return sock


def _limit_unsent(sock: socket.socket, size_bytes: int) -> None:
    with suppress(AttributeError, OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size_bytes)


def _set_congestion(sock: socket.socket, algorithm: str) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm.encode())


def offered_congestion() -> str | None:
    """What a new socket gets. A route can still give a connection another."""
    with suppress(OSError), _new_socket("0.0.0.0", share_port=False) as sock:
        return congestion_of(sock)
    return None


def check_congestion() -> None:
    """We do without BBR if we must, but refuse to ignore an algorithm that the user named."""
    if algorithm := os.environ.get(CONGESTION_VARIABLE):
        try:
            with socket.socket() as sock:
                _set_congestion(sock, algorithm)
        except (AttributeError, OSError):
            raise BadInput(
                f"this system does not allow {CONGESTION_VARIABLE}={algorithm!a}; "
                "unset it, or name one of net.ipv4.tcp_allowed_congestion_control"
            ) from None


def listen(address: Address, owner: ExitStack, *, share_port: bool = False) -> socket.socket:
    if address.is_name or address.relay:
        raise BadInput(f"cannot listen on {address}: give an ip4 or ip6 address of this machine")
    try:
        sock = _new_socket(address.host, share_port=share_port)
        owner.callback(_close_socket, sock)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # restart despite TIME_WAIT
        if address.kind == "ip6":
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind((address.host, address.port))
        sock.listen(512)
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {address}: {error.strerror}; choose another address or port"
        ) from None
    return sock


async def accept(listener: socket.socket, meters: Meters) -> TcpPipe:
    while True:
        await trio.lowlevel.wait_readable(listener.fileno())
        try:
            sock, (ip, port, *_) = listener.accept()
        except (BlockingIOError, ConnectionError):
            continue
        except OSError:  # out of file handles or memory, until some connection ends
            await trio.sleep(0.1)
        else:
            pipe = TcpPipe(sock, ip.partition("%")[0], port, meters)
            if meters.budget is not Budget.EXHAUSTED:
                return pipe
            pipe.close()


def reachable_at(listener: socket.socket) -> list[Address]:
    """A listener's addresses, public ones first. A wildcard expands to every interface."""
    bound, port, *_ = listener.getsockname()
    if not ip_address(bound).is_unspecified:
        return [Address.of_ip(bound, port)]
    ips = [
        entry.ip if isinstance(entry.ip, str) else entry.ip[0]
        for adapter in ifaddr.get_adapters()
        for entry in adapter.ips
        if entry.is_IPv6 == (":" in bound)
    ]
    usable = (ip for ip in ips if scope_of(ip) is not Scope.SPECIAL)
    return [Address.of_ip(ip, port) for ip in sorted(usable, key=scope_of)]


async def resolve(address: Address, told_by_ip: str | None) -> list[str]:
    """The IPs of `address` that we may dial. A name is looked up once, so it cannot rebind."""
    ips = [address.host]
    if address.is_name:
        family = _FAMILIES.get(address.kind[-1], socket.AF_UNSPEC)
        try:
            found = await trio.socket.getaddrinfo(address.host, None, family, socket.SOCK_STREAM)
        except OSError as error:
            raise Closed(f"the name does not resolve ({error.strerror})") from None
        ips = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    allowed = [ip for ip in ips if may_dial(ip, told_by_ip)]
    if not allowed:
        raise Closed(f"a peer at {told_by_ip} may not send us to {ips[0]}")
    return allowed[:MAX_IPS_PER_NAME]


async def connect(
    address: Address, told_by_ip: str | None, meters: Meters, *, from_port: int = 0
) -> TcpPipe:
    """Races the permitted IPs of `address`. Raises Closed with the reason."""
    if meters.budget is Budget.EXHAUSTED:
        raise Closed(SPENT)
    attempt = partial(_connect_ip, port=address.port, from_port=from_port, meters=meters)
    try:
        return await staggered(attempt, await resolve(address, told_by_ip), OSError, TcpPipe.close)
    except OSError as error:
        raise Closed(str(error.strerror).lower()) from None


async def _connect_ip(ip: str, port: int, from_port: int, meters: Meters) -> TcpPipe:
    sock = _new_socket(ip, share_port=bool(from_port))
    try:
        if from_port:
            sock.bind(("", from_port))
        with suppress(BlockingIOError):
            sock.connect((ip, port))
        await trio.lowlevel.wait_writable(sock.fileno())
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
    except BaseException:
        _close_socket(sock)
        raise
    return TcpPipe(sock, ip, port, meters)
