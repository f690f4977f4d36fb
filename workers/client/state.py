"""What features keep for each client: the values behind handles, the calls that have not left it, and its waits.

None of it is a field of the client. A feature makes a `PerClient`, and only code that imports that can reach its state.
"""

import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, Generic, Protocol, TypeVar, cast

from workers.errors import WorkerLost
from workers.protocol.calls import Call, CallSpec
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.serialize.streams import forget_residents
from workers.threads import in_background, on_main_thread, when_collected

T = TypeVar("T")
_MISSING = object()


class PerClient(Generic[T]):
    """Gives a feature's state for a client, which is made on first use and goes with that client."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._name = make, f"_state_{id(self)}"

    def __call__(self, client: object) -> T:
        state: T | None = getattr(client, self._name, None)
        return vars(client).setdefault(self._name, self._make()) if state is None else state


class HandleValues:
    """What this process has of the values behind handles, by their keys."""

    def __init__(self) -> None:
        self._opened: dict[int, Any] = {}
        self._host_copies: dict[int, Any] = {}
        self._kept: set[int] = set()

    def get(self, key: int, make: Callable[[], T]) -> T:
        """The value that this process has fetched, built or kept. If there is none, it remembers what `make` gives."""
        if (value := self._opened.get(key, _MISSING)) is _MISSING:
            value = self._opened[key] = make()
        return cast(T, value)

    def find(self, key: int, default: object) -> Any:
        return self._opened.get(key, default)

    def keep(self, key: int, value: object) -> None:
        """Hold a value that exists only in this process."""
        self._opened[key] = value
        self._kept.add(key)

    @property
    def keeps_any(self) -> bool:
        return bool(self._kept)

    def kept(self, key: int, worker: int) -> Any:
        """The value that `keep` was given. Raises WorkerLost."""
        if (value := self._opened.get(key, _MISSING)) is _MISSING:
            raise WorkerLost(f"The value kept on worker {worker} was lost when its runner was replaced.")
        return value

    def give(self, key: int, worker: int) -> Payload:
        value = self.kept(key, worker)
        try:
            return pickling.dumps(value)
        except Exception as error:
            raise payload_error("The kept value", f"pickled on worker {worker}", error) from error

    def drop(self, key: int) -> None:
        """Have the next `get` make the value again."""
        self._opened.pop(key, None)

    def to_be_emptied(self) -> dict[int, Any]:
        """The table of values itself, for emptying when the client ends.

        Exit handlers may still use it, and finalizers run as it empties.
        """
        return self._opened

    def host_copy(self, key: int) -> Any:
        """The large payload that this process has for its host, or None. See `workers.client.host_copy`."""
        return self._host_copies.get(key)

    def note_host_copy(self, key: int, copy: object | None) -> None:
        if copy is None:
            self._host_copies.pop(key, None)
        else:
            self._host_copies[key] = copy

    def forget(self, key: int) -> None:
        """Let go of a value whose last holder has gone, without blocking."""
        if key in self._opened or key in self._host_copies:
            forget_residents(f"{key} ")
            in_background(self._host_copies.pop, key, None)
            self._kept.discard(key)
            in_background(self._opened.pop, key, None)  # its finalizers are user code


class HeldBack(Protocol):
    """A call that waits for futures. See `workers.client.submitting`."""

    def first_blocker(self) -> Call | None: ...
    def wait_for_inputs(self) -> None: ...
    def wait_until_passed_on(self) -> None: ...


class BackgroundCall(Protocol):
    spec: CallSpec

    def first_blocker(self) -> Call | None: ...


class PendingCalls:
    """The calls that the coordinator does not know, or not all about."""

    def __init__(self) -> None:
        self._held_back: set[Call] = set()
        self._makers: dict[int, HeldBack] = {}
        self._background: set[BackgroundCall] = set()
        self._offered: dict[Call, float] = {}

    def note_held_back(self, call: Call, is_held_back: bool) -> None:
        """Note whether a call waits here for futures."""
        self._held_back.add(call) if is_held_back else self._held_back.discard(call)

    @property
    def holds_any_back(self) -> bool:
        return bool(self._held_back)

    def refer_to_any(self, keys: Collection[int]) -> bool:
        """Whether a call that is held back has one of these handles or channels."""
        return any(ref.key in keys for call in self._held_back.copy() for ref in call.spec.refs)

    def note_maker(self, key: int, maker: HeldBack | None) -> None:
        """Note the call that is held back and is to make this kept value, or that there is none any more."""
        if maker is None:
            del self._makers[key]
        else:
            self._makers[key] = maker

    def maker_of(self, key: int) -> HeldBack | None:
        return self._makers.get(key)

    def note_background(self, call: BackgroundCall, is_unfinished: bool) -> None:
        self._background.add(call) if is_unfinished else self._background.discard(call)

    def background(self) -> set[BackgroundCall]:
        """The unfinished calls of `remote_do`, for which the script's end waits."""
        return self._background.copy()

    def offer(self, call: Call, ticket: float) -> None:
        """Let a thread that waits for this queued call run it inline, within the call that has this ticket."""
        self._offered[call] = ticket

    def offered_within(self, call: Call) -> float | None:
        return self._offered.get(call)

    def end_offer(self, call: Call) -> None:
        self._offered.pop(call, None)

    @property
    def has_offers(self) -> bool:
        return bool(self._offered)


class ClientWaits:
    """What tells whether a process could still use a channel: which it has, and whether its main thread waits."""

    def __init__(self) -> None:
        self._channels: dict[int, weakref.ref[Hashable]] = {}
        self._is_blocked = False

    def note_channel(self, channel: Hashable) -> None:
        alive = weakref.ref(channel)
        self._channels[id(alive)] = alive
        when_collected(channel, self._channels.pop, id(alive), None)

    def has_channel(self, keys: Collection[int]) -> bool:
        held = (channel() for channel in list(self._channels.values()))
        return any(hash(one) in keys for one in held if one is not None)

    def note_blocked(self, is_blocked: bool) -> None:
        """Note whether this thread waits, with no time limit, for something of the cluster."""
        if on_main_thread():
            self._is_blocked = is_blocked

    @property
    def is_blocked(self) -> bool:
        """Whether the main thread waits, with no time limit, for something of the cluster."""
        return self._is_blocked


values_of, pending_of, waits_of = PerClient(HandleValues), PerClient(PendingCalls), PerClient(ClientWaits)
