"""Honest and dishonest workers, and the requests that they answer."""

import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from pulse_p2p.api.requests import Completion
from pulse_p2p.api.sampling import process
from pulse_p2p.api.seeded import Draw, pick
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import ask

SYSTEM = "Be helpful."

_TOPICS = """rain bees chess volcanoes bread comets trains jazz taxes sleep glaciers Rome vaccines
bicycles coffee whales algebra libraries magnets deserts elections gardens gravity pianos bridges
owls cheese maps clocks rivers soccer paper viruses Japan inflation salt wolves opera lasers tea
castles forests engines poetry sailing Egypt honey robots stars mirrors law rice snow bats
""".split()  # noqa: SIM905
_TASKS = (
    "Explain {} to a child.",
    "Write a story about {}.",
    "Write a poem about {}.",
    "List three facts about {}.",
    "Describe {} in one sentence.",
    "Write a Python class for {}.",
    "Translate into French: I like {}.",
    "Why do people study {}?",
)
_SAMPLERS: tuple[dict[str, Any], ...] = (
    {},
    {},
    {},
    {"temperature": 0.0},
    {"temperature": 0.3},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    {"temperature": 1.2, "min_p": 0.05, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
)


class Run(NamedTuple):
    """The model that is checked, one that a cheat runs instead, and the share of sums asked."""

    model: str
    other: str
    arithmetic_share: float


class Worker(NamedTuple):
    """How a kind of worker makes its replies. We gather at least `tokens` of them."""

    name: str
    tokens: int
    batch_size: int = 16
    max_tokens: int = 48
    dtype: str = "BF16"  # or "FP32", or "native BF16"
    mixes_samplers: bool = False
    ignore_eos: bool = False
    runs_other: bool = False
    bits: int | None = None
    temperature: float | None = None
    edit: Callable[[str, random.Random], tuple[str, str]] | None = None  # (system, question)


class Reply(NamedTuple):
    job: Completion
    ids: list[int]
    logprobs: list[float]


def one_word_changed(text: str, rng: random.Random) -> tuple[str, str]:
    """The same question about another topic, or with another first digit."""
    if topic := next((each for each in _TOPICS if f" {each}" in text), None):
        return SYSTEM, text.replace(topic, rng.choice([t for t in _TOPICS if t != topic]))
    digit = next(char for char in text if char.isdigit())
    return SYSTEM, text.replace(digit, str(int(digit) % 9 + 1), 1)


def system_changed(text: str, _: random.Random) -> tuple[str, str]:
    return "Be brief.", text


@lru_cache(1)
def reference(name: str) -> tuple[Any, Any]:
    return load_model(name)


@torch.inference_mode()
def answer(run: Run, worker: Worker, rng: random.Random) -> list[Reply]:
    """One batch of different prompts, padded on the left. A row leaves when its reply ends."""
    model = _model(run.other if worker.runs_other else run.model, worker.dtype, worker.bits)
    end = reference(run.model)[1].eos_token_id
    replies, prompts = zip(*(_request(run, worker, rng) for _ in range(worker.batch_size)))  # noqa: B905
    width = max(map(len, prompts))
    ids = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    rows, cache = list(replies), None
    for _ in range(worker.max_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(ids, mask, positions, past_key_values=cache, logits_to_keep=1)
        cache = output.past_key_values
        for logits, reply in zip(output.logits.float(), rows, strict=True):
            job = replace(reply.job, temperature=worker.temperature or reply.job.temperature)
            scores = process(logits, job, job.prompt, [reply.ids], [end])
            draw = Draw(job.seed, 0, len(job.prompt) + len(reply.ids))
            reply.ids.append(int(scores.argmax() if job.is_greedy else pick(scores, [draw])))
            reply.logprobs.append(float(logits[0].log_softmax(0)[reply.ids[-1]]))
        kept = [at for at, row in enumerate(rows) if worker.ignore_eos or row.ids[-1] != end]
        if not kept:
            break
        if len(kept) < len(rows):
            rows, mask = [rows[at] for at in kept], mask[kept]
            cache.reorder_cache(torch.tensor(kept))
        ids = torch.tensor([reply.ids[-1:] for reply in rows])
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return list(replies)


def _request(run: Run, worker: Worker, rng: random.Random) -> tuple[Reply, list[int]]:
    """An empty reply to a new request, and the prompt that the worker gives its model."""
    is_sum = rng.random() < run.arithmetic_share
    text = ask(rng).text if is_sum else rng.choice(_TASKS).format(rng.choice(_TOPICS))
    job = Completion(
        prompt=_prompt(run, SYSTEM, text),
        max_tokens=worker.max_tokens,
        ignore_eos=worker.ignore_eos,
        seed=rng.getrandbits(63),
        **rng.choice(_SAMPLERS) if worker.mixes_samplers else {},
    )
    return Reply(job, [], []), _prompt(run, *worker.edit(text, rng)) if worker.edit else job.prompt


def _prompt(run: Run, system: str, text: str) -> list[int]:
    tokenizer = reference(run.model)[1]
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{system} {text}")
    chat = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return tokenizer.encode(
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    )


@lru_cache(1)
def _model(name: str, dtype: str, bits: int | None) -> Any:
    if dtype == "FP32":
        return reference(name)[0]
    model, _ = load_model(name, torch.bfloat16)
    for layer in model.modules():
        if not isinstance(layer, torch.nn.Linear):
            continue
        if bits and layer is not model.lm_head:
            layer.weight.data = _quantised(layer.weight.data, bits)
        if dtype == "BF16":
            _multiply_in_fp32(layer)
    return model


def _multiply_in_fp32(layer: torch.nn.Linear) -> None:
    """BF16 in, FP32 sums, BF16 out, as on a GPU. A CPU without BF16 does this much faster."""
    weight, bias = layer.weight.float(), None if layer.bias is None else layer.bias.float()
    layer.forward = lambda x: torch.nn.functional.linear(x.float(), weight, bias).bfloat16()


def _quantised(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """Rounded to the nearest level, with a scale and an offset for every 32 weights."""
    groups = weight.float().view(-1, 32)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low).clamp(min=1e-9) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low).view_as(weight).bfloat16()
