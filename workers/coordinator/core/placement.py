"""Which worker runs which call, and what becomes of calls when workers go.

An idle worker gets one call, unless they come in a burst. A worker that has just answered quickly also gets more of
the same function to hold, which hides the round trip. If one of them then runs long, its supervisor hands the others
back.
"""

import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, cast

from workers.coordinator.core.queues import Calls, SetupCall, WorkerQueue
from workers.errors import RemoteError, WorkerLost
from workers.protocol import messages
from workers.protocol.calls import (
    CALL_MOVES,
    MAX_STRIKES,
    Attempts,
    Call,
    CallState,
    Fault,
    RerunVerdict,
    Target,
    requeued_too_often,
)
from workers.protocol.states import moved

_MAX_HELD_BYTES = 512 << 10
_PATIENCE = 3.0
"""How many batch lengths a call may keep work waiting behind it."""
_BURST = 16
"""When more calls than this come at once, even an idle worker may get several."""
_QUEUED, _SENT, _STOPPING, _ENDED = CallState.QUEUED, CallState.SENT, CallState.STOPPING, CallState.ENDED
_SET_APART = messages.FRESH | messages.GANG


class OwnQueue(Protocol):
    def submit(self, call: Call) -> None: ...
    def withdraw(self, call: Call, error: Exception) -> None: ...


class Placement:
    gangs: OwnQueue
    packing: OwnQueue
    """The queue of the calls with needs."""

    def __init__(self, now: Callable[[], float], why_nobody: Callable[[Target], Exception | None]) -> None:
        """`why_nobody` is asked about a target that no worker serves: its calls' error, or None if one may come."""
        self.workers: dict[int, WorkerQueue] = {}
        self.idle: OrderedDict[int, WorkerQueue] = OrderedDict()
        """The idle workers, longest idle first. A plain dict is slow to find its first entry after many removals."""
        self.pools: dict[Target, Calls] = {}
        """Calls that wait for one of several workers. No queue is empty, and none has an idle worker that serves it."""
        self.place_near_inputs: Callable[[Call], bool] = lambda call: False
        self.on_idle: Callable[[], None] = lambda: None
        self.has_time: Callable[[WorkerQueue, Call], bool] = lambda worker, call: True
        """Says whether a worker that has a time limit has time for the call."""
        self.on_timed: Callable[[Call, float], None] = lambda call, seconds: None
        self.is_closed = False
        self._now, self._why_nobody = now, why_nobody
        self._order = itertools.count()

    # From callers

    def submit(self, *calls: Call) -> None:
        for call in calls:
            call.order = next(self._order)
        # Target by target, in order: a worker prefers its own calls, but an idle one is owed to whichever came first.
        for target, group in itertools.groupby(calls, operator.attrgetter("spec.target")):
            run = []
            for call in group:
                has_parcel = type(call.spec.arguments) is not bytes or type(call.spec.function) is not bytes
                if not (has_parcel and self.place_near_inputs(call)):
                    run.append(call)
            self._enqueue(target, run, ahead=len(run) > _BURST)

    def start_ranks(self, ranks: Sequence[Call], order: int) -> None:
        """Start a gang's ranks on the idle workers kept for it, ahead of the calls that wait for those."""
        for rank in ranks:
            worker = self.workers[cast(int, rank.spec.target)]
            rank.order, rank.state, worker.own[rank] = order - 1, moved(CALL_MOVES, rank.state, _QUEUED), None
            worker.own.move_to_end(rank, last=False)
            self.fill(worker, ahead=False)

    def start_holding(self, call: Call, workers: list[WorkerQueue]) -> None:
        """Start a call with needs on the first of these idle workers. The others start nothing until it has ended."""
        first = workers[0]
        for worker in workers:
            del self.idle[worker.id]
            worker.held_by = None if worker is first else first
        sending: list[Any] = []
        first.holds = workers
        self._take(first, OrderedDict.fromkeys([call]), 1, sending)
        first.send(sending) if sending else self.fill(first)

    def set_apart(self, call: Call, worker: WorkerQueue) -> None:
        """Queue a pool's call for this one of its workers."""
        call.state, worker.own[call] = moved(CALL_MOVES, call.state, _QUEUED), None
        self._offer(worker.id)

    def return_to_pool(self, call: Call, worker: WorkerQueue) -> None:
        if call in worker.own:
            del worker.own[call]
            self._enqueue(call.spec.target, [call], ahead=False)

    def withdraw(self, call: Call, error: Exception | None = None) -> WorkerQueue | None:
        """Fails a queued call. For one that has been sent, returns the worker that must interrupt it."""
        if call.spec.flags & messages.GANG:
            self.gangs.withdraw(call, error or _interrupted())
            return None
        if call.sent_to is not None:
            call.state = moved(CALL_MOVES, call.state, _STOPPING)
            return call.sent_to  # type: ignore[no-any-return]
        if call.spec.needs is not None:
            self.packing.withdraw(call, error or _interrupted())
            return None
        target = call.spec.target
        calls = self.workers[target].own if type(target) is int and target in self.workers else self.pools.get(target)
        if call.state is _QUEUED and not (calls and call in calls):  # it waits for one worker of its pool
            calls = next((worker.own for worker in self.workers.values() if call in worker.own), calls)
        if calls and call in calls:
            del calls[call]
            if not calls and calls is self.pools.get(target):
                del self.pools[target]
            _fail(call, error or _interrupted())
        return None

    def members(self, target: Target) -> Iterable[WorkerQueue]:
        return (worker for worker in self.workers.values() if worker.closed is None and worker.serves(target))

    def capacity(self, target: Target) -> tuple[int, float]:
        """How many workers serve the target, and how long a batch should run."""
        lengths = sorted(queue.batch_seconds for queue in self.members(target))
        return (len(lengths), lengths[len(lengths) // 2]) if lengths else (0, 0.02)

    def next_ticket(self, worker_id: int) -> int:
        return self.workers[worker_id].last_ticket + 1

    def claim(self, worker: WorkerQueue, order: int | None) -> None:
        """Let the worker start only calls that came before that place. With None, any again."""
        if worker.claim != order:
            worker.claim = order
            self.fill(worker, ahead=False)

    def review(self) -> None:
        """Fail the calls that no worker is left, or coming, to run."""
        for target in list(self.pools):
            self._offer(target)

    def fail_all(self, error: Callable[[], Exception]) -> None:
        while self.pools:
            for call in self.pools.popitem()[1]:
                _fail(call, error())

    # From workers

    def add(self, worker: WorkerQueue) -> None:
        self.workers[worker.id] = worker
        self.fill(worker)

    def answered(self, worker: WorkerQueue, ticket: int, outcome: int, payload: Any, seconds: float) -> None:
        """Take a worker's answer to one call. Call `fill` after a run of these."""
        if outcome == messages.SKIPPED:
            self.hand_back(worker, payload, ticket - 1, None)
            return
        if (call := worker.sent.pop(ticket, None)) is None:
            if outcome == messages.SPENT:
                worker.is_spent = True
                self.idle.pop(worker.id, None)
            return
        call.sent_to = None
        if call.spec.items:
            self.on_timed(call, seconds)
        if ticket == worker.timed_ticket:
            worker.round_trip = min(worker.round_trip, max(0.0, self._now() - worker.timed_since - seconds))
        if call.spec.function == worker.last_function:
            worker.pace = seconds if seconds > worker.pace else 0.75 * worker.pace + 0.25 * seconds
        else:
            function = call.spec.function  # a parcel equals no other, and would keep its handles alive
            worker.last_function, worker.pace = function if type(function) is bytes else None, seconds
        if outcome != messages.REQUEUED or call.spec.flags & messages.RANK:  # a rank's gang decides
            call.state = _ENDED
            call.finished(outcome, payload, seconds)
        elif isinstance(call, SetupCall) or _attempts(call).requeued() is not RerunVerdict.RUN_AGAIN:
            _fail(call, requeued_too_often())
        else:
            self._run_again(worker, call)

    def hand_back(self, worker: WorkerQueue, epoch: int, ticket: int, item: int | None) -> None:
        """Requeue the calls sent before `epoch` that come after that item of that ticket. They will not start."""
        worker.epoch = max(worker.epoch, epoch)
        worker.last_function = None
        running = worker.sent.get(ticket)
        if running is not None and item is not None and running.epoch < epoch and item + 1 < running.spec.size:
            running.spec = running.spec._replace(size=item + 1)
            running.shortened(item + 1)
        self._put_back(_recall(worker, lambda call: call.ticket > ticket and call.epoch < epoch))

    def runner_died(
        self, worker: WorkerQueue, epoch: int, ticket: int, item: int, error: Callable[[], Exception], fault: Fault
    ) -> None:
        """Fail or requeue a dead runner's calls. `ticket` is its last started; `setup` must be the new runner's."""
        worker.epoch, worker.last_function, worker.inline = epoch, None, {}
        started = _recall(worker, lambda call: call.ticket <= ticket)
        # A call whose mere arrival kills the runner, by its size, never starts and would be sent for ever.
        worker.deaths_on_arrival = worker.deaths_on_arrival + 1 if worker.sent and not started else 0
        if worker.is_spent:
            worker.is_spent, worker.deaths_on_arrival = False, 0
        if worker.deaths_on_arrival >= MAX_STRIKES:
            first = next(iter(worker.sent))
            started, item = _recall(worker, lambda call: call.ticket == first), 0
        self._put_back(_recall(worker, lambda call: True))
        for call in started:
            self._cut_off(worker, call, error(), fault, item)
        self.fill(worker)

    def inherit(self, worker: WorkerQueue, ticket: int, call: Call) -> None:
        """Note a call that a dead coordinator sent to this worker, which may still answer."""
        call.state, call.sent_to, call.ticket, call.order = _SENT, worker, ticket, next(self._order)
        worker.sent = dict(sorted({**worker.sent, ticket: call}.items()))

    def write_off(self, worker: WorkerQueue, error: Callable[[], Exception]) -> None:
        """Fail or requeue the worker's calls, to which no answer will come."""
        for call in _recall(worker, lambda call: True):
            self._cut_off(worker, call, error(), Fault.NOBODY, -1)

    def pause(self, worker: WorkerQueue) -> None:
        """Stop sending to a worker whose link is gone. Its calls stay put until the cause is known."""
        worker.paused = True
        self.idle.pop(worker.id, None)

    def set_aside(self, worker: WorkerQueue) -> None:
        """Send no more calls to a worker whose link is broken, while it may be dead. It keeps those that it has."""
        worker.is_away = True
        self.idle.pop(worker.id, None)

    def close(self, worker: WorkerQueue, why: str) -> None:
        """Let the worker finish what it runs, and start nothing else."""
        worker.closed = why
        self.idle.pop(worker.id, None)
        self._disown(worker, lambda: WorkerLost(why))
        self.fill(worker)

    def remove(self, worker: WorkerQueue, error: Callable[[], Exception], fault: Fault) -> None:
        self.pause(worker)
        del self.workers[worker.id]
        sent = _recall(worker, lambda call: True)
        for call in sent:
            self._cut_off(worker, call, error(), fault, 0 if len(sent) == 1 and call.spec.size == 1 else -1)
        self._disown(worker, error)
        worker.setup.clear()
        self._release(worker)
        self.review()

    # Sending

    def fill(self, worker: WorkerQueue, *, ahead: bool = True) -> None:
        sent = worker.sent
        if worker.holds and not sent:
            self._release(worker)
        if worker.paused or worker.held_by is not None:
            return
        if worker.closed is not None:
            if not sent:
                worker.drained()
            return
        if worker.is_spent or worker.is_away:
            return
        sending: list[Any] = []
        if worker.setup and not sent:
            self._take(worker, OrderedDict.fromkeys([worker.setup.popleft()]), 1, sending)
        room = worker.room() if ahead and not worker.setup and not sending else 1
        while len(sent) < room and (calls := worker.own or self._oldest_pool(worker)):
            if worker.claim is not None:
                if sent or not (calls := self._ahead_of_claim(worker)):
                    break
                room = 1
            target, is_pool = next(iter(calls)).spec.target, calls is not worker.own
            if is_pool and room > 1:
                room = min(room, len(sent) + worker.portion(calls, len(self.workers)))
            room = self._take(worker, calls, room, sending)
            if is_pool and not calls:
                del self.pools[target]
                room = worker.room() if not sent and ahead else min(room, len(sent) or 1)
        if sending:
            self.idle.pop(worker.id, None)
            if len(sent) == 1:
                worker.timed_ticket, worker.timed_since = worker.last_ticket, self._now()
            worker.send(sending)
        elif not sent and worker.id not in self.idle:
            self.idle[worker.id], worker.idle_since = worker, self._now()
            self.on_idle()

    def _release(self, first: WorkerQueue) -> None:
        held, first.holds = first.holds[1:], []
        for worker in held:
            worker.held_by, ending, worker.on_release = None, worker.on_release, None
            if ending is not None:
                ending()
            self.fill(worker, ahead=False)

    def _take(self, worker: WorkerQueue, calls: Calls, room: int, sending: list[Any]) -> int:
        """Move calls from the queue to the worker. Returns the room, which is less if one could not be held.

        Here and in `answered`, where a call lies implies its state, so the time to check the move is saved.
        """
        sent, epoch = worker.sent, worker.epoch
        patience = _PATIENCE * worker.batch_seconds
        held, previous = len(sent), None
        while calls and held < room:
            call = calls.popitem(False)[0]
            function, arguments, flags, _, timeout, state, _, checkpoint, size, _, alone, _, planned, _, _, needs = (
                call.spec
            )
            if room > 1 and (
                function != worker.last_function
                or alone
                or checkpoint is not None
                or (held + 1) * (len(function) + len(arguments)) > _MAX_HELD_BYTES
            ):
                calls[call] = None
                calls.move_to_end(call, last=False)
                room = 1
                continue
            if not call.starting(worker.id):
                call.state = moved(CALL_MOVES, call.state, _ENDED)
                continue
            worker.last_ticket = ticket = worker.last_ticket + 1
            call.state, call.sent_to, call.ticket, call.epoch = _SENT, worker, ticket, epoch
            sent[ticket] = call
            held += 1
            limit: float | None = patience if planned < patience else planned
            if room == 1 and size == 1:
                limit, worker.solo_ticket = 0, ticket
            elif previous is not None and not flags & messages.BATCH:
                limit = None  # calls that were all taken for quick share one limit
            if needs is not None:
                flags |= messages.HOLDS
            if_new = None if function is previous else function
            sending.append((ticket, epoch, if_new, arguments, flags, timeout, limit, checkpoint, state))
            previous = function
        return room

    def _oldest_pool(self, worker: WorkerQueue) -> Calls | None:
        oldest = None
        for target, calls in self.pools.items():
            if worker.serves(target) and (oldest is None or next(iter(calls)).order < next(iter(oldest)).order):
                oldest = calls if self._is_in_time(worker, calls) else oldest
        return oldest

    def _is_in_time(self, worker: WorkerQueue, calls: Calls) -> bool:
        return worker.share.ends_at == math.inf or self.has_time(worker, next(iter(calls)))

    def _ahead_of_claim(self, worker: WorkerQueue) -> Calls | None:
        return next(filter(worker.may_start, filter(None, (worker.own, self._oldest_pool(worker)))), None)

    # Queueing

    def _enqueue(self, target: Target, calls: Sequence[Call], *, ahead: bool) -> None:
        calls = [one for one in calls if not ((one.spec.flags & _SET_APART or one.spec.needs) and self._set_apart(one))]
        if not calls:
            return
        passed_over = target in self.pools  # no idle worker serves it
        if (queue := self._queue_for(target, calls)) is not None:
            for call in calls:
                call.state, queue[call] = moved(CALL_MOVES, call.state, _QUEUED), None
            if not passed_over:
                self._offer(target, ahead=ahead)

    def _set_apart(self, call: Call) -> bool:
        if not call.spec.flags & messages.GANG:
            return self._reserve(call)
        self.gangs.submit(call)
        return True

    def _reserve(self, call: Call) -> bool:
        """Keep a call that needs a fresh runner for a worker that is getting one, or each that met it would get one."""
        if call.spec.needs is not None:
            self.packing.submit(call)
            return True
        if not call.spec.flags & messages.FRESH or type(call.spec.target) is int:
            return False
        for worker in self.members(call.spec.target):
            if worker.is_setting_up and not worker.own and not worker.paused and not worker.is_away:
                call.state, worker.own[call] = moved(CALL_MOVES, call.state, _QUEUED), None
                return True
        return False

    def _disown(self, worker: WorkerQueue, error: Callable[[], Exception]) -> None:
        while worker.own:
            call = worker.own.popitem(last=False)[0]
            if type(call.spec.target) is int:
                _fail(call, error())
            else:
                self._enqueue(call.spec.target, [call], ahead=False)

    def _queue_for(self, target: Target, calls: Sequence[Call]) -> Calls | None:
        """The target's queue. None if the target is a worker that takes no calls, and then these calls have failed."""
        if type(target) is not int:
            return self.pools.get(target) or self.pools.setdefault(target, OrderedDict())
        if (worker := self.workers.get(target)) is not None and worker.closed is None:
            return worker.own
        for call in calls:
            error = WorkerLost(worker.closed) if worker else self._why_nobody(target)
            _fail(call, error or WorkerLost(f"Worker {target} is gone."))
        return None

    def _offer(self, target: Target, *, ahead: bool = False) -> None:
        if type(target) is int:
            if (pinned := self.workers.get(target)) is not None and pinned.own and not pinned.sent:
                self.fill(pinned, ahead=False)
            return
        while (calls := self.pools.get(target)) is not None:
            willing = (one for one in self.idle.values() if one.serves(target) and one.may_start(calls))
            if (worker := next((one for one in willing if self._is_in_time(one, calls)), None)) is None:
                break
            self.fill(worker, ahead=ahead)
        if target in self.pools and not self._has_prospects(target):
            for call in self.pools.pop(target):
                _fail(call, self._why_nobody(target) or WorkerLost("No worker is left."))

    def _put_back(self, calls: list[Call]) -> None:
        """Put the calls back at the front of their queues."""
        for call in reversed(calls):
            if call.state is _STOPPING:
                _fail(call, _interrupted())
                continue
            call.state = moved(CALL_MOVES, call.state, _QUEUED)
            call.returned()
            if isinstance(call, SetupCall) or self._reserve(call):
                continue
            if (queue := self._queue_for(call.spec.target, [call])) is not None:
                queue[call] = None
                queue.move_to_end(call, last=False)
        for target in {call.spec.target for call in calls if not isinstance(call, SetupCall)}:
            self._offer(target)

    def _cut_off(self, worker: WorkerQueue, call: Call, error: Exception, fault: Fault, item: int) -> None:
        """Fail or rerun a call that was cut off. Maps decide for their own items, and gangs for their ranks."""
        resumable = call.spec.checkpoint is not None and not call.spec.flags & (messages.BATCH | messages.RANK)
        verdict = _attempts(call).cut_off(fault, repeatable=resumable and call.state is _SENT)
        if verdict is RerunVerdict.FAILED or isinstance(call, SetupCall):
            _fail(call, error, fault, item)
        elif verdict is RerunVerdict.REQUEUED_TOO_OFTEN:
            _fail(call, requeued_too_often())
        else:
            if _attempts(call).needs_fresh_runner:
                call.spec = call.spec._replace(flags=call.spec.flags | messages.FRESH, alone=True)
            self._run_again(worker, call, error)

    def _run_again(self, worker: WorkerQueue, call: Call, loss: Exception | None = None) -> None:
        target = call.spec.target
        if type(target) is not str and target is not None and not any(self.members(target)):
            target = worker.group if self._has_prospects(worker.group) else None
            call.spec = call.spec._replace(target=target)
        if loss is not None and type(target) is not int and not self._has_prospects(target):
            _fail(call, loss)
        else:
            self._put_back([call])

    def _has_prospects(self, target: Target) -> bool:
        return any(self.members(target)) or self._why_nobody(target) is None


def _recall(worker: WorkerQueue, chosen: Callable[[Call], bool]) -> list[Call]:
    calls = [call for call in worker.sent.values() if chosen(call)]
    for call in calls:
        del worker.sent[call.ticket]
        call.sent_to = None
    return calls


def _attempts(call: Call) -> Attempts:
    call.attempts = attempts = call.attempts or Attempts()
    return attempts


def _fail(call: Call, error: Exception, fault: Fault = Fault.FINAL, item: int = -1) -> None:
    call.state = moved(CALL_MOVES, call.state, _ENDED)
    call.failed(error, fault, item)


def _interrupted() -> Exception:
    return RemoteError("KeyboardInterrupt", "the call was interrupted before it started", "")
