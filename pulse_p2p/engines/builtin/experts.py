"""Finds the experts of a mixture in a transformers model, and notes which of them a pass uses."""

import inspect
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pulse_p2p.api.replay import Mixture
from pulse_p2p.errors import describe

log = logging.getLogger(__name__)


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
        """None unless a trial shows that the model uses its experts as its config says."""
        mixture = Mixture.of(model.config.get_text_config().to_dict())
        if not (mixture and (layers := routed_layers(model))):
            return None
        recorder, ids = cls(mixture, layers), torch.tensor([[0, 1]], device=model.device)
        try:
            with torch.inference_mode(), recorder.recording(recorder.empty(2), slice(None)):
                model(input_ids=ids)
        except Exception as error:  # such a model can still be served
            log.info("this model's routed experts cannot be reported: %s", describe(error))
            return None
        return recorder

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
