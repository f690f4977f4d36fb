"""A call with needs, on the worker that runs it: it has the CPUs, threads and GPUs of all the workers that it holds."""

import collections
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workers.client.base import Client
from workers.observe import reports
from workers.protocol import requests
from workers.protocol.needs import HostShare, Need, ranks_on
from workers.threads import OWN_THREADS, in_background
from workers.worker import launchers, scratch
from workers.worker.environment import THREAD_VARIABLES, exported
from workers.worker.running import Running
from workers.worker.system import family

_LAST_OUTPUT = 4000


@contextlib.contextmanager
def entered(call: Running, client: Client) -> Iterator[None]:
    """Give the call the CPUs, threads and GPUs of the workers that it holds, for the length of the block."""
    fields, held = client.ask(requests.Holdings())
    need, by_node = Need(*fields), collections.defaultdict[str, list[HostShare]](list)
    for _, share in held:
        by_node[HostShare(*share).node].append(HostShare(*share))
    own = next(iter(by_node.values()))
    cpus = (need.cpus or 1) if need.ranks else sum(share.cpus for share in own)
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, call, "granted", call.granted)
        call.granted = cpus, need.ranks or 1
        if cpus != own[0].cpus:
            undo.enter_context(_with_threads(cpus))
        if (cores := _cores_of(own)) != list(own[0].cores):
            undo.callback(_bind, own[0].cores)
            _bind(cores)
        if (devices := _devices_of(own)) != own[0].devices:
            call.is_spent = True  # it would keep them all
            undo.enter_context(exported(devices))
        if sys.platform != "win32" and (len(held) > 1 or need.ranks):
            undo.enter_context(
                _with_launchers(client, need, by_node, {HostShare(*share).node: id for id, share in held})
            )
        if len(by_node) > 1:
            undo.callback(setattr, call, "spans_hosts", False)
            call.spans_hosts = True
        yield


def _cores_of(shares: Sequence[HostShare]) -> list[int]:
    return sorted({core for share in shares for core in share.cores})


def _devices_of(shares: Sequence[HostShare]) -> dict[str, str]:
    names = {name for share in shares for name in share.devices}
    listed = {
        name: [one for share in shares for one in share.devices.get(name, "").split(",") if one] for name in names
    }
    if "ROCR_VISIBLE_DEVICES" in listed:  # the other lists count within that one
        count = len(set(listed["ROCR_VISIBLE_DEVICES"]))
        is_relative = {name for name in names if len(set(listed[name])) < count}
        listed |= {name: list(map(str, range(count))) for name in is_relative}
    return {name: ",".join(dict.fromkeys(devices)) for name, devices in listed.items()}


def _bind(cores: Sequence[int]) -> None:
    """Bind every thread of this process to these cores, since a library's own threads may be older than the call."""
    if sys.platform == "linux":
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread), cores)


@contextlib.contextmanager
def _with_threads(count: int) -> Iterator[None]:
    """Set the thread limit in the block: for loaded libraries, for those that the call loads, and for its programs."""
    usual = os.environ.get("OMP_NUM_THREADS", "")
    _set_loaded(count)
    try:
        with exported(dict.fromkeys(THREAD_VARIABLES, str(count))):
            yield
    finally:
        _set_loaded(int(usual) if usual.isdecimal() else 1)


def _set_loaded(count: int) -> None:
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(count)
    if "numpy" in sys.modules:
        try:
            _pools(len(sys.modules)).limit(limits=count)
        except ImportError:
            reports.notice(
                "threads", "a worker lacks threadpoolctl, so NumPy there keeps its threads whatever Needs says."
            )


@functools.lru_cache(1)
def _pools(modules_loaded: int) -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


# mpiexec and srun


@contextlib.contextmanager
def _with_launchers(
    client: Client, need: Need, by_node: Mapping[str, Sequence[HostShare]], workers: Mapping[str, int]
) -> Iterator[None]:
    ranks, left = {}, need.ranks
    for node, shares in by_node.items():
        ranks[node] = min(ranks_on(need, shares), left) if need.ranks else sum(share.cpus for share in shares)
        left -= ranks[node]
    cores = {node: _cores_of(shares) for node, shares in by_node.items()}
    folder = tempfile.mkdtemp(dir=scratch.of(os.getppid()).ready())
    with contextlib.ExitStack() as undo:
        undo.callback(scratch.remove, folder)
        for_srun = launchers.for_srun(ranks if need.ranks else dict.fromkeys(ranks, 1), cores)
        undo.enter_context(exported(for_srun | launchers.for_mpi(ranks, folder)))
        if len(ranks) > 1:
            undo.enter_context(_serving_the_agent(client, folder, by_node, workers))
        yield


@contextlib.contextmanager
def _serving_the_agent(
    client: Client, folder: str, by_node: Mapping[str, Sequence[HostShare]], workers: Mapping[str, int]
) -> Iterator[None]:
    """Start mpiexec's helpers on other hosts through the workers there, so that it needs no login between nodes."""

    def start(number: str) -> None:
        with open(f"{folder}/{number}", "rb") as file:
            host, *words = map(os.fsdecode, file.read().split(b"\0")[:-1])
        code, said = 255, f"{host} is not among this call's hosts: {', '.join(by_node)}\n"
        for node in [node for node in by_node if host in (node, node.partition(".")[0])][:1]:
            variables = _devices_of(by_node[node]) | {
                name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ
            }
            try:
                code, said = client.ask(
                    requests.RunBeside(workers[node], " ".join(words), variables, _cores_of(by_node[node]))
                )
            except Exception as error:
                said = f"{error}\n"
        with (
            contextlib.suppress(OSError),
            open(f"{folder}/{number}.answer", "w", errors="replace", opener=_at_once) as file,
        ):
            file.write(f"{code}\n{said}")

    def serve() -> None:
        for line in iter(asked.readline, "\n"):
            in_background(start, line.strip())

    os.mkfifo(path := f"{folder}/requests")
    with open(os.open(path, os.O_RDWR)) as asked:
        (thread := threading.Thread(target=serve, name=f"{OWN_THREADS}agent", daemon=True)).start()
        try:
            yield
        finally:
            os.write(asked.fileno(), b"\n")
            thread.join()


def _at_once(path: str, flags: int) -> int:
    """Open the agent's pipe without blocking. The agent opens its end within moments, unless it has been killed."""
    for _ in range(100):
        with contextlib.suppress(OSError):
            return os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        time.sleep(0.01)
    raise OSError("nobody reads it")


_beside: list[float] = []
"""When this worker began to run commands for the call that holds it."""


def answer(request: requests.Request) -> Any:
    """Run a command on a held worker, or end the hold. The command's children may outlive it, until the hold ends."""
    if not isinstance(request, requests.RunBeside):
        while _beside:
            family.kill_descendants(os.getppid(), since=_beside.pop())
        return None
    _beside.append(time.monotonic())
    with tempfile.TemporaryFile() as output, contextlib.ExitStack() as undo:
        if sys.platform == "linux":  # only this thread, and so the child
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, request.cores)
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        code = subprocess.call(request.command, shell=True, env=os.environ | dict(request.variables), **options)
        output.seek(max(output.seek(0, os.SEEK_END) - _LAST_OUTPUT, 0))
        return code % 256, output.read().decode(errors="replace")
