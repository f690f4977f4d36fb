"""Commands on this machine."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from managers import client_context, janitor
from managers.launch import ManagerError, Request
from managers.shell_base import OUTPUT_LIMIT, Completed, Overlay, Process, Shell

LAST_OUTPUT_WAIT = 0.5
"""How long to wait for the end of a finished command's output, which a child of it may hold open for ever."""


class LocalShell(Shell):
    host = None

    def __init__(self) -> None:
        self._client = client_context.current.get()

    def run(self, argv: Sequence[str], *, stdin: str = "", env: Overlay = None, timeout: float = 60) -> Completed:
        try:
            child = self._spawn(argv, env, stderr=subprocess.PIPE)
        except OSError as error:
            return Completed(tuple(argv), 127, "", f"{argv[0]}: {error.strerror}")
        code, finished = None, False
        try:
            out, err = child.communicate(_encode(stdin), timeout)
            code, finished = child.returncode, True
        except subprocess.TimeoutExpired as late:
            out, err = late.stdout or b"", late.stderr or b""
            code = child.poll()  # it may have ended in time, leaving a daemon that holds its output open
        finally:
            if not finished and sys.platform == "win32":
                out, err = _kill_and_collect(child)
            elif not finished:
                with child:
                    signal_group(child, force=True)
        return Completed(tuple(argv), code, _decode(out), _decode(err))

    def start(self, argv: Sequence[str], *, stdin: str = "", env: Overlay = None, cwd: str | None = None) -> Process:
        try:
            return _LocalProcess(self._spawn(argv, env, stderr=subprocess.STDOUT, cwd=cwd), _encode(stdin))
        except OSError as error:
            raise ManagerError(f"Could not start {argv[0]}: {error}") from error

    def environment(self) -> Mapping[str, str]:
        return dict((self._client and self._client.variables) or os.environ)

    def address(self, request: Request, *, loopback: bool = False) -> str:
        return request.listen()

    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        return socket.create_connection((host, port), timeout)

    def guard(self, argv: Sequence[str], *, env: Overlay = None) -> Callable[[], None]:
        return (janitor.guard if self._client is None else self._client.guard)(*self._resolve(argv, env))

    def close(self) -> None:
        """Does nothing, since there is no login to end."""

    def _resolve(self, argv: Sequence[str], overlay: Overlay) -> tuple[list[str], dict[str, str]]:
        env = {name: value for name, value in {**self.environment(), **(overlay or {})}.items() if value is not None}
        program = argv[0]
        if sys.platform == "win32":
            # Windows itself would search our PATH rather than the child's, and only for .exe files.
            program = shutil.which(program, path=env.get("PATH")) or program
        return [program, *argv[1:]], env

    def _spawn(
        self, argv: Sequence[str], overlay: Overlay, *, stderr: int, cwd: str | None = None
    ) -> "subprocess.Popen[bytes]":
        command, env = self._resolve(argv, overlay)
        if cwd is None and self._client is not None and os.path.isdir(self._client.folder or ""):
            cwd = self._client.folder
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=stderr, env=env, cwd=cwd, **janitor.DETACHED
        )


class _LocalProcess(Process):
    def __init__(self, child: "subprocess.Popen[bytes]", stdin: bytes) -> None:
        self.pid = child.pid
        self._child = child
        self._printed = bytearray()
        self._ended_at: float | None = None
        self._stopping = threading.Lock()
        self._group_gone = False
        self._reader = threading.Thread(target=self._read, name="workers-output", daemon=True)
        self._reader.start()
        threading.Thread(target=self._feed, args=(stdin,), name="workers-input", daemon=True).start()

    def poll(self) -> int | None:
        code = self._child.poll()
        if code is None:
            return None
        self._ended_at = self._ended_at or time.monotonic()
        if self._reader.is_alive():
            return code if time.monotonic() > self._ended_at + LAST_OUTPUT_WAIT else None
        # Once the group is empty its number may be reused by another process, which must not get our signals.
        self._group_gone = self._group_gone or not group_exists(self.pid)
        return code

    def output(self) -> str:
        return _decode(bytes(self._printed))

    def stop(self, grace: float = 2.0) -> None:
        with self._stopping:
            if self._group_gone:
                return
            deadline = time.monotonic() + grace
            signal_group(self._child, force=False)
            self._reader.join(grace)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(max(0, deadline - time.monotonic()))
            signal_group(self._child, force=True)
            self._child.wait()
            self._group_gone = True
            self._reader.join(LAST_OUTPUT_WAIT)

    # Both use the bare descriptor: a thread that holds a file object's lock would deadlock a forked child.
    def _feed(self, data: bytes) -> None:
        assert self._child.stdin
        with contextlib.suppress(OSError), self._child.stdin as pipe:
            while data:
                data = data[os.write(pipe.fileno(), data) :]

    def _read(self) -> None:
        assert self._child.stdout
        with contextlib.suppress(OSError), self._child.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                self._printed += chunk
                del self._printed[:-OUTPUT_LIMIT]


def signal_group(child: "subprocess.Popen[bytes]", *, force: bool) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL if force else signal.SIGTERM)


def _kill_and_collect(child: "subprocess.Popen[bytes]") -> tuple[bytes, bytes]:
    """Kill the child, and return its output.

    On Windows output is handed over only at its end, and closing a pipe that is being read would block.
    """
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.communicate(timeout=LAST_OUTPUT_WAIT)
    return b"", b""


def group_exists(pid: int) -> bool:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, 0)
            return True
    return False


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _decode(data: bytes) -> str:
    return data.decode(errors="replace").replace("\r\n", "\n")
