"""One choice's tokens as text, piece by piece. Nothing is sent that might have to be taken back."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from pulse_p2p.api.backend import Piece, Token
from pulse_p2p.api.requests import Generation

Decode = Callable[[list[int]], str]

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT_TOKENS = 8  # a token's text can depend on those before it, as with leading spaces
_MAX_WINDOW_TOKENS = 32  # so that a long stretch of broken characters costs linear time


class Choice:
    """`ends` are the model's end tokens, and `context` is what the text continues.

    `offset` is the length of any text before this. Each piece goes through `parse` last.
    """

    def __init__(
        self,
        number: int,
        request: Generation,
        decode: Decode,
        ends: Collection[int] = (),
        context: Sequence[int] = (),
        offset: int = 0,
        parse: Callable[[Piece], Piece] = lambda piece: piece,
    ) -> None:
        self.number, self._request, self._decode, self._parse = number, request, decode, parse
        self._ends = {*request.stop_token_ids, *(() if request.ignore_eos else ends)}
        self._window = list(context[-_CONTEXT_TOKENS:])
        self._read = len(self._window)  # tokens of the window that came before the awaited text
        self._known = decode(self._window)  # the start of the window's text, which is already out
        self._count, self._offset, self._unsent = 0, offset, ""

    def add(self, token: Token, *, is_last: bool) -> Piece:
        """`is_last` says that the choice may have no more tokens after this one."""
        request, self._count = self._request, self._count + 1
        piece = Piece(self.number, "", [replace(token, offset=self._offset + len(self._unsent))])
        if is_end := token.id in self._ends:
            piece.finish = "stop"
            piece.stop_reason = token.id if token.id in request.stop_token_ids else None
        elif is_last:
            piece.finish = "length"
        if not is_end or request.include_stop_str_in_output:
            self._window.append(token.id)
        text = self._unsent + self._new_text(is_final=piece.finish is not None)
        if self._count > request.min_tokens and (found := self._first_stop(text)):
            safe, stop = found
            safe += len(stop) if request.include_stop_str_in_output else 0
            piece.finish, piece.stop_reason = "stop", stop
        else:
            safe = len(text) if piece.finish else self._before_any_stop(text)
        self._offset, piece.text, self._unsent = self._offset + safe, text[:safe], text[safe:]
        return self._parse(piece)

    def _new_text(self, *, is_final: bool) -> str:
        """Only a window of the newest tokens is decoded, so each token costs the same."""
        before, after, window = self._known, self._decode(self._window), self._window
        if is_final or (after != before and not after.endswith(UNFINISHED)):
            self._window = window[self._read :]
            self._known = self._decode(self._window)
        elif len(window) > self._read and not self._decode(window[-1:] * 2):
            window.pop()  # a skipped special token; a leading space shows when it is doubled
            return ""
        elif len(window) > _MAX_WINDOW_TOKENS:  # only the last character can still change
            self._window, after = window[-_CONTEXT_TOKENS:], after.removesuffix(UNFINISHED)
            self._known = self._decode(self._window).removesuffix(UNFINISHED)
        else:
            return ""
        self._read = len(self._window)
        return after[len(before if after.startswith(before) else before.rstrip(UNFINISHED)) :]

    def _first_stop(self, text: str) -> tuple[int, str] | None:
        """The first stop string that the newest token completes, and where it starts."""
        old = len(self._unsent)
        found = (
            (text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._request.stops
        )
        return min(((at, stop) for at, stop in found if at >= 0), default=None)

    def _before_any_stop(self, text: str) -> int:
        """Where the longest ending starts that could yet grow into a stop string."""
        stops = self._request.stops
        starts = (at for at in range(len(text)) for stop in stops if stop.startswith(text[at:]))
        return next(starts, len(text))
