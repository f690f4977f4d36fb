"""Serves the driver's requests, until it leaves or its lease runs out. The guards do the cleaning up."""

import asyncio
import contextlib
import itertools
import os
import resource
import signal
import socket
import subprocess
import threading
from typing import TYPE_CHECKING

from managers.remote.relay import commands, network
from managers.remote.relay.channel import greet
from managers.remote.relay.mux import Mux, MuxSocket
from managers.remote.relay.uplink import Uplink

if TYPE_CHECKING:
    from collections.abc import Callable

    from managers.remote.relay.commands import Changes
    from managers.remote.relay.mux import Message

_IN_ORDER = ("open_door", "hold", "leave")
"""The requests that run on the loop. Each of the others gets a thread."""


class Relay:
    """Serves the driver's requests, with a method for each. `key` is the driver's name for what a request makes."""

    def __init__(self, silence: float) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._mux = Mux(self._begin, self._note_congestion)
        self._uncongested = threading.Event()
        self._uncongested.set()
        self._numbers = itertools.count(1)
        self._commands: dict[int, commands.FarCommand] = {}
        self._undo: dict[int, Callable[[], object]] = {}
        environment = {_decode(name): _decode(value) for name, value in os.environb.items()}
        self._uplink = Uplink(self._mux, greet(environment=environment), silence)

    def serve(self) -> None:
        self._loop.run_forever()

    def open_door(self, key: str) -> "Message":
        """Let a later login that has this key take over. Returns where it must go."""
        return self._uplink.open_door(key)

    def hold(self, lease: float, is_for_connections: bool) -> None:
        """From now on, wait this long for a driver that is cut off."""
        self._uplink.hold(lease, is_for_connections)

    def leave(self) -> None:
        self._loop.call_soon(os._exit, 0)  # After the reply.

    def run(self, argv: "list[str]", stdin: str, env: "Changes", timeout: float) -> "tuple[int | None, str, str]":
        try:
            command = commands.FarCommand(argv, env, subprocess.PIPE)
        except OSError as error:
            return 127, "", f"{argv[0]}: {error.strerror}\n"
        return command.complete(stdin, timeout)

    def start(self, key: int, argv: "list[str]", stdin: str, env: "Changes") -> int:
        def on_output(data: bytes) -> None:
            self._tell({"event": "output", "key": key, "data": data.decode("latin-1")})

        def follow() -> None:
            self._tell({"event": "exit", "key": key, "code": command.follow(stdin, on_output)})
            if command.gone:
                del self._commands[key]

        command = self._commands[key] = commands.FarCommand(argv, env, subprocess.STDOUT)
        commands.in_thread(follow)
        return command.pid

    def stop(self, key: int, grace: float) -> None:
        command = self._commands.get(key)
        if command is not None:
            command.stop(grace)

    def guard(self, key: int, argv: "list[str]", env: "Changes") -> None:
        self._undo[key] = commands.guard(argv, env).call_off

    def listen(self, key: int, loopback: bool) -> str:
        listener, address = network.listen(loopback)
        serving = self._loop.create_server(lambda: self._new_stream(key), sock=listener, backlog=socket.SOMAXCONN)
        # Accepted sockets inherit this.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = asyncio.run_coroutine_threadsafe(serving, self._loop).result()
        self._undo[key] = lambda: self._loop.call_soon_threadsafe(server.close)
        return address

    def dial(self, key: int, host: str, port: int, timeout: float) -> None:
        connection = socket.create_connection((host, port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        joining = self._loop.create_connection(lambda: self._new_stream(key), sock=connection)
        asyncio.run_coroutine_threadsafe(joining, self._loop).result()

    def undo(self, key: int) -> None:
        """Call off a guard, or close a listener."""
        self._undo.pop(key, lambda: None)()

    def _new_stream(self, key: int) -> MuxSocket:
        number = next(self._numbers)
        self._mux.send({"event": "connection", "key": key, "stream": number})
        return MuxSocket(self._mux, number)

    def _begin(self, request: "Message") -> None:
        if request["method"] in _IN_ORDER:
            self._mux.send(self._answer(request))
            return
        try:
            commands.in_thread(lambda: self._tell(self._answer(request)))
        except RuntimeError as error:  # Login nodes limit each user's threads.
            self._mux.send(_failure(request, error))

    def _answer(self, request: "Message") -> "Message":
        try:
            result = getattr(self, request["method"])(**request["arguments"])
        except Exception as error:
            return _failure(request, error)
        return {"event": "reply", "key": request["key"], "result": result}

    def _tell(self, message: "Message") -> None:
        """Send from another thread, no faster than the login carries it."""
        self._uncongested.wait()
        sent = threading.Event()
        self._loop.call_soon_threadsafe(self._mux.send, message)
        self._loop.call_soon_threadsafe(sent.set)
        sent.wait()

    def _note_congestion(self, congested: bool) -> None:
        (self._uncongested.clear if congested else self._uncongested.set)()


def _failure(request: "Message", error: Exception) -> "Message":
    return {"event": "reply", "key": request["key"], "error": str(error) or repr(error)}


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def main(silence: float) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # Each worker takes a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(16384, hard)), hard))
    signal.signal(signal.SIGHUP, lambda *_: None)  # Not SIG_IGN, which commands would inherit.
    Relay(silence).serve()
