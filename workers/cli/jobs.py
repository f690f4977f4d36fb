"""List the detached jobs in a registry's folder, or act on one of them."""

import argparse
import datetime
import io
import os
import re
import sys
import traceback

from workers.cli.table import print_table
from workers.errors import Requeue, WorkersError
from workers.jobs.job import Job
from workers.jobs.registry import Registry
from workers.jobs.status import JobStatus

_VERBS = ("list", "logs", "errors", "cancel", "resubmit", "debug")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("action", nargs="?", default="list", choices=_VERBS, help="default: list")
    parser.add_argument("name", metavar="NAME", nargs="?", help="the job; without it, list and errors cover all")
    parser.add_argument("item", metavar="ITEM", nargs="?", type=int, help="one item of a map: logs, resubmit, debug")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("-f", "--follow", action="store_true", help="with logs: go on until the job has ended")
    how.add_argument("--search", metavar="PATTERN", help="with logs: only the lines that match, by item")
    parser.add_argument("--via", metavar="HOST", help="the SSH host on which the folder lies")
    parser.add_argument("--ssh-config", metavar="FILE", help="the ssh_config file for --via")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a job may print what this terminal cannot
    action, name, item = arguments.action, arguments.name, arguments.item
    with Registry(arguments.folder, via=arguments.via, ssh_config=arguments.ssh_config) as registry:
        if not registry:
            raise WorkersError(f"There are no jobs in {arguments.folder}.")
        try:
            job = None if name is None else registry[name]
        except KeyError as error:
            raise WorkersError(error.args[0]) from None
        if job is None or action in ("list", "errors"):
            statuses = [job.status()] if job else list(registry.status().values())
            (_print_errors if action == "errors" else _print_items if job else _print_jobs)(statuses)
        elif item is not None and not 0 <= item < len(job.status().items):
            raise WorkersError(f"The job {name!r} has no item {item}.")
        elif action == "logs":
            _print_logs(job, arguments)
        elif action == "cancel":
            print(f"Cancelled {name}." if job.cancel() else f"{name} had already ended.")
        elif action == "resubmit":
            _resubmit(job, item)
        else:
            _debug(job, item or 0)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    action, refuse = arguments.action, arguments.parser.error
    if arguments.name is None and action not in ("list", "errors"):
        refuse(f"{action} needs the name of a job")
    if action != "logs" and (arguments.follow or arguments.search is not None):
        refuse("--follow and --search go with logs")
    if arguments.item is not None and (action in ("list", "errors", "cancel") or arguments.follow):
        refuse(f"{'--follow' if arguments.follow else action} takes a whole job, not one item")
    if arguments.ssh_config is not None and not arguments.via:
        print("note: --ssh-config goes with --via, and has no effect here", file=sys.stderr)
    try:
        re.compile(arguments.search or "")
    except re.error as error:
        refuse(f"--search takes a regular expression: {error}")


def _print_jobs(statuses: list[JobStatus]) -> None:
    rows = []
    for job in statuses:
        counts = ", ".join(f"{n} {state}" for state, n in job.counts.items()) if len(job.items) > 1 else ""
        rows.append([job.name, job.id, job.state, counts, *_usage(job.run_time, job.peak_memory), _line(job.reason)])
    print_table(["NAME", "JOB", "STATE", "ITEMS", "TIME", "MEMORY", "REASON"], rows)


def _print_items(statuses: list[JobStatus]) -> None:
    rows = [
        [str(n), item.id, item.state, *_usage(item.run_time, item.peak_memory), _line(item.reason)]
        for n, item in enumerate(statuses[0].items)
    ]
    print_table(["ITEM", "JOB", "STATE", "TIME", "MEMORY", "REASON"], rows)


def _print_errors(statuses: list[JobStatus]) -> None:
    for job in statuses:
        for n, item in enumerate(job.items):
            if item.state in ("failed", "lost"):
                print(f"{job.name}{f' {n}' if len(job.items) > 1 else ''}: {item.reason}")


def _print_logs(job: Job, arguments: argparse.Namespace) -> None:
    if arguments.follow:
        for line in job.follow():
            print(line, flush=True)
    elif arguments.search is not None:
        for item, lines in job.search(arguments.search).items():
            if arguments.item in (None, item):
                print(*(f"{item}: {line}" for line in lines), sep="\n")
    else:
        sys.stdout.write(job.logs(arguments.item))


def _resubmit(job: Job, item: int | None) -> None:
    before = job.id
    after = job.resubmit(items=None if item is None else [item]).id
    print(f"Resubmitted {job.name} as {after}." if after != before else f"{job.name} has nothing to run again.")


def _debug(job: Job, item: int) -> None:
    sys.path.append(os.getcwd())  # for today's modules: the installed command does not look there
    try:
        value = job.run_here(item, debug=True)
    except WorkersError:
        raise
    except (Exception, Requeue) as error:  # the item's own, which is no bug of ours
        raise WorkersError("".join(traceback.format_exception_only(error)).rstrip()) from None
    print(repr(value))


def _usage(seconds: float | None, memory: int | None) -> tuple[str, str]:
    time = "" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))
    return time, f"{memory >> 20} MiB" if memory else ""


def _line(text: str) -> str:
    return text.partition("\n")[0]
