"""Futures among a call's arguments. The arguments are pickled with gaps, which the futures' values fill later."""

import concurrent.futures
import contextvars
import operator
import pickle
from typing import Any, NamedTuple

from workers.once import Once
from workers.protocol.bundles import unbundle
from workers.protocol.parcel import Parcel
from workers.serialize import pickling

Inputs = list[Any]
"""The futures that a call waits for, in the order of their gaps."""
_values: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("inputs")


class _Gap(NamedTuple):
    number: int

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _value_of, (self.number,)


def with_gaps(arguments: Any, inputs: Inputs) -> Any:
    """Adds the futures to `inputs`. A container that holds no future is returned as it is.

    It looks inside plain lists, tuples and dicts (not subclasses, which it would not know how to rebuild).
    """
    seen: dict[int, Any] = {}

    def replace(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)]
        if is_future(value):
            seen[id(value)] = _Gap(len(inputs))
            inputs.append(value)
        elif (kind := type(value)) in (list, tuple, dict):
            seen[id(value)] = value  # it may hold itself
            old = list(value.values() if kind is dict else value)
            members = list(map(replace, old))
            if any(map(operator.is_not, members, old)):
                seen[id(value)] = kind(zip(value, members, strict=True) if kind is dict else members)
        return seen.get(id(value), value)

    return replace(arguments)


def is_future(value: object) -> bool:
    return isinstance(value, Once) and isinstance(value, concurrent.futures.Future)


def holds_futures(iterable: Any) -> bool:
    """Whether a map's iterable is a future, or a list or tuple with some among its members."""
    kinds = set(map(type, iterable)) if type(iterable) in (list, tuple) else {type(iterable)}
    return any(issubclass(kind, Once) for kind in kinds)


def with_values(iterable: Any) -> Any:
    """Waits for those futures, and raises what they raise."""
    if not holds_futures(iterable):
        return iterable
    return iterable.result() if is_future(iterable) else [one.result() if is_future(one) else one for one in iterable]


def _load(payloads: list[tuple[list[Any], int]]) -> Any:
    ((data, *buffers), used), values = payloads[0], []
    for parts, count in payloads[1:]:
        values.append(pickling.loads(Parcel(parts, [pickling.ref_at(used + at) for at in range(count)])))
        used += count
    token = _values.set(values)
    try:
        return pickle.loads(data, buffers=buffers)
    finally:
        _values.reset(token)


def _load_list(payloads: list[tuple[list[Any], int]]) -> list[Any]:
    ((parts, count),) = payloads
    return list(map(pickling.loads, unbundle(Parcel(parts, list(map(pickling.ref_at, range(count)))))[1]))


def _value_of(number: int) -> Any:
    return _values.get()[number]
