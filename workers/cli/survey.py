"""Finding this user's hpc-workers jobs on every cluster that we know how to reach."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from managers import SlurmManager, find_manager
from managers.base import ROUTE_OPTIONS, ClusterManager
from managers.batch import BatchManager, JobInfo, Scheduler
from managers.launch import ManagerError, State
from managers.queues.files import Queue, all_queues
from managers.queues.recipe import Recipe
from managers.queues.remote import Logins
from workers.cli import targets

_WORKERS = re.compile(r"workers-[0-9a-f]{12}(-\d+)?(-try\d+)?")
"""The name of a job of workers. The suffixes are for a part of a split array, and for a repeated submission."""
_DETACHED = re.compile(r"([\w.-]+\.)?workers-job-[0-9a-f]{12}(-\d+)?")


@dataclass
class Found:
    """A job that is waiting or running."""

    info: JobInfo
    scheduler: Scheduler
    ids: set[str] = field(default_factory=set)
    """The job's ids. It has two if its cluster is reached in two ways: `12` and `12@east`."""

    @property
    def detached(self) -> bool:
        return bool(_DETACHED.fullmatch(self.info.name))


@dataclass
class JobSurvey:
    jobs: list[Found] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why the list may be incomplete."""

    def report_problems(self) -> int:
        """Print the problems, and return the exit status."""
        sys.stdout.flush()
        for problem in dict.fromkeys(self.problems):
            print(f"not asked: {problem}", file=sys.stderr)
        return 1 if self.problems else 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--on", metavar="QUEUE", help="only the cluster of this queue, or of a manager such as slurm")
    targets.add_options(parser)


@contextlib.contextmanager
def survey(arguments: argparse.Namespace) -> Iterator[JobSurvey]:
    """Find the user's jobs. The schedulers stay connected until the block ends."""
    if arguments.options and not arguments.on:
        arguments.parser.error("-o needs --on, as in `--on slurm -o via=login`.")
    result = JobSurvey()
    with Logins(_announce) as logins, contextlib.ExitStack() as held, ThreadPoolExecutor(8) as threads:

        def ask(manager: BatchManager) -> list[Found]:
            try:
                if manager.via:
                    logins.open(manager)
                scheduler = held.enter_context(manager.connect())
                jobs = [Found(info, scheduler) for info in scheduler.find() if _is_ours(info)]
                siblings = _sibling_clusters(scheduler) if everywhere else []
            except ManagerError as error:
                result.problems.append(str(error))
                return []
            return jobs + [job for sibling in siblings for job in ask(sibling)]

        everywhere = not arguments.on
        managers = (
            _all_managers(arguments.config, result.problems, logins) if everywhere else [_chosen(arguments, logins)]
        )
        unique: dict[tuple[str, str], Found] = {}
        for jobs in threads.map(ask, managers):
            for job in jobs:
                bare = job.info.id.removesuffix(f"@{job.scheduler.cluster}")
                unique.setdefault((job.info.name, bare), job).ids.add(job.info.id)
        result.jobs = sorted(unique.values(), key=_order)
        yield result


def _announce(host: str) -> None:
    sys.stderr.write(f"logging in to {host}\n")  # in one piece, since several threads log in


def _is_ours(info: JobInfo) -> bool:
    return info.status.state is not State.ENDED and any(name.fullmatch(info.name) for name in (_WORKERS, _DETACHED))


def _order(job: Found) -> tuple[str, str, list[int]]:
    return job.scheduler.shell.host or "", job.scheduler.cluster, list(map(int, re.findall(r"\d+", job.info.id)))


def _chosen(arguments: argparse.Namespace, logins: Logins) -> BatchManager:
    target = targets.resolve(arguments.on, arguments.config)
    if isinstance(target, Queue) and not arguments.options:
        manager = Recipe(target, logins=logins).connection()
    else:
        manager = targets.build(target, arguments.options, logins=logins)
    if not isinstance(manager, BatchManager):
        raise ValueError(f"{type(manager).__name__} has no queue of jobs: its workers end with their driver.")
    return manager


def _all_managers(config: str | None, problems: list[str], logins: Logins) -> list[BatchManager]:
    """A manager for each way of reaching a scheduler: this machine's own, and those of the queues."""
    found: list[ClusterManager] = [find_manager(name)()] if (name := targets.local_scheduler()) else []
    try:
        queues = all_queues(config)
    except ValueError as error:
        if config is not None:
            raise
        queues = []
        problems.append(str(error))
    for queue in queues:
        try:
            found.append(Recipe(queue, logins=logins).connection())
        except (ValueError, ManagerError) as error:
            problems.append(f"queue {queue.full_name}: {error}")
    ways = {_way(manager): manager for manager in reversed(found) if isinstance(manager, BatchManager)}
    if not ways and not problems:
        raise ValueError("No scheduler is on PATH or in a queue file. For one behind SSH: --on slurm -o via=HOST")
    return list(reversed(ways.values()))


def _way(manager: BatchManager) -> str:
    names = ("system", *ROUTE_OPTIONS, "prefix", "bin_dir", "cluster", "scheduler")
    return repr([getattr(manager, name, None) for name in names])


def _sibling_clusters(scheduler: Scheduler) -> list[BatchManager]:
    """A manager for each Slurm cluster that `cluster=` reaches, with or without a queue file."""
    manager = scheduler.manager
    if not isinstance(manager, SlurmManager) or manager.cluster or manager.prefix:
        return []
    done = scheduler.run(["sacctmgr", "--noheader", "--parsable2", "show", "clusters", "format=Cluster,ControlHost"])
    running = re.findall(r"^([\w.-]+)\|\S", done.stdout, re.MULTILINE) if done.code == 0 else []
    return [
        SlurmManager(
            cluster=name,
            via=manager.via,
            ssh_config=manager.ssh_config,
            ssh_command=manager.ssh_command,
            bin_dir=manager.bin_dir,
        )
        for name in (running if len(running) > 1 else [])
    ]
