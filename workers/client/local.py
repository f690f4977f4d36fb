"""One cluster's driver: the context of the user's threads, and the owner of all that lives on the loop."""

import asyncio
import contextvars
import itertools
import os
import socket
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.client.base import DRIVER_ID, Client, Request, State, Target, Task, current
from workers.client.code import Code
from workers.client.inbox import Inbox
from workers.client.output import Logs
from workers.client.shortcut import Shortcut
from workers.coordinator import descriptors
from workers.coordinator.admission import Gate
from workers.coordinator.core.groups import Fleet
from workers.coordinator.core.membership import Worker
from workers.coordinator.core.placement import Dispatcher
from workers.coordinator.core.waits import Nesting, RelayedTask
from workers.coordinator.loop import IoLoop
from workers.coordinator.replay import Replay
from workers.coordinator.services import Services
from workers.errors import WorkerLost, WorkersError
from workers.execution.running import Inline
from workers.net.listening import Binding
from workers.observe.tail import Tail
from workers.protocol import messages
from workers.protocol.calls import Fault
from workers.protocol.parcel import Parcel
from workers.serialize.by_value import ScriptNamespace
from workers.state.watcher import watcher
from workers.threads import in_background

_CHECKS_PER_LIVENESS = 4
_FULL_LOGS_KEPT = 32
"""Of workers that are gone. Older ones keep only their last few lines."""


class Record(NamedTuple):
    """What is known of a worker, here or gone."""

    info: tuple[Any, ...]
    tail: Tail
    fate: str = ""


class _Serving(threading.local):
    task: Task | None = None
    """The worker's call to the driver that this thread is running."""


class Hub(Client):
    my_id = DRIVER_ID

    def __init__(self, logs: Logs, binding: Binding, liveness: float) -> None:
        super().__init__()
        watcher.start()
        self.logs = logs
        self.io = IoLoop()
        self.gate = Gate(self.io, binding)
        self.dispatcher = Dispatcher(self._hopeless)
        self.services, self.replay, self.nesting = Services(self), Replay(self), Nesting(self)
        self.code = Code(self)
        self.fleets: weakref.WeakValueDictionary[str, Fleet] = weakref.WeakValueDictionary()
        """Each lives while it has workers or orders, or the user has its group."""
        self.last_failed: Fleet | None = None
        """Kept alive, for its error to explain why there are no workers."""
        self.workers: dict[int, Worker] = {}
        self.has_had_workers = False
        self.closed: str | None = None
        """Why it can no longer be used."""
        self._liveness = liveness
        self._liveness_check: asyncio.TimerHandle | None = None
        self._ids = itertools.count(DRIVER_ID + 1)
        self._gone: dict[int, Record] = {}
        self._recently_gone: deque[Record] = deque()
        self._serving = _Serving()
        self._closing = threading.Lock()
        self._shortcut = Shortcut(self)
        self._inbox = Inbox(self.io, self.route)

    # For the user's threads. They pass messages, or take the shortcut: a Ctrl-C leaves the loop's state whole.

    def submit(self, task: Task) -> None:
        if self.closed:
            raise WorkersError(self.closed)
        if type(task.arguments) is Parcel or type(task.function) is Parcel:
            self._check_refs(task)
        if (task.target == DRIVER_ID or not self.has_had_workers) and self._runs_here(task):
            if task.awaited:
                self._run_here(task)
                return
            task.caller = contextvars.copy_context()  # which holds the decimal context and NumPy's error settings
        in_turn = not self._inbox.tasks
        if in_turn and type(task.arguments) is bytes and task.target != DRIVER_ID and self._shortcut.send(task):
            return
        try:
            self._inbox.put(task)
        except OSError:
            if not self.closed:  # a signal handler's
                raise
            self._fail_inbox()

    def interrupt(self, task: Task) -> None:
        if not self.closed:
            self.io.soon(self.stop, task)

    def waiting_for(self, task: Task | None) -> None:
        if self._serving.task is not None:
            self.io.soon(self._note_wait, self._serving.task, task)
        elif task is not None:
            self._shortcut.collect(task)

    def send(self, request: Request, name: str, *arguments: Any) -> None:
        self.on_loop(lambda: self.services.start(None, name, arguments), request)

    def on_loop(self, start: Callable[[], asyncio.Future[Any]], answer: Request | None = None) -> Request:
        self._check_open()
        request = answer or Request()

        def finish(work: asyncio.Future[Any]) -> None:
            request.token = None
            error = WorkersError(self.closed or "The wait was given up.") if work.cancelled() else work.exception()
            request.set_result(work.result()) if error is None else request.set_exception(error)

        def begin() -> None:
            self._inbox.take()  # it keeps its place after the calls made before it
            request.token = start()
            request.token.add_done_callback(finish)

        if not self.io.soon(begin):
            self._check_open()
        return request

    def tell(self, name: str, *arguments: Any) -> None:
        if not self.closed:
            self.io.soon(self.services.start, None, name, arguments)

    def abandon(self, request: Request) -> None:
        if not request.done():
            self.io.soon(lambda: request.token and request.token.cancel())

    def state(self, f: object, *, for_map: bool = False) -> State:
        return watcher.before_map(f) if for_map else watcher.current(f)

    def serving(self) -> Task | None:
        return self._serving.task

    def after_output(self) -> None:
        self.logs.flush_echo()

    def forget_value(self, key: int, users: set[int]) -> None:
        """Called by a finalizer, so on any thread and at any moment."""
        if not self.closed:
            self.io.soon(self._forget_value, key, users)

    def close(self) -> None:
        with self._closing:
            if self.closed:
                return
            watcher.settle()
            closing = self.on_loop(lambda: self.io.spawn(self._close()))
            self.closed = "This cluster is closed."
            closing.result()
            self.io.stop()
            self._inbox.close()
            self._fail_inbox()
            self.values.clear()
            self.code.close()
            self.logs.close()

    def disown(self) -> None:
        """In a forked child, which must neither keep the parent's links open nor end its workers."""
        if not self.closed:
            self.closed = "This cluster belongs to the process that this one was forked from."
            direct = [number for worker in list(self.workers.values()) for number in worker.direct.open_descriptors()]
            descriptors.disown([*self.gate.open_descriptors(), *direct, *self._inbox.open_descriptors()])
        self._closing = threading.Lock()

    def record_of(self, worker_id: int) -> Record:
        if worker_id == DRIVER_ID:
            return Record((DRIVER_ID, socket.gethostname(), os.getpid(), None, "driver", 0, 0), Tail())
        if (worker := self.workers.get(worker_id)) is not None:
            job = worker.job.launch.job_id
            info = (worker.id, worker.identity.host, worker.pid, job, worker.state, worker.restarts, worker.peak_memory)
            return Record(info, worker.tail)
        if worker_id not in self._gone:
            raise ValueError(f"There has been no worker {worker_id!r} in this cluster.")
        return self._gone[worker_id]

    def _check_open(self) -> None:
        if self.closed:
            raise WorkersError(self.closed)

    def _check_refs(self, task: Task) -> None:
        for payload in (task.function, task.arguments):
            if isinstance(payload, Parcel) and any(ref.client is not self for ref in payload.refs):
                raise WorkersError("A handle or channel of one cluster cannot be passed to the workers of another.")

    def _runs_here(self, task: Task) -> bool:
        return task.target == DRIVER_ID or (task.target is None and not self.has_had_workers)

    def _run_here(self, task: Task) -> None:
        outer, self._serving.task = self._serving.task, task if isinstance(task, RelayedTask) else self._serving.task
        chosen = current.chosen.set(self)
        try:
            Inline("the driver", ScriptNamespace(vars(sys.modules["__main__"]))).run(task, DRIVER_ID)
        finally:
            current.chosen.reset(chosen)
            self._serving.task = outer

    def _fail_inbox(self) -> None:
        while self._inbox.tasks:
            self._inbox.tasks.popleft().failed(WorkersError(self.closed), Fault.FINAL, -1)

    # On the loop

    def route(self, *tasks: Task) -> None:
        for_workers = []
        for task in tasks:
            if self._runs_here(task):
                in_background(task.caller.copy().run, self._run_here, task)
            else:
                for_workers.append(task)
        self.dispatcher.submit(*for_workers)

    def stop(self, task: Task) -> None:
        self._inbox.take()
        if (seat := self.dispatcher.withdraw(task)) is not None and seat.id in self.workers:
            self.workers[seat.id].command(messages.INTERRUPT, task.ticket)

    def next_worker_id(self) -> int:
        return next(self._ids)

    def admit(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        self.has_had_workers = True
        self.replay.prepare(worker)
        worker.begin(self._liveness / _CHECKS_PER_LIVENESS, self._liveness)
        self.dispatcher.add(worker.seat)
        if self._liveness_check is None:
            self._check_liveness()

    def bury(self, worker: Worker, fate: str) -> None:
        self._gone[worker.id] = record = self.record_of(worker.id)._replace(fate=fate)
        del self.workers[worker.id]
        self._recently_gone.append(record)
        if len(self._recently_gone) > _FULL_LOGS_KEPT:
            self._recently_gone.popleft().tail.shrink(8 << 10)

    def forget_fleet(self, fleet: Fleet) -> None:
        self.fleets.pop(fleet.name, None)
        self.replay.forget(fleet.name)

    def _check_liveness(self) -> None:
        """Counts checks, not seconds: however long this process stalls, that is one check."""
        for worker in list(self.workers.values()):
            worker.silent_checks += 1
            if worker.silent_checks > _CHECKS_PER_LIVENESS + 1:
                worker.drop(f"it did not answer for {self._liveness:g} s: its process is frozen, or its link is cut")
        delay = self._liveness / _CHECKS_PER_LIVENESS
        self._liveness_check = self.io.loop.call_later(delay, self._check_liveness) if self.workers else None

    def _note_wait(self, within: Task, task: Task | None) -> None:
        self._inbox.take()
        self.nesting.note_wait(within, task)

    def _forget_value(self, key: int, users: set[int]) -> None:
        if key in self.values:
            in_background(self.values.pop, key, None)
        for worker_id in users & self.workers.keys():
            self.workers[worker_id].line.tell("forget", key)

    def _hopeless(self, target: Target) -> Exception | None:
        if isinstance(target, int):
            if target in self._gone:
                return WorkerLost(self._gone[target].fate)
            return WorkersError(f"There is no worker {target}. worker_ids() lists those there are.")
        fleets = [fleet for fleet in self.fleets.values() if target in (None, fleet.name)]
        if any(fleet.may_grow for fleet in fleets):
            for fleet in fleets:
                fleet.explain_absence()
            return None
        reasons = [str(fleet.error) for fleet in fleets if fleet.error is not None]
        reasons += [seat.closed for seat in self.dispatcher.seats.values() if seat.closed and seat.serves(target)][:1]
        reasons += [record.fate for record in self._recently_gone if _was_in(record, target)][-1:]
        return WorkerLost("\n".join([self.closed or "No worker is left to run this, and none is coming.", *reasons]))

    async def _close(self) -> None:
        self._inbox.take()
        self.dispatcher.fail_all(lambda: WorkerLost("The cluster was closed before this call started."))
        await asyncio.gather(*(fleet.close("the cluster was closed") for fleet in list(self.fleets.values())))
        self.dispatcher.review()
        await self.gate.close()


def _was_in(record: Record, target: Target) -> bool:
    return not isinstance(target, frozenset) or record.info[0] in target
