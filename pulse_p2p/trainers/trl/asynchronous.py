"""TRL's AsyncGRPOTrainer, with the swarm in the place of a vLLM server.

TRL's loss, batching, tools, environments and checkpoints stay as they are. It has no public way to
replace its server, so a few private methods are overridden, and `releases` names the TRL for which
they were written. Its `model_version` is the run's version here.
"""

import inspect
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import aiohttp  # noqa: F401 (TRL's loop needs it, and would say so only after loading the model)
import torch
import trl
from accelerate.utils import gather_object
from trl.trainer import async_grpo_trainer

from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.rollouts.client import Rollouts
from pulse_p2p.rollouts.client.rollouts import TIMEOUT_S
from pulse_p2p.trainers.callback import PublishCallback
from pulse_p2p.trainers.trl import cpu
from pulse_p2p.trainers.trl.loop import SwarmLoop
from pulse_p2p.trainers.trl.samples import Samples


class AsyncGRPOTrainer(trl.AsyncGRPOTrainer):  # type: ignore[misc]
    """Takes the arguments of TRL's. One of the callbacks must be a `PublishCallback`.

        callback = PublishCallback("my-run", gateway=True)
        AsyncGRPOTrainer(model, reward, train_dataset=dataset, callbacks=[callback]).train()

    `url`, `api_key` and `timeout_s` are those of `Rollouts`, and the config's `max_staleness` is
    counted as there. A `loop_cls` of one's own must derive from this class's.
    """

    loop_cls = SwarmLoop
    _rollout_loop_kwargs: dict[str, Any]

    def __init__(
        self,
        *arguments: Any,
        url: str | None = None,
        api_key: str | None = None,
        timeout_s: float = TIMEOUT_S,
        **options: Any,
    ) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        self._callback = PublishCallback.among(given.get("callbacks"), "AsyncGRPOTrainer")
        if not issubclass(self.loop_cls, SwarmLoop):
            raise BadInput("`loop_cls` must derive from pulse_p2p.AsyncGRPOTrainer.loop_cls")
        self._client: dict[str, Any] = {"url": url, "api_key": api_key, "timeout_s": timeout_s}
        self._samples: Samples | None = None  # on the main process, while it trains
        self._rollout_loop_kwargs = {**self._rollout_loop_kwargs, "client": self._client}
        with ExitStack() as stack:
            # As it is built, TRL's trainer imports vLLM and asks for its GPU's name.
            stand_ins = ["WeightTransferClient"]
            if not torch.cuda.is_available() or getattr(given.get("args"), "use_cpu", False):
                stand_ins.append("get_peak_flops_per_device")
            for name in stand_ins:
                stack.enter_context(patch.object(async_grpo_trainer, name, lambda *_, **__: None))
            super().__init__(*arguments, **options)
        if self.accelerator.device.type != "cuda":
            cpu.use_portable_attention(self.model)
        if self.args.token_budget is None:  # TRL would ask vLLM for the model's context
            config = self.model.config.get_text_config()
            self.args.token_budget = getattr(config, "max_position_embeddings", None)
        if self.args.token_budget is None:
            raise BadInput("this model's config gives no context length, so set `token_budget`")
        every = max(self._callback.every, self.args.weight_sync_steps)
        self._callback.every = self.args.weight_sync_steps = every

    def train(self, *arguments: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            errors = []
            if self.accelerator.is_main_process:
                try:
                    self._connect(stack)
                except PulseError as error:  # the other processes must not be left waiting
                    errors.append(error)
            if errors := gather_object(errors):
                raise errors[0]
            return super().train(*arguments, **options)

    def get_train_dataloader(self) -> Any:
        if not self._samples:
            return super().get_train_dataloader()
        # `Samples` paces the loop, so TRL's own pacing gets a number that nothing reads.
        with patch.object(self.rollout_worker, "token_allowance", SimpleNamespace()):
            return super().get_train_dataloader()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | (self._samples.rollouts.stats() if self._samples else {}), start_time)

    def _connect(self, stack: ExitStack) -> None:
        args, publisher = self.args, self._callback.publisher
        if not publisher.is_publishing:
            raise BadInput("AsyncGRPOTrainer gets its rollouts on rank 0, so publish from rank 0")
        rollouts = Rollouts(publisher, max_staleness=args.max_staleness, **self._client)
        stack.enter_context(rollouts)
        if not self._client["url"]:
            self._client["api_key"] = self._client["api_key"] or publisher.gateway_key
        self._client["url"] = rollouts.url
        rows = args.gradient_accumulation_steps * self.accelerator.num_processes
        batch_tokens = rows * args.token_budget * self._callback.every
        self.rollout_queue = self._samples = Samples(self.rollout_worker, rollouts, batch_tokens)

    def _init_lora_sync(self, model: Any) -> bool:
        """An adapter is published merged, so that volunteers need no PEFT."""
        return False

    def _sync_weight(self) -> None:
        """The callback has just published, unless this trainer has resumed from a checkpoint."""
        if self._callback.newest is None:
            self._callback.publish_now(self.model, self.state)
        if self._samples:
            self.model_version = version = self._samples.rollouts.version
            self.rollout_worker.update_model_version(version)
            self._samples.note_version(version)
