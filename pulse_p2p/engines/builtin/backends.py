"""The two back ends, each as a way to build a model and a way to run it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pulse_p2p.engines.builtin.packed import open_runner
from pulse_p2p.engines.builtin.runner import Runner
from pulse_p2p.engines.choices import Backend
from pulse_p2p.errors import BadInput
from pulse_p2p.model.loading import Recipe, usable_device
from pulse_p2p.weights.precision import Precision

# Takes the model, the most rows in a batch, the model's context, and the most bytes of its cache.
OpenRunner = Callable[[Any, int, int, int | None], Runner]


def choose(
    backend: Backend, precision: Precision, device: str | None, dtype: str
) -> tuple[Recipe, OpenRunner]:
    if backend != Backend.LLAMA_CPP:
        return Recipe(usable_device(device), dtype, precision), open_runner
    if dtype != "auto":
        raise BadInput("the llama.cpp back end keeps the published dtype, so it takes no --dtype")
    from pulse_p2p.engines.builtin.llama import library
    from pulse_p2p.engines.builtin.llama.runner import Llama
    from pulse_p2p.engines.builtin.llama.weights import Weights

    build = partial(Weights, device=library.usable_device(device))
    return Recipe(torch.device("cpu"), dtype, precision, build), Llama
