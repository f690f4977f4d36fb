"""Naming a process so that another, much later, can tell whether it still runs."""

import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def this_process() -> list[Any]:
    return [socket.gethostname(), os.getpid(), _birth(os.getpid())]


def is_alive(process: Sequence[Any]) -> bool | None:
    """Whether the process still runs. None if it is on another host."""
    host, pid, birth = process
    return _birth(pid) == birth if host == socket.gethostname() else None


def _birth(pid: int) -> str | None:
    """A process's start time on Linux, to tell it from a later one with its pid. Empty elsewhere, None if gone."""
    try:
        if sys.platform == "linux":
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return None if fields[0] == b"Z" else fields[19].decode()
        elif sys.platform == "win32":
            import _winapi

            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
            try:
                return "" if _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT else None
            finally:
                _winapi.CloseHandle(handle)
        else:
            os.kill(pid, 0)
            return ""
    except OSError:
        return None
