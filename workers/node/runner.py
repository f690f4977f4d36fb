"""The runner: runs calls on its main thread, one at a time, with blocking I/O, as a script would."""

import atexit
import contextlib
import faulthandler
import os
import select
import socket
import sys
import time
import traceback
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from workers import running
from workers.board import (
    BEGAN_AT,
    CLAIMED,
    DRAINS,
    EPOCH,
    IDLE_AFTER,
    ITEM,
    ON_DIRECT_LINE,
    OVERRUN_AT,
    STARTED,
    WARNED,
    Cells,
)
from workers.context import current
from workers.node.service import RunnerCall, RunnerContext
from workers.node.system import capture, family, inside, signals
from workers.wire import messages, pickling
from workers.wire.by_value import Namespace
from workers.wire.codec import Decoder, Encoder, Message
from workers.wire.frames import CALLS
from workers.wire.parcel import read_buffer

_MEASURED_FROM = 0.001
"""A call shorter than this cannot have moved the peak memory by much."""


def spawned(descriptors: str) -> NoReturn:
    main(inside.inherited(descriptors))


def main(descriptors: inside.Descriptors) -> NoReturn:
    code = 1
    try:
        cells = inside.take(descriptors)
        _open_streams()
        atexit._clear()  # any inherited ones are the supervisor's
        _Runner(descriptors, cells).serve()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _open_streams() -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        open(descriptor, "w", 1, "utf-8", "backslashreplace", newline="\n", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    faulthandler.enable(2, all_threads=False)


class _Runner:
    def __init__(self, descriptors: inside.Descriptors, cells: Cells) -> None:
        self._cells = cells
        self._socket = socket.socket(fileno=descriptors.calls)
        self._barrier = capture.OutputBarrier(self._cells, (descriptors.stdout_read, descriptors.stderr_read))
        self._streams = (sys.stdout, sys.stderr)
        self._original_main = sys.modules["__main__"]  # a forked runner's stack still runs in it
        sys.modules["__main__"] = main_module = types.ModuleType("__main__")
        pickling.namespace = Namespace(vars(main_module))

        context = self._context = RunnerContext(socket.socket(fileno=descriptors.service))
        current.stack[:] = [context]
        self._call = running.process_call = RunnerCall(context, self._cells, pickling.namespace)
        self._encoder = Encoder(context.ledger)
        self._decoder, self._direct_decoder = Decoder(context.ledger), Decoder(context.ledger)
        self._buffer = read_buffer(256 << 10)
        self._reinstall_interrupt = signals.install(self._call)
        inside.in_forked_children(self._disown)

    def serve(self) -> None:
        wait_for_input = inside.input_waiter(self._socket.fileno())
        received = 0
        while size := self._socket.recv_into(self._buffer):
            self._run_all(self._decoder.feed(self._buffer[:size]), None)
            received += size
            self._cells[IDLE_AFTER] = received
            if self._context.direct_line is None:
                wait_for_input()
            else:
                self._serve_directly(self._context.direct_line)

    def _serve_directly(self, line: socket.socket) -> None:
        """Until the supervisor has something to say."""
        wait_for_input = inside.input_waiter(self._socket.fileno(), line.fileno())
        only_the_line = [(line.fileno(), select.POLLIN)]
        try:
            while wait_for_input() == only_the_line:
                self._cells[ON_DIRECT_LINE] = 1
                size = line.recv_into(self._buffer)
                self._run_all(self._direct_decoder.feed(self._buffer[:size]), line)
                self._cells[ON_DIRECT_LINE] = 0
        except ConnectionError:  # the driver has let go, which the supervisor hears too
            self._cells[ON_DIRECT_LINE] = 0

    def _run_all(self, batches: list[tuple[int, Sequence[Message]]], line: socket.socket | None) -> None:
        cells = self._cells
        for _, calls in batches:
            function = None
            for call in calls:
                function = call[2] or function
                if call[0] < cells[CLAIMED]:  # it was handed back, and a later call has come the other way
                    continue
                drains = cells[DRAINS]
                reply = self._encoder.encode(CALLS, (self._run(call, function),))
                # A result must not overtake what the supervisor has had to say: output, a hand-back, a warning.
                unremarked = line is not None and (cells[DRAINS], cells[EPOCH], cells[WARNED]) == (drains, call[1], 0)
                for piece in reply:
                    (line if line is not None and unremarked else self._socket).sendall(piece)

    def _run(self, message: Message, function: Any) -> Sequence[object]:
        ticket, epoch, _, arguments, flags, timeout, patience, checkpoint = message
        cells, call = self._cells, self._call
        cells[CLAIMED] = ticket
        if cells[EPOCH] != epoch:
            return ticket, messages.SKIPPED, int(cells[EPOCH]), 0, 0
        began = cells[BEGAN_AT] = time.monotonic()
        cells[OVERRUN_AT] = patience and began + patience
        cells[ITEM] = 0
        cells[STARTED] = ticket
        call.epoch = epoch
        self._reinstall_interrupt()
        outcome, payload = call.execute(function, arguments, flags, timeout, checkpoint)
        seconds = time.monotonic() - began
        if call.timed_out:
            family.kill_descendants(os.getppid(), since=cells[BEGAN_AT])
        for stream in self._streams:
            try:  # noqa: SIM105 - the hot path
                stream.flush()
            except (OSError, ValueError):  # the call closed it
                pass
        self._barrier.wait()
        peak = inside.peak_memory() if seconds > _MEASURED_FROM else 0
        return ticket, outcome, payload, seconds, peak

    def _disown(self) -> None:
        """A child that a call forks is no worker."""
        with contextlib.suppress(OSError):
            self._socket.close()
            if self._context.direct_line is not None:
                self._context.direct_line.close()
        current.stack.clear()
        running.process_call = None
        signals.uninstall()
