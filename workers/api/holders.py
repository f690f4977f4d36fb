"""What handles and channels have in common: each holds one of the coordinator's values, which lives while any does."""

import gc
from typing import Any, Self, cast

from workers.client.base import Client
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID
from workers.protocol.parcel import Ref
from workers.serialize import pickling
from workers.threads import when_collected


class Holder:
    _ref: Ref

    @classmethod
    def _first(cls, ref: Ref) -> Self:
        return cls.__new__(cls)._hold_first(ref)

    def _hold_first(self, ref: Ref) -> Self:
        """For the holder that the object's maker gets. All others are copies of it."""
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
    """Run on a worker: the driver has dropped these holders, so the copies of its globals that name them are stale."""
    namespace = pickling.namespace
    assert namespace is not None
    for name in [name for name, sent in namespace.bound.items() if isinstance(sent, Holder) and hash(sent) in keys]:
        if namespace.values.get(name) is namespace.bound.pop(name) and name not in namespace.owned:
            del namespace.values[name]
    gc.collect()  # an idle worker never would, and a holder may be part of a cycle
