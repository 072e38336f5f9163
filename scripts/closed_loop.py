#!/usr/bin/env python3
"""RL with volunteers: weights go out through the swarm, and rollouts come back through the gateway.

    scripts/closed_loop.py train --home run        # prints the command that starts a volunteer
    scripts/closed_loop.py work INVITE --home volunteer-1

Copy this file to start your own loop. Only `Publisher` and `Rollouts` are pulse-p2p's part.
Volunteers need no open port, and the gateway checks their replies.
"""

import os
import random
import sys
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from pulse_p2p import Publisher, Rollouts
from pulse_p2p.tools.demo.grpo import Group, Lesson, Trainer
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import as_prompt, ask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
LEARNING_RATE = 3e-6
QUESTIONS, ANSWERS, ANSWER_TOKENS = 2, 4, 12  # in a step, to a question, and in an answer


def learn(
    model: Any, tokenizer: Any, publisher: Publisher, steps: int, max_staleness: int = 0
) -> Iterator[tuple[list[Group], Lesson]]:
    trainer = Trainer(model, tokenizer, LEARNING_RATE)
    rows = (row_of(seed, tokenizer) for seed in count())
    sampling = {"n": ANSWERS, "max_tokens": ANSWER_TOKENS}
    publisher.publish(model, step=0)
    with Rollouts(publisher, max_staleness=max_staleness, **sampling) as rollouts:
        for step, batch in enumerate(islice(rollouts.batches(rows, QUESTIONS), steps), 1):
            batch.sort(key=lambda made: made.row["sampling"]["seed"])  # a sum's order matters
            groups = [Group.of(made, made.row["question"], tokenizer) for made in batch]
            for made, group in zip(batch, groups, strict=True):
                rollouts.report(made, trainer.rewards(group))
            lesson = trainer.learn(groups)
            publisher.publish(model, step=step)
            yield groups, lesson


def row_of(seed: int, tokenizer: Any) -> dict[str, Any]:
    """The seed decides the question and the sampling, so it does not matter who answers."""
    question = ask(random.Random(seed))
    prompt = tokenizer.encode(as_prompt(question, tokenizer))
    return {"prompt": prompt, "question": question, "sampling": {"seed": seed}}


# The command line

app = typer.Typer(help=__doc__.partition("\n")[0], add_completion=False)
HomeOption = Annotated[Path, typer.Option(help="The folder that holds this side's run.")]


@app.command()
def train(
    home: HomeOption,
    model: str = MODEL,
    steps: int = 20,
    listen: Annotated[str, typer.Option(help="Where volunteers reach the trainer.")] = LOOPBACK,
    host: Annotated[
        str, typer.Option(help="Of the gateway's API. Volunteers don't use it.")
    ] = "127.0.0.1",
    port: int = 0,
    check: Annotated[float, typer.Option(help="The share of replies to check.")] = 0.1,
    max_staleness: Annotated[
        int, typer.Option(min=0, help="Above 0, volunteers generate while the trainer learns.")
    ] = 0,
) -> None:
    """Publish each step, and learn from the volunteers' rollouts."""
    policy, tokenizer = load_model(model)
    gateway = {"host": host, "port": port, "check": check}
    with Publisher(home, tokenizer=tokenizer, listen=[listen], gateway=gateway) as publisher:
        command = f"{__file__} work {publisher.invite} --home FOLDER"
        print(f"Start volunteers, each with a folder of its own:\n\n  {command}\n", flush=True)
        lessons = learn(policy, tokenizer, publisher, steps, max_staleness)
        for step, (_, lesson) in enumerate(lessons, 1):
            print(f"step {step}: loss {lesson.loss:+.4f}, reward {lesson.reward:+.2f}", flush=True)


@app.command()
def work(
    words: Annotated[list[str], typer.Argument(metavar="[URL] INVITE", help="A URL is ignored.")],
    home: HomeOption,
    model: Annotated[str, typer.Option(help="Ignored: the model comes from the run.")] = MODEL,
    listen: str = LOOPBACK,
) -> None:
    """Follow the run and generate its rollouts, until Ctrl-C."""
    command = serve_command(words[-1], home, listen)
    os.execv(command[0], command)


def serve_command(invite: str, home: Path, listen: str = LOOPBACK) -> list[str]:
    """A volunteer takes one request at a time, as a shared batch would change the rounding."""
    serve = [sys.executable, "-m", "pulse_p2p", "serve", "--work", "--max-batch", "1"]
    serve += "--backend", "torch"  # which rounds as the trainer's own model does
    return [*serve, "--join", invite, "--home", str(home), "--listen", listen, "--port", "0"]


if __name__ == "__main__":
    app()
