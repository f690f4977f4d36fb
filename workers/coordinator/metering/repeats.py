"""Noticing that a function is sent the same large argument again and again, without opening its payload."""

from workers.protocol.parcel import Parcel

_LARGE = 256 << 10
_SNIPPET = 128
_SHIFT = 4096
"""How far the small arguments before it may move it."""


class Repeats:
    def __init__(self) -> None:
        self.count = self.size = 0
        self._snippets: list[bytes] = []

    def note(self, arguments: Parcel) -> None:
        part = max(arguments.parts, key=len)
        if len(part) < _LARGE:
            return
        places = [len(part) * fifth // 5 for fifth in range(1, 5)]
        windows = (bytes(part[at - _SHIFT : at + _SHIFT]) for at in places)
        if self._snippets and all(snippet in window for snippet, window in zip(self._snippets, windows, strict=True)):
            self.count, self.size = self.count + 1, self.size + len(part)
        self._snippets = [bytes(part[at : at + _SNIPPET]) for at in places]
