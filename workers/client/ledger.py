"""The coordinator's values that a client holds, and telling the coordinator when it no longer does."""

import threading
import weakref

from workers.client.base import Client
from workers.protocol import requests
from workers.protocol.parcel import Ref
from workers.threads import when_collected


class _Crossings:
    """The coordinator lets go only once its own counts match these, so a mention still on its way keeps the value."""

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
