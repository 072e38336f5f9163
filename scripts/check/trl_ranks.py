"""Train with TRL in two processes, whose rollouts come from a volunteer by way of rank 1.

    python -m scripts.check.trl_ranks

A group of answers is split between the ranks. Each rank checks that the logprobs which it gets are
those of its own prompts under its current weights, and that both hear of a refusal.
"""

import multiprocessing
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from pulse_p2p import PublishCallback, PulseError, rollout_func
from tests.processes import LOOPBACK
from tests.publishing.models import steps
from tests.rollouts.volunteers import volunteer
from tests.trainers.test_trl_on_policy import PROMPTS, new_trainer, on_policy


def train(root: Path, rank: int, port: int) -> None:
    torch.set_num_threads(1)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in (place | group).items()})
    callback = PublishCallback(root / "run", every=2, rank=1, listen=LOOPBACK, gateway=True)
    with callback.publisher, ExitStack() as stack:
        if invite := callback.publisher.invite:
            ann = stack.enter_context(volunteer(root / "ann", invite))
        trainer = new_trainer(root, [callback], on_policy, per_device_train_batch_size=6)
        assert trainer.accelerator.num_processes == 2
        trainer.train()
        trainer.generation_kwargs["num_beams"] = 2
        with pytest.raises(PulseError, match="num_beams"):
            rollout_func(PROMPTS, trainer)
    if invite:
        assert [job.n for job in ann.jobs] == [4] * 9
        assert steps(root / "run") == [0, 1, 2, 3]
    print(f"rank {rank} got on-policy rollouts for {len(trainer.rewarded)} steps", flush=True)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    with TemporaryDirectory() as folder:
        forks = multiprocessing.get_context("fork")
        ranks = [forks.Process(target=train, args=[Path(folder), n, free_port]) for n in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))
