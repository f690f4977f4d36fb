"""Starting a new Python that finds the library where this one did, and hearing how it ended."""

import sys
from typing import NamedTuple


class Exit(NamedTuple):
    how: str
    """Completes the sentence "its runner ..."."""
    peak_memory: int
    killed: bool = False
    """Ended in the way that the kernel uses when memory runs out."""


def python_arguments(module: str, argument: str) -> list[str]:
    """For the interpreter, to call `spawned(argument)` in `module`."""
    program = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import spawned; spawned(sys.argv[1])"
    return ["-u", "-c", program, argument, *sys.path]
