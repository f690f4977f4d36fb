"""A worker that is not in the script's folder, so that a relative path may find another file there, or none."""

import os
import socket
from collections.abc import Callable

from workers.errors import PayloadError
from workers.snapshot.entering import placing
from workers.worker import file_reads


def refuse_leftovers(folder: str, is_included: Callable[[str], bool]) -> None:
    """From now on, the user's code cannot read a file that `include=` once put here, unless it is included now."""

    def check(path: str) -> None:
        if os.path.isabs(path):
            return
        if placing.was_placed(path) and not is_included(name := os.path.relpath(path, folder).replace(os.sep, "/")):
            raise PayloadError(
                f"{os.path.abspath(path)} is a copy that include= left for earlier work, and may differ from the"
                f" script's file. Add include=[{name!r}] to the manager."
            )

    file_reads.check_input = check


def explain(error: BaseException, folder: str) -> None:
    if isinstance(error, FileNotFoundError) and error.filename is not None and type(error.filename) is not int:
        note = (
            f"This worker is in {folder} on {socket.gethostname()}, and not in the script's folder. Send a file of"
            " the script's as a File, or name it in the manager's include= and open it by its relative path."
        )
        if note not in getattr(error, "__notes__", ()):
            vars(error).setdefault("__notes__", []).append(note)  # even if it is frozen
