"""The whole swarm as one rollout replica with no GPU, and the client that agent loops call."""

import asyncio
from typing import Any

from cachetools import LRUCache
from verl.utils import normalize_token_ids
from verl.utils.rollout_trace import rollout_trace_op
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.client import Overlong
from pulse_p2p.trainers.verl import NAME

NOTES = "pulse_notes"  # among a trajectory's `extra_fields`
_MAX_EPISODES = 1 << 16  # in one of verl's agent processes, which never says that one has ended


class SwarmReplica(RolloutReplica):  # type: ignore[misc]
    """Its list of `servers` stays empty, so verl's calls to abort, sleep and wake do nothing.

    That is what we want: a rollout goes on across a new version, and is not read again.
    """

    async def launch_servers(self, actor: Any, *arguments: Any) -> None:
        """`actor` is verl's group of training workers, and `arguments` go to their engines."""
        call = "start", self.model_config, *arguments
        starts = actor.execute_checkpoint_engine(*([each] * actor.world_size for each in call))
        self._server_handle, *_ = await asyncio.gather(*starts)
        self.workers = [self._server_handle]


class SwarmClient(LLMServerClient):  # type: ignore[misc]
    """verl's own client hides from a replica which turns belong to one episode."""

    def __init__(self, config: Any, server: Any) -> None:
        super().__init__(config)
        self._server = server
        self._episodes = LRUCache[str, dict[str, Any]](_MAX_EPISODES)  # their `extra_fields`

    @rollout_trace_op  # type: ignore[untyped-decorator]
    async def generate(
        self, request_id: str, *, prompt_ids: Any, sampling_params: dict[str, Any], **others: Any
    ) -> Any:
        if any(others.get(f"{kind}_data") for kind in ("image", "video", "audio")):
            error = BadInput("volunteers cannot be sent images, video or sound; use text alone")
            await self._server.fail.remote(error)
            raise error
        prompt_ids = normalize_token_ids(prompt_ids)
        fields = self._fields(sampling_params, len(prompt_ids)) | {"session_id": request_id}
        turn = await self._server.generate.remote(prompt_ids, fields)
        earlier = self._episodes.get(request_id)
        if turn is None and earlier is None:  # verl replaces the prompt
            raise Overlong(f"a prompt of {len(prompt_ids)} tokens leaves no room for a reply")
        if turn is None:  # an empty reply ends the episode, whose earlier turns are still learnt
            return TokenOutput(token_ids=[], stop_reason="completed", extra_fields=earlier)
        # verl's tool loop keeps only its first turn's `extra_fields`, so all turns share one list.
        extras = earlier or {NOTES: [], "min_global_steps": turn.first_step}
        extras[NOTES].append(turn.note)
        extras["global_steps"] = extras["max_global_steps"] = turn.last_step
        self._episodes[request_id] = extras
        return TokenOutput(
            token_ids=turn.rollout.tokens,
            log_probs=turn.rollout.logprobs,
            routed_experts=turn.rollout.routed_experts,
            stop_reason="completed",
            extra_fields=extras,
        )

    def _fields(self, sampling: dict[str, Any], prompt_length: int) -> dict[str, Any]:
        """With the defaults that verl gives vLLM. The gateway refuses a field that it lacks."""
        config, fields = self.config.actor_rollout_ref.rollout, dict(sampling)
        fields.pop("logprobs", None)  # they always come
        room = config.prompt_length + config.response_length - prompt_length
        limit = fields.pop("max_new_tokens", min(config.response_length, room))
        limit = fields.pop("max_tokens", limit)
        if config.max_model_len:
            limit = min(limit, config.max_model_len - prompt_length)
        return {
            "max_tokens": max(limit, 1),
            "ignore_eos": config.ignore_eos,
            "logprobs_mode": config.logprobs_mode,
            "return_routed_experts": config.enable_rollout_routing_replay or None,
            **fields,
        }


RolloutReplicaRegistry.register(NAME, lambda: SwarmReplica)
