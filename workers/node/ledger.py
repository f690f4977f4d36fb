"""The anchors that a runner holds, and telling the driver when it no longer does."""

import threading
import weakref
from dataclasses import dataclass

from workers.context import Context
from workers.wire.parcel import Anchor


@dataclass
class _Crossings:
    """The driver lets go only once its own counts match these, so a mention still on its way keeps the object."""

    received: int = 0
    sent: int = 0


class _HeldAnchor(Anchor):
    crossings: _Crossings


class RunnerLedger:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._held: weakref.WeakValueDictionary[int, _HeldAnchor] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def received(self, key: int) -> Anchor:
        with self._lock:
            if (anchor := self._held.get(key)) is None:
                anchor = self._held[key] = _HeldAnchor(key, self._context)
                anchor.crossings = _Crossings()
                weakref.finalize(anchor, self._release, key, anchor.crossings).atexit = False
            anchor.crossings.received += 1
        return anchor

    def sending(self, anchor: Anchor) -> int:
        if not isinstance(anchor, _HeldAnchor):
            raise TypeError("this handle belongs to another cluster")
        with self._lock:
            anchor.crossings.sent += 1
        return anchor.key

    def _release(self, key: int, crossings: _Crossings) -> None:
        self._context.tell("release", key, crossings.received, crossings.sent)
