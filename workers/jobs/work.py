"""A function and its items, made ready to be stored and to be recognised again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from workers.jobs import layout
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.serialize.overlaps import Overlaps
from workers.serialize.streams import Streams
from workers.store import records

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_pickled: ContextVar[tuple[str, set[str]]] = ContextVar("pickled_jobs")


@contextlib.contextmanager
def jobs_pickled(root: str) -> Iterator[set[str]]:
    """Collects the names of this registry's jobs that the work holds, as an argument or a global."""
    token = _pickled.set((root, names := set[str]()))
    try:
        yield names
    finally:
        _pickled.reset(token)


def note_pickled(root: str, name: str) -> None:
    wanted, names = _pickled.get(("", set()))
    if root == wanted:
        names.add(name)


class JobWork(NamedTuple):
    kind: Literal["call", "map", "command"]
    f: Callable[..., Any]
    items: Sequence[Arguments]
    title: str
    seed: int | None = None
    uses_project: bool = True
    """Whether it may import the user's modules."""
    timeout: float | None = None
    retries: int = 0
    folders: Any = None
    overlaps: Overlaps | None = None

    def dumps(self, chunk_size: int, streams: Streams) -> bytes:
        """The contents of work.records. Raises pickle.PicklingError."""
        f = self.f if self.overlaps is None else self.overlaps.bringing(self.f)
        stored = _records("function", f"The function {self.title}, or something it uses,", f, streams)
        stored += _records("folders", "The function for folder=", self.folders, streams) if self.folders else []
        for number, start in enumerate(range(0, len(self.items), chunk_size)):
            streams.items = range(start, min(start + chunk_size, len(self.items)))
            streams.split = self.items[start : start + chunk_size]
            stored += _records(number, "An argument", streams.split, streams)
        return records.file_of(stored)


def _records(label: object, what: str, value: object, streams: Streams) -> list[tuple[object, Any]]:
    try:
        payload = pickling.dumps(value, snapshot=False, streams=streams, self_contained=True)
    except Exception as error:
        raise payload_error(what, "pickled", error) from error
    return layout.payload_records(label, payload)
