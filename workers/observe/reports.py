"""What a call has to tell the driver besides its result: log records, warnings and notices.

A report travels inside the call's standard error, as a marked line that the driver takes out again. So it is tied to
its call, arrives before the result, survives a crash and is held back in a flood, all just as output is.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

Report = dict[str, Any]

_MARK = b"\0\x1ehpc-workers "
_PIECE = 4000
"""The most bytes of a report in one write. A pipe takes this much in one step, so no other writer comes between."""
_MOST_UNFINISHED = 64

send: Callable[[Report], object] = lambda report: None  # noqa: E731 - set in a process that runs calls


def notice(topic: str, text: str) -> None:
    """Send the user a notice. Each topic is shown once, however many workers report it."""
    send({"kind": "notice", "topic": topic, "text": text})


def as_text(piece: bytes | Report) -> bytes:
    """A piece of output or a report, as it stands in a worker's log."""
    if isinstance(piece, bytes):
        return piece
    return piece["text"].encode(errors="backslashreplace") if piece["kind"] in ("log", "warning", "loguru") else b""


def write(descriptor: int, report: Report) -> None:
    import json  # most workers never report

    body, writer = json.dumps(report).encode(), b"%d.%d" % (os.getpid(), threading.get_ident())
    with contextlib.suppress(OSError):
        for at in range(0, len(body), _PIECE):
            place = b"%d %d" % (at, len(body))
            os.write(descriptor, b"%s%s %s %s\n" % (_MARK, writer, place, body[at : at + _PIECE]))


class Splitter:
    """Takes the reports out of one worker's standard error."""

    def __init__(self) -> None:
        self._rest = b""
        self._unfinished: dict[bytes, bytes] = {}

    def feed(self, data: bytes) -> Iterator[bytes | Report]:
        import json

        first, *marked = (self._rest + data).split(_MARK)
        self._rest = b""
        if marked and b"\n" not in marked[-1] and len(marked[-1]) < 2 * _PIECE:
            self._rest = _MARK + marked.pop()
        if first:
            yield first
        for part in marked:
            line, _, output = part.partition(b"\n")
            with contextlib.suppress(ValueError):  # its writer died half way
                writer, at, size, piece = line.removesuffix(b"\r").split(b" ", 3)
                body = self._unfinished.pop(writer, b"")[: int(at)] + piece
                if len(body) >= int(size):
                    yield json.loads(body)
                elif len(self._unfinished) < _MOST_UNFINISHED:
                    self._unfinished[writer] = body
            if output:
                yield output
