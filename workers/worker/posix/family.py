"""A runner's processes, wherever they went, and what the kernel says of them. Linux tells all this; others less."""

import contextlib
import operator
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_libc: Any = None
is_adopting = False
"""Whether `adopt_orphans` has taken effect."""


class Member(NamedTuple):
    state: str
    parent: int
    age: float
    cpu: float
    """The process's CPU seconds, with those of the children that it has waited for."""
    memory: int


def prepare() -> None:
    """Loads what `adopt_orphans` needs, once for all the workers that are forked afterwards."""
    global _libc
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            _libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Become the parent of processes that leave the runner's group and lose their own, so that they are still found."""
    global is_adopting
    is_adopting = _libc is not None and _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def flush_c_streams() -> None:
    """Flush what compiled code has written with `fprintf`."""
    with contextlib.suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).fflush(None)


def kill_descendants(supervisor: int, *, since: float) -> None:
    """Kill the supervisor's descendants that started after the monotonic time `since`, other than this process."""
    children, look_up = (_children, read) if sys.platform == "linux" else _as_ps_has_them()
    earliest = since - 1 / os.sysconf("SC_CLK_TCK")
    found: list[int] = []
    for _ in range(2):  # a process whose parent dies during the walk turns up under the supervisor
        parents = [supervisor]
        while parents:
            for pid in children(parents.pop()):
                # An older one belongs to an earlier call, and its children with it.
                if pid == os.getpid() or ((member := look_up(pid)) and time.monotonic() - member.age >= earliest):
                    parents.append(pid)
                    found.append(pid)
    for pid in set(found) - {os.getpid()}:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _as_ps_has_them() -> tuple[Callable[[int], list[int]], Callable[[int], Member | None]]:
    """`_children` and `read` where there is no /proc. Ages are in whole seconds, and an orphan is nobody's child."""
    members: dict[int, Member] = {}
    with contextlib.suppress(OSError):
        listed = subprocess.run(["/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "etime="], capture_output=True)
        for pid, parent, elapsed in map(bytes.split, listed.stdout.splitlines()):
            parts = map(int, reversed(elapsed.replace(b"-", b":").split(b":")))
            age = sum(map(operator.mul, parts, (1, 60, 3600, 86400)))
            members[int(pid)] = Member("", int(parent), age, 0, 0)
    return lambda pid: [child for child, one in members.items() if one.parent == pid], members.get


def with_descendants(pid: int) -> list[Member]:
    if (member := read(pid)) is None:
        return []
    return [member, *(one for child in _children(pid) for one in with_descendants(child))]


def _children(pid: int) -> list[int]:
    """The process's children, from the kernel's lists if it has them.

    Reading all of /proc is slow with many workers.
    """
    if not os.path.exists("/proc/thread-self/children"):
        others = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [other for other in others if (member := read(other)) and member.parent == pid]
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                children += map(int, _contents(f"/proc/{pid}/task/{thread}/children").split())
    return children


def is_stopped(pid: int) -> bool:
    """Whether the process is stopped by a signal. A debugger's stop does not count."""
    member = read(pid)
    return member is not None and member.state == "T"


def out_of_memory_kills() -> int:
    """How many processes this machine's kernel has killed for lack of memory."""
    with contextlib.suppress(OSError, ValueError):
        return int(_contents("/proc/vmstat").partition(b"\noom_kill ")[2].partition(b"\n")[0])
    return 0


def memory_limit() -> int | None:
    """The tightest limit of this process's control groups."""
    limits = []
    with contextlib.suppress(OSError):
        for line in os.fsdecode(_contents("/proc/self/cgroup")).splitlines():
            _, controllers, group = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            folder = f"/sys/fs/cgroup/{controllers}{group}"
            while name and folder != "/sys/fs":
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int(_contents(f"{folder}/{name}")))
                folder = os.path.dirname(folder)
    return min((limit for limit in limits if limit < 1 << 60), default=None)


def _contents(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def read(pid: int) -> Member | None:
    if sys.platform != "linux":
        return None
    try:
        fields = _contents(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
        cpu = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        memory = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return None
    return Member(fields[0].decode(), int(fields[1]), time.clock_gettime(time.CLOCK_BOOTTIME) - started, cpu, memory)
