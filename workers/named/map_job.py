"""A named map as a job: reading its store through the coordinator, and answering what that cannot decide."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from workers.client.base import Client
from workers.client.options import Duration, wait_limit
from workers.client.packing import error_of, pack_value, unpack_value
from workers.errors import PayloadError, WorkersError
from workers.maps.job import Code
from workers.maps.live_job import JobProgress, WorkersJob, message_of, state_after
from workers.maps.mapping import Policy
from workers.observe.notices import notify
from workers.observe.text import counted, name_the_item
from workers.protocol import requests
from workers.protocol.bundles import unbundle
from workers.protocol.codec import pack, unpack
from workers.protocol.named import GIVE_UP, RETRY, USE_VALUE, ItemsNeeded, MapStatus, MapWork
from workers.protocol.parcel import Parcel, Payload
from workers.serialize import pickling
from workers.store import inputs
from workers.store.index import NONE, Failure, Index, RunOutcomes, in_portions

_BYTES_AT_ONCE = 4 << 20
_LONGEST_WAIT = 2.0
_NO_HANDLERS = Policy()


class Reading:
    """What this process has read of a named map."""

    def __init__(self, client: Client, name: str, *, with_details: bool = False) -> None:
        self._client, self._name, self._with_details = client, name, with_details
        self.index, self.cursor, self.map_id = Index(), (0, 0), ""
        self.work: MapWork | None = None
        self.status: MapStatus | None = None

    @property
    def is_active(self) -> bool:
        """Whether the map has items that run, or will."""
        work, run = self.work, self.index.run
        has_stopped = work is None or work.is_cancelled or (self.status is not None and self.status.obstacle)
        return not has_stopped and work is not None and run.done + len(run.failures) != work.total

    def open(self) -> None:
        """Read the map's present run, if the cluster has that map."""
        while (found := self._client.ask(requests.OpenMap(self._name))) is not None:
            self.follow(found[0], MapWork(*found[1]))
            if self.take(self.ask(0, decides=False)):
                return
            self.index, self.cursor = Index(), (0, 0)

    def follow(self, map_id: str, work: MapWork) -> None:
        """Follow this run of the map. Its entries come after the cursor at which it began."""
        if (self.index.run.id, len(self.index.run.rows)) != (work.run, max(work.total, 0)):
            self.index.run = RunOutcomes(work.run, max(work.total, 0))
        self.map_id, self.work = map_id, work

    def ask(self, patience: float, *, decides: bool) -> tuple[tuple[int, int], MapStatus]:
        """Ask for the map's status, waiting that many seconds for news. Returns the argument for `take`."""
        request = requests.ReadMap(
            self._name, self.map_id, cursor := self.cursor, decides, patience, self._with_details
        )
        return cursor, MapStatus(*self._client.ask(request))

    def take(self, answer: tuple[tuple[int, int], MapStatus]) -> bool:
        """Take in this answer, and all that follows it. False if another run has replaced the one that is followed."""
        cursor, status = answer
        while True:
            if (work := MapWork(*status.work)).run != self.index.run.id:
                return False
            if cursor == self.cursor:  # else another thread has been quicker
                self.follow(self.map_id, work)
                self.index.add(map(unpack, unpack(status.entries.parts[0])))
                self.cursor, self.status = tuple(status.cursor), status  # type: ignore[assignment]
                if status.is_at_end:
                    return True
            cursor, status = self.ask(0, decides=False)

    def collect(self, *, anywhere: bool) -> None:
        """Fetch the outputs that waited at the last look. Unless `anywhere`, only for a map made in this folder."""
        if self.status is not None and self.status.has_outputs:
            self._client.ask(requests.Collect(self._name, None if anywhere else os.getcwd()))
            self.status = self.status._replace(has_outputs=not anywhere)

    def payloads(self, places: Sequence[Sequence[int]]) -> list[Payload | None]:
        """The stored values, with None for a damaged one. `places` has a column for each field of `Place`."""
        request = requests.ReadValues(self._name, self.map_id, Parcel([memoryview(pack(places))]))
        return [one or None for one in unbundle(self._client.ask(request))[1]]


class NamedJob(WorkersJob):
    classes: Sequence[type] = ()
    """The user's classes that the map's function reaches. Its results may be of them."""

    def __init__(
        self,
        client: Client,
        name: str,
        policy: Policy = _NO_HANDLERS,
        progress: bool | str = False,
        star: bool = False,
        items: Sequence[Any] | None = None,
        hand_over: Callable[[Sequence[int] | None], Reading] | None = None,
        *,
        waits: bool = False,
    ) -> None:
        """The last four arguments are for a job made in this process. `waits` if that has done nothing else since."""
        super().__init__()
        self._client, self.name, self._policy, self._progress = client, name, policy, progress
        self._star, self._items, self._hand_over, self._waits = star, items, hand_over, waits
        self._decides = policy.retry_if is not None or policy.on_error is not None
        self._lock, self._is_let_go, self._has_just_looked = threading.RLock(), False, 0

    def begin(self, reading: Reading) -> Self:
        assert reading.work is not None
        self._reading, self._saved_as = reading, (self.name, reading.work.run)
        self._values: list[Any] = []
        self._loaded = bytearray()
        self._errors: dict[int, tuple[Failure | None, Exception]] = {}
        """The items' errors, each with its stored record, or with None for a result that cannot be loaded here."""
        if self._decides and not self._waits:
            self.listen(int)
        return self

    def results(self) -> dict[int, Any]:
        self._catch_up(0)
        self._load()
        if unloadable := [error for failure, error in self._errors.values() if failure is None]:
            raise unloadable[0]
        return self._so_far()

    def inputs(self) -> list[tuple[Any, ...]]:
        if self._items is not None:
            return list(self._items) if self._star else list(zip(self._items))
        index = self._details()
        found = dict(inputs.loads(index.inputs[index.run.id]))
        return [found.get(position, ()) for position in range(len(index.run.rows))]

    def result(self, timeout: Duration | None = None, *, progress: bool | str = False) -> Any:
        try:
            while not self._follow_to_the_end(wait_limit(timeout), progress or self._progress):
                pass
        except BaseException as error:
            vars(error)["partial"], total = self._so_far(), len(self._loaded)
            if not any("It stays with the cluster" in note for note in getattr(error, "__notes__", ())):
                error.add_note(
                    f"{self._loaded.count(1)} of {total} items of the map {self.name!r} are done. It stays with the"
                    " cluster, and the same call joins it again; with more retries, failed items run again."
                    f" `cluster.saved[{self.name!r}].cancel()` stops it."
                )
            raise
        finally:
            self._client.after_output()
        return self._values if self._waits else list(self._values)

    def wait(self, *args: Any, **options: Any) -> Any:
        status = super().wait(*args, **options)
        self._reading.collect(anywhere=False)
        return status

    def let_go(self) -> None:
        """Stop reading the map, which is about to be deleted. What has been read is all that there will be."""
        self._is_let_go = True

    def cancel(self) -> bool:
        return bool(self._client.ask(requests.CancelMap(self.name, self._reading.map_id)))

    def _follow_to_the_end(self, limit: float | None, progress: bool | str) -> bool:
        """Wait for the map to end, and raise its error if it has one. False if there is more to wait for after all."""
        if not self._watch(limit, progress, self._load):
            return False
        now, obstacle = self._progress_so_far(), self._obstacle()
        if isinstance(obstacle, ItemsNeeded) and self._waits and self._hand_over is not None:
            self.begin(self._hand_over(None))
            return False
        errors = {position: error for position, (_, error) in self._errors.items()}
        if (on_error := self._policy.on_error) is not None:  # for those that had failed before it was given
            for position in sorted(errors):
                self._values[position] = on_error(errors.pop(position))
        if (error := self._error(now._replace(errors=errors), obstacle)) is not None:
            raise error
        return True

    def _await_news(self, seconds: float) -> None:
        self._catch_up(min(seconds, _LONGEST_WAIT))
        self._reading.collect(anywhere=False)
        self._has_just_looked = threading.get_ident()

    def _catch_up(self, patience: float) -> None:
        if self._is_let_go or (not patience and self._has_just_looked == threading.get_ident()):
            self._has_just_looked = 0
            return
        answer = self._reading.ask(patience, decides=self._decides)
        with self._lock:
            if not self._reading.take(answer):
                raise WorkersError(
                    f"The map {self.name!r} has since been given other items or code. `cluster.saved[{self.name!r}]`"
                    " is its present job."
                )
            self._open_failures()
        for position, may_retry, detail, payload in answer[1].questions:
            self._decide(position, may_retry, _opened(detail, payload))

    def _now(self) -> JobProgress:
        self._catch_up(0)
        return self._progress_so_far()

    def _progress_so_far(self) -> JobProgress:
        with self._lock:
            work, run, status = self._reading.work, self._reading.index.run, self._reading.status
            assert work is not None and status is not None
            errors = {position: error for position, (failure, error) in self._errors.items() if failure is not None}
            running = [n for n in status.running if run.rows[n] == NONE and n not in errors]
            now = JobProgress(None if work.total < 0 else work.total, run.done, errors, running, "queued", "")
        if work.is_cancelled:
            return now._replace(rest="cancelled", reason="It was cancelled.")
        if (obstacle := self._obstacle()) is not None:
            return now._replace(rest=state_after(obstacle), reason=message_of(obstacle))
        return now._replace(
            reason="waiting for the futures among its items" if work.total < 0 else "waiting for a worker"
        )

    def _obstacle(self) -> Exception | None:
        status = self._reading.status
        return _opened(*status.obstacle) if status is not None and status.obstacle else None

    def _open_failures(self) -> None:
        failures = self._reading.index.run.failures
        self._errors = {n: pair for n, pair in self._errors.items() if pair[0] is failures.get(n)}
        if new := [failure for position, failure in failures.items() if position not in self._errors]:
            payloads = self._reading.payloads(list(zip(*(failure.place for failure in new), strict=True)))
            for failure, payload in zip(new, payloads, strict=True):
                error = _opened(failure[1:4], payload) if payload else WorkersError("Its error is damaged on disk.")
                self._errors[failure.item] = failure, self._named(failure.item, error)

    def _load(self) -> bool:
        """Load the values that have come since the last time. False if some were damaged, and must run again."""
        with self._lock:
            self._reading.collect(anywhere=True)
            index, run = self._reading.index, self._reading.index.run
            if len(self._loaded) != len(run.rows):
                self._values, self._loaded = [None] * len(run.rows), bytearray(len(run.rows))
            positions = [position for position in run.news if run.rows[position] != NONE]
            rows, damaged = list(map(run.rows.__getitem__, positions)), list[int]()
            for part in in_portions(index, rows, _BYTES_AT_ONCE):
                payloads = self._reading.payloads(index.places(rows[part]))
                if not self._take_all(positions[part], payloads):
                    for position, payload in zip(positions[part], payloads, strict=True):
                        self._take(position, payload) if payload else damaged.append(position)
            del run.news[:]
            if damaged:
                notify(
                    f"results of the map {self.name!r} are damaged, so {counted(len(damaged), 'item')} must run again."
                )
                self._ask_again(damaged, [index.place(run.rows[position]) for position in damaged])
            return not damaged

    def _take_all(self, positions: Sequence[int], payloads: Sequence[Payload | None]) -> bool:
        try:
            values = pickling.loads_each(payloads, functools.partial(unpack_value, "The result"))
        except PayloadError:
            return False
        for position, value in zip(positions, values, strict=True):
            self._values[position], self._loaded[position] = value, True
        return True

    def _take(self, position: int, payload: Payload) -> None:
        try:
            self._values[position], self._loaded[position] = unpack_value("The result", payload), True
        except PayloadError as error:
            self._errors[position] = None, self._named(position, error)

    def _so_far(self) -> dict[int, Any]:
        rows = self._reading.index.run.rows
        return {n: value for n, value in enumerate(self._values) if self._loaded[n] and rows[n] != NONE}

    def _seconds(self) -> dict[int, float]:
        index = self._reading.index
        return {n: index.columns["seconds"][row] for n, row in enumerate(index.run.rows) if row != NONE}

    def _details(self) -> Index:
        (reading := Reading(self._client, self.name, with_details=True)).open()
        self._catch_up(0)  # raises if that is of another run
        return reading.index

    def _logs(self) -> dict[int, str]:
        index = self._details()
        done = {position: row for position, row in enumerate(index.run.rows) if row != NONE}
        origins = zip(done, index.origins(done.values()), strict=True)
        logs = {position: index.logs[origin] for position, origin in origins if origin in index.logs}
        return logs | {position: text for (run, position), text in index.logs.items() if run == index.run.id}

    def _function_name(self) -> str:
        return self._reading.work.function if self._reading.work else ""

    def _parameters(self) -> list[str]:
        catalogue = self._reading.work and self._reading.index.catalogues.get(self._reading.work.catalogue)
        return list(catalogue.parameters) if catalogue else []

    def _versions(self) -> dict[int, int]:
        return self._reading.index.code_versions()

    def _run_again(self, items: list[int], code: Code) -> None:
        if self._reading.work is not None and self._reading.work.total < 0:
            raise WorkersError(f"The map {self.name!r} never got its items. Call its remote_map again.")
        if code == "stored":
            self._ask_again(items, [])
        elif self._hand_over is None:
            raise WorkersError(
                f"This process does not have the function of the map {self.name!r}. Call that map again."
            )
        else:
            self.begin(self._hand_over(items))

    def _ask_again(self, items: list[int], damaged: Sequence[Sequence[int]]) -> None:
        listed = Parcel([memoryview(pack((items, damaged)))])
        self._client.ask(requests.RunAgain(self.name, self._reading.map_id, listed))

    def _decide(self, position: int, may_retry: bool, error: Exception) -> None:
        retry_if, on_error = self._policy.retry_if, self._policy.on_error
        verdict, value = GIVE_UP, None
        if may_retry and (retry_if is None or retry_if(error)):
            verdict = RETRY
        elif on_error is not None:
            verdict, value = USE_VALUE, on_error(self._named(position, error))
        payload = pack_value(self._client, "The value that on_error gave", value)
        self._client.tell(requests.Decide(self.name, self._reading.map_id, position, verdict, payload))

    def _named(self, position: int, error: Exception) -> Exception:
        args = None if self._items is None else self._items[position] if self._star else (self._items[position],)
        name_the_item(error, self._function_name(), position, args)
        return error


def _opened(detail: Sequence[Any], payload: Payload) -> Exception:
    return error_of(detail[0], payload, detail[1], detail[2])
