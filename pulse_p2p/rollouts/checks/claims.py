"""What can be checked exactly, with the tokenizer alone: the prompt, the text and the ending.

Every volunteer gets these from the built-in server's code, even if an engine draws its tokens.
"""

import math
from collections.abc import Sequence

from pulse_p2p.api.backend import Event, Piece, Start, Token
from pulse_p2p.api.grammars.masks import BrokenGrammar, Grammar
from pulse_p2p.api.requests import Generation
from pulse_p2p.api.tokenizer import OpenChoice, Texts
from pulse_p2p.rollouts.checks.tracks import Track, rope_boundary, scored_prompt, tracks_of


class Untrue(Exception):
    """A reply is not what we make of its request and its tokens."""


def check_claims(
    request: Generation, events: Sequence[Event], texts: Texts, grammar: Grammar | None
) -> list[Track]:
    """Returns what is left for the model to check. The gateway has validated the reply's shape."""
    start, boundary = events[0], rope_boundary(texts.config)
    assert isinstance(start, Start)
    if start.prompts != texts.prompts(request):
        raise Untrue("it answered another prompt")
    tracks: list[Track] = []
    scored: dict[int, tuple[int, list[Token]]] = {}  # for each prompt, its version and its scores
    opened = {each.choice.number: each for each in texts.open_choices(request, start.prompts)}
    for number, pieces in _by_choice(events).items():
        prompt_number, (_, prompt, given, _) = number // request.n, opened[number]
        for version, piece in (each for each in pieces if each[1].is_prompt):
            if ([t.id for t in piece.tokens], piece.text) != (prompt, texts.echo(request, prompt)):
                raise Untrue("it echoed another prompt")
            is_scored = request.prompt_top_count is not None and len(prompt) > 1
            if is_scored and scored.get(prompt_number) != (version, piece.tokens):
                scored[prompt_number] = version, piece.tokens
                _check_possible(piece.tokens[1:], texts, has_logprobs=True)
                tracks.append(scored_prompt(version, piece.tokens, boundary))
        said = [(version, piece) for version, piece in pieces if not piece.is_prompt]
        tokens = [token for _, piece in said for token in piece.tokens]
        _check_possible(tokens, texts, has_logprobs=request.top_count is not None)
        _check_text(opened[number], [piece for _, piece in said])
        if grammar:
            _check_grammar(grammar, number, given, [token.id for token in tokens])
        tracks += tracks_of(prompt, given, said, boundary)
    return tracks


def _by_choice(events: Sequence[Event]) -> dict[int, list[tuple[int, Piece]]]:
    """Each choice's pieces, with the version that made them."""
    choices: dict[int, list[tuple[int, Piece]]] = {}
    version = 0
    for event in events:
        if not isinstance(event, Start):
            for piece in event:
                choices.setdefault(piece.choice, []).append((version, piece))
        elif event.version < version:
            raise Untrue("it went back to an older version within one reply")
        else:
            version = event.version
    return choices


def _check_possible(tokens: list[Token], texts: Texts, *, has_logprobs: bool) -> None:
    for each in (each for token in tokens for each in (token, *token.top)):
        is_number = each.logprob is not None and math.isfinite(each.logprob)
        if not 0 <= each.id < texts.vocab_size or (has_logprobs and not is_number):
            raise Untrue("its reply has a token or a logprob that is impossible")
        if each.experts and each.experts.mixture != texts.mixture:
            raise Untrue("its reply has experts that the model lacks")


def _check_grammar(grammar: Grammar, number: int, given: list[int], made: list[int]) -> None:
    grammar.allowed({number: given})  # if these break it, that is no fault of this volunteer
    try:
        grammar.allowed({number: given + made})
    except BrokenGrammar:
        raise Untrue("its reply does not keep to the grammar") from None


def _check_text(opened: OpenChoice, said: list[Piece]) -> None:
    choice, _, given, limit = opened
    ids = enumerate((token.id for piece in said for token in piece.tokens), len(given) + 1)
    ours = [choice.add(Token(id_), is_last=at == limit) for at, id_ in ids]
    ours = ours if limit else [Piece(choice.number, "", [], "length")][: len(said)]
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
