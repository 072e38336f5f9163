"""What a stream has received and its reader has yet to take.

A `bytearray` that grows at one end and shrinks at the other copies its content again and again.
This keeps the pieces as they were decrypted, so that a large frame is copied once.
"""

from collections import deque

_VIEW_BYTES = 32 * 1024  # a view keeps a Noise message of up to 64 KiB alive, so less is copied
_TINY_BYTES = 1024  # such pieces are joined, or each would take more room than its bytes


class Unread:
    def __init__(self) -> None:
        self._pieces: deque[bytes | memoryview] = deque()
        self.size_bytes = 0

    def __len__(self) -> int:
        return self.size_bytes

    def add(self, data: memoryview) -> None:
        pieces, size_bytes = self._pieces, len(data)
        self.size_bytes += size_bytes
        if pieces and len(pieces[-1]) + size_bytes < _TINY_BYTES:
            pieces[-1] = b"".join((pieces[-1], data))
        else:
            pieces.append(data if size_bytes >= _VIEW_BYTES else bytes(data))

    def peek(self, size: int) -> bytes:
        """The first few bytes, which must be there."""
        pieces = self._pieces
        while len(pieces[0]) < size:
            pieces.appendleft(b"".join((pieces.popleft(), pieces.popleft())))
        return bytes(pieces[0][:size])

    def take(self, size: int, skip: int = 0) -> bytes:
        """Removes `size` bytes, which must be there, and returns all but the first `skip`."""
        self.size_bytes -= size
        if size and len(self._pieces[0]) == size:  # as for most small frames
            return bytes(self._pieces.popleft()[skip:])
        taken = []
        while size:
            piece = memoryview(self._pieces.popleft())
            if len(piece) > size:
                self._pieces.appendleft(piece[size:])
            taken.append(piece[skip:size])
            skip, size = max(skip - len(piece), 0), max(size - len(piece), 0)
        return b"".join(taken)

    def clear(self) -> None:
        self._pieces.clear()
        self.size_bytes = 0
