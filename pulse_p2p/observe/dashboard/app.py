"""The dashboard's routes. None of them changes anything, and none asks for a key."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pulse_p2p.api import asgi
from pulse_p2p.errors import PulseError, describe
from pulse_p2p.observe.dashboard.history import History
from pulse_p2p.observe.dashboard.overview import overview
from pulse_p2p.observe.health import Observer

# Trusted Types make the browser refuse to parse any string as HTML, whatever a script asks.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def serving_dashboard(home: Path, host: str, port: int) -> AbstractContextManager[str]:
    """Serve on a thread while the body runs. The body is given the URL."""
    return asgi.listening(dashboard_app(home, is_local=asgi.is_loopback(host)), host, port)


def dashboard_app(home: Path, *, is_local: bool = True) -> ASGIApp:
    observer = Observer(home)
    observer.summary()  # refuses a folder that has neither a run nor a node
    routes = [
        Route("/overview.json", _document(lambda: overview(observer))),
        Route("/history.json", _document(History(Observer(home)).points)),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    return _guarded(GZipMiddleware(Starlette(routes=routes), compresslevel=1), is_local)


def _document(make: Callable[[], object]) -> Callable[[Request], Response]:
    lock = threading.Lock()  # requests are answered on several threads, and a `Home` is for one

    def answer(_: Request) -> Response:
        try:
            with lock:
                return Response(msgspec.json.encode(make()), media_type="application/json")
        except (PulseError, OSError) as error:
            return JSONResponse({"error": describe(error)}, 503)

    return answer


def _guarded(app: ASGIApp, is_local: bool) -> ASGIApp:
    """Any website can point its own name at 127.0.0.1, so on loopback we answer to no other."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http" and is_local and not _names_loopback(Headers(scope=scope)):
            refusal = PlainTextResponse("Open this page as localhost or 127.0.0.1.\n", 403)
            await refusal(scope, receive, send_with_headers)
        else:
            await app(scope, receive, send_with_headers)

    return guarded


def _names_loopback(headers: Headers) -> bool:
    """Whether the Host header names loopback. Any port will do, since a tunnel may change it."""
    with suppress(ValueError):
        return asgi.is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
    return False
