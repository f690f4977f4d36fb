"""A runner's descriptors 1 and 2, and how each byte is tied to the call that wrote it.

The runner does not finish a call while its pipes hold anything. So whenever the supervisor finds a pipe not empty,
the call on the board is the one that wrote it. A silent call pays one `poll`, and wakes nobody.
"""

import asyncio
import contextlib
import os
import select
import time
from collections.abc import Callable, Sequence

from workers.board import DRAINS, STARTED, Cells

_PIPE_BYTES = 1 << 20  # one read must empty a pipe, even one that has been enlarged


class Capture:
    """The supervisor's side. The pipes outlive each runner."""

    def __init__(self) -> None:
        pipes = [os.pipe(), os.pipe()]
        self.read_ends = [pipe[0] for pipe in pipes]
        self.write_ends = [pipe[1] for pipe in pipes]
        for end in self.read_ends:
            os.set_blocking(end, False)
        self._reading = False

    def deliver_to(self, cells: Cells, sink: Callable[[int, int, bytes], None]) -> None:
        """`sink` gets the ticket, the descriptor and the bytes."""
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
        with contextlib.suppress(BlockingIOError):
            self._sink(ticket, descriptor, os.read(end, _PIPE_BYTES))
            self._cells[DRAINS] += 1


class OutputBarrier:
    """The runner's side."""

    _ENOUGH_DRAINS = 6
    """Both pipes have been emptied by then: what is left comes from a thread or child that prints on."""

    def __init__(self, cells: Cells, read_ends: Sequence[int]) -> None:
        self._cells = cells
        self._pipes = select.poll()
        for end in read_ends:
            self._pipes.register(end, select.POLLIN)

    def wait(self) -> None:
        """Returns once the supervisor has taken all that was written so far."""
        if not self._pipes.poll(0):
            return
        enough = self._cells[DRAINS] + self._ENOUGH_DRAINS
        pause = 20e-6
        while self._cells[DRAINS] < enough and any(event & select.POLLIN for _, event in self._pipes.poll(0)):
            time.sleep(pause)
            pause = min(2 * pause, 0.01)
