"""What a runner does before it takes work: its settings, then every successful `everywhere`, in order."""

import asyncio
import bisect
import contextlib
import itertools
import mmap
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any

from managers.base import HASH_SEED
from workers.coordinator.core.groups import Group, groups_of
from workers.coordinator.core.membership import Membership
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import SetupCall
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.errors import WorkerLost
from workers.observe.tail import quote
from workers.protocol import messages, requests
from workers.protocol.calls import Call, CallSpec, Fault
from workers.protocol.codec import unpack
from workers.protocol.needs import HostShare
from workers.protocol.parcel import Parcel, Payload, function_named, traceback_in
from workers.protocol.relaying import pickled

_SUCCESS = (messages.PLAIN, messages.VALUE)
_SET_UP, _REPLAY = "set itself up", "replay an everywhere call"
_SHELVED_FROM = 256 << 10


class _Shelf:
    """Large payloads that only a later worker may need, in a file with no name."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._places: dict[int, tuple[list[tuple[int, int]], Any]] = {}

    def put(self, parcel: Parcel) -> int:
        """Write a parcel to the file, and return its number. Blocks."""
        import tempfile

        with self._lock:
            file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            places = [(file.seek(0, 2), file.write(part)) for part in parcel.parts]
            file.flush()
            self._places[len(self._places)] = places, parcel.refs
            return len(self._places) - 1

    def take(self, number: int, mapped: list[memoryview]) -> Parcel:
        """The parcel with this number. `mapped` holds the file's mapping, so that several parcels can share one."""
        assert self._file is not None
        mapped[:] = mapped or [memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))]
        places, refs = self._places[number]
        return Parcel([mapped[0][start : start + size] for start, size in places], refs)


class _Step:
    _numbers = itertools.count()

    def __init__(self, spec: CallSpec, caller: object = None) -> None:
        self.spec, self.caller, self.number = spec, caller, next(self._numbers)
        self.shelved: int | None = None

    def repeats(self, earlier: "_Step") -> bool:
        """Whether this step repeats an earlier one, as when a script is run again, perhaps with other arguments."""
        is_alike = (self.spec.name, self.spec.target) == (earlier.spec.name, earlier.spec.target)
        is_alike &= "<lambda>" not in self.spec.name or self.spec[:2] == earlier.spec[:2]
        return is_alike and self.caller is not earlier.caller and earlier.number < self.number


class _Setup(SetupCall):
    def __init__(self, link: WorkerLink, spec: CallSpec, then: Callable[[int, Payload | Exception], None]) -> None:
        super().__init__(spec._replace(target=link.worker.id, alone=True, flags=spec.flags | messages.CHORE))
        self._queue, self._peer, self._then = link.worker.queue, link.peer, then

    def returned(self) -> None:
        if not self._peer.is_gone:  # a new runner starts from the top anyway
            self._queue.setup.appendleft(self)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._then(outcome, payload)

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._then(messages.FAILED, error)


class _Everywhere(Call):
    def __init__(self, link: WorkerLink, spec: CallSpec) -> None:
        super().__init__(spec._replace(target=link.worker.id, flags=spec.flags | messages.CHORE))
        self.link, self._id = link, link.worker.id
        self.ran_in: Peer | None = None
        self.ended: asyncio.Future[tuple[int, int, Payload] | None] = asyncio.get_running_loop().create_future()
        """The worker's id, outcome and payload. None if the worker was taken away, which is no fault of the call's."""

    def starting(self, worker: int) -> bool:
        if worker != self._id:  # a checkpoint must not move it to another
            self.ended.set_result(None)
        return worker == self._id

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self.ran_in = self.link.peer if outcome in _SUCCESS else None
        self.ended.set_result((self._id, outcome, payload))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        taken_away = fault in (Fault.NOBODY, Fault.FINAL) and self.link.worker.is_leaving
        self.ended.set_result(None if taken_away else (self._id, messages.FAILED, pickled(error)))


class Replay:
    def __init__(
        self,
        io: IoLoop,
        groups: Mapping[str, Group],
        placement: Placement,
        membership: Membership,
        links: Mapping[int, WorkerLink],
        debug: bool,
    ) -> None:
        self._io, self._groups, self._placement, self._membership = io, groups, placement, membership
        self._links, self._debug = links, debug
        self._steps: list[_Step] = []
        self._shelf = _Shelf()
        self.on_record: Callable[[int, CallSpec], None] = lambda number, spec: None
        """Hears of each step, with its place in the order."""
        self.on_drop: Callable[[int], None] = lambda number: None

    def inherit(self, spec: CallSpec) -> int:
        """Add a step of an earlier coordinator's. Returns its number."""
        self._steps.append(_Step(spec))
        return self._steps[-1].number

    def prepare(self, link: WorkerLink) -> None:
        """Queue all that a new runner of this worker must do first."""
        queue, mapped = link.worker.queue, list[memoryview]()
        queue.setup.clear()
        settings = pickle.dumps(((self._settings(link),), {}))
        self._add(link, CallSpec(function_named("workers.worker.settings", "apply"), settings), _SET_UP)
        for step in self._steps:
            if queue.is_set_up_with(step.spec.target):
                arguments = step.spec.arguments if step.shelved is None else self._shelf.take(step.shelved, mapped)
                self._add(link, step.spec._replace(arguments=arguments))

    def _run_first(self, spec: CallSpec, done: frozenset[Peer | None] = frozenset()) -> None:
        """Run a call ahead of other work on the present runners, except those that have `done` it."""
        for link in list(self._links.values()):
            if link.worker.queue.is_set_up_with(spec.target) and link.peer not in done:
                self._add(link, spec)
                self._placement.fill(link.worker.queue)

    async def everywhere(self, spec: CallSpec, caller: object) -> list[tuple[int, int, Payload]]:
        step = _Step(
            spec, caller
        )  # numbered now: workers run it in the order of asking, which need not be that of ending
        links = [link for link in self._links.values() if link.worker.takes_work]
        calls = [_Everywhere(link, spec) for link in links if link.worker.queue.serves(spec.target)]
        for call in calls:
            call.caller = caller
            self._placement.submit(call)
        try:
            results = [await asyncio.shield(call.ended) for call in calls]
        except asyncio.CancelledError:
            for call in calls:
                self._membership.interrupt(call)
            raise
        if self._placement.is_closed:
            raise WorkerLost("The cluster was closed before everywhere had finished.")
        if all(call.ran_in is not None or call.ended.result() is None for call in calls):
            self._run_first(spec, frozenset(call.ran_in for call in calls))
            await self._record(step)
        return [result for result in results if result is not None]

    def forget_unneeded(self) -> None:
        """Drop the steps for pools that can get no further runner."""
        workers = self._membership.workers

        def is_needed(target: Any) -> bool:
            return (
                not target.isdisjoint(workers)
                if type(target) is frozenset
                else target is None or bool(groups_of(self._groups, target))
            )

        self._drop([step for step in self._steps if not is_needed(step.spec.target)])

    @property
    def states(self) -> set[int]:
        return {step.spec.state for step in self._steps}

    def forget_repeated(self) -> None:
        """Drop the steps of scripts that have left, where a later step repeats them. No work may need them."""
        former = [step for step in self._steps if getattr(step.caller, "is_gone", True)]
        if repeated := [step for step in former if any(later.repeats(step) for later in self._steps)]:
            self._drop(repeated)
            states = {step.spec.state for step in repeated} - self.states
            self._run_first(
                CallSpec(function_named("workers.worker.everywhere", "forget"), pickle.dumps(((states,), {})))
            )

    def _drop(self, steps: list[_Step]) -> None:
        for step in steps:
            self._steps.remove(step)
            self.on_drop(step.number)

    async def _record(self, step: _Step) -> None:
        bisect.insort(self._steps, step, key=lambda one: one.number)
        self.on_record(step.number, step.spec)
        self.forget_unneeded()
        if isinstance(arguments := step.spec.arguments, Parcel) and len(arguments) >= _SHELVED_FROM:
            with contextlib.suppress(OSError):  # with no room on disk, it stays in memory
                step.shelved = await self._io.blocking(self._shelf.put, arguments)
                step.spec = step.spec._replace(arguments=b"")

    def _settings(self, link: WorkerLink) -> requests.RunnerSettings:
        worker, group = link.worker, self._groups[link.worker.order.group]
        manager, (search_path, shadowed, *launched_in) = group.manager, worker.order.script
        return requests.RunnerSettings(
            worker.id,
            is_first_runner=not worker.pid,
            search_path=search_path if manager.loopback and link.executable == sys.executable else None,
            shadowed=shadowed,
            has_includes=bool(manager.include),
            direct_line=link.direct.offer() if manager.loopback else None,
            group=group.origin,
            launched_in=tuple(launched_in),
            fixed_variables=list(manager.env),
            fixed_folder=manager.cwd is not None,
            hash_seed=manager.worker_environment().get("PYTHONHASHSEED", HASH_SEED),
            max_calls=manager.max_calls,
            debug=self._debug,
        )

    def _add(self, link: WorkerLink, spec: CallSpec, purpose: str = _REPLAY) -> None:
        worker, membership, is_first = link.worker, self._membership, purpose == _SET_UP

        def then(outcome: int, result: Payload | Exception) -> None:
            if isinstance(result, Exception):
                if not worker.is_leaving:
                    membership.retire(worker, f"it could not finish its start-up and everywhere calls. {result}")
            elif outcome not in _SUCCESS:
                membership.retire(worker, f"it could not {purpose}.{quote('The error', traceback_in(result))}")
            else:
                if is_first and isinstance(result, bytes):
                    worker.pid, share = unpack(result)
                    membership.note_share(worker, HostShare(*share))
                    link.direct.accept(worker.pid)
                if not worker.queue.setup:
                    link.say_whether_set_up(True)
                    membership.set_up(worker)

        link.say_whether_set_up(False)
        worker.queue.setup.append(_Setup(link, spec, then))
