"""verl's trainer with the swarm as its only replica, and the buffer that it takes batches from.

verl's losses, agent loops, rewards, validation and checkpoints stay as they are. Its buffer has no
public way to judge a group, so private methods are overridden, and `releases` names the verl for
which they were written.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import ray
import transfer_queue
from msgspec import Meta, Struct
from omegaconf import OmegaConf
from verl.checkpoint_engine import CheckpointEngineManager
from verl.trainer.ppo.v1 import PPOTrainer
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.debug import marked_timer
from verl.utils.torch_dtypes import PrecisionType

from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.client.rollouts import TIMEOUT_S
from pulse_p2p.trainers.verl import NAME, engine
from pulse_p2p.trainers.verl.replica import NOTES, SwarmClient, SwarmReplica
from pulse_p2p.trainers.verl.server import Notes, weighs_logprobs

_POLL_S = 0.5
_SETTINGS = {
    "actor_rollout_ref.rollout.name": NAME,
    "actor_rollout_ref.rollout.nnodes": 1,  # verl insists on one, but nothing is reserved
    "actor_rollout_ref.rollout.calculate_log_probs": True,
    "actor_rollout_ref.rollout.checkpoint_engine.backend": NAME,
    "actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module": engine.__name__,
    "actor_rollout_ref.model.lora.merge": True,  # or verl would send weights without the adapter
}
_UNSUPPORTED = {
    "actor_rollout_ref.rollout.full_determinism": "the gateway chooses who draws each rollout",
    "trainer.v1.sampler.custom_sampler.path": "ours has to discard stale and suspect groups",
}


class Options(Struct, forbid_unknown_fields=True):
    """`trainer.v1.pulse`. Each is an argument of `Rollouts` or of `Publisher`."""

    home: str
    max_staleness: Annotated[int, Meta(ge=0)] = 4
    url: str | None = None
    timeout_s: Annotated[float, Meta(ge=0)] = TIMEOUT_S
    gateway: dict[str, Any] = {}
    listen: str | list[str] | None = None
    announce: str | list[str] = []
    yields: bool | None = None
    bootstrap: str | list[str] = []
    private: bool = False
    base_every: int | None = None
    origin: str | None = None
    keep_fp32: str | list[str] = []


class SwarmTrainer(PPOTrainer):  # type: ignore[misc]
    _enable_hybrid_replicas = False  # so verl starts no engine on the trainer's GPUs

    def __init__(self, config: Any) -> None:
        self._options = _configure(config)
        super().__init__(config)

    def on_init_end(self) -> None:
        rollout, model = self.config.actor_rollout_ref.rollout, self.config.actor_rollout_ref.model
        publishing = msgspec.structs.asdict(self._options)
        serving = {name: publishing.pop(name) for name in ("max_staleness", "url", "timeout_s")}
        serving["batch_size"] = self.config.data.train_batch_size
        serving["weighs_logprobs"] = weighs_logprobs(
            self.config.algorithm.rollout_correction,
            self.config.actor_rollout_ref.actor.policy_loss,
        )
        publishing["home"] = Path(self._options.home).expanduser().absolute()
        publishing["gateway"] = False if self._options.url else self._options.gateway
        publishing["dtype"] = PrecisionType.to_dtype(rollout.dtype)
        replica = SwarmReplica(0, rollout, model, gpus_per_node=1)
        asyncio.run(replica.launch_servers(self.actor_rollout_wg, publishing, serving))
        self._server = self.replay_buffer.server = replica.server_handle
        settings = omega_conf_to_dataclass(rollout.checkpoint_engine)
        self._swarm_manager = CheckpointEngineManager(settings, self.actor_rollout_wg, [replica])
        self._swarm_manager.update_weights(self.global_steps)

    def get_llm_client(self) -> SwarmClient:
        return SwarmClient(self.config, self._server)

    def fit(self, agent_loop_manager: Any) -> None:
        super().fit(agent_loop_manager)
        actor = self.actor_rollout_wg  # Ray must not end it while it encodes the last version
        ray.get(actor.execute_checkpoint_engine(["wait"] * actor.world_size))

    def prepare_step(self) -> dict[str, float]:
        """The buffer asks for prompts as it needs them."""
        return {}

    def on_sample_end(self) -> None:
        pass

    def on_step_end(self) -> None:
        with marked_timer("update_weights", self.timing_raw, color="red"):
            self._swarm_manager.update_weights(self.global_steps)
        self._pending_sync_metrics = ray.get(self._server.stats.remote())

    def on_validate_begin(self) -> None:
        ray.get(self._server.validate.remote(True))

    def on_validate_end(self) -> None:
        ray.get(self._server.validate.remote(False))

    def _build_replay_buffer(self) -> "_Buffer":
        return _Buffer(self._add_prompts_to_generate, self._resolve_filter_groups_metric())


class _Buffer(ReplayBufferAsync):  # type: ignore[misc]
    """Staleness is counted and paced as in `Rollouts`.

    verl counts it from when a prompt was sent, which drops long rollouts more often than short
    ones, and keeps a fixed number of prompts under way.
    """

    server: Any

    def __init__(self, add_prompts: Callable[[int], int], filter_metric: str | None) -> None:
        super().__init__(
            trainer_mode=NAME,
            trainer_config={},
            max_off_policy_threshold=1,  # given None, verl would log that nothing is ever dropped
            max_off_policy_strategy="drop",
            sampler_kwargs={},
            poll_interval=_POLL_S,
            refill_fn=lambda _: None,
            filter_groups_metric=filter_metric,
        )
        self.max_off_policy_threshold = None
        self._add_prompts = add_prompts
        self._notes = defaultdict[str, dict[str, Notes]](dict)  # by partition, then by group

    def _terminal_eviction_reasons(self, global_steps: int, partition_id: str) -> tuple[Any, ...]:
        """verl calls this each time that it has looked at its queue."""
        self._read_finished(partition_id)
        unfit, filtered, failed, counts = super()._terminal_eviction_reasons(
            global_steps, partition_id
        )
        if partition_id == "train":
            unfit, limit = ray.get(self.server.review.remote(self._notes[partition_id]))
            kept = self.prompt_global_steps[partition_id].keys() - (unfit | filtered | failed)
            if len(kept) < limit:
                self._add_prompts(limit - len(kept))
        return unfit, filtered, failed, counts

    def _materialize_batch(self, partition_id: str, groups: list[str], snapshot: Any) -> Any:
        if partition_id == "train":
            ray.get(self.server.take.remote([self._notes[partition_id][each] for each in groups]))
        return super()._materialize_batch(partition_id, groups, snapshot)

    def _read_finished(self, partition_id: str) -> None:
        """Reads the notes of the groups that have just finished, and reports their rewards."""
        finished, known = self.finished_keys[partition_id], self._notes[partition_id]
        new = finished - known.keys()
        notes = {group: known.get(group, []) for group in finished}
        episodes = []
        if keys := [key for key in self.partitions[partition_id] if key.split("_")[0] in new]:
            fields = ["extra_fields", "rm_scores"]
            read = transfer_queue.kv_batch_get(keys, partition_id, select_fields=fields)
            for key, extras, scores in zip(keys, *(read[each] for each in fields), strict=True):
                if not (own := getattr(extras, "data", extras).get(NOTES)):
                    raise BadInput("an agent loop must put a reply's `extra_fields` in its output")
                notes[key.split("_")[0]] += own
                episodes.append((own, float(scores.sum())))
        self._notes[partition_id] = notes
        ray.get(self.server.report.remote(episodes))


def _configure(config: Any) -> Options:
    """Sets what this mode needs, so that the user does not have to, and reads its options."""
    for name, reason in _UNSUPPORTED.items():
        if OmegaConf.select(config, name):
            raise BadInput(f"{name} cannot be used with volunteers: {reason}")
    if (judge := config.reward.reward_model).enable and not judge.enable_resource_pool:
        raise BadInput("a reward model needs reward.reward_model.enable_resource_pool=True")
    for name, value in _SETTINGS.items():
        OmegaConf.update(config, name, value, force_add=True)
    # Rollouts may be from older weights, and by default verl would learn as if they were not.
    correction = config.algorithm.rollout_correction
    if not (correction.bypass_mode or correction.rollout_is or correction.rollout_rs):
        correction.rollout_is = "token"
    try:
        return msgspec.convert(OmegaConf.to_container(config.trainer.v1).get(NAME, {}), Options)
    except msgspec.ValidationError as error:
        raise BadInput(f"trainer.v1.{NAME} is wrong: {error}") from None
