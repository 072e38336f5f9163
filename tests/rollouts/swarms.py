"""A real gateway and real volunteers on loopback, with a backend that needs no model."""

import json

import httpx
import trio

from pulse_p2p.api.backend import Capacity, Piece, Start, Token, version_fields
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.rollouts.gateway.service import Gateway
from pulse_p2p.rollouts.gateway.settings import GatewaySettings
from pulse_p2p.rollouts.volunteer import Volunteer
from tests.node.swarms import start_member, until
from tests.runs import Run


def counting(prompt, count, choice=0):
    return [prompt[-1] + 100 * choice + n for n in range(1, count + 1)]


class Counter:
    """Counts on from the prompt's last token. `edit` may change each event before it is sent."""

    def __init__(self, manifest):
        self.manifest, self.jobs = manifest, []
        self.edit = lambda event: event
        self.stops_at = None  # a job waits for ever once a choice has this many tokens
        self.running, self.slots, self.precision = 0, 8, "full"

    def card(self):
        if not self.manifest:
            raise Unavailable("loading")
        return version_fields(self.manifest)

    def capacity(self):
        return Capacity(self.slots, precision=self.precision)

    async def run(self, job, send):
        self.jobs.append(job)
        if job.max_tokens > 1000:
            raise BadInput("the context is too short")
        given = job.resume or [[]] * job.n
        send(self.edit(Start.of(self.manifest, [job.prompt], self.precision)))
        self.running += 1
        try:
            for at in range(job.max_tokens):
                await (trio.sleep_forever() if at == self.stops_at else trio.lowlevel.checkpoint())
                finish = "length" if at + 1 == job.max_tokens else None
                ids = {
                    choice: counting(job.prompt, at + 1, choice)[-1]
                    for choice, made in enumerate(given)
                    if made is not None and len(made) <= at
                }
                if ids:
                    pieces = [
                        Piece(c, f" {n}", [Token(n, "", -1.0)], finish) for c, n in ids.items()
                    ]
                    send(self.edit(pieces))
        finally:
            self.running -= 1


class Checker:
    """Has `judge` give the verdict on each reply."""

    def __init__(self, judge):
        self.check = lambda replies: list(map(judge, replies))
        self.fit = self.follow = self.close = lambda *_: None


class Swarm:
    def __init__(self, nursery, root):
        self.nursery, self.root, self.run = nursery, root, Run(root)
        self.manifest = self.run.publish()

    async def open_gateway(self, name="publisher", invite=None, verifier=None, **options):
        settings = GatewaySettings(**{"check": 0} | options)
        self.gateway = Gateway(self.root / name, settings, verifier and Checker(verifier))
        self.hub = await start_member(self.nursery, self.root, name, invite, role=self.gateway)
        self.invite = invite or self.hub.invite
        await until(lambda: hasattr(self.gateway, "backend"))
        return self.hub

    @property
    def present(self):
        return self.gateway.backend.dispatcher.roster.present

    async def add(self, name, slots=8, backend=None, *, wait=True, **settings):
        backend = backend or Counter(self.manifest)
        role, backend.slots = Volunteer(lambda: backend), slots
        member = await start_member(
            self.nursery, self.root, name, self.invite, role=role, **{"listen": ()} | settings
        )
        member.backend, member.role, member.id = backend, role, member.node.host.peer_id
        if wait:
            await until(lambda: member.id in self.present and self.present[member.id].serves)
        return member

    def client(self):
        return httpx.AsyncClient(
            base_url=self.gateway.url, timeout=60, trust_env=False, verify=False
        )

    async def post(self, route="/completions", **fields):
        async with self.client() as client:
            return await client.post(route, json=_request(fields))

    async def ask(self, **fields):
        reply = await self.post(**fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def stream(self, chunks, **fields):
        """Add a stream's chunks to a list as they come."""
        body = _request(fields | {"stream": True})
        async with (
            self.client() as client,
            client.stream("POST", "/completions", json=body) as reply,
        ):
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    chunks.append(json.loads(line[6:]))
        return chunks

    async def volunteers(self):
        async with self.client() as client:
            rows = (await client.get("/volunteers")).json()["volunteers"]
        return {row["worker"]: row for row in rows}

    def evidence(self, member):
        path = self.hub.path / "evidence" / f"{member.id}.json"
        return json.loads(path.read_text()) if path.exists() else None


def _request(fields):
    return {"prompt": [1], "max_tokens": 6, "return_token_ids": True} | fields


def ids_of(chunks, choice=0):
    parts = (part for chunk in chunks for part in chunk["choices"] if part["index"] == choice)
    return [each for part in parts for each in part["token_ids"]]
