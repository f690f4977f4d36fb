"""Commands on the far host. Each is watched by a small shell, so that it ends even if the relay is killed."""

import contextlib
import os
import signal
import subprocess
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    Changes = dict[str, str | None]

_REPEAT = 'for pause in 0 1 2 4; do sleep $pause; "$@"; done'
_END_GROUP = 'kill -s TERM -- "-$1" && sleep 2 && kill -s KILL -- "-$1"'


class Guard:
    """A shell that runs `action` when the relay has gone, unless it is called off."""

    def __init__(self, action: str, args: "list[str]", env: "dict[bytes, bytes] | None" = None) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read _ && exit; {action}", "workers-guard", *map(_encode, args)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=env,
            start_new_session=True,
        )

    def call_off(self) -> None:
        self._shell.communicate(b"\n")


def guard(argv: "list[str]", changes: "Changes") -> Guard:
    return Guard(_REPEAT, argv, _environment(changes))


class FarCommand:
    """A process in a group of its own. Raises OSError if it cannot be started."""

    def __init__(self, argv: "list[str]", changes: "Changes", stderr: int) -> None:
        self._process = subprocess.Popen(
            [_encode(word) for word in argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=_environment(changes),
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._lock = threading.Lock()
        self._guard: Guard | None = Guard(_END_GROUP, [str(self.pid)])

    def complete(self, stdin: str, timeout: float) -> "tuple[int | None, str, str]":
        code: int | None = None
        try:
            stdout, stderr = self._process.communicate(_encode(stdin), timeout)
            code = self._process.returncode
        except subprocess.TimeoutExpired as late:
            stdout, stderr = late.stdout or b"", late.stderr or b""
            # It may have ended in time, leaving a daemon that holds its output open.
            code = self._process.poll()
            if code is None:
                self.stop(0)
        self._release()
        return code, stdout.decode(errors="replace"), stderr.decode(errors="replace")

    def follow(self, stdin: str, on_output: "Callable[[bytes], None]") -> int:
        """Give the command its input, pass on what it prints, and return its exit code."""
        in_thread(self._feed, stdin)
        reader = in_thread(self._read, on_output)
        code = self._process.wait()
        reader.join(1)  # Its children may hold the pipe open for ever.
        if not self._signal(0):
            self._release()
        return code

    def stop(self, grace: float) -> None:
        self._signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._signal(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._release()

    @property
    def gone(self) -> bool:
        """Whether the command's process group is no longer ours to signal: the number may be in use again."""
        return self._guard is None

    def _signal(self, number: int) -> bool:
        if self.gone:
            return False
        try:
            os.killpg(self.pid, number)
        except OSError:
            return False
        return True

    def _release(self) -> None:
        with self._lock:
            if self._guard is not None:
                self._guard.call_off()
                self._guard = None

    def _feed(self, text: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            pipe.write(_encode(text))

    def _read(self, on_output: "Callable[[bytes], None]") -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for data in iter(lambda: os.read(pipe.fileno(), 1 << 16), b""):
                on_output(data)


def in_thread(function: "Callable[..., object]", *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _encode(text: str) -> bytes:
    # Not os.fsencode: in the bare locale of a login, Python 3.6 takes file names to be ASCII.
    return text.encode("utf-8", "surrogateescape")


def _environment(changes: "Changes") -> "dict[bytes, bytes]":
    env = dict(os.environb)
    for name, value in changes.items():
        if value is None:
            env.pop(_encode(name), None)
        else:
            env[_encode(name)] = _encode(value)
    return env
