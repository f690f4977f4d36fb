"""Which workers a gang waits for, and whether it starts again. It claims them at once: see `reservations`."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

from workers.coordinator.core.gang_run import Checkpoints, GangRun, Trouble
from workers.coordinator.core.groups import Group
from workers.coordinator.core.outside import Outside
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.reservations import Reservations
from workers.coordinator.core.workers import Worker
from workers.errors import CallTimeout, WorkerLost, WorkersError
from workers.protocol import messages
from workers.protocol.bundles import bundle
from workers.protocol.calls import (
    CALL_MOVES,
    Attempts,
    Call,
    CallState,
    Fault,
    RerunVerdict,
    Target,
    requeued_too_often,
)
from workers.protocol.parcel import Payload
from workers.protocol.requests import Notice
from workers.protocol.states import moved

_EXPLAIN_AFTER = 10.0


class _Gang:
    def __init__(self, call: Call, now: float) -> None:
        self.call, self.attempts = call, Attempts()
        self.run: GangRun | None = None
        self.workers: list[Worker] = []
        """The workers of the gang's last run, by rank."""
        self.checkpoints = Checkpoints(0)
        self.last_loss = ""
        self.explain_at: float | None = now + _EXPLAIN_AFTER


class Gangs:
    def __init__(
        self,
        outside: Outside,
        groups: Mapping[str, Group],
        workers: Mapping[int, Worker],
        placement: Placement,
        reservations: Reservations,
        interrupt: Callable[[Call], None],
        why_nobody: Callable[[Target], Exception | None],
        is_debugged: Callable[[int], bool],
    ) -> None:
        self._outside, self._groups, self._workers, self._placement = outside, groups, workers, placement
        self._reservations, self._interrupt, self._why_nobody = reservations, interrupt, why_nobody
        self._gangs: dict[Call, _Gang] = {}
        self._new: dict[Target, OrderedDict[Call, None]] = {}
        """The gangs that have not run yet, by pool. Only a pool's oldest can be next, as they want the same workers."""
        self._again: dict[Call, None] = {}
        """The gangs that have run, and wait to do so again."""
        self._is_debugged = is_debugged

    def submit(self, call: Call) -> None:
        call.state = moved(CALL_MOVES, call.state, CallState.QUEUED)
        self._gangs[call] = _Gang(call, self._outside.now())
        self._new.setdefault(call.spec.target, OrderedDict())[call] = None
        self._reservations.claim(self._placement.members(call.spec.target) if self._may_claim(call) else (), call.order)
        self._reservations.look_soon()

    def withdraw(self, call: Call, error: Exception) -> None:
        if (gang := self._gangs.get(call)) is None:
            return
        if gang.run is None:
            self._fail(gang, error)
        else:
            call.state = moved(CALL_MOVES, call.state, CallState.STOPPING)
            gang.run.stop()

    def close(self) -> None:
        for gang in list(self._gangs.values()):
            self._fail(gang, WorkerLost("The cluster was closed before this gang had finished."))

    @property
    def waiting(self) -> int:
        return sum(map(len, self._new.values())) + len(self._again)

    def waits_for(self, group: Group) -> bool:
        return any(group in self._groups_of(gang) for gang in self._next())

    def attempts(self, *, is_thorough: bool) -> Iterator[tuple[int, Callable[[], object]]]:
        return ((gang.call.order, functools.partial(self._try, gang)) for gang in self._next())

    def fill_gaps(self) -> None:
        """Do nothing, as a gang leaves no gaps."""

    def _next(self) -> list[_Gang]:
        return [self._gangs[call] for call in (*(next(iter(calls)) for calls in self._new.values()), *self._again)]

    def _may_claim(self, call: Call) -> bool:
        """Whether a gang may claim its workers as it is submitted, so that the calls right behind it wait too."""
        is_first = len(self._new[call.spec.target]) == 1
        return is_first and not any(group.is_growing for group in self._groups_of(self._gangs[call]))

    def _try(self, gang: _Gang) -> None:
        order = gang.call.order
        if not gang.call.spec.size:  # it was cancelled
            self._forget(gang)
        elif (workers := self._replacing(gang) if gang.workers else self._choose(gang)) is not None:
            # First, as one that has gone may have held back calls from before this one.
            self._reservations.claim([worker.queue for worker in workers], order)
            if busy := [worker.id for worker in workers if not self._reservations.is_free(worker.queue, order)]:
                self._explain(gang, f"all its workers to be free. Busy: {', '.join(map(str, busy[:10]))}")
            else:
                self._start(gang, workers)

    def _stop_waiting(self, gang: _Gang) -> None:
        self._again.pop(call := gang.call, None)
        if call in (calls := self._new.get(call.spec.target, OrderedDict())):
            del calls[call]
            if not calls:
                del self._new[call.spec.target]
        self._reservations.look_soon()

    def _choose(self, gang: _Gang) -> list[Worker] | None:
        """The workers for a gang's first run, by rank. None if it must wait for more, or has failed."""
        if any(group.is_growing for group in self._groups_of(gang)):
            self._explain(gang, "workers of its pool that have not joined yet")
            return None
        target = gang.call.spec.target
        workers = [self._workers[queue.id] for queue in self._placement.members(target)]
        if isinstance(target, frozenset) and (missing := target - {worker.id for worker in workers}):
            text = f"The gang needs all of its {len(target)} workers, and worker {min(missing)} takes no more work."
            self._fail(gang, WorkerLost(text))
            return None
        if workers:
            return self._by_rank(workers)
        if (error := self._why_nobody(target)) is not None:
            self._fail(gang, error)
        return None

    def _by_rank(self, workers: list[Worker]) -> list[Worker]:
        if len({worker.allocation for worker in workers}) == 1 and self._manager_ranks(workers[0]):
            return sorted(workers, key=lambda worker: worker.slot)
        hosts = {host: place for place, host in enumerate(dict.fromkeys(worker.host for worker in workers))}
        return sorted(workers, key=lambda worker: hosts[worker.host])

    def _manager_ranks(self, worker: Worker) -> bool:
        return self._groups[worker.order.group].manager.has_ranks

    def _replacing(self, gang: _Gang) -> list[Worker] | None:
        """The same workers in the same ranks, with others of their groups for those that went."""
        chosen: list[Worker] = []
        taken = set(gang.workers)
        for worker in gang.workers:
            group = self._groups.get(worker.order.group)
            others = (other for other in (group.workers.values() if group else ()) if other not in taken)
            if (found := worker if _is_fit(worker) else next(filter(_is_fit, others), None)) is not None:
                chosen.append(found)
                taken.add(found)
            elif group is not None and (group.is_growing or group.manager.open_ended) and not group.closed:
                self._explain(gang, f"a worker in place of worker {worker.id}")
                return None
            else:
                lacking = f"It needs {len(gang.workers)} workers to go on, and none is coming in place of {worker.id}."
                self._fail(gang, _of_rank(len(chosen), WorkerLost(f"{gang.last_loss}\n{lacking}")))
                return None
        return chosen

    def _groups_of(self, gang: _Gang) -> list[Group]:
        names = {worker.order.group for worker in gang.workers}
        return [
            group
            for group in self._groups.values()
            if (group.name in names if names else group.serves(gang.call.spec.target)) and not group.closed
        ]

    def _start(self, gang: _Gang, workers: list[Worker]) -> None:
        call = gang.call
        self._stop_waiting(gang)
        if not gang.workers:
            if not call.starting(workers[0].id):
                self._forget(gang)
                return
            call.state, gang.checkpoints = moved(CALL_MOVES, call.state, CallState.SENT), Checkpoints(len(workers))
        if restarted := [worker.id for worker in workers if worker.restarts and self._manager_ranks(worker)]:
            why = f"worker {restarted[0]} has had a new runner, and MPI cannot start twice under one mpiexec."
            self._outside.announce(Notice(f"{why} If this gang uses MPI it may hang or crash: add a new group."))
        gang.workers = workers
        gang.run = GangRun(
            self._outside, call, workers, gang.checkpoints, self._interrupt, self._is_debugged, self._ended
        )
        self._placement.start_ranks(gang.run.ranks, call.order)

    def _ended(self, run: GangRun) -> None:
        if (gang := self._gangs.get(run.call)) is None:
            return
        gang.run, seconds = None, self._outside.now() - run.began
        self._reservations.look_soon()
        if (cause := run.cause) is None:
            self._finish(gang, bundle(None, [result for _, result in sorted(run.results.items())]), seconds)
            return
        if run.made_progress:
            gang.attempts.made_progress()
        what = cause.detail if isinstance(cause.detail, Exception) else "it raised Requeue."
        gang.last_loss = f"Rank {cause.rank} of the gang: {what}"
        if (verdict := self._verdict(gang, cause)) is RerunVerdict.RUN_AGAIN:
            gang.explain_at, self._again[gang.call] = self._outside.now() + _EXPLAIN_AFTER, None
        elif verdict is RerunVerdict.REQUEUED_TOO_OFTEN:
            self._fail(gang, requeued_too_often())
        elif isinstance(error := cause.detail, Exception):
            if isinstance(error, WorkerLost | CallTimeout):
                error = type(error)(gang.last_loss)
            self._fail(gang, _of_rank(cause.rank, error))
        elif cause.outcome == messages.REQUEUED:
            self._fail(gang, WorkersError("The gang was interrupted."))
        else:
            head = cause.rank, gang.workers[cause.rank].id, cause.outcome
            self._finish(gang, bundle(head, [error]), seconds)

    def _verdict(self, gang: _Gang, cause: Trouble) -> RerunVerdict:
        if gang.call.state is CallState.STOPPING:
            return RerunVerdict.FAILED
        if cause.outcome == messages.REQUEUED:
            return gang.attempts.requeued()
        return gang.attempts.cut_off(cause.fault, repeatable=gang.checkpoints.last is not None)

    def _explain(self, gang: _Gang, what: str) -> None:
        if gang.explain_at is not None and self._outside.now() >= gang.explain_at:
            gang.explain_at = None
            self._outside.announce(Notice(f"a gang is waiting for {what}."))

    def _finish(self, gang: _Gang, ending: Payload, seconds: float) -> None:
        self._forget(gang)
        gang.call.finished(messages.BY_RANK, ending, seconds)

    def _fail(self, gang: _Gang, error: Exception) -> None:
        self._forget(gang)
        gang.call.failed(error, Fault.FINAL, -1)

    def _forget(self, gang: _Gang) -> None:
        gang.call.state = moved(CALL_MOVES, gang.call.state, CallState.ENDED)
        del self._gangs[gang.call]
        self._stop_waiting(gang)


def _of_rank(rank: int, error: Exception) -> Exception:
    vars(error)["rank"] = rank
    return error


def _is_fit(worker: Worker) -> bool:
    return worker.takes_work and worker.is_connected
