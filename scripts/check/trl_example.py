"""Run the README's example, scripts/train_with_trl.py, with two real volunteers.

    python -m scripts.check.trl_example

It downloads a model of 270 MB, and fails unless the reward rises. The one change to the example is
that its node listens on loopback.
"""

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


def main(folder: Path, cleanup: ExitStack) -> None:
    source = EXAMPLE.read_text().replace("gateway=True", f"gateway=True, listen={LOOPBACK!r}")
    (folder / "train.py").write_text(source)
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-u", "train.py"]
    trainer = subprocess.Popen(
        command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )
    cleanup.callback(trainer.kill)
    invite = trainer.stdout.readline().split()[-1]
    crew = cleanup.enter_context(Crew(folder, **variables))
    for name in ("ann", "bob"):
        joining = "--join", invite, "--home", str(folder / name), "--listen", LOOPBACK
        computing = "--dtype", "float32"  # most CPUs multiply BF16 slowly
        crew.start(name, "pulse_p2p", "serve", "--work", "--json", *joining, *computing)

    rewards = []
    for line in trainer.stdout:
        if line.startswith("{") and "reward" in (logs := ast.literal_eval(line)):
            rewards.append(float(logs["reward"]))
            print(*(f"{name} {logs.get(name)}" for name in _SHOWN), sep="  ", flush=True)
    if trainer.wait():
        sys.exit("the example failed")
    count = len(rewards) // 4
    first, last = fmean(rewards[:count]), fmean(rewards[-count:])
    print(f"The reward was {first:.2f} in the first quarter, and {last:.2f} in the last.")
    if last < first + 0.2:
        sys.exit("the reward did not rise")


if __name__ == "__main__":
    with TemporaryDirectory() as name, ExitStack() as stack:
        main(Path(name), stack)
