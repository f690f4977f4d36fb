"""Giving work to a scheduler, so that a submitter may be killed at any point.

The plan appears first, all at once and for one submitter only. The scheduler then gets a job named after it, and last
the ids are noted. Whoever finds a plan without ids looks for that name. A job whose plan was given up runs nothing.
"""

import contextlib
import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence

from managers.base import ClusterManager
from managers.batch import BatchManager, Scheduler
from managers.batch import Job as BatchJob
from managers.batch.commands import Unconfirmed, retry_unconfirmed
from managers.environments import ready
from managers.launch import ManagerError, Request
from managers.local import LocalManager
from managers.script import OTHER_PYTHON
from workers.coordinator import bootstrap
from workers.errors import LaunchError, WorkersError
from workers.jobs import keeper, layout, processes
from workers.jobs.history import Submission
from workers.jobs.layout import Plan, Spec
from workers.jobs.schedulers import MANAGER_FILE, dumps_manager
from workers.jobs.store import RegistryAccess
from workers.observe.notices import notify, notify_once
from workers.store.values import PYTHON

_STOP_PATIENCE = 10.0

# Written for any Python, as it has to turn the wrong one away.
_START = """
import platform
def refuse(code, text):
    sys.stderr.write("hpc-workers: %s %s\\n" % (platform.node(), text))
    sys.exit(code)
if "%d.%d" % sys.version_info[:2] != {python!r}:
    found = "has Python %s at %s" % (platform.python_version(), sys.executable)
    needed = ", and the job needs {python}. Name one with python= or setup=, or pass packages='same'."
    refuse({other_python} + sys.version_info[1], found + needed)
import zipfile
packages, cache = {{}}, {{}}
try:
    with zipfile.ZipFile({root!a} + "/" + {library!a}) as archive:
        for path in archive.namelist():
            packages.setdefault(path.split("/")[0], {{}})[path] = archive.read(path)
except OSError as error:
    refuse({no_registry}, "cannot read the registry: %s" % error)
files = packages["workers"]  # a job keeps the release that submitted it, and an earlier one had the second name
exec(files.get("workers/snapshot/cache.py") or files["workers/shipping/cache.py"], cache)
cache["provide"](packages)
from workers.jobs.element import main
sys.exit(main({root!a}, {submission!a}, sys.argv[1]))
"""


def checked_manager(store: RegistryAccess, manager: object) -> ClusterManager:
    if not isinstance(manager, LocalManager | BatchManager):
        raise TypeError(f"A detached job takes a scheduler's manager or a LocalManager first, not {manager!r}.")
    if isinstance(manager, LocalManager) and store.login:
        raise ValueError(f"A LocalManager cannot write to a registry on {store.login['via']}. Use a local folder.")
    if isinstance(manager, BatchManager) and manager.workers_per_gpu > 1:
        raise ValueError("Each element of a detached job is a job of its own, so it cannot share a GPU. Pass gpus=1.")
    if manager.max_memory:
        raise ValueError(
            "max_memory needs a driver that stays to order larger workers. For a detached job leave it out, and"
            " resubmit what failed with a manager that has more memory."
        )
    return store.schedulers.routed(manager)


def submit(
    store: RegistryAccess,
    manager: ClusterManager,
    name: str,
    spec: Spec,
    items: Sequence[int],
    *,
    number: int = 1,
    job_files: Mapping[str, bytes] | None = None,
    anew: bool = False,
    code_of: int = 0,
    code_files: Mapping[str, bytes] | None = None,
) -> bool:
    """Publish a plan, and give it to the scheduler. False if another process got there first. Raises LaunchError.

    `job_files` are those of a new job, and `code_files` those of new code for an existing one.
    """
    job = layout.job_folder(name)
    submission = f"{job}/{number}"
    made = submission if job_files is None else job

    def attempt(scheduler: Scheduler | None, built: ClusterManager) -> bool:
        size = _items_per_element(built, scheduler, name, spec, items)
        plan = _plan(manager, scheduler, name, spec, items, size, anew, number if code_files else code_of)
        after = _ids_to_wait_for(store, spec, plan)
        files = {"plan.json": layout.dumps_json(plan), MANAGER_FILE: dumps_manager(manager), **(code_files or {})}
        if job_files is not None:
            files = {**job_files, **{f"{number}/{path}": data for path, data in files.items()}}
        if not store.folder.publish(made, files, private=made == job):  # a job's folder closes all that is in it
            return False
        try:
            ids = _send(store, built, scheduler, submission, plan, spec, after) if items else [[]]
            store.folder.write(f"{submission}/ids.json", layout.dumps_json({"ids": ids}))
        except BaseException as error:
            has_begun = isinstance(error, Unconfirmed) and store.folder.gather([submission], (".states",), {})
            _give_up(store, scheduler, plan, made)
            if has_begun:  # another try would run it twice
                raise ManagerError(str(error)) from None
            raise
        return True

    try:
        if not items:  # a generation that has all its results
            return attempt(None, manager)
        with ready(manager, notify, lambda: True) as built:
            if not isinstance(built, BatchManager):
                return attempt(None, built)
            with built.connect() as connected:
                return retry_unconfirmed(lambda _: built.in_a_form_accepted(lambda: attempt(connected, built)))
    except ManagerError as error:
        raise LaunchError(f"The job {name!r} was not submitted. {error}") from None


def _give_up(store: RegistryAccess, scheduler: Scheduler | None, plan: Plan, folder: str) -> None:
    with contextlib.suppress(WorkersError):
        store.folder.remove(folder)
    if scheduler is not None:
        with contextlib.suppress(ManagerError):
            for queued in plan.names:
                scheduler.cancel_named(queued)


def _items_per_element(
    manager: ClusterManager, scheduler: Scheduler | None, name: str, spec: Spec, items: Sequence[int]
) -> int:
    """The chunk size, or more where the site would refuse that many elements."""
    elements, rounds = math.ceil(len(items) / spec.chunk_size), 1 + spec.successors
    if elements < 2 or scheduler is None or not isinstance(manager, BatchManager):
        return spec.chunk_size
    if (room := manager.room(scheduler, BatchJob("workers-trial", "", "", array=elements * rounds))) is None:
        return spec.chunk_size
    # A tenth of the queue stays free, for the job that collects the results.
    most = room.most if room.per_array else (room.most - (room.most > 2) * math.ceil(room.most / 10)) // rounds
    if most >= elements or not room.most:
        return spec.chunk_size
    size = math.ceil(len(items) / max(most, 1))
    notify_once(
        (name, room.limit),
        f"the site has room for {room.most} jobs ({room.limit}), so the {len(items)} items of {name!r} run as"
        f" {math.ceil(len(items) / size)} jobs of up to {size} each.",
    )
    return size


def same_manager(store: RegistryAccess, submission: Submission) -> ClusterManager:
    """The manager of that submission, with the folder and the Python that were then the defaults."""
    try:
        manager, plan = store.schedulers.load_manager(submission, "submit"), submission.plan
    except WorkersError as error:
        raise WorkersError(f"{error}\nPass a manager to `resubmit`.") from error
    if not store.login:
        if (manager.cwd or plan.cwd != os.getcwd()) and os.path.isdir(plan.cwd):
            manager.cwd = plan.cwd
        if plan.executable != sys.executable and os.path.isfile(plan.executable) and not manager.packages:
            manager.python = plan.executable
    return manager


def check_python(manager: ClusterManager, spec: Spec) -> None:
    if spec.python != PYTHON and manager.python in (None, sys.executable):
        raise WorkersError(
            f"This job was submitted under Python {spec.python} and can run under no other, but this is {PYTHON}. "
            f"Resubmit it from a Python {spec.python}, or with a manager whose python= is one."
        )


def cancel(store: RegistryAccess, submission: Submission, *, mark: bool) -> None:
    """Cancel a submission.

    `mark` writes cancelled.json, which stops the jobs even if the scheduler is away. Raises WorkersError.
    """
    if mark:
        store.folder.write(f"{submission.folder}/cancelled.json", layout.dumps_json({"at": time.time()}))
    if submission.plan.local:
        give_up = time.monotonic() + _STOP_PATIENCE
        while (mark or submission.cancelled) and submission.keeper_is_alive() and time.monotonic() < give_up:
            time.sleep(0.05)
        return
    try:
        for name in submission.plan.names:
            store.schedulers.scheduler(submission).cancel_named(name)
    except ManagerError as error:
        raise WorkersError(f"The job is marked as cancelled, and will stop by itself. {error}") from None
    finally:
        store.schedulers.forget()


def _plan(
    manager: ClusterManager,
    scheduler: Scheduler | None,
    name: str,
    spec: Spec,
    items: Sequence[int],
    size: int,
    anew: bool,
    code_of: int,
) -> Plan:
    system = scheduler.manager.system if scheduler else "local"
    return Plan(
        name=layout.scheduler_name(name),
        elements=[layout.as_ranges(items[start : start + size]) for start in range(0, len(items), size)],
        successors=spec.successors if scheduler else 0,
        anew=anew,
        system=system,
        cluster=json.dumps([system, scheduler.cluster]) if scheduler else system,
        requeue_command=scheduler.requeue_command() if scheduler else None,
        warning_command=scheduler.warning_command() if scheduler else None,
        cwd=os.path.abspath(os.path.expanduser(manager.cwd or os.curdir)),
        executable=manager.python or sys.executable,
        submitter=processes.this_process(),
        created=time.time(),
        fixed_variables=list(manager.env),
        fixed_folder=manager.cwd is not None,
        max_calls=manager.max_calls,
        code_of=code_of,
    )


def _ids_to_wait_for(store: RegistryAccess, spec: Spec, plan: Plan) -> list[str]:
    ids = []
    for name in () if plan.local else spec.after:
        for submission, id in store.look(name, max_age=0).live_ids():
            if submission.plan.cluster != plan.cluster:
                raise ValueError(
                    f"after= names {name!r}, which is not on the same cluster, so {plan.system} cannot wait for it. "
                    "Wait for it first."
                )
            ids.append(id)
    return ids


def _send(
    store: RegistryAccess,
    manager: ClusterManager,
    scheduler: Scheduler | None,
    submission: str,
    plan: Plan,
    spec: Spec,
    after: list[str],
) -> list[list[str]]:
    root = store.folder.root
    program = bootstrap.as_input(_start_program(root, submission, spec))
    if isinstance(manager, LocalManager):
        return [keeper.start(manager, root, submission, plan, spec, [*bootstrap.ARGS, plan.name], program)]
    assert isinstance(manager, BatchManager) and scheduler
    rounds: list[list[str]] = []
    for name in plan.names:
        # On every scheduler, a detached job is the job of one worker with another input and another argument.
        request = Request(name, bootstrap.ARGS, program, listen=str, accept=lambda _: None, count=1)
        job = dataclasses.replace(
            manager.worker_job(request, plan.name, store.folder.path(layout.log_stem(submission))),
            array=len(plan.elements) if len(plan.elements) > 1 else None,
            max_running=(spec.max_running or manager.n) if len(plan.elements) > 1 else None,
            after_any=tuple(rounds[-1] if rounds else after),
            requeue=True,
            append=True,
        )
        rounds.append(scheduler.submit(job))
    return rounds


def _start_program(root: str, submission: str, spec: Spec) -> str:
    """What a job's Python runs first, with the plan's name as its argument."""
    codes = {"other_python": OTHER_PYTHON, "no_registry": layout.NO_REGISTRY}
    return _START.format(root=root, submission=submission, library=spec.code["library"], python=spec.python, **codes)
