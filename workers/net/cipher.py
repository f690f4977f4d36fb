"""TLS between a link and its transport.

asyncio has such a layer too. It keeps a queue of its own in each direction, and finds the end of each read by an
exception, which a quick call can feel.
"""

import ssl
from collections.abc import Callable

_SEALED_AT_ONCE = 256 << 10
"""So that each copy on the way to the socket finds the bytes in the processor's cache."""
_LONGEST_RECORD = 17 << 10


class Cipher:
    def __init__(self, context: ssl.SSLContext, put: Callable[[bytes], None], *, server_side: bool) -> None:
        self._incoming, self._outgoing, self._put = ssl.MemoryBIO(), ssl.MemoryBIO(), put
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side)
        self.is_agreed = False

    @property
    def certificate(self) -> bytes:
        """The other side's."""
        return self._tls.getpeercert(binary_form=True) or b""

    def write(self, data: bytes | memoryview) -> None:
        if len(data) > _SEALED_AT_ONCE:
            for at in range(0, len(data), _SEALED_AT_ONCE):
                self.write(memoryview(data)[at : at + _SEALED_AT_ONCE])
        elif data:
            self._tls.write(data)
            self._put(self._outgoing.read())

    def open(self, buffer: memoryview, size: int) -> tuple[int, bool]:
        """Replace the first `size` bytes of `buffer` with what they say. It must have room for one record more.

        Returns how many bytes that is, and whether the other side has closed. Raises ssl.SSLError.
        """
        incoming, opened = self._incoming, 0
        incoming.write(buffer[:size])
        try:
            if not self.is_agreed:
                self._shake_hands()
            while incoming.pending:
                if not (count := self._tls.read(_LONGEST_RECORD, buffer[opened:])):
                    return opened, True
                opened += count  # type: ignore[operator]
        except ssl.SSLWantReadError:
            pass
        return opened, False

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        finally:
            if self._outgoing.pending:
                self._put(self._outgoing.read())
        self.is_agreed = True
