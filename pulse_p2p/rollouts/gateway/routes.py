"""The routes that only a gateway has: the trainer's rewards, and the list of volunteers."""

import statistics
from functools import partial
from typing import Annotated

import msgspec

from pulse_p2p.api.app import Api
from pulse_p2p.api.backend import Json
from pulse_p2p.api.requests import MAX_CHOICES
from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.gateway.backend import GatewayBackend
from pulse_p2p.weights.precision import Precision

_Value = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]  # so that a sum cannot overflow


class _Reward(msgspec.Struct):
    id: str
    values: Annotated[list[_Value | None], msgspec.Meta(min_length=1, max_length=MAX_CHOICES)]


class _Rewards(msgspec.Struct):
    rewards: list[_Reward]


def add_routes(api: Api, backend: GatewayBackend, precision: Precision) -> None:
    api.add_route("POST", "/v1/rewards", partial(_take_rewards, backend))
    api.add_route("GET", "/v1/volunteers", partial(_list_volunteers, backend, precision))


async def _take_rewards(backend: GatewayBackend, body: bytes) -> Json:
    """An id that we do not know is passed over, since it may be from before a restart."""
    try:
        rewards = msgspec.json.decode(body, type=_Rewards).rewards
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"bad rewards: {error}") from None
    for reward in rewards:
        if values := [value for value in reward.values if value is not None]:
            backend.handle(events.Rewarded(reward.id, statistics.fmean(values)))
    return {"received": len(rewards)}


async def _list_volunteers(backend: GatewayBackend, precision: Precision, _: bytes) -> Json:
    suspects, dispatcher = await backend.tally.suspects(), backend.dispatcher
    backend.look_at_run()
    rows = []
    for entry in backend.tally.entries(dispatcher.roster):
        present = dispatcher.roster.present.get(id_ := entry.peer_id)
        rows.append(
            {
                "worker": id_,
                "name": dispatcher.run.name_of(id_),
                "state": entry.state,
                "reason": entry.fault or (present and present.bar),
                "version": present and present.version,
                "precision": present and present.serves and present.precision,
                "slots": present.slots if present else 0,
                "running": present.used_slots if present else 0,
                "replies": entry.replies,
                "tokens": entry.tokens,
                "suspect": suspects.get(id_, []) if entry.fault else [],
            }
        )
    version = dispatcher.run.head if dispatcher.run.line else None
    waiting = dispatcher.waiting_count
    return {"volunteers": rows, "version": version, "waiting": waiting, "precision": precision}
