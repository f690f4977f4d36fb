"""The runner: runs calls on its main thread, one at a time, with blocking I/O, as a script would."""

import contextlib
import faulthandler
import functools
import gc
import io
import itertools
import os
import select
import socket
import sys
import time
import traceback
import types
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from workers import cpython
from workers.client.base import current
from workers.client.state import pending_of, values_of
from workers.observe import reports
from workers.protocol import messages
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import CALLS
from workers.protocol.parcel import ReadBuffer
from workers.serialize import caches, pickling
from workers.serialize.by_value import Namespace
from workers.serialize.homes import cached_by_type
from workers.worker import output, read_hooks, running
from workers.worker.board import (
    BEGAN_AT,
    CLAIMED,
    DRAINS,
    EPOCH,
    IDLE_AFTER,
    ITEM,
    ON_DIRECT_LINE,
    OVERRUN_AT,
    SPENT_AT,
    STARTED,
    WARNED,
    WORK_DONE,
    Cells,
)
from workers.worker.output import Outputs
from workers.worker.service import RunnerCall, RunnerClient
from workers.worker.system import capture, family, gauges, inside, signals

# What a script's end does by itself, and a runner's must do by hand since it is forked and leaves by `os._exit`.

_LAYERS = (io.TextIOWrapper, object, io.BufferedWriter | io.BufferedRandom, io.FileIO)


def tidy_up(holders: Iterable[dict[Any, Any]]) -> None:
    """Run the exit handlers, then the finalizers of what `holders` hold, and close the files that are still open."""
    for file in _open_files():  # first of all, as a handler may hang
        with contextlib.suppress(Exception):
            file.flush()
    cpython.run_exit_handlers()
    files = _open_files()  # held, as the collector would close a file before the buffer above it has been written
    for holder in holders:
        for key in reversed(list(holder)):
            if not callable(holder.get(key)) and type(holder.get(key)) is not type(sys):  # a finalizer may need them
                holder.pop(key, None)
    gc.collect()
    for file in files:
        with contextlib.suppress(Exception):
            file.close()
    _save_coverage()


def _save_coverage() -> None:
    """Save coverage.py's data. It starts with the interpreter, so its exit handler is among those a runner forgets."""
    if (kind := getattr(sys.modules.get("coverage"), "Coverage", None)) and (measuring := kind.current()):
        measuring.stop()
        measuring.save()


def _open_files() -> list[Any]:
    """The files that are open for writing, apart from the standard streams. The outermost come first."""
    files = []
    for found in gc.get_objects():
        if _is_file(type(found)):
            with contextlib.suppress(Exception):
                files += [found] if found.writable() and found.fileno() > 2 else []
    return sorted(files, key=_depth)


@cached_by_type
def _is_file(kind: type) -> bool:
    return issubclass(kind, io.IOBase)


def _depth(file: object) -> int:
    """The file's layer, from the outside.

    Text goes into a compressor, that into a buffer, and that into the raw file.
    """
    return max((depth for depth, layer in enumerate(_LAYERS) if depth != 1 and isinstance(file, layer)), default=1)


# The runner

_MEASURED_FROM = 0.001
"""The seconds from which a call's peak memory is measured. A shorter call cannot have moved it by much."""
_FORGOTTEN_FROM = 0.005
"""The seconds of a call after which the peak memory is reset. That then costs next to nothing."""


class _Spent(Exception):
    """Raised when this runner is to make way for a fresh one."""


def spawned(descriptors: str) -> NoReturn:
    main(inside.inherited(descriptors))


def main(descriptors: inside.Descriptors) -> NoReturn:
    code = 1
    try:
        cells = settle_in(descriptors)
        cpython.forget_exit_handlers()  # they are the supervisor's
        runner = _Runner(descriptors, cells)
        with contextlib.suppress(_Spent):
            runner.serve()
        runner.tidy_up()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def settle_in(descriptors: inside.Descriptors) -> Cells:
    """The first steps of every runner, a detached job's too. Returns the board."""
    cells = inside.take(descriptors)
    _empty_the_input()
    _report_crashes()
    gauges.allow_dumps(descriptors)
    return cells


def _report_crashes() -> None:
    if sys.version_info >= (3, 14):  # C frames would push the Python ones, and the call's output, out of the report
        faulthandler.enable(2, all_threads=False, c_stack=False)
    else:
        faulthandler.enable(2, all_threads=False)


def _empty_the_input() -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115


class _Runner:
    def __init__(self, descriptors: inside.Descriptors, cells: Cells) -> None:
        self._cells = cells
        self._socket = socket.socket(fileno=descriptors.calls)
        self._barrier = capture.OutputBarrier(self._cells, (descriptors.stdout_read, descriptors.stderr_read))
        self._outputs = Outputs(anew=True)
        reports.send = functools.partial(reports.write, self._outputs.spare["stderr"])
        output.forward_records()
        read_hooks.start()
        self._original_main = sys.modules["__main__"]  # a forked runner's stack still runs in it
        sys.modules["__main__"] = main_module = types.ModuleType("__main__")
        pickling.namespace = Namespace(vars(main_module))

        client = self._client = RunnerClient(socket.socket(fileno=descriptors.service), cells)
        current.stack[:] = [client]
        self._call = running.process_call = RunnerCall(client, self._cells, pickling.namespace)
        self._encoder = Encoder(client.session.ledger)
        self._decoder, self._direct_decoder = Decoder(client.session.ledger), Decoder(client.session.ledger)
        self._buffer = ReadBuffer(256 << 10)
        self._reinstall_interrupt = signals.install(self._call)
        self._last_seconds = 0.0
        inside.in_forked_children(self._disown)

    def serve(self) -> None:
        wait_for_input = inside.input_waiter(self._socket.fileno())
        received = 0
        while data := self._buffer.read(self._socket.recv_into):
            self._run_all(data)
            received += len(data)
            del data
            self._cells[IDLE_AFTER] = received
            if self._client.direct_line is None:
                wait_for_input()
            else:
                self._serve_directly(self._client.direct_line)

    def _run_all(self, data: memoryview) -> None:
        for _, calls in self._decoder.feed(data):
            function = None
            for call in calls:
                function = call[2] or function
                self._reply(self._answer(call, function), self._socket)

    def _serve_directly(self, line: socket.socket) -> None:
        """Run the calls that come on the direct line, until the supervisor has something to say."""
        wait_for_input = inside.input_waiter(self._socket.fileno(), line.fileno())
        only_the_line = [(line.fileno(), select.POLLIN)]
        with contextlib.suppress(ConnectionError):  # the driver has let go, which the supervisor hears too
            while wait_for_input() == only_the_line:
                self._run_directly(self._buffer.read(line.recv_into), line)

    def _run_directly(self, data: memoryview, line: socket.socket) -> None:
        cells = self._cells
        for _, (call,) in self._direct_decoder.feed(data):
            undisturbed = cells[DRAINS], call[1], 0
            cells[ON_DIRECT_LINE] = 1
            answer = self._answer(call, call[2])
            cells[ON_DIRECT_LINE] = 0
            # A result must not overtake what the supervisor has had to say: output, a hand-back, a warning.
            way_back = line if (cells[DRAINS], cells[EPOCH], cells[WARNED]) == undisturbed else self._socket
            self._reply(answer, way_back)

    def _reply(self, answer: Iterable[bytes | memoryview], way_back: socket.socket) -> None:
        if (self._call.is_spent or (self._call.max_calls and self._call.calls_left() == 0)) and self._may_make_way():
            self._make_way(answer)
        for piece in answer:
            way_back.sendall(piece)

    def _may_make_way(self) -> bool:
        """Whether this runner may exit for a fresh one.

        Kept values and held-back calls would be lost with it, and a warned worker has no use for another runner.
        """
        return not (pending_of(self._client).holds_any_back or values_of(self._client).keeps_any or self._cells[WARNED])

    def _make_way(self, last_answer: Iterable[bytes | memoryview] = ()) -> NoReturn:
        """Say that this runner is spent, and stop.

        That goes before the answer, on which the coordinator would send more.
        """
        self._cells[IDLE_AFTER] = -1  # so that the supervisor watches it until it has gone
        for piece in itertools.chain(self._encoder.encode(CALLS, [(0, messages.SPENT, 0, 0, 0)]), last_answer):
            self._socket.sendall(piece)
        self._cells[SPENT_AT] = time.monotonic()
        raise _Spent

    def _answer(self, call: Message, function: Any) -> Iterable[bytes | memoryview]:
        if call[0] < self._cells[CLAIMED]:  # it was handed back, and a later call has come the other way
            return ()
        return self._encoder.encode(CALLS, (self._run(call, function),))

    def _run(self, message: Message, function: Any) -> Sequence[object]:
        ticket, epoch, _, arguments, flags, timeout, patience, checkpoint, state = message
        cells, call = self._cells, self._call
        cells[CLAIMED] = ticket
        if cells[EPOCH] != epoch:
            return ticket, messages.SKIPPED, int(cells[EPOCH]), 0, 0
        if flags & messages.FRESH and cells[WORK_DONE] and self._may_make_way():
            self._make_way()
        if self._last_seconds > _FORGOTTEN_FROM:
            gauges.forget_peak_memory()
        began = cells[BEGAN_AT] = time.monotonic()
        if patience is not None:
            cells[OVERRUN_AT] = patience and began + patience
        cells[ITEM] = 0
        cells[STARTED] = ticket
        call.epoch = epoch
        self._reinstall_interrupt()
        outcome, payload = call.execute(function, arguments, flags, timeout, checkpoint, state)
        seconds = self._last_seconds = time.monotonic() - began
        if not flags & messages.CHORE:
            cells[WORK_DONE] += 1
        if call.timed_out:
            call.end_children(cells[BEGAN_AT])
        self._outputs.flush()
        self._barrier.wait()
        peak = inside.peak_memory() if seconds > _MEASURED_FROM else 0
        return ticket, outcome, payload, seconds, peak

    def tidy_up(self) -> None:
        modules = [sys.modules["__main__"]]
        if (follower := self._call.follower) is not None:
            modules += [copy.module for copy in reversed(follower.copies)]
            follower.let_go()
        tidy_up([values_of(self._client).to_be_emptied(), self._call.functions, caches.kept, *map(vars, modules)])
        family.flush_c_streams()

    def _disown(self) -> None:
        """Drop the runner's role in a child that a call has forked, which is no worker."""
        with contextlib.suppress(OSError):
            self._socket.close()
            if self._client.direct_line is not None:
                self._client.direct_line.close()
        current.stack.clear()
        running.process_call = None
        sys.breakpointhook = sys.__breakpointhook__
        signals.uninstall()
