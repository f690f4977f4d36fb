"""A shell command as a job's work, and running it on the node. Stored jobs name `execute`: keep it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from workers.errors import Requeue
from workers.jobs.work import JobWork
from workers.worker.system import signals


def of_command(command: object) -> JobWork:
    """The work that runs a command. Raises TypeError, ValueError, or OSError for a script that cannot be read."""
    arguments: tuple[Any, ...]
    if isinstance(command, os.PathLike):
        with open(os.path.expanduser(command), "rb") as file:
            script = file.read().removeprefix(b"\xef\xbb\xbf")
        is_batch_file = file.name.lower().endswith((".bat", ".cmd"))
        arguments = os.path.basename(file.name), script if is_batch_file else script.replace(b"\r\n", b"\n")
        title = arguments[0]
    elif isinstance(command, str):
        arguments, title = (command.replace("\r\n", "\n"),), command
    elif isinstance(command, Sequence) and all(isinstance(word, str | os.PathLike | int | float) for word in command):
        arguments = ([str(word) for word in command],)
        title = " ".join(arguments[0])
    else:
        raise TypeError(f"run takes a shell line, a list of words, or the Path of a script, not {command!r}")
    if not title.strip() or "\0" in title:
        raise ValueError("The command is empty, or holds a NUL character.")
    return JobWork(
        "command", execute, [(arguments, {})], title.split()[0], uses_project=isinstance(command, os.PathLike)
    )


def execute(command: str | list[str], script: bytes | None = None) -> int:
    """Run a line in the shell, a list of words as it is, or `script`, which was the file `command`."""
    with contextlib.ExitStack() as stack:
        if script is not None:
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), os.path.basename(str(command)))
            with open(path, "wb") as file:
                file.write(script)
            argv: str | list[str] = [*_interpreter(script, path), path]
        else:
            argv = [_shell(), "-c", command] if isinstance(command, str) and sys.platform != "win32" else command
        process = subprocess.Popen(argv, shell=isinstance(argv, str))
        signalled = []

        def pass_on(number: int, _: object) -> None:
            signalled.append(number)
            if sys.platform != "win32":  # where the whole console hears it
                process.send_signal(number)

        for number in signals.WARNINGS:
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        code = process.wait()
    if code and signalled:  # the scheduler stopped it, so this is no failure of its own
        raise Requeue
    if code:
        raise subprocess.CalledProcessError(code, command)
    return 0


def _shell() -> str:
    return shutil.which("bash") or "/bin/sh"


def _interpreter(script: bytes, path: str) -> list[str]:
    """The command that runs a script.

    Its `#!` line is read here, because a node's temporary folder may forbid running files.
    """
    if script.startswith(b"#!") and sys.platform != "win32":
        return os.fsdecode(script[2:].partition(b"\n")[0]).strip().split(maxsplit=1)
    if path.endswith(".py"):
        return [sys.executable]
    return [] if sys.platform == "win32" else [_shell()]
