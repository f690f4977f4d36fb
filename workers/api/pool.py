"""Where a call may run: on one worker, on one of a pool, or on any."""

import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from workers.api.everywhere import run_everywhere
from workers.api.roster import WorkerInfo
from workers.client.base import Client, current
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, Target

T = TypeVar("T")
_ROWS_SHOWN = 50


class _Any(enum.Enum):
    ANY = "ANY"

    def __repr__(self) -> str:
        return "ANY"


ANY = _Any.ANY
"""As `where`: whichever worker is free first."""


class WorkerPool(Sequence[int]):
    """Some of the current cluster's workers. A call or map given a pool runs on these only.

    It is a sequence of the ids that are still at work, and can be passed to workers.

    Raises:
        ValueError: there is no id, or one is not a worker's.
    """

    _client: Client
    _target: Target

    def __init__(self, ids: Iterable[int]) -> None:
        self._client = ids._client if isinstance(ids, WorkerPool) else current()
        self._target = members = frozenset(map(operator.index, ids))
        if not members or DRIVER_ID in members:
            raise ValueError("A pool needs at least one worker's id, and cannot hold the driver's.")
        for stranger in members.difference(self._ids()):
            self._client.ask(requests.Describe(stranger))  # raises unless it is a worker that has gone

    def everywhere(self, f: Callable[..., T], /, *args: Any, **kwargs: Any) -> dict[int, T]:
        """Like `workers.everywhere`, for this pool's workers only."""
        return run_everywhere(self._client, self._target, f, args, kwargs)

    def _ids(self) -> Sequence[int]:
        ids: Sequence[int] = self._client.ask(requests.Members(self._target))
        return ids

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        ids = self._ids()
        return list(ids[index]) if isinstance(index, slice) else ids[index]

    def __len__(self) -> int:
        return len(self._ids())

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, WorkerPool):
            return (self._client, self._target) == (other._client, other._target)
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._target)

    def __repr__(self) -> str:
        return f"WorkerPool({list(self)})"

    def _repr_html_(self) -> str:
        """A table, in a notebook."""
        from html import escape

        infos = [WorkerInfo(*self._client.ask(requests.Describe(worker_id))) for worker_id in self[:_ROWS_SHOWN]]
        rows = [(*info[:-1], f"{info.peak_memory >> 20} MiB" if info.peak_memory else "") for info in infos]
        heading = "".join(f"<th>{name.replace('_', ' ')}</th>" for name in WorkerInfo._fields)
        body = "".join("<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in row) + "</tr>" for row in rows)
        caption = self._caption() + (f"; the first {_ROWS_SHOWN}" if len(self) > _ROWS_SHOWN else "")
        return f"<table><caption>{escape(caption)}</caption><tr>{heading}</tr>{body}</table>"

    def _caption(self) -> str:
        return f"{len(self)} worker{'s' * (len(self) != 1)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self._target,)


def _arrived(target: Target) -> WorkerPool:
    pool = WorkerPool.__new__(WorkerPool)
    pool._client, pool._target = current(), target
    return pool


Where = int | WorkerPool | Sequence[int] | _Any


def resolve(where: Where | None) -> tuple[Client, Target]:
    if type(where) is int:
        return current(), where
    if where is ANY or where is None:
        return current(), None
    if isinstance(where, list | tuple | set | frozenset | range):
        where = WorkerPool(where)
    if isinstance(where, WorkerPool):
        return where._client, where._target
    if isinstance(where, bool) or not hasattr(where, "__index__"):
        raise TypeError(f"`where` is a worker's id, a pool or ANY, not {where!r}. It goes after the function.")
    return current(), operator.index(where)  # type: ignore[arg-type]
