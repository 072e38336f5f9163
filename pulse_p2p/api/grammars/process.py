"""A program that runs llguidance for one tokenizer, and answers its parent's calls one by one.

llguidance bounds its parser, but a short grammar can still overflow its stack or keep it busy for
minutes. Here that ends only this process. It is run as a file, so that it starts at once.
"""

import resource
import signal
import time
from collections import defaultdict
from functools import lru_cache
from multiprocessing.connection import Connection

import llguidance
import msgspec

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_COMPILED = 64  # grammars that are kept, since a trainer sends the same ones again and again


class Vocabulary(msgspec.Struct):
    """The first message. It is answered with an empty `Answer`."""

    tokenizer: str  # the text of a tokenizer.json, or "byte"
    size: int | None
    ends: list[int] | None
    marks: dict[str, str]  # the rules that a grammar of the format "calls" leaves to be defined


class Call(msgspec.Struct):
    grammar: int  # the parent's number for it
    source: tuple[str, str] | None  # its format and text, if this process has not had them
    tokens: dict[int, list[int]]  # that each of these choices has made since its last call
    budget_s: float  # of CPU time
    ended: list[int]  # grammars that will not be used again


class Answer(msgspec.Struct):
    masks: list[bytes | None] = []  # a bit for each token; None if the choice broke the grammar
    spent_s: float = 0.0
    error: str = ""


class _Walk:
    """One choice's way through a grammar. After an end token, only end tokens may follow."""

    def __init__(self, start: llguidance.LLMatcher, tokenizer: llguidance.LLTokenizer) -> None:
        self._matcher, self._ends = start.deep_copy(), set(tokenizer.eos_tokens)
        self._size_bytes = (tokenizer.vocab_size + 31) // 32 * 4
        self._has_ended = self._is_broken = False

    def mask_after(self, tokens: list[int]) -> bytes | None:
        matcher = self._matcher
        for token in tokens:
            if self._has_ended or token in self._ends:
                self._is_broken |= not (token in self._ends and matcher.is_accepting())
                self._has_ended = True
            elif matcher.is_stopped() or not matcher.validate_tokens([token]):
                self._is_broken = True
            else:
                matcher.consume_token(token)
        if self._has_ended or matcher.is_stopped():
            mask = sum(1 << end for end in self._ends).to_bytes(self._size_bytes, "little")
        else:
            mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return None if self._is_broken else mask


class _Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = llguidance.LLTokenizer(
            vocabulary.tokenizer, vocabulary.size, vocabulary.ends
        )
        self._marks = "".join(f"\n{k}: {self._spelt(v)}" for k, v in vocabulary.marks.items())
        self._compiled = lru_cache(_COMPILED)(self._compile)
        self._walks: dict[int, dict[int, _Walk]] = {}

    def masks(self, call: Call) -> list[bytes | None]:
        for number in call.ended:
            self._walks.pop(number, None)
        if call.source:
            start = self._compiled(*call.source)
            self._walks[call.grammar] = defaultdict(lambda: _Walk(start, self._tokenizer))
        walks = self._walks[call.grammar]
        return [walks[choice].mask_after(tokens) for choice, tokens in call.tokens.items()]

    def _compile(self, format_: str, text: str) -> llguidance.LLMatcher:
        if format_ == "calls":
            format_, text = "lark", text + self._marks
        grammar = llguidance.grammar_from(format_, text)  # type: ignore[arg-type]
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)

    def _spelt(self, mark: str) -> str:
        first, *rest = self._tokenizer.tokenize_str(mark, parse_special=True)
        is_token = not rest and self._tokenizer.is_special_token(first)
        return f"<[{first}]>" if is_token else f'"{mark}"'


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(0)
    grammars = _Grammars(msgspec.msgpack.decode(parent.recv_bytes(), type=Vocabulary))
    answer = Answer()
    while True:  # until the parent hangs up, which raises
        parent.send_bytes(msgspec.msgpack.encode(answer))
        call, began = msgspec.msgpack.decode(parent.recv_bytes(), type=Call), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, call.budget_s)  # the signal ends this process
        try:
            answer = Answer(grammars.masks(call), time.process_time() - began)
        except ValueError as error:
            answer = Answer(error=str(error) or "it is not valid")
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
