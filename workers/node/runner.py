"""The runner: runs calls on its main thread, one at a time, with blocking I/O, as a script would."""

import atexit
import contextlib
import faulthandler
import os
import socket
import sys
import time
import traceback
import types
from collections.abc import Sequence
from typing import NoReturn

from workers import running
from workers.board import BEGAN_AT, CLAIMED, EPOCH, IDLE_AFTER, ITEM, OVERRUN_AT, STARTED, Cells
from workers.context import current
from workers.node.service import RunnerCall, RunnerContext
from workers.node.system import capture, family, inside, signals
from workers.wire import messages, pickling
from workers.wire.by_value import Namespace
from workers.wire.codec import Decoder, Encoder, Message
from workers.wire.frames import CALLS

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

        context = RunnerContext(socket.socket(fileno=descriptors.service))
        current.stack[:] = [context]
        self._call = running.process_call = RunnerCall(context, self._cells, pickling.namespace)
        self._encoder, self._decoder = Encoder(context.ledger), Decoder(context.ledger)
        self._reinstall_interrupt = signals.install(self._call)
        inside.in_forked_children(self._disown)

    def serve(self) -> None:
        buffer = memoryview(bytearray(256 << 10))
        wait_for_input = inside.input_waiter(self._socket.fileno())
        received = 0
        while size := self._socket.recv_into(buffer):
            self._run_all(buffer[:size])
            received += size
            self._cells[IDLE_AFTER] = received
            wait_for_input()

    def _run_all(self, data: memoryview) -> None:
        for _, calls in self._decoder.feed(data):
            for call in calls:
                for piece in self._encoder.encode(CALLS, (self._run(call),)):
                    self._socket.sendall(piece)

    def _run(self, message: Message) -> Sequence[object]:
        ticket, epoch, function, arguments, flags, timeout, patience, checkpoint = message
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
        current.stack.clear()
        running.process_call = None
        signals.uninstall()
