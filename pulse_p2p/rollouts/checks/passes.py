"""Our model's logits for a reply, and how far BF16 arithmetic moves them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_ROWS_AT_ONCE = 128  # each is as long as the vocabulary
_MEASURED_LOGITS = 8  # the highest of each row, since the others are seldom picked


def logits_of(
    model: Any, ids: Sequence[int], count: int, *, as_bf16: bool = False
) -> Iterator[torch.Tensor]:
    """The logits that the last `count` of `ids` were drawn from, a slice at a time.

    The layers run once. Later slices run only the model's head, whose last steps differ from one
    architecture to another, so we call the whole model and have its body repeat its answer.
    """
    inputs, body = torch.tensor([ids[:-1]], device=model.device), model.base_model
    answers: list[Any] = []

    def run_once(*args: Any, **kwargs: Any) -> Any:
        if not answers:
            answers.append(type(body).forward(body, *args, **kwargs))
        return answers[0]

    positions = torch.arange(len(ids) - 1, device=model.device)[-count:]
    for rows in torch.split(positions, _ROWS_AT_ONCE):
        with ExitStack() as stack:
            body.forward = run_once
            stack.callback(delattr, body, "forward")
            if as_bf16:
                stack.enter_context(_rounding(model))
            logits = model(input_ids=inputs, use_cache=False, logits_to_keep=rows).logits[0]
        yield logits if len(logits) == len(rows) else logits[rows]  # a few models give them all


def noise_between(exact: torch.Tensor, rounded: torch.Tensor) -> list[float]:
    """For each row, the spread of the error in its highest logits."""
    top = exact.topk(min(_MEASURED_LOGITS, exact.shape[1]))
    return (rounded.gather(1, top.indices) - top.values).std(1).tolist()


@contextmanager
def _rounding(model: torch.nn.Module) -> Iterator[None]:
    """Round what passes between an FP32 model's modules to BF16.

    That needs no second copy of the weights, and on a CPU without BF16 it is 8 times faster.
    """
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(lambda _, __, out: _rounded(out)))
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x: _rounded(x)))
        yield


def _rounded(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_rounded, value))
    is_fp32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return value.bfloat16().float() if is_fp32 else value
