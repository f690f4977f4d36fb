"""A runner as its supervisor sees it: started, signalled, killed and waited for."""

import sys

assert sys.platform != "win32"

import contextlib
import fcntl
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
    """Runs in a process group of its own, which dies with the supervisor however that ends."""

    def __init__(
        self, shared: SharedBoard, capture: Capture, main: Callable[[Descriptors], object] | None = None
    ) -> None:
        """Given the runner's `main`, it is forked. Otherwise it is a new Python."""
        self.started_at = time.monotonic()
        self.calls, far_calls = socket.socketpair()
        self.service, far_service = socket.socketpair()
        for sock in (self.calls, far_calls):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        # The runner's ends stay open here too: a write to a dead runner would otherwise fail, and its last
        # results, still unread, would be lost with the socket.
        self._far_ends = (far_calls, far_service)
        lifeline, self._lifeline = os.pipe()
        self._killed = False
        descriptors = Descriptors(
            far_calls.fileno(),
            far_service.fileno(),
            shared.descriptor,
            lifeline,
            *capture.read_ends,
            *capture.write_ends,
        )
        self.pid = self._fork(main, descriptors) if main else _spawn(descriptors)
        _kill_group_on_close(lifeline, self.pid)
        os.close(lifeline)

    def _fork(self, main: Callable[[Descriptors], object], descriptors: Descriptors) -> int:
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            os.setpgid(pid, pid)
            return pid
        try:
            self.calls.close()
            self.service.close()
            os.close(self._lifeline)
            main(descriptors)
        finally:
            os._exit(1)

    def interrupt(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGINT)

    def kill(self) -> None:
        """The runner and all that it started."""
        if self._killed:
            return
        self._killed = True
        if sys.platform != "linux":  # only Linux hands this process the orphans, so elsewhere it must look first
            family.kill_descendants(os.getpid(), since=self.started_at - 1)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            if sys.platform == "linux":  # raises if there are no children, and so no strays to look for
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                family.kill_descendants(os.getpid(), since=self.started_at)
        os.close(self._lifeline)

    def wait(self) -> Exit:
        """Blocks. Reaps adopted orphans on the way."""
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid == self.pid:
                return Exit(os.waitstatus_to_exitcode(status), peak_bytes(usage.ru_maxrss))

    def close(self) -> None:
        for sock in self._far_ends:
            sock.close()


def _spawn(descriptors: Descriptors) -> int:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    argv = [sys.executable, *python_arguments("workers.worker.runner", ",".join(map(str, descriptors)))]
    return os.posix_spawn(sys.executable, argv, os.environ, setpgroup=0)


def _kill_group_on_close(read_end: int, group: int) -> None:
    """The kernel signals the group when the pipe's other end closes, even if the runner is stuck with the GIL."""
    if sys.platform == "linux":  # elsewhere the signal can only be SIGIO, which a Mac ignores: see `inside.take`
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
