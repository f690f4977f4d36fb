"""The small interface through which any process makes calls. The driver and the runner each implement it."""

import contextvars
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from workers.protocol.calls import Fault
from workers.protocol.parcel import Payload
from workers.waits import result_of

DRIVER_ID = 1
SHORTEST_WORTHWHILE = 0.001
"""Fewer seconds of work than this cost more to spread over workers than to leave with one."""

Target = int | frozenset[int] | str | None
"""Where a task may run: on one worker, one of several, one of the group with this name, or any."""


class State(Protocol):
    """Holding one keeps it available to workers. See `workers.state`."""

    @property
    def number(self) -> int: ...


class _NoState:
    number = 0


NO_STATE: State = _NoState()
"""The worker stays as it is."""


class Task:
    """A call on its way. A subclass hears what becomes of it; its methods run on an I/O thread and must not block."""

    timeout: float | None = None
    flags = 0
    checkpoint: Payload | None = None
    size = 1
    """Map items in it. Those that have not started can be handed back."""
    behind = 0
    """Further items that its map has yet to send, for groups that grow with the backlog."""
    awaited = False
    """Whether its caller does nothing but wait for it, so that it may as well run in the caller's thread."""
    alone = False
    """It may have killed a worker, so nothing is sent along with it that could be blamed instead."""

    state: State = NO_STATE
    """The driver's, when the call was made."""

    caller = contextvars.Context()
    """Output is echoed in this context, which tells a notebook the cell to show it under."""

    # The dispatcher's own notes.
    seat: Any = None
    order = ticket = epoch = requeues = strikes = 0
    stopped = False

    def __init__(self, function: Payload, arguments: Payload, target: Target) -> None:
        self.function = function
        self.arguments = arguments
        self.target = target
        if "ipykernel" in sys.modules:
            self.caller = contextvars.copy_context()

    def starting(self, worker: int) -> bool:
        """It is being sent. False drops it."""
        return True

    def returned(self) -> None:
        """It did not start after all, and waits again."""

    def printed(self, data: bytes) -> None:
        """More of its output."""

    def shortened(self, keep: int) -> None:
        """Only its first `keep` items will run."""

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.checkpoint = checkpoint

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        raise NotImplementedError

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        """`item` is the one that was running, or -1 if that is not known."""
        raise NotImplementedError


class Request(Future[Any]):
    """A service's answer to come. The asker makes it before sending, so that no interrupt can lose track of it."""

    token: Any = None
    """By which the context finds the work again, to abandon it."""


class Client(ABC):
    """One process's view of one cluster. Any thread may use it."""

    my_id: int

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        """By handle key: what this process has fetched, built or kept. Dropped when the handle's last holder goes."""

    @abstractmethod
    def submit(self, task: Task) -> None:
        """Raises WorkersError if the cluster is closed. Any other trouble reaches `task.failed`."""

    @abstractmethod
    def interrupt(self, task: Task) -> None:
        """Stop the task if it runs, and fail it if it waits."""

    @abstractmethod
    def waiting_for(self, task: Task | None) -> None:
        """This thread is about to block on `task`, or has stopped. Lets the driver see cycles."""

    @abstractmethod
    def send(self, request: Request, name: str, *arguments: Any) -> None:
        """Start one of the driver's services. Arguments and answers are what a message may hold."""

    @abstractmethod
    def tell(self, name: str, *arguments: Any) -> None:
        """Like `send`, with no answer. Safe in a finalizer."""

    @abstractmethod
    def abandon(self, request: Request) -> None:
        """Stop a request. If it was sent it still ends: with the answer, if that was already given."""

    def state(self, f: object, *, for_map: bool = False) -> State:
        """For a call that is being made. Ask before pickling it. A worker's calls take that of the call they are in."""
        return NO_STATE

    def serving(self) -> Task | None:
        """In the driver: the call from a worker that this thread is running, if any."""
        return None

    def after_output(self) -> None:  # noqa: B027 - only the driver echoes
        """Wait, briefly, until the output that has arrived so far is shown."""

    def ask(self, name: str, *arguments: Any, undo: Callable[[Any], None] | None = None) -> Any:
        """Wait for a service's answer. If the wait is interrupted, an answer that comes all the same goes to `undo`."""
        return self.wait(lambda request: self.send(request, name, *arguments), undo)

    def wait(self, send: Callable[[Request], object], undo: Callable[[Any], None] | None = None) -> Any:
        request = Request()
        try:
            send(request)
            return result_of(request)
        except BaseException:
            self.abandon(request)
            if undo is not None:
                request.add_done_callback(lambda done: done.exception() or undo(done.result()))
            raise


class Current:
    """Which context the module-level functions act on."""

    def __init__(self) -> None:
        self.stack: list[Client] = []
        """The runner's context, or the default cluster and then the `with Cluster()` blocks that are open."""
        self.chosen: contextvars.ContextVar[Client | None] = contextvars.ContextVar("cluster", default=None)
        """Set during a Cluster's method."""
        self.make_default: Callable[[], Client]
        self.lock = threading.Lock()

    def __call__(self) -> Client:
        if (chosen := self.chosen.get()) is not None:
            return chosen
        if not self.stack:
            with self.lock:
                if not self.stack:
                    self.stack.append(self.make_default())
        return self.stack[-1]


current = Current()
