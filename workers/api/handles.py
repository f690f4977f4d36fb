"""Handles: small stand-ins for values that should not travel with every call."""

import copy
import re
import socket
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

from workers.api.needs import Needs
from workers.api.where import Where, resolve_call
from workers.client import host_copy, transfers
from workers.client.base import Client, current
from workers.client.holders import Holder
from workers.client.options import Duration, time_limit, with_hints
from workers.client.packing import Inputs, error_of, pack_call, pack_value, pack_wrapped, unpack_value
from workers.client.state import pending_of, values_of
from workers.client.submitting import Dependent
from workers.errors import WorkersError
from workers.observe import reports
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID, Call, CallSpec, Fault
from workers.protocol.codec import pack
from workers.protocol.parcel import Parcel, Payload, Ref, private_copy
from workers.serialize import generators, pickling
from workers.serialize.failures import dumps_with_cause
from workers.serialize.sizes import rough_size
from workers.serialize.streams import Streams, add_resident, global_fingerprints, set_apart
from workers.threads import on_main_thread
from workers.worker import file_reads
from workers.worker.running import Inline, Packed, current_call, successor_of

T = TypeVar("T")
_MISSING = object()
_MAY_HAVE_GENERATORS = re.compile(rb"random|Generator")
"""A quick test of whether a pickle may hold random generators."""


class Handle(Holder, Generic[T]):
    """Stands for a value. It can be passed to any process, and the value is freed when its last holder drops it.

    If a handle is a global of the script, the workers that used it hold it too. They drop it once the script has
    dropped it and they are idle. A handle inside a global list or dict stays until a later call brings a new value for
    that global.

    A handle ends with its cluster, so it cannot be saved to a file. To pass one to a later script, use a named
    cluster's `saved`.
    """

    def get(self) -> T:
        """The value, fetched or built if this process does not have it yet.

        Raises:
            WorkerLost: the value was kept on a worker whose runner was lost or removed.
            Exception: whatever the factory, or the call that was to make it, raised.
        """
        client = self._client
        value = values_of(client).find(self._ref.key, _MISSING)
        return cast(T, self._obtain(client) if value is _MISSING else value)

    def _obtain(self, client: Client) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Handle {self._ref.key}>"


class _Shared(Handle[T]):
    def _obtain(self, client: Client) -> Any:
        with vars(self._ref).setdefault("opening", threading.RLock()):  # once, even if threads race for it
            return values_of(client).get(self._ref.key, lambda: self._open(client))

    def _stands_for(self) -> Any:
        """The value behind the handle, for a store, which must tell one value from another."""
        return pickling.loads(self._client.ask(requests.Fetch(self._ref)))

    def _open(self, client: Client) -> Any:
        payload, _ = host_copy.fetch(client, self._ref, _tell_of_own_copy)
        if isinstance(payload, Parcel):
            payload = Parcel([part.toreadonly() for part in payload.parts], payload.refs)
        value = unpack_value("The shared value", payload)
        if _MAY_HAVE_GENERATORS.search(payload if isinstance(payload, bytes) else payload.parts[0]):
            for at, generator in enumerate(pickling.generators_in(value)):
                add_resident(f"{self._ref.key} {at}", generator)
        return value


def _tell_of_own_copy(error: OSError) -> None:
    reports.notice(
        "host copy",
        f"the workers on {socket.gethostname()} cannot map one copy of a shared value ({error}), so each holds"
        " its own. Allow for that in their memory.",
    )


class _PerWorker(_Shared[T]):
    def _open(self, client: Client) -> Any:
        factory, args, kwargs = unpack_value("The factory", private_copy(host_copy.fetch(client, self._ref)[0]))
        if pickling.namespace is not None:
            pickling.namespace.call_lasts = True
        value = factory(*args, **kwargs)
        if client.my_id != DRIVER_ID and (generator := generators.behind(value)) is not None:
            set_apart([generator], global_fingerprints(), client.my_id)
        return value


class _Kept(Handle[T]):
    def get(self) -> T:
        if not file_reads.is_traced():
            return super().get()
        try:
            value = super().get()
        except Exception:  # the item may catch it
            file_reads.receiver()(self._makers_reads())
            raise
        if "reads" not in (known := vars(self._ref)):
            known["reads"] = self._makers_reads()
        if known["reads"] is None or known["reads"]:
            file_reads.receiver()(known["reads"])
            file_reads.gather()  # or a loop of these would pile them up
        return value

    def _makers_reads(self) -> Any:
        """The files that the value was made from, on which a stored item depends too."""
        try:
            return self._client.ask(requests.ReadsOfKept(self._ref, ()))
        except WorkersError:  # as in a forked child, which may have the value all the same
            return None

    def _obtain(self, client: Client) -> Any:
        kind, detail = self._fetch(client)
        if kind == "run":
            _Borrowed(self._ref, CallSpec._make(detail)).run()
            kind, detail = self._fetch(client)
        if kind == "failed":
            raise error_of(*detail)
        if kind == "offered":
            kind, detail = "value", transfers.take_kept(client, self._ref, *detail)
        if kind == "moved":  # the coordinator may be in this process, and gives every reader the same buffers
            kind, detail = "value", private_copy(detail)
        if kind == "value":
            return unpack_value("The kept value", detail)
        return values_of(client).kept(self._ref.key, client.my_id)

    def _stands_for(self) -> Any:
        return self.get()

    def _fetch(self, client: Client) -> Any:
        def undo(answer: tuple[str, Any]) -> None:
            if answer[0] == "run":
                _Borrowed(self._ref, CallSpec._make(answer[1])).interrupted()
            elif answer[0] == "offered":
                transfers.decline(client, answer[1][0])

        if (maker := pending_of(client).maker_of(self._ref.key)) is not None:
            maker.wait_for_inputs()  # this thread may have to run one of them
        return client.ask(requests.FetchKept(self._ref, on_main_thread(), client.serving()), undo)


class _Borrowed(Call):
    """The call that makes a kept value, which the coordinator has handed to this worker to run inline."""

    def __init__(self, ref: Ref, spec: CallSpec) -> None:
        super().__init__(spec)
        self._ref, self._client = ref, cast(Client, ref.client)

    def place(self) -> None:
        if file_reads.is_traced():
            self.spec = file_reads.traced(self)
        request = requests.MakeKept(self._ref, self.spec)
        if self._client.ask(request, undo=lambda lent: self.interrupted() if lent else None):
            self.run()

    def run(self) -> None:
        outer = current_call()
        assert outer is not None
        try:
            Inline(outer.place, outer.namespace).run(self, self._client.my_id)
        except BaseException:
            self.interrupted()  # only the first word counts
            raise

    def interrupted(self) -> None:
        error = WorkersError(
            f"The call of remote_keep ran inside another on worker {self._client.my_id}, which was stopped."
        )
        self.failed(error, Fault.FINAL, 0)

    def has_read(self, reads: Sequence[Any] | None) -> None:
        self._client.ask(requests.ReadsOfKept(self._ref, reads))

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._client.tell(requests.SettleKept(self._ref, outcome, payload))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self.finished(messages.FAILED, pickling.dumps(error), 0)


class _KeptLater(Dependent):
    """The call that makes a kept value, while it waits for futures."""

    def make(self, ref: Ref) -> None:
        self._ref = ref
        pending_of(self._client).note_maker(ref.key, self)
        self.future.listen(self._ended)  # first, so that the coordinator is told before anyone here goes on
        self.submit()

    def pass_on(self) -> None:
        _Borrowed(self._ref, self.spec).place()
        self.future._call = None
        self.future.settle()

    def _ended(self) -> None:
        """Tell the coordinator if the call has failed. Only a helper thread ends this call, so this may pickle."""
        if (error := self.future.outcome()[1]) is not None:
            self._client.tell(requests.SettleKept(self._ref, messages.FAILED, dumps_with_cause(error)))
        pending_of(self._client).note_maker(self._ref.key, None)


def share(value: T) -> Handle[T]:
    """A handle to a snapshot of `value`, which each worker fetches at most once, when it first calls `get`.

    Large arrays in it are read-only, and on Linux all workers of a host map one copy.

    Raises:
        pickle.PicklingError: `value` cannot be pickled.

    Memory:
        - Contiguous NumPy arrays over 16 KiB are read-only. On Linux, if they total 1 MiB or more, one worker on each
          host fetches the value and the others map its copy. That copy is anonymous memory, so there is no file to
          clean up.
        - Other data, such as lists, `bytes` and arrays with gaps, is loaded once for each worker. So are arrays on
          other systems, in separate containers or under a low `ulimit -f`.
        - A mapped copy takes two open files in each worker. Such copies get half of a worker's limit, and those of 64
          MiB or more another quarter. Beyond the hard limit, each worker holds its own copy.
        - The driver holds the snapshot in addition to your original.
    """
    return share_in(current(), value)


def share_in(client: Client, value: T) -> Handle[T]:
    ref, found = _shared(client, "The shared value", value)
    ref.generators = [(f"{ref.key} {at}", copy.deepcopy(one)) for at, one in enumerate(found)]
    return _Shared._first(ref)


def _shared(client: Client, what: str, value: object) -> tuple[Ref, Sequence[Any]]:
    """Share the value. Returns its ref, and the random generators in it."""
    ref = client.ask(requests.Share(pack_value(client, what, value, streams := Streams(None))))
    ref.code = tuple(streams.code.values())
    return ref, streams.met


def per_worker(factory: Callable[..., T], /, *args: Any, **kwargs: Any) -> Handle[T]:
    """A handle whose `get` calls `factory(*args, **kwargs)` once in each process, and then returns that object.

    Raises:
        pickle.PicklingError: the factory or its arguments cannot be pickled. Its result need not be picklable.

    If the factory raised, the next `get` calls it again.
    """
    pack_call(client := current(), factory, (), {}, streams=Streams(None))  # for its clearer errors
    return _PerWorker._first(_shared(client, "An argument of the factory", (factory, args, kwargs))[0])


@with_hints
def remote_keep(
    f: Callable[..., T], where: Where | Needs, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> Handle[T]:
    """Like `remote_call`, but the result stays on its worker. Returns a handle at once.

    `get` waits for the call and raises its errors. On that worker it gives the object itself; elsewhere, a fresh copy.

    Raises:
        pickle.PicklingError: `f` or an argument cannot be sent. The result need not be picklable.

    When `scale` or `adapt` gives the worker back, the value moves to the driver, and every `get` then gives a fresh
    copy. If the worker is lost or removed, or its runner is replaced, `get` raises WorkerLost.

    A worker that needs the value while its call is still queued runs that call inline, if it is in the call's pool.
    """
    client, target, needs = resolve_call(where)
    timeout = time_limit(timeout)
    ref = client.ask(requests.Keep())
    inputs: Inputs = []
    packed = pack_wrapped(client, _keep, f, args, kwargs, ref, streams=(streams := Streams(f)), inputs=inputs)
    ref.code = tuple(streams.code.values())
    function, arguments, flags, state, name = packed
    client.keep_state(ref.key, state)
    client.leave_on_workers(streams)
    if inputs:
        later = _KeptLater(client, packed, target, timeout, inputs)
        later.spec = later.spec._replace(needs=needs)
        later.make(ref)
    else:
        _Borrowed(
            ref, CallSpec(function, arguments, flags, target, timeout, state.number, name=name, needs=needs)
        ).place()
    return _Kept._first(ref)


def _keep(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], ref: Ref) -> Packed:
    """Call `f` and keep its value.

    Returns the value's size, in a form that the coordinator reads without unpickling.
    """
    if (namespace := pickling.namespace) is not None:
        namespace.keep_call()
    if (call := current_call()) is not None:
        call.functions.clear()  # the value may hold their globals, which no later call is to share
    values_of(ref.client).keep(ref.key, value := f(*args, **kwargs))
    return Packed(pack(min(rough_size(value), sys.maxsize)))


def _checkpoint_keep(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ref: Ref) -> object:
    """Passes a warning on to `f`'s own `checkpoint` method, and keeps the result of what that names instead."""
    call = successor_of(f, args, kwargs)
    return call and types.SimpleNamespace(function=_keep, args=(*call, ref), kwargs={})


vars(_keep)["checkpoint"] = _checkpoint_keep
