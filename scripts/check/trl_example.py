"""Run the README's example, scripts/train_with_trl.py, with two real volunteers.

    python -m scripts.check.trl_example [--precision 8bit] [--backends torch llama.cpp]

It downloads a model of 270 MB, and fails unless the reward rises and no volunteer is dropped. The
example is changed only in that its node listens on loopback, and its gateway takes that precision.
"""

import argparse
import ast
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from pulse_p2p.tools.demo.processes import LOOPBACK, Crew

EXAMPLE = Path(__file__).parents[1] / "train_with_trl.py"
_SHOWN = "reward", "rewards/right/mean", "pulse/wait_s", "pulse/token_age_max", "pulse/patch_bytes"
_GAP = "sampling/sampling_logp_difference/mean"  # between a volunteer's logprob and the trainer's


def main(folder: Path, cleanup: ExitStack, precision: str, backends: list[str]) -> None:
    options = f"gateway={{'precision': {precision!r}}}, listen={LOOPBACK!r}"
    source = EXAMPLE.read_text().replace("gateway=True", options)
    (folder / "train.py").write_text(source)
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-u", "train.py"]
    trainer = subprocess.Popen(
        command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )
    cleanup.callback(trainer.kill)
    invite = trainer.stdout.readline().split()[-1]
    crew = cleanup.enter_context(Crew(folder, **variables))
    for name, backend in zip(("ann", "bob"), backends, strict=True):
        joining = "--join", invite, "--home", str(folder / name), "--listen", LOOPBACK
        computing = ["--backend", backend, "--precision", precision]
        if backend == "torch":
            computing += ["--dtype", "float32"]  # most CPUs multiply BF16 slowly
        crew.start(name, "pulse_p2p", "serve", "--work", "--json", *joining, *computing)

    rewards, gaps = [], []
    for line in trainer.stdout:
        if line.startswith("{") and _GAP in (logs := ast.literal_eval(line)):
            if "reward" in logs:  # a step may use only groups that were scored before it
                rewards.append(float(logs["reward"]))
            gaps.append(float(logs[_GAP]))
            print(*(f"{name} {logs.get(name)}" for name in _SHOWN), sep="  ", flush=True)
    if trainer.wait():
        sys.exit("the example failed")
    count = len(rewards) // 4
    first, last = fmean(rewards[:count]), fmean(rewards[-count:])
    print(f"The reward was {first:.2f} in the first quarter, and {last:.2f} in the last.")
    print(f"Logprobs were {gaps[0]:.4f} off in the first step, and {fmean(gaps):.4f} in all.")
    credits = [sys.executable, "-m", "pulse_p2p", "credits", "--home", str(folder / "my-run")]
    subprocess.run(credits, check=True)
    if any(folder.glob("my-run/evidence/*")):
        sys.exit("a volunteer was dropped")
    if last < first + 0.2:
        sys.exit("the reward did not rise")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["full", "8bit"], default="full")
    parser.add_argument("--backends", nargs=2, default=["torch", "torch"])
    given = parser.parse_args()
    with TemporaryDirectory() as name, ExitStack() as stack:
        main(Path(name), stack, given.precision, given.backends)
