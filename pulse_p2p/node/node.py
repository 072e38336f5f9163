"""A running node: the core, and the parts that carry out its actions."""

import logging
import math
import random
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import trio
from nacl.signing import SigningKey

from pulse_p2p.errors import PulseError, Unavailable, describe
from pulse_p2p.net.host import Host, open_host
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node import status
from pulse_p2p.node.drafts import Drafts
from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.links import Links
from pulse_p2p.node.mirror import Mirrors
from pulse_p2p.node.reporting import Reporter
from pulse_p2p.node.roles import NodeContext
from pulse_p2p.node.settings import Settings
from pulse_p2p.node.storage import Storage
from pulse_p2p.node.threads import in_thread
from pulse_p2p.node.traffic import Traffic
from pulse_p2p.protocols.core import Config, Core, events
from pulse_p2p.protocols.records.addresses import parse_address
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.store import state
from pulse_p2p.store.home import IDENTITY_KEY, Home, open_index
from pulse_p2p.store.index import Index
from pulse_p2p.store.keys import ensure_key
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.snapshot import hash_blocks

log = logging.getLogger(__name__)

_POLL_S, _PUBLISHER_POLL_S = 0.25, 0.02  # for other processes' writes to the home
_CONDITIONS_S = 0.5  # for what changes without a write: addresses, the clock and free space
_REMEMBER_S = 30.0
_ENOUGH_REMEMBERED = 8

Emit = Callable[..., None]
"""Takes an event's name, and its facts as keywords. Called on the node's thread."""


class Node:
    """Made by `open_node`."""

    def __init__(
        self, path: Path, index: Index, settings: Settings, host: Host, traffic: Traffic, emit: Emit
    ) -> None:
        self.path, self.settings, self.host, self.traffic = path, settings, host, traffic
        self.home = Home(path) if Home.has_run(path) else None
        self.port = next(iter(_ports(host)), None)
        self.mirrors: Mirrors | None = None
        self._index, self._emit = index, emit
        self._remembered: list[state.Change] = []

    @property
    def addresses(self) -> tuple[str, ...]:
        return self.core.peers.addresses

    def keep_link(self, peer_id: str, keep: bool) -> None:
        """While a link is kept, it is never closed to make room for others."""
        self.driver.tell(events.KeepLink(peer_id, keep))

    async def start(self, nursery: trio.Nursery) -> None:
        home, settings = self.home, self.settings
        checkpoint = Checkpoint(settings.have) if settings.have else None
        table = await in_thread(partial(hash_blocks, checkpoint)) if checkpoint else None
        config = self._config(table.weights_id if table else None)
        self.core = Core(config, home, random.Random(), trio.current_time())
        driver = self.driver = TrioDriver(self.core, nursery)
        storage = Storage(driver, home, checkpoint) if home else None
        links = Links(driver, self.host, storage)
        tasks = [driver.keep_time, links.accept_forever, self._watch, self._keep_remembering]
        tasks.append(partial(self.traffic.run, lambda _: self._tell_conditions()))
        if storage:
            tasks.append(Drafts(driver, storage).watch)
            self.mirrors = Mirrors(settings.mirrors, driver, storage, self.traffic)
            tasks.append(self.mirrors.run)
        if home:
            context = NodeContext(
                self.host, home, self.traffic, lambda: self.addresses, self.keep_link
            )
            tasks.append(partial(context.run, settings.role))
        parts = self.core, self.host, self.port, self.traffic, self.mirrors
        self.reporter = Reporter(self.path, home, settings, *parts)
        tasks.append(self.reporter.run)
        await links.subscribe()
        emitters: dict[type, Callable[[Any], None]] = {
            events.Held: self._held,
            events.Ended: lambda ended: self._emit("ended", version=ended.version),
            events.Finished: lambda _: self._emit("finished"),
        }
        early: list[events.Action] = []  # `ready` must be the first event
        driver.performers |= dict.fromkeys(emitters, early.append)
        driver.performers[events.Warn] = lambda warning: log.warning("%s", warning.text)
        self._tell_conditions()
        await self.remember()
        await self.reporter.start()
        self._announce_ready()
        driver.performers |= emitters
        for action in early:
            emitters[type(action)](action)
        for task in tasks:
            nursery.start_soon(task)

    async def remember(self) -> None:
        """Store what the next start should know."""
        contacts = self.core.contacts.remembered()
        changes = [state.ADDRESSES(list(self.addresses)), state.PEERS(contacts)]
        if changes != self._remembered:
            with suppress(PulseError):  # a full disk, which shows in the status by other means
                await in_thread(lambda: self._index.set(*changes))
                self._remembered = changes

    def _config(self, checkpoint_id: bytes | None) -> Config:
        home, settings = self.home, self.settings
        seeds = map(self._index.get, (state.TICKET, state.COMMON_TICKET))
        return Config(
            identity=SigningKey(ensure_key(self.path / IDENTITY_KEY)),
            software=version("pulse-p2p"),
            port=self.port,
            bootstrap=settings.bootstrap,
            upload=settings.upload,
            yields=settings.yields,
            max_up_bytes_per_s=settings.max_up_bytes_per_s,
            max_down_bytes_per_s=settings.max_down_bytes_per_s,
            every=settings.every,
            report=settings.report,
            name=settings.name,
            exit_at_end=settings.exit_at_end,
            private=self._index.get(state.PRIVATE),
            tickets=[SigningKey(seed) for seed in seeds if seed],
            named=self._index.get(state.BOOTSTRAP),
            remembered=self._index.get(state.PEERS),
            checkpoint_id=checkpoint_id,
            origin=settings.origin,
            items_on_disk=_items_on_disk(home) if home else (),
        )

    def _tell_conditions(self) -> None:
        home, index = self.home, self._index
        try:
            if home:
                home.refresh()
            conditions = events.Conditions(
                addresses=tuple(self.host.addresses),
                unix_s=time.time(),
                free_bytes=shutil.disk_usage(self.path).free,
                budget_is_spent=self.traffic.budget_is_spent,
                budget_bytes_per_s=self.traffic.budget_bytes_per_s(),
                cap_share=self.traffic.down.sample() / (self.traffic.down.cap or math.inf),
                publishing_key=home.publishing_key() if home else None,
                keep_all=index.get(state.KEEP_ALL),
                max_disk=index.get(state.MAX_DISK),
                wants_weights=self.settings.wants_weights(),
                served=index.get(state.SERVED),
                trouble=self.reporter.trouble,
            )
        except (PulseError, OSError) as error:
            self.driver.tell(events.StoreFailed(describe(error)))
        else:
            self.driver.tell(conditions)

    async def _watch(self) -> None:
        """A version that another process publishes reaches the core as any other change does."""
        told_of, tell_at = None, 0.0
        while True:
            await trio.sleep(_PUBLISHER_POLL_S if self.core.conditions.publishing_key else _POLL_S)
            generation = None
            with suppress(PulseError):
                generation = self._index.generation
            if generation != told_of or trio.current_time() >= tell_at:
                told_of, tell_at = generation, trio.current_time() + _CONDITIONS_S
                self._tell_conditions()

    async def _keep_remembering(self) -> None:
        saved, remember_at = None, 0.0
        while True:
            await trio.sleep(_CONDITIONS_S)
            now = trio.current_time()
            # New peers are worth a write at once while there are few, as a kill may come soon.
            news = self.addresses, min(len(self.core.contacts.remembered()), _ENOUGH_REMEMBERED)
            if news != saved or now >= remember_at:
                saved, remember_at = news, now + _REMEMBER_S
                await self.remember()

    def _announce_ready(self) -> None:
        addresses = list(self.addresses)
        facts: dict[str, object] = {"peer_id": self.host.peer_id, "addresses": addresses}
        if self.home:
            facts["run"] = self.home.run.hex()
            if not self.home.secret():
                facts["invite"] = self.home.invite(addresses).encode()
        self._emit("ready", **facts)

    def _held(self, action: events.Held) -> None:
        held = action.manifest
        self._emit("held", version=held.version, step=held.step, weights_id=held.weights_id.hex())


@asynccontextmanager
async def open_node(
    path: Path, settings: Settings, emit: Emit, invite: Invite | None = None
) -> AsyncIterator[Node]:
    """Run a node on the home `path`, joining `invite` if one is given, while the body runs."""
    for address in (*(settings.listen or ()), *settings.announce):
        parse_address(address)
    if invite:
        for address in invite.addresses:
            parse_address(address, need_peer=True)
    elif not settings.bootstrap:
        Home(path)  # refuses a folder without a run, before anything is made in it
    index = open_index(path)
    async with AsyncExitStack() as stack:
        stack.enter_context(status.claim(path))
        secret = Home(path).secret() if Home.has_run(path) else invite.secret if invite else None
        settings = settings.resolve(index)
        traffic = Traffic(index)
        host = await _listen(stack, path, index, settings, secret, traffic)
        if invite:
            Home.join(path, invite)
        index.set(state.SERVED(None), state.SERVING_ERROR(None), state.EVERY(settings.every))
        node = Node(path, index, settings, host, traffic, emit)
        await node.start(await stack.enter_async_context(background_tasks()))
        try:
            yield node
        finally:
            with trio.CancelScope(shield=True):
                await node.remember()


async def _listen(
    stack: AsyncExitStack,
    path: Path,
    index: Index,
    settings: Settings,
    secret: bytes | None,
    traffic: Traffic,
) -> Host:
    async def start(*listen: str) -> Host:
        seed = ensure_key(path / IDENTITY_KEY)
        return await stack.enter_async_context(
            open_host(
                seed,
                listen,
                secret=secret,
                announce=settings.announce,
                relay=settings.bootstrap,
                meters=traffic.meters,
                max_inbound=settings.role.max_inbound if settings.role else None,
            )
        )

    if settings.listen is not None:
        return await start(*settings.listen)
    # The same port at every start keeps invites and forwarded ports working.
    try:
        host = await start(f"/ip4/0.0.0.0/tcp/{index.get(state.PORT)}")
    except Unavailable as error:
        raise Unavailable(f"{error} (this home's usual port; --listen names another)") from None
    index.set(state.PORT(_ports(host)[-1]))
    return host


def _ports(host: Host) -> list[int]:
    """The announced ports, and then those that we listen on."""
    return [address.port for address in map(parse_address, host.addresses) if not address.relay]


def _items_on_disk(home: Home) -> set[bytes]:
    """The core asks only about bases and unfinished items, so a long history costs no lookups."""
    items = home.items_of(home.ledger.line.values()) - home.complete
    items.update(base.blocks_item for base in home.bases())
    return {item for item in items if home.item_path(item).exists()}
