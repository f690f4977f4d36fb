"""A call that one side made and the other has: events carry what happens to it, and errors pass on unopened."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from workers.protocol import requests
from workers.protocol.calls import Call, CallSpec, Fault
from workers.protocol.parcel import Payload


class PickledError(Exception):
    """A client's error, on its way through the coordinator."""

    def __init__(self, payload: Payload) -> None:
        self.payload = payload


def pickled(error: BaseException) -> Payload:
    """The payload for one of the library's own errors, or a manager's."""
    if isinstance(error, PickledError):
        return error.payload
    try:
        return pickle.dumps(error)
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))


class RelayedCall(Call):
    """Stands for the other side's call with this key, and tells it all that happens."""

    def __init__(self, key: int, spec: CallSpec, tell: Callable[[requests.CallEvent], object]) -> None:
        super().__init__(spec)
        self.key, self.listeners = key, [tell]

    def starting(self, worker: int) -> bool:
        self._tell(requests.CallStarted(self.key, worker))
        return True

    def returned(self) -> None:
        self._tell(requests.CallReturned(self.key))

    def printed(self, data: bytes) -> None:
        self._tell(requests.CallPrinted(self.key, data))

    def shortened(self, keep: int) -> None:
        self._tell(requests.CallShortened(self.key, keep))

    def saved(self, item: int, checkpoint: Payload) -> None:
        super().saved(item, checkpoint)
        self._tell(requests.CallSaved(self.key, item, checkpoint))

    def has_read(self, reads: Sequence[Any] | None) -> None:
        self._tell(requests.CallRead(self.key, reads))

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._tell(requests.CallFinished(self.key, outcome, payload, seconds))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._tell(requests.CallFailed(self.key, pickled(error), int(fault), item))

    def _tell(self, event: requests.CallEvent) -> None:
        for listener in self.listeners:
            listener(event)


def deliver(event: requests.CallEvent, calls: dict[int, Call], open_error: Callable[[Payload], Exception]) -> None:
    """Pass an event to the call that it is about. A call that has ended leaves `calls`."""
    if (call := calls.pop(event.key, None) if is_last(event) else calls.get(event.key)) is None:
        return
    match event:
        case requests.CallFinished(_, outcome, payload, seconds):
            call.finished(outcome, payload, seconds)
        case requests.CallStarted(_, worker):
            call.starting(worker)
        case requests.CallReturned():
            call.returned()
        case requests.CallPrinted(_, data):
            call.printed(data)
        case requests.CallShortened(_, keep):
            call.shortened(keep)
        case requests.CallSaved(_, item, checkpoint):
            call.saved(item, checkpoint)
        case requests.CallRead(_, reads):
            call.has_read(reads)
        case requests.CallFailed(_, error, fault, item):
            if Fault(fault).hides_reads:
                call.has_read(None)
            call.failed(open_error(error), Fault(fault), item)


def is_last(event: requests.CallEvent) -> bool:
    return isinstance(event, requests.CallFinished | requests.CallFailed)
