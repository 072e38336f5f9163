"""verl's checkpoint engine on `Publisher`. Every rank of the actor gathers, and rank 0 publishes.

verl builds it from its configuration, which cannot carry the model's files, so it does nothing
until the replica calls `start`.
"""

import os
import socket
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.config import omega_conf_to_dataclass

from pulse_p2p.errors import Unavailable, describe
from pulse_p2p.publishing.live import Weights
from pulse_p2p.publishing.publisher import Publication, Publisher
from pulse_p2p.trainers.verl import NAME
from pulse_p2p.trainers.verl.server import Run, Server

_MAX_CALLS = 1 << 20  # each rollout under way is a call, and Ray's default would queue the rest


class SwarmEngine(CheckpointEngine):  # type: ignore[misc]
    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._is_master = is_master
        self._publisher: Publisher
        self._server: Any = None

    def start(self, model: Any, publishing: dict[str, Any], serving: dict[str, Any]) -> Any:
        """Returns the server's handle on rank 0. `model` is verl's configuration of it."""
        with TemporaryDirectory() as folder:
            if self._is_master:
                _save_files(omega_conf_to_dataclass(model), folder)
            self._publisher = publisher = Publisher(config=folder, **publishing)
        if self._is_master:
            print(f"The run is in {publishing['home']} on {socket.gethostname()}.")
            print(f"Volunteers join with the invite {publisher.invite}", flush=True)
            # verl sends its configuration to its loggers, so a key must not be part of that.
            key = publisher.gateway_key or os.environ.get("PULSE_P2P_API_KEY")
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            actor = ray.remote(num_cpus=0, max_concurrency=_MAX_CALLS, scheduling_strategy=here)
            run = Run(publisher.gateway_url, None)
            self._server = actor(Server).remote(run, api_key=key, **serving)
        return self._server

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> None:
        """Returns once the weights are copied. They are encoded while the next step runs."""
        publication = self._publisher.publish(weights, step=global_steps)
        if self._is_master:
            await self._server.published.remote(self._publisher.version, global_steps)
            threading.Thread(target=self._tell_outcome, args=[publication], daemon=True).start()

    def wait(self) -> None:
        self._publisher.wait()

    def _tell_outcome(self, publication: Publication) -> None:
        try:
            if publication.version is not None:
                self._server.stored.remote(self._publisher.stored)
        except Exception as error:  # the trainer may be waiting for this version's rollouts
            failure = Unavailable(f"step {publication.step} was not published: {describe(error)}")
            self._server.fail.remote(failure)

    # verl's own engines join the actor and the replicas in a process group. We need none.

    def prepare(self) -> None:
        pass

    @classmethod
    def build_topology(cls, *_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    def init_process_group(self) -> None:
        pass

    def finalize(self) -> None:
        pass

    def receive_weights(self, global_steps: int | None = None) -> None:
        raise Unavailable(f"the checkpoint engine {NAME!r} needs trainer.v1.trainer_mode={NAME}")


def _save_files(model: Any, folder: str) -> None:
    """The files with verl's overrides, such as a longer context or another chat template."""
    for part in (model.hf_config, model.tokenizer, model.processor):
        if part is not None:
            part.save_pretrained(folder)
    if model.generation_config:  # `save_pretrained` would refuse some that load well
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))


CheckpointEngineRegistry.register(NAME)(SwarmEngine)
