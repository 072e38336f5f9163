"""Middleware that asks for the node's key.

vLLM's own key leaves out its development routes, and those can load any weights. Loopback alone is
no guard, since other users of the machine can reach it, and so can a page in a browser.
"""

import hmac
import os
from typing import ClassVar

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pulse_p2p.engines.plugins import KEY_VARIABLE


class Guard:
    """Keeps the whole engine for the node."""

    OPEN: ClassVar[tuple[str, ...]] = ()  # the paths that need no key, by how they start

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._wanted = app, f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = JSONResponse({"error": "this route needs the node's --engine-key"}, 401)
        await (self._app if self._admits(scope) else refusal)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["type"] == "lifespan" or scope["path"].startswith(self.OPEN):
            return True
        given = Headers(scope=scope).get("authorization", "")
        return hmac.compare_digest(given.encode("latin-1"), self._wanted)


class SharedGuard(Guard):
    """Lets the machine's other programs generate."""

    OPEN = "/v1/", "/tokenize", "/detokenize", "/health", "/metrics", "/version"
