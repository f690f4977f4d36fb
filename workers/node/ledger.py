"""The refs that a runner holds, and telling the driver when it no longer does."""

import threading
import weakref
from dataclasses import dataclass

from workers.client.base import Client
from workers.protocol.parcel import Ref


@dataclass
class _Crossings:
    """The driver lets go only once its own counts match these, so a mention still on its way keeps the object."""

    received: int = 0
    sent: int = 0


class _HeldRef(Ref):
    crossings: _Crossings


class RunnerLedger:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._held: weakref.WeakValueDictionary[int, _HeldRef] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def received(self, key: int) -> Ref:
        with self._lock:
            if (ref := self._held.get(key)) is None:
                ref = self._held[key] = _HeldRef(key, self._client)
                ref.crossings = _Crossings()
                weakref.finalize(ref, self._release, key, ref.crossings).atexit = False
            ref.crossings.received += 1
        return ref

    def sending(self, ref: Ref) -> int:
        if not isinstance(ref, _HeldRef):
            raise TypeError("this handle belongs to another cluster")
        with self._lock:
            ref.crossings.sent += 1
        return ref.key

    def _release(self, key: int, crossings: _Crossings) -> None:
        self._client.tell("release", key, crossings.received, crossings.sent)
