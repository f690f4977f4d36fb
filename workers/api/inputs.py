"""Futures among a call's arguments. The arguments are pickled with gaps, which the futures' values fill later."""

import concurrent.futures
import contextvars
import operator
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from workers.once import Once
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.serialize import pickling

Inputs = list[Any]
"""The futures that a call waits for, in the order of their gaps."""
_values: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("inputs")


class _Gap(NamedTuple):
    number: int

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _value_of, (self.number,)


def with_gaps(arguments: Any, inputs: Inputs) -> Any:
    """Adds to `inputs` the futures that have no value yet. A container that holds no future is returned as it is.

    It looks inside plain lists, tuples and dicts (not subclasses, which it would not know how to rebuild).
    """
    seen: dict[int, Any] = {}

    def replace(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)]
        if isinstance(value, Once) and isinstance(value, concurrent.futures.Future):
            if value.done() and value.outcome()[1] is None:
                return value.outcome()[0]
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


def filled(arguments: Payload, values: Sequence[Payload], origin: Ref | None) -> Parcel:
    """One payload that opens as the arguments with these values in their gaps. None of them is opened or copied."""
    parcels = [Parcel([memoryview(one)]) if isinstance(one, bytes) else one for one in (arguments, *values)]
    whole = _Filled([([pickle.PickleBuffer(part) for part in one.parts], len(one.refs)) for one in parcels])
    head = pickle.dumps(whole, pickling.PROTOCOL, buffer_callback=lambda _: False)
    return Parcel(
        [memoryview(head), *(part for one in parcels for part in one.parts)],
        [ref for one in parcels for ref in one.refs] + ([origin] if origin else []),
    )


class _Filled(NamedTuple):
    payloads: list[tuple[list[pickle.PickleBuffer], int]]
    """Of the arguments and then of each value: the parts, and how many of the refs are its own."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _load, (self.payloads,)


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


def _value_of(number: int) -> Any:
    return _values.get()[number]
