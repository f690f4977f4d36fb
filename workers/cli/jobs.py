"""List the jobs of a registry, a journal or a named cluster, or act on one of them.

A journal can only be read, and shows the results of every version of the code. "wait" has status 0 only if the job is
done. "debug" and the options of "resubmit" are for registries. Showing inputs or results unpickles them, which may
import your modules.

"resubmit -o memory=8G" changes an option of the last manager; env, setup, options and include add to it. If that
manager came from a queue with a template, -o also sets the template's variables, and the queue's limits apply as they
were at submission. For other queues, only --on checks the limits.

"results" prints CSV in UTF-8, with lists and dicts as JSON. Text that a spreadsheet would take for a formula, a number
or a date gets an apostrophe before it. With --json, text stays as it is, NaN and infinity become text, arrays become
lists, and other objects their repr.
"""

import argparse
import contextlib
import datetime
import io
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence

from managers.base import ClusterManager
from managers.batch import BatchManager
from managers.local import LocalManager
from managers.units import parse_duration
from workers import cluster_folder
from workers.cli import output, reaching, targets
from workers.cli.output import print_table
from workers.errors import Requeue, WorkersError
from workers.jobs import reading, submitting
from workers.jobs.job import Job
from workers.jobs.registry import Registry
from workers.jobs.revising import project_on_path
from workers.maps.job import BaseJob as AnyJob
from workers.maps.job import JobStatus, apart_from
from workers.maps.journal_job import jobs_in
from workers.observe.text import as_text, describe_call
from workers.store.journal import Journal

_VERBS = ("list", "logs", "errors", "results", "wait", "cancel", "resubmit", "remove", "debug")
_FLAGS_OF = {
    "results": {"json": "--json"},
    "wait": {"timeout": "--timeout"},
    "resubmit": {"code": "--code", "on": "--on", "options": "-o", "config": "--config"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", help="a registry or a journal; none with --cluster")
    parser.add_argument("action", metavar="ACTION", nargs="?", help=f"{', '.join(_VERBS)}; default: list")
    parser.add_argument("name", metavar="NAME", nargs="?", help="the job; without it, list and errors cover all")
    parser.add_argument("item", metavar="ITEM", nargs="?", help="one item of a map: logs, resubmit, debug")
    parser.add_argument("--cluster", metavar="NAME", help="the named maps of this cluster, in place of a folder's jobs")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("-f", "--follow", action="store_true", help="with logs: go on until the job has ended")
    how.add_argument("--search", metavar="PATTERN", help="with logs: only the lines that match, by item")
    parser.add_argument("--via", metavar="HOST", help="the SSH host on which the folder lies")
    parser.add_argument("--ssh-config", metavar="FILE", help="the ssh_config file for --via")
    parser.add_argument("--json", action="store_true", help="with results: JSON instead of CSV")
    parser.add_argument("--timeout", metavar="TIME", type=_duration, help="with wait: give up after this, such as 5m")
    parser.add_argument("--code", choices=("stored", "current"), help="with resubmit: current takes today's code")
    parser.add_argument("--on", metavar="QUEUE", help="with resubmit: this queue or manager, instead of the last")
    targets.add_options(parser)


def _duration(text: str) -> float:
    try:
        return float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else parse_duration("it", text, zero=True)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a job may print what this terminal cannot
    try:
        return _act(arguments)
    except BrokenPipeError:
        raise
    except (WorkersError, ValueError, OSError) as error:  # it may quote a job's error, input or log
        raise WorkersError(as_text(str(error))) from error


def _say(text: str) -> None:
    print(as_text(text))


@contextlib.contextmanager
def _jobs(arguments: argparse.Namespace) -> Iterator[tuple[Mapping[str, AnyJob], Callable[[str], object]]]:
    """The jobs of a registry, a journal or a named cluster, and the function that removes one."""

    def refuse(name: str) -> None:
        raise WorkersError("A journal is removed whole, by deleting its folder.")

    if arguments.cluster is not None:
        with _named_maps(arguments) as found:
            yield found
    elif not arguments.via and Journal.is_at(os.path.expanduser(arguments.folder)):
        yield jobs_in(arguments.folder), refuse
    else:
        with Registry(arguments.folder, via=arguments.via, ssh_config=arguments.ssh_config) as registry:
            if not registry:
                raise WorkersError(f"There are no jobs in {arguments.folder}.{registry._store.closed_note()}")
            yield registry, registry.remove


@contextlib.contextmanager
def _named_maps(arguments: argparse.Namespace) -> Iterator[tuple[Mapping[str, AnyJob], Callable[[str], object]]]:
    from workers.api.attach import attach

    with contextlib.closing(reaching.open_site(argparse.Namespace(ssh_command=None, **vars(arguments)))) as site:
        claims = {claim["name"]: claim for claim in site.call("listing") if "error" not in claim}
    if (claim := claims.get(arguments.cluster)) is None:
        raise WorkersError(f"There is no cluster {arguments.cluster!r}{site.place}.")
    with attach(arguments.cluster, via=arguments.via, ssh_config=arguments.ssh_config, echo=False) as cluster:
        try:
            yield cluster.saved.maps(), cluster.saved.__delitem__  # type: ignore[attr-defined]
        finally:
            if claim.get("state", cluster_folder.ENDED) == cluster_folder.ENDED:  # it was started only to be read
                cluster.close()


def _act(arguments: argparse.Namespace) -> int:
    action, name, item = arguments.action, arguments.name, arguments.item
    with _jobs(arguments) as (jobs, remove):
        try:
            job = None if name is None else jobs[name]
        except KeyError as error:
            others = f"There is no map {name!r}. There are: {', '.join(jobs) or 'none'}"
            raise WorkersError(error.args[0] if isinstance(jobs, Registry) else others) from None
        if action == "errors":
            for status in [job.status()] if job else _statuses(jobs):
                _print_errors(jobs[status.name], status)
        elif job is None:
            _print_jobs(_statuses(jobs))
        elif action == "list":
            _print_items(job)
        elif item is not None and not 0 <= item < len(job.status().items):
            raise WorkersError(f"The job {name!r} has no item {item}.")
        elif action == "logs":
            _print_logs(job, arguments)
        elif action == "cancel":
            _say(f"Cancelled {name}." if job.cancel() else f"{name} had already ended.")
        elif action == "resubmit":
            _resubmit(job, arguments)
        elif action == "results":
            _print_results(job, as_json=arguments.json)
        elif action == "wait":
            return _wait(job, arguments.timeout)
        elif action == "remove":
            remove(name)
            _say(f"Removed {name}.")
        else:
            _debug(job, item or 0)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    refuse, words = arguments.parser.error, [arguments.folder, arguments.action, arguments.name, arguments.item]
    if arguments.cluster is None and words.pop(0) is None:
        refuse("give a FOLDER, or --cluster")
    if words[3:] != [None] * len(words[3:]):
        refuse("--cluster takes no FOLDER")
    action = arguments.action = words[0] or "list"
    if action not in _VERBS:
        refuse(f"invalid choice: {action!r} (choose from {', '.join(_VERBS)})")
    if words[2] is not None and not re.fullmatch(r"-?\d+", words[2]):
        refuse(f"ITEM is a number, not {words[2]!r}")
    arguments.name, arguments.item = words[1], words[2] and int(words[2])
    if arguments.name is None and action not in ("list", "errors"):
        refuse(f"{action} needs the name of a job")
    if action != "logs" and (arguments.follow or arguments.search is not None):
        refuse("--follow and --search go with logs")
    for verb, flags in _FLAGS_OF.items():
        for key, flag in flags.items():
            if action != verb and getattr(arguments, key) != arguments.parser.get_default(key):
                refuse(f"{flag} goes with {verb}")
    if arguments.item is not None and (action not in ("logs", "resubmit", "debug") or arguments.follow):
        refuse(f"{'--follow' if arguments.follow else action} takes a whole job, not one item")
    if arguments.ssh_config is not None and not arguments.via:
        print("note: --ssh-config goes with --via, and has no effect here", file=sys.stderr)
    try:
        re.compile(arguments.search or "")
    except re.error as error:
        refuse(f"--search takes a regular expression: {error}")


def _statuses(jobs: Mapping[str, AnyJob]) -> list[JobStatus]:
    return list(jobs.status().values()) if isinstance(jobs, Registry) else [job.status() for job in jobs.values()]


def _print_jobs(statuses: list[JobStatus]) -> None:
    rows = []
    for job in statuses:
        counts = _counts(job)
        rows.append([job.name, job.id, job.state, counts, *_usage(job.run_time, job.peak_memory), _line(job.reason)])
    print_table(["NAME", "JOB", "STATE", "ITEMS", "TIME", "MEMORY", "REASON"], rows)


def _print_items(job: AnyJob) -> None:
    items = job.status().items
    rows = [
        [str(n), item.id, item.state, *_usage(item.run_time, item.peak_memory), call, _line(item.reason)]
        for (n, item), call in zip(enumerate(items), _calls(job, range(len(items))), strict=True)
    ]
    print_table(["ITEM", "JOB", "STATE", "TIME", "MEMORY", "INPUT", "REASON"], rows)


def _print_errors(job: AnyJob, status: JobStatus) -> None:
    failed = [n for n, item in enumerate(status.items) if item.state in ("failed", "lost")]
    if not status.items:  # its description may be damaged
        return
    for n, call in zip(failed, _calls(job, failed), strict=True):
        _say(f"{job.name}{f' {n}' if len(status.items) > 1 else ''}: {status.items[n].reason}")
        if call:
            _say(f"    in {call}")


def _calls(job: AnyJob, items: Sequence[int]) -> list[str]:
    """The inputs of a map's items, as text."""
    if not isinstance(job, Job):
        with _loading(job):
            given = job.inputs() if items else []
        return [describe_call(job._function_name(), given[item]) if item < len(given) else "" for item in items]
    if not items or (history := job._history()).spec.kind != "map":
        return [""] * len(items)
    with _loading(job):
        return [
            call or "(cannot be loaded here)" for _, call in reading.calls_as_text(job._store.folder, history, items)
        ]


@contextlib.contextmanager
def _loading(job: AnyJob) -> Iterator[None]:
    """A block in which to unpickle inputs and results. That may import the project's modules, which may print."""
    _show_numbers_whole()
    if not isinstance(job, Job):
        sys.path.append(os.getcwd())
    with (
        project_on_path(job._history()) if isinstance(job, Job) else contextlib.nullcontext(),
        contextlib.redirect_stdout(sys.stderr),
    ):
        yield


def _print_results(job: AnyJob, *, as_json: bool) -> None:
    with _loading(job):
        rows = [{"item": n} | apart_from(["item"], row) for n, row in enumerate(job.table())]
    (output.print_json if as_json else output.print_csv)(rows)


def _wait(job: AnyJob, timeout: float | None) -> int:
    status = job.wait(timeout, progress=sys.stderr.isatty())
    details = filter(None, [_counts(status), "" if status.state == "done" else _line(status.reason)])
    _say(": ".join([f"{job.name} is {status.state}", *details]))
    return 0 if status.state == "done" else 1


def _print_logs(job: AnyJob, arguments: argparse.Namespace) -> None:
    if arguments.follow:
        for line in job.follow():
            print(line, flush=True)
    elif arguments.search is not None:
        for item, lines in job.search(arguments.search).items():
            if arguments.item in (None, item):
                _say("\n".join(f"{item}: {line}" for line in lines))
    else:
        sys.stdout.write(job.logs(arguments.item))


def _resubmit(job: AnyJob, arguments: argparse.Namespace) -> None:
    before, items = job.id, None if arguments.item is None else [arguments.item]
    if not isinstance(job, Job):
        if arguments.on or arguments.options:
            raise WorkersError("--on and -o are for detached jobs. A named map runs on its cluster's workers.")
        had_ended_well = items is None and job.state == "done"
        job.resubmit(items=items, code=arguments.code or "stored")
        return _say(f"{job.name} has nothing to run again." if had_ended_well else f"Resubmitted {job.name}.")
    after = job.resubmit(_manager(job, arguments), items=items, code=arguments.code or "stored").id
    _say(f"Resubmitted {job.name} as {after}." if after != before else f"{job.name} has nothing to run again.")


def _manager(job: Job, arguments: argparse.Namespace) -> ClusterManager | None:
    if arguments.on:
        chosen = targets.build(targets.resolve(arguments.on, arguments.config), arguments.options)
        if not isinstance(chosen, LocalManager | BatchManager):
            raise ValueError(f"A detached job runs on a scheduler or locally, not on {arguments.on}.")
        return chosen
    if not arguments.options or not (submissions := job._history().submissions):
        return None
    last = submitting.same_manager(job._store, submissions[-1])
    changed = targets.rebuild(last, arguments.options)
    for name in {"cwd", "python", "via"} - dict(arguments.options).keys():  # as a plain resubmit would have them
        if hasattr(last, name):
            setattr(changed, name, getattr(last, name))
    return changed


def _debug(job: AnyJob, item: int) -> None:
    if not isinstance(job, Job):
        raise WorkersError("Only a detached job keeps its function, so only that can be debugged here.")
    sys.path.append(os.getcwd())  # for today's modules: the installed command does not look there
    try:
        value = job.run_here(item, debug=True)
    except WorkersError:
        raise
    except (Exception, Requeue) as error:  # the item's own, which is no bug of ours
        raise WorkersError("".join(traceback.format_exception_only(error)).rstrip()) from None
    _show_numbers_whole()
    _say(repr(value))


def _show_numbers_whole() -> None:
    """Lift Python's limit on the digits of an int.

    This is not done at the start, since a job under the debugger should meet the usual limit.
    """
    sys.set_int_max_str_digits(0)


def _counts(status: JobStatus) -> str:
    return ", ".join(f"{n} {state}" for state, n in status.counts.items()) if len(status.items) > 1 else ""


def _usage(seconds: float | None, memory: int | None) -> tuple[str, str]:
    time = "" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))
    return time, f"{memory >> 20} MiB" if memory else ""


def _line(text: str) -> str:
    return text.partition("\n")[0]
