"""Starting a map that has a job: a `remote_map`, or a named one."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers.api.where import Where, resolve
from workers.client.packing import holds_futures, is_future, with_values
from workers.maps.feed import Feed
from workers.maps.job import BaseJob
from workers.maps.live_job import LiveJob, MapCall
from workers.maps.mapping import Keeping, Policy
from workers.maps.spec import check_files, checked_spec, with_overlaps
from workers.serialize.clones import copied_whole, holds_its_items, with_items_as_they_are

_MOST_ITEMS = 10_000_000


def start_job(
    f: Callable[..., Any],
    iterables: tuple[Any, ...],
    pool: Where | None,
    policy: Policy,
    progress: bool | str,
    seed: Any,
    keeping: Keeping | None,
    folder: Any,
    *,
    waits: bool = False,
) -> BaseJob:
    """Start a map and return its job. `waits` says that the caller does nothing else until the job has ended."""
    spec = checked_spec(f, iterables, seed, folder)
    client, target = resolve(pool)
    spec, iterables = with_overlaps(client, spec, iterables, is_lasting=not waits)
    call = MapCall(client, target, spec, policy, keeping)
    columns = iterables if waits else tuple(map(copied_whole if spec.overlaps else with_items_as_they_are, iterables))
    futures = [one for column in filter(holds_futures, columns) for one in _futures_in(column)]
    if is_staged := not all(future.done() for future in futures):
        count = min(operator.length_hint(one if hasattr(one, "__len__") else None, _MOST_ITEMS + 1) for one in columns)
        columns = tuple(one if holds_its_items(one) or is_future(one) else _first(one, count) for one in columns)

    def checked_items() -> Sequence[Any]:
        check_files(spec, items := all_items(columns), is_stored=keeping is not None)
        return items

    if keeping is not None and keeping.name is not None:
        from workers.named import map_handover

        if is_staged and not waits and (staged := map_handover.start_later(call, columns, progress)) is not None:
            return staged
        return map_handover.start(call, checked_items(), progress, waits=waits)
    job = LiveJob(call, progress)
    job.start_after(futures, checked_items) if is_staged else job.start(checked_items())
    return job


def all_items(columns: Sequence[Any]) -> Sequence[Any]:
    """All of a map's items, after waiting for the futures among them."""
    return Feed(tuple(map(with_values, columns))).everything(_MOST_ITEMS, "A named map or a remote_map")


def _futures_in(column: Any) -> Iterable[Any]:
    return [column] if is_future(column) else filter(is_future, column)


def _first(iterable: Iterable[Any], count: int) -> Sequence[Any]:
    return all_items([itertools.islice(iterable, count)])
