"""An item's timeout. The process that runs it writes its deadline on a board, which the element watches.

So an item is stopped even while it holds the GIL, and no item costs a write to the registry.
"""

import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time

from workers.errors import CallTimeout
from workers.worker import board

_GRACE = 1.0
"""Seconds from the interrupt to the kill."""


def timeout_error(seconds: float, place: str) -> CallTimeout:
    return CallTimeout(f"The call ran past its timeout of {seconds:g} s on {place}, and was stopped.")


def attach(address: int | str) -> board.Cells:
    """The board at a clock's `address`."""
    if sys.platform == "win32":
        return board.cells_of(mmap.mmap(-1, board.SIZE, tagname=str(address)))
    return board.cells_of(mmap.mmap(int(address), board.SIZE))


class Clock:
    """The element's side, for one process."""

    def __init__(self) -> None:
        self.address: int | str
        self.descriptors: list[int] = []
        """For the process to inherit."""
        if sys.platform == "win32":
            self.address = f"workers-clock-{os.urandom(8).hex()}"
        else:
            with tempfile.TemporaryFile() as file:
                file.truncate(board.SIZE)
                self.address = os.dup(file.fileno())
            self.descriptors.append(self.address)
        self._cells = attach(self.address)
        self._interrupted = 0.0, 0.0
        """For which deadline, and when."""
        self.killed: int | None = None
        """The item that would not stop."""

    def must_kill(self, child: "subprocess.Popen[bytes]") -> bool:
        """Interrupts an item that is overdue. True once it has had its time to stop."""
        item, deadline, now = int(self._cells[board.ITEM]), self._cells[board.DEADLINE], time.monotonic()
        if not 0 < deadline <= now:
            return False
        if self._interrupted[0] != deadline:
            self._interrupted = deadline, now
            if sys.platform != "win32":  # where the whole console would hear it
                child.send_signal(signal.SIGINT)
        elif now >= self._interrupted[1] + _GRACE:
            self.killed = item
        return self.killed is not None

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
