"""`cluster.saved`: futures, handles and channels by name."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from workers.api.dependents import Dependent
from workers.api.future import Future
from workers.api.holders import Holder
from workers.api.named_map import MapReader
from workers.api.names import checked_name
from workers.api.packing import pack_value, unpack_outcome, unpack_value
from workers.client.base import WITH_THE_CLUSTER, Reply
from workers.client.driver import Driver
from workers.errors import WorkersError
from workers.protocol import messages, requests
from workers.protocol.named_maps import MapWork, name_of_a_map
from workers.protocol.parcel import private_copy
from workers.threads import in_background


class Saved(MutableMapping[str, Any]):
    """What is put here outlives its client. A named map is listed as the future of its results; `del` frees an entry.

    Raises:
        TypeError: the value is not a future, a handle or a channel.
        WorkersError: it belongs to another cluster, the name is a map's, or the cluster's disk is full.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._here: dict[str, Any] = {}
        """A cluster that ends with this process can leave them as they are."""

    def __setitem__(self, name: str, value: Any) -> None:
        name, driver = checked_name(name), self._driver
        if not isinstance(value, Future | Holder):
            raise TypeError(f"cluster.saved takes a future, a handle or a channel, such as share(value), not {value!r}")
        if getattr(value, "_client", driver) is not driver:
            raise WorkersError("A future, handle or channel can be saved only through the client that has it.")
        if not driver.outlives_its_client:
            if name in driver.ask(requests.SavedNames()):  # the coordinator has only the maps
                raise name_of_a_map(name)
            self._here[name] = value
        elif isinstance(value, Holder):
            if (maker := driver.kept_later.get(value._ref.key)) is not None:
                maker.wait_until_passed_on()  # until then it would be lost with this process
            driver.ask(requests.SaveHandle(name, pack_value(driver, "The handle", value)))
        elif not self._save_call(name, value):
            outcome, result = (
                (messages.FAILED, error) if (error := value.exception()) else (messages.VALUE, value.result())
            )
            driver.ask(requests.SaveOutcome(name, outcome, pack_value(driver, "The result", result), value.worker))

    def __getitem__(self, name: str) -> Any:
        if name in self._here or not isinstance(name, str):
            return self._here[name]
        kind, detail = self._driver.ask(requests.LoadSaved(name))
        if kind == "handle":
            return unpack_value("The saved handle", private_copy(detail))
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        if kind == "map":
            in_background(_settle, future, MapReader(self._driver, name, detail[0], MapWork(*detail[1])).results)
        else:
            self._driver.send(reply := Reply(), requests.AwaitSaved(name))
            reply.listen(lambda: in_background(_settle, future, lambda: _value_of(future, *reply.result())))
        return future

    def __delitem__(self, name: str) -> None:
        if name in self._here or not isinstance(name, str):
            del self._here[name]
        else:
            self._driver.ask(requests.Unsave(name))

    def pop(self, name: str, /, *default: Any) -> Any:
        """For a future it waits first, as what is not read by then is deleted."""
        if name not in self and default:
            return default[0]
        if isinstance(value := self[name], Future):
            value.exception()
        del self[name]
        return value

    def popitem(self) -> tuple[str, Any]:
        for name in self:
            return name, self.pop(name)
        raise KeyError("cluster.saved is empty")

    def clear(self) -> None:
        for name in self:
            del self[name]

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._here, *self._driver.ask(requests.SavedNames())])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<cluster.saved: {list(self)}>"

    def _save_call(self, name: str, future: Future[Any]) -> bool:
        """False if the coordinator does not have its call: it has ended, or runs in this process."""
        if (call := future._call) is None:
            return False
        if isinstance(call, Dependent):
            call.wait_until_passed_on()
        self._driver.keep_state(WITH_THE_CLUSTER, call.script_state)
        return bool(self._driver.ask(requests.SaveCall(name, self._driver.key_of(call))))


def _value_of(future: Future[Any], outcome: int, payload: Any, worker: int | None, timeout: float | None) -> Any:
    future.worker = worker
    return unpack_outcome(outcome, payload, worker, timeout)


def _settle(future: Future[Any], obtain: Callable[[], Any]) -> None:
    try:
        future.settle(obtain())
    except Exception as error:
        future.settle(error=error)
