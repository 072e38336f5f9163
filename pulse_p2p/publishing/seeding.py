"""A publisher's home, and the node that seeds it: ours, or one that was already running."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.node import status
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.roles import Role
from pulse_p2p.node.settings import Settings
from pulse_p2p.owner import signing
from pulse_p2p.protocols.records.addresses import parse_address
from pulse_p2p.store import state, work
from pulse_p2p.store.home import Home

_POLL_S = 0.1


class Seeder:
    def __init__(self, path: Path, bootstrap: tuple[str, ...], *, private: bool) -> None:
        self.path = path.resolve()  # a trainer may change its working folder
        self._node: BackgroundNode | None = None
        self._gateway_url: str | None = None
        self.gateway_key: str | None = None
        addresses = [str(parse_address(address, need_peer=True)) for address in bootstrap]
        home = Home(path) if Home.has_run(path) else Home.create(path, addresses, private=private)
        if private and not home.secret():
            raise BadInput(f"the run in {path} is public; name another home for a private one")
        signing.check_not_ended(home)
        home.signer()
        if addresses:
            home.index.set(state.BOOTSTRAP(addresses))

    def start(
        self,
        listen: tuple[str, ...] | None,
        announce: tuple[str, ...],
        gateway: Mapping[str, Any] | None = None,
        *,
        yields: bool | None = None,
    ) -> None:
        """The home remembers `yields`, and None keeps what it has."""
        if status.is_running(self.path):
            if gateway is not None and (gateway or not self.gateway_url()):
                raise BadInput(
                    f"a node is running on {self.path}, so this Publisher cannot start a gateway; "
                    "stop that node, or run `pulse-p2p gateway` in its place"
                )
            if yields not in (None, Home(self.path).index.get(state.YIELDS)):
                raise BadInput(
                    f"a node is running on {self.path}, so yields={yields} would have no effect; "
                    f"start that node again with {'--yield' if yields else '--no-yield'}"
                )
            return
        with ExitStack() as undo:
            role: Role | None = None
            if gateway is not None:
                from pulse_p2p.rollouts.gateway.service import Gateway
                from pulse_p2p.rollouts.gateway.settings import GatewaySettings

                role = service = Gateway(self.path, GatewaySettings.of(gateway))
                undo.callback(service.close)
                self._gateway_url, self.gateway_key = service.url, gateway.get("api_key")
            remember = [] if yields is None else [state.YIELDS(yields)]
            settings = Settings(listen=listen, announce=announce, role=role, remember=remember)
            self._node = BackgroundNode(self.path, settings)
            undo.pop_all()

    def gateway_url(self) -> str | None:
        if self._gateway_url or "gateway" not in status.sections(self.path):
            return self._gateway_url
        return Home(self.path).index.get(work.GATEWAY_URL)

    def invite(self) -> str:
        home = Home(self.path)
        invite = home.invite(home.index.get(state.ADDRESSES))
        if not invite.addresses:
            raise Unavailable(f"{self.path} has no address to give yet; start a node on it first")
        return invite.encode()

    def check(self) -> None:
        if self._node:
            self._node.check()

    def wait_for_peers(self, version: int, count: int, timeout_s: float | None) -> None:
        """Count the neighbours and fleet reports that claim the version. None is verified."""
        started = time.monotonic()
        while (holders := self._holders(version)) < count:
            self.check()
            if not status.is_running(self.path):
                raise Unavailable(
                    f"version {version} is stored, but no node is seeding {self.path}"
                )
            if timeout_s is not None and time.monotonic() - started >= timeout_s:
                raise Unavailable(
                    f"version {version} is stored, but after {timeout_s:g} s "
                    f"only {holders} of {count} peers hold it"
                )
            time.sleep(_POLL_S)

    def close(self) -> None:
        if self._node:
            self._node.close()

    def _holders(self, version: int) -> int:
        peers = status.known_peers(self.path)
        return sum(peer.held is not None and peer.held >= version for peer in peers)
