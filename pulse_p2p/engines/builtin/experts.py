"""Finds the experts of a mixture in a transformers model, and notes which of them a pass uses."""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pulse_p2p.api.replay import Mixture


class RoutedLayer(NamedTuple):
    number: int
    block: Any  # the module that chooses the experts, and then calls them
    experts: Any  # is called with the tokens, the ids of their experts, and those experts' weights


def routed_layers(model: Any) -> list[RoutedLayer]:
    """Empty for a dense model, and for the few mixtures that never name their experts by id."""
    return [
        RoutedLayer(int(found[2]), model.get_submodule(found[1]), module)
        for name, module in model.named_modules()
        if (found := re.fullmatch(r"(\D*\.(\d+)\b\D*)\.experts", name))
        and len(inspect.signature(module.forward).parameters) >= 3
    ]


class Recorder:
    def __init__(self, mixture: Mixture, layers: list[RoutedLayer]) -> None:
        self.mixture, self._layers = mixture, layers

    @classmethod
    def of(cls, model: Any) -> "Recorder | None":
        mixture = Mixture.of(model.config.get_text_config().to_dict())
        return cls(mixture, layers) if mixture and (layers := routed_layers(model)) else None

    def empty(self, token_count: int) -> NDArray[Any]:
        mixture = self.mixture
        return np.zeros((token_count, mixture.layers, mixture.per_token), mixture.dtype)

    @contextmanager
    def recording(self, into: NDArray[Any], rows: NDArray[np.int64] | slice) -> Iterator[None]:
        """Around one pass. Its tokens' experts go to these rows of an array from `empty`."""
        chosen: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for layer in self._layers:
                hook = layer.experts.register_forward_pre_hook(lambda _, a: chosen.append(a[1]))
                hooks.enter_context(hook)
            yield
        ids = torch.stack([each.flatten(0, -2) for each in chosen], 1).cpu().numpy()
        found = self.empty(len(ids))
        found[:, [layer.number for layer in self._layers]] = ids
        into[rows] = found
