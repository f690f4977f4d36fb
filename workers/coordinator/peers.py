"""Clients as the coordinator sees them: what each holds, and which script a piece of work belongs to."""

import asyncio
import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from workers.coordinator.core.allocations import Order
from workers.coordinator.core.workers import Worker
from workers.errors import WorkerLost, WorkersError
from workers.net.link import Link
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID, Call
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import SERVICE
from workers.protocol.parcel import Ref
from workers.protocol.relaying import PickledError, pickled
from workers.protocol.requests import Request

# The coordinator's values that one client holds. Python's own reference counts do the rest: an object lives while a
# handle in the driver, a payload on its way or some runner's references refer to it.


@dataclass
class _Count:
    ref: Ref
    outward: int = 0
    """Mentions sent to the runner, less those it has released."""
    inward: int = 0
    """Mentions received from the runner, less those it has declared. They travel by several ways, in no fixed order."""


class References:
    def __init__(self) -> None:
        self._held: dict[int, _Count] = {}
        self._first_counted = 0

    def inherit(self, first_own_key: int, find: Callable[[int], Ref]) -> None:
        """Stop counting keys below this one, whose counts died with an earlier coordinator. `find` gives values."""
        self._first_counted, self._find = first_own_key, find

    def __iter__(self) -> Iterator[Ref]:
        return (count.ref for count in self._held.values())

    def sending(self, ref: Ref) -> int:
        if ref.key >= self._first_counted:
            self._held.setdefault(ref.key, _Count(ref)).outward += 1
        return ref.key

    def received(self, key: int) -> Ref:
        if key < self._first_counted:
            return self._find(key)
        ref = self._held[key].ref
        self.release(key, 0, -1)
        return ref

    def release(self, key: int, received: int, sent: int) -> None:
        if key < self._first_counted:
            return
        count = self._held[key]
        count.outward -= received
        count.inward -= sent
        if not count.outward and not count.inward:
            del self._held[key]

    def clear(self) -> None:
        self._held.clear()


# A client, as the coordinator sees it: the driver, or one runner.


class Peer(ABC):
    client: object = None
    """What handles are to name as their client, in the coordinator's own process."""
    as_caller: object = None
    """What this client's calls name as their caller, where there are several drivers."""

    def __init__(self, worker: Worker | None = None, references: References | None = None) -> None:
        self.worker = worker
        self.id = DRIVER_ID if worker is None else worker.id
        self.calls: dict[int, Call] = {}
        """The calls that this client has made, by its own key."""
        self.references = references or References()
        self.is_gone = False
        self.background_calls = 0
        """How many calls of `remote_do` this client has made that have not ended."""
        self.ticket = 0
        """The ticket of the call in which a runner has made its latest request."""

    @property
    def asking_call(self) -> Call | None:
        """The call for which a runner asks. A thread that has outlived its own call asks for the next, if any."""
        sent = self.worker.queue.sent if self.worker else {}
        return sent.get(self.ticket) or next((call for ticket, call in sent.items() if ticket > self.ticket), None)

    @property
    def has_outlived_its_call(self) -> bool:
        """Whether the call in which the runner has made its latest request has ended."""
        return self.worker is None or self.ticket not in self.worker.queue.sent

    @abstractmethod
    def tell(self, event: Request) -> None: ...
    @abstractmethod
    def ask(self, request: Request) -> asyncio.Future[Any]: ...

    def ask_for(self, asker: "Peer", request: Request) -> asyncio.Future[Any]:
        """Ask on behalf of another client. Where this stands for several drivers, `asker.asking_call` says which."""
        return self.ask(request)

    def waiting_for_a_script(self) -> Collection[int | Call]:
        """The workers, by id, and the calls to id 1 that wait for a script which is not there."""
        return ()

    def open_manager(self, manager: Any) -> Any:
        return manager

    def launching(self, order: Order) -> contextlib.AbstractContextManager[object]:
        """A context that the thread which launches this order enters."""
        return contextlib.nullcontext()

    def call(self, key: requests.CallKey) -> Call | None:
        return key if isinstance(key, Call) else self.calls.get(key)


Serve = Callable[[Peer, Request], asyncio.Future[Any]]


class SessionPeer(Peer):
    """A client at the other end of a service lane."""

    def __init__(
        self, worker: Worker | None, send: Callable[[Message], None], serve: Serve, references: References | None = None
    ) -> None:
        super().__init__(worker, references)
        self._send, self._serve = send, serve
        self.numbers = itertools.count(1)
        self._serving: dict[int, asyncio.Future[Any]] = {}
        self._asked: dict[int, asyncio.Future[Any]] = {}

    def tell(self, event: Request) -> None:
        if not self.is_gone:
            self._send((messages.ASK, 0, requests.number_of(event), event))

    def ask(self, request: Request) -> asyncio.Future[Any]:
        number = next(self.numbers)
        self._asked[number] = answer = asyncio.get_running_loop().create_future()
        self.close() if self.is_gone else self._send((messages.ASK, number, requests.number_of(request), request))
        return answer

    def hear(self, message: Message, way_back: Callable[[Message], None] | None = None) -> None:
        kind, number, *rest = message
        if kind == messages.ASK:
            *request, self.ticket = rest
            work = self._serve(self, requests.rebuild(*request))
            if number:
                self._serving[number] = work
                answer_now = functools.partial(self._answer, number, way_back or self._send)
                answer_now(work) if work.done() else work.add_done_callback(answer_now)
        elif kind == messages.ABANDON:
            if number in self._serving:
                self._serving[number].cancel()
        elif (answer := self._asked.pop(number, None)) is not None and not answer.done():
            answer.set_result(rest[1]) if rest[0] else answer.set_exception(PickledError(rest[1]))

    def close(self) -> None:
        self.is_gone = True
        while self._serving:
            self._serving.popitem()[1].cancel()
        while self._asked:
            if not (answer := self._asked.popitem()[1]).done():
                answer.set_exception(WorkerLost(f"{self.worker} lost its runner, and the values kept there."))

    def _answer(self, number: int, send: Callable[[Message], None], work: asyncio.Future[Any]) -> None:
        error = WorkersError("The request was abandoned.") if work.cancelled() else work.exception()
        if self._serving.pop(number, None) is not None:
            send((messages.ANSWER, number, *((True, work.result()) if error is None else (False, pickled(error)))))


_HELD_SECONDS = 0.005


class LinkedPeer(SessionPeer):
    """A client that is no runner, on a link of its own."""

    def __init__(self, link: Link, serve: Serve) -> None:
        super().__init__(None, self._write, serve)
        self.link, self._encoder = link, Encoder(self.references)
        self._held: list[Message] = []
        self._timer: asyncio.TimerHandle | None = None

    def _write(self, message: Message) -> None:
        """Send a message. A call's start is held briefly if its caller only waits, as the result may soon follow."""
        if type(event := message[-1]) is requests.CallStarted and self.calls[event.key].spec.awaited:
            self._held.append(message)
            self._timer = self._timer or asyncio.get_running_loop().call_later(_HELD_SECONDS, self._write_held)
        else:
            self._write_with_held(message)

    def _write_held(self) -> None:
        self._timer = None
        if self._held:
            self._write_with_held()

    def _write_with_held(self, *more: Message) -> None:
        self.send_pieces(self._encoder.encode(SERVICE, [*self._held, *more]))
        self._held.clear()

    def send_pieces(self, pieces: Iterable[bytes | memoryview]) -> None:
        self.link.send(pieces)

    async def listen(self) -> None:
        """Serve the client until its link closes."""
        decoder = Decoder(self.references)

        def receive(data: memoryview) -> None:
            for _, batch in decoder.feed(data):
                for message in batch:
                    self.hear(message)

        try:
            self.link.receive_with(receive)
            await asyncio.shield(self.link.closed)
        finally:
            self.close()
            self.link.abort()


# Which script a named cluster's work belongs to. Its calls to id 1 run there.


class Owners:
    """The scripts that have made or waited for some work that outlives them. Its calls name this as their caller."""

    def __init__(self, work: str, name: str = "") -> None:
        self.work = work
        """What to call the work in a message."""
        self.name = name
        """The work's name in `cluster.saved`."""
        self.is_deleted = False
        self._scripts: list[Peer] = []

    @property
    def scripts(self) -> list[Peer]:
        """The scripts that are still attached, the one with the best claim first."""
        return [script for script in self._scripts if not script.is_gone]

    def add(self, script: Peer, *, made_it: bool) -> None:
        """Add a script. The last to make the work has the best claim; one that only waits for it comes last."""
        if script.worker is None and (made_it or script not in self._scripts):
            others = [other for other in self.scripts if other is not script]
            self._scripts = [script, *others] if made_it else [*others, script]
