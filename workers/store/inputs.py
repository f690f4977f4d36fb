"""Items' arguments, stored beside their results so that another process can make a table of them."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from workers.observe.text import describe_value
from workers.serialize.pickling import ATOMS
from workers.serialize.sizes import rough_size
from workers.store import results, values

_MOST_BYTES = 4096
"""Of one argument. A larger one is stored as a line of text: a store is for results."""


def entry(run: bytes, indices: Sequence[int], items: Sequence[Any], *, star: bool) -> results.Entry:
    """Of consecutive indices only the first is stored."""
    listed = list(indices[:1] if type(indices) is range else indices)
    return results.INPUTS, (run, listed, _dumps(items, star=star))


def _dumps(items: Sequence[Any], *, star: bool) -> bytes:
    if type(items) is range:
        return pickle.dumps((star, items))
    members = [one for item in items for one in item] if star else items
    if ATOMS.issuperset(map(type, members)) and len(data := pickle.dumps((star, list(items)))) <= 256 * len(items):
        return data
    known: dict[int, Any] = {}
    rows = [
        tuple(known.get(id(one)) or known.setdefault(id(one), _stored(one)) for one in item)
        for item in (items if star else zip(items))
    ]
    return pickle.dumps((None, rows))


def loads(stored: Iterable[tuple[Sequence[int], bytes]]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Takes the `inputs` records of a run. Gives each index with its arguments."""
    for indices, data in stored:
        star, items = pickle.loads(data)
        arguments = (tuple(map(_loaded, item)) for item in items) if star is None else items if star else zip(items)
        yield from zip(
            range(indices[0], indices[0] + len(items)) if len(indices) == 1 else indices, arguments, strict=True
        )


def _stored(value: object) -> tuple[bytes | None, str]:
    data = None
    if rough_size(value) <= _MOST_BYTES:
        with contextlib.suppress(Exception):
            data = values.dumps(value)
    return data if data and len(data) <= 4 * _MOST_BYTES else None, describe_value(value)


def _loaded(stored: tuple[bytes | None, str]) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(stored[0] or b"")
    return stored[1]
