"""Pools: some of a cluster's workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from workers.api.everywhere import run_everywhere
from workers.api.maps import pmap
from workers.api.roster import WorkerInfo
from workers.api.where import ANY as ANY  # stored pickles name these two here
from workers.api.where import Pool, checked_members
from workers.api.where import _Any as _Any
from workers.client.base import current
from workers.protocol import requests
from workers.protocol.calls import Target

T = TypeVar("T")
_ROWS_SHOWN = 50


class WorkerPool(Pool, Sequence[int]):
    """Some of the current cluster's workers. A call or map given a pool runs on these only.

    It is a sequence of the ids that are still at work, and can be passed to workers.

    Raises:
        ValueError: there is no id, or one is not a worker's.
    """

    def __init__(self, ids: Iterable[int]) -> None:
        self._client = ids._client if isinstance(ids, WorkerPool) else current()
        self._target = checked_members(self._client, ids)

    def everywhere(self, f: Callable[..., T], /, *args: Any, **kwargs: Any) -> dict[int, T]:
        """Like `workers.everywhere`, for this pool's workers only.

        For a group, that includes the workers that it gains later.
        """
        return run_everywhere(self._client, self._target, f, args, kwargs)

    def map(self, f: Callable[..., T], /, *iterables: Iterable[Any], **options: Any) -> list[T]:
        """`pmap` on this pool, with its options. That makes it a pool for emcee, SciPy and their kind."""
        return pmap(f, *iterables, pool=self, **options)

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
        """The pool as a table, for a notebook."""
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
