"""Where a worker begins: one Python per host becomes one supervisor and one runner per worker."""

import asyncio
import functools
import gc
import os
import socket
import sys
import threading
import traceback
from importlib import import_module

from workers.errors import LaunchError
from workers.net.addresses import Endpoint, parse_address
from workers.protocol import messages
from workers.protocol.codec import pack
from workers.protocol.frames import CONTROL, frame
from workers.protocol.handshake import WorkerIdentity
from workers.worker import runner
from workers.worker.connecting import Rejoiner, join
from workers.worker.environment import Grant
from workers.worker.supervisor import Supervisor
from workers.worker.system import capture, family, process, siblings, signals

_COULD_NOT_JOIN = 3
_GOODBYE_SECONDS = 1.0


def start_worker(address: str, cookie: str | None = None) -> None:
    """Make this process a worker of the driver at `address`, and return when the driver lets it go.

    Args:
        address: `host:port`, or several with commas between them, as in `ExternalManager.address`.
        cookie: read from the first line of standard input if not given.

    Raises:
        ValueError: the address is malformed.
        LaunchError: there is no cookie, the driver cannot be reached, or it refused. The text says which, and why.
    """
    endpoints = parse_address(address)
    cookie = (sys.stdin.readline() if cookie is None else cookie).lstrip("\ufeff").strip()
    if not cookie:
        raise LaunchError("No cookie was given: pass it as an argument, or on standard input.")
    grant = Grant.take_from_environment()
    grant.cap_threads()
    family.prepare()
    import_module("workers.worker.settings")  # every runner's first call: loaded once, before the forks
    gc.freeze()  # a collection would write to, and so copy, the pages that the forks share
    if grant.count == 1:
        _serve(endpoints, cookie, grant, 0)
    elif not siblings.run(functools.partial(_sibling, endpoints, cookie, grant), grant.count, fatal=_COULD_NOT_JOIN):
        # Only the end of this process tells the driver to stop waiting for the missing worker.
        raise LaunchError(f"A worker on {socket.gethostname()} could not join.")


def _serve(endpoints: list[Endpoint], cookie: str, grant: Grant, sibling: int) -> None:
    try:
        os.environ.update(grant.gpu_environment(sibling))
    except ValueError as error:
        raise LaunchError(str(error)) from None
    slot = None if grant.slot is None and grant.count == 1 else (grant.slot or 0) + sibling
    identity = WorkerIdentity(socket.gethostname(), sys.executable, grant.job, slot, grant.count)
    board, output = process.SharedBoard(), capture.Capture()
    family.adopt_orphans()
    # Forking saves a Python start, but only before there is an event loop or a thread to inherit.
    # On a Mac, Metal and other frameworks fail in a child that has not been through exec.
    can_fork = threading.active_count() == 1 and "PYTHONHASHSEED" in os.environ and sys.platform != "darwin"
    os.environ.setdefault("PYTHONHASHSEED", "0")  # started by hand: only a new Python hashes as the other workers do
    first = process.RunnerProcess(board, output, runner.main if can_fork else runner.__name__)
    supervisor = Supervisor(grant, board, output, first)

    async def live() -> None:
        rejoiner = Rejoiner(await join(endpoints, cookie, identity, grant.patience), identity)
        try:
            await supervisor.serve(rejoiner)
        except Exception as error:  # as when a thread or a new runner cannot start
            # Otherwise the driver would see only a closed link, and blame a kill or the network.
            goodbye = messages.GOODBYE, f"its supervisor failed with {type(error).__name__}: {error}", True
            rejoiner.link.write(frame(CONTROL, pack((goodbye,))))
            rejoiner.link.close()
            await asyncio.wait([rejoiner.link.closed], timeout=_GOODBYE_SECONDS)
            raise

    try:
        with asyncio.Runner(loop_factory=signals.EventLoop) as loop:
            loop.run(live())
    finally:
        supervisor.runner.kill()
        output.close()


def _sibling(endpoints: list[Endpoint], cookie: str, grant: Grant, sibling: int) -> int:
    """Run one of several workers, in a process of its own. Returns its exit code."""
    try:
        _serve(endpoints, cookie, grant, sibling)
    except LaunchError as error:
        print(f"hpc-workers: {error}", file=sys.stderr, flush=True)
        return _COULD_NOT_JOIN
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
