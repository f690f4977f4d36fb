"""When a gang starts, and whether it starts again.

A gang takes all its workers in one step or none, and the oldest goes first, so gangs cannot deadlock. While one
waits, its workers start no call that was made after it.
"""

from collections.abc import Callable, Mapping

from workers.coordinator.core.gang_run import Checkpoints, GangRun, Trouble
from workers.coordinator.core.groups import Group
from workers.coordinator.core.outside import Outside, Timer
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue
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

_LOOK_INTERVAL = 0.05
_EXPLAIN_AFTER = 10.0


class _Gang:
    def __init__(self, call: Call, now: float) -> None:
        self.call, self.attempts = call, Attempts()
        self.run: GangRun | None = None
        self.workers: list[Worker] = []
        """Of its last run, by rank."""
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
        interrupt: Callable[[Call], None],
        why_nobody: Callable[[Target], Exception | None],
    ) -> None:
        self._outside, self._groups, self._workers, self._placement = outside, groups, workers, placement
        self._interrupt, self._why_nobody = interrupt, why_nobody
        self._gangs: dict[Call, _Gang] = {}
        self._claims: dict[WorkerQueue, int] = {}
        self._timer: Timer | None = None
        self.is_blocked: Callable[[int], bool] = lambda worker: False
        """Whether that worker's call waits for another call, or for a channel."""
        self.is_debugged: Callable[[int], bool] = lambda worker: False

    def submit(self, call: Call) -> None:
        call.state = moved(CALL_MOVES, call.state, CallState.QUEUED)
        self._gangs[call] = _Gang(call, self._outside.now())
        self._look(may_start=False)  # earlier calls that came along with it are not in their queues yet

    def withdraw(self, call: Call, error: Exception) -> None:
        if (gang := self._gangs.get(call)) is None:
            return
        if gang.run is None:
            self._fail(gang, error)
            self._look()
        else:
            call.state = moved(CALL_MOVES, call.state, CallState.STOPPING)
            gang.run.stop()

    def close(self) -> None:
        for gang in list(self._gangs.values()):
            self._fail(gang, WorkerLost("The cluster was closed before this gang had finished."))

    @property
    def waiting(self) -> int:
        return sum(gang.run is None for gang in self._gangs.values())

    def waits_for(self, group: Group) -> bool:
        return any(gang.run is None and group in self._groups_of(gang) for gang in self._gangs.values())

    def _look(self, *, may_start: bool = True) -> None:
        claims: dict[WorkerQueue, int] = {}
        for gang in [gang for gang in self._gangs.values() if gang.run is None]:
            if not gang.call.spec.size:  # it was cancelled
                self._forget(gang)
            elif (workers := self._replacing(gang) if gang.workers else self._choose(gang)) is not None:
                self._try(gang, workers, claims, may_start)
        earlier, self._claims = self._claims, claims
        for queue in earlier.keys() | claims.keys():
            self._placement.keep_for_gang(queue, claims.get(queue))
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._outside.later(_LOOK_INTERVAL * may_start, self._look) if self.waiting else None

    def _try(self, gang: _Gang, workers: list[Worker], claims: dict[WorkerQueue, int], may_start: bool) -> None:
        for worker in workers if may_start else ():
            if worker.queue not in claims:  # a gang that has gone may have held back calls from before this one
                self._placement.keep_for_gang(worker.queue, gang.call.order)
                self._claims[worker.queue] = gang.call.order
        busy = [worker.id for worker in workers if worker.queue in claims or worker.id not in self._placement.idle]
        if may_start and not busy:
            self._start(gang, workers)
            return
        self._explain(gang, f"all its workers to be free. Busy: {', '.join(map(str, busy[:10]))}")
        if not any(map(self.is_blocked, busy)):  # such a worker may need the very calls that would be held back
            for worker in workers:
                claims.setdefault(worker.queue, gang.call.order)

    def _choose(self, gang: _Gang) -> list[Worker] | None:
        """By rank. None if there are to be more."""
        if any(map(_is_growing, self._groups_of(gang))):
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
            elif group is not None and (_is_growing(group) or group.manager.open_ended) and not group.closed:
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
            self._outside, call, workers, gang.checkpoints, self._interrupt, self.is_debugged, self._ended
        )
        self._placement.start_ranks(gang.run.ranks, call.order)

    def _ended(self, run: GangRun) -> None:
        if (gang := self._gangs.get(run.call)) is None:
            return
        gang.run, seconds = None, self._outside.now() - run.began
        self._outside.later(0, self._look)
        if (cause := run.cause) is None:
            self._finish(gang, bundle(None, [result for _, result in sorted(run.results.items())]), seconds)
            return
        if run.made_progress:
            gang.attempts.made_progress()
        what = cause.detail if isinstance(cause.detail, Exception) else "it raised Requeue."
        gang.last_loss = f"Rank {cause.rank} of the gang: {what}"
        if (verdict := self._verdict(gang, cause)) is RerunVerdict.RUN_AGAIN:
            gang.explain_at = self._outside.now() + _EXPLAIN_AFTER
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


def _of_rank(rank: int, error: Exception) -> Exception:
    vars(error)["rank"] = rank
    return error


def _is_fit(worker: Worker) -> bool:
    return worker.takes_work and worker.is_connected


def _is_growing(group: Group) -> bool:
    may_return = any(worker.counts and not _is_fit(worker) for worker in group.workers.values())
    return bool(group.coming) or group.may_adapt_up or may_return
