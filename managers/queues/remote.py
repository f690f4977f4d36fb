"""pysqa's REMOTE type: the file here says how to log in, and the queue's real description is on that host."""

import contextlib
import os
import posixpath
import shlex
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from managers.base import ROUTE_OPTIONS
from managers.batch import BatchManager
from managers.launch import ManagerError
from managers.queues.files import FILE_NAMES, Queue, pick, read_queues
from managers.queues.folders import RemoteFolder
from managers.queues.values import suggestion
from managers.remote.destination import Destination, Route, command_words
from managers.remote.transport import NO_INTERPRETER, LoginFailed
from managers.script import quote_path
from managers.shell import Shell, shell_for

PROMPTED = (
    *("ssh_password", "ssh_ask_for_password", "ssh_key_passphrase"),
    *("ssh_two_factor_authentication", "ssh_authenticator_service"),
)
KEYS = (
    *("ssh_host", "ssh_username", "ssh_port", "ssh_key", "known_hosts", "ssh_proxy_host", "python_executable"),
    *("ssh_remote_config_dir", "ssh_remote_path", "ssh_local_path"),
    *("ssh_continous_connection", "ssh_delete_file_on_remote", *PROMPTED),
)
LOGIN_OPTIONS = (*ROUTE_OPTIONS, "python", "setup")
"""The manager options that have a say in the login."""
_ACT_ON_THIS_MACHINE = (*ROUTE_OPTIONS, "include")


class Logins(contextlib.ExitStack):
    """Keeps each login open until the block ends, so that the queues of one host share it. `announce` gets the host."""

    def __init__(self, announce: Callable[[str], None] = lambda host: None) -> None:
        super().__init__()
        self._announce = announce
        self._turns: dict[Route, threading.Lock] = {}
        self._failed: dict[Route, LoginFailed] = {}

    def open(self, manager: BatchManager) -> Shell:
        """Open a shell to the manager's `via`. Any thread may call it. Raises ManagerError."""
        assert manager.via
        try:
            route = Route.of(manager.via, manager.ssh_config, manager.ssh_command)
        except ValueError as error:
            raise ManagerError(f"Cannot log in: {error}") from None
        if self._turns.setdefault(route, first := threading.Lock()) is first:
            self._announce(manager.via)
        with self._turns[route]:
            return self.enter_context(contextlib.closing(self._log_in(route, manager)))

    def _log_in(self, route: Route, manager: BatchManager) -> Shell:
        if route in self._failed:  # a site may lock an account after a few failures
            raise self._failed[route]
        try:
            return shell_for(manager)
        except LoginFailed as failure:
            if failure.cause != NO_INTERPRETER:  # for that, another queue's `python` may help
                self._failed[route] = failure
            raise


def login_options(queue: Queue) -> dict[str, Any]:
    """The manager options that the `ssh_` keys come to, but for those that `ssh_command` below adds."""
    options: dict[str, Any] = {"via": str(_hops(queue)[-1])}
    if "/" in (python := _text(queue, "python_executable") or ""):  # for a bare name, our own search does better
        options["python"] = python
    _required(queue, "ssh_remote_config_dir")
    return options


def ssh_command(queue: Queue, options: Mapping[str, Any]) -> Any:
    """The options' `ssh_command`, with flags for the queue's key, known hosts and first hop."""
    own, config = options.get("ssh_command"), options.get("ssh_config")
    program = ["ssh"] if own is None else list(command_words(own))
    flags = []
    if key := _text(queue, "ssh_key"):
        flags += ["-i", _local(key)]
    if known_hosts := _text(queue, "known_hosts"):
        flags += ["-o", f'UserKnownHostsFile="{_local(known_hosts)}"']
    for hop in _hops(queue)[:-1]:
        jump = Route(hop, config and _local(config), (*program, *flags)).ssh("-o", "BatchMode=yes")
        flags += ["-o", f"ProxyCommand={shlex.join(jump).replace('%', '%%')} -W '[%h]:%p'"]
    return [*program, *flags] if flags else own


def unused_credentials(queue: Queue) -> list[str]:
    advice = "is not used: log in with a key, an agent or an open ControlMaster connection."
    given = filter(None, map(queue.setting, PROMPTED))
    return [value.remark(f"{value.key} {advice}") for value in given if value.text().lower() not in ("false", "no")]


def far_queue(queue: Queue, shell: Shell) -> Queue:
    folder = RemoteFolder(shell, _required(queue, "ssh_remote_config_dir"))
    setting = queue.settings["ssh_remote_config_dir"]
    if (queues := read_queues(folder)) is None:
        raise setting.mistake(f"there is no {' or '.join(FILE_NAMES)} in {folder.label('')}.")
    if (far := pick(queues, queue.name)) is None:
        names = [other.full_name for other in queues]
        near = suggestion(queue.name, names)
        raise queue.entry.mistake(f"{folder.label('')} has no such queue.{near} It has: {', '.join(names)}.")
    if far.type == "REMOTE":
        raise far.kind.mistake("a REMOTE queue cannot lead to another. Use ssh_proxy_host for a second hop.")
    for value in filter(None, map(far.setting, _ACT_ON_THIS_MACHINE)):
        raise value.mistake(f"another host's file may not set this. Put it in {queue.entry.file}.")
    packages = far.setting("packages")
    if packages and isinstance(wanted := packages.option(str | list), str) and wanted != "same":
        raise packages.mistake(
            f"another host's file may not name a file, which would be read on this machine. List the requirements, or"
            f" put this in {queue.entry.file}."
        )
    return far


def far_folder(queue: Queue, shell: Shell) -> Mapping[str, str]:
    """The `cwd` option: the counterpart of the working folder, or else `ssh_remote_path`, if either exists."""
    if not (root := _text(queue, "ssh_remote_path")):
        return {}
    candidates = [root]
    if (local := _text(queue, "ssh_local_path")) and Path.cwd().is_relative_to(base := Path(_local(local)).resolve()):
        candidates.insert(0, posixpath.join(root, *Path.cwd().relative_to(base).parts))
    existing = (path for path in candidates if shell.run(["sh", "-c", f"[ -d {quote_path(path)} ]"]).code == 0)
    return next(({"cwd": path} for path in existing), {})


def _hops(queue: Queue) -> list[Destination]:
    """The hosts to log in to, in order. Despite the names, pysqa goes to ssh_host first, and then to ssh_proxy_host."""
    user, given = _text(queue, "ssh_username"), queue.setting("ssh_port")
    port = given and given.whole()

    def checked(key: str, destination: Destination) -> Destination:
        try:
            return Destination.parse(str(destination))
        except ValueError as error:
            raise queue.settings[key].mistake(str(error).removeprefix(f"{str(destination)!r}: ")) from None

    hops = []
    for key in ["ssh_host", "ssh_proxy_host"] if queue.setting("ssh_proxy_host") else ["ssh_host"]:
        # One part more each time, so that a mistake is put down to its own key.
        checked(key, Destination(host := _required(queue, key)))
        checked("ssh_username", Destination(host, user))
        hops.append(checked("ssh_port", Destination(host, user, port)))
    return hops


def _text(queue: Queue, key: str) -> str | None:
    value = queue.setting(key)
    return value and value.text()


def _required(queue: Queue, key: str) -> str:
    if not (text := _text(queue, key)):
        near = suggestion(key, queue.settings.keys() - set(KEYS)).replace("Did you mean", "Was it meant by")
        raise queue.kind.mistake(f"REMOTE needs the key {key!r}.{near}")
    return text


def _local(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
