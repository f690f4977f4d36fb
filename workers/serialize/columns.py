"""Many small values of one shape, pickled column by column.

Pickle spends microseconds on each array, NumPy number and instance, and a map's items and results are mostly those.
What arrives is just what pickle would have made. So it is done only for values that are alike throughout, that hold no
changeable object twice, and whose classes have no say in how they are pickled.
"""

import collections
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers.cpython import HEAP_TYPE
from workers.serialize import buffers, functions, pickling, sentinels
from workers.serialize.pickling import ATOMS
from workers.serialize.survey import PLAIN_METACLASSES

_FEWEST, _DEEPEST, _MOST_FIELDS = 16, 4, 64
_LARGEST_ARRAY = 16 << 10


class Apart(list[Any]):
    """Values of which no two hold the same changeable object."""


class _Unlike(Exception):
    pass


class _Made:
    """A value that is unpickled as what `make` makes of the arguments."""

    def __init__(self, make: Callable[..., Iterable[Any]], *arguments: Any) -> None:
        self._reduced = make, arguments

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._reduced


class _Met:
    """The changeable objects among the values, and their classes."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self.classes: set[type] = set()

    def note(self, changeable: Sequence[Any]) -> None:
        expected = len(self._ids) + len(changeable)
        self._ids.update(map(id, changeable))
        _require(len(self._ids) == expected)

    def are_apart_from_their_classes(self) -> bool:
        """Whether no class holds one of the objects. It would bring them along, and the columns would make others."""
        return all(map(self._ids.isdisjoint, map(functions.ids_in, self.classes)))


def in_columns(values: Sequence[Any], arrives_as: type[list[Any]] = list) -> Any:
    """What to pickle in place of a list. That is the list itself, unless there is a quicker way."""
    if type(values) is not list or len(values) < _FEWEST or pickling.dumps_plain(values[0]) is not None:
        return values
    try:
        column = _column(values, met := _Met(), _DEEPEST)
    except _Unlike:
        return values
    return _Made(arrives_as, column) if met.are_apart_from_their_classes() else values


def _column(values: Sequence[Any], met: _Met, depth: int) -> Any:
    if (kinds := set(map(type, values))) <= ATOMS:
        return values
    kind, numpy = _the_one(kinds), sys.modules.get("numpy")
    if numpy is not None and kind is numpy.ndarray:
        met.note(values)
        return _Made(map, kind.copy, _stacked(numpy, values))
    if numpy is not None and kind.__module__ == "numpy" and issubclass(kind, numpy.number | numpy.bool_):
        block = numpy.array(values, kind)
        _require(block.dtype.kind in "biufc" and numpy.dtype(block.dtype.str).type is kind)
        return block
    if kind is list:
        met.note(values)
        _require(ATOMS.issuperset(map(type, itertools.chain.from_iterable(values))))
        return values
    _require(type(kind) in PLAIN_METACLASSES)
    met.classes.add(kind)
    if kind is tuple or pickling.is_named_tuple(kind):
        return _Made(_tuples, kind, _columns(values, _the_one(set(map(len, values))), met, depth))
    _require(kind is dict or _is_record(kind))
    fields: Sequence[Any] = values if kind is dict else list(map(vars, values))
    met.note(fields)
    names = tuple(fields[0])
    _require(len(names) <= _MOST_FIELDS and set(map(len, fields)) == {len(names)})
    keys = list(itertools.chain.from_iterable(fields))
    _require(set(map(type, keys)) == {str} and keys == [*names] * len(fields))
    columns = _columns(map(dict.values, fields), len(names), met, depth)
    if kind is dict:
        return _Made(_dicts, names, columns)
    _require(not any(hasattr(type(vars(base).get(name)), "__set__") for base in kind.__mro__ for name in names))
    if sentinels.compares_by_identity(kind):  # one that holds only text may be a sentinel
        _require(any(type(one) is _Made or str not in map(type, one) for one in columns))
    met.note(values)
    return _Made(_records, kind, len(values), names, columns)


def _columns(rows: Iterable[Iterable[Any]], width: int, met: _Met, depth: int) -> list[Any]:
    _require(0 < width <= _MOST_FIELDS and depth > 0)
    cells = list(itertools.chain.from_iterable(rows))
    return [_column(cells[at::width], met, depth - 1) for at in range(width)]


def _stacked(numpy: Any, arrays: Sequence[Any]) -> Any:
    first = arrays[0]
    _require(first.ndim > 0 and 0 < first.nbytes <= _LARGEST_ARRAY and first.dtype.kind in "biufc")
    _the_one(set(map(operator.attrgetter("shape"), arrays)))
    dtypes = list(map(operator.attrgetter("dtype"), arrays))
    distinct = dict(zip(map(id, dtypes), dtypes, strict=True)).values()
    _require(all(one == first.dtype and one.metadata is None for one in distinct))
    # Pickle keeps an array read-only, or in Fortran's order.
    _require(all(map(operator.attrgetter("flags.writeable" if first.ndim == 1 else "flags.carray"), arrays)))
    _require(first.dtype.isnative and all(map(buffers.is_in_plain_memory, arrays)))
    return numpy.concatenate(arrays).reshape(len(arrays), *first.shape)


def _is_record(kind: Any) -> bool:
    """Whether its objects are no more than their `__dict__`."""
    return (
        kind.__new__ is object.__new__
        and bool(kind.__dictoffset__)
        and all(base.__flags__ & HEAP_TYPE and not vars(base).get("__slots__") for base in kind.__mro__[:-1])
        and pickling.leaves_it_to_pickle(kind)
    )


def _the_one(found: set[Any]) -> Any:
    _require(len(found) == 1)
    return found.pop()


def _require(condition: bool) -> None:
    if not condition:
        raise _Unlike


# Where they arrive


def _tuples(kind: type, columns: list[Iterable[Any]]) -> Iterable[Any]:
    rows = zip(*columns, strict=True)
    return rows if kind is tuple else map(tuple.__new__, itertools.repeat(kind), rows)


def _dicts(names: Sequence[str], columns: list[Iterable[Any]]) -> Iterable[Any]:
    return map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True)))


def _records(kind: type, count: int, names: Sequence[str], columns: list[Iterable[Any]]) -> list[Any]:
    records: list[Any] = list(map(object.__new__, itertools.repeat(kind, count)))
    for name, column in zip(names, columns, strict=True):
        collections.deque(map(object.__setattr__, records, itertools.repeat(name), column), 0)
    return records
