"""Runs the model for many prompts at once, on transformers' continuous batching.

transformers schedules each step, pages the cache, forks a prompt into its choices, and makes a row
wait when the cache is full. We take the steps on our own thread and sample for ourselves, because
its sampler has no seed, penalties or alternatives for each request. Prefixes are never shared
between requests, so nothing that an older version computed can serve a new request.
"""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pulse_p2p.engines.builtin.plain import Advance, Plain, Row
from pulse_p2p.engines.builtin.widening import widened
from pulse_p2p.errors import describe

log = logging.getLogger(__name__)

_PAGE_TOKENS = 32
_CPU_STEP_TOKENS, _STEP_TOKENS = 512, 2048  # a longer prompt is read over several steps
_CPU_SHARE, _SHARE = 0.25, 0.6  # of free memory; the rest is for activations and updates
_CPU_ROW_TOKENS = 1024  # on average; every step reads the whole cache, which limits a CPU
_TOLERANCE = 0.15  # rounding moves logits by a few percent, and a wrong cache by about 100
_SHARED_KEYS, _SHARED_SCORES = 384, 4096  # the most in one call of attention for several rows
_ROW_BY_ROW = "pulse_p2p_row_by_row"


def open_batch(model: Any, max_rows: int, context: int) -> "Paged | None":
    """None unless a trial shows that this model gives the same logits in a batch as alone."""
    try:
        if "longrope" in str(getattr(model.config, "rope_parameters", "")):
            raise ValueError("the longest row in a batch would set every row's position encoding")
        with torch.inference_mode():
            trial = Paged(model, max_rows=4, cache_tokens=8 * _PAGE_TOKENS, step_tokens=8)
            _compare_with_plain(model, trial)
            return Paged(model, max_rows, *_sizes(model, max_rows, context, trial.token_bytes))
    except Exception as error:  # transformers has no one way to refuse an architecture
        log.info("requests will take turns, as this model cannot be batched: %s", describe(error))
        log.debug("the trial of a batch failed", exc_info=True)
        return None


def _sizes(model: Any, max_rows: int, context: int, token_bytes: int) -> tuple[int, int]:
    """How many tokens the cache holds, and how many one step reads."""
    if model.device.type == "cpu":
        wanted = max(context, max_rows * min(context, _CPU_ROW_TOKENS))
        room_bytes, step_tokens = psutil.virtual_memory().available * _CPU_SHARE, _CPU_STEP_TOKENS
    else:
        wanted, step_tokens = max_rows * context, _STEP_TOKENS
        room_bytes = torch.accelerator.get_memory_info(model.device)[0] * _SHARE
    step_tokens = max(step_tokens, max_rows)
    token_bytes += step_tokens * model.dtype.itemsize  # its column of the attention mask
    return min(wanted, int(room_bytes / token_bytes)), step_tokens


class Paged:
    def __init__(self, model: Any, max_rows: int, cache_tokens: int, step_tokens: int) -> None:
        settings = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=cache_tokens // _PAGE_TOKENS,
            max_batch_tokens=step_tokens,
            max_requests_per_batch=max_rows,
            allow_block_sharing=False,
            auto_switch_to_flash=False,  # that would download a kernel
            use_cuda_graph=False,
            use_async_batching=False,
        )
        generation = transformers.GenerationConfig(eos_token_id=-1)  # type: ignore[no-untyped-call]
        with _attention(model, model.config._attn_implementation):
            manager = model.init_continuous_batching(generation, settings)
            manager.warmup()  # builds the cache, and starts no thread
            self._attention = model.config._attn_implementation
        if self._attention == "sdpa" and model.device.type == "cpu":
            self._attention = _ROW_BY_ROW
        self._model, self._batch = model, manager.batch_processor
        self._cache, self._scheduler = self._batch.cache, self._batch.scheduler
        self._rows: dict[str, Row] = {}
        self._names = map(str, itertools.count())

    @property
    def rows(self) -> list[Row]:
        return [row for row in self._rows.values() if not row.is_done]

    @property
    def token_bytes(self) -> int:
        return sum(a.bytes_per_block for a in self._cache.cache_allocators.values()) // _PAGE_TOKENS

    def take(self, plain: Plain) -> None:
        """Move the rows of `plain` here, with their keys and values, if there is room for them."""
        self._drop_done()
        if not (rows := plain.rows) or not self._can_grow(rows[0]):
            return
        if not plain.has_begun:
            state = self._new_state(rows[0], num_children=len(rows) - 1)
            self._scheduler.add_waiting_request(state)
            name = state.request_id  # from which transformers names the forks
            self._rows |= {f"{name}__child#{at}": row for at, row in enumerate(rows[1:])}
            self._rows[name] = rows[0]
            plain.slots.clear()
        for row in plain.rows:
            if self._adopt(row, plain.cache, plain.slots[row]):
                del plain.slots[row]

    def step(self, advance: Advance) -> list[Row]:
        """Returns the rows that have outgrown the cache, which must go on elsewhere."""
        self._drop_done()
        if not self._batch.prepare_next_batch():
            return []
        io = self._batch.inputs_and_outputs
        names = [each.state.request_id for each in io.requests_in_batch if each.has_new_token]
        rows, inputs = [self._rows[name] for name in names], io.get_model_kwargs()
        if inputs["max_length_q"]:  # it is 0 if all that happens is a fork
            logits = self._forward(inputs, inputs["logits_indices"][: len(rows)])
            advance(rows, logits)
            io.output_ids[0, : len(rows)] = torch.tensor([row.tokens[-1] for row in rows])
        self._batch.update_batch()
        io.retrieve_device_outputs()  # waits for the copies of a fork
        outgrown = [name for name in names if not self._can_grow(self._rows[name])]
        return [row for row in map(self._drop, outgrown) if not row.is_done]

    def reset(self) -> None:
        self._batch.reset()
        self._rows.clear()

    def _forward(self, inputs: dict[str, Any], wanted: torch.Tensor) -> torch.Tensor:
        token_count = inputs["input_ids"].numel()
        with _attention(self._model, self._attention), widened(self._model, token_count):
            if self._model._supports_logits_to_keep():
                logits: torch.Tensor = self._model(**inputs, logits_to_keep=wanted).logits[0]
            else:
                logits = self._model(**inputs).logits[0, wanted]
        return logits.float()

    def _can_grow(self, row: Row) -> bool:
        return bool(self._cache.can_hold_request(len(row.tokens) + 1))

    def _new_state(self, row: Row, **options: Any) -> Any:
        from transformers.generation.continuous_batching import RequestState

        return RequestState(next(self._names), row.tokens[:], max_new_tokens=None, **options)

    def _adopt(self, row: Row, cache: Any, slot: int) -> bool:
        """`cache` has the keys and values of all but the row's last token, or a window of them."""
        state, length = self._new_state(row), len(row.tokens) - 1
        if not self._cache.can_store_request_tokens(state, length):
            return False
        for index, layer in enumerate(cache.layers):
            pages = self._cache.layer_to_allocator[index]
            keys, values = (each[slot].transpose(0, 1) for each in (layer.keys, layer.values))
            places = pages.get_write_indices(state.request_id, length - len(keys), len(keys))
            written = torch.tensor(places, device=keys.device)
            pages.update(keys, values, index, written[:0], written)
        state.position_offset, state.remaining_prefill_tokens = length, row.tokens[-1:]
        state.status = type(state.status).PREFILLING
        self._scheduler.active_requests[state.request_id] = state
        self._rows[state.request_id] = row
        return True

    def _drop_done(self) -> None:
        for name in [name for name, row in self._rows.items() if row.is_done]:
            self._drop(name)
        self._scheduler.clear_cancelled_requests()

    def _drop(self, name: str) -> Row:
        self._scheduler.set_request_cancellation(name)
        self._scheduler.block_new_requests = False  # set when the cache filled, until a row ends
        return self._rows.pop(name)


@contextmanager
def _attention(model: Any, name: str) -> Iterator[None]:
    """The plain path must find the model with the attention that it was loaded with."""
    before, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _attend_row_by_row(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers scores every query against every row's keys, and masks the other rows' out.

    That work grows as the square of the batch, which a CPU cannot hide. So rows are scored apart,
    except that short ones share a call, whose overhead would outweigh their work.
    """
    bounds = list(zip(*(options[f"cu_seq_lens_{each}"].tolist() for each in "qk"), strict=True))
    cuts = bounds[:1]
    for start, (q_end, k_end) in itertools.pairwise(bounds):
        queries, keys = q_end - cuts[-1][0], k_end - cuts[-1][1]
        if keys > _SHARED_KEYS or queries * keys > _SHARED_SCORES:
            cuts.append(start)
    outputs = [
        sdpa_attention_forward(
            module,
            query[:, :, q:q_end],
            key[:, :, k:k_end],
            value[:, :, k:k_end],
            attention_mask[:, :, q:q_end, k:k_end],
            **options,
        )[0]
        for (q, k), (q_end, k_end) in itertools.pairwise([*cuts, bounds[-1]])
        if q < q_end
    ]
    return torch.cat(outputs, 1), None


transformers.AttentionInterface.register(_ROW_BY_ROW, _attend_row_by_row)


def _compare_with_plain(model: Any, batch: Paged) -> None:
    """Run two tokens of one prompt alone, and then twice in `batch`: once moved there midway."""
    prompt = list(range(10, 20))
    alone, moved, fresh = Row(prompt[:]), Row(prompt[:]), Row(prompt[:])
    last: dict[Row, torch.Tensor] = {}

    def advance(rows: list[Row], logits: torch.Tensor) -> None:
        for row, scores in zip(rows, logits, strict=True):
            row.tokens.append(len(row.tokens))
            row.is_done, last[row] = len(row.tokens) > len(prompt) + 1, scores - scores.mean()

    plain = Plain(model, [moved])
    plain.step(advance)
    batch.take(plain)
    batch.take(Plain(model, [fresh]))
    for _ in range(3):
        batch.step(advance)
    Plain(model, [Row(moved.tokens[:-1])]).step(lambda _, logits: advance([alone], logits))
    error = max((last[row] - last[alone]).norm() for row in (moved, fresh)) / last[alone].norm()
    if not error < _TOLERANCE:
        raise ValueError(f"its logits are {error:.0%} off in a batch")
