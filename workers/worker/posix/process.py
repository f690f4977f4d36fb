"""A runner as its supervisor sees it: started, signalled, killed and waited for."""

import sys

assert sys.platform != "win32"

import contextlib
import fcntl
import math
import mmap
import os
import signal
import socket
import time
from collections.abc import Callable

from workers.client import memory_files
from workers.worker import board
from workers.worker.deaths import Exit
from workers.worker.environment import python_arguments
from workers.worker.posix import family
from workers.worker.posix.capture import Capture
from workers.worker.posix.inside import Descriptors, peak_bytes

_SOCKET_BUFFER = 2 << 20


class SharedBoard:
    def __init__(self) -> None:
        try:
            self.descriptor = memory_files.create_file("workers-board")
        except OSError:
            import tempfile

            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        os.ftruncate(self.descriptor, board.SIZE)
        self.cells = board.cells_of(mmap.mmap(self.descriptor, board.SIZE))


class RunnerProcess:
    """A runner's process. Its process group dies with the supervisor, however that ends."""

    def __init__(
        self,
        shared: SharedBoard,
        capture: Capture | None,
        main: Callable[[Descriptors], object] | str,
        *,
        shares_group: bool = False,
    ) -> None:
        """Start the runner: a fork if `main` is a function, or a new Python that calls `spawned` if it names a module.

        Without `capture` it writes where this process does. With `shares_group`, a signal to this process's group
        reaches it too. Unless this process leads that group, only the runner itself then dies with it.
        """
        self.started_at = time.monotonic()
        self.calls, far_calls = socket.socketpair()
        self.service, far_service = socket.socketpair()
        for sock in (self.calls, far_calls):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        # The runner's ends stay open here too: a write to a dead runner would otherwise fail, and its last
        # results, still unread, would be lost with the socket.
        self._far_ends = (far_calls, far_service)
        self._lifeline = _Lifeline()
        self._killed = False
        self._has_own_group = not shares_group
        pipes = [*capture.read_ends, *capture.write_ends] if capture else []
        descriptors = Descriptors(
            far_calls.fileno(), far_service.fileno(), shared.descriptor, self._lifeline.read_end, *pipes
        )
        self.pid = self._spawn(main, descriptors) if isinstance(main, str) else self._fork(main, descriptors)
        group = os.getpgrp() if shares_group else self.pid
        self._lifeline.aim_at(-group if group in (self.pid, os.getpid()) else self.pid)

    def _spawn(self, module: str, descriptors: Descriptors) -> int:
        for descriptor in descriptors.present:
            os.set_inheritable(descriptor, True)
        argv = [sys.executable, *python_arguments(module, ",".join(map(str, descriptors)))]
        return os.posix_spawn(sys.executable, argv, os.environ, setpgroup=0 if self._has_own_group else os.getpgrp())

    def _fork(self, main: Callable[[Descriptors], object], descriptors: Descriptors) -> int:
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            os.setpgid(pid, pid)
            return pid
        try:
            self.calls.close()
            self.service.close()
            os.close(self._lifeline.write_end)
            main(descriptors)
        finally:
            os._exit(1)

    def interrupt(self) -> None:
        self.pass_on(signal.SIGINT)

    def pass_on(self, number: int) -> None:
        """Send the runner a signal that this process has received."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self) -> None:
        """Kill the runner and all that it started."""
        if self._killed:
            return
        self._killed = True
        if not family.is_adopting:  # its children can be found only while it lives
            family.kill_descendants(self.pid, since=-math.inf)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            (os.killpg if self._has_own_group else os.kill)(self.pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            if sys.platform == "linux" and family.is_adopting:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises if there are no strays to find
                family.kill_descendants(os.getpid(), since=self.started_at)

    def wait(self) -> Exit:
        """Block until the runner has ended. Reaps adopted orphans on the way."""
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid == self.pid:
                return Exit(os.waitstatus_to_exitcode(status), peak_bytes(usage.ru_maxrss))

    def close(self) -> None:
        """Close the lifeline and the runner's ends of the sockets, once it has ended."""
        self._lifeline.close()
        for sock in self._far_ends:
            sock.close()


class _Lifeline:
    """A pipe that nobody writes to. When its write end closes, the kernel kills a group, whatever that is doing."""

    def __init__(self) -> None:
        self.read_end, self.write_end = os.pipe()
        self._is_open = True

    def aim_at(self, target: int) -> None:
        """Choose what the kernel kills: a process, or a group if `target` is negative."""
        if sys.platform == "linux":  # elsewhere the signal can only be SIGIO, which a Mac ignores: see `inside.take`
            fcntl.fcntl(self.read_end, fcntl.F_SETOWN, target)
            fcntl.fcntl(self.read_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.read_end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """Close the pipe and kill nothing.

        The group may be this process's own, and a runner's fork may hold the pipe.
        """
        if self._is_open:
            self._is_open = False
            fcntl.fcntl(self.read_end, fcntl.F_SETFL, 0)
            os.close(self.read_end)
            os.close(self.write_end)
