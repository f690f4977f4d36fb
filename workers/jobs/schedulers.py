"""The schedulers that a registry's jobs were given to: reaching them again, and asking each once about all its jobs."""

import contextlib
import copy
import pickle
import socket
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from managers.base import ClusterManager
from managers.batch import BatchManager, JobInfo, Scheduler
from managers.batch.commands import numeric_order
from managers.launch import Ending, ManagerError, State, Status
from workers.driver import descriptions
from workers.errors import WorkersError
from workers.jobs import layout, processes
from workers.jobs.folder import RegistryFolder
from workers.jobs.history import Submission
from workers.store import records, values

MANAGER_FILE = "manager.private"
Listing = list[list[JobInfo]]
"""For each element: its job, then that job's successors."""

_ONLY_TO_SUBMIT = ("template", "env", "include")


def dumps_manager(manager: ClusterManager) -> bytes:
    """Pickle a manager's class and arguments twice: to ask about jobs, and to submit again.

    The second may not pickle, or load.
    """
    args, options = descriptions.arguments_of(manager)
    forms = {"ask": {name: value for name, value in options.items() if name not in _ONLY_TO_SUBMIT}, "submit": options}
    stored: list[tuple[object, bytes]] = []
    for purpose, chosen in forms.items():
        with contextlib.suppress(Exception):
            stored.append((purpose, values.dumps((type(manager), args, chosen))))
    return records.file_of(stored)


class Schedulers:
    def __init__(self, folder: RegistryFolder, login: Mapping[str, Any] | None) -> None:
        self._folder, self._login = folder, login
        self._managers: dict[str, ClusterManager] = {}
        self._connections: dict[str, Scheduler] = {}
        self._answers: dict[str, tuple[float, dict[str, JobInfo]]] = {}

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def routed(self, manager: ClusterManager) -> ClusterManager:
        """The manager, going through the registry's login if it has none of its own."""
        if self._login is None or not isinstance(manager, BatchManager) or manager.via:
            return manager
        manager = copy.copy(manager)
        vars(manager).update(self._login)
        return manager

    def manager(self, submission: Submission) -> ClusterManager:
        """A submission's manager, good only for asking and cancelling. Raises WorkersError."""
        if submission.plan.name not in self._managers:
            self._managers[submission.plan.name] = self.load_manager(submission, "ask")
        return self._managers[submission.plan.name]

    def load_manager(self, submission: Submission, purpose: str) -> ClusterManager:
        path = f"{submission.folder}/{MANAGER_FILE}"
        reader = layout.reader_of(self._folder.read(path) or b"", self._folder.path(path))
        try:
            stored = {record.label: record for record in reader}
            if purpose not in stored:
                raise pickle.UnpicklingError("it could not be stored")
            kind, args, options = pickle.loads(reader.body(stored[purpose]))
            manager: ClusterManager = kind(*args, **options)
        except Exception as error:
            raise WorkersError(f"The manager in {reader.name} cannot be loaded: {error}") from error
        # The stored `via` holds only on the host that submitted, and only if the registry has no login of its own.
        if isinstance(manager, BatchManager) and (self._login or submission.plan.submitter[0] != socket.gethostname()):
            manager.via = None
        return self.routed(manager)

    def was_given(self, submission: Submission, manager: ClusterManager) -> bool:
        """Whether that submission's manager was made as this one was."""
        try:
            stored = self.load_manager(submission, "submit")
        except WorkersError:
            return False
        return descriptions.of_manager(stored) == descriptions.of_manager(manager)

    def scheduler(self, submission: Submission) -> Scheduler:
        """The connection to a submission's scheduler. Raises ManagerError or WorkersError."""
        if submission.plan.cluster not in self._connections:
            manager = self.manager(submission)
            assert isinstance(manager, BatchManager)
            self._connections[submission.plan.cluster] = manager.connect()
        return self._connections[submission.plan.cluster]

    def forget(self) -> None:
        """Drop the cached answers, after a change to the jobs."""
        self._answers.clear()

    def listings(self, submissions: Sequence[Submission], max_age: float) -> dict[str, Listing]:
        """Each submission's listing, by its folder. One that no scheduler has heard of has no entry."""
        listings: dict[str, Listing] = {}
        by_cluster: defaultdict[str, list[Submission]] = defaultdict(list)
        for submission in submissions:
            if not submission.plan.local:
                by_cluster[submission.plan.cluster].append(submission)
            elif submission.keeper:
                infos = _local_listing(submission, remote=self._login is not None)
                listings[submission.folder] = [[info] for info in infos]
        for cluster, group in by_cluster.items():
            try:
                listings |= self._listings_of_cluster(group, max_age)
            except (ManagerError, WorkersError) as error:
                if cluster in self._connections:  # the next look logs in again
                    self._connections.pop(cluster).close()
                silent = Status(State.UNKNOWN, f"{group[0].plan.system} cannot be asked from here: {error}")
                for one in group:
                    rounds = one.ids or [[""] * len(one.elements)]
                    listings[one.folder] = [[JobInfo(id, silent) for id in ids] for ids in zip(*rounds, strict=True)]
        return listings

    def _listings_of_cluster(self, group: list[Submission], max_age: float) -> dict[str, Listing]:
        scheduler, cluster = self.scheduler(group[0]), group[0].plan.cluster
        if unconfirmed := [one for one in group if one.ids is None]:
            everything = scheduler.find()
            for one in unconfirmed:
                one.ids = _recovered_ids(one, everything)
        group = [one for one in group if one.ids]
        wanted = [id for one in group for ids in one.ids or () for id in ids if id]
        asked_at, answers = self._answers.get(cluster, (0.0, {}))
        if time.monotonic() - asked_at > max_age or not answers.keys() >= set(wanted):
            answers = scheduler.status(wanted)
            self._answers[cluster] = time.monotonic(), answers
        return {
            one.folder: [[_if_ours(one, id, answers.get(id)) for id in ids] for ids in zip(*one.ids or (), strict=True)]
            for one in group
        }


def _local_listing(submission: Submission, *, remote: bool) -> list[JobInfo]:
    """What a scheduler would say of each element of a local job."""
    host = submission.keeper[0]["process"][0]
    alive = None if remote else submission.keeper_is_alive()
    latest = {facts["element"]: facts for facts in submission.keeper if "element" in facts}
    infos = []
    for number, id in enumerate(submission.plan.local_ids()):
        code, run = latest.get(number, {}).get("code"), submission.elements[number].last_run
        if code is not None:
            status = Status(State.ENDED, "ended", Ending.EXITED)
        elif alive is None:
            status = Status(State.UNKNOWN, f"it is a local job of {host}, and only there can its process be seen")
        elif alive:
            status = Status(State.RUNNING) if number in latest else Status(State.QUEUED, "waiting for its turn")
        elif run and processes.is_alive(run["process"]):
            status = Status(State.RUNNING)
        else:
            status = Status(State.ENDED, "its processes are gone", Ending.NODE_FAILURE)
        infos.append(JobInfo(id, status, submission.plan.name, host, code))
    return infos


def _if_ours(submission: Submission, id: str, info: JobInfo | None) -> JobInfo:
    """`info` if it is of this submission, and else that of a job that is no longer listed.

    The id may now be another job's, so its name must match too. Some schedulers list only a name's start.
    """
    if info is not None and submission.plan.name.startswith(info.name[: len(submission.plan.name)]):
        return info
    return JobInfo(id, Status(State.ENDED, f"{submission.plan.system} no longer lists it", Ending.EXITED), listed=False)


def _recovered_ids(submission: Submission, everything: Sequence[JobInfo]) -> list[list[str]] | None:
    """Find the ids that a killed submitter could not note. An id that nobody knows is empty."""
    rounds: list[list[str]] = []
    for name in submission.plan.names:
        listed = {info.id for info in everything if info.name == name}
        started = [
            element.runs[min(element.runs)].get("job") if element.runs else None for element in submission.elements
        ]
        known: list[Any] = [None] * len(started) if rounds else started
        rest = sorted(listed - set(known), key=numeric_order)
        # Elements start in order, so any that the scheduler has forgotten are the first. They get the lowest id that
        # it lists, which may be that of the whole array.
        ids = [id or (rest.pop() if rest else min(listed, default="")) for id in reversed(known)][::-1]
        if any(ids):
            rounds.append(ids)
    return rounds or None
