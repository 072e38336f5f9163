"""Puts a gateway together, as the role of a node."""

import logging
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import trio

from pulse_p2p.api import asgi
from pulse_p2p.api.app import Api
from pulse_p2p.common.releases import require_supported
from pulse_p2p.errors import PulseError, Unavailable
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node import status
from pulse_p2p.node.roles import NodeContext
from pulse_p2p.owner import grants
from pulse_p2p.rollouts.checks.process import VerifierProcess
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.dispatcher import TICK_S
from pulse_p2p.rollouts.core.messages import WORK_PROTOCOL
from pulse_p2p.rollouts.gateway.backend import GatewayBackend
from pulse_p2p.rollouts.gateway.checking import Checker
from pulse_p2p.rollouts.gateway.routes import add_routes
from pulse_p2p.rollouts.gateway.settings import GatewaySettings
from pulse_p2p.rollouts.gateway.tally import Tally
from pulse_p2p.store import retention, work
from pulse_p2p.store.home import Home

log = logging.getLogger(__name__)

_MAX_REQUESTS = 1 << 16  # at once, running or not; the dispatcher bounds those that wait
_COUNTS = {
    "replies": "Requests answered.",
    "checked": "Replies that passed a spot check.",
    "refused": "Requests that were bad, or that no volunteer took.",
    "jobs": "Attempts at requests; more than the requests, if some had to move.",
    "tokens": "Tokens received from volunteers.",
}


def _verifier(home: Path, settings: GatewaySettings) -> Checker | None:
    """Refuses at once if this machine cannot check replies. The home need not exist yet."""
    if not settings.check:
        return None
    if not (find_spec("torch") and find_spec("transformers")):
        raise Unavailable(
            "checking replies needs torch and transformers: pip install 'pulse-p2p[torch]', "
            "or take volunteers at their word with --check 0"
        )
    require_supported("transformers")
    verifier = VerifierProcess(home, settings.devices, settings.max_lag)
    with ExitStack() as undo:
        undo.callback(verifier.close)
        if Home.has_run(home) and (head := Home(home).ledger.head):
            verifier.fit(head.model_bytes)
        undo.pop_all()
    return verifier


def _may_claim(node: NodeContext) -> bool:
    return not node.home.ledger.has_ended and node.home.publishing_key() is not None


class Gateway:
    """The port is bound from the start, so a client may connect before `run` answers."""

    max_inbound: int | None = 4096

    def __init__(
        self, home: Path, settings: GatewaySettings, checker: Checker | None = None
    ) -> None:
        self._settings, self._policy = settings, settings.policy
        self._socket, url = asgi.bind(settings.host, settings.port)
        try:
            self._checker = checker or _verifier(home, settings)
        except BaseException:
            self._socket.close()
            raise
        self.url = f"{url}/v1"
        if not settings.api_key and not asgi.is_loopback(settings.host):
            log.warning("anyone who can reach %s may use the volunteers; set an API key", self.url)

    def close(self) -> None:
        self._socket.close()
        if self._checker:
            self._checker.close()

    async def run(self, node: NodeContext) -> None:
        settings, path = self._settings, node.home.path
        api = Api(settings.model_name, key=settings.api_key, max_requests=_MAX_REQUESTS)
        await trio.to_thread.run_sync(node.home.index.set, work.GATEWAY_URL(self.url))
        tally = await trio.to_thread.run_sync(Tally, path)
        api.backend = self.backend = GatewayBackend(node, self._policy, self._checker, tally)
        add_routes(api, backend := self.backend, self._policy.precision)
        backend.look_at_run()
        async with background_tasks() as nursery:
            node.host.serve(WORK_PROTOCOL, backend.sessions.attend, max_per_peer=2)
            nursery.start_soon(tally.keep_saving, backend.dispatcher.roster, backend.handle)
            await self._claim(node)
            nursery.start_soon(status.keep_reporting, path, "gateway", self._section)
            nursery.start_soon(asgi.serve, api.app, self._socket)
            nursery.start_soon(self._keep_current, node)
            if backend.checking:
                nursery.start_soon(backend.checking.run)
                nursery.start_soon(self._keep_holding, node)
            while True:
                backend.look_at_run()
                backend.handle(events.Tick())
                await trio.sleep(TICK_S)

    async def _claim(self, node: NodeContext) -> None:
        """A gateway on the publisher's home names itself, in place of any other."""
        if _may_claim(node):
            key, path = bytes(node.identity.verify_key), node.home.path
            await trio.to_thread.run_sync(lambda: grants.delegate(Home(path), key))
            node.read_home()
        elif obstacle := self.backend.obstacle:
            log.info("%s", obstacle)

    async def _keep_current(self, node: NodeContext) -> None:
        logged = None
        while True:
            if not node.directory.grant and _may_claim(node):  # it is a new key
                with suppress(PulseError):
                    await self._claim(node)
            node.give_notice(self._policy.precision, self._policy.named_only)
            await self.backend.versions.read_limits()
            if (trouble := self._trouble) and trouble != logged:
                log.warning("%s", trouble)
            logged = trouble
            await trio.sleep(TICK_S)

    async def _keep_holding(self, node: NodeContext) -> None:
        """Keeps the home from pruning the versions that checks still need."""
        held, renew_at = None, 0.0
        while True:
            needed, now = self.backend.dispatcher.oldest_needed, trio.current_time()
            if needed != held or now >= renew_at:
                with suppress(PulseError):  # a full disk
                    await trio.to_thread.run_sync(retention.hold, node.home, needed)
                    held, renew_at = needed, now + retention.HOLD_S / 2
            await trio.sleep(TICK_S)

    @property
    def _trouble(self) -> str | None:
        backend = self.backend
        cannot_load = backend.checking and backend.checking.trouble
        return cannot_load or backend.dispatcher.accusing.trouble or backend.tally.trouble

    def _section(self) -> status.Section:
        dispatcher, counts = self.backend.dispatcher, self.backend.dispatcher.counts
        present = [v for v in dispatcher.roster.present.values() if not v.bar]
        dropped, slots = len(dispatcher.roster.dropped), sum(v.slots for v in present)
        running, waiting = dispatcher.board.running_count, dispatcher.waiting_count
        checked = f"{counts['checked']:,} checked" if self._checker else "checks are off"
        text = (
            f"{self.url}; {len(present):,} volunteers, {dropped:,} dropped; {running:,} requests "
            f"running, {waiting:,} waiting, {counts['replies']:,} answered, {checked}"
        )
        figures = [
            status.Figure("volunteers", len(present), "Volunteers that are connected."),
            status.Figure("slots", slots, "Choices that they can generate at once."),
            status.Figure("dropped", dropped, "Volunteers that were dropped."),
            status.Figure("running", running, "Requests that volunteers are working on."),
            status.Figure("waiting", waiting, "Requests that wait for a volunteer or a check."),
            *(status.Figure(f"{name}_total", counts[name], _COUNTS[name]) for name in _COUNTS),
        ]
        trouble = self.backend.obstacle or self._trouble
        return status.Section(text, figures, trouble and f"{trouble}.", is_waiting=not slots)
