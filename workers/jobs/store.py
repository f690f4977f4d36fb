"""A registry's folder and its schedulers together: one look at any number of jobs."""

import contextlib
import functools
import gc
import math
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from managers.batch import JobInfo
from managers.launch import State
from managers.script import explain_exit
from workers.errors import WorkersError
from workers.jobs import layout, status
from workers.jobs.folder import RegistryFolder, RemoteRegistryFolder
from workers.jobs.history import Archive, Facts, JobHistory, Submission
from workers.jobs.schedulers import Listing, Schedulers
from workers.jobs.status import ElementFacts, ElementStatus
from workers.maps.job import UNFINISHED, JobStatus
from workers.observe.text import listed
from workers.store.records import Damaged

FRESH = 0.5
"""How old the scheduler's answer may be, so that a user's tight loop does not flood it."""
_OLDEST_ANSWER = 30.0
_LONGEST_PAUSE = 2.0
_MARKER = "registry.json"
_TAIL_BYTES = 4000
_LISTING_DELAY = 15.0
"""How long after a submission a scheduler that does not list the job may only be behind."""


class Look(NamedTuple):
    """What a job's files and its scheduler said at one moment."""

    history: JobHistory
    element_statuses: dict[tuple[int, int], ElementStatus]
    """The status of each unfinished element, by the numbers of its submission and of itself."""
    listings: dict[str, Listing]
    status: JobStatus

    def active_submissions(self) -> set[int]:
        """The numbers of the submissions that have an element queued or running."""
        return {number for (number, _), found in self.element_statuses.items() if found.state in UNFINISHED}

    def live_ids(self) -> list[tuple[Submission, str]]:
        """The jobs that the scheduler has yet to finish, among those that still have items to run."""
        return [
            (submission, info.id)
            for submission in self.history.submissions
            for element, infos in zip(submission.elements, self.listings.get(submission.folder, ()), strict=False)
            for info in infos
            if info.status.state is not State.ENDED and element.pending
        ]


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Pause the garbage collector.

    A large map becomes half a million small tuples, none of them garbage. Searching them doubles the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class RegistryAccess:
    def __init__(self, path: str, login: Mapping[str, Any] | None) -> None:
        self.login = login
        self.folder = RegistryFolder(path) if login is None else RemoteRegistryFolder(path, login)
        self.archive = Archive(self.folder)
        self.schedulers = Schedulers(self.folder, login)
        self.lock = threading.RLock()
        self._checked = False
        self._heard: dict[tuple[str, str], Facts] = {}
        """How elements ended, kept in memory for a registry in which that cannot be written."""

    def close(self) -> None:
        with self.lock:
            self.schedulers.close()
            self.folder.close()

    def exists(self) -> bool:
        """Whether the registry exists. Raises WorkersError if it is of a later version."""
        if not self._checked and (data := self.folder.read(_MARKER)) is not None:
            version = layout.loads_json(data, self.folder.path(_MARKER)).get("version")
            if not isinstance(version, int):
                raise WorkersError(f"{self.folder.path(_MARKER)} is no file of hpc-workers. Use another folder.")
            if version > layout.VERSION:
                raise WorkersError(
                    f"The registry {self.folder} is of version {version}, and this release of hpc-workers reads "
                    f"version {layout.VERSION}. Upgrade hpc-workers."
                )
            self._checked = True
        return self._checked

    def create(self) -> None:
        self.folder.create("jobs")
        if not self.exists():
            self.folder.write(_MARKER, layout.dumps_json({"version": 1}))

    def allow_generations(self) -> None:
        self.folder.write(_MARKER, layout.dumps_json({"version": layout.VERSION}))

    def names(self, kind: str = "job", *, only: str | None = None) -> list[str]:
        """The names of the entries of jobs/ that are of this kind. `files.jobs` has the kinds."""
        return [name for name, found in self.folder.jobs(only).items() if found == kind] if self.exists() else []

    def has(self, name: object) -> bool:
        return isinstance(name, str) and bool(self.names(only=name))

    def closed_note(self) -> str:
        """A note of the jobs that this user may not read, to add to a message that a job is not there."""
        closed = self.names("closed")
        return f" You may not read jobs/{listed(closed)}. A job's owner can share it with `chmod g+rx`." * bool(closed)

    def waiting_for(self, name: str) -> list[str]:
        """The unfinished jobs that need this one."""
        others, needing = self.names(), []
        for path, data in self.folder.gather(list(map(layout.job_folder, others)), ("/job.json",), {}).items():
            with contextlib.suppress(Damaged):
                spec = layout.loads_json(data, other := path.split("/")[1])
                needing += [other] * (name in (*spec.get("after", ()), *spec.get("reads", ())))
        looks = self.look_at(sorted(set(needing)), max_age=0).items()
        return [other for other, look in looks if isinstance(look, Look) and look.status.state in UNFINISHED]

    def look(self, name: str, max_age: float = FRESH) -> Look:
        """Look at one job's files and scheduler. Raises WorkersError."""
        found = self.look_at([name], max_age).get(name)
        if not isinstance(found, Look):
            raise found or self.missing(name)
        return found

    def missing(self, name: str) -> WorkersError:
        return WorkersError(f"The job {name!r} is no longer in the registry {self.folder}.")

    def looks(self, name: str, timeout: float = math.inf) -> Iterator[Look]:
        """Look at a job again and again, ever less often, until it has ended or the time is up."""
        began = time.monotonic()
        while True:
            asked = time.monotonic()
            look = self.look(name, max_age=min(_OLDEST_ANSWER, max(FRESH, (asked - began) / 10)))
            cost = time.monotonic() - asked
            yield look
            waited = time.monotonic() - began
            if look.status.state not in UNFINISHED or waited >= timeout:
                return
            time.sleep(min(timeout - waited, max(min(_LONGEST_PAUSE, 0.05 + waited / 20), min(3 * cost, 10))))

    def look_at(self, names: Sequence[str], max_age: float = FRESH) -> dict[str, Look | Damaged]:
        with self.lock:
            histories = self._histories(names)
            unsettled = [one for one in _submissions(histories) if not one.settled]
            listings = self.schedulers.listings(unsettled, max_age)
            if any(_ended(one, listings) for one in unsettled):
                # It may have finished between our reading of its files and our question.
                ids = {one.folder: one.ids for one in unsettled}
                histories = self._histories(names)
                for one in _submissions(histories):
                    one.ids = one.ids or ids.get(one.folder)
            return {
                name: self._judge(history, listings) if isinstance(history, JobHistory) else history
                for name, history in histories.items()
            }

    @_without_collector()
    def _histories(self, names: Sequence[str]) -> dict[str, JobHistory | Damaged]:
        histories: dict[str, JobHistory | Damaged] = {}
        for name, found in self.archive.fetch(names).items():
            try:
                if found:
                    histories[name] = self.archive.assemble(name, found)
            except Damaged as error:
                histories[name] = error
        return histories

    @_without_collector()
    def _judge(self, history: JobHistory, listings: dict[str, Listing]) -> Look:
        element_statuses: dict[tuple[int, int], ElementStatus] = {}
        for submission in history.submissions:
            for number, found in self._element_statuses(history, submission, listings).items():
                element_statuses[submission.number, number] = found
        items = status.item_statuses(history, element_statuses)
        return Look(history, element_statuses, listings, JobStatus.of(history.name, _job_id(history), items))

    def _element_statuses(
        self, history: JobHistory, submission: Submission, listings: dict[str, Listing]
    ) -> dict[int, ElementStatus]:
        unfinished = [n for n, element in enumerate(submission.elements) if len(element.outcomes) < len(element.items)]
        if submission.cancelled:
            return dict.fromkeys(unfinished, ElementStatus("cancelled", "It was cancelled."))
        if (listing := listings.get(submission.folder)) is None:
            return dict.fromkeys(unfinished, status.judge_unconfirmed(submission))
        endings = self._endings(submission, {number: listing[number] for number in unfinished})
        silent = [number for number in endings if not submission.elements[number].runs]
        pieces = [(layout.log_file(submission.folder, number), -_TAIL_BYTES, -1) for number in silent]
        tails = dict(zip(silent, self.folder.read_all(pieces) if pieces else (), strict=True))
        explain = functools.partial(self._explain_exit, submission)
        statuses = {}
        for number in unfinished:
            tail = (tails.get(number) or b"").decode(errors="replace")
            evidence = ElementFacts(listing[number], endings.get(number), tail, self.folder.root, explain)
            statuses[number] = status.judge(submission, submission.elements[number], evidence, history.spec.after)
        return statuses

    def _endings(self, submission: Submission, infos: dict[int, list[JobInfo]]) -> dict[int, Facts]:
        """How the scheduler says that each element ended. That is written down, since schedulers soon forget."""
        endings, news = {}, {}
        for number, chain in infos.items():
            element, last, states = submission.elements[number], chain[-1], {info.status.state for info in chain}
            known = self._heard.get((submission.plan.name, str(number))) or submission.endings.get(str(number))
            if known and known["runs"] < len(element.runs):  # it has run again since
                known = None
            if known and (states == {State.UNKNOWN} or (states == {State.ENDED} and known["listed"] >= last.listed)):
                endings[number] = known
            elif states == {State.ENDED}:
                endings[number] = status.ending_of(last, element)
                if not submission.plan.local and (
                    last.listed or time.time() > submission.plan.created + _LISTING_DELAY
                ):
                    news[str(number)] = self._heard[submission.plan.name, str(number)] = endings[number]
        if news:
            with contextlib.suppress(WorkersError):
                name = f"ended.{time.time_ns()}-{os.urandom(4).hex()}.json"
                self.folder.write(f"{submission.folder}/{name}", layout.dumps_json(news))
        return endings

    def _explain_exit(self, submission: Submission, code: int) -> tuple[str, str]:
        try:
            return explain_exit(self.schedulers.manager(submission), code)
        except WorkersError:
            return f"exit code {code}", ""


def _submissions(histories: Mapping[str, JobHistory | Damaged]) -> list[Submission]:
    return [one for history in histories.values() if isinstance(history, JobHistory) for one in history.submissions]


def _ended(submission: Submission, listings: dict[str, Listing]) -> bool:
    pairs = zip(submission.elements, listings.get(submission.folder, ()), strict=False)
    return any(infos[-1].status.state is State.ENDED and element.pending for element, infos in pairs)


def _job_id(history: JobHistory) -> str:
    """The latest submission's id. For an array it is an element's id without the index, as in 12_0, 12.0 or 12[0]."""
    ids = next((one.ids for one in reversed(history.submissions) if one.elements), None)
    if not ids or len(ids[0]) == 1:
        return ids[0][0] if ids else ""
    return re.sub(r"(?<=\d)[_.]\d+(?=$|@)|_\d+$|(?<=\[)\d+(?=\])", "", next(filter(None, ids[0])), count=1)
