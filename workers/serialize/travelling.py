"""What pickling knows of files that travel. `workers.files` has the rest, and most programs never load that."""

import contextlib
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from workers.errors import PayloadError
from workers.serialize.lookups import mentioned_names


class CannotTravel(PayloadError):
    """A file cannot be sent. The message says all that there is to say, so it is raised as it is."""


class Travels:
    """The base of `File`."""

    def pinned(self) -> "Travels":
        """A file that keeps the contents that this one has now."""
        raise NotImplementedError

    def for_sending(self) -> tuple[Any, Any]:
        """What to pickle in its place, and its ticket if the receiver may ask this process for its contents."""
        raise NotImplementedError

    def identity(self) -> tuple[str, str]:
        """The file's path and a digest of its contents, by which a store knows it."""
        raise NotImplementedError


class _Now(threading.local):
    is_returning = False


now = _Now()
outside_calls: "weakref.WeakKeyDictionary[Travels, Any]" = weakref.WeakKeyDictionary()
"""The files sent as a module's value or in a handle, with their tickets, so that any later work may use them."""


MADE_BY = frozenset({"File", "Command"})
was_met = False
"""Whether a `File`, or code that names its class, has been sent. `from workers import *` alone is no sign of that."""


def is_in_use() -> bool:
    """Whether this process could have a `File` at all."""
    return bool(Travels.__subclasses__())


def note_code(code: types.CodeType) -> None:
    """Set `was_met` if a function that is being sent may make a `File` on a worker."""
    global was_met
    was_met = was_met or (is_in_use() and not MADE_BY.isdisjoint(mentioned_names(code)))


@contextlib.contextmanager
def returning() -> Iterator[None]:
    """Mark the pickling of a result. The files that the call has made then go to its caller."""
    outer, now.is_returning = now.is_returning, True
    try:
        yield
    finally:
        now.is_returning = outer
