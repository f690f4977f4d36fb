"""The first call that every runner gets: who it is, and where it finds code."""

import contextlib
import functools
import os
import pickle
import socket
import sys
from typing import TYPE_CHECKING, Any

from workers.client.base import Client, current
from workers.errors import WorkersError
from workers.net import unix
from workers.observe import reports
from workers.protocol import requests
from workers.protocol.codec import pack
from workers.protocol.needs import HostShare
from workers.protocol.parcel import Payload, Ref
from workers.serialize import buffers, pickling
from workers.serialize.homes import Home
from workers.snapshot import import_hooks
from workers.snapshot.entering.follower import Follower
from workers.snapshot.manifest import Entry, digest_of
from workers.snapshot.prefetch import Prefetcher
from workers.snapshot.surroundings import LaunchSurroundings
from workers.worker import board, environment, launchers, running
from workers.worker.service import RunnerCall, RunnerClient
from workers.worker.system import family

if TYPE_CHECKING:
    from workers.snapshot.installed import Differences
from workers.snapshot import cache
from workers.snapshot.entering.finder import DriverFinder
from workers.snapshot.project import is_standard


class _Script:
    """Asks the script that made the running call."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def parts(self, numbers: list[int]) -> list[Payload | None]:
        return list(self._client.ask(requests.StateParts(numbers)))

    def entry_now(self, home: Home) -> Entry | None:
        answer = self._client.ask(requests.LargeValue(pickle.dumps(home)))
        return answer and pickle.loads(answer)  # type: ignore[no-any-return]

    def variable(self, name: str) -> tuple[str | None] | None:
        with contextlib.suppress(WorkersError):  # it has gone, or this is a forked child
            return self._client.ask(requests.Variable(name))  # type: ignore[no-any-return]
        return None


def apply(settings: requests.RunnerSettings) -> running.Packed:
    """Set this runner up. Returns its pid and the worker's share, which the coordinator can read without unpickling."""
    search_path, direct_line = settings.search_path, settings.direct_line
    client, call = current(), running.process_call
    assert isinstance(call, RunnerCall) and isinstance(client, RunnerClient)
    if direct_line is not None:
        client.direct_line = unix.dial(*direct_line)
    launchers.confine()
    client.my_id, call.max_calls = settings.worker, settings.max_calls
    call.place = f"worker {settings.worker} ({socket.gethostname()})"

    included = (
        _receive(client, packages=search_path is None, data=settings.is_first_runner) if settings.has_includes else []
    )
    # A stray file in the working folder can stand in for nothing: the project's modules come through the finder.
    standard = [folder for folder in sys.path if is_standard(folder)]
    sys.path[:] = dict.fromkeys([*standard, *included, *(search_path or ()), *sys.path, os.getcwd()])
    buffers.ask_driver = lambda *window: client.ask(requests.MappedFile(*window))
    cells = call.cells
    prefetcher = Prefetcher(client, lambda: cells[board.STARTED])
    assert call.namespace is not None
    launch = LaunchSurroundings(
        settings.launched_in[0], settings.launched_in[1], settings.fixed_variables, settings.fixed_folder
    )
    call.follow_with(follower := Follower(_Script(client), launch, call.namespace))
    if settings.has_includes:
        from workers.snapshot.entering.placing import IncludedFiles

        call.group = settings.group
        call.files = IncludedFiles(os.getcwd(), lambda _, digest: bytes(follower.payload(digest).parts[0]), digest_of)
    if is_elsewhere := (folder := os.getcwd()) != launch.folder:
        from workers.worker import remote_folder

        remote_folder.refuse_leftovers(
            folder,
            lambda name: (
                name in follower.manifest.files.get(settings.group, {})
                or (settings.has_includes and _is_current_module(client, name))
            ),
        )
    if os.environ.get("PYTHONHASHSEED") != settings.hash_seed:
        reports.notice(
            "hashes",
            f"{call.place} hashes strings differently from other workers. Start it with"
            f" PYTHONHASHSEED={settings.hash_seed}.",
        )
    finder = DriverFinder(client, prefetcher, settings.shadowed, follower, same_installation=search_path is not None)
    if environment.is_a_lone_task():
        import_hooks.watch(environment.LIGHTNING.__eq__, environment.as_rank_zero)
    sys.meta_path.insert(0, finder)

    def note_error(error: BaseException) -> None:
        RunnerCall.note_error(call, error)
        finder.report_failed_imports()
        if is_elsewhere:
            remote_folder.explain(error, folder)
        if isinstance(error, ImportError):
            _differences().amend(error)
        if settings.debug and not call.timed_out:
            from workers.worker import debugger

            debugger.post_mortem(error, client, call.cells)

    call.explain_load_failure = lambda error: _differences().explain_load_failure(error)
    call.note_error = note_error  # type: ignore[method-assign]
    sys.breakpointhook = functools.partial(_on_breakpoint, client, call)
    return running.Packed(pack((os.getpid(), _share(call))))


def _share(call: RunnerCall) -> HostShare:
    cells, memory = call.cells, int(call.cells[board.MEMORY])
    if memory < 0:
        whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if sys.platform != "win32" else 1 << 50
        memory = min(whole, family.memory_limit() or whole) // -memory
    job = "scheduled" * int(cells[board.IS_SCHEDULED])  # the coordinator knows which
    devices = {name: os.environ[name] for name in environment.GPU_VARIABLES if os.environ.get(name)}
    place = launchers.node_name() or socket.gethostname(), launchers.cores(), devices
    return HostShare(int(cells[board.CPUS]), cells[board.GPUS], memory, job, call.time_left(), *place)


def _on_breakpoint(client: Client, call: RunnerCall, *args: Any, **options: Any) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        from workers.worker import debugger

        debugger.stop_at(sys._getframe(1), client, call.cells, options.get("header"))


def _receive(client: Client, *, packages: bool, data: bool) -> list[str]:
    """Fetch the included files and put them in place. Returns the folders to put on the path."""
    from workers.snapshot.entering import placing

    if data and not placing.is_in_place(client.ask(requests.IncludedPart("digests", ""))):
        files, executable, modules = _included(client, "data")
        placing.place(files, executable=executable, optional=modules)
    if packages and (files := _included(client, "packages")):
        return [cache.unpack(f"included-{cache.digest(files)}", files)]
    return []


def _is_current_module(client: Client, name: str) -> bool:
    """Whether this file is an up-to-date module of an included package.

    A snapshot's files lack those modules, which a call may also run as programs.
    """
    from workers.snapshot.entering import placing

    digests = client.ask(requests.IncludedPart("digests", "")) if name.endswith(".py") else {}
    return name in digests and placing.is_in_place({name: digests[name]})


def _included(client: Client, part: str) -> Any:
    from workers.client import host_copy

    answer = client.ask(requests.IncludedPart(part, ""))
    return pickling.loads(host_copy.fetch(client, answer)[0] if isinstance(answer, Ref) else answer)


@functools.cache
def _differences() -> "Differences":
    from workers.snapshot.installed import Differences

    return Differences(current())
