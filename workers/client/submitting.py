"""Submitting a call. One that has futures among its arguments is held back until they have their values."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from workers.client.base import Client
from workers.client.future import Future, FutureCall, block_on, wait_and_help
from workers.client.options import Duration, time_limit
from workers.client.packing import Inputs, PackedCall, pack_call, pack_result
from workers.client.state import pending_of
from workers.protocol.bundles import with_gaps_filled
from workers.protocol.calls import DRIVER_ID, Call, Fault, Target
from workers.protocol.needs import Need
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.failures import dumps_with_cause
from workers.serialize.streams import Streams
from workers.threads import Once, in_background

T = TypeVar("T")
_NOTE = "It came from a future that is an argument of "


class Dependent(FutureCall):
    def __init__(
        self, client: Client, packed: PackedCall, target: Target, timeout: float | None, inputs: Inputs
    ) -> None:
        super().__init__(client, packed, target, timeout)
        self._client, self._context = client, contextvars.copy_context()
        self._origin = client.origin()
        self.inputs: list[Future[Any]] = inputs
        self._payloads = [future._payload_to_come() for future in inputs]
        self._missing = set(range(len(inputs)))
        self._claim = Once()
        """Whether the call is passed on (True) or ends before that (False). The first to settle it wins."""
        self._left = Once()
        """Settled once the call has been passed on, or has ended."""

    def submit(self) -> None:
        pending_of(self._client).note_held_back(self, True)
        self.future.listen(self._let_go)
        for number, future in enumerate(self.inputs):
            future.listen(functools.partial(self._arrived, number, future))

    def may_cancel(self) -> bool:
        self._claim.settle(False)
        return not self._claim.outcome()[0] or (self._left.done() and super().may_cancel())

    def interrupt(self) -> None:
        """Interrupt the call once it is passed on. The coordinator would ignore word of a call that it lacks."""
        self._left.listen(super().interrupt)

    def wait_for_inputs(self) -> None:
        """Wait for the inputs. The coordinator does not know this call yet, so it is told of each blocker in turn."""
        client = self._client
        if client.my_id == DRIVER_ID and client.serving() is None:  # nobody can be waiting for this thread
            return
        for blocker in self.blockers():
            if isinstance(blocker, Dependent):  # its inputs have ended
                blocker.wait_until_passed_on()
            ended = Once()
            self._left.listen(ended.settle)
            blocker.future.listen(ended.settle)
            self._block_on(blocker, ended)
            if self._left.done():
                break
        self._left.wait()
        if pending_of(client).offered_within(self) is not None:
            self._block_on(self, self.future)

    def run_offered(self) -> None:
        """Run inline the offered calls that this one needs, and then this one."""
        for call in itertools.chain(self.blockers(), [self]):
            if isinstance(call, Dependent) and all(future.done() for future in call.inputs):
                call.wait_until_passed_on()
                if call.future.worker is None and self._client.run_offered(call):
                    call.future.wait()  # a helper thread may be unpickling its result

    def take_away(self) -> Inputs | None:
        """Stop waiting, so that the coordinator can wait instead. Returns the inputs, or None if it had stopped."""
        inputs = self.inputs
        if not self._claim.settle(False):
            return None
        self._let_go()
        return inputs

    def wait_until_passed_on(self) -> None:
        """Wait until the call has been passed on, or has ended without that."""
        self._left.wait()

    def blockers(self) -> Iterator[FutureCall]:
        """The unfinished calls that it needs, each after all that it needs in turn."""
        seen: set[Call] = set()
        path: list[tuple[FutureCall, Iterator[Future[Any]]]] = [(self, iter(self.inputs))]
        while path:
            if (future := next(path[-1][1], None)) is None:
                if (call := path.pop()[0]) is not self:
                    yield call
            elif (needed := future._call) is not None and needed not in seen and future._client is self._client:
                seen.add(needed)
                path.append((needed, iter(needed.inputs if isinstance(needed, Dependent) else ())))

    def first_blocker(self) -> FutureCall | None:
        return next(self.blockers(), None)

    def pass_on(self) -> None:
        self._client.submit(self)
        if (pending := pending_of(self._client)).offered_within(self) is not None:
            self.future.listen(functools.partial(pending.end_offer, self))

    def _block_on(self, call: FutureCall, ended: Once) -> None:
        block_on(self._client, [call], lambda: wait_and_help([call.future], ended.wait), needs_all=True)

    def _arrived(self, number: int, future: Future[Any]) -> None:
        self._missing.discard(number)
        if self._claim.done():
            return
        if future.outcome()[1] is not None:
            in_background(self._fail_like, future)
        elif not self._missing:
            in_background(self._release)

    def _release(self) -> None:
        inputs, payloads = self.inputs, self._payloads
        if any(future.outcome()[1] is not None for future in inputs) or self._claim.done():
            return
        try:  # before the claim, as pickling may take long and the call can be cancelled until then
            arguments = with_gaps_filled(
                self.spec.arguments, list(map(self._payload_of, inputs, payloads)), self._origin
            )
        except Exception as error:
            if self._claim.settle(False):
                self.failed(error, Fault.FINAL, -1)
            return
        if not self._claim.settle(True):
            return
        try:
            self.spec = self.spec._replace(arguments=arguments)
            self._context.run(self.pass_on)
        except Exception as error:
            self.failed(error, Fault.FINAL, -1)
        finally:
            self._let_go()

    def _payload_of(self, future: Future[Any], as_it_came: Once) -> Payload:
        payload: Payload | None = as_it_came.outcome()[0] if as_it_came.done() else None
        return pack_result(self._client, future, payload)

    def _fail_like(self, future: Future[Any]) -> None:
        if future.cancelled():
            self.future.cancel()
        elif self._claim.settle(False):
            self.failed(_passed_on(future.outcome()[1], self.spec.name), Fault.FINAL, -1)

    def _let_go(self) -> None:
        self._claim.settle(False)
        self.inputs, self._payloads = [], []  # or the last of a chain would hold every value before it
        pending_of(self._client).note_held_back(self, False)
        self._left.settle()


def _passed_on(error: Any, name: str) -> Any:
    """A copy of an input's error, so that the added note and traceback do not show on the original."""
    with contextlib.suppress(Exception):
        if type(copy := pickling.loads(dumps_with_cause(error))) is type(error):
            if not any(str(note).startswith(_NOTE) for note in getattr(copy, "__notes__", ())):
                vars(copy).setdefault("__notes__", []).append(f"{_NOTE}{name}, which therefore did not run.")
            return copy
    return error


def call_for(
    client: Client,
    packed: PackedCall,
    target: Target,
    timeout: float | None,
    inputs: Inputs,
    awaited: bool = False,
    needs: Need | None = None,
) -> FutureCall:
    """Make the call. One that waits for futures is never `awaited`: a helper thread passes it on, not its caller."""
    call = (
        Dependent(client, packed, target, timeout, inputs)
        if inputs
        else FutureCall(client, packed, target, timeout, awaited)
    )
    if needs is not None:
        call.spec = call.spec._replace(needs=needs)
    return call


def submit(
    client: Client,
    target: Target,
    f: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    timeout: Duration | None = None,
    needs: Need | None = None,
) -> Future[T]:
    inputs: Inputs = []
    packed = pack_call(client, f, args, kwargs, streams=Streams(f, copies_maps=True), inputs=inputs)
    call = call_for(client, packed, target, None if timeout is None else time_limit(timeout), inputs, False, needs)
    call.submit()
    return call.future
