"""Puts a gateway together, as the role of a node."""

import logging
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import trio

from pulse_p2p.api import asgi
from pulse_p2p.api.app import Api
from pulse_p2p.errors import PulseError, Unavailable
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node import status
from pulse_p2p.node.roles import NodeContext
from pulse_p2p.owner import grants
from pulse_p2p.rollouts.core.dispatcher import TICK_S
from pulse_p2p.rollouts.core.messages import WORK_PROTOCOL
from pulse_p2p.rollouts.gateway.relay import Check, Relay
from pulse_p2p.rollouts.gateway.settings import GatewaySettings
from pulse_p2p.store import work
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


def _verifying(settings: GatewaySettings) -> Callable[[Path], Check | None]:
    """Makes the check for a home, which may not exist yet. What is missing is refused at once."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise Unavailable("checks need torch and transformers: pip install 'pulse-p2p[torch]'")
    from pulse_p2p.model.loading import usable_device
    from pulse_p2p.rollouts.checks.verifier import Verifier

    device = usable_device(settings.device)
    return lambda home: Verifier(home, device, settings.max_lag).check


def _may_claim(node: NodeContext) -> bool:
    return not node.home.ledger.has_ended and node.home.publishing_key() is not None


class Gateway:
    """The port is bound from the start, so a client may connect before `run` answers."""

    max_inbound: int | None = 4096

    def __init__(self, settings: GatewaySettings, check: Check | None = None) -> None:
        self._settings, self._policy = settings, settings.policy
        self._check_on = _verifying(settings) if settings.check and not check else lambda _: check
        self._socket, url = asgi.bind(settings.host, settings.port)
        self.url = f"{url}/v1"
        self._section = status.Section("starting")
        if not settings.api_key and not asgi.is_loopback(settings.host):
            log.warning("anyone who can reach %s may use the volunteers; set an API key", self.url)

    def close(self) -> None:
        self._socket.close()

    async def run(self, node: NodeContext) -> None:
        settings = self._settings
        api = Api(settings.model_name, key=settings.api_key, max_requests=_MAX_REQUESTS)
        await trio.to_thread.run_sync(node.home.index.set, work.GATEWAY_URL(self.url))
        with status.reporting(node.home.path, "gateway", lambda: self._section):
            async with background_tasks() as nursery:
                check = self._check_on(node.home.path)
                api.backend = self.relay = Relay(
                    node, self._policy, check, nursery, named_only=settings.named_only
                )
                node.host.serve(WORK_PROTOCOL, self.relay.attend, max_per_peer=2)
                await self._claim(node)
                nursery.start_soon(asgi.serve, api.app, self._socket)
                nursery.start_soon(self._keep_current, node)
                try:
                    while True:
                        self.relay.tick()
                        self.relay.tally.write_if_due(self.relay.dispatcher.roster)
                        await trio.sleep(TICK_S)
                finally:
                    self.relay.tally.write(self.relay.dispatcher.roster)

    async def _claim(self, node: NodeContext) -> None:
        """A gateway on the publisher's home names itself, in place of any other."""
        if _may_claim(node):
            key, path = bytes(node.identity.verify_key), node.home.path
            await trio.to_thread.run_sync(lambda: grants.delegate(Home(path), key))
            node.read_home()
        elif obstacle := self.relay.obstacle:
            log.info("%s", obstacle)

    async def _keep_current(self, node: NodeContext) -> None:
        while True:
            if not node.directory.grant and _may_claim(node):  # it is a new key
                with suppress(PulseError):
                    await self._claim(node)
            node.give_notice()
            await self.relay.versions.read_limits()
            self._section = self._report()
            await trio.sleep(TICK_S)

    def _report(self) -> status.Section:
        counts, dispatcher = self.relay.counts, self.relay.dispatcher
        present, dropped = dispatcher.roster.present.values(), len(dispatcher.roster.dropped)
        running, waiting = dispatcher.running_count, dispatcher.waiting_count
        text = (
            f"{self.url}; {len(present):,} volunteers, {dropped:,} dropped; {running:,} requests "
            f"running, {waiting:,} waiting, {counts['replies']:,} answered"
        )
        figures = [
            status.Figure("volunteers", len(present), "Volunteers that are connected."),
            status.Figure(
                "slots", sum(v.slots for v in present), "Sequences they can run at once."
            ),
            status.Figure("dropped", dropped, "Volunteers that were dropped."),
            status.Figure("running", running, "Requests that volunteers are working on."),
            status.Figure("waiting", waiting, "Requests that wait for a volunteer or a check."),
            *(status.Figure(f"{name}_total", counts[name], _COUNTS[name]) for name in _COUNTS),
        ]
        obstacle = self.relay.obstacle
        return status.Section(text, figures, obstacle and f"{obstacle}.")
