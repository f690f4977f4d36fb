"""A login made by asyncssh."""

import asyncio
import contextlib
import os
from typing import Any

import asyncssh

from managers.remote import transport
from managers.remote.bootstrap import COMMAND
from managers.remote.destination import Destination, Route, SshSettings
from managers.remote.transport import Receiver, Transport

# AES-GCM first: in asyncssh it is much faster than the default, ChaCha20.
_FAST_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"
_MOST_JUMPS = 8
_GATHERED_FROM = 16 << 10
"""The size from which a packet has more behind it.

The packets of one read go on together, as each would wake the coordinator.
"""


class _Session(asyncssh.SSHClientSession[bytes]):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._gathered: list[bytes] = []

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype is not None:
            self._receiver.complained(data)
        elif self._gathered:
            self._gathered.append(data)
        elif len(data) < _GATHERED_FROM:
            self._receiver.received(data)
        else:
            self._gathered.append(data)
            asyncio.get_running_loop().call_soon(self._pass_on_gathered)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pass_on_gathered()
        self._receiver.ended(str(exc or "the far side closed it"))

    def _pass_on_gathered(self) -> None:
        gathered, self._gathered = self._gathered, []
        if gathered:
            self._receiver.received(b"".join(gathered))


async def connect(route: Route, settings: SshSettings, receiver: Receiver) -> Transport:
    hops: list[asyncssh.SSHClientConnection] = []

    def abort() -> None:
        for hop in reversed(hops):
            hop.abort()

    try:
        await _log_in(route, route.destination, settings, hops)
        channel, _ = await hops[-1].create_session(
            lambda: _Session(receiver), COMMAND, encoding=None, request_pty=False, x11_forwarding=False
        )
    except BaseException as error:
        abort()
        if isinstance(error, asyncssh.Error | OSError | ValueError):
            raise transport.LoginFailed(route, _cause(error), str(error)) from None
        raise

    def write(data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            channel.write(data)

    link = hops[0].get_extra_info("socket")
    return Transport(write, abort, () if link is None else (link.fileno(),))


async def _log_in(
    route: Route, to: Destination, settings: SshSettings, hops: list[asyncssh.SSHClientConnection], depth: int = 0
) -> None:
    """Add the connection to `to` to `hops`. Jumps are made here, as asyncssh's own would skip `_known_hosts`."""
    given: dict[str, Any] = {"host": to.host, "port": to.port or (), "username": to.user or ()}
    config: Any = [route.config] if route.config else ()
    options = await asyncio.to_thread(asyncssh.SSHClientConnectionOptions, config=config, **given)
    understood = {"hostname": options.host, "port": str(options.port), "user": options.username}
    if any(settings.values.get(name, value).lower() != value.lower() for name, value in understood.items()):
        raise ValueError("asyncssh reads this ssh_config differently from OpenSSH")
    if options.tunnel and not hops:
        if depth == _MOST_JUMPS:
            raise ValueError("the ProxyJump settings form a loop")
        for jump in str(options.tunnel).split(","):
            await _log_in(route, Destination.parse(jump), SshSettings(), hops, depth + 1)

    known = await asyncio.to_thread(_known_hosts, options)
    try:
        connection = await asyncssh.connect(
            config=config,
            tunnel=hops[-1] if hops else None,
            known_hosts=known,
            connect_timeout=options.connect_timeout or settings.connect_timeout,
            encryption_algs=() if options.config.get("Ciphers") else _FAST_CIPHERS,
            **given,
        )
    except (asyncssh.HostKeyNotVerifiable, asyncssh.KeyExchangeFailed) as error:
        if "host key" not in str(error).lower():
            raise
        keys, authorities, *_ = known.match(options.host_key_alias or options.host, "", options.port)
        cause = transport.CHANGED_KEY if keys or authorities else transport.UNKNOWN_KEY
        raise transport.LoginFailed(Route(to, route.config, None), cause, str(error)) from None
    hops.append(connection)


def _known_hosts(options: asyncssh.SSHClientConnectionOptions) -> asyncssh.SSHKnownHosts:
    """The known host keys.

    Left to itself, asyncssh checks nothing for `UserKnownHostsFile none` and fails on a missing file.
    """
    usual = {"UserKnownHostsFile": "~/.ssh/known_hosts", "GlobalKnownHostsFile": "/etc/ssh/ssh_known_hosts"}
    paths: list[str] = []
    for keyword, default in usual.items():
        named: Any = options.config.get(keyword, [default])
        paths += map(os.path.expanduser, named or ())
    return asyncssh.read_known_hosts([path for path in paths if os.path.isfile(path)])


def _cause(error: Exception) -> tuple[str, str]:
    if isinstance(error, asyncssh.PermissionDenied):
        return transport.DENIED
    if isinstance(error, TimeoutError):
        return transport.TOO_SLOW
    if isinstance(error, ValueError | FileNotFoundError | PermissionError):
        return "its ssh_config or a key cannot be used", "Correct it, or install OpenSSH, which is then used instead."
    return transport.UNREACHABLE if isinstance(error, OSError) else transport.OTHER
