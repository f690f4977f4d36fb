"""How each byte on a runner's descriptors 1 and 2 is tied to the call that wrote it.

The runner does not finish a call while its pipes hold anything. So whenever the supervisor finds a pipe not empty,
the call on the board is the one that wrote it. A silent call pays one look at the pipes, and wakes nobody.
"""

import time
from collections.abc import Callable

from workers.execution.board import DRAINS, Cells

_ENOUGH_DRAINS = 6
"""Both pipes have been emptied by then: what is left comes from a thread or child that prints on."""


def await_drains(cells: Cells, unread: Callable[[], bool]) -> None:
    """Returns once the supervisor has taken all that was written so far."""
    enough = cells[DRAINS] + _ENOUGH_DRAINS
    pause = 20e-6
    while cells[DRAINS] < enough and unread():
        time.sleep(pause)
        pause = min(2 * pause, 0.01)
