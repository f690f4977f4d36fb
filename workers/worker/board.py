"""The board: a few numbers in memory that a runner shares with its supervisor.

Through it the supervisor sees what runs and until when, even while the runner holds the GIL or after it has died, and
the runner pays a store instead of a message. Each cell has one writer, but the runner answers in SIGNAL_REASON.
"""

import time
from collections.abc import Callable
from typing import Any, Final

# Written by the runner
CLAIMED: Final = 0  # the ticket that it took last, written before it looks at EPOCH
STARTED: Final = 1  # the ticket that it began last
ITEM: Final = 2  # the item of a batch that it took last, likewise written before it looks at EPOCH
ARMED: Final = 3  # 1 while user code runs, and so may be interrupted
DEADLINE: Final = 4  # monotonic time at which the call or item has run too long; 0 for never
OVERRUN_AT: Final = 5  # monotonic time from which work behind this call should be handed back; 0 for never
BEGAN_AT: Final = 6  # monotonic time
IDLE_AFTER: Final = 7  # the bytes it had received when it last ran out of work; -1 once it is spent
ON_DIRECT_LINE: Final = 8  # 1 while it runs a call that came past the supervisor
WORK_DONE: Final = 9  # how many calls and map items it has finished
SPENT_AT: Final = 10  # monotonic time at which it began to make way for a fresh runner; 0 until then

# Written by the supervisor
EPOCH: Final = 11
WARNED: Final = 12  # 1 once the worker is about to be stopped
ENDS_AT: Final = 13  # epoch seconds of the job's end; 0 if unknown
DRAINS: Final = 14  # how often it has set about emptying an output pipe
SIGNAL_TICKET: Final = 15  # for which call, item and reason the last SIGINT was sent
SIGNAL_ITEM: Final = 16
SIGNAL_REASON: Final = 17
CPUS: Final = 18  # what the worker has been granted
GPUS: Final = 19
MEMORY: Final = 20  # in bytes; or below zero, among how many workers its host's is parted
IS_SCHEDULED: Final = 21

SIZE: Final = 22 * 8

# Values of SIGNAL_REASON
FOR_TIMEOUT: Final = 1
FOR_USER: Final = 2
FOR_WARNING: Final = 3
ASK_AGAIN: Final = -1  # from the runner: this was a bad moment

Cells = Any
"""A memoryview of doubles."""


def cells_of(memory: Any) -> Cells:
    return memoryview(memory).cast("d")


# How each byte on a runner's descriptors 1 and 2 is tied to the call that wrote it.
# The runner does not finish a call while its pipes hold anything. So whenever the supervisor finds a pipe not empty,
# the call on the board is the one that wrote it. A silent call pays one look at the pipes, and wakes nobody.

_ENOUGH_DRAINS = 6
"""After this many drains both pipes have been emptied. What is left comes from a thread or child that prints on."""


def await_drains(cells: Cells, unread: Callable[[], bool]) -> None:
    """Returns once the supervisor has taken all that was written so far."""
    enough = cells[DRAINS] + _ENOUGH_DRAINS
    pause = 20e-6
    while cells[DRAINS] < enough and unread():
        time.sleep(pause)
        pause = min(2 * pause, 0.01)
