"""The steps up to a worker that has joined."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from managers import SSHManager
from managers.base import ClusterManager
from managers.batch import BatchManager
from managers.launch import Ending, Launch, ManagerError, Request, State
from managers.shell import open_shell
from workers import Cluster, LaunchError, WorkerGroup
from workers.cli.doctor.report import Failed, Report

LOGIN_FIX = "Make `ssh` to that host work without asking anything: with a key, an agent or an open ControlMaster."
_FIXES = {
    "submission": "Correct what was refused. `workers script` with the same arguments shows the request.",
    "queue wait": "The queue may just be busy. Give a longer --timeout, or choose another with -o partition=NAME.",
    "start": "See the output above. Check python, cwd and setup as they are on the worker's machine.",
}
_POLL = 0.05


@contextlib.contextmanager
def reach(manager: ClusterManager, report: Report) -> Iterator[None]:
    """Log in and find the scheduler's commands. The login stays open, so the launch makes no second one."""
    with contextlib.ExitStack() as held:
        host, config, command = None, None, None
        if isinstance(manager, SSHManager):
            host, config, command = manager.hosts[0][0], manager.ssh_config, manager.ssh_command
        elif isinstance(manager, BatchManager):
            host, config, command = manager.via, manager.ssh_config, manager.ssh_command  # type: ignore[assignment]
        if host is not None:
            try:
                shell = open_shell(host, config=config, ssh_command=command, python=manager.python, setup=manager.setup)
            except ManagerError as error:
                raise Failed("login", str(error), LOGIN_FIX) from None
            held.callback(shell.close)
            report.ok("login", host)
        if isinstance(manager, BatchManager):
            _find_commands(manager, report)
        yield


def _find_commands(manager: BatchManager, report: Report) -> None:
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


def start(cluster: Cluster, manager: ClusterManager, timeout: float, report: Report) -> WorkerGroup:
    """Through `add_workers`, as a script would, while looking over the manager's shoulder."""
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


def _follow(adding: Future[WorkerGroup], launches: list[Launch], report: Report) -> str:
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
