"""Train with verl's own `main_ppo` and our trainer mode, on a tiny model and a real volunteer.

    python -m venv VENV && VENV/bin/pip install ./node/no-fastecdsa '.[verl]'
    VENV/bin/python -m scripts.check.verl_trainer [--ranks 2] [--resume] [MORE_OVERRIDES]

verl's tool loop, rewards, validation, FSDP engine and checkpoints all run, under a real Ray. Only
the GPUs are stood in for (see verl_cpu.py). Everything runs in a network namespace that has only
loopback, with usage reports off, so it needs Linux and root.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file

from scripts.check.caller import train_caller
from scripts.check.namespace import isolate
from tests.processes import LOOPBACK, NodeProcess, cli

STEPS = 4
_HERE = Path(__file__).parent
OURS = f"""
    trainer.v1.trainer_mode=pulse +trainer.v1.pulse.home=run +trainer.v1.pulse.max_staleness=2
    +trainer.v1.pulse.listen={LOOPBACK} +trainer.v1.pulse.gateway.check=1.0
"""
TASK = f"""
    algorithm.adv_estimator=grpo data.train_batch_size=4 data.dataloader_num_workers=0
    data.train_files=codes.parquet data.val_files=codes.parquet
    data.max_prompt_length=64 data.max_response_length=600
    reward.custom_reward_function.path={_HERE}/verl_codes.py reward.num_workers=1
    trainer.logger=[file] trainer.default_local_dir=saved trainer.save_freq=2 trainer.total_epochs=9
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""
ACTOR = f"""
    model.path=caller model.use_remove_padding=False +model.override_config.attn_implementation=sdpa
    actor.strategy=fsdp2 actor.optim.lr=1e-4 actor.fsdp_config.use_torch_compile=False
    actor.ppo_mini_batch_size=4 actor.ppo_micro_batch_size_per_gpu=4 actor.use_torch_compile=False
    actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]
    rollout.n=2 rollout.temperature=1.3 rollout.log_prob_micro_batch_size_per_gpu=4
    rollout.agent.num_workers=1 rollout.agent.default_agent_loop=tool_agent
    rollout.multi_turn.enable=True rollout.multi_turn.function_tool_path={_HERE}/verl_codes.py
    rollout.multi_turn.max_tool_response_length=500
"""
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so Ray takes loopback, and probes no address
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VERL_USE_EXTERNAL_MODULES": "scripts.check.verl_cpu",
    "VERL_ENGINE_DEVICE": "cuda",
    "VERL_FILE_LOGGER_PATH": "metrics.jsonl",
    "PYTHONPATH": str(_HERE.parents[1]),
    "PYTHONUNBUFFERED": "1",
}


def train(root: Path, overrides: list[str]) -> list[dict[str, float]]:
    """What verl logged at each step."""
    actor = [re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", each) for each in ACTOR.split()]
    command = sys.executable, "-m", "scripts.check.verl_cpu", *(OURS + TASK).split(), *actor
    with ExitStack() as stack:
        trainer = subprocess.Popen(
            [*command, *overrides],
            cwd=root,
            env=os.environ | ENVIRONMENT | {"HF_DATASETS_CACHE": str(root / "datasets")},
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.callback(trainer.terminate)
        for line in trainer.stdout:
            if "Volunteers join with" in line:
                flags = "--join", line.split()[-1], "--work", "--port", 0, "--dtype", "float32"
                stack.enter_context(closing(NodeProcess(root / "ann", *flags, command="serve")))
        if trainer.wait():
            sys.exit("verl failed")
    return [json.loads(line)["data"] for line in (root / "metrics.jsonl").read_text().splitlines()]


def findings(root: Path, logs: list[dict[str, float]], last_step: int) -> dict[str, bool]:
    validation, *steps = logs
    for step in steps:
        print({name: round(value, 3) for name, value in step.items() if name.startswith("pulse/")})

    def most(name: str) -> float:
        return max(step.get(name, 0) for step in steps)

    cli("checkout", "--step", last_step - 2, "--home", root / "ann", "-o", root / "checkout")
    ours = load_file(root / "checkout/model.safetensors")
    saved = root / f"saved/global_step_{last_step - 2}/actor/huggingface/model.safetensors"
    theirs = {name: each.bfloat16() for name, each in load_file(saved).items()}
    (reward,) = (v for name, v in validation.items() if name.startswith("val-core"))
    gap = steps[0]["training/rollout_probs_diff_mean"]
    return {
        f"it reached step {last_step}": steps[-1]["training/global_step"] == last_step,
        f"validation finished every episode that fits (reward {reward})": reward == 0.75,
        "episodes had a tool's turn and an answer": most("training/num_turns/max") >= 4,
        "a turn past the context ended its episode": most("pulse/overlong_prompts") > 0,
        f"verl's probabilities were the volunteer's, within {gap:.4f}": gap < 0.01,
        "it weighed tokens by their logprobs": "rollout_corr/rollout_is_mean" in steps[0],
        "rollouts were made while it trained": most("pulse/token_age_max") > 0,
        "none was too stale": most("training/off_policy/trajectory_staleness/min") <= 2,
        "every reply was checked": all(step["pulse/checked_share"] == 1 for step in steps),
        "its log has the patch's size": most("pulse/patch_bytes") > 0,
        "the volunteer holds the bits of verl's checkpoint": ours.keys() == theirs.keys()
        and all(torch.equal(ours[name], theirs[name]) for name in ours),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, choices=[1, 2], default=1)
    parser.add_argument("--resume", action="store_true", help="then go on from a checkpoint")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not check(Path(folder), options))


def check(root: Path, options: argparse.Namespace) -> bool:
    train_caller(root / "caller")
    rows = [
        {
            "prompt": [{"role": "user", "content": f"Code of {key}?"}],
            "data_source": "codes",
            "reward_model": {"ground_truth": key},
        }
        for key in "adfh"
    ]
    pd.DataFrame(rows).to_parquet(root / "codes.parquet")
    overrides = [f"trainer.n_gpus_per_node={options.ranks}", *options.overrides]
    found = findings(
        root, train(root, [*overrides, f"trainer.total_training_steps={STEPS}"]), STEPS
    )
    if options.resume:
        path = "trainer.resume_mode=resume_path", "trainer.resume_from_path=saved/global_step_2"
        _, *steps = train(root, [*overrides, *path, f"trainer.total_training_steps={STEPS}"])
        numbers = [step["training/global_step"] for step in steps]
        found["it went back to step 2, and on from there"] = numbers == [3, 4]
    for what, is_right in found.items():
        print("ok  " if is_right else "FAIL", what)
    return all(found.values())


if __name__ == "__main__":
    main()
