"""Starting a new Python that finds the library where this one did."""

import sys


def python_arguments(module: str, argument: str) -> list[str]:
    """For the interpreter, to call `spawned(argument)` in `module`."""
    program = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import spawned; spawned(sys.argv[1])"
    return ["-u", "-c", program, argument, *sys.path]
