"""Rollouts from volunteers for TRL's GRPOTrainer.

TRL's docstring says that `rollout_func` gets each prompt once. Its code repeats each prompt
`num_generations` times, deals the copies out to its processes, and wants one completion for each.
"""

from itertools import groupby
from typing import Any

from pulse_p2p.api.requests import MAX_CHOICES
from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.rollouts.client import TIMEOUT_S, Client, Rollout
from pulse_p2p.trainers.callback import PublishCallback

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
}
_LOCAL = {"pad_token_id", "bos_token_id", "cache_implementation"}  # they don't change a sample
_NO_GATEWAY = "rollout_func needs callbacks=[PublishCallback(home, gateway=True)]"


def rollout_func(
    prompts: list[Any],
    trainer: Any,
    *,
    url: str | None = None,
    api_key: str | None = None,
    timeout_s: float = TIMEOUT_S,
) -> dict[str, Any]:
    """Has volunteers generate a GRPOTrainer's completions, with the trainer's current weights.

        GRPOTrainer(
            ...,
            callbacks=[PublishCallback("my-run", gateway=True)],
            rollout_func=rollout_func,
        )

    Set the options with `functools.partial`. docs/api.md describes them.
    """
    from accelerate.utils import gather_object  # joins every process's list, in order of rank

    callback, sampling = _callback_of(trainer), _sampling_of(trainer)
    prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
    shares = gather_object([prompt_ids])
    if any(gather_object([bool(images)])):
        raise BadInput("volunteers cannot be sent images; use prompts of text alone")

    # TRL takes its rollouts to be on-policy, and corrects for no difference in the weights.
    if not any(gather_object([callback.has_published(trainer.state)])):
        callback.publish_now(trainer.model, trainer.state, trainer.processing_class)

    # Only the process that publishes can be sure to reach the gateway, so it asks for all.
    outcomes: list[list[Rollout] | PulseError] = []
    if callback.has_published(trainer.state):
        try:
            client = _client(callback, url, api_key, timeout_s)
            outcomes.append(_ask(client, callback, [p for s in shares for p in s], sampling))
        except PulseError as error:  # the other processes must not be left waiting
            outcomes.append(error)
    (outcome,) = gather_object(outcomes)
    if isinstance(outcome, PulseError):
        raise outcome

    start = sum(map(len, shares[: trainer.accelerator.process_index]))
    ours = outcome[start : start + len(prompts)]
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": [each.tokens for each in ours],
        # TRL compares these with logprobs after temperature. Given None, it uses its own.
        "logprobs": [each.logprobs for each in ours] if trainer.temperature == 1 else None,
        "pulse_worker": [each.worker for each in ours],
        "pulse_checked": [each.checked for each in ours],
    }


def _callback_of(trainer: Any) -> PublishCallback:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, PublishCallback):
            return callback
    raise BadInput(_NO_GATEWAY)


def _sampling_of(trainer: Any) -> dict[str, Any]:
    """What TRL would give to `generate`, as a request's fields. The gateway refuses any others."""
    if trainer.use_vllm:
        raise BadInput("volunteers take the place of vLLM; set use_vllm=False")
    if trainer.tools:
        raise BadInput("TRL generates the turns after a tool call itself; remove `tools`")
    given = {k: v for k, v in trainer.generation_kwargs.items() if v is not None}
    fields = {_RENAMED.get(k, k): v for k, v in given.items() if k not in _LOCAL}
    if "max_tokens" not in fields:
        raise BadInput("volunteers need a limit on their replies; set max_completion_length")
    if not fields.pop("do_sample", True):
        fields["temperature"] = 0
    if isinstance(end := fields.get("stop_token_ids"), int):
        fields["stop_token_ids"] = [end]
    if suppressed := fields.pop("suppress_tokens", None):
        fields["logit_bias"] = dict.fromkeys(suppressed, -100)
    return fields


def _client(
    callback: PublishCallback, url: str | None, api_key: str | None, timeout_s: float
) -> Client:
    if url:
        return Client(url, api_key, timeout_s)
    seeder = callback.publisher._seeder
    if not (seeder and (url := seeder.gateway_url())):
        raise BadInput(f"{_NO_GATEWAY}, or the `url` of a gateway")
    return Client(url, api_key or seeder.gateway_key, timeout_s)


def _ask(
    client: Client, callback: PublishCallback, prompts: list[list[int]], sampling: dict[str, Any]
) -> list[Rollout]:
    """The copies of a prompt go as one request, so that a volunteer reads it only once."""
    counts = [(prompt, len(list(copies))) for prompt, copies in groupby(prompts)]
    requests = [
        {**sampling, "prompt": prompt, "n": min(left, MAX_CHOICES)}
        for prompt, count in counts
        for left in range(count, 0, -MAX_CHOICES)
    ]
    newest = callback.newest
    assert newest and newest.version is not None and newest.weights_id
    groups = client.roll_out(requests, newest.version, newest.weights_id)
    return [rollout for group in groups for rollout in group]
