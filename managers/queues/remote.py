"""pysqa's REMOTE type: the file here says how to log in, and the queue's real description is on that host."""

import os
import posixpath
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from managers.queues.files import FILE_NAMES, Queue, pick, read_queues
from managers.queues.folders import RemoteFolder
from managers.queues.values import suggestion
from managers.remote.destination import Destination
from managers.script import quote_path
from managers.shell import Shell

PROMPTED = (
    *("ssh_password", "ssh_ask_for_password", "ssh_key_passphrase"),
    *("ssh_two_factor_authentication", "ssh_authenticator_service"),
)
KEYS = (
    *("ssh_host", "ssh_username", "ssh_port", "ssh_key", "known_hosts", "ssh_proxy_host", "python_executable"),
    *("ssh_remote_config_dir", "ssh_remote_path", "ssh_local_path"),
    *("ssh_continous_connection", "ssh_delete_file_on_remote", *PROMPTED),
)
LOGIN_OPTIONS = ("via", "ssh_config", "ssh_command")
_ACT_ON_THIS_MACHINE = (*LOGIN_OPTIONS, "include")


def login_options(queue: Queue) -> dict[str, Any]:
    """The manager options that the `ssh_` keys come to."""
    user, port = _text(queue, "ssh_username"), queue.setting("ssh_port")

    def destination(key: str) -> Destination:
        try:
            return Destination.parse(str(Destination(_required(queue, key), user, port and port.whole())))
        except ValueError as error:
            raise queue.settings[key].mistake(str(error)) if queue.setting(key) else error from None

    flags = []
    if key := _text(queue, "ssh_key"):
        flags += ["-i", _local(key)]
    if known_hosts := _text(queue, "known_hosts"):
        flags += ["-o", f'UserKnownHostsFile="{_local(known_hosts)}"']
    target = destination("ssh_host")
    if queue.setting("ssh_proxy_host"):
        # Despite the names, pysqa logs in to ssh_host first, and goes on from there to ssh_proxy_host.
        jump = ["ssh", *flags, "-o", "BatchMode=yes", *(["-l", user] if user else [])]
        jump += [*(["-p", str(target.port)] if target.port else []), target.host]
        flags += ["-o", f"ProxyCommand={shlex.join(jump).replace('%', '%%')} -W '[%h]:%p'"]
        target = destination("ssh_proxy_host")
    options: dict[str, Any] = {"via": str(target), "ssh_command": ["ssh", *flags] if flags else None}
    if "/" in (python := _text(queue, "python_executable") or ""):  # for a bare name, our own search does better
        options["python"] = python
    _required(queue, "ssh_remote_config_dir")
    return options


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
    return far


def far_folder(queue: Queue, shell: Shell) -> Mapping[str, str]:
    """As the `cwd` option: the counterpart of the working folder, or else `ssh_remote_path`, if either exists."""
    if not (root := _text(queue, "ssh_remote_path")):
        return {}
    candidates = [root]
    if (local := _text(queue, "ssh_local_path")) and Path.cwd().is_relative_to(base := Path(_local(local)).resolve()):
        candidates.insert(0, posixpath.join(root, *Path.cwd().relative_to(base).parts))
    existing = (path for path in candidates if shell.run(["sh", "-c", f"[ -d {quote_path(path)} ]"]).code == 0)
    return next(({"cwd": path} for path in existing), {})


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
