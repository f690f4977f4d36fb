"""Showing and storing what workers print, without ever making the loop wait for a terminal or a disk."""

import codecs
import contextvars
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from typing import TextIO

from workers.client.log_files import LogFile, gap
from workers.client.records import Records
from workers.client.redraws import Redraws
from workers.observe.notices import ECHO_BACKLOG, Spool, flush_notices
from workers.observe.progress import LOG_INTERVAL, is_watched
from workers.observe.reports import Report, as_text

FILE_BACKLOG = 64 << 20
_ECHO_WAIT = 1.0
_SLOW_DISK = "the disk could not keep up"


class Output:
    """Where one cluster's output goes."""

    def __init__(self, echo: bool, folder: str | None) -> None:
        self.echoes = echo
        self.shown = Spool(ECHO_BACKLOG)
        """For the terminal and the script's log handlers, in one order."""
        self.records = Records()
        self.files = Spool(FILE_BACKLOG)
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

    def flush(self) -> None:
        self.shown.flush(_ECHO_WAIT)
        flush_notices(_ECHO_WAIT)

    def close(self) -> None:
        self.shown.flush_while_it_moves(_ECHO_WAIT)
        self.files.flush(60)
        flush_notices(_ECHO_WAIT)


class WorkerOutput:
    """One worker's share of `Output`."""

    def __init__(self, logs: Output, worker_id: int, host: str) -> None:
        self._logs = logs
        self._id = worker_id
        self._prefix = f"[worker {worker_id}] "
        self._decoders = {descriptor: codecs.getincrementaldecoder("utf-8")("replace") for descriptor in (1, 2)}
        self._redraws, self._bar_logged_at = {1: Redraws(), 2: Redraws()}, -LOG_INTERVAL
        self._not_echoed = self._not_stored = self._not_reported = 0
        self._file: LogFile | None = None
        self._counting = threading.Lock()
        if logs.folder is not None:
            self._file = LogFile(os.path.join(logs.folder, f"worker-{worker_id}.log"))
            heading = f"=== worker {worker_id} on {host}, joined {time.strftime('%Y-%m-%d %H:%M:%S')} ===\n"
            logs.files.put(len(heading), self._file.append, heading.encode())

    def write(self, descriptor: int, pieces: Sequence[bytes | Report], caller: contextvars.Context | None) -> None:
        logs, caller = self._logs, caller or contextvars.Context()
        for piece in pieces:
            if not isinstance(piece, bytes):
                self._report(piece, caller)
            elif logs.echoes:
                shown = gap(self._not_echoed, "the terminal could not keep up") + piece
                taken = logs.shown.put(len(shown), caller.copy().run, self._echo, descriptor, shown)
                self._not_echoed = 0 if taken else self._not_echoed + len(piece)
        if self._file is not None:
            data = b"".join(map(as_text, pieces))
            stored = gap(self._not_stored, _SLOW_DISK) + data
            taken = logs.files.put(len(stored), self._file.append, stored)
            self._not_stored = 0 if taken else self._not_stored + len(data)

    def finish(self) -> None:
        self._logs.shown.put(0, self._show_last_bars, always=True)
        if self._file is not None:
            if mark := gap(self._not_stored, _SLOW_DISK):
                self._logs.files.put(0, self._file.append, mark, always=True)
            self._logs.files.put(0, self._file.finish, always=True)

    def _report(self, report: Report, caller: contextvars.Context) -> None:
        is_record = report["kind"] in ("log", "warning")
        deliver = caller.copy().run, self._logs.records.deliver, report, self._id, self._echo_text
        if not self._logs.shown.put(len(as_text(report)), *deliver, always=not is_record):
            with self._counting:
                self._not_reported += 1
                first = self._not_reported == 1
            if first:
                self._logs.shown.put(0, self._mark_gap, always=True)

    def _mark_gap(self) -> None:
        with self._counting:
            count, self._not_reported = self._not_reported, 0
        text = f"{count} log records of worker {self._id} were dropped: the handlers could not keep up"
        logging.getLogger("workers").warning(text, extra={"worker": self._id})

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
    try:
        stream.write(text)
    except UnicodeEncodeError:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
    stream.flush()
