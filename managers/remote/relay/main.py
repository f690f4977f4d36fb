"""Serves the driver's requests on standard input and output, until the login ends. The guards do the cleaning up."""

import asyncio
import contextlib
import itertools
import os
import resource
import socket
import subprocess
import threading
from typing import TYPE_CHECKING

from managers.remote.relay import commands, network
from managers.remote.relay.mux import BEATS, Mux, Stream

if TYPE_CHECKING:
    from collections.abc import Callable

    from managers.remote.relay.commands import Changes
    from managers.remote.relay.mux import Message

_BACKLOG_LIMIT = 512 << 10


class Relay:
    """Each request is a method, run in a thread of its own. `key` is the driver's name for the thing that it makes."""

    def __init__(self, silence: float) -> None:
        self._loop = asyncio.new_event_loop()
        self._mux = Mux(self._write, self._begin)
        self._backlog = bytearray()
        self._uncongested = threading.Event()
        self._uncongested.set()
        self._interval = silence / BEATS
        self._numbers = itertools.count(1)
        self._commands: dict[int, commands.Command] = {}
        self._undo: dict[int, Callable[[], object]] = {}

    def serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        os.set_blocking(1, False)
        self._loop.add_reader(0, self._read)
        self._loop.call_later(self._interval, self._beat, 0)
        environment = {_decode(name): _decode(value) for name, value in os.environb.items()}
        self._mux.send({"event": "ready", "environment": environment})
        self._loop.run_forever()

    def run(self, argv: "list[str]", stdin: str, env: "Changes", timeout: float) -> "tuple[int | None, str, str]":
        try:
            command = commands.Command(argv, env, subprocess.PIPE)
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

        command = self._commands[key] = commands.Command(argv, env, subprocess.STDOUT)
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

    def _new_stream(self, key: int) -> Stream:
        number = next(self._numbers)
        self._mux.send({"event": "connection", "key": key, "stream": number})
        return Stream(self._mux, number)

    def _begin(self, request: "Message") -> None:
        try:
            commands.in_thread(self._answer, request)
        except RuntimeError as error:  # Login nodes limit each user's threads.
            self._mux.send(_failure(request, error))

    def _answer(self, request: "Message") -> None:
        try:
            result = getattr(self, request["method"])(**request["arguments"])
        except Exception as error:
            self._tell(_failure(request, error))
        else:
            self._tell({"event": "reply", "key": request["key"], "result": result})

    def _tell(self, message: "Message") -> None:
        """Send from another thread, no faster than the login carries it."""
        self._uncongested.wait()
        sent = threading.Event()
        self._loop.call_soon_threadsafe(self._mux.send, message)
        self._loop.call_soon_threadsafe(sent.set)
        sent.wait()

    def _beat(self, missed: int) -> None:
        missed = 0 if self._mux.beat() or not network.peer_is_unreachable() else missed + 1
        if missed >= BEATS:
            os._exit(1)
        self._loop.call_later(self._interval, self._beat, missed)

    def _read(self) -> None:
        try:
            size = os.readv(0, [self._mux.scratch])
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size:
            os._exit(0)
        self._mux.feed(bytes(self._mux.scratch[:size]))

    # Not asyncio's pipe transport: where input and output are one socket, that takes input for a hang-up.
    def _write(self, data: bytes) -> None:
        if self._backlog:
            self._backlog += data
        else:
            written = _write_some(data)
            if written == len(data):
                return
            self._backlog += memoryview(data)[written:]
            self._loop.add_writer(1, self._flush)
        if len(self._backlog) > _BACKLOG_LIMIT:
            self._uncongested.clear()
            self._mux.set_congested(True)

    def _flush(self) -> None:
        del self._backlog[: _write_some(self._backlog)]
        if not self._backlog:
            self._loop.remove_writer(1)
        if self._mux.congested and len(self._backlog) < _BACKLOG_LIMIT // 2:
            self._uncongested.set()
            self._mux.set_congested(False)


def _write_some(data: "bytes | bytearray") -> int:
    try:
        return os.write(1, data)
    except BlockingIOError:
        return 0
    except OSError:
        os._exit(0)


def _failure(request: "Message", error: Exception) -> "Message":
    return {"event": "reply", "key": request["key"], "error": str(error) or repr(error)}


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def main(silence: float) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # Each worker takes a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(16384, hard)), hard))
    Relay(silence).serve()
