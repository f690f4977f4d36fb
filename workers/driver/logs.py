"""Showing and storing what workers print, without ever making the loop wait for a terminal or a disk."""

import codecs
import contextlib
import contextvars
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TextIO

from workers.threads import in_background

ECHO_BACKLOG = 4 << 20
FILE_BACKLOG = 64 << 20
_ECHO_WAIT = 1.0


def notify(text: str) -> None:
    """Tell the user what is going on. From any thread; never blocks."""
    _notices.put(len(text), contextvars.copy_context().run, _print_notice, text)


def _print_notice(text: str) -> None:
    print(f"hpc-workers: {text}", file=sys.stderr, flush=True)


class _Spool:
    """Runs writes in order on a helper thread, and refuses more when too many bytes wait."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._jobs: deque[tuple[int, Callable[..., object], tuple[Any, ...]]] = deque()
        self._changed = threading.Condition()
        self._accepted = self._written = 0

    def put(self, size: int, write: Callable[..., object], *arguments: Any) -> bool:
        with self._changed:
            if self._accepted - self._written > self._limit:
                return False
            if self._accepted == self._written:
                in_background(self._work)
            self._accepted += size + 100
            self._jobs.append((size + 100, write, arguments))
        return True

    def flush(self, timeout: float) -> None:
        with self._changed:
            goal = self._accepted
            self._changed.wait_for(lambda: self._written >= goal, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                size, write, arguments = self._jobs.popleft()
            with contextlib.suppress(Exception):  # a closed terminal must not stop the computation
                write(*arguments)
            with self._changed:
                self._written += size
                self._changed.notify_all()
                if self._written == self._accepted:
                    return


_notices = _Spool(ECHO_BACKLOG)


class Logs:
    """Where one cluster's output goes."""

    def __init__(self, echo: bool, folder: str | None) -> None:
        self.echo = _Spool(ECHO_BACKLOG) if echo else None
        self.files = _Spool(FILE_BACKLOG)
        self.folder = folder
        self.open_lines: dict[int, int] = {}
        """By descriptor: the worker whose last line there has no end yet."""
        if folder is not None:
            os.makedirs(folder, exist_ok=True)

    def flush_echo(self) -> None:
        _notices.flush(_ECHO_WAIT)
        if self.echo is not None:
            self.echo.flush(_ECHO_WAIT)

    def close(self) -> None:
        self.flush_echo()
        self.files.flush(60)


class WorkerOutput:
    """One worker's share of `Logs`."""

    def __init__(self, logs: Logs, worker_id: int, host: str) -> None:
        self._logs = logs
        self._id = worker_id
        self._prefix = f"[worker {worker_id}] "
        self._decoders = {descriptor: codecs.getincrementaldecoder("utf-8")("replace") for descriptor in (1, 2)}
        self._not_echoed = self._not_stored = 0
        self._store_failed = False
        if logs.folder is not None:
            heading = f"=== worker {worker_id} on {host}, joined {time.strftime('%Y-%m-%d %H:%M:%S')} ===\n"
            logs.files.put(len(heading), self._store, heading.encode())

    def write(self, descriptor: int, data: bytes, caller: contextvars.Context) -> None:
        logs = self._logs
        if logs.echo is not None:
            shown = _gap(self._not_echoed, "the terminal") + data
            taken = logs.echo.put(len(shown), caller.copy().run, self._echo, descriptor, shown)
            self._not_echoed = 0 if taken else self._not_echoed + len(data)
        if logs.folder is not None:
            stored = _gap(self._not_stored, "the disk") + data
            taken = logs.files.put(len(stored), self._store, stored)
            self._not_stored = 0 if taken else self._not_stored + len(data)

    def _echo(self, descriptor: int, data: bytes) -> None:
        if not (text := self._decoders[descriptor].decode(data)):
            return
        text = re.sub(r"(\r\n|\n|\r)(?!\Z)", lambda end: end[0] + self._prefix, text)
        open_line = self._logs.open_lines.pop(descriptor, None)
        if open_line != self._id:
            text = ("" if open_line is None else "\n") + self._prefix + text
        if not text.endswith(("\n", "\r")):
            self._logs.open_lines[descriptor] = self._id
        _show(sys.stdout if descriptor == 1 else sys.stderr, text)

    def _store(self, data: bytes) -> None:
        assert self._logs.folder is not None
        path = os.path.join(self._logs.folder, f"worker-{self._id}.log")
        try:
            with open(path, "ab") as file:  # opened each time, so that a thousand workers hold no descriptors
                file.write(data)
        except OSError as error:
            if not self._store_failed:
                notify(f"cannot write {path}: {error.strerror}. The work goes on.")
            self._store_failed = True


def _gap(size: int, slow: str) -> bytes:
    return f"\n[{size} bytes were dropped here: {slow} could not keep up]\n".encode() if size else b""


def _show(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
    except UnicodeEncodeError:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
    stream.flush()
