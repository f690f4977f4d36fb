"""An inherited worker's first messages, among which are some that were meant for the coordinator that died.

1. Its supervisor sends again all that the dead one had not acknowledged. Only answers and output still count.
2. It says ADOPTED. Then either it hands back the calls that have not started, or it reports a runner to set up.
3. The runner is sent a probe, which it skips. By then it has answered all that it ever will of the earlier calls.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workers.coordinator.core.placement import Placement
from workers.coordinator.core.workers import Worker
from workers.errors import WorkerLost
from workers.protocol import messages, requests
from workers.protocol.calls import Call, CallSpec, Fault
from workers.protocol.frames import CALLS, CONTROL

_STALE = (messages.HANDBACK, messages.RUNNER_DIED, messages.DRAINING)
"""The supervisor says these again if they still hold."""
_NO_EPOCH = -1


def first_number(generation: int) -> int:
    """Of a coordinator's tickets, keys and requests. It is above all that those before it have used."""
    return generation << 36


class _Probe(Call):
    """It stands last among the worker's calls, so that no other is sent."""

    def starting(self, worker: int) -> bool:
        return False

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        pass


class Handover:
    def __init__(
        self, worker: Worker, placement: Placement, generation: int, tell_runner: Callable[[requests.Request], None]
    ) -> None:
        self._worker, self._placement, self._generation, self._tell_runner = worker, placement, generation, tell_runner
        self._is_adopted = self._has_probed = self._has_caught_up = False
        self._probe = _Probe(CallSpec(b"", b"", messages.CHORE, worker.id, alone=True))
        worker.queue.last_ticket = first_number(generation)
        placement.inherit(worker.queue, worker.queue.last_ticket, self._probe)
        self._probe.epoch = sys.maxsize  # no hand-back takes it

    @property
    def is_over(self) -> bool:
        return self._has_caught_up and self._probe.sent_to is None

    def sift(self, batches: list[tuple[int, Sequence[Any]]]) -> Iterator[tuple[int, Sequence[Any]]]:
        """Gives the messages that are to be dealt with as usual. Deal with each before taking the next."""
        for lane, batch in batches:
            counts = self._from_supervisor if lane == CONTROL else self._answer if lane == CALLS else self._from_runner
            yield from ((lane, [message]) for message in batch if counts(*message))

    def _from_supervisor(self, kind: int, *details: Any) -> bool:
        if kind == messages.ADOPTED and details[0] == self._generation:
            self._is_adopted, self._worker.pid = True, details[1]
        elif not self._is_adopted:
            return kind not in _STALE
        elif kind == messages.RUNNER_DIED:
            self._has_probed = self._has_caught_up = True
        elif kind == messages.HANDBACK and not self._has_probed:
            self._send_probe(running=details[1])
        return True

    def _send_probe(self, running: int) -> None:
        self._has_probed = True
        if running not in self._worker.queue.sent:  # it is a call of a client, and they have all gone
            self._worker.line.command(messages.INTERRUPT, running)
        self._tell_runner(requests.TakenOver(self._generation))
        self._worker.queue.send([(self._probe.ticket, _NO_EPOCH, b"", b"", messages.CHORE, None, 0, None, 0)])

    def _answer(self, ticket: int, outcome: int, payload: Any, *_: Any) -> bool:
        if ticket == self._probe.ticket:
            self._worker.queue.epoch = max(self._worker.queue.epoch, payload)
            text = f"The answer of {self._worker} was lost with the cluster's coordinator."
            self._placement.write_off(self._worker.queue, lambda: WorkerLost(text))
            return False
        if outcome == messages.SKIPPED:
            return ticket > self._probe.ticket
        return outcome != messages.SPENT or self._is_adopted

    def _from_runner(self, kind: int, *details: Any) -> bool:
        if self._has_caught_up:
            return True
        if kind == messages.ASK and type(request := requests.rebuild(*details[1:])) is requests.CaughtUp:
            self._has_caught_up = request.generation == self._generation
        return False
