import httpx
import pytest
from starlette.responses import Response

from pulse_p2p.engines.plugins import KEY_VARIABLE
from pulse_p2p.engines.plugins.guard import Guard, SharedGuard


@pytest.mark.parametrize(("kind", "for_clients"), [(Guard, 401), (SharedGuard, 200)])
async def test_only_the_nodes_key_opens_the_development_routes(monkeypatch, kind, for_clients):
    async def status(path, **headers):
        return (await client.post(path, headers=headers)).status_code

    monkeypatch.setenv(KEY_VARIABLE, "key")
    transport = httpx.ASGITransport(kind(Response()))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        assert await status("/collective_rpc") == await status("/a_later_route") == 401
        assert await status("/collective_rpc", authorization=b"Bearer k\xe9y") == 401
        assert await status("/collective_rpc", authorization="Bearer key") == 200
        assert await status("/v1/completions") == for_clients
