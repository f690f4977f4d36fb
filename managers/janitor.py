"""Runs clean-up commands when the process that registered them dies, however it dies.

The janitor is this file, run as a program in a session of its own. It sleeps on a pipe from its owner, which the
kernel closes when the owner is gone. It exists only while some command is registered. Standard library only.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

PAUSES = (0, 0.5, 1.5, 3, 5)
"""The seconds before each run of a command. The later runs catch a job whose submission was still under way."""
COMMAND_TIMEOUT = 30

DETACHED: dict[str, Any]
"""Popen's options for a child that neither Ctrl-C nor a signal to our process group reaches."""
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
else:
    DETACHED = {"start_new_session": True}


def removal_of(folder: str) -> list[str]:
    """A command for `guard` that deletes the folder, on any system."""
    return [sys.executable, "-I", "-S", "-c", "import shutil, sys; shutil.rmtree(sys.argv[1], True)", folder]


class _Owner:
    """The owner's end of the pipe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keys = itertools.count()
        self._orders: dict[int, dict[str, object]] = {}
        self._janitor: subprocess.Popen[bytes] | None = None

    def guard(self, argv: Sequence[str], env: Mapping[str, str]) -> Callable[[], None]:
        """Register a command and its whole environment. Returns the function that calls it off."""
        return self._register({"argv": list(argv), "env": dict(env)})

    def leave_word(self, argv: Sequence[str], env: Mapping[str, str], line: str) -> Callable[[], None]:
        """Like `guard`, for a command that is run only once, and reads all the lines that were left for it."""
        return self._register({"argv": list(argv), "env": dict(env), "line": line})

    def disown(self) -> None:
        """Close a forked child's copy of the pipe, which would hide the owner's death."""
        if self._janitor and self._janitor.stdin:
            self._janitor.stdin.close()
            self._janitor.returncode = 0
        self._lock, self._orders, self._janitor = threading.Lock(), {}, None

    def _register(self, order: Mapping[str, object]) -> Callable[[], None]:
        with self._lock:
            key = next(self._keys)
            self._orders[key] = {**order, "key": key, "cwd": _working_folder()}
            self._send(self._orders[key])
        return lambda: self._release(key)

    def _release(self, key: int) -> None:
        with self._lock:
            if self._orders.pop(key, None):
                self._send({"key": key})
                if not self._orders:
                    self._dismiss()

    def _send(self, message: Mapping[str, object]) -> None:
        with contextlib.suppress(OSError):
            if self._janitor:
                return self._write(message)
        self._dismiss()
        if self._orders:
            self._janitor = _start()
            for order in self._orders.values():
                self._write(order)

    def _write(self, message: Mapping[str, object]) -> None:
        assert self._janitor and self._janitor.stdin
        # The first newline ends any line that Ctrl-C cut short.
        data = f"\n{json.dumps(message)}\n".encode()
        while data:
            data = data[self._janitor.stdin.write(data) :]

    def _dismiss(self) -> None:
        janitor, self._janitor = self._janitor, None
        if janitor:
            janitor.kill()
            janitor.communicate()


def _start() -> "subprocess.Popen[bytes]":
    def start(detached: dict[str, Any]) -> "subprocess.Popen[bytes]":
        argv, nothing = [sys.executable, "-I", "-S", os.path.abspath(__file__)], subprocess.DEVNULL
        return subprocess.Popen(
            argv, 0, stdin=subprocess.PIPE, stdout=nothing, stderr=nothing, cwd=os.path.abspath(os.sep), **detached
        )

    if sys.platform == "win32":
        # Leave our Windows job object if it allows that: an IDE or a notebook server may kill all that is in it.
        with contextlib.suppress(PermissionError):
            return start({"creationflags": DETACHED["creationflags"] | subprocess.CREATE_BREAKAWAY_FROM_JOB})
    return start(DETACHED)


def _serve() -> None:
    # Whatever ends the owner's login or job signals us too, just when we are needed.
    for name in ("SIGHUP", "SIGINT", "SIGTERM"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    orders = {}
    for line in sys.stdin.buffer:
        with contextlib.suppress(ValueError):
            order = json.loads(line)
            orders[order["key"]] = order
            if "argv" not in order:
                del orders[order["key"]]
    threads = []
    words: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for order in orders.values():
        if "line" in order:
            words.setdefault(tuple(order["argv"]), []).append(order)
        else:
            threads.append(threading.Thread(target=_carry_out, args=(order,)))
    threads += [threading.Thread(target=_pass_on, args=(alike,)) for alike in words.values()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return os.sep


def _carry_out(order: dict[str, Any]) -> None:
    for pause in PAUSES:
        time.sleep(pause)
        _run(order, stdin=subprocess.DEVNULL, timeout=COMMAND_TIMEOUT)


def _pass_on(orders: list[dict[str, Any]]) -> None:
    _run(orders[-1], input="".join(order["line"] + "\n" for order in orders).encode())


def _run(order: dict[str, Any], **options: Any) -> None:
    """Run a command in the owner's folder, to which paths in it and in its variables may be relative."""
    folder = order["cwd"] if os.path.isdir(order["cwd"]) else None
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(order["argv"], env=order["env"], cwd=folder, **options, **DETACHED)


_owner = _Owner()
guard, leave_word = _owner.guard, _owner.leave_word
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_owner.disown)

if __name__ == "__main__":
    _serve()
