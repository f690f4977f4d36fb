"""Showing and storing what workers print, without ever making the loop wait for a terminal or a disk.

That includes the files in `log_dir`, and giving log records and warnings to the script's handlers.
"""

import codecs
import contextlib
import contextvars
import io
import logging
import os
import re
import select
import stat
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from workers.observe.notices import Spool, flush_notices, notify, notify_once
from workers.observe.progress import LOG_INTERVAL, is_watched
from workers.observe.reports import Report, as_text
from workers.observe.tail import Overflow
from workers.serialize import homes, streams
from workers.threads import on_main_thread

# What workers have printed, on its way from the I/O thread to a terminal, a handler or a disk. None of it is lost.

_PATIENCE = 1.0
"""A reader that takes nothing for this many seconds counts as stuck."""

_Sink = tuple[Callable[..., object], contextvars.Context | None]


class Backlog:
    """Runs writes in order on a helper thread. `reader` names whatever they write to."""

    def __init__(self, reader: str) -> None:
        self._reader, self._spool = reader, Spool()
        self._latest: Overflow | None = None
        self._sinks: dict[tuple[object, int], tuple[int, _Sink]] = {}
        """The sinks that the latest overflow's records name, with their numbers."""
        self._accepted = self._written = 0
        self._stuck_at = -1
        self.is_hurried = self._is_abandoned = False

    def put(self, write: Callable[..., object], *values: Any, context: contextvars.Context | None = None) -> None:
        """Queue a write, from the I/O thread.

        It waits only if the values, of built-in types, fit neither memory nor disk.
        """
        while not self._is_abandoned:
            try:
                if self._latest is not None and self._add(self._latest, write, values, context):
                    return
            except OSError as error:
                if not on_main_thread():  # that one only helps out with a single read, and Ctrl-C must reach it
                    if self.is_hurried:
                        self.abandon()
                    why = f"the temporary folder can keep no more of it ({error.strerror})"
                    notify_once("backlog", f"all work waits for {self._reader} to take the workers' output, as {why}.")
                    time.sleep(0.05)
                    continue
            self._latest, self._sinks = Overflow(), {}
            self._add(self._latest, write, values, context)
            self._spool.put(self._write_all, self._latest, self._sinks)
            return

    def flush(self, *, briefly: bool) -> bool:
        """Wait until what has come so far is written, but not for a reader that is stuck. Returns whether all is."""
        wanted = self._accepted
        while (written := self._written) < wanted and written != self._stuck_at:
            self._spool.flush(_PATIENCE)
            self._stuck_at = written
            if briefly:
                break
        return self._written >= wanted

    def close(self) -> None:
        try:
            if not self.flush(briefly=True) and not self.is_hurried:
                notify(f"waiting for {self._reader} to take the rest of the workers' output. Ctrl-C skips it.")
                self._spool.flush(None)
        finally:
            self.abandon()

    def abandon(self) -> None:
        if not self._is_abandoned and self._written < self._accepted:
            notify(f"the rest of the workers' output is skipped, as {self._reader} did not take it in time.")
        self._is_abandoned = True

    def _add(self, to: Overflow, write: Callable[..., object], values: Any, context: Any) -> bool:
        number, _ = self._sinks.setdefault((write, id(context)), (len(self._sinks), (write, context)))
        self._accepted += (is_added := to.add((number, values)))
        return is_added

    def _write_all(self, overflow: Overflow, numbered: dict[Any, tuple[int, _Sink]]) -> None:
        sinks: list[_Sink] = []
        for number, values in overflow:
            if self._is_abandoned:
                return
            sinks = sinks or [sink for _, sink in numbered.copy().values()]  # whole, now that no more can be added
            write, context = sinks[number]
            with contextlib.suppress(BaseException):  # a closed terminal must not stop the computation
                (contextvars.Context() if context is None else context.copy()).run(write, *values)
            self._written += 1


# A worker's file in `log_dir`. Its methods block.

_LONGEST_MARK = 200


def _gap(size: int, why: str) -> bytes:
    return f"\n[{size} bytes were dropped here: {why}]\n".encode() if size else b""


class LogFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lost = 0
        self._ending: deque[tuple[int, int | None]] = deque(maxlen=_LONGEST_MARK)
        """The last pieces written: the size of each, and for a mark, that of its gap."""
        self._why = ""

    def append(self, data: bytes) -> None:
        """Append all of `data` or none of it, so that the size of a gap is known."""
        mark, size = _gap(self._lost, self._why), None
        try:
            with open(self._path, "ab") as file:  # opened each time, so that a thousand workers hold no descriptors
                size = file.tell()
                file.write(mark + data)
        except OSError as error:
            if size is not None:
                with contextlib.suppress(OSError):
                    os.truncate(self._path, size)
            if not self._why:
                notify(f"cannot write {self._path}: {error.strerror}. The work goes on.")
            self._lost, self._why = self._lost + len(data), error.strerror or "the file could not be written"
        else:
            self._ending += [piece for piece in ((len(mark), self._lost), (len(data), None)) if piece[0]]
            self._lost = 0

    def finish(self) -> None:
        """Mark a gap at the end. If there is still no room, the mark takes the place of the last bytes before it."""
        if self._lost:
            self.append(b"")
        lost, room, needed = self._lost, 0, len(_gap(1 << 50, self._why))
        while lost and room < needed and self._ending:
            size, marked = self._ending.pop()
            size = size if marked else min(size, needed - room)  # an earlier mark goes whole, and its gap joins this
            lost, room = lost + (marked or size), room + size
        if room >= needed:
            with contextlib.suppress(OSError), open(self._path, "r+b") as file:
                file.seek(-room, os.SEEK_END)
                file.write(_gap(lost, self._why).rjust(room))


# A progress bar in a call redraws its line again and again. This tells such states of a line from finished lines.

_UP = "\x1b[A"
"""The escape code for cursor up, with which a progress bar below another goes back to that one's line."""


class Redraws:
    """Tells a progress bar's redraws from finished lines, in one stream of one worker."""

    def __init__(self) -> None:
        self._unfinished = ""
        """The line that is being redrawn, from the start of its latest state."""

    @property
    def bar(self) -> str:
        return _visible(self._unfinished)

    def feed(self, text: str) -> str:
        """Take more text, and return the part of it that is there to stay. The rest is in `bar`."""
        if not self._unfinished and "\r" not in text:
            return text
        *lines, last = (self._unfinished + text).split("\n")
        kept = [f"{_visible(line)}\n" for line in lines if not line.endswith(_UP)]
        self._unfinished = last[max(last.rstrip("\r").rfind("\r"), 0) :] if "\r" in last else ""
        return "".join(kept) + ("" if self._unfinished else last)


def _visible(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2].replace(_UP, "")


# Giving the workers' reports to the script's own handlers. Runs on a helper thread, one report at a time.

_MOST_REMEMBERED = 100_000


class Records:
    """Delivers workers' log records and warnings. A cluster has one, so that what several report is shown once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def deliver(self, report: Report, worker: int, echo: Callable[[str], None]) -> None:
        """Give a report to the script's handlers. If none wants it, `echo` shows it as that worker's standard error."""
        if report["kind"] == "log":
            _log(report, worker, echo)
        elif report["kind"] == "warning":
            self._warn(report, worker, echo)
        elif report["kind"] == "drew":
            streams.reported.update(report["generators"])
        elif report["kind"] == "loguru":
            _log_with_loguru(report, worker, echo)
        else:
            notify_once(report["topic"], report["text"])

    def _warn(self, report: Report, worker: int, echo: Callable[[str], None]) -> None:
        if report["once"] in self._warned:
            return
        if len(self._warned) >= _MOST_REMEMBERED:
            self._warned.clear()
        if report["once"] is not None:
            self._warned.add(report["once"])
        found = (homes.at(sys.modules.get(module), tuple(name.split("."))) for module, name in report["categories"])
        category = next((one for one in found if isinstance(one, type) and issubclass(one, Warning)), Warning)
        message = category.__new__(category)
        message.args, vars(message)["worker"] = (report["message"],), worker
        # The worker has applied the filters. Given a file, `logging.captureWarnings` would pass the warning by.
        unclaimed = io.StringIO() if getattr(warnings.showwarning, "__module__", "").endswith("warnings") else None
        warnings.showwarning(message, category, report["filename"], report["lineno"], unclaimed)
        if unclaimed is not None and unclaimed.getvalue():
            echo(report["text"])


def _log_with_loguru(report: Report, worker: int, echo: Callable[[str], None]) -> None:
    def as_on_the_worker(record: dict[str, Any]) -> None:
        record.update(report["fields"])
        record["extra"].setdefault("worker", worker)

    if (loguru := sys.modules.get("loguru")) is None:
        echo(report["text"])
        return
    name, number = report["level"]
    level = name if name in loguru.logger._core.levels else number
    loguru.logger.patch(as_on_the_worker).log(level, "{}", report["message"])


def _log(report: Report, worker: int, echo: Callable[[str], None]) -> None:
    fields = report["fields"]
    record = logging.makeLogRecord(
        {"worker": worker} | fields | {"msg": fields["message"], "processName": f"worker {worker}"}
    )
    logger = logging.getLogger(record.name)
    if logger.hasHandlers() and report["filtered"]:  # by the same module's filter, on the worker
        logger.callHandlers(record)
    elif logger.hasHandlers():
        logger.handle(record)
    elif record.levelno >= logging.WARNING and not report["handled"]:
        echo(report["text"])


# The streams of each worker


class Output:
    """Where one cluster's output goes."""

    def __init__(self, echo: bool, folder: str | None) -> None:
        self.echoes = echo
        self.shown = Backlog("this script's reader or log handlers")
        """The writes to the terminal and to the script's log handlers, in one order."""
        self.records = Records()
        self.files = Backlog("the disk of log_dir")
        self.folder = folder
        self.workers: dict[int, WorkerOutput] = {}
        self.open_lines: dict[int, int] = {}
        """The worker whose last line has no end yet, by descriptor."""
        self.bar_widths: dict[int, int] = {}
        """The width of the progress bar on the last line, by descriptor. All workers share that line."""
        if folder is not None:
            os.makedirs(folder, exist_ok=True)

    def add(self, worker: int, host: str) -> None:
        self.workers[worker] = WorkerOutput(self, worker, host)

    def flush(self, *, briefly: bool) -> None:
        self.shown.flush(briefly=briefly)
        flush_notices()

    def hurry(self) -> None:
        """Have `close` wait for no reader, as the script has been interrupted."""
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
    """Yield the text in pieces, each once the pipe has room for it.

    A write that waits would hold the stream's lock. The script needs that lock to end, and Ctrl-C cannot get it past.
    """
    assert sys.platform != "win32"
    room, at = select.poll(), 0
    room.register(pipe, select.POLLOUT)
    most = select.PIPE_BUF // (1 if text.isascii() else 4)
    while at < len(text):
        end = text.rfind("\n", at, at + most) + 1 or at + most
        room.poll()
        yield text[at:end]
        at = end
