"""Runs an ASGI app on Hypercorn: in the caller's trio loop, or on a thread of its own."""

import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import hypercorn.trio
from starlette.types import ASGIApp

from pulse_p2p.errors import Unavailable, describe
from pulse_p2p.node.threads import TaskStatus, TrioThread

log = logging.getLogger(__name__)

USUAL_PORT = 8000
_UNREAD_TIMEOUT_MS = 60_000


def bind(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and its URL, such as `http://[::1]:8000`. Port 0 picks a free one."""
    is_v6 = ":" in host
    try:
        bound = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET
        )
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot serve on {host} port {port}: {describe(error)}") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Hypercorn cannot cancel a send that is never read
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_MS)
    return bound, f"http://{f'[{host}]' if is_v6 else host}:{bound.getsockname()[1]}"


async def serve(app: ASGIApp, bound: socket.socket) -> None:
    """Answer on a socket from `bind` until cancelled, and then close it."""
    config = hypercorn.Config()
    config.bind, config.errorlog = [f"fd://{bound.detach()}"], logging.getLogger("hypercorn")
    config.include_server_header = False
    # httpx keeps an idle connection for 5 s. If we closed it then, its next request could be lost.
    config.keep_alive_timeout = 75
    config.backlog = 4096  # a trainer opens a connection for every prompt at once
    await hypercorn.trio.serve(app, config)  # type: ignore[arg-type]


@contextmanager
def listening(app: ASGIApp, host: str, port: int | None) -> Iterator[str]:
    """Serve on a thread while the body runs. The body is given the URL.

    With no port, this takes the usual one, or a free one if another program has that.
    """
    try:
        bound, url = bind(host, USUAL_PORT if port is None else port)
    except Unavailable:
        if port is not None:
            raise
        bound, url = bind(host, 0)
        log.warning("port %d is taken, so the API is at %s", USUAL_PORT, url)

    async def run(task_status: TaskStatus) -> None:
        task_status.started()
        await serve(app, bound)

    with closing(TrioThread(run, url)) as thread:
        yield url
    thread.check()


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
