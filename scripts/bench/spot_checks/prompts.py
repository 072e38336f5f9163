"""Requests for the real models, and the sampling settings that they come with."""

import random
from typing import Any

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
_LONG_TASKS = (
    "Write a long story about {}.",
    "Write a detailed essay about {}.",
    "Write a Python program for {}, and explain it step by step.",
)
SAMPLERS: tuple[dict[str, Any], ...] = (
    {},
    {},
    {},
    {"temperature": 0.0},
    {"temperature": 0.3},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    {"temperature": 0.8, "top_p": 0.95, "logprobs": 3, "logprobs_mode": "processed_logprobs"},
    {"temperature": 1.2, "min_p": 0.05, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
)


def question(rng: random.Random, *, is_long: bool = False) -> str:
    return rng.choice(_LONG_TASKS if is_long else _TASKS).format(rng.choice(_TOPICS))


def about_another_topic(text: str, rng: random.Random) -> str:
    topic = next(each for each in _TOPICS if f" {each}" in text)
    return text.replace(topic, rng.choice([each for each in _TOPICS if each != topic]))


def chat(tokenizer: Any, text: str, system: str = SYSTEM) -> list[int]:
    turns = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    rendered = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(rendered, add_special_tokens=False)
