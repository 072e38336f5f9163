"""A tiny model that calls a tool, for checks of many turns. Small published models cannot."""

import random
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from tests.model.models import byte_tokenizer, tiny

CONTEXT = 256
_MOST_STEPS = 3000
_QWENS_MARKS = [  # by which verifiers' renderers find turns and calls
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>"),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}<|im_start|>assistant\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% elif m.role != 'system' %}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def train_caller(folder: Path) -> None:
    """Teach a tiny model to look a key up, and then to repeat whatever code the tool gives."""
    tokenizer, draw = byte_tokenizer(TEMPLATE), random.Random(0)
    tokenizer.add_tokens(_QWENS_MARKS)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": CONTEXT}
    model = tiny(vocab_size=len(tokenizer), dtype=torch.float32, initializer_range=0.05, **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def example() -> str:
        key, code = draw.choice("abcdefgh"), draw.randrange(10, 100)
        call = {"function": {"name": "codes_find", "arguments": {"key": key}}}
        turns = [
            {"role": "user", "content": f"Code of {key}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": str(code)},
            {"role": "assistant", "content": f"It is {code}."},
        ]
        return tokenizer.apply_chat_template(turns, tools=[call], tokenize=False)

    recent = 1.0
    for step in range(_MOST_STEPS):
        ids = torch.tensor(tokenizer([example() for _ in range(8)]).input_ids)
        output = model(ids, labels=ids)
        # The code's two digits, before the full stop and the end, are by far the hardest to learn.
        copying = cross_entropy(output.logits[:, -5:-3].flatten(0, 1), ids[:, -4:-2].flatten())
        if (recent := 0.95 * recent + 0.05 * copying.item()) < 0.02 and step > 400:
            break
        (output.loss + 0.1 * copying).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
