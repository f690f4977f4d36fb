"""The script on whose behalf a named cluster's coordinator launches.

Scripts have other folders and variables than the coordinator, which may also have a successor.
"""

import contextlib
import contextvars
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from managers.launch import ManagerError


class ClientContext(NamedTuple):
    """The folder, variables and guards that the launching thread uses in place of this process's own."""

    folder: str | None
    variables: Mapping[str, str] | None
    guard_stem: str
    """The start of the paths of the guard files. A janitor would cancel jobs that a successor can take over."""

    def guard(self, argv: Sequence[str], env: Mapping[str, str]) -> Callable[[], None]:
        path = f"{self.guard_stem}.{os.urandom(4).hex()}.json"

        def release() -> None:
            with contextlib.suppress(OSError):
                os.unlink(path)

        try:
            with open(path, "x") as file:
                json.dump({"argv": list(argv), "env": dict(env), "cwd": self.folder}, file)
        except OSError as error:
            release()
            raise ManagerError(f"Could not write {path}, which says how to cancel the job: {error.strerror}") from None
        return release


current: contextvars.ContextVar[ClientContext | None] = contextvars.ContextVar("client", default=None)


def folder() -> str:
    """The folder in which workers start by default. Raises FileNotFoundError."""
    context = current.get()
    return (context and context.folder) or os.getcwd()
