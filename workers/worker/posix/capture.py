"""The pipes behind a runner's descriptors 1 and 2. workers.worker.board says how they are used."""

import sys

assert sys.platform != "win32"

import asyncio
import contextlib
import os
import select
from collections.abc import Callable, Sequence

from workers.worker.board import DRAINS, STARTED, Cells, await_drains

_PIPE_BYTES = 1 << 20  # one read must empty a pipe, even one that has been enlarged


class Capture:
    """The supervisor's side of the output pipes, which outlive each runner."""

    def __init__(self) -> None:
        pipes = [os.pipe(), os.pipe()]
        self.read_ends = [pipe[0] for pipe in pipes]
        self.write_ends = [pipe[1] for pipe in pipes]
        for end in self.read_ends:
            os.set_blocking(end, False)
        self._reading = False

    def deliver_to(self, cells: Cells, sink: Callable[[int, int, bytes], None]) -> None:
        """Send the runner's output to `sink`, which gets the ticket, the descriptor and the bytes."""
        self._cells, self._sink = cells, sink

    def set_reading(self, reading: bool) -> None:
        if reading == self._reading:
            return
        self._reading = reading
        loop = asyncio.get_running_loop()
        for descriptor, end in enumerate(self.read_ends, start=1):
            if reading:
                loop.add_reader(end, self._drain, descriptor, end)
            else:
                loop.remove_reader(end)

    def drain(self) -> None:
        for descriptor, end in enumerate(self.read_ends, start=1):
            self._drain(descriptor, end)

    def close(self) -> None:
        for end in (*self.read_ends, *self.write_ends):
            os.close(end)

    def _drain(self, descriptor: int, end: int) -> None:
        ticket = int(self._cells[STARTED])
        self._cells[DRAINS] += 1  # first, so that a runner which finds the pipe empty can tell that it has printed
        with contextlib.suppress(BlockingIOError):
            self._sink(ticket, descriptor, os.read(end, _PIPE_BYTES))


class OutputBarrier:
    """The runner's side of the output pipes: it waits until the supervisor has read them."""

    def __init__(self, cells: Cells, read_ends: Sequence[int]) -> None:
        self._cells = cells
        self._pipes = select.poll()
        for end in read_ends:
            self._pipes.register(end, select.POLLIN)

    def wait(self) -> None:
        if self._pipes.poll(0):
            await_drains(self._cells, self._unread)

    def _unread(self) -> bool:
        return any(event & select.POLLIN for _, event in self._pipes.poll(0))
