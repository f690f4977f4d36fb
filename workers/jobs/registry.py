"""Registry: jobs that outlive the script that submitted them."""

import contextlib
import itertools
import math
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from managers.base import ClusterManager, PathLike, whole_number
from managers.batch import BatchManager
from workers.client.options import Duration, time_limit, with_hints
from workers.errors import WorkersError
from workers.jobs import advice, commands, layout, renewing, storing, submitting
from workers.jobs.evidence import Evidence
from workers.jobs.history import JobHistory
from workers.jobs.job import Job
from workers.jobs.store import Look, RegistryAccess
from workers.jobs.work import Arguments, JobWork
from workers.maps.job import UNFINISHED, JobStatus
from workers.maps.spec import check_files, checked_spec
from workers.observe.notices import flush_notices
from workers.observe.text import listed, size
from workers.protocol.calls import MAX_REQUEUES
from workers.serialize import annotations
from workers.serialize.clones import as_drawn
from workers.serialize.overlaps import Overlaps
from workers.store import keys
from workers.store.former.comparing import digest_of_arguments
from workers.store.reuse import Choices, Stale
from workers.threads import in_background
from workers.worker.system import family, inside

if TYPE_CHECKING:
    from numpy.random import SeedSequence

# Drawing all the items of a detached map, within limits that an endless iterator soon reaches.

_MOST_ITEMS = 10_000_000
_MOST_FROM_ITERATORS = 1_000_000
_MOST_MEMORY = 2 << 30
_LARGEST_DRAW = 256


def all_items(iterables: Sequence[Iterable[Any]]) -> list[Arguments]:
    """Draw all of a map's items from its iterables. Raises ValueError if there are too many."""
    lengths = list(map(_length, iterables))
    rows = zip(*map(as_drawn, iterables), strict=False)
    if min(lengths) <= _MOST_ITEMS:
        most, memory, why = _MOST_ITEMS, math.inf, f"at most {_MOST_ITEMS:,}"
    elif math.inf not in lengths:
        raise _refusal(f"at most {_MOST_ITEMS:,}")
    else:
        # Storing the items takes twice their memory again, and a control group's limit kills without an error.
        most, memory = _MOST_FROM_ITERATORS, min(_MOST_MEMORY, (family.memory_limit() or sys.maxsize) // 3)
        why = f"from an iterator at most {most:,}, in {size(memory)} of memory. If yours ends, pass a list"
    items: list[Arguments] = []
    before = inside.peak_memory()
    try:
        while drawn := list(itertools.islice(rows, min(len(items) // 8 + 1, _LARGEST_DRAW))):
            items += [(args, {}) for args in drawn]
            if len(items) > most or inside.peak_memory() - before > memory:
                raise _refusal(why)
    except MemoryError as error:
        count = len(items)
        items.clear()
        raise _refusal(f"{why}. This process ran out of memory after {count:,}") from error
    except ValueError:
        items.clear()  # a notebook keeps the traceback, and with it this frame
        raise
    return items


def _length(iterable: Any) -> float:
    """An iterable's length, or infinity if it is not known."""
    try:
        return len(iterable)
    except OverflowError:
        return sys.maxsize
    except TypeError:
        return math.inf


def _refusal(limit: str) -> ValueError:
    return ValueError(f"Nothing was submitted. A detached map takes all its items at once, and {limit}.")


# The registry

After = Job | str | Iterable[Job | str]
_NAME = re.compile(r"\w(?:[\w .,=+@-]{0,98}[\w,=+@-])?")
_LARGEST_ARRAY = 1000
"""The largest array job that Slurm and LSF allow, unless a site says otherwise."""
_LOCAL_CHUNKS_PER_WORKER = 4


class Registry(Mapping[str, Job]):
    """A folder of detached jobs, by name. It is made at the first submission, and the nodes must be able to write it.

    Args:
        via: the SSH host on which the folder lies and the scheduler's commands run. A manager's own `via` does the
            same for the jobs that it submits.
        ssh_config: the ssh_config file for `via`.
        ssh_command: the ssh program to use for `via`.

    Raises:
        ValueError: `folder` is empty.
        KeyError: from `registry[name]`, if there is no such job.
        WorkersError: from every method, if the folder cannot be used or is of a later version.

    Your own files and folders under `jobs/` are never listed or removed, and no job can take their names. A registry
    lists only the jobs that its user can read.

    The scheduler lists the job `fits` as `fits.workers-job-` and twelve random hex digits. A job is not counted as
    lost just because the scheduler does not answer. Local jobs do not queue behind each other: two with
    `LocalManager(4)` may use eight processes.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        via: str | None = None,
        ssh_config: PathLike | None = None,
        ssh_command: str | Sequence[str] | None = None,
    ) -> None:
        self._path = os.fspath(folder)
        if not self._path:
            raise ValueError("A registry needs a folder.")
        self._stores: dict[str | None, RegistryAccess] = {}
        self._store = self._open(via, None if ssh_config is None else os.fspath(ssh_config), ssh_command)

    @with_hints
    def submit(
        self,
        manager: ClusterManager,
        f: Callable[..., Any],
        /,
        *args: Any,
        name: str | None = None,
        after: After = (),
        successors: int = 0,
        stale: Stale = "auto",
        ignore: Iterable[str] = (),
        **kwargs: Any,
    ) -> Job:
        """Have `f(*args, **kwargs)` run as a job, and return at once. For `f`'s own `name`, use `functools.partial`.

        Args:
            manager: a scheduler's manager or a LocalManager. Its resources are those of one worker.
            name: if a job has it already, that job is returned, and runs what has no good result. By default a new one
                is made up.
            after: jobs of this registry, or their names, that must succeed first.
            successors: how many further jobs to queue behind it, for a site whose nodes cannot requeue a job.
            stale, ignore: as for `pmap`.

        Raises:
            LaunchError: the scheduler refused it. Nothing is left in the registry or the queue.
            StaleResults: see `stale`. Nothing was submitted.
            WorkersError: the name is taken by another kind of job, by one that still runs another function, or by a
                file or folder that is no job.
            pickle.PicklingError: the function or an argument cannot be pickled.
            TypeError: the manager cannot run detached jobs, or `f` is no function.
            ValueError: a name that cannot be a folder's, a dependency that cannot be waited for, or an `include` or a
                project that cannot be copied.

        It starts one process, whatever the manager's number of workers. A scheduler can wait only for jobs of its own
        cluster, and a local job for any. A named job is also out of date when a job that it waits for or reads has run
        again.

        Files:
            - Data files in `include=` are put in the job's working folder. If you edit one there, the queued job
              fails. Jobs that include different versions of a file each need their own `cwd=`.
            - A module's `__file__` points to where the script found it, so the job reads the files beside it as they
              are when it runs. This does not hold for `run`, in a new Python that a job starts, or for a package in
              `include=`.
            - A folder without `__init__.py` is copied only if an import or a dotted name leads into it. The name may
              be in the arguments, the script or an included configuration file. Any other such folder is imported from
              your project, if the node sees it.
        """
        for keyword, is_given in (("stale", stale != "auto"), ("ignore", ignore != ())):
            if is_given and _takes(f, keyword):
                raise TypeError(f"{keyword}= is the job's option, and {_title(f)} takes it too. Use functools.partial.")
        call = JobWork(
            "call", f, [(args, kwargs)], _title(f), overlaps=Overlaps.of_call(f, args, kwargs, storing.streams_now(f))
        )
        return self._add(manager, call, name, after, successors, Choices.checked(stale, ignore))

    @with_hints
    def map(
        self,
        manager: ClusterManager,
        f: Callable[..., Any],
        /,
        *iterables: Iterable[Any],
        name: str | None = None,
        after: After = (),
        successors: int = 0,
        chunk_size: int | None = None,
        max_running: int | None = None,
        seed: "int | SeedSequence | None" = None,
        timeout: Duration | None = None,
        retries: int = 0,
        stale: Stale = "auto",
        ignore: Iterable[str] = (),
        folder: PathLike | Callable[..., PathLike] | None = None,
        needs: None = None,
    ) -> Job:
        """Like `submit`, for `map(f, *iterables)` as one array job.

        It takes up to 10 million items, or from iterators a million in 2 GiB of memory, and else raises ValueError.

        Args:
            chunk_size: items for each element of the array. By default the fewest that keep it within 1000 elements.
            max_running: how many elements may run at once. By default the manager's number of workers, if it has one.
            seed: as for `pmap`.
            timeout: how long each item may run, in seconds or as "5m". It then fails with CallTimeout.
            retries: further attempts for an item that raised or timed out.
            folder: as for `pmap`. The folders wait in the registry until the job's results are asked for.

        Iterators may also fill at most a third of a control group's memory limit. Pass a list if a larger one does
        end.

        `timeout` is for each attempt. An overdue item is interrupted, and killed a second later. The rest of its chunk
        goes on. A retry starts at once, from the item's checkpoint. `timeout` and `retries` are fixed at the first
        submission.

        On Slurm, a map that would exceed MaxArraySize or MaxSubmitJobs takes larger chunks, and says so. Allow for
        that in `time`. Under MaxSubmitJobs it counts its `successors`, and leaves a tenth of the room free for a job
        that collects the results. With no room at all, or over another scheduler's limit, it raises LaunchError.
        """
        title = _title(f)
        spec = checked_spec(f, iterables, seed, folder)._replace(star=True)
        if needs is not None:
            raise ValueError(
                "All items of a detached map have the resources of its manager, so it takes no needs=. Submit a map for"
                " each kind of item, or use a named map."
            )
        chunk_size = whole_number("chunk_size", chunk_size, least=1)
        max_running = whole_number("max_running", max_running, least=1)
        timeout = time_limit(timeout)
        retries = whole_number("retries", retries, least=0) or 0
        overlaps = Overlaps.of(f, dict(enumerate(iterables)), storing.streams_now(f))
        items = all_items(overlaps.watching(iterables) if overlaps else iterables)
        check_files(spec, [args for args, _ in items], is_stored=True)
        mapped = JobWork(
            "map", f, items, title, spec.seed, timeout=timeout, retries=retries, folders=spec.folders, overlaps=overlaps
        )
        return self._add(
            manager, mapped, name, after, successors, Choices.checked(stale, ignore), chunk_size, max_running
        )

    @with_hints
    def run(
        self,
        manager: ClusterManager,
        command: str | Sequence[PathLike] | os.PathLike[str],
        /,
        *,
        name: str | None = None,
        after: After = (),
    ) -> Job:
        """Like `submit`, for a shell line, a list of words, or the `Path` of a script, which is copied now.

        Also raises ValueError for an empty command, and OSError for a script that cannot be read.

        A command's name refuses any other work, and `resubmit` cannot give it new code.
        """
        return self._add(manager, commands.of_command(command), name, after, 0, Choices())

    def status(self) -> dict[str, JobStatus]:
        """The status of every job, with one query to each cluster. A job with a damaged description counts as lost."""
        return {
            name: look.status if isinstance(look, Look) else JobStatus(name, "", "lost", str(look), {}, None, None, [])
            for name, look in self._store.look_at(self._store.names()).items()
        }

    def remove(self, name: str) -> None:
        """Delete a job's folder, with its results and logs.

        Raises KeyError, or WorkersError if the job is queued or running, or if one that needs it is.

        A job needs another that it has in `after`, among its arguments, or in a global of its function.
        """
        look = self._store.look_at([self[name].name], max_age=0).get(name)
        if isinstance(look, Look) and look.status.state in UNFINISHED:
            raise WorkersError(f"The job {name!r} is still {look.status.state}. Cancel it first.")
        if waiting := self._store.waiting_for(name):
            raise WorkersError(
                f"The job {name!r} is still needed by {listed(list(map(repr, waiting)))}. Wait for that, or cancel"
                " it first."
            )
        self._store.folder.remove(layout.job_folder(name))
        if self._store.folder.names(layout.inputs_folder(name)):
            self._store.folder.remove(layout.inputs_folder(name))

    def close(self) -> None:
        """End the SSH logins, if there are any. The jobs go on, and the next use logs in again."""
        for store in self._stores.values():
            store.close()

    def __getitem__(self, name: str) -> Job:
        if not self._store.has(name):
            names = self._store.names()
            known = f"It has {', '.join(names[:20])}{', ...' * (len(names) > 20)}" if names else "It has none"
            closed = self._store.closed_note()
            raise KeyError(f"There is no job {name!r} in the registry {self._store.folder}. {known}.{closed}")
        return Job(self._store, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.names())

    def __len__(self) -> int:
        return len(self._store.names())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Registry({str(self._store.folder)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Registry, (self._store.folder.root,)

    def _open(self, via: str | None, ssh_config: str | None, ssh_command: str | Sequence[str] | None) -> RegistryAccess:
        if via not in self._stores:
            login = {"via": via, "ssh_config": ssh_config, "ssh_command": ssh_command} if via else None
            store = self._stores[via] = RegistryAccess(self._path, login)
            for part in (store.schedulers, store.folder):
                weakref.finalize(store, in_background, part.close).atexit = False
        return self._stores[via]

    def _store_for(self, manager: ClusterManager) -> RegistryAccess:
        if not isinstance(manager, BatchManager) or not manager.via:
            return self._store
        if self._store.login and self._store.login["via"] != manager.via:
            raise ValueError(
                f"This registry is on {self._store.login['via']}, but the manager has via={manager.via!r}."
            )
        store = self._open(manager.via, manager.ssh_config, manager.ssh_command)
        if not self._store.login and not self._store.exists():
            self._store = store
        return store

    def _add(
        self,
        manager: ClusterManager,
        work: JobWork,
        name: str | None,
        after: After,
        successors: int,
        choices: Choices,
        chunk_size: int | None = None,
        max_running: int | None = None,
    ) -> Job:
        store = self._store_for(manager)
        manager = submitting.checked_manager(store, manager)
        name = _checked_name(name, work.title)
        if (whole_number("successors", successors, least=0) or 0) > MAX_REQUEUES:
            raise ValueError(f"successors can be at most {MAX_REQUEUES}, not {successors}")
        waits_for = _dependencies(store, after)
        if (present := store.folder.jobs(name).get(name)) not in (None, "job"):
            what = "you may not read it" if present == "closed" else "it is no job"
            raise WorkersError(f"{store.folder.path(layout.job_folder(name))} exists, and {what}. Choose another name.")
        evidence = None if work.kind == "command" else Evidence(store, manager, work, waits_for)

        def describe(to_run: int) -> renewing.Described:
            most = _LARGEST_ARRAY if isinstance(manager, BatchManager) else _LOCAL_CHUNKS_PER_WORKER * (manager.n or 1)
            size = chunk_size or -(-(to_run or len(work.items)) // most) or 1
            about_code, files = storing.store_code(store, name, manager, work, evidence, size)
            spec = layout.Spec(
                kind=work.kind,
                title=work.title,
                count=len(work.items),
                chunk_size=size,
                arguments_digest=evidence.grid if evidence else digest_of_arguments(work.kind, None, work.items),
                after=waits_for,
                seed=work.seed,
                max_running=max_running,
                successors=successors,
                created=time.time(),
                hash_seed=manager.worker_environment().get("PYTHONHASHSEED"),
                timeout=work.timeout,
                retries=work.retries,
                **about_code,
            )
            return spec, files | {"job.json": layout.dumps_json(spec)}

        if not (store.exists() and present):
            spec, files = describe(len(work.items))
            if (
                submitting.submit(store, manager, name, spec, range(spec.count), job_files=files)
                if spec.count
                else store.folder.publish(layout.job_folder(name), files)
            ):
                advice.on_submission(manager, spec)
                flush_notices()
                return Job(store, name)
        is_renewed = None
        while is_renewed is None:
            _refuse_other_work(store, (look := store.look(name, max_age=0)).history, work)
            is_renewed = bool(evidence) and renewing.renew(store, look, manager, work, evidence, choices, describe)  # type: ignore[arg-type]
        return Job(store, name) if is_renewed else _reattach(store, look, manager, work)


def _refuse_other_work(store: RegistryAccess, history: JobHistory, work: JobWork) -> None:
    """Raise WorkersError if the job is of another kind, or is another command: a command has no evidence to compare."""
    spec, name = history.spec, history.name
    if spec.kind != work.kind:
        difference = f"which is a {spec.kind} and no {work.kind}"
    elif work.kind == "command" and spec.arguments_digest != digest_of_arguments(work.kind, None, work.items):
        difference = "with another command"
    else:
        return
    raise WorkersError(
        f"The registry {store.folder} already has a job {name!r}, {difference}. Choose another name, or delete that"
        f" job with `registry.remove({name!r})`."
    )


def _reattach(store: RegistryAccess, look: Look, manager: ClusterManager, work: JobWork) -> Job:
    name = look.history.name
    while look.history.submissions and look.history.submissions[-1].ids is None:
        last = look.history.submissions[-1]
        if any(found.interrupted for (number, _), found in look.element_statuses.items() if number == last.number):
            return Job(store, name).resubmit(manager)
        if last.settled or last.folder in look.listings:
            break
        time.sleep(0.5)  # another process is submitting it, or was until a moment ago
        look = store.look(name)
    advice.on_submitting_again(store, look, manager, work)
    return Job(store, name)


def _takes(f: Callable[..., Any], keyword: str) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return keyword in annotations.signature(f).parameters.keys() - getattr(f, "keywords", {}).keys()
    return False


def _title(f: Callable[..., Any]) -> str:
    if not callable(f):
        raise TypeError(f"After the manager comes the function, not {f!r}. For a shell command, use `run`.")
    return keys.function_name(f).rpartition("<locals>.")[2]


def _checked_name(name: str | None, title: str) -> str:
    if name is None:
        # Anyone can see a name, and a shell line may begin with `TOKEN=value`.
        words = re.findall(r"\w+", os.path.basename(title.partition("=")[0]), re.ASCII)
        return f"{'-'.join(words)[:40] or 'job'}-{os.urandom(4).hex()}"
    if not isinstance(name, str):
        raise TypeError(f"name must be text, not {name!r}")
    if not _NAME.fullmatch(name) or len(name.encode()) > 200:
        raise ValueError(
            f"{name!r} cannot name a job, since it becomes a folder. Use up to 100 letters, digits, spaces and "
            "_.,=+@- that begin with a letter or a digit, and do not end in a space or a dot."
        )
    return name


def _dependencies(store: RegistryAccess, after: After) -> list[str]:
    given = [after] if isinstance(after, Job | str) else list(after or ())
    for job in given:
        elsewhere = isinstance(job, Job) and job._store.folder.root != store.folder.root
        if elsewhere or not store.has(job.name if isinstance(job, Job) else job):
            raise ValueError(f"after= takes jobs of the registry {store.folder}, or their names. It has no {job!r}.")
    return [job.name if isinstance(job, Job) else job for job in given]
