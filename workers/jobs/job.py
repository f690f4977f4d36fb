"""A detached job, as its user sees it."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Self

from managers.base import ClusterManager
from workers.client.options import Duration, wait_limit
from workers.jobs import advice, reading, submitting, transfers
from workers.jobs.history import JobHistory
from workers.jobs.store import Look, RegistryAccess
from workers.jobs.work import note_pickled
from workers.maps.job import UNFINISHED, BaseJob, Code, JobStatus, ProgressDisplay
from workers.observe.notices import flush_notices


class Job(BaseJob):
    """A call, a map or a command in a `Registry`. It holds no state: each property looks at the folder anew.

    A call or a command is like a map of one item, number 0. Everything here raises WorkersError if the registry cannot
    be read, and IndexError for an item that the job does not have.
    """

    def __init__(self, store: RegistryAccess, name: str) -> None:
        super().__init__()
        self._store = store
        self.name = name

    def __repr__(self) -> str:
        return f"<Job {self.name!r} in {self._store.folder}>"

    def __reduce__(self) -> tuple[Any, ...]:  # type: ignore[override]
        """Pickle the job so that another can take its result. That one sees the folder, so no login goes along."""
        note_pickled(self._store.folder.root, self.name)
        return _reopen, (self._store.folder.root, self.name)

    def status(self) -> JobStatus:
        return self._store.look(self.name).status

    def results(self) -> dict[int, Any]:
        """The values of the items that are done so far. Raises pickle.PicklingError if one cannot be loaded here."""
        history = self._history()
        transfers.collect(self._store.folder, self.name)
        return reading.values(self._store.folder, history)

    def inputs(self) -> list[tuple[Any, ...]]:
        """Each item's positional arguments. Raises pickle.PicklingError if one cannot be loaded here."""
        return [args for args, _ in reading.load_inputs(self._store.folder, self._history())]

    def table(self) -> list[dict[str, Any]]:
        look = self._store.look(self.name)
        transfers.collect(self._store.folder, self.name, anywhere=False)
        return reading.table(self._store.folder, look)

    def wait(self, timeout: Duration | None = None, *, progress: bool | str = False) -> JobStatus:  # type: ignore[override]
        return self._last_look(timeout, progress).status

    def result(self, timeout: Duration | None = None, *, progress: bool | str = False) -> Any:
        look, folder = self._last_look(timeout, progress), self._store.folder
        transfers.collect(folder, self.name)
        is_map = look.history.spec.kind == "map"
        if look.status.state == "done":
            values = reading.values(folder, look.history)
            return list(values.values()) if is_map else values[0]
        first = next(n for n, item in enumerate(look.status.items) if item.state == look.status.state)
        error = reading.error_of_item(folder, look, first)
        if is_map:
            reading.name_item(error, folder, look.history, first)
            vars(error)["partial"] = reading.values(folder, look.history, leave_out_unreadable=True)
        raise error

    def logs(self, item: int | None = None) -> str:  # type: ignore[override]
        """What the job, or one item, has printed in all its runs."""
        history, folder = self._history(), self._store.folder
        return (
            reading.whole_log(folder, history)
            if item is None
            else reading.log_of_item(folder, history, self._index(item, history.spec.count))
        )

    def follow(self) -> Iterator[str]:
        """The lines of its logs, from the start and then as they come, until it has ended."""
        follower, display = reading.LogFollower(self._store.folder), ProgressDisplay(progress=False)
        for look in self._store.looks(self.name):
            display.update(look.status)
            yield from follower.new_lines(look.history, last=look.status.state not in UNFINISHED)

    def search(self, pattern: str | re.Pattern[str]) -> dict[int, list[str]]:
        """The lines of the logs in which a regular expression is found, by item. Raises re.error."""
        return reading.search_logs(self._store.folder, self._history(), re.compile(pattern))

    def cancel(self) -> bool:
        """Stop what is queued or running, and return whether anything was. Results and checkpoints are kept."""
        look = self._store.look(self.name, max_age=0)
        active = look.active_submissions()
        for submission in look.history.submissions:
            if submission.number in active or submission.cancelled or submission.plan.successors:
                submitting.cancel(self._store, submission, mark=submission.number in active)
        return bool(active)

    def resubmit(
        self,
        manager: ClusterManager | None = None,
        *,
        items: Iterable[int] | None = None,
        code: Code = "stored",
    ) -> Self:
        """Run the failed, lost and cancelled items again, each from its checkpoint.

        Args:
            manager: in place of the last one used, say with more memory.
            items: run these instead, even if they are done.
            code: "stored" is what the job ran last. "current" copies today's function and modules, for the same inputs.

        Raises:
            LaunchError: the scheduler refused it.
            ValueError: one of `items` is still queued or running.
            WorkersError: today's version of the function cannot be found or loaded. Nothing was submitted.
        """
        from workers.jobs import revising

        store, chosen = self._store, None if items is None else list(items)
        while True:
            look = store.look(self.name, max_age=0)
            history, statuses = look.history, look.status.items
            wanted = self._to_run_again(look.status, chosen, code)
            if busy := [n for n in wanted if statuses[n].state in UNFINISHED]:
                raise ValueError(
                    f"Item {busy[0]} of {self.name!r} is still {statuses[busy[0]].state}. Cancel it first."
                )
            if not wanted:
                return self
            last = history.submissions[-1]
            given = submitting.same_manager(store, last) if manager is None else manager
            using = submitting.checked_manager(store, given)
            if code == "current":
                spec, files = revising.revise(store, history, using, wanted)
            else:
                spec, files = history.code().spec, None
                submitting.check_python(using, spec)
            for submission in history.submissions:
                if (found := look.element_statuses.get((submission.number, 0))) and found.interrupted:
                    submitting.cancel(store, submission, mark=True)  # its job may yet appear
            if submitting.submit(
                store,
                using,
                self.name,
                spec,
                wanted,
                number=last.number + 1,
                anew=chosen is not None,
                code_of=last.plan.code_of,
                code_files=files,
            ):
                if code == "stored":
                    advice.on_resubmitting_stored_code(store, history)
                flush_notices()
                self._begin_anew()
                return self

    def run_here(self, item: int = 0, *, debug: bool = False) -> Any:
        """Run one item in this process, from its checkpoint, and return its value. Nothing is recorded.

        It uses your modules as they are now, so a fix can be tried. With `debug`, pdb stops at its first line, and
        again where it raises.

        Raises:
            Exception: the item's own.
            WorkersError: the job was submitted under another minor version of Python.
        """
        from workers.jobs import run_here

        history = self._history()
        return run_here.run(self._store.folder, history, self._index(item, history.spec.count), debug=debug)

    def _wait_for_the_end(self, timeout: Duration | None, progress: bool | str) -> None:
        self._last_look(timeout, progress)

    def _history(self) -> JobHistory:
        with self._store.lock:
            try:
                return self._store.archive.read(self.name)
            except KeyError:
                raise self._store.missing(self.name) from None

    def _last_look(self, given: Duration | None, progress: bool | str) -> Look:
        timeout = wait_limit(given)
        with contextlib.closing(ProgressDisplay(progress)) as display:
            for look in self._store.looks(self.name, math.inf if timeout is None else timeout):
                status = look.status
                display.update(status)
                if look.history.spec.has_folders:
                    transfers.collect(self._store.folder, self.name, anywhere=False)
                if status.state not in UNFINISHED:
                    advice.on_tiny_items(self._store, look)
                    return look
                if status.state == "queued" and any(found.never_starts for found in look.element_statuses.values()):
                    first = next(n for n, item in enumerate(status.items) if item.state == "queued")
                    raise reading.error_of_item(self._store.folder, look, first)
        raise TimeoutError(f"The job {self.name!r} is still {status.state} after {timeout:g} s: {status.reason}")


def _reopen(root: str, name: str) -> Job:
    return Job(RegistryAccess(root, None), name)


vars(_reopen)["stands_for_a_future"] = True
