"""Stands in for `Rollouts` and its HTTP, so that the client's real `Batches` paces a forecast."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import simpy

from pulse_p2p.api.backend import Start
from pulse_p2p.rollouts.client.groups import Group, Rollout
from pulse_p2p.rollouts.client.pace import oldest_to_start_on
from pulse_p2p.rollouts.client.tally import Loss, Provenance, Tally
from pulse_p2p.sim.gateway import Process, Reply, SimGateway

_RETRY_S = 1.0


class SimClient:
    """Tokens are simulated ones."""

    def __init__(self, gateway: SimGateway, max_staleness: int, **fields: Any) -> None:
        self.max_staleness, self.tally = max_staleness, Tally()
        self.stale_tokens: list[int] = []  # of each group that was thrown away
        self._gateway, self._fields = gateway, fields

    @property
    def version(self) -> int:
        return self._gateway.head

    def start(self, row: Any) -> Future[Group]:
        self._gateway.env.process(self._fetch(future := Future[Group]()))
        return future

    def _fetch(self, future: Future[Group]) -> Process:
        oldest = oldest_to_start_on(self.version, self.max_staleness)
        while True:
            yield (ended := self._gateway.ask(min_version=oldest, **self._fields))
            if not (reply := _value(ended)).error:
                return future.set_result(_group_of(reply))
            yield self._gateway.env.timeout(_RETRY_S)

    def look(self) -> Future[None]:
        (done := Future[None]()).set_result(None)
        return done

    def has_room(self, batch_size: int) -> bool:
        return (
            bool(self._gateway.volunteers) and self._gateway.dispatcher.waiting_count < batch_size
        )

    def fields_of(self, row: Any) -> Mapping[str, Any]:
        return self._fields

    def why_unfit(self, made: Provenance, *, may_be_stale: bool = False) -> Loss | None:
        if self.version - made.version <= self.max_staleness:
            return None
        self.stale_tokens.append(Counter(made.tokens_by_version).total())
        return "dropped_stale"


def _value(ended: simpy.Event) -> Reply:
    assert isinstance(ended.value, Reply)
    return ended.value


def _group_of(reply: Reply) -> Group:
    """Only the versions matter, so all the choices' tokens are given as one rollout's."""
    starts, versions = [], list[int]()
    for event in reply.events:
        if isinstance(event, Start):
            starts.append(event)
        else:
            versions += [starts[-1].version] * sum(len(piece.tokens) for piece in event)
    first, last = starts[0], starts[-1]
    made_by = {"worker": last.fields["worker"], "checked": last.fields["checked"]}
    rollout = Rollout(
        text="", tokens=[], logprobs=[], versions=versions, finish_reason="stop", **made_by
    )
    return Group(
        rollouts=[rollout],
        prompt_tokens=[],
        id=reply.request,
        first_version=first.version,
        version=last.version,
        weights_id=first.weights_id.hex(),
        precision="full",
    )
