"""`cluster.saved`: futures, handles and channels by name."""

import contextlib
import os
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from workers.client.base import WITH_THE_CLUSTER, Client, Reply
from workers.client.future import Future
from workers.client.holders import Holder
from workers.client.options import checked_name
from workers.client.packing import Inputs, pack_call, pack_value, unpack_outcome, unpack_value
from workers.client.state import pending_of
from workers.client.submitting import Dependent
from workers.driver.driver import Driver
from workers.errors import WorkersError
from workers.maps.job import BaseJob
from workers.named.map_job import NamedJob, Reading
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID, CallSpec, Fault
from workers.protocol.named import HIDDEN, name_of_a_map
from workers.protocol.parcel import private_copy
from workers.serialize.streams import Streams
from workers.snapshot.taking.sources import may_pass_files
from workers.threads import in_background

# Saving a future in a named cluster. A call that still waits for others then waits in the coordinator.


def save(client: Client, name: str, future: Future[Any]) -> int:
    """Save a future under a name, and return the entry's token. Waits for what only this process can wait for."""
    call, token = future._call, None
    if future._saved_as is not None and not future.done():
        token = client.ask(requests.SaveStage(name, CallSpec(b"", b""), [future._saved_as]))
    elif isinstance(call, Dependent) and _can_wait_there(client, [future]):
        token = _save_waiting(client, name, call)
    if token is None and call is not None:
        if isinstance(call, Dependent):
            call.wait_until_passed_on()
        client.keep_state(WITH_THE_CLUSTER, call.script_state)
        token = client.ask(requests.SaveCall(name, client.key_of(call)))
    if token is None:  # the coordinator does not have its call: it has ended, or runs in this process
        outcome, result = (
            (messages.FAILED, error) if (error := future.exception()) else (messages.VALUE, future.result())
        )
        token = client.ask(requests.SaveOutcome(name, outcome, pack_value(client, "The result", result), future.worker))
    return int(token)


def hidden_call(client: Client, f: Callable[..., Any], args: tuple[Any, ...]) -> str | None:
    """Has the coordinator make this call once the futures in `args` have ended. Returns its name, if it can."""
    inputs: Inputs = []
    streams = Streams(f, outlives_script=True)
    function, arguments, flags, state, shown = pack_call(client, f, args, {}, streams=streams, inputs=inputs)
    if not _can_wait_there(client, inputs):
        return None
    spec, names = CallSpec(function, arguments, flags, None, None, state.number, name=shown), _names_of(client, inputs)
    client.keep_state(WITH_THE_CLUSTER, state)
    client.ask(requests.SaveStage(name := _hidden_name(), spec, names))
    return name


def follow_saved(client: Client, future: Future[Any], name: str, token: int) -> None:
    """Have `future` end as the saved call does."""

    def settle() -> None:
        try:
            outcome, payload, future.worker, timeout = reply.result()
            future.settle(unpack_outcome(outcome, payload, future.worker, timeout))
        except Exception as error:
            future.settle(error=error)

    future._client, future._call, future._saved_as = client, None, (name, token)
    future.set_running_or_notify_cancel()
    client.send(reply := Reply(), requests.AwaitSaved(name))
    reply.listen(lambda: in_background(settle))


def _can_wait_there(client: Client, futures: Sequence[Future[Any]]) -> bool:
    if may_pass_files():  # files go from one stage to the next by way of the script
        return False
    seen = set(map(id, waiting := list(futures)))
    for future in waiting:
        call, is_ours = future._call, getattr(future, "_client", None) is client
        if is_ours and future._saved_as is not None:
            continue
        if not client.outlives_its_client or isinstance(future, BaseJob):
            return False
        if not future.done():
            is_plain = call is not None and call.spec.target != DRIVER_ID and not call.spec.flags & messages.GANG
            if not (is_ours and is_plain and client.has_had_workers):
                return False
            more = [one for one in (call.inputs if isinstance(call, Dependent) else ()) if id(one) not in seen]
            waiting += more
            seen.update(map(id, more))
    return True


def _save_waiting(client: Client, name: str, call: Dependent) -> int | None:
    """Save a call that waits for others, and those too. Returns its token, or None if it has stopped waiting."""
    for earlier in call.blockers():  # in this order, a long chain needs no deep recursion
        if isinstance(earlier, Dependent) and earlier.future._saved_as is None:
            _save_one(client, _hidden_name(), earlier)
    return _save_one(client, name, call)


def _save_one(client: Client, name: str, call: Dependent) -> int | None:
    if (inputs := call.take_away()) is None:
        return None
    try:
        names = _names_of(client, inputs)
        client.keep_state(WITH_THE_CLUSTER, call.script_state)
        token: int = client.ask(requests.SaveStage(name, call.spec, names))
    except BaseException as error:
        call.failed(error, Fault.FINAL, -1)  # type: ignore[arg-type]
        raise
    follow_saved(client, call.future, name, token)
    return token


def _names_of(client: Client, futures: Sequence[Future[Any]]) -> list[tuple[str, Any]]:
    """The futures' names in `cluster.saved`, each with its token. Those that have none are saved under a hidden one."""
    found: list[tuple[str, Any]] = []
    for future in futures:
        if future._saved_as is not None and (isinstance(future, BaseJob) or not future.done()):
            found.append(future._saved_as)
        else:
            found.append((name := _hidden_name(), save(client, name, future)))
    return found


def _hidden_name() -> str:
    return HIDDEN + os.urandom(8).hex()


# The mapping


class Saved(MutableMapping[str, Any]):
    """Futures, handles and channels by name, which outlive their client.

    A named map is listed as its job; `del` frees an entry.
    Raises:
        TypeError: the value is not a future, a handle or a channel.
        WorkersError: it belongs to another cluster, the name is a map's, or the cluster's disk is full.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._here: dict[str, Any] = {}
        """The entries of a cluster that ends with this process, which can stay here as they are."""

    def __setitem__(self, name: str, value: Any) -> None:
        name, driver = checked_name(name), self._driver
        if not isinstance(value, Future | Holder):
            raise TypeError(f"cluster.saved takes a future, a handle or a channel, such as share(value), not {value!r}")
        if getattr(value, "_client", driver) is not driver:
            raise WorkersError("A future, handle or channel can be saved only through the client that has it.")
        if not driver.outlives_its_client:
            if driver.ask(requests.SavedNames(name)):  # the coordinator has only the maps
                raise name_of_a_map(name)
            self._here[name] = value
        elif isinstance(value, Holder):
            if (maker := pending_of(driver).maker_of(value._ref.key)) is not None:
                maker.wait_until_passed_on()  # until then it would be lost with this process
            driver.ask(requests.SaveHandle(name, pack_value(driver, "The handle", value)))
        else:
            save(driver, name, value)

    def __getitem__(self, name: str) -> Any:
        if name in self._here or not isinstance(name, str):
            return self._here[name]
        kind, detail = self._driver.ask(requests.LoadSaved(name))
        if kind == "handle":
            return unpack_value("The saved handle", private_copy(detail))
        if kind == "map":
            (reading := Reading(self._driver, name)).open()
            return NamedJob(self._driver, name).begin(reading)
        follow_saved(self._driver, future := Future[Any](), name, detail)
        return future

    def __delitem__(self, name: str) -> None:
        if name in self._here or not isinstance(name, str):
            del self._here[name]
        else:
            self._driver.ask(requests.Unsave(name))

    def pop(self, name: str, /, *default: Any) -> Any:
        """Remove an entry and return it. A future is waited for first, as what is not read by then is deleted."""
        if name not in self and default:
            return default[0]
        if isinstance(value := self[name], Future):
            with contextlib.suppress(Exception):
                value.result()
            if isinstance(value, NamedJob):
                value.let_go()
        del self[name]
        return value

    def popitem(self) -> tuple[str, Any]:
        for name in self:
            return name, self.pop(name)
        raise KeyError("cluster.saved is empty")

    def clear(self) -> None:
        for name in self:
            del self[name]

    def maps(self) -> dict[str, NamedJob]:
        return {name: self[name] for name in self._driver.ask(requests.MapNames())}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._here or bool(self._driver.ask(requests.SavedNames(name))))

    def __iter__(self) -> Iterator[str]:
        return iter([*self._here, *self._driver.ask(requests.SavedNames(None))])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<cluster.saved: {list(self)}>"
