"""A worker that is not in the script's folder, so that a relative path may find another file there, or none."""

import os
import socket
import sys
from collections.abc import Callable, Collection
from typing import Any

from workers.errors import PayloadError
from workers.snapshot.entering import placing
from workers.worker import file_reads


def refuse_leftovers(folder: str, included: Callable[[], Collection[str]]) -> None:
    """From now on, the user's code cannot read a file that `include=` once put here, unless it is included now."""

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or type(arguments[0]) is int or arguments[2] & (os.O_WRONLY | os.O_TRUNC):
            return
        if os.path.isabs(path := os.fsdecode(arguments[0])) or not file_reads.is_for_the_user():
            return
        if placing.was_placed(path) and (name := os.path.relpath(path, folder).replace(os.sep, "/")) not in included():
            raise PayloadError(
                f"{os.path.abspath(path)} is a copy that include= left for earlier work, and may differ from the"
                f" script's file. Add include=[{name!r}] to the manager."
            )

    sys.addaudithook(check)


def explain(error: BaseException, folder: str) -> None:
    if isinstance(error, FileNotFoundError) and error.filename is not None and type(error.filename) is not int:
        note = (
            f"This worker is in {folder} on {socket.gethostname()}, and not in the script's folder. Send a file of"
            " the script's as a File, or name it in the manager's include= and open it by its relative path."
        )
        if note not in getattr(error, "__notes__", ()):
            vars(error).setdefault("__notes__", []).append(note)  # even if it is frozen
