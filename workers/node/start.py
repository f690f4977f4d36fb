"""Where a worker begins: one Python per host becomes one supervisor and one runner per worker."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import traceback

from workers.errors import LaunchError
from workers.net.addresses import Endpoint, parse_address
from workers.node import family
from workers.node.capture import Capture
from workers.node.grant import Grant
from workers.node.join import join
from workers.node.process import RunnerProcess, SharedBoard
from workers.node.signals import WARNINGS
from workers.node.supervisor import Supervisor
from workers.wire.handshake import Identity

_COULD_NOT_JOIN = 3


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
    gc.freeze()  # a collection would write to, and so copy, the pages that the forks share
    if grant.count == 1:
        _serve(endpoints, cookie, grant, 0)
    else:
        _fork_workers(endpoints, cookie, grant)


def _serve(endpoints: list[Endpoint], cookie: str, grant: Grant, sibling: int) -> None:
    try:
        os.environ.update(grant.gpu_environment(sibling))
    except ValueError as error:
        raise LaunchError(str(error)) from None
    slot = None if grant.slot is None and grant.count == 1 else (grant.slot or 0) + sibling
    identity = Identity(socket.gethostname(), sys.executable, grant.job, slot, grant.count)
    board, capture = SharedBoard(), Capture()
    family.adopt_orphans()
    # Forking saves a Python start, but only before there is an event loop or a thread to inherit.
    runner = RunnerProcess(board, capture, fork=threading.active_count() == 1)
    supervisor = Supervisor(grant, board, capture, runner)

    async def live() -> None:
        await supervisor.serve(await join(endpoints, cookie, identity, grant.patience))

    try:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as loop:
            loop.run(live())
    finally:
        supervisor.runner.kill()
        capture.close()


def _fork_workers(endpoints: list[Endpoint], cookie: str, grant: Grant) -> None:
    sys.stdout.flush()
    children = set()
    for sibling in range(grant.count):
        if pid := os.fork():
            children.add(pid)
            continue
        code = 0
        try:
            _serve(endpoints, cookie, grant, sibling)
        except LaunchError as error:
            print(f"hpc-workers: {error}", file=sys.stderr, flush=True)
            code = _COULD_NOT_JOIN
        except BaseException:
            traceback.print_exc()
            code = 1
        finally:
            os._exit(code)

    for number in (signal.SIGINT, *WARNINGS):  # these reach the whole group, and each supervisor deals with its own
        signal.signal(number, signal.SIG_IGN)
    while children:
        pid, status = os.wait()
        if pid in children and os.waitstatus_to_exitcode(status) == _COULD_NOT_JOIN:
            # Only the end of this process tells the driver to stop waiting for the missing worker.
            for other in children - {pid}:
                os.kill(other, signal.SIGKILL)
            raise LaunchError(f"A worker on {socket.gethostname()} could not join.")
        children.discard(pid)
