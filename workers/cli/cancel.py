"""Cancel jobs that `workers status` lists. No other job is ever touched: not another user's, nor another program's.

If any argument is not one of those jobs, nothing is cancelled. A name is the job's whole name at the scheduler.
"""

import argparse
import re

from managers.batch import Scheduler
from managers.launch import ManagerError
from workers.cli import survey
from workers.cli.survey import Found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", metavar="JOB", nargs="*", help="an id, an array's id for all of it, or a name")
    parser.add_argument(
        "--all",
        action="store_true",
        help="all workers, also a named cluster's; detached jobs are cancelled only by id or name",
    )
    survey.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.jobs) == arguments.all:
        arguments.parser.error("Name the jobs, as `workers status` lists them, or give --all, but not both.")
    with survey.survey(arguments) as found:
        status = found.report_problems()
        # Every name is resolved first, so that one mistake cancels nothing.
        chosen = [job for word in arguments.jobs for job in _matching(word, found.jobs)]
        if arguments.all:
            chosen = [job for job in found.jobs if not job.detached]
        by_scheduler: dict[Scheduler, dict[str, Found]] = {}
        for job in chosen:
            by_scheduler.setdefault(job.scheduler, {})[job.info.id] = job
        failures = []
        for scheduler, jobs in by_scheduler.items():
            try:
                scheduler.cancel(list(jobs))
            except ManagerError as error:
                failures.append(str(error))
            else:
                print(*(f"cancelled {id} ({job.info.name})" for id, job in jobs.items()), sep="\n")
    if failures:
        raise ManagerError("\n".join(failures))
    if not chosen:
        print("There were no workers to cancel.")
    if arguments.all and (spared := sum(job.detached for job in found.jobs)):
        print(f"Detached jobs left alone: {spared}")
    return status


def _matching(word: str, jobs: list[Found]) -> list[Found]:
    matches = [job for job in jobs if word in (job.info.name, *job.ids, *map(_whole_array, job.ids))]
    if not matches and (names := sorted({job.info.name for job in jobs if job.info.name.startswith(f"{word}.")})):
        # Jobs of different registries may have the same name of their own.
        raise ValueError(f"Give the job's whole name: {' or '.join(names)}. Nothing was cancelled.")
    if not matches:
        raise ValueError(f"{word} is not one of your hpc-workers jobs (see `workers status`). Nothing was cancelled.")
    if len(names := sorted({job.info.name for job in matches})) > 1:
        raise ValueError(f"{word} is on several clusters. Give its name: {' or '.join(names)}. Nothing was cancelled.")
    return matches


def _whole_array(id: str) -> str:
    """The id without its array index, which schedulers write as `12_3`, `12.3` or `12[3]`."""
    return re.sub(r"^(\d+)(?:[_.]\d+(?=@|$)|\[\d+\])", r"\1", id)
