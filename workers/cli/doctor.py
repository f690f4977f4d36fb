"""Start one real worker, and report each step with its time. A failure comes with its fix, and exit status 1.

It asks for one worker, or as many as cores_min requires, for 10 minutes unless time is set. Of several hosts it begins
with the first. A "note" marks a difference that does not stop workers. The network path is loopback, forward (the
worker dialled), reverse (the driver dialled) or relay (through SSH).

The report masks the cookie, the user, password and query of each URL, every value of env, and variables named like
*TOKEN*, *SECRET*, *PASSW* or *_KEY*. A value of under four characters is masked only after NAME=.
"""

import argparse
import contextlib
import io
import math
import os
import platform
import re
import shlex
import socket
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import distributions
from typing import Any, TextIO, TypeVar

from managers import SSHManager
from managers.base import ClusterManager
from managers.batch import BatchManager
from managers.launch import Ending, Launch, ManagerError, Request, State
from managers.queues.files import Queue
from managers.shell import shell_for
from managers.text import without_credentials
from workers import Cluster, LaunchError, WorkerGroup, __version__
from workers.cli import targets
from workers.observe.notices import flush_notices
from workers.protocol.requests import RouteOf

# What the doctor prints: a line for each step, fit to be sent to someone else.

_SECRET_NAME = r"\w*(?:TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|JWT|_KEY|APIKEY)\w*"
_ASSIGNMENT = re.compile(rf"""\b({_SECRET_NAME}=)("[^"\n]*"|'[^'\n]*'|\S+)""", re.IGNORECASE)
_SHORTEST_SECRET = 4
"""The length from which a secret value is hidden everywhere.

A shorter one, such as `1`, is hidden only after its name, or the report would be garbled.
"""
_DETAIL_COLUMN = 31


class Failed(Exception):
    """A step of the doctor has failed. `fix` is used unless the text brings its own."""

    def __init__(self, step: str, text: str, fix: str) -> None:
        before, found, own = text.rpartition("\nLikely fix: ")
        self.step, self.text, self.fix = step, before if found else text, own if found else fix


class DoctorReport:
    def __init__(self) -> None:
        self._step_began = time.monotonic()
        self._secrets: dict[str, int] = {}
        """The length of the text that each pattern to hide matches."""
        self.hide({name: value for name, value in os.environ.items() if re.fullmatch(_SECRET_NAME, name, re.I)})

    def hide(self, variables: Mapping[str, str]) -> None:
        """Never print these variables' values, which a job's output or an error may hold."""
        for name, value in variables.items():
            forms = {value, shlex.quote(value), repr(value)[1:-1], *map(str.strip, value.splitlines())}
            for form in filter(None, map(without_credentials, forms)):  # as `_masked` meets them
                is_short = len(form) < _SHORTEST_SECRET
                self._secrets[rf"(?<=\b{re.escape(name)}=)" * is_short + re.escape(form)] = len(form)

    @contextlib.contextmanager
    def masking_notices(self) -> Iterator[None]:
        """Mask secrets in notices too, since they go to standard error and get copied along with the report."""
        with contextlib.redirect_stderr(_MaskedStream(sys.stderr, self._masked)):
            try:
                yield
            finally:
                flush_notices()

    def ok(self, step: str, detail: str) -> None:
        self._step("ok", step, detail)

    def note(self, step: str, detail: str) -> None:
        """Report something that does not stop workers, but that the user should know."""
        self._step("note", step, detail)

    def failed(self, failure: Failed) -> None:
        self._step("FAIL", failure.step, failure.text)
        print(f"\nFix: {self._masked(failure.fix)}", flush=True)

    def _masked(self, text: str) -> str:
        text = without_credentials(text)
        if longest_first := sorted(self._secrets, key=self._secrets.__getitem__, reverse=True):
            text = re.sub("|".join(longest_first), "***", text)
        return _ASSIGNMENT.sub(r"\1***", text)

    def _step(self, verdict: str, step: str, detail: str) -> None:
        began, self._step_began = self._step_began, time.monotonic()
        indented = textwrap.indent(self._masked(detail), " " * _DETAIL_COLUMN).lstrip()
        print(f"{verdict:<5}{step:<15}{self._step_began - began:>7.2f} s  {indented}", flush=True)


class _MaskedStream(io.StringIO):
    def __init__(self, stream: TextIO, mask: Callable[[str], str]) -> None:
        super().__init__()
        self._stream, self._mask = stream, mask

    def write(self, text: str) -> int:
        print(self._mask(text), end="", file=self._stream, flush=True)
        return len(text)


# The steps up to a worker that has joined.

LOGIN_FIX = "Make `ssh` to that host work without asking anything: with a key, an agent or an open ControlMaster."
_FIXES = {
    "submission": "Correct what was refused. `workers script` with the same arguments shows the request.",
    "queue wait": "The queue may just be busy. Give a longer --timeout, or choose another with -o partition=NAME.",
    "start": "See the output above. Check python, cwd and setup as they are on the worker's machine.",
}
_POLL = 0.05


@contextlib.contextmanager
def _reach_manager(manager: ClusterManager, report: DoctorReport) -> Iterator[None]:
    """Log in and find the scheduler's commands. The login stays open, so the launch makes no second one."""
    with contextlib.ExitStack() as held:
        host = manager.hosts[0][0] if isinstance(manager, SSHManager) else manager.via
        if host is not None:
            try:
                shell = shell_for(manager, host)
            except ManagerError as error:
                raise Failed("login", str(error), LOGIN_FIX) from None
            held.callback(shell.close)
            report.ok("login", host)
        if isinstance(manager, BatchManager):
            _find_commands(manager, report)
        yield


def _find_commands(manager: BatchManager, report: DoctorReport) -> None:
    fix = "Run this on a login node, or give -o via=HOST, -o bin_dir=FOLDER or -o 'prefix=module load ...'."
    try:
        with manager.connect() as scheduler:
            fix = f"{manager.system} may be down, or not set up for this machine. Show this to your administrator."
            scheduler.find()
            report.ok(
                "commands", f"{manager.program} is in {scheduler.bin_dir}{scheduler.place}; {manager.system} answers"
            )
    except ManagerError as error:
        raise Failed("commands", str(error), fix) from None


def _start_worker(cluster: Cluster, manager: ClusterManager, timeout: float, report: DoctorReport) -> WorkerGroup:
    """Start a worker through `add_workers`, as a script would, and report the steps of the manager's launch."""
    launches: list[Launch] = []
    launch = manager.launch

    def launch_and_keep(request: Request) -> Sequence[Launch]:
        launches.extend(made := launch(request))
        return made

    manager.launch = launch_and_keep  # type: ignore[method-assign]
    manager.replace = False
    thread = ThreadPoolExecutor(1)
    adding = thread.submit(cluster.add_workers, manager, min_workers=1, timeout=timeout)
    thread.shutdown(wait=False)  # on Ctrl-C it is closing the cluster that ends it
    step = _follow(adding, launches, report) if isinstance(manager, BatchManager) else "start"
    try:
        group = adding.result()
    except LaunchError as error:
        raise Failed(step, str(error), _FIXES[step]) from None
    report.ok("start", "Python started, and the worker joined")
    return group


def _follow(adding: Future[WorkerGroup], launches: list[Launch], report: DoctorReport) -> str:
    """Report the scheduler's steps as they pass. Returns the one that did not."""
    while not launches:
        if adding.done():
            return "submission"
        time.sleep(_POLL)
    report.ok("submission", f"job {launches[0].job_id}\n{launches[0].command}")
    reasons: dict[str, None] = {}
    while not (adding.done() and adding.exception() is None):
        over = adding.done()
        statuses = [launch.status() for launch in launches]
        ran = (Ending.EXITED, Ending.OUT_OF_MEMORY, Ending.TIME_LIMIT, Ending.NODE_FAILURE)
        if any(status.state is State.RUNNING or status.ending in ran for status in statuses):
            break
        if over:
            return "queue wait"
        reasons |= {status.reason.partition(",")[0]: None for status in statuses if status.state is State.QUEUED}
        time.sleep(_POLL)
    waited_for = [reason for reason in reasons if reason not in ("", "submitted", "PENDING")]
    report.ok("queue wait", "the job runs" + (f", after waiting for: {', '.join(waited_for)}" if waited_for else ""))
    return "start"


# The steps that ask a worker about its surroundings.
# What runs there is either from the standard library or a nested function, which travels by value: the worker's machine
# need not have this module.

T = TypeVar("T")

_CALL_SECONDS = 60
_ROUND_TRIPS = 20
_MOST_LISTED = 8
_BROUGHT_ALONG = {"hpc-workers", "cloudpickle", "msgpack"}
_ROUTES = {
    "loopback": "loopback: the worker dialled {}",
    "forward": "forward, with TLS: the worker dialled the driver at {}",
    "reverse": "reverse, with TLS: the worker could not reach the driver, which dialled it at {}",
    "relay": "relay, with TLS: through the SSH login",
}


def examine(cluster: Cluster, worker: int, report: DoctorReport) -> None:
    def ask(step: str, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return cluster.remote_call(function, worker, *arguments).result(_CALL_SECONDS)
        except Exception as error:
            fix = "The worker joined, but cannot answer a call. Check its Python, and the job's memory and time."
            raise Failed(step, str(error) or f"no answer in {_CALL_SECONDS} s", fix) from None

    def machine() -> tuple[str, str, int | None]:
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return platform.node(), platform.platform(terse=True), cpus

    def interpreter() -> tuple[str, str]:
        return platform.python_version(), sys.executable

    def packages() -> dict[str, str]:
        found = [(package.metadata["Name"], package.version) for package in distributions()]
        return {name.lower().replace("_", "-"): version for name, version in reversed(found) if name}

    kind, address = cluster._driver.ask(RouteOf(worker))
    report.ok("network", _ROUTES[kind].format(address))
    report.ok("node", "{} ({}), {} CPUs usable".format(*ask("node", machine)))
    report.ok("python", "{} at {}".format(*ask("python", interpreter)))
    _compare_packages(packages(), ask("packages", packages), report)
    _check_folder(lambda path: ask("folder", os.path.exists, path), ask("folder", os.getcwd), report)
    seconds = []
    for _ in range(_ROUND_TRIPS):
        began = time.perf_counter()
        ask("round trip", int)
        seconds.append(time.perf_counter() - began)
    report.ok("round trip", f"{1000 * statistics.median(seconds):.2f} ms, the median of {_ROUND_TRIPS} calls")


def _compare_packages(here: dict[str, str], there: dict[str, str], report: DoctorReport) -> None:
    names = sorted(here.keys() - _BROUGHT_ALONG)
    different = [
        f"{name} {there[name]} (here {here[name]})" for name in names if there.get(name, here[name]) != here[name]
    ]
    missing = [f"{name} {here[name]}" for name in names if name not in there]
    lines = [
        f"{label}: {_few(found)}" for label, found in [("other version", different), ("missing", missing)] if found
    ]
    if lines:
        advice = "If your functions use any of these, install it there, choose another python, or pass packages='same'."
        report.note("packages", "\n".join([*lines, advice]))
    else:
        report.ok("packages", f"all {len(names)} of the driver's are there, in the same versions")


def _few(items: list[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + (f" and {len(items) - _MOST_LISTED} more" * (len(items) > _MOST_LISTED))


def _check_folder(worker_sees: Callable[[str], bool], its_folder: str, report: DoctorReport) -> None:
    """Report whether the worker sees a new file in this folder. A folder of the same name may be another folder."""
    here = os.getcwd()
    works_in = "" if its_folder == here else f"; the worker works in {its_folder}"
    with contextlib.ExitStack() as stack:
        try:
            marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=here, prefix=".workers-doctor-"))
        except OSError as error:
            report.note("folder", f"cannot tell whether {here} is shared: {error.strerror}{works_in}")
            return
        if worker_sees(marker.name):
            report.ok("folder", f"{here} is shared{works_in}")
        else:
            advice = "Your code is sent to workers. For data files, use include or a shared folder."
            report.note("folder", f"{here} is not shared{works_in}\n{advice}")


# The doctor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        nargs="?",
        help="a queue, a manager such as slurm or local, or an SSH host; by default the primary queue, or else this "
        "machine's scheduler, or else local",
    )
    parser.add_argument("--host", action="store_true", help="TARGET is an SSH host, whatever else it resembles")
    parser.add_argument("--timeout", type=_seconds, default=600, metavar="SECONDS", help="for the worker (default 600)")
    parser.add_argument("--listen", metavar="WHERE", help="as for Cluster(listen=), such as ib0:9000-9100")
    targets.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.host and arguments.target is None:
        arguments.parser.error("--host needs the host's name.")
    report = DoctorReport()
    print(f"hpc-workers {__version__} on {socket.gethostname()} ({platform.platform(terse=True)})")
    print(f"Python {platform.python_version()} at {sys.executable}\n", flush=True)
    try:
        with report.masking_notices(), Cluster(echo=False, listen=arguments.listen) as cluster:
            manager = _manager(arguments, report)
            with _reach_manager(manager, report):
                group = _start_worker(cluster, manager, arguments.timeout, report)
                examine(cluster, group[0], report)
                group.close()
                report.ok("clean-up", "the worker was released")
    except Failed as failure:
        report.failed(failure)
        return 1
    print("\nWorkers can be started this way.")
    return 0


def _manager(arguments: argparse.Namespace, report: DoctorReport) -> ClusterManager:
    report.hide(dict(text.partition("=")[::2] for key, text in arguments.options if key == "env"))
    try:
        target, pairs = _target(arguments), arguments.options
        if isinstance(target, str):
            target, pairs = SSHManager, [*pairs, ("hosts", target)]
        manager = targets.build(target, pairs, trial=True)
        if isinstance(manager, SSHManager) and manager.n != 1 and not isinstance(target, Queue):
            others = [pair for pair in pairs if pair[0] != "hosts"]
            manager = targets.build(target, [*others, ("hosts", manager.hosts[0][0])], trial=True)
    except ValueError as error:
        raise Failed("settings", str(error), "Correct that. `workers queues` checks all queue files.") from None
    except ManagerError as error:
        raise Failed("login", str(error), LOGIN_FIX) from None
    if manager.open_ended:
        raise Failed("settings", f"{manager!r} starts no worker.", "Name a queue, a scheduler or a host.")
    report.hide(manager.env)
    source = f" for queue {target.full_name} in {target.entry.file}" if isinstance(target, Queue) else ""
    report.ok("settings", f"{manager!r}{source}")
    return manager


def _target(arguments: argparse.Namespace) -> Queue | type[ClusterManager] | str:
    """The queue, the kind of manager or the SSH host to check. A host is given as text."""
    name: str | None = arguments.target
    if arguments.host and name is not None:
        return name
    return targets.resolve_or_host(name, arguments.config, "add --host")


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")
