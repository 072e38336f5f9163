"""Publishing from transformers' Trainer, and so from TRL."""

import os
from collections.abc import Iterable
from typing import Any, Self

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pulse_p2p.errors import BadInput
from pulse_p2p.publishing.publisher import Publication, Publisher


class PublishCallback(TrainerCallback):
    """Publishes the starting weights, then every `every` optimiser steps, and the last step.

    Give it a Publisher, or a home and a Publisher's options. It never closes the Publisher, so
    peers can still fetch the last version after `train()` returns.
    """

    def __init__(
        self, publisher: Publisher | str | os.PathLike[str], *, every: int = 1, **options: Any
    ) -> None:
        if every < 1:
            raise BadInput(f"every must be 1 or more, not {every}")
        if not isinstance(publisher, Publisher):
            publisher = Publisher(publisher, **options)
        elif options:
            raise BadInput(f"give {min(options)} to the Publisher itself")
        self.publisher = publisher
        self.newest: Publication | None = None
        self.every = every
        self._has_last_step = False

    @classmethod
    def among(cls, callbacks: Iterable[Any] | None, needer: str) -> Self:
        for callback in callbacks or ():
            if isinstance(callback, cls):
                return callback
        raise BadInput(f"{needer} needs callbacks=[PublishCallback(home, gateway=True)]")

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._has_last_step, self.newest = False, None
        if self.publisher.tokenizer is None:
            self.publisher.tokenizer = kwargs.get("processing_class")
        self.publisher.find_origin(kwargs["model"])
        if state.global_step == 0:  # a resumed trainer carries on with its next step
            self.newest = self.publisher.publish(kwargs["model"], step=0)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_training_stop:
            self._publish_last(kwargs["model"], state)
        elif state.global_step % self.every == 0:
            self.newest = self.publisher.publish(kwargs["model"], step=state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._has_last_step or args.load_best_model_at_end:
            self._publish_last(kwargs["model"], state)
        self.publisher.wait()

    def has_published(self, state: TrainerState) -> bool:
        """Whether `newest` is the trainer's current step. False on ranks that only gather."""
        newest = self.newest
        return bool(newest and not newest.skipped and newest.step == state.global_step)

    def publish_now(self, model: Any, state: TrainerState, tokenizer: Any = None) -> None:
        if self.publisher.tokenizer is None:
            self.publisher.tokenizer = tokenizer
        self.publisher.wait()  # so that this one is never skipped
        self.newest = self.publisher.publish(model, step=state.global_step)

    def _publish_last(self, model: Any, state: TrainerState) -> None:
        self.publish_now(model, state)
        self._has_last_step = True
