"""What handles and channels have in common: each holds one of the driver's objects, which lives while any does."""

import gc
import weakref
from typing import Any, Self, cast

from workers.context import DRIVER_ID, Context
from workers.wire import pickling
from workers.wire.parcel import Anchor


class Holder:
    _anchor: Anchor

    @classmethod
    def _first(cls, anchor: Anchor) -> Self:
        return cls.__new__(cls)._hold_first(anchor)

    def _hold_first(self, anchor: Anchor) -> Self:
        """For the holder that the object's maker gets. All others are copies of it."""
        self._anchor = anchor
        if self._context.my_id == DRIVER_ID:
            weakref.finalize(self, self._context.tell, "dropped", anchor).atexit = False
        return self

    @property
    def _context(self) -> Context:
        return cast(Context, self._anchor.context)

    def __eq__(self, other: object) -> bool:
        return self._anchor.key == other._anchor.key if isinstance(other, Holder) else NotImplemented

    def __hash__(self) -> int:
        return self._anchor.key

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def drop_globals(keys: list[int]) -> None:
    """Run on a worker: the driver has dropped these holders, so the copies of its globals that name them are stale."""
    namespace = pickling.namespace
    assert namespace is not None
    for name in [name for name, sent in namespace.bound.items() if isinstance(sent, Holder) and hash(sent) in keys]:
        if namespace.values.get(name) is namespace.bound.pop(name) and name not in namespace.owned:
            del namespace.values[name]
    gc.collect()  # an idle worker never would, and a holder may be part of a cycle
