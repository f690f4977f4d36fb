"""Values to payloads and back."""

import io
import pickle
import threading
from typing import Any

import cloudpickle

from workers.wire import by_value
from workers.wire.by_value import Namespace
from workers.wire.parcel import INLINE_LIMIT, Anchor, Parcel, Payload, copy_of

PROTOCOL = 5
SCALARS = frozenset({type(None), bool, int, float})
ATOMS = SCALARS | {str, bytes}

namespace: Namespace | None = None
"""Where loaded functions of `__main__` get their globals. Set in a runner; elsewhere each gets a frozen copy."""


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:  # not called for the built-in scalars and containers
        raise _NotPlain


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        buffers: list[memoryview] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) > INLINE_LIMIT:
                buffers.append(view)
            return len(view) <= INLINE_LIMIT

        super().__init__(file, PROTOCOL, stays_in_band)
        self.buffers = buffers
        self.anchors: list[Anchor] = []

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, Anchor):
            self.anchors.append(obj)
            return _anchor_at, (len(self.anchors) - 1,)
        return by_value.mend(obj, super().reducer_override(obj))


class _Opening(threading.local):
    parcel: Parcel | None = None


_opening = _Opening()


def _anchor_at(index: int) -> Anchor:
    assert _opening.parcel is not None
    return _opening.parcel.anchors[index]


def dumps_plain(value: object) -> Payload | None:
    """None unless `value` is made of built-in scalars and containers alone. Several times quicker than `dumps_any`."""
    if type(value) in ATOMS:
        data = pickle.dumps(value, PROTOCOL)
    else:
        file = io.BytesIO()
        try:
            _PlainPickler(file, PROTOCOL).dump(value)
        except _NotPlain:
            return None
        data = file.getvalue()
    return data if len(data) <= INLINE_LIMIT else Parcel([memoryview(data)])


def dumps_any(value: object, *, snapshot: bool = True) -> Payload:
    """Without `snapshot` the payload points into the value's own large buffers, so send it before they change."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    data = file.getvalue()
    if len(data) <= INLINE_LIMIT and not pickler.buffers and not pickler.anchors:
        return data
    return Parcel(
        [memoryview(data), *(map(copy_of, pickler.buffers) if snapshot else pickler.buffers)], pickler.anchors
    )


def dumps(value: object, *, snapshot: bool = True) -> Payload:
    plain = dumps_plain(value)
    return dumps_any(value, snapshot=snapshot) if plain is None else plain


def loads(payload: Payload) -> Any:
    return loads_with_globals(payload, namespace and by_value.Aside(namespace))[0]


def loads_with_globals(payload: Payload, into: Namespace | None) -> tuple[Any, dict[str, Any]]:
    """Also returns the globals that came along, to be bound again whenever a kept function is called again."""
    loading = by_value.loading
    outer = loading.namespace, getattr(loading, "sent", {}), _opening.parcel
    sent: dict[str, Any] = {}
    loading.namespace, loading.sent = into, sent
    try:
        if isinstance(payload, bytes):
            return pickle.loads(payload), sent
        _opening.parcel = payload
        return pickle.loads(payload.parts[0], buffers=payload.parts[1:]), sent
    finally:
        loading.namespace, loading.sent, _opening.parcel = outer
