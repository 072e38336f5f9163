"""Rollouts from volunteers for TRL's GRPOTrainer.

TRL's docstring says that `rollout_func` gets each prompt once. Its code repeats each prompt
`num_generations` times, deals the copies out to its processes, and wants one completion for each.
"""

from itertools import groupby
from typing import Any

from accelerate.utils import gather_object  # joins every process's list, in order of rank
from transformers import TrainerCallback
from trl.data_utils import prepare_multimodal_messages

from pulse_p2p.api.requests import MAX_CHOICES
from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.rollouts.client import Group, Rollout, Rollouts
from pulse_p2p.rollouts.client.rollouts import TIMEOUT_S, Unweighed
from pulse_p2p.trainers.callback import PublishCallback

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
}
_LOCAL = {"pad_token_id", "bos_token_id", "cache_implementation"}  # they don't change a sample

Outcome = list[Rollout | None]  # None stands for a prompt that is too long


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

    Set the options with `functools.partial`. They are those of `Rollouts`.
    """
    callback = PublishCallback.among(trainer.callback_handler.callbacks, "rollout_func")
    sampling = _sampling_of(trainer)
    if any(gather_object([any(map(_has_image, prompts))])):
        raise BadInput("volunteers cannot be sent images; use prompts of text alone")
    prompt_ids = [_tokenized(prompt, trainer) for prompt in prompts]
    # The ranks of a tensor-parallel group hold one model, and must all get the same completions.
    shares = gather_object([prompt_ids])[:: _tp_size(trainer)]

    # TRL takes its rollouts to be on-policy, and corrects for no difference in the weights.
    if not any(gather_object([callback.has_published(trainer.state)])):
        callback.publish_now(trainer.model, trainer.state, trainer.processing_class)

    # Only the process that publishes can be sure to reach the gateway, so it asks for all.
    outcomes: list[Outcome | PulseError] = []
    if callback.has_published(trainer.state):
        try:
            link = _Link.of(trainer)
            link.connect(callback, url=url, api_key=api_key, timeout_s=timeout_s)
            sampling["version"] = callback.newest and callback.newest.version
            outcomes.append(link.ask([prompt for share in shares for prompt in share], sampling))
        except PulseError as error:  # the other processes must not be left waiting
            outcomes.append(error)
    (outcome,) = gather_object(outcomes)
    if isinstance(outcome, PulseError):
        raise outcome

    start = sum(map(len, shares[: trainer.accelerator.process_index // _tp_size(trainer)]))
    made = _as_trl_wants(prompt_ids, outcome[start : start + len(prompts)], trainer)
    if None not in outcome:
        del made["env_mask"]
    return made


def _as_trl_wants(prompt_ids: list[list[int]], ours: Outcome, trainer: Any) -> dict[str, Any]:
    """A prompt that is too long is cut to one token, and gets an end token that is not learnt."""
    end = [_tokenizer_of(trainer).eos_token_id]
    pairs = zip(prompt_ids, ours, strict=True)
    return {
        "prompt_ids": [prompt if each else prompt[-1:] for prompt, each in pairs],
        "completion_ids": [each.tokens if each else end for each in ours],
        "logprobs": [each.logprobs if each else [0.0] for each in ours],
        "env_mask": [[1] * len(each.tokens) if each else [0] for each in ours],
        "pulse_worker": [each.worker if each else "" for each in ours],
        "pulse_checked": [each.checked if each else False for each in ours],
    }


class _Link(TrainerCallback):
    """One trainer's client. It also reports the trainer's rewards, and adds to its log."""

    def __init__(self, trainer: Any) -> None:
        self._options: dict[str, Any] | None = None  # None while there is no open client
        self._rollouts: Rollouts
        self._unscored: list[tuple[Group, int]] = []  # each with the place of its first rollout
        score, log = trainer._calculate_rewards, trainer.log  # TRL has no hook that sees rewards

        def score_and_report(*arguments: Any) -> Any:
            self._report(by_function := score(*arguments), trainer)
            return by_function

        def log_with_ours(logs: dict[str, float], *arguments: Any, **options: Any) -> None:
            log(logs | (self._rollouts.stats() if self._options else {}), *arguments, **options)

        trainer._calculate_rewards, trainer.log = score_and_report, log_with_ours

    @classmethod
    def of(cls, trainer: Any) -> "_Link":
        callbacks = trainer.callback_handler.callbacks
        if not (link := next((each for each in callbacks if isinstance(each, cls)), None)):
            trainer.add_callback(link := cls(trainer))
        return link

    def connect(self, callback: PublishCallback, **options: Any) -> None:
        if options != self._options:
            self.on_train_end()
            self._rollouts = Rollouts(
                callback.publisher,
                max_staleness=0,
                weighs_logprobs=False,  # TRL does so only with `use_vllm`
                **options,
            )
            self._options = options

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._options:
            self._options = None
            self._rollouts.close()

    def ask(self, prompts: list[list[int]], sampling: dict[str, Any]) -> Outcome:
        """The copies of a prompt go as one request, so that a volunteer reads it only once."""
        rows, place = [], 0
        for prompt, copies in groupby(prompts):
            for left in range(len(list(copies)), 0, -MAX_CHOICES):
                fields = {**sampling, "n": min(left, MAX_CHOICES)}
                rows.append({"prompt": prompt, "sampling": fields, "place": place})
                place += fields["n"]
        try:
            groups = next(self._rollouts.batches(rows, len(rows)), [])
        except Unweighed as error:
            raise BadInput(f"{error}, or use pulse_p2p.AsyncGRPOTrainer") from None
        self._unscored = [(group, group.row["place"]) for group in groups]
        outcome: Outcome = [None] * len(prompts)
        for group, place in self._unscored:
            outcome[place : place + len(group.rollouts)] = group.rollouts
        return outcome

    def _report(self, by_function: Any, trainer: Any) -> None:
        """`by_function` has a row for each completion of each rank, and NaN where there is none."""
        rewards = (by_function.cpu() * trainer.reward_weights.cpu()).nansum(1)
        rewards[by_function.cpu().isnan().all(1)] = float("nan")
        by_rank = rewards.view(trainer.accelerator.num_processes, -1)
        rewards = by_rank[:: _tp_size(trainer)].flatten().tolist()
        for group, place in self._unscored:
            self._rollouts.report(group, rewards[place : place + len(group.rollouts)])
        self._unscored = []


def _tp_size(trainer: Any) -> int:
    parallelism = trainer.accelerator.parallelism_config
    return int(parallelism.tp_size) if parallelism else 1


def _tokenizer_of(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def _has_image(prompt: Any) -> bool:
    contents = [] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return any(part["type"] != "text" for c in contents if isinstance(c, list) for part in c)


def _tokenized(prompt: Any, trainer: Any) -> list[int]:
    """As TRL does it when it generates for itself."""
    tokenizer = _tokenizer_of(trainer)
    if not isinstance(prompt, str):
        if tokenizer is not trainer.processing_class:  # a processor wants content in parts
            prompt = prepare_multimodal_messages(prompt)
        rendered = trainer.processing_class.apply_chat_template(
            prompt,
            chat_template=trainer.chat_template,
            add_generation_prompt=True,
            tokenize=False,
            **trainer.chat_template_kwargs,
        )
        if tokenizer is trainer.processing_class:  # its template writes the special tokens
            return list(tokenizer.encode(rendered, add_special_tokens=False))
        prompt = rendered
    has_start = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
    return list(tokenizer.encode(prompt, add_special_tokens=not has_start))


def _sampling_of(trainer: Any) -> dict[str, Any]:
    """What TRL would give to `generate`, as a request's fields. The gateway refuses any others."""
    if trainer.use_vllm:
        raise BadInput("volunteers take the place of vLLM; set use_vllm=False")
    if trainer.tools or trainer.environment_factories:
        raise BadInput(
            "GRPOTrainer generates the turns after a tool call itself; "
            "remove `tools`, or use pulse_p2p.AsyncGRPOTrainer, which takes tools and environments"
        )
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
