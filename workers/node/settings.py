"""The first call that every runner gets: who it is, and where it finds code."""

import functools
import os
import socket
import sys
from typing import TYPE_CHECKING, NamedTuple

from workers.client.base import Client, current
from workers.execution import running
from workers.net import unix
from workers.node.service import RunnerCall, RunnerClient
from workers.observe import reports
from workers.serialize import buffers, pickling
from workers.state.description import Reference
from workers.state.follower import Follower

if TYPE_CHECKING:
    from workers.shipping.versions import Differences
from workers.shipping.finder import DriverFinder
from workers.shipping.project import is_standard


class Launch(NamedTuple):
    """What the worker's own surroundings stand for."""

    state: Reference
    """The driver's, at that time."""
    fixed_variables: list[str]
    fixed_folder: bool
    hash_seed: str


def apply(
    worker_id: int,
    search_path: list[str] | None,
    shadowed: list[str],
    includes: bool,
    first: bool,
    direct_line: tuple[bytes, int] | None,
    launch: Launch,
) -> int:
    """Returns the runner's process id.

    Args:
        search_path: the driver's, for a worker that shares its installation.
        shadowed: names of the standard library that the project may use for modules of its own.
        includes: whether the manager has an `include=`.
        first: whether this is the worker's first runner.
        direct_line: where a driver on the same machine listens, and its process id.
    """
    client, call = current(), running.process_call
    assert isinstance(call, RunnerCall) and isinstance(client, RunnerClient)
    if direct_line is not None:
        client.direct_line = unix.dial(*direct_line)
    client.my_id = worker_id
    call.place = f"worker {worker_id} ({socket.gethostname()})"

    included = _receive(client, packages=search_path is None, data=first) if includes else []
    # A stray file in the working folder can stand in for nothing: the project's modules come through the finder.
    standard = [folder for folder in sys.path if is_standard(folder)]
    sys.path[:] = dict.fromkeys([*standard, *included, *(search_path or ()), *sys.path, os.getcwd()])
    fetch = functools.partial(client.ask, "state")
    buffers.ask_driver = functools.partial(client.ask, "mapped_file")
    follower = Follower(fetch, launch.state, fixed_variables=launch.fixed_variables, fixed_folder=launch.fixed_folder)
    call.follow_with(follower)
    if os.environ.get("PYTHONHASHSEED") != launch.hash_seed:
        reports.notice(
            "hashes",
            f"{call.place} hashes strings differently from other workers. Start it with"
            f" PYTHONHASHSEED={launch.hash_seed}.",
        )
    finder = DriverFinder(client, shadowed, follower, same_installation=search_path is not None)
    sys.meta_path.insert(0, finder)

    def note_error(error: BaseException) -> None:
        RunnerCall.note_error(call, error)
        finder.report_failed_imports()
        if isinstance(error, ImportError):
            _differences().amend(error)

    call.explain_load_failure = lambda error: _differences().explain_load_failure(error)
    call.note_error = note_error  # type: ignore[method-assign]
    return os.getpid()


def _receive(client: Client, *, packages: bool, data: bool) -> list[str]:
    """Returns the folders to put on the path."""
    from workers.shipping import cache, placing

    if data and not placing.is_in_place(client.ask("included", "digests")):
        files, executable, modules = pickling.loads(client.ask("included", "data"))
        placing.place(files, executable=executable, optional=modules)
    if packages and (files := pickling.loads(client.ask("included", "packages"))):
        return [cache.unpack(f"included-{cache.digest(files)}", files)]
    return []


@functools.cache
def _differences() -> "Differences":
    from workers.shipping.versions import Differences

    return Differences(current())
