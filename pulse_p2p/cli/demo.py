"""The demo command."""

from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from pulse_p2p.cli.options import option
from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.errors import printable

if TYPE_CHECKING:
    from pulse_p2p.tools.demo.show import Delivery, Step

_ROW = "{:>4}  {:>6}  {:>10}  {:>8}  {:>15}  {:>7}  {:>12}  {:>12}"
_LEARNT = "step", "reward", "volunteers", "checked"
_HEADER = *_LEARNT, "weights changed", "patch", "against full", "delivered in"
_NOVICE = """\
A tiny Llama ({weights}) knows nine sums, such as 2+3, but mostly makes an excuse instead.
GRPO will teach it to answer. The reward is the share of its answers that are right."""
_OTHER = """\
GRPO will train {model} ({weights}) on arithmetic.
The reward is 1 for a right answer, less a little for its length."""
_SWARM = """\
{nodes} volunteer processes write the answers, and the gateway checks some against its own copy.
One cheats: volunteer-{nodes} has rounded its model to 4 bits a weight.
Each step reaches them as a patch, in place of {full} of full weights.
While it runs, its dashboard is at {url}
"""
_NEXT = """
What to try next (after scripts/demo, first run `. .venv/bin/activate`):
  pulse-p2p demo --model HuggingFaceTB/SmolLM2-135M-Instruct    the same with a real model
  pulse-p2p sparsity YOUR_CHECKPOINTS --dtype bf16              what your own run would send
  docs/trainers.md and docs/volunteers.md                       publish a run, or join one"""


def demo(
    model: Annotated[
        str | None, option("ID", "Train this Hugging Face model or folder instead.")
    ] = None,
    steps: Annotated[int, option("N", "How many steps to train.", min=1)] = 12,
) -> None:
    """Train a small model on rollouts from three volunteers. All run on this machine."""
    from rich.console import Console

    from pulse_p2p.tools.demo.show import NODES, started

    print("Starting. The first run compiles the codec, which takes about a minute.", flush=True)
    with started(model, Console(stderr=True).status) as run, run.dashboard() as url:
        full_bytes, sent_bytes, rewards = 2 * run.weights, 0, []
        weights = f"{run.weights / 1e6:.1f}M weights"
        story = _NOVICE if model in (None, "tiny") else _OTHER
        print(story.format(model=printable(model or ""), weights=weights))
        print(_SWARM.format(nodes=NODES, full=show_bytes(full_bytes), url=url))
        print(_ROW.format(*_HEADER), flush=True)
        for delivery in run.deliveries(steps):
            for name, reason in run.newly_dropped().items():
                print(f"The gateway dropped {name}: {printable(reason)}.")
            if step := delivery.step:
                print(_row(delivery, step, full_bytes), flush=True)
                sent_bytes += delivery.patch_bytes or 0
                rewards.append(step.reward)
    print()
    if count := steps // 4:
        first, last = fmean(rewards[:count]), fmean(rewards[-count:])
        print(f"The reward went from {first:.2f} in the first quarter to {last:.2f} in the last.")
    print(
        f"After the first version, each volunteer needed {show_bytes(sent_bytes)} of patches "
        f"in place of {show_bytes(steps * full_bytes)} of full weights.\n"
        "Every version was rebuilt from each volunteer's files and hashed: all are bit-identical."
    )
    print(_NEXT)


def _row(delivery: "Delivery", step: "Step", full_bytes: int) -> str:
    patch_bytes = delivery.patch_bytes
    return _ROW.format(
        delivery.version,
        f"{step.reward:.2f}",
        step.volunteers,
        f"{step.checked} of {step.rollouts}",
        f"{step.changed:.2%}",
        show_bytes(patch_bytes) if patch_bytes else "-",
        f"{full_bytes / patch_bytes:.0f}x smaller" if patch_bytes else "-",
        show_duration(delivery.seconds),
    )
