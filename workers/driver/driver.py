"""The driver: the user's script as a client. It owns its cluster, and has the code, the state and the terminal."""

import bisect
import contextvars
import os
import socket
import sys
import threading
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from workers.client import buffer_cache
from workers.client.base import Client, Reply, SetUpCall, Snapshot, current
from workers.client.session import ServiceLane
from workers.client.state import values_of
from workers.driver.code import CodeServer
from workers.driver.output import Output
from workers.driver.terminal import Terminal
from workers.errors import WorkersError
from workers.observe.notices import notify, notify_once
from workers.protocol import requests
from workers.protocol import requests as r
from workers.protocol.calls import DRIVER_ID, Call
from workers.protocol.parcel import Parcel
from workers.protocol.relaying import RelayedCall
from workers.serialize import buffers, functions
from workers.serialize.by_value import ScriptNamespace
from workers.serialize.streams import Streams
from workers.snapshot.manifest import part_numbered
from workers.snapshot.taking.moment import Files, Moment
from workers.snapshot.taking.watcher import watcher
from workers.threads import Crew
from workers.worker import file_reads
from workers.worker.running import Inline

# The driver

_NO_FILES: Files = {}, []
_CALLS_AT_ONCE = 32
"""How many calls may run at once in the driver itself, each on a thread."""


_DISOWNED = "This cluster belongs to the process that this one was forked from."


class _Serving(threading.local):
    key: int | None = None


class Driver(Client):
    my_id = DRIVER_ID

    def __init__(self, output: Output) -> None:
        watcher.start()
        self._output, self._code = output, CodeServer(self)
        self.groups: dict[str, tuple[int, ...]] = {}
        """The ids of each group's workers that take work."""
        self.has_had_workers = False
        self.closed: str | None = None
        """Why the driver can no longer be used. None while it is open."""
        self.last_usage: Any = None
        """What the cluster had used when it was closed."""
        self.running_here: dict[Call, threading.Thread] = {}
        """The calls to id 1 that have started."""
        self._terminal = Terminal(self)
        self._set_up: dict[object, SetUpCall] = {}
        self._variables: dict[str, Mapping[str, str]] = {}
        self._states: dict[int, list[Snapshot]] = {}
        self._serving, self._crew, self._closing = _Serving(), Crew(_CALLS_AT_ONCE), threading.RLock()

    @abstractmethod
    def _pass_on(self, call: Call) -> None:
        """Hand the call to the coordinator."""

    @abstractmethod
    def _end_coordinator(self) -> None: ...
    @abstractmethod
    def _let_go_of_sockets(self) -> None: ...

    @property
    def is_connected(self) -> bool:
        return not self.closed

    @property
    def is_disowned(self) -> bool:
        return self.closed == _DISOWNED

    def check_can_wait(self) -> None:
        if self.closed == _DISOWNED:
            raise WorkersError(_DISOWNED)

    def start_group(self, request: r.StartGroup) -> None:
        """Wait for a group's first workers. From then on calls go to workers, even if none has joined yet."""
        self.ask(request)
        self.has_had_workers = True

    def manager_to_send(self, manager: Any) -> Any:
        return manager

    def group_opened(self, group: str, manager: Any) -> None:
        """Note that the coordinator has opened a group of this name for the manager."""
        self._variables[group] = manager.env

    def submit(self, call: Call) -> None:
        if self.closed:
            raise WorkersError(self.closed)
        spec = call.spec
        has_parcel = type(spec.arguments) is Parcel or type(spec.function) is Parcel
        if has_parcel and any(ref.client is not self for ref in spec.refs):
            raise WorkersError("A handle or channel of one cluster cannot be passed to the workers of another.")
        if spec.target != DRIVER_ID and (self.has_had_workers or spec.target is not None):
            if "ipykernel" in sys.modules:
                call.caller = contextvars.copy_context()
            if file_reads.is_traced():
                call.spec = file_reads.traced(call)
            self._pass_on(call)
            return
        if spec.target is None and self._serving.key is None:
            notify_once("no workers", "no worker was added, so this runs in the script's own process. See add_workers.")
        if spec.awaited:
            self._run_here(call, self._serving.key)
        else:  # in the caller's context, which holds the decimal context and NumPy's error settings
            self._crew.run(contextvars.copy_context().run, self._run_here, call, None)

    def waiting_for(self, calls: Sequence[Call], *, needs_all: bool = False) -> None:
        if self._serving.key is not None:
            self.tell(r.Waiting(list(map(self.key_of, calls)), needs_all, self._serving.key))

    def look(self, work: Streams) -> None:
        work.moment = watcher.current()

    def state(self, work: Streams) -> Snapshot:
        moment: Moment = work.moment
        files = self._code.files() if self._code.shipments else _NO_FILES
        return moment.snapshot(
            work.code,
            files,
            waits=work.waits,
            outlives_script=work.outlives_script,
            has_handles=work.holds_handles,
        )

    def leave_on_workers(self, work: Streams) -> None:
        watcher.lasting.note(work.code.values(), work.f)

    def surroundings(self) -> tuple[list[SetUpCall], list[Mapping[str, str]], dict[str, int]]:
        included = {path: digest for files in self._code.files()[0].values() for path, (digest, _) in files.items()}
        return list(self._set_up.values()), list(self._variables.values()), included

    def claim(self, names: Collection[str], call: SetUpCall | None) -> None:
        self._set_up.update({} if call is None else {call[0] if isinstance(call, tuple) else call: call})
        self.always_needs_state |= bool(names)
        watcher.claim(names)
        if not self.has_had_workers:
            watcher.excuse_changes()

    def keep_state(self, key: int, state: Snapshot) -> None:
        if state not in (kept := self._states.setdefault(key, []))[-1:]:
            kept.append(state)

    def serving(self) -> int | None:
        return self._serving.key

    def after_output(self, *, briefly: bool = True) -> None:
        self._output.flush(briefly=briefly)

    def hurry(self, group: str | None) -> None:
        """Have the closing of a group, or of the whole cluster, wait for nothing that can be skipped.

        Ctrl-C asks this.
        """
        if group is None:
            self._output.hurry()
        if group is not None or not self.outlives_its_client:
            self.tell(r.Hurry(group))

    def close(self) -> None:
        with self._closing:
            if not self.closed:
                self._end_coordinator()
                values_of(self).to_be_emptied().clear()
                buffer_cache.clear(self)
                functions.forget_large()
                self._states.clear()
                self._set_up.clear()
                self._output.close()

    def disown(self) -> None:
        """Let go of the cluster in a forked child, which must not keep the parent's links open or end its workers."""
        if not self.closed:
            self.closed = _DISOWNED
            self._let_go_of_sockets()
        self._closing = threading.RLock()

    def hear(self, event: r.Request) -> None:
        match event:
            case r.WorkerPrinted(worker, descriptor, pieces, caller):
                self._output.workers[worker].write(descriptor, pieces, caller)
            case r.RunCall(key, spec, caller):
                context = contextvars.Context() if caller is None else caller.copy()
                self._crew.run(context.run, self._run_here, RelayedCall(key, spec, self.tell), key)
            case r.WorkerListed(worker, group, takes_work):
                ids = self.groups.get(group, ())
                at = bisect.bisect_left(ids, worker)
                self.groups[group] = ids[:at] + (worker,) * takes_work + ids[at + (not takes_work) :]
            case r.WorkerJoined(worker, host):
                self.has_had_workers = True
                self._output.add(worker, host)
            case r.WorkerLeft(worker):
                self._output.workers.pop(worker).finish()
            case r.Notice(text):
                notify(text)
            case r.GroupGone(group):
                for held in (self.groups, self._code.shipments, self._variables):
                    held.pop(group, None)
            case r.LastUsage(usage):
                self.last_usage = usage
            case r.CloseDebugger(text):
                self._terminal.close(text)
            case r.HoldState(key, number) if (state := part_numbered(number)) is not None:
                self._states[key] = [state]
            case r.Forget(key):
                self._states.pop(key, None)
                super().hear(event)

    def answer(self, request: r.Request) -> Any:
        match request:
            case r.MappedFile(path, inode, start, size):
                return Parcel([buffers.read_for_worker(path, inode, start, size)])
            case r.Describe():
                return DRIVER_ID, socket.gethostname(), os.getpid(), None, "driver", 0, 0
            case r.OpenDebugger() | r.Prompt() | r.SourceOf():
                return self._terminal.answer(request)
            case r.Give() | r.MayUse() | r.BlockerOf() | r.ReadFiles() | r.Deliver():
                return super().answer(request)
        return self._code.answer(request)

    def _run_here(self, call: Call, key: int | None) -> None:
        outer, self._serving.key = self._serving.key, key
        chosen = current.chosen.set(self)
        try:
            self.running_here[call] = threading.current_thread()
            Inline("the driver", ScriptNamespace(vars(sys.modules["__main__"]))).run(call, DRIVER_ID)
        finally:
            current.chosen.reset(chosen)
            self._serving.key = outer
            self.running_here.pop(call, None)


# A driver whose coordinator is another process.


class SessionDriver(Driver):
    _session: ServiceLane

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        if not self.closed:
            self._session.send(reply, request)
        elif reply is not None:
            raise WorkersError(self.closed)

    def abandon(self, reply: Reply) -> None:
        self._session.abandon(reply)

    def may_cancel(self, call: Call) -> bool:
        if id(call) not in self._session.calls:  # it is the driver's own to run
            return True
        if withdrawn := bool(self.ask(requests.Withdraw(id(call)))):
            self._session.calls.pop(id(call), None)
        return withdrawn

    def _pass_on(self, call: Call) -> None:
        self._session.calls[id(call)] = call
        self._session.send(None, requests.Submit(id(call), call.spec))
