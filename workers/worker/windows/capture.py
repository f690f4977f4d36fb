"""The pipes behind a runner's descriptors 1 and 2. workers.worker.board says how they are used."""

import sys

assert sys.platform == "win32"

import _winapi
import asyncio
import contextlib
import msvcrt
import os
import threading
from asyncio import windows_utils
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any

from workers.worker.board import DRAINS, STARTED, Cells, await_drains
from workers.worker.windows import kernel

_PIPE_BYTES = 64 << 10


class Capture:
    """The supervisor's side of the output pipes, which outlive each runner.

    A selector cannot watch a pipe here, so a thread does. It leaves the bytes in the pipe for the loop to take.
    """

    def __init__(self) -> None:
        pipes = [windows_utils.pipe(overlapped=(True, False), bufsize=_PIPE_BYTES) for _ in range(2)]
        self.read_ends = [pipe[0] for pipe in pipes]
        self.write_descriptors = [msvcrt.open_osfhandle(pipe[1], os.O_NOINHERIT) for pipe in pipes]
        self._readers = [windows_utils.PipeHandle(end) for end in self.read_ends]
        self._reading = self._closed = False
        self._may_watch = threading.Event()
        self._closing = kernel.new_event()
        self._watcher: threading.Thread | None = None

    def deliver_to(self, cells: Cells, sink: Callable[[int, int, bytes], None]) -> None:
        """Send the runner's output to `sink`, which gets the ticket, the descriptor and the bytes."""
        self._cells, self._sink = cells, sink
        loop = asyncio.get_running_loop()
        self._watcher = threading.Thread(target=self._watch, args=(loop,), name="workers-output", daemon=True)
        self._watcher.start()

    def set_reading(self, reading: bool) -> None:
        self._reading = reading
        if reading:
            self._may_watch.set()

    def drain(self) -> None:
        for descriptor, end in enumerate(self.read_ends, start=1):
            if size := _unread(end):
                ticket = int(self._cells[STARTED])
                read, _ = _winapi.ReadFile(end, size, overlapped=True)
                read.GetOverlappedResult(True)
                self._sink(ticket, descriptor, read.getbuffer() or b"")
                self._cells[DRAINS] += 1

    def close(self) -> None:
        self._closed = True
        self._may_watch.set()
        kernel.set_event(self._closing)
        if self._watcher is not None:
            self._watcher.join()
        for reader in self._readers:
            reader.close()
        for descriptor in self.write_descriptors:
            os.close(descriptor)
        _winapi.CloseHandle(self._closing)

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        watched: list[Any] = [*self._readers, self._closing]
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while not self._closed:
                self._may_watch.wait()
                self._may_watch.clear()
                connection.wait(watched)
                loop.call_soon_threadsafe(self._on_readable)

    def _on_readable(self) -> None:
        if self._reading:
            self.drain()
            self._may_watch.set()


class OutputBarrier:
    """The runner's side of the output pipes: it waits until the supervisor has read them."""

    def __init__(self, cells: Cells, read_ends: Sequence[int]) -> None:
        self._cells = cells
        self._read_ends = read_ends

    def wait(self) -> None:
        await_drains(self._cells, lambda: any(map(_unread, self._read_ends)))


def _unread(pipe: int) -> int:
    try:
        return int(_winapi.PeekNamedPipe(pipe, 0)[0])
    except BrokenPipeError:
        return 0
