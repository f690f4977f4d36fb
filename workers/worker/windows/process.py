"""A runner as its supervisor sees it: started, interrupted, killed and waited for."""

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import os
import socket
import subprocess
from collections.abc import Callable
from typing import Any

from workers.worker.deaths import Exit
from workers.worker.environment import python_arguments
from workers.worker.windows import kernel
from workers.worker.windows.capture import Capture
from workers.worker.windows.inside import Descriptors, map_board

_SOCKET_BUFFER = 2 << 20


class SharedBoard:
    def __init__(self) -> None:
        self.number = int.from_bytes(os.urandom(16))
        self.cells = map_board(self.number)


class RunnerProcess:
    """A runner's process, in a job object of its own, which dies with the supervisor however that ends."""

    def __init__(
        self,
        shared: SharedBoard,
        capture: Capture | None,
        main: Callable[[Descriptors], object] | str,
        *,
        shares_group: bool = False,
    ) -> None:
        """Start the runner as a new Python that calls `spawned` in the module `main`. Nothing can fork here.

        Without `capture` it writes where this process does. With `shares_group`, it hears the same console events.
        """
        self.calls, far_calls = _socket_pair()
        self.service, far_service = _socket_pair()
        # The runner's ends stay open here too: its death would otherwise reset the connections, and its last
        # results, still unread, would be lost.
        self._far_ends = (far_calls, far_service)
        self._interrupt = kernel.new_event()
        self.job = kernel.JobObject()
        module = main if isinstance(main, str) else main.__module__
        self._child = _spawn(module, shared, self._interrupt, capture, shares_group=shares_group)
        self.pid = self._child.pid
        assert self._child.stdin
        with contextlib.suppress(OSError), self._child.stdin as pipe:  # if it has ended already, `wait` says how
            self.job.add(self.pid)
            pipe.write("\n".join(sock.share(self.pid).hex() for sock in self._far_ends).encode())

    def interrupt(self) -> None:
        if self._interrupt:
            kernel.set_event(self._interrupt)

    def pass_on(self, number: int) -> None:
        """Does nothing, since the whole console has heard the signal already."""

    def kill(self) -> None:
        """Kill the runner and all that it started."""
        self.job.kill()
        self._child.kill()

    def wait(self) -> Exit:
        """Block until the runner has ended."""
        return Exit(self._child.wait(), kernel.peak_memory_of(kernel.handle_of(self._child)))

    def close(self) -> None:
        """Close the interrupt event and the runner's ends of the sockets, once it has ended."""
        for sock in self._far_ends:
            sock.close()
        if self._interrupt:
            _winapi.CloseHandle(self._interrupt)
            self._interrupt = 0


def start_python(module: str, argument: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Start the real Python, and so get the process that matters.

    A virtual environment's python.exe only launches it.
    """
    real, env = getattr(sys, "_base_executable", sys.executable), dict(os.environ)
    if os.path.normcase(real) != os.path.normcase(sys.executable):
        env["__PYVENV_LAUNCHER__"] = sys.executable
    return subprocess.Popen([real, *python_arguments(module, argument)], env=env, **options)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()  # TCP over loopback
    for sock in pair:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    return pair


def _spawn(
    module: str, shared: SharedBoard, interrupt: int, capture: Capture | None, *, shares_group: bool
) -> "subprocess.Popen[bytes]":
    handles = [interrupt, *(capture.read_ends if capture else ())]
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    stdout, stderr = capture.write_descriptors if capture else (None, None)
    return start_python(
        module,
        ",".join(map(str, [shared.number, *handles])),
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
        creationflags=0 if shares_group else subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C is for the supervisor
    )
