"""An interrupt is raised only inside user code, and only in the call that it was meant for."""

import functools
import signal
from collections.abc import Callable
from types import FrameType

from workers.cpython import set_signal_handler
from workers.execution import board
from workers.execution.running import Running, TimedOut
from workers.shipping.hooks import is_importing


def install(call: Running) -> Callable[[], object]:
    """Returns the function that puts the interrupt handler back, in case a call has replaced it."""
    reinstall = functools.partial(set_signal_handler, int(signal.SIGINT), functools.partial(_on_interrupt, call))
    reinstall()
    return reinstall


def _on_interrupt(call: Running, number: int, frame: FrameType | None) -> None:
    cells = call.cells
    reason, cells[board.SIGNAL_REASON] = cells[board.SIGNAL_REASON], 0
    if not cells[board.ARMED]:
        return
    if reason and (cells[board.SIGNAL_TICKET], cells[board.SIGNAL_ITEM]) != (cells[board.STARTED], cells[board.ITEM]):
        return
    if reason == board.FOR_WARNING:
        call.on_warning()
    elif reason and is_importing(frame):  # a half-imported NumPy would spoil this runner for all later calls
        call.timed_out |= reason == board.FOR_TIMEOUT
        cells[board.SIGNAL_REASON] = board.ASK_AGAIN
    elif reason == board.FOR_TIMEOUT:
        call.timed_out = True
        raise TimedOut
    else:
        raise KeyboardInterrupt
