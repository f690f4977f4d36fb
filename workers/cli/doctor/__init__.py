"""Start one real worker, and report each step with its time. A failure comes with its fix, and exit status 1."""

import argparse
import math
import platform
import socket
import sys

from managers import SSHManager
from managers.base import ClusterManager
from managers.launch import ManagerError
from managers.queues.files import Queue
from managers.queues.search import NoSuchQueue
from managers.queues.values import slip_for
from workers import Cluster, __version__
from workers.cli import targets
from workers.cli.doctor import examination, starting
from workers.cli.doctor.report import Failed, Report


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
    report = Report()
    print(f"hpc-workers {__version__} on {socket.gethostname()} ({platform.platform(terse=True)})")
    print(f"Python {platform.python_version()} at {sys.executable}\n", flush=True)
    try:
        with report.masking_notices(), Cluster(echo=False, listen=arguments.listen) as cluster:
            manager = _manager(arguments, report)
            with starting.reach(manager, report):
                group = starting.start(cluster, manager, arguments.timeout, report)
                examination.examine(cluster, group[0], report)
                group.close()
                report.ok("clean-up", "the worker was released")
    except Failed as failure:
        report.failed(failure)
        return 1
    print("\nWorkers can be started this way.")
    return 0


def _manager(arguments: argparse.Namespace, report: Report) -> ClusterManager:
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
        raise Failed("login", str(error), starting.LOGIN_FIX) from None
    if manager.open_ended:
        raise Failed("settings", f"{manager!r} starts no worker.", "Name a queue, a scheduler or a host.")
    report.hide(manager.env)
    source = f" for queue {target.full_name} in {target.entry.file}" if isinstance(target, Queue) else ""
    report.ok("settings", f"{manager!r}{source}")
    return manager


def _target(arguments: argparse.Namespace) -> Queue | type[ClusterManager] | str:
    """Text is an SSH host."""
    name: str | None = arguments.target
    if arguments.host and name is not None:
        return name
    try:
        return targets.resolve(name, arguments.config)
    except NoSuchQueue as missing:
        if name is None:
            raise
        # A slip of the finger should not send a login to some stranger's machine.
        if arguments.config or "/" in name or slip_for(name.lower(), missing.names) or targets.misspelt_manager(name):
            raise ValueError(f"{missing} For an SSH host, add --host.") from None
        return name


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")
