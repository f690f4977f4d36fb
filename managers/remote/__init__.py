"""Machines behind SSH.

Each has one login with one session, in which runs a relay (`relay/`). Commands and workers' connections all travel
on that session's standard input and output, so the driver opens no port and sshd need forward nothing.
"""

from collections.abc import Sequence

from managers.base import PathLike
from managers.launch import ManagerError
from managers.shell import Shell


def open_remote_shell(
    host: str,
    *,
    config: PathLike | None = None,
    ssh_command: str | Sequence[PathLike] | None = None,
    python: str | None = None,
    setup: Sequence[str] = (),
) -> Shell:
    """See `managers.shell.open_shell`."""
    from managers.remote import bootstrap
    from managers.remote.destination import Route
    from managers.remote.shell import RemoteShell

    try:
        route = Route.of(host, config, ssh_command)
    except ValueError as error:
        raise ManagerError(f"Cannot log in: {error}") from None
    return RemoteShell(host, route, bootstrap.script(python, setup))
