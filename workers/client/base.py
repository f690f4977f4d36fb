"""The interface through which any process uses a cluster, and which cluster is the current one."""

import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol, cast

from workers.client.state import pending_of, values_of, waits_of
from workers.protocol import requests
from workers.protocol.calls import Call, Target
from workers.protocol.parcel import Payload, Ref
from workers.protocol.requests import Request
from workers.serialize.streams import Streams
from workers.threads import Once, no_other_thread_runs_user_code


class Snapshot(Protocol):
    """The script's code and data at one moment, available to workers while this is held. See `workers.snapshot`."""

    @property
    def number(self) -> int: ...


class _NoState:
    number = 0


SetUpCall = Payload | tuple[bytes, list[Any]]
"""The function and arguments of an `everywhere`: their pickle, or its digest and the code in it."""
NO_STATE: Snapshot = _NoState()
WITH_THE_CLUSTER = 0
"""The key to give `keep_state` for a snapshot that must last as long as the cluster."""


class Reply(Once):
    """An answer to come. The asker makes it before sending, so that no interrupt can lose track of it."""

    token: Any = None
    """The token by which the client finds the request again, to abandon it."""

    def result(self) -> Any:
        value, error = self.outcome()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error, self  # or the traceback and the error would hold each other


class Client(ABC):
    """One process's view of one cluster. Any thread may use it."""

    my_id: int
    has_had_workers = True
    outlives_its_client = False
    """Whether this client is a script that has attached to a named cluster."""
    always_needs_state = False
    """Whether every call needs a snapshot. Even one that only computes may find a global changed on the worker."""

    @abstractmethod
    def submit(self, call: Call) -> None:
        """Queue the call. Raises WorkersError if the cluster is closed. Any other trouble reaches `call.failed`."""

    @abstractmethod
    def send(self, reply: Reply | None, request: Request) -> None:
        """Send a request without blocking. With no `reply`, it never raises either."""

    @abstractmethod
    def abandon(self, reply: Reply) -> None:
        """Stop a request. If it was sent it still ends: with the answer, if that was already given."""

    def exchange(self, reply: Reply, request: requests.Put | requests.Take) -> None:
        """Like `send`, for a thread that waits for the reply next. So this may do the waiting."""
        self.send(reply, request)

    def check_can_wait(self) -> None:  # noqa: B027
        """Raises WorkersError in a forked child, where no answer will ever come."""

    def key_of(self, call: Call) -> requests.CallKey:
        return id(call)

    def may_cancel(self, call: Call) -> bool:
        """Whether the call will not start, now that its future refuses it."""
        return True

    def origin(self) -> Ref | None:
        """On a worker, a ref that stands for the running call.

        A held-back call carries it to keep the snapshot alive.
        """
        return None

    def run_offered(self, call: Call) -> bool:
        """Run the call here and now, if it is offered and still queued. Returns whether that ended it."""
        return False

    def waiting_for(self, calls: Sequence[Call], *, needs_all: bool = False) -> None:
        """Tell the coordinator which calls this thread will block on, so it can see cycles. No calls ends the wait."""
        if threading.current_thread() is threading.main_thread():  # only its wait keeps a worker from other calls
            self.tell(requests.Waiting(list(map(self.key_of, calls)), needs_all, None))

    def look(self, work: Streams) -> None:  # noqa: B027 - only the driver has snapshots
        """Notice what the script has changed. Called before a call or a map is pickled."""

    def state(self, work: Streams) -> Snapshot:
        """The snapshot for work that has been pickled. A worker's nested calls take that of the enclosing call."""
        return NO_STATE

    def keep_state(self, key: int, state: Snapshot) -> None:  # noqa: B027
        """Keep the snapshot for as long as the value with this key lives. See also `WITH_THE_CLUSTER`."""

    def leave_on_workers(self, work: Streams) -> None:  # noqa: B027
        """Note that this work's code stays on the workers after the call has ended."""

    def claim(self, names: Collection[str], call: SetUpCall | None) -> None:  # noqa: B027
        """Note that `everywhere` has assigned these globals of the script. `call` has its function and arguments."""

    def surroundings(self) -> tuple[list[SetUpCall], list[Mapping[str, str]], dict[str, int]]:
        """The workers' set-up, for a store: `everywhere` calls, each group's `env=`, and included files' digests."""
        return [], [], {}

    def serving(self) -> int | None:
        """In the driver: the key of the worker's call that this thread is running, if any."""
        return None

    def after_output(self, *, briefly: bool = True) -> None:  # noqa: B027 - only the driver echoes
        """Wait until the output that has arrived so far is shown: for a second, or else while it is being read."""

    def list_background(self) -> list[tuple[requests.CallKey, Target]]:
        """The answer to `ListBackground`. The coordinator does not know a call that waits for futures."""
        return [
            (self.key_of(one.first_blocker() or cast(Call, one)), one.spec.target)
            for one in pending_of(self).background()
        ]

    def tell(self, request: Request) -> None:
        self.send(None, request)

    def interrupt(self, call: Call) -> None:
        """Stop the call if it runs, and fail it if it waits."""
        self.tell(requests.Interrupt(self.key_of(call)))

    def ask(self, request: Request, undo: Callable[[Any], None] | None = None) -> Any:
        """Wait for the answer. If the wait is interrupted, an answer that comes all the same goes to `undo`."""
        reply = Reply()
        try:
            self.send(reply, request)
            return reply.result()
        except BaseException:
            self.abandon(reply)
            if undo is not None:
                reply.listen(lambda: reply.outcome()[1] or undo(reply.outcome()[0]))
            raise

    # From the coordinator

    def hear(self, event: Request) -> None:
        """Handle an event from the coordinator. This runs on an I/O thread, so it must not block."""
        if isinstance(event, requests.Forget):
            values_of(self).forget(event.key)

    def answer(self, request: Request) -> Any:
        """Answer a request from the coordinator. This runs on a helper thread."""
        if isinstance(request, requests.MayUse):
            if pending_of(self).refer_to_any(request.keys):
                return True, False, False
            waits = waits_of(self)
            return waits.has_channel(request.keys), no_other_thread_runs_user_code(), waits.is_blocked
        if isinstance(request, requests.ListBackground):
            return self.list_background()
        if isinstance(request, requests.BlockerOf):
            blocker = (maker := pending_of(self).maker_of(request.key)) and maker.first_blocker()
            return blocker and self.key_of(blocker)
        if isinstance(request, requests.ReadFiles | requests.Deliver):
            return import_module("workers.files.routes").answer(self, request)  # most programs move no file
        assert isinstance(request, requests.Give)
        return values_of(self).give(request.key, self.my_id)


class Current:
    """Which client the module-level functions act on."""

    def __init__(self) -> None:
        self.stack: list[Client] = []
        """A runner's client, or the default cluster's and then those of the open `with Cluster()` blocks."""
        self.blocks: contextvars.ContextVar[tuple[Client, ...]] = contextvars.ContextVar("blocks", default=())
        """The blocks that this thread or task has opened itself, which go before those of others."""
        self.chosen: contextvars.ContextVar[Client | None] = contextvars.ContextVar("cluster", default=None)
        """The client of the Cluster whose method is running, if any."""
        self.make_default: Callable[[], Client]
        self._making = threading.Lock()

    def __call__(self) -> Client:
        if (chosen := self.chosen.get()) is not None:
            return chosen
        if len(self.stack) == 1:
            return self.stack[0]
        if not self.stack:
            with self._making:
                if not self.stack:
                    self.stack.append(self.make_default())
        return next((client for client in reversed(self.blocks.get()) if client in self.stack), self.stack[-1])


current = Current()
