"""A client's hold on the coordinator's values, which handles and channels stand for."""

import gc
import threading
import weakref
from typing import Any, Self, cast

from workers.client.base import Client
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID
from workers.protocol.parcel import Ref
from workers.serialize import pickling
from workers.threads import when_collected

# The coordinator's values that a client holds, and telling the coordinator when it no longer does.


class _Crossings:
    """How often a ref has been received and sent.

    The coordinator lets go only once its own counts match these, so a mention still on its way keeps the value.
    """

    received = sent = 0


class _HeldRef(Ref):
    crossings: _Crossings


class Ledger:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._held: dict[int, weakref.ref[_HeldRef]] = {}
        self._lock = threading.Lock()  # a runner's main thread takes it too, but only where it cannot be interrupted

    def held(self, key: int) -> _HeldRef | None:
        return self._held[key]() if key in self._held else None

    def received(self, key: int) -> Ref:
        with self._lock:
            if (ref := self.held(key)) is None:
                ref = _HeldRef(key, self._client)
                ref.crossings, self._held[key] = _Crossings(), weakref.ref(ref)
                when_collected(ref, self._release, key, ref.crossings)
            ref.crossings.received += 1
        return ref

    def sending(self, ref: Ref) -> int:
        if not isinstance(ref, _HeldRef):
            raise TypeError("this handle belongs to another cluster")
        with self._lock:
            ref.crossings.sent += 1
        return ref.key

    def _release(self, key: int, crossings: _Crossings) -> None:
        with self._lock:
            if self.held(key) is None:
                self._held.pop(key, None)
        self._client.tell(requests.Release(key, crossings.received, crossings.sent))


# What handles and channels have in common: each holds one of the coordinator's values, which lives while any does.


class Holder:
    _ref: Ref

    @classmethod
    def _first(cls, ref: Ref) -> Self:
        return cls.__new__(cls)._hold_first(ref)

    def _hold_first(self, ref: Ref) -> Self:
        """Make this the holder that the object's maker gets. All other holders are copies of it."""
        self._ref = ref
        if self._client.my_id == DRIVER_ID:
            when_collected(self, self._client.tell, requests.Dropped(ref))
        return self

    @property
    def _client(self) -> Client:
        return cast(Client, self._ref.client)

    def __eq__(self, other: object) -> bool:
        return self._ref.key == other._ref.key if isinstance(other, Holder) else NotImplemented

    def __hash__(self) -> int:
        return self._ref.key

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def drop_globals(keys: list[int]) -> None:
    """On a worker, delete the globals that name these holders, which the driver has dropped."""
    namespace = pickling.namespace
    assert namespace is not None
    for name in [name for name, sent in namespace.bound.items() if isinstance(sent, Holder) and hash(sent) in keys]:
        if namespace.values.get(name) is namespace.bound.pop(name) and name not in namespace.owned:
            del namespace.values[name]
    gc.collect()  # an idle worker never would, and a holder may be part of a cycle
