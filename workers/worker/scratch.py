"""A worker's scratch folder on its own host. It goes with the worker, however that ends.

The supervisor removes it when it leaves. If that is killed a shell does, and if all are killed, the next worker there.
"""

import atexit
import contextlib
import functools
import os
import shutil
import socket
import stat
import sys
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from workers.snapshot import cache

_TEMPORARY = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
"""The temporary folder as at the start, since a runner follows the script's variables and its supervisor does not."""
_WHEN_BOTH_HAVE_GONE = (
    'trap "" HUP INT TERM USR1 USR2; read _; while [ "$2" ] && kill -0 "$2" && [ -d "$1" ]; do sleep 0.2; done;'
    ' chmod -R u+rwx "$1"; rm -rf "$1"'
)


class Guarded:
    """A folder that is removed once this process and the process `owner` have both ended, or by `close`."""

    def __init__(self, path: str, owner: int) -> None:
        self.path, self._owner, self._maker = path, owner, os.getpid()
        self._shell: Any = None

    def ready(self) -> str:
        """Make sure of the folder and the shell that guards it, and return its path.

        Raises OSError. The shell may have been killed with the children of a call that timed out.
        """
        if sys.platform != "win32" and (self._shell is None or self._shell.poll() is not None):
            self._dismiss()
            other = "" if self._owner == self._maker else str(self._owner)
            words = ["/bin/sh", "-c", _WHEN_BOTH_HAVE_GONE, "hpc-workers", self.path, other]
            self._shell = Popen(words, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/", start_new_session=True)
        if not os.path.isdir(self.path):
            os.makedirs(self.path, 0o700, exist_ok=True)
        return self.path

    def close(self) -> None:
        if os.getpid() == self._maker:
            remove(self.path)
            self._dismiss()

    def _dismiss(self) -> None:
        shell, self._shell = self._shell, None
        if shell is not None:
            shell.kill()
            shell.communicate()


@functools.cache
def on_this_host() -> str:
    """The user's own folder for temporary files."""
    return next(cache.temporary_folders(_TEMPORARY if os.access(_TEMPORARY, os.W_OK) else None))


@functools.cache
def of(owner: int) -> Guarded:
    """The scratch folder of the supervisor with this process id, or of a process that has no supervisor."""

    parent = os.path.join(on_this_host(), "scratch")
    for name in os.listdir(parent) if os.path.isdir(parent) and sys.platform != "win32" else ():
        place, _, pid = name.rpartition("-")
        if place == _place() and pid.isdigit() and not _is_alive(int(pid)):
            remove(os.path.join(parent, name))
    atexit.register((folder := Guarded(os.path.join(parent, name_of(owner)), owner)).close)
    return folder


def name_of(owner: int) -> str:
    return f"{_place()}-{owner}"


def remove_own() -> None:
    """Remove this supervisor's scratch folder."""
    remove(os.path.join(cache.temporary_name(_TEMPORARY), "scratch", name_of(os.getpid())))


def remove(path: str) -> None:
    """Remove a file or a folder, even one that its program has made read-only. Never raises."""
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        shutil.rmtree(path, ignore_errors=True)
        os.chmod(path, 0o700)  # raises if it has gone
        for folder, inner, _ in os.walk(path):
            for one in [os.path.join(folder, name) for name in inner]:
                if not os.path.islink(one):
                    os.chmod(one, 0o700)
        shutil.rmtree(path, ignore_errors=True)


@functools.cache
def _place() -> str:
    """A name for the host and namespace within which process ids mean the same."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}-{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
