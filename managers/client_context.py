"""A named cluster's coordinator launches for scripts with other folders and variables, and may have a successor."""

import contextlib
import contextvars
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from managers.launch import ManagerError


class ClientContext(NamedTuple):
    """What stands in for this process's own, in the thread that launches."""

    folder: str | None
    variables: Mapping[str, str] | None
    guard_stem: str
    """Guards are files whose paths begin with this. A janitor would cancel jobs that a successor can take over."""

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
    """The one in which workers start by default. Raises FileNotFoundError."""
    context = current.get()
    return (context and context.folder) or os.getcwd()
