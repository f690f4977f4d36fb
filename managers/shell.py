"""A machine on which commands run: this one, or one behind SSH. Managers run nothing any other way."""

from collections.abc import Callable, Sequence
from typing import Any

from managers.base import ClusterManager, PathLike
from managers.launch import ManagerError
from managers.local_shell import LocalShell
from managers.shell_base import OUTPUT_LIMIT, Completed, LoginLost, Process, Shell

__all__ = ["OUTPUT_LIMIT", "Completed", "LoginLost", "Process", "Shell", "open_shell"]


def open_shell(
    host: str | None = None,
    *,
    config: PathLike | None = None,
    ssh_command: str | Sequence[PathLike] | None = None,
    python: str | None = None,
    setup: Sequence[str] = (),
    lease: float = 0,
    notify: Callable[[str], None] | None = None,
    is_wanted: Callable[[], bool] | None = None,
) -> Shell:
    """Open a shell to this machine, or to `[user@]host[:port]`. All open shells to one host share one login.

    A login needs some Python 3.6 or later there. `python` and `setup` are tried only if it has none on its PATH.

    With a `lease`, a login that breaks is made again for up to that many seconds. Meanwhile calls wait, and nothing is
    lost. `notify` gets a line for the user when the login goes and when it is back. It must not block.
    Once `is_wanted()` is false or the shell is closed, calls stop waiting and raise. They may still be carried out.

    Raises:
        ManagerError: the login could not be made.
    """
    if host is None:
        return LocalShell()
    from managers.remote.login import User  # only now, since SSH takes a while to import
    from managers.remote.shell import RemoteShell

    return RemoteShell(host, config, ssh_command, python, setup, User(lease, notify, is_wanted))


def shell_for(manager: ClusterManager, host: str | None = None, **holding: Any) -> Shell:
    """Open a shell to `host`, or else to the manager's `via`, with its login options. `open_shell` gets `holding`."""
    return open_shell(
        host or manager.via,
        config=manager.ssh_config,
        ssh_command=manager.ssh_command,
        python=manager.python,
        setup=manager.setup,
        **holding,
    )


# Files that only their owner can read, for a secret that cannot travel on standard input.

# Written aside and renamed, so that neither the mode of an older file nor a link in its place matters.
_WRITE = 'mkdir -p "${1%/*}" && new=$(mktemp "$1.XXXXXX") && cat >"$new" && chmod 700 "$new" && mv -f "$new" "$1"'


def cache_folder(shell: Shell) -> str:
    """The library's cache folder. It is under home, which nodes most often share."""
    return f"{shell.environment().get('HOME') or '/tmp'}/.cache/hpc-workers"


def write_private(shell: Shell, path: str, text: str) -> None:
    """Write a file that only the user can read. Raises ManagerError if it cannot be written."""
    done = shell.run(["sh", "-c", _WRITE, "sh", path], stdin=text)
    if done.code != 0:
        raise ManagerError(f"Could not write {path}: {done.stderr.strip()}")
