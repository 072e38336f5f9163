import re

from datasets import Dataset
from trl import AsyncGRPOConfig

import pulse_p2p


def right(completions, answer, **_):
    numbers = [re.findall(r"\d+", each[-1]["content"]) for each in completions]
    return [float(found[-1:] == [truth]) for found, truth in zip(numbers, answer, strict=True)]


def brief(completion_ids, **_):
    return [-len(ids) / 16 for ids in completion_ids]


if __name__ == "__main__":  # TRL computes rewards in a second process, which imports this file
    sums = [
        {"prompt": [{"role": "user", "content": f"What is {x} + {y}?"}], "answer": str(x + y)}
        for x in range(1, 10)
        for y in range(1, 10)
    ]
    callback = pulse_p2p.PublishCallback("my-run", gateway=True)
    print("Volunteers join with:", callback.publisher.invite, flush=True)
    pulse_p2p.AsyncGRPOTrainer(  # in place of trl.AsyncGRPOTrainer
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        reward_funcs=[right, brief],
        args=AsyncGRPOConfig(
            max_steps=20, learning_rate=2e-5, max_completion_length=16, token_budget=384, bf16=False
        ),
        train_dataset=Dataset.from_list(sums).shuffle(seed=0),
        callbacks=[callback],
    ).train()
