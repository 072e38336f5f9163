"""Our sampler as a logits processor, for either of vLLM's model runners.

A draw depends only on the order and the tokens so far, which vLLM keeps. So nothing here is lost
when a request is preempted, and every rank of a parallel engine draws the same token.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from pulse_p2p.api.backend import LEAST_LOGPROB
from pulse_p2p.api.sampling import draw, logprobs_of
from pulse_p2p.api.seeded import Draw
from pulse_p2p.engines.plugins.orders import FIELD, Order


class _Entry(NamedTuple):
    order: Order
    group: object  # equal for requests whose rows can be drawn together


class _Row(NamedTuple):
    number: int  # in the batch
    entry: _Entry
    prompt: Sequence[int] | torch.Tensor
    made: Sequence[int] | torch.Tensor


class Processor(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, _config: object, states: Any, *_: object) -> None:
        """The older runner gives a device in place of `states`, and never needs them."""
        self._states = states
        self._slots: dict[int, _Entry | None] = {}
        self._batch: dict[int, tuple[_Entry, list[int], list[int], list[int]]] = {}

    @classmethod
    def validate_params(cls, params: Any) -> None:
        """vLLM answers 400 to a `ValueError` here. Any error later would end the whole engine."""
        try:
            _entry_of(params)
        except (msgspec.DecodeError, TypeError) as error:
            raise ValueError(f"{FIELD} is not an order: {error}") from None

    def apply(self, logits: torch.Tensor, context: Any = None) -> torch.Tensor:
        groups: dict[object, list[_Row]] = defaultdict(list)
        for row in self._batch_rows() if context is None else self._slot_rows(context):
            groups[row.entry.group].append(row)
        for rows in groups.values():
            where = torch.tensor([row.number for row in rows], device=logits.device)
            logits[where] = _answers(logits[where], rows)
        return logits

    # The newer runner gives each request a slot, and keeps the slots' tokens on the device.

    def add_request(self, slot: int, params: Any) -> bool:
        self._slots[slot] = _entry_of(params)
        return self._slots[slot] is not None

    def _slot_rows(self, context: Any) -> Iterator[_Row]:
        """Without speculative decoding, a request has one row, and its length is exact."""
        lengths = context.seq_lens_upper_bound_np.tolist()
        for index, slot in enumerate(context.idx_mapping_np.tolist()):
            if entry := self._slots.get(slot):
                ids = self._states.all_token_ids.gpu[slot, : lengths[index]]
                cut = entry.order.prompt_length
                yield _Row(index, entry, ids[:cut], ids[cut:])

    # The older one moves requests about in its batch, and appends to a list for each.

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, update: Any) -> None:
        from vllm.v1.sample.logits_processor.builtin import process_dict_updates

        def admit(params: Any, ids: list[int], drawn: list[int]) -> object:
            if not (entry := _entry_of(params)):
                return None
            cut = entry.order.prompt_length
            return entry, ids[:cut], ids[cut:], drawn

        process_dict_updates(self._batch, update, admit)

    def _batch_rows(self) -> Iterator[_Row]:
        for index, (entry, prompt, given, drawn) in self._batch.items():
            yield _Row(index, entry, prompt, given + drawn if given else drawn)


with suppress(ImportError):  # 0.35 has only the newer runner
    from vllm.v1.sample.logits_processor import LogitsProcessor as OlderLogitsProcessor

    OlderLogitsProcessor.register(Processor)


def _entry_of(params: Any) -> _Entry | None:
    if (text := (params.extra_args or {}).get(FIELD)) is None:
        return None
    order = Order.decode(text)
    reads_prompt = order.rules.request.repetition_penalty != 1
    return _Entry(order, object() if reads_prompt else msgspec.json.encode(order.rules))


def _answers(logits: torch.Tensor, rows: list[_Row]) -> torch.Tensor:
    """The rows that tell vLLM what was drawn, as orders.py describes them."""
    rules = rows[0].entry.order.rules
    draws = [
        Draw(entry.order.seed, entry.order.choice, len(prompt) + len(made))
        for _, entry, prompt, made in rows
    ]
    is_finite = logits.amax(1, keepdim=True).isfinite()
    logits = logits.where(is_finite, 0.0)
    made = [row.made for row in rows]
    picked, scores = draw(logits, rules.request, rows[0].prompt, made, draws, rules.ends)
    answers = logprobs_of(scores if rules.request.wants_processed_logprobs else logits)
    answers.scatter_(1, picked[:, None], -answers.gather(1, picked[:, None]))
    return answers.where(is_finite, LEAST_LOGPROB)
