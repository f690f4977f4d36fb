"""Running one call, in a runner or in the caller's own thread, and what the call can learn of itself."""

import contextlib
import gc
import marshal
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from workers.errors import Requeue, WorkersError
from workers.protocol import messages
from workers.protocol.bundles import unbundle
from workers.protocol.calls import MAX_REQUEUES, Call, Fault, requeued_too_often
from workers.protocol.parcel import Payload, private_copy
from workers.serialize import buffers, functions, pickling, streams, travelling
from workers.serialize.by_value import Loaded, Namespace
from workers.serialize.failures import dumps_error, payload_error
from workers.serialize.held import Held
from workers.serialize.homes import Home
from workers.serialize.streams import Stream
from workers.serialize.survey import Survey
from workers.snapshot import contents, values
from workers.worker import board, file_reads, read_hooks
from workers.worker.board import ARMED, BEGAN_AT, DEADLINE, ITEM, Cells

_NOT_KEPT = Loaded(), None, 0
_FUNCTIONS_KEPT, _LARGE_FUNCTIONS_KEPT = 256, 1
_NONE = pickle.dumps(None, pickling.PROTOCOL)

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class TimedOut(KeyboardInterrupt):
    """Raised inside a call that ran too long. Libraries let a KeyboardInterrupt through, and clean up on it."""


class Packed(NamedTuple):
    """A result that has pickled itself."""

    payload: Payload


class Checkpoint(NamedTuple):
    state: tuple[Any] | None = None
    """The state that was given to `save_checkpoint`."""
    call: Invocation | None = None
    """What to call in place of a callable, as its own `checkpoint` method has said."""
    reads: Sequence[Any] = ()
    """The files that an item of a stored map had used by then."""


def successor_of(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation | None:
    """What `f`'s submitit-style `checkpoint` method, if it has one, wants called in its place."""
    method = getattr(f, "__submitit_checkpoint__", None) or getattr(f, "checkpoint", None)
    if not callable(method) or isinstance(f, type) or (successor := method(*args, **kwargs)) is None:
        return None
    return successor.function, tuple(successor.args), dict(successor.kwargs)


class Running:
    """Runs calls, one at a time, and holds the state of the current one."""

    is_supervised = False
    """Whether its process has a parent that outlasts it, and ends what it leaves."""
    spans_hosts = False
    """Whether the running call holds workers on other hosts too."""
    file_store: tuple[str, str] | None = None
    """A detached job's folders for its inputs and its outputs."""

    def __init__(self, place: str, cells: Cells | None = None, namespace: Namespace | None = None) -> None:
        self.place = place
        """This process's name in errors."""
        self.cells = board.cells_of(bytearray(board.SIZE)) if cells is None else cells
        self.namespace = namespace
        self.functions: dict[Hashable, tuple[Loaded, Survey | None, int]] = {}
        """The loaded functions by their pickles, each with how often in a row it had to be loaded."""
        self.explain_load_failure: Callable[[BaseException], str] = lambda error: ""
        self.epoch = 0.0
        self.timeout: float | None = None
        self.timed_out = False
        self.checkpoint: Payload | None = None
        self.seed: int | None = None
        self.successor: Invocation | None = None
        """What runs in place of the function that was called, because its `checkpoint` method said so."""
        self._resumable: Invocation | None = None
        self.state = 0
        """The number of the driver's state that this process is in."""
        self.streams: list[Stream] = []
        self._streams_by_item: dict[int | None, list[Stream]] | None = None
        self._map_copies: list[Any] = []
        self.forget_function: Callable[[], object] = int
        """Makes the running map's next batch load its function again."""
        self.after_seeding: Callable[[], object] = int
        """A hook that is called when an item has been given its random streams."""
        self.looks_up_names = False
        self.holding: Loaded | None = None
        """The running function, if it holds some of its arguments too."""
        self._lent = contextlib.ExitStack()
        self.maps_begun = 0
        self.max_calls: int | None = None
        self.is_spent = False
        """Whether its process must make way for a fresh one after this call."""
        self.granted = 0, 1
        """The CPUs of each rank of a call with needs, and how many ranks it has."""
        self.indices: Sequence[int] | None = None
        """The positions in the map of the running batch's items."""
        self.slow_items: list[tuple[float, int]] = []
        """The running batch's slow items: the seconds of each, and its place."""
        self.item_folder: tuple[str, str, bool] | None = None
        """The running item's folder: where it is, its name at the caller's, and whether the function is a `Command`."""
        self.input_paths: dict[object, str] = {}
        """Where the files that the call has used are. This and the next two last as long as a call or a batch."""
        self.input_checks: list[Callable[[], object]] = []
        self.on_leaving: list[Callable[[], object]] = []

    @property
    def index(self) -> int:
        """The running item's position in its map."""
        at = int(self.cells[ITEM])
        return at if self.indices is None else self.indices[at]

    @property
    def cpus(self) -> int:
        """How many CPUs the call has. 0 if it has been given none of its own."""
        return self.granted[0] or int(self.cells[board.CPUS])

    def execute(
        self,
        function: Payload,
        arguments: Payload,
        flags: int,
        timeout: float | None,
        checkpoint: Payload | None,
        state: int = 0,
    ) -> tuple[int, Payload]:
        """Run one call, and return its outcome and payload. Never raises."""
        if (flags & messages.SCALARS and flags & messages.STABLE and not state) or self is not process_call:
            return self._execute(function, arguments, flags, timeout, checkpoint, state)
        first_free = _first_free_descriptor()
        ending = self._execute(function, arguments, flags, timeout, checkpoint, state)
        # What came with the call may have opened a file, which the script is free to write once it has the result.
        if _first_free_descriptor() != first_free and self.namespace is not None:
            self.namespace.of_call.clear()
            self.namespace.drop_leftovers()
            self.forget_function()
            if _first_free_descriptor() != first_free:
                gc.collect()
        self.forget_function = int
        return ending

    def _execute(
        self,
        function: Payload,
        arguments: Payload,
        flags: int,
        timeout: float | None,
        checkpoint: Payload | None,
        state: int,
    ) -> tuple[int, Payload]:
        cells = self.cells
        self.timeout, self.checkpoint = timeout, checkpoint
        self.timed_out = False
        outcome = messages.UNLOADABLE
        try:
            try:
                cells[ARMED] = 1
                if (namespace := self.namespace) is not None and self is process_call:
                    namespace.classes_of_call.clear()  # before the state, which may bring newer ones
                    namespace.of_call.clear()
                if flags & messages.HOLDS:  # first, as an import may count the GPUs
                    self.take_holdings()
                if flags & messages.TRACED:
                    read_hooks.start()
                    head, (function,) = unbundle(function)
                    self.on_leaving.append((undo := contextlib.ExitStack()).close)
                    undo.enter_context(file_reads.reporting(head, self.tell_reads, is_inline=self is not process_call))
                if state:
                    self.enter_state(state)
                f, args, kwargs = self._load(function, arguments, flags)
                outcome = messages.RAISED
                if flags & messages.BATCH:
                    value = f(*args, **kwargs)
                else:
                    self.ready()
                    self.begin_item(0)
                    value = self.call(f, args, kwargs)
                    if self.input_checks:
                        self.check_inputs()
                return self._dumps_result(value)
            finally:
                cells[ARMED] = cells[DEADLINE] = 0
                self.leave()
        except Requeue:
            return messages.REQUEUED, _NONE
        except BaseException as error:
            cells[ARMED] = cells[DEADLINE] = 0  # the interrupt may have hit the `finally`
            self.note_error(error)
            return messages.TIMED_OUT if self.timed_out else outcome, dumps_error(error, self.place)
        finally:
            self.checkpoint = self.seed = self.indices = None
            self.looks_up_names, self.maps_begun = False, 0

    def calls_left(self) -> int | None:
        """How many more calls and map items this process may run. None for any number."""
        return self.max_calls and max(0, self.max_calls - int(self.cells[board.WORK_DONE]))

    def adopt(self, loaded: Loaded) -> Any:
        """Set up what a payload brings besides its value, for each call that uses it."""
        if loaded.globals and self.namespace is not None:
            self.namespace.bind(loaded.globals)
        if loaded.classes and self.namespace is not None:
            self.namespace.classes_of_call.update(loaded.classes)
            for cls in loaded.classes:
                self.namespace.offer(cls)
        if loaded.held is not None:
            self.holding = loaded
        if loaded.streams:
            self.streams += loaded.streams
            self._streams_by_item = None
        self._map_copies += loaded.map_copies
        self.looks_up_names |= loaded.looks_up_names
        return loaded.value

    def ready(self) -> None:
        """Make the last preparations, once all has been loaded for a batch or a call."""
        self.note_imports()
        self.show_held()
        if self.looks_up_names and self.namespace is not None and self is process_call:
            self.namespace.drop_leftovers()

    def show_held(self) -> None:
        """Make all code see the function's copies of the values that hold its arguments, whatever has come since."""
        if self.holding is None:
            return
        held: Held = self.holding.held
        self._lent.close()
        if self.namespace is not None:
            self.namespace.bind(self.holding.globals)
        for cls, attributes in held.in_classes.items():
            for name, value in attributes.items():
                contents.store(cls, name, value)
        holders = {home: values.at_home((home[0], home[1][:-1])) for home in held.in_modules}
        for home, holder in holders.items() if all(map(self.may_replace, holders)) else ():
            contents.lend(holder, home[1][-1], held.in_modules[home], self._lent)

    def may_replace(self, home: Home) -> bool:
        """Whether the script's copy may stand in for this value of a module. Never in the script itself."""
        return process_call is not None and process_call is not self and process_call.may_replace(home)

    def begin_item(self, item: int) -> None:
        if self.streams:
            if self._streams_by_item is None:
                self._streams_by_item = streams.by_item(self.streams)
            streams.begin_item([*self._streams_by_item.get(None, ()), *self._streams_by_item.get(item, ())], item)
            self.after_seeding()

    def call(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `f` under the timeout, or whatever its checkpoint put in its place."""
        if self.holding is not None:
            args, kwargs = self.holding.held.tied(self.index, args, kwargs)
        if self.checkpoint is not None:
            self.successor = self.load_checkpoint().call
            f, args, kwargs = self.successor or (f, args, kwargs)
        self._resumable = f, args, kwargs
        try:
            if self.timeout is not None:
                self.start_clock(self.timeout)
            value = f(*args, **kwargs)
        finally:
            self._resumable = self.successor = None
            if self.timeout is not None:
                self.stop_clock()
        if self.timed_out:
            raise TimedOut("the call went on after its timeout")
        return value

    def enter_state(self, number: int) -> None:
        """Follow the driver. A call that runs in its caller's process is there already."""

    def note_imports(self) -> None:
        """Take note of the modules that loading a call may have imported."""

    def changed_module_data(self) -> str:
        """Names a value of the script's that calls have changed in place in a module, if there is one."""
        return ""

    def report_draws(self, tokens: list[str]) -> None:
        streams.reported.update(tokens)

    def leave(self) -> None:
        """Clean up after a call, a batch or a job's item."""
        if self.holding is not None:
            held, self.holding = self.holding.held, None
            self._lent.close()
            if held.may_be_changed:
                self.forget_function()
        if self.streams:
            self.streams, self._streams_by_item = [], None
            if tokens := streams.end_items():
                self.report_draws(tokens)
        while self._map_copies:
            buffers.write_back(*self._map_copies.pop())
        if self.input_paths:
            self.input_paths, self.input_checks = {}, []
        while self.on_leaving:
            self.on_leaving.pop()()

    def take_holdings(self) -> None:
        """Take the CPUs and GPUs of all the workers that this call holds, until it ends."""

    def tell_reads(self, reads: Sequence[Any]) -> None:
        """Tell the caller which files this call has used."""

    def check_inputs(self) -> None:
        """Raises WorkersError if a File has changed while it was in use."""
        for check in self.input_checks:
            check()

    def end_children(self, since: float) -> None:
        """Kill the child processes that were started after this monotonic time."""

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Stop the item's timeout inside the block. It is not for the time that the inputs take to come."""
        deadline, began = self.cells[DEADLINE] * self.is_supervised, time.monotonic()
        if deadline:
            self.cells[DEADLINE] = 0
        try:
            yield
        finally:
            if deadline:
                self.cells[DEADLINE] = deadline + time.monotonic() - began

    def note_error(self, error: BaseException) -> None:
        """Sees each exception that ends a call, before it is pickled."""

    def start_clock(self, seconds: float) -> None:
        now = self.cells[BEGAN_AT] = time.monotonic()
        self.cells[DEADLINE] = now + seconds

    def stop_clock(self) -> None:
        self.cells[DEADLINE] = 0

    def should_stop(self) -> bool:
        return bool(self.cells[board.WARNED])

    def time_left(self) -> float:
        ends_at: float = self.cells[board.ENDS_AT]
        return max(0.0, ends_at - time.time()) if ends_at else math.inf

    def load_checkpoint(self) -> Checkpoint:
        loaded: Checkpoint = Checkpoint() if self.checkpoint is None else pickling.loads(private_copy(self.checkpoint))
        return loaded

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        try:
            payload = pickling.dumps(checkpoint)
        except Exception as error:
            raise payload_error("The checkpoint", "pickled", error) from error
        self.store_checkpoint(int(self.cells[ITEM]), payload)
        self.checkpoint = payload

    def store_checkpoint(self, item: int, payload: Payload) -> None:
        """Put the checkpoint where it outlives this run."""
        raise NotImplementedError

    def on_warning(self) -> None:
        """Honour a submitit-style `checkpoint` method. Called on the call's own stack when the worker is warned."""
        if self._resumable is None:
            return
        resumable, self._resumable = self._resumable, None
        if (call := successor_of(*resumable)) is not None:
            self.save_checkpoint(self.load_checkpoint()._replace(call=call))
            raise Requeue

    def load(self, what: str, payload: Payload) -> Loaded:
        try:
            return self._loads(payload)
        except Exception as error:
            failure = payload_error(what, f"loaded on {self.place}", error)
            failure.args = (f"{failure}{self.explain_load_failure(error)}",)
            raise failure from error

    def _loads(self, payload: Payload) -> Loaded:
        return pickling.loads_into(payload, self.namespace, keep=self._kept_inside if self is process_call else None)

    def _kept_inside(self, code: bytes) -> Loaded:
        self.adopt(loaded := self.kept(code, self._loads))
        return loaded

    def _load(self, function: Payload, arguments: Payload, flags: int) -> Invocation:
        f = self.adopt(self.kept(function) if flags & messages.STABLE else self.load("The function", function))
        if flags & messages.SCALARS and isinstance(arguments, bytes):
            return f, marshal.loads(arguments), {}
        if flags & messages.BUNDLED:
            return f, (arguments,), {}
        args, kwargs = self.adopt(self.load("An argument", arguments))
        return f, args, kwargs

    def kept(self, function: Payload, load: Callable[[Payload], Loaded] | None = None) -> Loaded:
        """The loaded function. That of an earlier call is reused, unless something has changed it since."""
        self.forget_function, namespace = self.functions.clear, self.namespace
        key: Hashable = function
        if not isinstance(function, bytes):
            key = *map(bytes, function.parts), *(ref.key for ref in function.refs)
        loaded, survey, misses = self.functions.get(key, _NOT_KEPT)
        if survey is not None and survey.holds() and not (namespace and namespace.owned_elsewhere):
            if misses:
                self.functions[key] = loaded, survey, 0
            return loaded
        if len(self.functions) >= _FUNCTIONS_KEPT:
            self.functions.clear()
        if key is not function:  # it is large, and only the latest few of those are kept
            for old in [one for one in self.functions if type(one) is tuple][:-_LARGE_FUNCTIONS_KEPT]:
                del self.functions[old]
        loaded, survey = load(function) if load else self.load("The function", function), None
        if misses.bit_count() <= 1:  # ever more seldom for one that keeps changing
            parts = loaded.value, *loaded.globals.values(), *loaded.classes, loaded.held
            survey = Survey.of(*parts, bound_anew=namespace and namespace.values, may_be_large=True)
        self.functions[key] = loaded if survey else _NOT_KEPT[0], survey, misses + 1
        return loaded

    def _dumps_result(self, value: object) -> tuple[int, Payload]:
        if value is None:
            return messages.PLAIN, _NONE
        if type(value) is Packed:
            return messages.VALUE, value.payload
        try:
            if (plain := pickling.dumps_plain(value)) is not None:
                return messages.PLAIN if isinstance(plain, bytes) else messages.VALUE, plain
            with travelling.returning():
                return messages.VALUE, pickling.dumps_any(value, snapshot=False, kind=functions.pickler_for())
        except Exception as error:
            raise payload_error("The result", f"pickled on {self.place}", error) from error


def _first_free_descriptor() -> int:
    try:
        os.close(descriptor := os.dup(0))
    except OSError:
        return -1
    return descriptor


class Inline(Running):
    """A call in its caller's process. No supervisor watches it, so its timeout is an alarm where one can be set."""

    def __init__(self, place: str, namespace: Namespace | None) -> None:
        super().__init__(place, namespace=namespace)
        self._outer = current_call()
        self._restore_alarm: Callable[[], object] | None = None
        self.interrupt: KeyboardInterrupt | None = None

    def run(self, call: Call, worker_id: int) -> None:
        """Run `call` here and now, and tell it how that went."""
        if not call.starting(worker_id):
            return
        self._call = call
        if (need := call.spec.needs) is not None:  # there are no workers, so it has what it asks for
            self.granted = need.cpus or int(bool(need.ranks)), need.ranks or 1
        began = time.monotonic()
        inner, _calls.inline = _calls.inline, self
        try:
            for _ in range(MAX_REQUEUES + 1):
                spec = call.spec
                arguments = private_copy(spec.arguments)
                outcome, payload = self.execute(spec.function, arguments, spec.flags, spec.timeout, spec.checkpoint)
                if outcome != messages.REQUEUED or self.should_stop():
                    break
        finally:
            _calls.inline = inner
            if self._outer is not None:
                self._outer.show_held()
        if self.interrupt is not None:  # meant for the caller, whose thread this is
            call.failed(WorkersError("The call was interrupted."), Fault.FINAL, 0)
            raise self.interrupt
        if outcome == messages.REQUEUED:
            call.failed(requeued_too_often(), Fault.FINAL, 0)
            if self.should_stop():  # there is no time left here, for the caller either
                raise Requeue
        else:
            call.finished(outcome, private_copy(payload), time.monotonic() - began)

    def note_error(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) and not self.timed_out:
            self.interrupt = error

    def tell_reads(self, reads: Sequence[Any]) -> None:
        self._call.has_read(reads)

    def store_checkpoint(self, item: int, payload: Payload) -> None:
        self._call.saved(item, payload)

    def should_stop(self) -> bool:
        return self._outer is not None and self._outer.should_stop()

    @property
    def cpus(self) -> int:
        return self.granted[0] or (0 if self._outer is None else self._outer.cpus)

    def time_left(self) -> float:
        return math.inf if self._outer is None else self._outer.time_left()

    def start_clock(self, seconds: float) -> None:
        super().start_clock(seconds)
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGALRM, self._ring)
            timer = signal.setitimer(signal.ITIMER_REAL, seconds)
            self._restore_alarm = lambda: (
                signal.setitimer(signal.ITIMER_REAL, *timer),
                signal.signal(signal.SIGALRM, handler),
            )

    def stop_clock(self) -> None:
        if self._restore_alarm is not None:
            self._restore_alarm()
            self._restore_alarm = None
        self.timed_out |= 0 < self.cells[DEADLINE] < time.monotonic()
        super().stop_clock()

    def _ring(self, *_: object) -> None:
        self.timed_out = True
        raise TimedOut


class _Calls(threading.local):
    inline: Running | None = None


_calls = _Calls()
process_call: Running | None = None
"""The call that this process exists for. Every thread that a call starts sees it."""


def current_call() -> Running | None:
    return _calls.inline or process_call
