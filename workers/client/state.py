"""What a client keeps for handles and for calls that have not left it, and what the coordinator may ask of those."""

from collections.abc import Collection
from typing import Any, Protocol

from workers.errors import WorkerLost
from workers.protocol.calls import Call, CallSpec
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.serialize.streams import forget_residents
from workers.threads import in_background


class HandleValues:
    """What this process has of the values behind handles, by their keys."""

    def __init__(self) -> None:
        self.opened: dict[int, Any] = {}
        """Those that it has fetched, built or kept."""
        self.host_copies: dict[int, Any] = {}
        """The large payloads that it has for its host. See `workers.client.host_copy`."""
        self.kept: set[int] = set()
        """The keys of the values that exist only here."""

    def forget(self, key: int) -> None:
        """The handle's last holder has gone. It does not block."""
        if key in self.opened or key in self.host_copies:
            forget_residents(f"{key} ")
            in_background(self.host_copies.pop, key, None)
            self.kept.discard(key)
            in_background(self.opened.pop, key, None)  # its finalizers are user code

    def give(self, key: int, worker: int) -> Payload:
        if key not in self.opened:
            raise WorkerLost(f"The value kept on worker {worker} was lost when its runner was replaced.")
        try:
            return pickling.dumps(self.opened[key])
        except Exception as error:
            raise payload_error("The kept value", f"pickled on worker {worker}", error) from error


class HeldBack(Protocol):
    """See `workers.client.submitting`."""

    def first_blocker(self) -> Call | None: ...
    def wait_for_inputs(self) -> None: ...
    def wait_until_passed_on(self) -> None: ...


class BackgroundCall(Protocol):
    spec: CallSpec

    def first_blocker(self) -> Call | None: ...


class PendingCalls:
    """The calls that the coordinator does not know, or not all about."""

    def __init__(self) -> None:
        self.held_back: set[Call] = set()
        """Those that wait here for futures."""
        self.makers: dict[int, HeldBack] = {}
        """Those of them that are to make a kept value, by its key."""
        self.background: set[BackgroundCall] = set()
        """The unfinished calls of `remote_do`, for which the script's end waits."""
        self.offered: dict[Call, float] = {}
        """Queued calls that a thread which waits for them may run inline, with the ticket of the call they are in."""

    def hold_any(self, keys: Collection[int]) -> bool:
        return any(ref.key in keys for call in self.held_back.copy() for ref in call.spec.refs)

    def blocker_of(self, key: int) -> Call | None:
        """A call that the maker of this kept value waits for."""
        return maker.first_blocker() if (maker := self.makers.get(key)) else None
