"""Items' arguments, stored beside their results so that another process can make a table of them."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from workers.observe.text import describe_value
from workers.serialize.pickling import ATOMS, dumps_plain
from workers.serialize.sizes import rough_size
from workers.store import results, values

_MOST_BYTES = 4096
"""The most bytes that one argument may take. A larger one is stored as a line of text: a store is for results."""


def entry(run: bytes, indices: Sequence[int], items: Sequence[Any], *, star: bool) -> results.Entry:
    """The entry that stores some items' arguments. Of consecutive indices only the first is stored."""
    listed = list(indices[:1] if type(indices) is range else indices)
    return results.INPUTS, (run, listed, _dumps(items, star=star))


def _dumps(items: Sequence[Any], *, star: bool) -> bytes:
    if type(items) is range:
        return pickle.dumps((star, items))
    members = [one for item in items for one in item] if star else items
    if ATOMS.issuperset(map(type, members)) and len(data := pickle.dumps((star, list(items)))) <= 256 * len(items):
        return data
    distinct = dict(zip(map(id, members), members, strict=True))
    places: dict[int, Any] = {}
    alike: dict[int, dict[int, Any]] = {}
    for number, one in distinct.items():
        with contextlib.suppress(RecursionError):
            if rough_size(one) > _MOST_BYTES:
                continue
            if (plain := dumps_plain(one)) is None:
                alike.setdefault(id(type(one)), {})[number] = one
            elif len(plain) <= 4 * _MOST_BYTES:
                places[number] = plain
    # Those of one type are pickled together, to hold their class once. A reader gets all of them, or text for all.
    groups = [_pickled(list(group.values()), len(group)) for group in alike.values()]
    for at, group in enumerate(alike.values()):
        places |= {number: (at, n) if groups[at] else _pickled(one) for n, (number, one) in enumerate(group.items())}
    cells = {number: (places.get(number), describe_value(one)) for number, one in distinct.items()}
    rows = [tuple(map(cells.__getitem__, map(id, item))) for item in (items if star else zip(items))]
    return pickle.dumps((None, rows, *groups))


def loads(stored: Iterable[tuple[Sequence[int], bytes]]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each index with its arguments, from the `inputs` records of a run."""
    for indices, data in stored:
        star, items, *groups = pickle.loads(data)
        if star is None:
            members = [_loaded(group, None) for group in groups]
            items = [tuple(_argument(place, text, members) for place, text in row) for row in items]
        consecutive = range(indices[0], indices[0] + len(items))
        yield from zip(
            consecutive if len(indices) == 1 else indices, zip(items) if star is False else items, strict=True
        )


def _argument(place: tuple[int, int] | bytes | None, text: str, members: list[list[Any] | None]) -> Any:
    if not isinstance(place, tuple):
        return _loaded(place, text)
    return text if (group := members[place[0]]) is None else group[place[1]]


def _pickled(value: object, count: int = 1) -> bytes | None:
    with contextlib.suppress(Exception):
        if len(data := values.dumps(value)) <= 4 * _MOST_BYTES * count:
            return data
    return None


def _loaded(data: bytes | None, otherwise: Any) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data or b"")
    return otherwise
