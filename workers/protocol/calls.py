"""A call, as every part sees it."""

import enum


class Fault(enum.IntEnum):
    """Whose doing it was, when a task ends without an answer."""

    NOBODY = 0
    """The scheduler or the user took the worker away."""
    SUSPECT = 1
    """The whole worker died, perhaps of this task."""
    CRASH = 2
    TIMEOUT = 3
    FINAL = 4
    """It cannot or must not run anywhere."""
