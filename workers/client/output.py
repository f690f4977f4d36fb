"""Showing and storing what workers print, without ever making the loop wait for a terminal or a disk."""

import codecs
import contextlib
import contextvars
import io
import os
import re
import select
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TextIO

from workers.client.backlog import Backlog
from workers.client.log_files import LogFile
from workers.client.records import Records
from workers.client.redraws import Redraws
from workers.observe.notices import flush_notices
from workers.observe.progress import LOG_INTERVAL, is_watched
from workers.observe.reports import Report, as_text


class Output:
    """Where one cluster's output goes."""

    def __init__(self, echo: bool, folder: str | None) -> None:
        self.echoes = echo
        self.shown = Backlog("this script's reader or log handlers")
        """For the terminal and the script's log handlers, in one order."""
        self.records = Records()
        self.files = Backlog("the disk of log_dir")
        self.folder = folder
        self.workers: dict[int, WorkerOutput] = {}
        self.open_lines: dict[int, int] = {}
        """By descriptor: the worker whose last line there has no end yet."""
        self.bar_widths: dict[int, int] = {}
        """By descriptor: of the progress bar that is on the last line. All workers share that line."""
        if folder is not None:
            os.makedirs(folder, exist_ok=True)

    def add(self, worker: int, host: str) -> None:
        self.workers[worker] = WorkerOutput(self, worker, host)

    def flush(self, *, briefly: bool) -> None:
        self.shown.flush(briefly=briefly)
        flush_notices()

    def hurry(self) -> None:
        """The script has been interrupted, so `close` is to wait for no reader."""
        self.shown.is_hurried = self.files.is_hurried = True

    def close(self) -> None:
        try:
            self.files.close()
            self.shown.close()
        finally:
            self.shown.abandon()
            flush_notices()


class WorkerOutput:
    """One worker's share of `Output`."""

    def __init__(self, logs: Output, worker_id: int, host: str) -> None:
        self._logs = logs
        self._id = worker_id
        self._prefix = f"[worker {worker_id}] "
        self._decoders = {descriptor: codecs.getincrementaldecoder("utf-8")("replace") for descriptor in (1, 2)}
        self._redraws, self._bar_logged_at = {1: Redraws(), 2: Redraws()}, -LOG_INTERVAL
        self._file: LogFile | None = None
        if logs.folder is not None:
            self._file = LogFile(os.path.join(logs.folder, f"worker-{worker_id}.log"))
            heading = f"=== worker {worker_id} on {host}, joined {time.strftime('%Y-%m-%d %H:%M:%S')} ===\n"
            logs.files.put(self._file.append, heading.encode())

    def write(self, descriptor: int, pieces: Sequence[bytes | Report], caller: contextvars.Context | None) -> None:
        logs = self._logs
        for piece in pieces:
            if not isinstance(piece, bytes):
                logs.shown.put(self._report, piece, context=caller)
            elif logs.echoes:
                logs.shown.put(self._echo, descriptor, piece, context=caller)
        if self._file is not None:
            logs.files.put(self._file.append, b"".join(map(as_text, pieces)))

    def finish(self) -> None:
        self._logs.shown.put(self._show_last_bars)
        if self._file is not None:
            self._logs.files.put(self._file.finish)

    def _report(self, report: Report) -> None:
        self._logs.records.deliver(report, self._id, self._echo_text)

    def _echo_text(self, text: str) -> None:
        if self._logs.echoes:
            self._echo(2, text.encode(errors="backslashreplace"))

    def _echo(self, descriptor: int, data: bytes) -> None:
        redraws = self._redraws[descriptor]
        if text := redraws.feed(self._decoders[descriptor].decode(data)):
            self._show_lines(descriptor, text)
        if not redraws.bar.strip():
            return
        if is_watched(_stream(descriptor)):
            line = self._prefix + redraws.bar
            start = "\n" if self._logs.open_lines.pop(descriptor, None) else "\r"
            _show(_stream(descriptor), start + line.ljust(self._logs.bar_widths.get(descriptor, 0)))
            self._logs.bar_widths[descriptor] = len(line)
        elif time.monotonic() > self._bar_logged_at + LOG_INTERVAL:
            self._bar_logged_at = time.monotonic()
            self._show_lines(descriptor, f"{redraws.bar}\n")

    def _show_last_bars(self) -> None:
        for descriptor, redraws in self._redraws.items():
            if redraws.bar.strip():
                self._echo(descriptor, b"\n")

    def _show_lines(self, descriptor: int, text: str) -> None:
        text = re.sub(r"\n(?!\Z)", f"\n{self._prefix}", text)
        open_line = self._logs.open_lines.pop(descriptor, None)
        if open_line != self._id:
            text = ("" if open_line is None else "\n") + self._prefix + text
        if not text.endswith("\n"):
            self._logs.open_lines[descriptor] = self._id
        width = self._logs.bar_widths.pop(descriptor, 0)
        _show(_stream(descriptor), f"\r{' ' * width}\r{text}" if width else text)


def _stream(descriptor: int) -> TextIO:
    return sys.stdout if descriptor == 1 else sys.stderr


def _show(stream: TextIO, text: str) -> None:
    for piece in _as_it_has_room(stream, text) if _is_pipe(stream) else (text,):
        try:
            stream.write(piece)
        except UnicodeEncodeError:
            stream.write(piece.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()


def _is_pipe(stream: TextIO) -> bool:
    is_file = sys.platform != "win32" and type(stream) is io.TextIOWrapper
    with contextlib.suppress(OSError):
        return is_file and stat.S_IFMT(os.fstat(stream.fileno()).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    return False


def _as_it_has_room(pipe: TextIO, text: str) -> Iterator[str]:
    """A write that waits would hold the stream's lock. The script needs that to end, and Ctrl-C cannot get it past."""
    assert sys.platform != "win32"
    room, at = select.poll(), 0
    room.register(pipe, select.POLLOUT)
    most = select.PIPE_BUF // (1 if text.isascii() else 4)
    while at < len(text):
        end = text.rfind("\n", at, at + most) + 1 or at + most
        room.poll()
        yield text[at:end]
        at = end
