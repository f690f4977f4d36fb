"""The first call that every runner gets: who it is, and where it finds code."""

import os
import socket
import sys

from workers import running
from workers.context import current


def apply(worker_id: int, search_path: list[str]) -> int:
    """Returns the runner's process id. `search_path` is the driver's, for workers that share its installation."""
    current().my_id = worker_id
    assert running.process_call is not None
    running.process_call.place = f"worker {worker_id} ({socket.gethostname()})"
    # Only now, with the library loaded, may the user's folders come first.
    sys.path[:] = dict.fromkeys([*(search_path or [os.getcwd()]), *sys.path])
    return os.getpid()
