"""`cluster.saved`: futures, handles and channels by name."""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

from workers.api import stages
from workers.api.future import Future
from workers.api.holders import Holder
from workers.api.named_job import NamedJob, Reading
from workers.api.names import checked_name
from workers.api.packing import pack_value, unpack_value
from workers.client.driver import Driver
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.named_maps import name_of_a_map
from workers.protocol.parcel import private_copy


class Saved(MutableMapping[str, Any]):
    """What is put here outlives its client. A named map is listed as its job; `del` frees an entry.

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
            if driver.ask(requests.SavedNames(name)):  # the coordinator has only the maps
                raise name_of_a_map(name)
            self._here[name] = value
        elif isinstance(value, Holder):
            if (maker := driver.kept_later.get(value._ref.key)) is not None:
                maker.wait_until_passed_on()  # until then it would be lost with this process
            driver.ask(requests.SaveHandle(name, pack_value(driver, "The handle", value)))
        else:
            stages.save(driver, name, value)

    def __getitem__(self, name: str) -> Any:
        if name in self._here or not isinstance(name, str):
            return self._here[name]
        kind, detail = self._driver.ask(requests.LoadSaved(name))
        if kind == "handle":
            return unpack_value("The saved handle", private_copy(detail))
        if kind == "map":
            (reading := Reading(self._driver, name)).open()
            return NamedJob(self._driver, name).begin(reading)
        stages.follow(self._driver, future := Future[Any](), name, detail)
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
