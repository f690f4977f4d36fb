"""A login made by the ssh program."""

import asyncio
import os
import subprocess
from typing import cast

from managers.remote import transport
from managers.remote.bootstrap import COMMAND
from managers.remote.destination import Route, SshSettings
from managers.remote.transport import Receiver, Transport

_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "PermitLocalCommand=no",
    # Use the user's master connection but never become it, as their other sessions would end with ours.
    "ControlMaster=no",
    # With QUIET, ssh would not say what is wrong with a host key.
    "LogLevel=ERROR",
    # Ends an ssh whose driver was killed while the link was down.
    "ServerAliveInterval=60",
)


class _Pipes(asyncio.SubprocessProtocol):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._ssh = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self._receiver.received if fd == 1 else self._receiver.complained)(data)

    def process_exited(self) -> None:
        # A proxy or a master connection may hold the pipes open, and then connection_lost never comes.
        asyncio.get_running_loop().call_later(0.5, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver.ended(f"ssh exited with code {self._ssh.get_returncode()}")


async def connect(route: Route, settings: SshSettings, receiver: Receiver) -> Transport:
    # Even for `StrictHostKeyChecking no`, a key that has changed is refused.
    checking = "StrictHostKeyChecking=" + ("accept-new" if settings.accept_new_keys else "yes")
    options = (*_OPTIONS, checking, f"ConnectTimeout={settings.connect_timeout}")
    argv = [*route.ssh("-T", "-x", *(word for option in options for word in ("-o", option))), COMMAND]
    try:
        # With no terminal and no askpass, a jump host's ssh cannot prompt either; nor does Ctrl-C reach them.
        ssh, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Pipes(receiver),
            *argv,
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "false"},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except OSError as error:
        raise transport.LoginFailed(route, (f"{argv[0]!r} cannot be run", "Check ssh_command."), str(error)) from None
    stdin = cast(asyncio.WriteTransport, ssh.get_pipe_transport(0))

    def write(data: bytes) -> None:
        if not stdin.is_closing():
            stdin.write(data)

    descriptors = () if stdin.is_closing() else (stdin.get_extra_info("pipe").fileno(),)
    return Transport(write, ssh.close, descriptors)
