"""What can be checked exactly, with the tokenizer alone: the prompt, the text and the ending.

Every volunteer gets these from the built-in server's code, even if an engine draws its tokens.
"""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from pulse_p2p.api.backend import Event, Piece, Start, Token
from pulse_p2p.api.requests import Chat, Generation
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.errors import Unavailable
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.checks.readings import Span

_DATE = re.compile(r"""strftime_now\(\s*["']([^"']+)""")


class Untrue(Exception):
    """A reply is not what we make of its request and its tokens."""


def spans_of(
    job: Generation,
    events: Sequence[Event],
    manifests: Sequence[Manifest],
    is_seeded: bool,
    texts: Texts,
) -> list[tuple[Manifest, Span]]:
    """The tokens to score, oldest version first. The gateway has checked the reply's shape."""
    start = events[0]
    assert isinstance(start, Start)
    if start.prompts not in _honest_prompts(job, texts):
        raise Untrue("it answered another prompt")
    spans: list[tuple[Manifest, Span]] = []
    for number, parts in _by_choice(events, manifests).items():
        given = (job.resume[number] if job.resume else None) or []
        span = Span(job, number, start.prompts[number // job.n], given, [], texts.ends, is_seeded)
        _check_text(span, [p for part in parts.values() for p in part if not p.is_prompt], texts)
        for manifest, part in parts.items():
            for scored in (_scored_prompt(span, p, texts) for p in part if p.is_prompt):
                spans += [] if (manifest, scored) in spans else [(manifest, scored)]
            tokens = [token for piece in part if not piece.is_prompt for token in piece.tokens]
            spans.append((manifest, span._replace(tokens=tokens)))
            span = span._replace(before=span.before + [token.id for token in tokens])
    claimed = (each for _, span in spans for token in span.tokens for each in (token, *token.top))
    if not all(_is_possible(token, texts) for token in claimed):
        raise Untrue("its reply has a token or a logprob that is impossible")
    return sorted((each for each in spans if each[1].tokens), key=lambda each: each[0].version)


def _by_choice(
    events: Sequence[Event], manifests: Sequence[Manifest]
) -> dict[int, dict[Manifest, list[Piece]]]:
    if (versions := [manifest.version for manifest in manifests]) != sorted(versions):
        raise Untrue("it went back to an older version within one reply")
    choices: dict[int, dict[Manifest, list[Piece]]] = {}
    unused = iter(manifests)
    for event in events:
        if isinstance(event, Start):
            manifest = next(unused)
            continue
        for piece in event:
            choices.setdefault(piece.choice, {}).setdefault(manifest, []).append(piece)
    return choices


def _honest_prompts(job: Generation, texts: Texts) -> Iterator[list[list[int]]]:
    """Some chat templates write the date, which may be another where the volunteer lives."""
    yield (prompts := texts.prompts(job))
    if isinstance(job, Chat) and (found := _DATE.search(str(texts.tokenizer.chat_template))):
        days = (datetime.now() + timedelta(offset) for offset in (0, -1, 1))
        today, *others = (day.strftime(found[1]) for day in days)
        for other in others:
            text = texts.tokenizer.decode(prompts[0]).replace(today, other, 1)
            yield [texts.tokenizer.encode(text, add_special_tokens=False)]


def _scored_prompt(span: Span, piece: Piece, texts: Texts) -> Span:
    ids = [token.id for token in piece.tokens]
    if (ids, piece.text) != (span.prompt, texts.echo(span.job, span.prompt)):
        raise Untrue("it echoed another prompt")
    return span._replace(choice=None, prompt=ids[:1], before=[], tokens=piece.tokens[1:])


def _is_possible(token: Token, texts: Texts) -> bool:
    has_logprob = token.logprob is not None and math.isfinite(token.logprob)
    return has_logprob and 0 <= token.id < texts.vocab_size


def _check_text(span: Span, said: list[Piece], texts: Texts) -> None:
    job, given, ids = span.job, span.before, [t.id for piece in said for t in piece.tokens]
    if not all(0 <= id_ < texts.vocab_size for id_ in ids):
        raise Untrue("its reply has a token that the model lacks")
    assert span.choice is not None
    choice, limit = texts.choice(job, span.choice, span.prompt), texts.limit(job, span.prompt)
    ours = [choice.add(Token(id_), is_last=at == limit) for at, id_ in enumerate(given + ids, 1)]
    if any(piece.finish for piece in ours[: len(given)]):
        raise Unavailable("the choice had ended before this volunteer was given it")
    ours = ours[len(given) :] if limit else [Piece(span.choice, "", [], "length")][: len(said)]
    if any(piece.finish for piece in ours[:-1]):
        raise Untrue("its reply goes on after its end")
    if _ending(said) != _ending(ours):
        raise Untrue("its reply ends for a reason that is not true")
    if _shown(said) != _shown(ours):
        raise Untrue("its text is not that of its tokens")


def _ending(pieces: list[Piece]) -> object:
    return [(piece.finish, piece.stop_reason) for piece in pieces if piece.finish]


def _shown(pieces: list[Piece]) -> object:
    texts = "".join(p.text for p in pieces), "".join(p.reasoning for p in pieces)
    return texts, [call for piece in pieces for call in piece.calls]
