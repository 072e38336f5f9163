"""The demo command."""

from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.errors import printable

if TYPE_CHECKING:
    from pulse_p2p.tools.demo.show import Delivery

_ROW = "{:>7}  {:>7}  {:>8}  {:>12}  {:>12}  {:>8}  {:>6}  {:<10}  {}"
_DELIVERED = "version", "changed", "patch", "against full", "on all nodes"
_HEADER = *_DELIVERED, "checked", "reward", "weights id", "rebuilt"
_NEXT = """
What to try next (after scripts/demo, first run `. .venv/bin/activate`):
  pulse-p2p demo --model HuggingFaceTB/SmolLM2-135M-Instruct    the same with a real model
  pulse-p2p sparsity YOUR_CHECKPOINTS --dtype bf16              what your own run would send
  docs/trainers.md and docs/volunteers.md                       publish a run, or join one"""


def demo(
    model: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Train this Hugging Face model or folder instead."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many steps to train.")] = 12,
) -> None:
    """Train a small model on rollouts from three volunteers. All run on this machine."""
    from rich.console import Console

    from pulse_p2p.tools.demo.show import NODES, started

    print("Starting. The first run compiles the codec, which takes about a minute.", flush=True)
    with started(model, Console(stderr=True).status) as run, run.dashboard() as url:
        full_bytes, sent_bytes = 2 * run.weights, 0
        print(
            f"Training {printable(model or 'a tiny Llama')} ({run.weights / 1e6:.1f}M weights) "
            "by GRPO on arithmetic, with FP32 masters.\n"
            f"Each step is published in BF16 ({show_bytes(full_bytes)} in full) "
            f"to {NODES} volunteer processes on loopback.\n"
            "They generate the rollouts, the gateway checks them, and the trainer learns.\n"
            f"One cheats: node-{NODES} has rounded its model to 4 bits a weight.\n"
            f"While it runs, its dashboard is at {url}\n\n"
            f"{_ROW.format(*_HEADER)}",
            flush=True,
        )
        for delivery in run.deliveries(steps):
            for name, reason in run.newly_dropped().items():
                print(f"The gateway dropped {name}, and asked another: {printable(reason)}.")
            print(_row(delivery, full_bytes, NODES), flush=True)
            sent_bytes += delivery.patch_bytes or 0
    print(
        f"\nAfter the base, each node needed {show_bytes(sent_bytes)} of patches "
        f"in place of {show_bytes(steps * full_bytes)} of full weights.\n"
        "Every version was rebuilt from each node's home and hashed: all are bit-identical."
    )
    print(_NEXT)


def _row(delivery: "Delivery", full_bytes: int, nodes: int) -> str:
    patch_bytes, step = delivery.patch_bytes, delivery.step
    return _ROW.format(
        delivery.version,
        f"{step.changed:.2%}" if step else "-",
        show_bytes(patch_bytes) if patch_bytes else "(base)",
        f"{full_bytes / patch_bytes:.0f}x smaller" if patch_bytes else "-",
        show_duration(delivery.seconds),
        f"{step.checked} of {step.rollouts}" if step else "-",
        f"{step.reward:+.2f}" if step else "-",
        delivery.weights_id[:10],
        f"{delivery.matching} of {nodes}",
    )
