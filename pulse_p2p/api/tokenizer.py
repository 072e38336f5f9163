"""A version's config, tokenizer and chat template: from a request to token ids, and back.

It needs transformers but not torch. No file that could be code is ever written or read.
"""

import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from jinja2 import TemplateError
from tokenizers.pre_tokenizers import ByteLevel

from pulse_p2p.api.backend import Json, Token
from pulse_p2p.api.grammars.masks import Grammar, Grammars
from pulse_p2p.api.grammars.process import Vocabulary
from pulse_p2p.api.replay import Mixture
from pulse_p2p.api.requests import (
    BadField,
    Chat,
    Completion,
    Detokenize,
    Generation,
    Message,
    PromptTooLong,
    Question,
    Tokenize,
)
from pulse_p2p.api.structured import CALL_MARKS
from pulse_p2p.api.text import UNFINISHED, Choice
from pulse_p2p.api.tools import ToolParser
from pulse_p2p.errors import BadInput, describe
from pulse_p2p.model.differences import OFFLINE, read_config
from pulse_p2p.weights.files import Files, check_files, is_data, is_shard, json_object

_USUAL_CONTEXT = 4096  # for a config that states no limit
_MAX_TOKENIZED = 1 << 18  # /tokenize takes this many tokens even if the context is smaller
_SLICE_CHARS = 1 << 14  # about 10 ms of a tokenizer's time
_TOKENS_PER_CUT = 32  # more than cutting a text in two can add
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_LETTERS = sorted(ByteLevel.alphabet())
_BYTES = sorted(range(256), key=lambda byte: chr(byte) not in _LETTERS)
_BYTE_OF = dict(zip(_LETTERS, _BYTES, strict=True))
_NOT_VARIABLES = {"chat_template", "tokenize", "conversation", "add_generation_prompt"}


class OpenChoice(NamedTuple):
    choice: Choice
    prompt: list[int]
    made: list[int]  # the tokens that it has so far
    limit: int  # the most that it may have


class Texts:
    """What a version's small files say."""

    def __init__(self, files: Files) -> None:
        self.config, self.tokenizer = _load(files)
        config, name = self.config.get_text_config(), "generation_config.json"
        stated = [
            json_object(files.get(name, b"{}"), name).get("eos_token_id"),
            getattr(self.config, "eos_token_id", None),
            getattr(config, "eos_token_id", None),
            self.tokenizer.eos_token_id,
        ]
        ends = (end for each in stated for end in (each if isinstance(each, list) else [each]))
        self.ends = frozenset(end for end in ends if isinstance(end, int) and end >= 0)
        self.context: int = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
        self.vocab_size: int = config.vocab_size
        self.mixture = Mixture.of(config.to_dict())
        self._grammars = Grammars(partial(_vocabulary, self.tokenizer, self.vocab_size, self.ends))
        self._spell = cache(partial(_spell, self.tokenizer))
        self.tokenizer.encode("")  # the first call changes its settings; later ones can overlap

    def has_tokens_of(self, other: "Texts") -> bool:
        """Whether every token id means the same in both."""
        if (self.vocab_size, self.ends) != (other.vocab_size, other.ends):
            return False
        return self is other or self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def prompts(self, request: Generation, max_length: int | None = None) -> list[list[int]]:
        """The prompts as token ids. Text far past the context, or `max_length`, is refused."""
        assert isinstance(request, Completion | Chat)
        if request.prompt_ids:
            return request.prompt_ids
        encode = partial(self._encode, request.add_special_tokens, max_length or self.context)
        given = request.prompts if isinstance(request, Completion) else [self._render(request)]
        return [encode(each) if isinstance(each, str) else each for each in given]

    def limit(self, request: Generation, prompt: list[int]) -> int:
        """How many tokens may follow a prompt. Raises if the model cannot do the request."""
        if not prompt:
            raise BadField("prompt", "the prompt is empty")
        limit = request.limit(len(prompt), self.context)
        request.check_experts(len(prompt), is_mixture=self.mixture is not None)
        resumed = filter(None, request.resume or [])
        self._check_ids(prompt, request.logit_bias, request.stop_token_ids, *resumed)
        if request.min_tokens and len({*self.ends, *request.stop_token_ids}) >= self.vocab_size:
            raise BadField("stop_token_ids", "min_tokens and stop_token_ids rule out every token")
        return limit

    def grammar(self, request: Generation) -> Grammar | None:
        """Raises if the request has a grammar that cannot be used."""
        return self._grammars.open(source) if (source := request.grammar) else None

    def echo(self, request: Generation, prompt: list[int]) -> str:
        return str(self.tokenizer.decode(prompt)) if request.echoes else ""

    def choice(self, request: Generation, number: int, prompt: list[int]) -> Choice:
        decode = partial(self.tokenizer.decode, skip_special_tokens=request.skip_special_tokens)
        if not isinstance(request, Chat):
            return Choice(
                number, request, decode, self.ends, prompt, len(self.echo(request, prompt))
            )
        if not request.tools or request.tool_choice == "none":
            return Choice(number, request, decode, self.ends)
        parser = ToolParser(self.tokenizer, request, prompt)
        # Special tokens stay in the text, since they may be what marks a call.
        return Choice(number, request, self.tokenizer.decode, self.ends, parse=parser.parse)

    def open_choices(self, request: Generation, prompts: list[list[int]]) -> list[OpenChoice]:
        """The choices that are still to be generated, each taken past its tokens in `resume`."""
        limits, count = [self.limit(request, p) for p in prompts], request.n * len(prompts)
        if request.resume is not None and len(request.resume) != count:
            raise BadInput("resume must have one entry for each choice")
        choices = []
        for number, given in enumerate(request.resume or [[]] * count):
            if given is None:
                continue
            prompt, limit = prompts[number // request.n], limits[number // request.n]
            choice = self.choice(request, number, prompt)
            again = (choice.add(Token(t), is_last=at >= limit) for at, t in enumerate(given, 1))
            if any(piece.finish for piece in again):
                raise BadInput("resume has a choice that has already ended")
            choices.append(OpenChoice(choice, prompt, list(given), limit))
        return choices

    def token(self, id_: int, logprob: float | None) -> Token:
        text, raw = self._spell(id_)
        return Token(id_, text, logprob, raw=raw)

    def answer(self, question: Question) -> Json:
        """vLLM's replies to /tokenize, /detokenize and /tokenizer_info."""
        tokenizer = self.tokenizer
        if isinstance(question, Tokenize):
            if isinstance(question.of, Completion) and not isinstance(question.of.prompt, str):
                raise BadInput("the prompt must be one text")
            (ids,) = self.prompts(question.of, max(self.context, _MAX_TOKENIZED))
            spelt = tokenizer.convert_ids_to_tokens(ids) if question.return_token_strs else None
            reply = {"count": len(ids), "tokens": ids, "token_strs": spelt}
            return reply | {"max_model_len": self.context}
        if isinstance(question, Detokenize):
            self._check_ids(question.tokens)
            return {"prompt": tokenizer.decode(question.tokens)}
        settings = tokenizer.init_kwargs.items()
        return {
            **{k: v for k, v in settings if isinstance(v, int) and abs(v) < 2**63},
            **tokenizer.special_tokens_map,
            **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
            "tokenizer_class": type(tokenizer).__name__,
        }

    def _check_ids(self, *groups: Iterable[int]) -> None:
        if not all(0 <= each < self.vocab_size for group in groups for each in group):
            raise BadInput(f"token ids must be from 0 to {self.vocab_size - 1}")

    def _encode(self, add_special_tokens: bool, max_length: int, text: str) -> list[int]:
        """A long text is first counted a slice at a time, so that refusing it costs little."""
        encode, least = partial(self.tokenizer.encode, verbose=False), 0
        for at in range(0, len(text) - _SLICE_CHARS, _SLICE_CHARS):
            least += len(encode(text[at : at + _SLICE_CHARS])) - _TOKENS_PER_CUT
            if least > max_length:
                raise PromptTooLong(least, self.context)
        return list(encode(text, add_special_tokens=add_special_tokens))

    def _render(self, request: Chat) -> str:
        if not self.tokenizer.chat_template:
            raise BadInput("this version has no chat template; use /v1/completions")
        if taken := _NOT_VARIABLES & request.chat_template_kwargs.keys():
            raise BadInput(f"chat_template_kwargs cannot set {min(taken)!r}")
        try:
            template = self.tokenizer.get_chat_template(tools=request.tools or None)
            if request.tools and request.tool_choice != "none" and "tools" not in template:
                raise BadInput("this version's chat template has no place for `tools`")
            text: str = self.tokenizer.apply_chat_template(  # in transformers' sandbox
                _conversation(request.messages, template),
                tools=request.tools or None,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                tokenize=False,
                **request.template_variables,
            )
        except (TemplateError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise BadInput(f"the chat template refused this request: {describe(error)}") from None
        return text


def _load(files: Files) -> tuple[Any, Any]:
    check_files(files)
    config = read_config(files)
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in files if is_data(name) and not is_shard(name)):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(files[name])
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **OFFLINE)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BadInput("it has no tokenizer; publish the tokenizer's files with the weights")
    return config, tokenizer


def _vocabulary(tokenizer: Any, vocab_size: int, ends: frozenset[int]) -> Vocabulary:
    usable_ends = sorted(end for end in ends if end < vocab_size)
    if not (usable_ends and hasattr(tokenizer, "backend_tokenizer")):
        raise BadInput(
            "a grammar needs a tokenizer.json and an end token, and this version lacks one"
        )
    size = max(vocab_size, len(tokenizer))
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), size, usable_ends, CALL_MARKS)


def _spell(tokenizer: Any, id_: int) -> tuple[str, bytes]:
    """A token's text, and its bytes if they are not whole characters."""
    if UNFINISHED not in (text := tokenizer.decode([id_])):
        return text, b""
    name = tokenizer.convert_ids_to_tokens(id_)
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):  # SentencePiece's byte fallback
        return text, bytes.fromhex(byte[1])
    return text, bytes(map(_BYTE_OF.__getitem__, name)) if set(name) <= _BYTE_OF.keys() else b""


def _conversation(messages: list[Message], template: str) -> list[Json]:
    """As in vLLM, a template that has no `developer` role gets one leading `system` message."""
    turns = [_turn(message) for message in messages]
    if re.search("[\"']developer[\"']", template) or all(m.role != "developer" for m in messages):
        return turns
    roles = "system", "developer"
    orders = "\n\n".join(t["content"] for t in turns if t["role"] in roles and t["content"])
    return [{"role": "system", "content": orders}, *(t for t in turns if t["role"] not in roles)]


def _turn(message: Message) -> Json:
    content = message.content or ""
    reasoning = message.reasoning or message.reasoning_content
    calls = [
        {
            "id": call.id,
            "type": call.type,
            "function": {"name": call.function.name, "arguments": _object(call.function.arguments)},
        }
        for call in message.tool_calls or []
    ]
    optional = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
    }
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return {"role": message.role, "content": text} | {k: v for k, v in optional.items() if v}


def _object(arguments: str | Json | None) -> Json:
    """Templates want a mapping. A bad call in the history must not fail every later turn."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments if isinstance(arguments, dict) else {}
