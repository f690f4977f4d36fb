"""One run of a gang: its ranks' calls, their meetings and checkpoints, and which of their endings came first."""

import enum
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workers.coordinator.core.outside import Outside
from workers.coordinator.core.workers import Worker
from workers.protocol import messages
from workers.protocol.calls import Call, CallState, Fault
from workers.protocol.parcel import Parcel, Payload

_TIME_TO_SAVE = 5.0
"""Seconds for the other ranks to save after one rank's Requeue, as they may have been warned too."""
_TIME_FOR_THE_CAUSE = 2.0
"""Seconds to wait for the cause of a broken connection: the rank that broke it may still be cleaning up."""
_TIME_TO_UNWIND = 1.0
"""Seconds before interrupting a rank that has reported its own error, which an interrupt would hide."""
_BEFORE_THE_KILL = 4.0
"""A runner that dies this soon after the interrupt was not killed for ignoring it."""


class Blame(enum.IntEnum):
    """Why a rank ended, the likeliest cause of the gang's failure first. Among equals, the first one heard of wins."""

    WORKER_LOST = enum.auto()
    """The rank's worker was lost. This is heard of late, once the manager has said why."""
    OWN_ERROR = enum.auto()
    """The rank raised, crashed or timed out."""
    LOST_A_PEER = enum.auto()
    WAS_STOPPED = enum.auto()


class Trouble(NamedTuple):
    blame: Blame
    rank: int
    outcome: int
    detail: Payload | Exception
    fault: Fault = Fault.FINAL


class Checkpoints:
    """The checkpoints of a gang's ranks, over all its runs."""

    def __init__(self, size: int) -> None:
        self._saved: list[deque[tuple[int, Payload]]] = [deque(maxlen=2) for _ in range(size)]
        """Each rank's last two checkpoints, numbered, as one rank may be a round ahead of another."""
        self.last: Payload | None = None
        self._common: Payload | None = None
        """The latest checkpoint that is known to be for all ranks."""
        self.for_next_run: list[Payload | None] = [None] * size

    def save(self, rank: int, checkpoint: Payload) -> None:
        own = self._saved[rank]
        own.append((own[-1][0] + 1 if own else 1, checkpoint))
        self.last = checkpoint

    def end_run(self, *, was_cut_off: bool) -> None:
        """Choose what each rank resumes from: its own of the last round that all finished, or one that is for all."""
        if all(self._saved):
            finished = min(own[-1][0] for own in self._saved)
            chosen = [dict(own).get(finished, own[-1][1]) for own in self._saved]
            self._saved = [deque([(0, checkpoint)], maxlen=2) for checkpoint in chosen]
            self.for_next_run = list(chosen)
            return
        if (savers := [dict(own) for own in self._saved if own]) and self._save_for_all(savers, was_cut_off):
            self._common = self.last
        for own in self._saved:  # their rounds count afresh
            own.clear()
        self.for_next_run = [self._common] * len(self._saved)

    def _save_for_all(self, savers: list[dict[int, Payload]], was_cut_off: bool) -> bool:
        """Whether the other ranks never save. They may only have been stopped before their first checkpoint."""
        finished = min(map(max, savers))
        first, *others = (saved.get(finished) for saved in savers)
        if not all(_is_equal(first, other) for other in others):  # these ranks have states of their own
            return False
        if self._common is not None or max(map(max, savers)) > 1:  # ranks in step are never two rounds apart
            return True
        return len(savers) == 1 and not was_cut_off


def _is_equal(first: Payload | None, second: Payload | None) -> bool:
    if isinstance(first, Parcel) and isinstance(second, Parcel):
        return (list(first.parts), list(first.refs)) == (list(second.parts), list(second.refs))
    return first is not None and first == second


class Rank(Call):
    def __init__(self, run: "GangRun", number: int, worker: Worker, checkpoint: Payload | None) -> None:
        spec = run.call.spec
        flags = spec.flags & ~messages.GANG | messages.RANK
        super().__init__(spec._replace(flags=flags, target=worker.id, checkpoint=checkpoint, alone=True))
        self.run, self.number, self.worker, self.caller = run, number, worker, run.call.caller

    def printed(self, data: bytes) -> None:
        self.run.call.printed(data)

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.run.checkpoints.save(self.number, checkpoint)
        self.run.made_progress = True

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        if outcome <= messages.VALUE:
            self.run.results[self.number] = payload
        else:
            self.run.raised(self, outcome, payload, lost_a_peer=False)
        self.run.rank_ended()

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        never_started = fault is Fault.FINAL and self.worker.is_leaving
        self.run.cut_off(self, error, Fault.NOBODY if never_started else fault)
        self.run.rank_ended()


class GangRun:
    def __init__(
        self,
        outside: Outside,
        call: Call,
        workers: Sequence[Worker],
        checkpoints: Checkpoints,
        interrupt: Callable[[Call], None],
        is_debugged: Callable[[int], bool],
        ended: Callable[["GangRun"], None],
    ) -> None:
        self._outside, self._interrupt, self._ended = outside, interrupt, ended
        self._is_debugged = is_debugged
        self.call, self.checkpoints, self.began = call, checkpoints, outside.now()
        starts = zip(workers, checkpoints.for_next_run, strict=True)
        self.ranks = [Rank(self, number, *start) for number, start in enumerate(starts)]
        self.results: dict[int, Payload] = {}
        self.made_progress = False
        self._running = len(workers)
        self._troubles: dict[int, Trouble] = {}
        self._stopped_at: float | None = None
        self._meeting: dict[int, tuple[Any, Callable[[tuple[int, list[Any]]], None]]] = {}

    @property
    def cause(self) -> Trouble | None:
        return min(self._troubles.values(), key=lambda trouble: trouble.blame, default=None)

    def meet(self, rank: Rank, value: Any, answer: Callable[[tuple[int, list[Any]]], None]) -> None:
        self._meeting[rank.number] = value, answer
        if len(self._meeting) == len(self.ranks):
            present, self._meeting = sorted(self._meeting.items()), {}
            values = [value for _, (value, _) in present]
            for number, (_, tell) in present:
                tell((number, values))

    def raised(self, rank: Rank, outcome: int, payload: Payload, *, lost_a_peer: bool) -> None:
        if (first_word := self._troubles.get(rank.number)) is not None:
            if first_word.outcome == outcome:  # the same error, now with the runner's advice
                self._troubles[rank.number] = first_word._replace(detail=payload)
            return
        blame = Blame.LOST_A_PEER if lost_a_peer else Blame.OWN_ERROR
        blame = blame if self._stopped_at is None else Blame.WAS_STOPPED
        self._troubles[rank.number] = Trouble(blame, rank.number, outcome, payload)
        delay = _TIME_TO_SAVE if outcome == messages.REQUEUED else _TIME_FOR_THE_CAUSE if lost_a_peer else 0
        self._outside.later(delay, self.stop)

    def cut_off(self, rank: Rank, error: Exception, fault: Fault) -> None:
        is_late = self._stopped_at is not None and self._outside.now() > self._stopped_at + _BEFORE_THE_KILL
        if not rank.worker.is_connected:
            blame = Blame.WORKER_LOST
        else:
            blame = Blame.WAS_STOPPED if is_late or fault is Fault.FINAL else Blame.OWN_ERROR
        if rank.number not in self._troubles or blame < self._troubles[rank.number].blame:
            self._troubles[rank.number] = Trouble(blame, rank.number, messages.FAILED, error, fault)
        self._outside.later(0, self.stop)

    def stop(self) -> None:
        if self._stopped_at is None:
            self._stopped_at = self._outside.now()
            for rank in self.ranks:
                if rank.number in self._troubles:
                    self._outside.later(_TIME_TO_UNWIND, functools.partial(self._stop_unwinding, rank))
                elif rank.state is not CallState.ENDED:
                    self._interrupt(rank)

    def _stop_unwinding(self, rank: Rank) -> None:
        if rank.state is CallState.ENDED:
            return
        if self._is_debugged(rank.worker.id) and self.call.state is not CallState.STOPPING:
            self._outside.later(_TIME_TO_UNWIND, functools.partial(self._stop_unwinding, rank))
        else:
            self._interrupt(rank)

    def rank_ended(self) -> None:
        self._running -= 1
        if not self._running:
            endings = {trouble.outcome for trouble in self._troubles.values()}
            self.checkpoints.end_run(was_cut_off=endings != {messages.REQUEUED})
            # A checkpoint that is dropped is no progress, or a crash just after it would be repeated again and again.
            self.made_progress &= self.checkpoints.for_next_run[0] is not None
            self._ended(self)
            self.ranks = []  # they and this hold each other, and with that the call's arguments
