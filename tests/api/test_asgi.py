import socket

import httpx
from starlette.applications import Starlette

from pulse_p2p.api import asgi


def test_the_usual_port_is_used_unless_it_is_taken(monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(asgi, "USUAL_PORT", port := taken.getsockname()[1])
        with asgi.listening(Starlette(), "127.0.0.1", None) as url:
            assert httpx.URL(url).port != port and url in caplog.text
            assert httpx.get(url, trust_env=False).status_code == 404
    with asgi.listening(Starlette(), "127.0.0.1", None) as url:
        assert httpx.URL(url).port == port
