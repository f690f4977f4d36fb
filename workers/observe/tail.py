"""The end of some output, in bounded memory."""

import os

LIMIT = 1 << 20
_OWN_FRAME = f'  File "{os.path.dirname(os.path.dirname(__file__))}{os.sep}'


class Tail:
    def __init__(self) -> None:
        self._data = bytearray()
        self._total = 0
        self._limit = LIMIT

    def append(self, data: bytes) -> None:
        self._total += len(data)
        self._data += data
        if len(self._data) > self._limit:
            del self._data[: -self._limit]

    def shrink(self, limit: int) -> None:
        self._limit = limit
        self._data = self._data[-limit:]

    def __len__(self) -> int:
        return len(self._data)

    def text(self) -> str:
        data = bytes(self._data)
        dropped = self._total - len(data)
        return (f"[{dropped} earlier bytes were dropped]\n" if dropped > 0 else "") + data.decode(errors="replace")


def quote(heading: str, output: str, *, lines: int = 30) -> str:
    """The last lines of `output` for an error message, or nothing if there are none."""
    # The library's own frames in a crash's trace would push out what the call printed.
    last = [line for line in output[-8000:].splitlines() if line.strip() and not line.startswith(_OWN_FRAME)][-lines:]
    return "".join([f"\n{heading}:", *(f"\n    {line}" for line in last)]) if last else ""
