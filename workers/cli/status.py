"""List your hpc-workers jobs that wait or run: on this machine's scheduler, and on those of all queues.

It also asks the other clusters in Slurm's accounting, and logs in once to each queue's SSH host. A cluster that cannot
be asked is named, and the status is then 1. Workers in a step of your own allocation are not jobs.
"""

import argparse
import json

from workers.cli import survey
from workers.cli.output import print_table

_JSON_VERSION = 1
_COLUMNS = ("id", "name", "state", "node", "scheduler", "via", "reason")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    survey.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with survey.survey(arguments) as found:
        jobs = list(map(_record, found.jobs))
    if arguments.json:
        print(json.dumps({"version": _JSON_VERSION, "jobs": jobs, "problems": found.problems}, indent=2))
    elif jobs:
        print_table([name.upper() for name in _COLUMNS], [[job[name] or "" for name in _COLUMNS] for job in jobs])
    elif not found.problems:
        print("You have no hpc-workers jobs.")
    return found.report_problems()


def _record(job: survey.Found) -> dict[str, str | None]:
    status, scheduler = job.info.status, job.scheduler
    return {
        "id": job.info.id,
        "name": job.info.name,
        "kind": "detached" if job.detached else "workers",
        "state": status.state.value,
        "reason": status.reason if status.reason.lower() not in ("", status.state.value) else None,
        "node": job.info.node or None,
        "scheduler": scheduler.manager.system,
        "cluster": scheduler.cluster or None,
        "via": scheduler.shell.host,
    }
