"""What pickling knows of files that travel. `workers.files` has the rest, and most programs never load that."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from workers.errors import PayloadError


class CannotTravel(PayloadError):
    """It says all that there is to say, so it is raised as it is."""


class Travels:
    """The base of `File`."""

    def pinned(self) -> "Travels":
        """One that keeps the contents that this has now."""
        raise NotImplementedError

    def for_sending(self) -> tuple[Any, Any]:
        """What to pickle in its place, and its ticket if the receiver may ask this process for its contents."""
        raise NotImplementedError

    def identity(self) -> tuple[str, str]:
        """For a store: its path, and a digest of its contents."""
        raise NotImplementedError


class _Now(threading.local):
    is_returning = False


now = _Now()
outside_calls: "weakref.WeakKeyDictionary[Travels, Any]" = weakref.WeakKeyDictionary()
"""With their tickets, those that were sent as a module's value or in a handle, so that any later work may use them."""


def is_in_use() -> bool:
    return bool(Travels.__subclasses__())


@contextlib.contextmanager
def returning() -> Iterator[None]:
    """Around the pickling of a result. The files that the call has made then go to its caller."""
    outer, now.is_returning = now.is_returning, True
    try:
        yield
    finally:
        now.is_returning = outer
