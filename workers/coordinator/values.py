"""What handles stand for. They live on the coordinator's loop, until nobody holds them."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from workers.coordinator.core.locality import Located
from workers.coordinator.loop import Changes
from workers.coordinator.peers import Peer
from workers.protocol.bundles import refs_of
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.protocol.transfers import LARGE, outline
from workers.threads import when_collected

CHANNEL, KEPT = "channel", "kept"
"""What the head of a value's stored contents begins with."""


class HeldValue(Ref):
    keys: ClassVar[Iterator[int]] = itertools.count(1)
    _alive: dict[int, "weakref.ref[HeldValue]"] = {}  # noqa: RUF012

    def __init__(self, client: object, forget: Callable[[int, set[int]], object], key: int = 0) -> None:
        """`forget` hears, on any thread, that the value has gone, and which workers had a copy."""
        super().__init__(key or next(HeldValue.keys), client)
        self.users: set[int] = set()
        self._changes = Changes()
        HeldValue._alive[self.key] = weakref.ref(self)
        when_collected(self, HeldValue._alive.pop, self.key, None)
        when_collected(self, forget, self.key, self.users)

    @staticmethod
    def with_key(key: int) -> Ref | None:
        alive = HeldValue._alive.get(key)
        return None if alive is None else alive()

    @property
    def payloads(self) -> Iterable[Payload]:
        return ()

    @staticmethod
    def reachable_from(refs: Iterable[Ref]) -> Iterator["HeldValue"]:
        """These values and all that they mention. Each is looked into only after it has been yielded."""
        seen = set(pending := list(refs))
        for value in pending:
            if isinstance(value, HeldValue):
                yield value
                inner = {ref for payload in value.payloads for ref in refs_of(payload)} - seen
                seen |= inner
                pending += inner

    @property
    def is_inside_another(self) -> bool:
        others = (other for alive in list(HeldValue._alive.values()) if (other := alive()) is not None)
        return any(isinstance(one, Parcel) and self in one.refs for other in others for one in other.payloads)


class CallOrigin(HeldValue):
    """The worker's call in which a held-back call was made. That may have ended by the time the other is sent."""

    ticket = state = 0
    caller: Any = None


class Shared(HeldValue, Located):
    def __init__(
        self, client: object, forget: Callable[[int, set[int]], object], payload: Payload, key: int = 0
    ) -> None:
        super().__init__(client, forget, key)
        self.payload, self.size = payload, len(payload)
        self._copies: dict[str, dict[Peer, Any]] = {}
        """The runners on each host that have a copy which others can map, or are making one (with no location yet)."""

    @property
    def payloads(self) -> Iterable[Payload]:
        return (self.payload,)

    async def locate(self, asker: Peer, is_remote: bool) -> tuple[Any, tuple[int, ...] | None, Payload]:
        """The answer to `requests.Locate`. On the coordinator's host, a copy is worth having only for its buffers."""
        payload = self.payload
        if asker.worker is None or not isinstance(payload, Parcel):
            return None, None, payload
        if sum(map(len, payload.parts if is_remote else payload.parts[1:])) < LARGE:
            return None, None, payload
        copies = self._copies.setdefault(asker.worker.host, {})
        while True:
            for peer, location in list(copies.items()):
                if peer is asker or peer.is_gone:
                    del copies[peer]
                elif location is not None:
                    return location, *outline(payload)
            if not copies:
                copies[asker] = None
                return None, *outline(payload)
            await self._changes.until(lambda: not copies or any(copies.values()), 0.5)

    def note_copy(self, peer: Peer, location: Any) -> None:
        assert peer.worker is not None
        copies = self._copies.setdefault(peer.worker.host, {})
        if location is None:
            copies.pop(peer, None)
        else:
            copies[peer] = location
        self._changes.announce()
