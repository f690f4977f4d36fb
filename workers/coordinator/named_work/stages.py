"""Named work that waits for other named work, with no script attached."""

from collections.abc import Callable, Sequence
from typing import Any

from workers.coordinator.named_work.calls import SavedCall
from workers.coordinator.named_work.running import NamedMap, Unopened
from workers.errors import WorkersError
from workers.protocol import gaps, messages
from workers.protocol.named_maps import HIDDEN
from workers.protocol.parcel import Payload


async def values_of(names: Sequence[str], entry: Callable[[str], Any]) -> list[Payload]:
    """Those of the saved calls and maps with these names, once all have ended. Raises Unopened."""
    # They are taken now, as a call's name may be given to another later. A map's goes on to its next run.
    entries = list(map(entry, names))
    for at, name in enumerate(names):
        while isinstance(one := entries[at], NamedMap | SavedCall) and not _has_ended(one):
            await one.changes.until(lambda: _has_ended(one) or one.is_removed)
            if one.is_removed and not _has_ended(one):
                entries[at] = entry(name) if isinstance(one, NamedMap) and not one.owners.is_deleted else None
    return list(map(_value_of, names, entries))


def _has_ended(one: NamedMap | SavedCall) -> bool:
    if isinstance(one, SavedCall):
        return one.ending is not None
    return one.tally.is_complete or one.work.is_cancelled or (one.work.total < 0 and one.obstacle is not None)


def _value_of(name: str, one: object) -> Payload:
    if isinstance(one, SavedCall) and one.ending is not None:
        if one.ending[0] > messages.VALUE:
            raise Unopened(*one.ending)
        return one.ending[1]
    if not isinstance(one, NamedMap) or one.owners.is_deleted:
        which = "a future" if name.startswith(HIDDEN) else repr(name)
        raise _failure(f"It did not run: it waited for {which}, which was deleted from cluster.saved or replaced.")
    if one.obstacle is not None and one.work.total < 0:
        raise one.obstacle
    if one.tally.failed:
        first = one.tally.failed[min(one.tally.failed)]
        if (error := one.tally.log.values([[field] for field in first.place])[0]) is not None:
            raise Unopened(first.outcome, error, first.worker, first.timeout)
    if one.tally.done != one.work.total:
        raise _failure(f"It did not run: it waited for the map {name!r}, which did not finish.")
    index = one.tally.index()
    values = one.tally.log.values(index.places(index.run.rows)) if one.work.total else []
    if None in values:
        raise _failure(f"It did not run: some results of the map {name!r} are damaged. Call that map again.")
    return gaps.as_list(values)  # type: ignore[arg-type]


def _failure(text: str) -> Unopened:
    return Unopened.of(WorkersError(text))
