"""A worker's side of the evidence: how long each item took, what it ran, read and drew from, and what it printed."""

import atexit
import contextlib
import functools
import itertools
import os
import sys
import time
import types
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from workers.evidence import bytecode, catalogue, files
from workers.evidence.catalogue import Fact, FactKind, Trace, TracePlan
from workers.observe import reports
from workers.observe.tail import Tail
from workers.protocol.codec import unpack
from workers.serialize import generators, homes, streams
from workers.serialize.pickling import SCALARS
from workers.serialize.travelling import Travels
from workers.snapshot import project
from workers.snapshot.guesses import text_of
from workers.worker import file_reads, read_hooks
from workers.worker.file_reads import Seen, is_its_own, is_users, read_by
from workers.worker.running import Running
from workers.worker.service import FollowingCall

# Which of the user's functions run, from Python 3.12 on. One that runs often still costs one callback an item.

_monitoring: Any = getattr(sys, "monitoring", None)
_FINDER, _WATCHER = 3, 4
"""The two `sys.monitoring` ids that Python assigns to no kind of tool.

The first hears of each function once in the process's life, and the second of the user's again for each item.
`restart_events` would do that too, but for every library and tool.
"""
_ran: dict[int, tuple[types.CodeType, object]] = {}
"""The code of the user's functions that have run, by id, each with its module's name."""


@functools.cache
def _start_monitoring() -> bool:
    """Start noting which functions run. Returns False if this Python cannot tell, or other tools have the ids."""
    if _monitoring is None or _monitoring.get_tool(_FINDER) or _monitoring.get_tool(_WATCHER):
        return False
    for tool, callback in ((_FINDER, _found), (_WATCHER, _started)):
        _monitoring.use_tool_id(tool, "hpc-workers")
        _monitoring.register_callback(tool, _monitoring.events.PY_START, callback)
        # Python code still runs while the modules are torn down, and a callback would find its globals gone.
        atexit.register(_monitoring.register_callback, tool, _monitoring.events.PY_START, None)
    _monitoring.set_events(_FINDER, _monitoring.events.PY_START)
    return True


def _functions_run() -> list[str]:
    """The labels of the functions that have run since this was last called."""
    found = []
    while _ran:
        code, module = _ran.popitem()[1]
        found.append(f"{module}:{code.co_qualname}()")
        _monitoring.set_local_events(_WATCHER, code, 0)
        _monitoring.set_local_events(_WATCHER, code, _monitoring.events.PY_START)
    return found


def _found(code: types.CodeType, _: int) -> object:
    # Code with no name of its own counts with the function or the value that holds it.
    if "<" not in code.co_qualname and is_users(module := sys._getframe(1).f_globals.get("__name__"), code.co_filename):
        _ran[id(code)] = code, module
    return _monitoring.DISABLE


def _started(code: types.CodeType, _: int) -> object:
    _ran[id(code)] = code, sys._getframe(1).f_globals.get("__name__")
    return _monitoring.DISABLE


# The traces

_RECENT_MAPS = 8
_MOST_LOOKED_AT = 200
"""How many of the values in one item's arguments are searched for the names of files."""
_recent: dict[bytes, "Tracer"] = {}


class BatchReport(NamedTuple):
    """The times, traces and output of one batch's items."""

    seconds: list[float]
    traces: list[bytes]
    """For each item, its trace's id."""
    new_traces: list[tuple[bytes, bytes]]
    """The traces that the receiver has not had, each with its id."""
    logs: list[tuple[int, str]]
    """What the items printed, each with its place in the batch."""


def tracer_for(call: Running, watch: bytes) -> "Tracer":
    """The tracer for a packed `TracePlan`.

    `watch` is empty for a map that is not stored, whose items are only timed.
    """
    if watch not in _recent:
        _recent[watch] = Tracer(call, TracePlan(*unpack(watch)) if watch else None)
        for old in list(_recent)[:-_RECENT_MAPS]:
            _recent.pop(old, None)
    return _recent[watch]


class Tracer:
    """Traces the items of one run of a map in one process."""

    def __init__(self, call: Running, watch: TracePlan | None) -> None:
        self._watch = watch
        self._stayed = b""
        """The id of the trace of all that has stayed so far."""
        self._known: Seen = {}
        self._ids: dict[object, bytes] = {}
        self._mentioned: Seen = {}
        self._read: Seen = {}
        """What the items of the present batch have read."""
        self._written: set[str] = set()
        self._new: list[tuple[bytes, bytes]] = []
        if watch is not None:
            read_hooks.start()
            self._sees_functions = _start_monitoring()
            self._functions, self._modules = frozenset(watch.functions), frozenset(watch.modules)
            self._lasting = {*watch.caches, *watch.set_up}
            self._spellings: dict[str, list[str]] = {}
            for text in watch.strings:
                self._spellings.setdefault(os.path.normpath(text), []).append(text)
            file_reads.remembered_whole.update(self._lasting)
            _reset_if_files_changed(call, watch)

    @contextlib.contextmanager
    def batch(self, call: Running, items: Iterator[Any]) -> Iterator[tuple[BatchReport, Iterator[Any]]]:
        """Trace a batch.

        Yields its report, complete after the block, and the items. Each ends when the next is taken.
        """
        report = BatchReport([], [], [], [])
        outer = file_reads.is_in_item, file_reads.of_item, call.after_seeding
        with _copying_output() as printed, file_reads.watching_items() if self._watch else contextlib.nullcontext():
            try:
                with contextlib.closing(self._each(call, items, report, printed)) as traced:
                    yield report, traced
            finally:
                file_reads.is_in_item, file_reads.of_item, call.after_seeding = outer
                if outer[0]:  # this batch ran inside an item of another map, which depends on the same files
                    outer[1].update(pair for pair in (self._known | self._read).items() if pair[0][0] != FactKind.LEFT)
                self._read.clear()
        report.new_traces[:], self._new = self._new, []

    def _each(
        self, call: Running, items: Iterator[Any], report: BatchReport, printed: list[Tail]
    ) -> Generator[Any, None, None]:
        watch, clock, seconds, traces = self._watch, time.perf_counter, report.seconds, report.traces
        seen: Seen = {}
        states: list[tuple[Any, Any, str]] = []
        if watch is not None:
            named = ((FactKind.MENTIONED, text) for text in watch.strings)
            self._mentioned = {key: stamp for key in named if (stamp := files.stamp_of(key[1]))}
            self._note_what_stayed(watch.functions)
            _functions_run()
            file_reads.gather()  # what is left belongs to an earlier item
            file_reads.is_in_item, file_reads.of_item = True, seen
            call.after_seeding = lambda: states.extend(_generator_states())
        usual, last_ran, sees_functions = b"", None, watch is not None and self._sees_functions
        for item in items:
            if watch is not None and type(item) not in SCALARS:
                seen.update(_files_named_in(item))
            is_resumed, began = call.checkpoint is not None and not seconds, clock()
            try:
                yield item
            finally:
                seconds.append(clock() - began)
                if printed:
                    report.logs.append((len(seconds) - 1, printed.pop().text()))
                if watch is not None:
                    file_reads.gather()
                    ran = _functions_run() if sees_functions else None
                    if seen or states or is_resumed or ran != last_ran or not usual:
                        is_usual, last_ran = not (seen or states or is_resumed), ran
                        traces.append(self._trace(None if is_resumed else ran, seen, states))
                        usual = traces[-1] if is_usual else b""
                    else:
                        traces.append(usual)

    def _trace(self, ran: list[str] | None, seen: Seen, states: list[tuple[Any, Any, str]]) -> bytes:
        file_reads.is_in_item = False
        written = {name for kind, name in seen if kind == FactKind.WRITTEN}
        facts = [Fact(FactKind.WRITTEN, text) for name in sorted(written) for text in self._spellings.get(name, ())]
        self._written |= {fact.name for fact in facts}
        for (kind, name), stamp in seen.items():
            if kind == FactKind.IMPORTED:
                self._note_what_stayed((), {(kind, name): stamp})
            elif kind == FactKind.LEFT:
                facts.append(Fact(kind, name, str(stamp).encode()))
            elif kind != FactKind.WRITTEN and name not in written and not is_its_own(kind, name, stamp):
                facts += [fact] if (fact := _fact_of(kind, name, stamp)).name not in written else []
        if seen:
            self._note_what_stayed(())
        facts += [fact for generator, fact, state in states if _fingerprint(generator) != state]
        if ran is not None:
            ran, strangers = sorted(set(ran) & self._functions), set(ran) - self._functions
            facts += filter(None, map(_whole_module, sorted({label.partition(":")[0] for label in strangers})))
            if (children := sys.modules.get("multiprocessing")) and children.active_children():
                ran = None
        self._read |= seen
        seen.clear()
        states.clear()
        file_reads.is_in_item = True
        return self._id_of(Trace(self._stayed, ran and tuple(ran), tuple(facts)))

    def _note_what_stayed(self, importers: Sequence[str], imported: Seen | None = None) -> None:
        """Note what outlasts an item: caches' contents, modules imported on the way, and files that the code names."""
        found = {key: stamp for key, stamp in self._mentioned.items() if key[1] not in self._written} | (imported or {})
        for label in importers:
            found |= {key: None for key in file_reads.by_function.get(label, ()) if key[0] == FactKind.IMPORTED}
        modules = [
            _module_in(name) for kind, name in found if kind == FactKind.IMPORTED and (kind, name) not in self._known
        ]
        unforeseen = [name for name in modules if name and name not in self._modules]
        self._lasting.update(f"{name}:<module>()" for name in unforeseen)
        for label in self._lasting & file_reads.by_function.keys():
            read = file_reads.by_function[label]
            # The newest are last, so a cache of many files costs no more than they do.
            found |= itertools.takewhile(lambda pair: self._known.get(pair[0], ...) != pair[1], reversed(read.items()))
        new = {key: stamp for key, stamp in found.items() if self._known.get(key, ...) != stamp}
        self._known |= new
        facts = [_fact_of(*key, stamp) for key, stamp in new.items() if key[0] != FactKind.IMPORTED]
        if facts := [*facts, *filter(None, map(_whole_module, unforeseen))]:
            self._stayed = self._id_of(Trace(self._stayed, (), tuple(facts)))

    def _id_of(self, trace: Trace) -> bytes:
        key = trace if trace.ran != [] else trace._replace(ran=())
        if key not in self._ids:
            if len(self._ids) > 4096:
                self._ids.clear()
            self._new.append(catalogue.packed(key))
            self._ids[key] = self._new[-1][0]
        return self._ids[key]


def _reset_if_files_changed(call: Running, watch: TracePlan) -> None:
    """Reset caches and modules whose files have changed.

    An earlier script may have read one that was corrected since.
    """
    if not isinstance(call, FollowingCall):
        return
    imports = [label for label in watch.set_up if label.endswith(":<module>()")]
    outdated = [
        label
        for label in (*watch.caches, *imports)
        if label in file_reads.overflowed
        or any(kind == FactKind.READ and files.stamp_of(name) != then for (kind, name), then in read_by(label).items())
    ]
    if outdated:
        call.start_afresh([label.partition(":")[0] for label in outdated if label in imports])
        for label in (*watch.caches, *outdated):
            file_reads.by_function.pop(label, None)
            file_reads.overflowed.discard(label)


def _fact_of(kind: int, name: str, stamp: Any) -> Fact:
    return Fact(*stamp if kind == FactKind.FINISHED else files.fact_of(kind, name, stamp))


def _files_named_in(item: Any) -> Iterator[tuple[tuple[int, str], Any]]:
    for value in (waiting := [item]):
        kind = type(value)
        if issubclass(kind, Travels):  # its contents are part of the item's key
            continue
        if issubclass(kind, str | os.PathLike):
            name = os.fspath(value)
            if type(name) is str and files.may_be_a_path(name) and (stamp := files.stamp_of(name)):
                yield (FactKind.NAMED, os.path.normpath(name)), stamp
        elif kind not in SCALARS and (room := _MOST_LOOKED_AT - len(waiting)) > 0:
            if issubclass(kind, list | tuple | set | frozenset):
                waiting += itertools.islice(value, room)
            elif issubclass(kind, dict) or not callable(value):
                waiting += itertools.islice(homes.members(value).values(), room)


def _generator_states() -> Iterator[tuple[Any, Fact, str]]:
    """The states of the script's generators that this item has a stream of. One in its arguments is part of its key."""
    for stream in streams.running[0]:
        is_resident = type(stream.generator) is str
        if (is_resident or stream.items is None) and (generator := streams.generator_of(stream)) is not None:
            kind = FactKind.DREW_GLOBAL if generators.global_home(generator) else FactKind.DREW
            yield generator, Fact(kind, generators.fingerprint(stream.state)), _fingerprint(generator)


def _fingerprint(generator: Any) -> str:
    return generators.fingerprint(generators.state_of(generator))


def _module_in(file: str) -> str | None:
    found = (name for name, module in list(sys.modules.items()) if homes.members(module).get("__file__") == file)
    return next(found, None)


def _whole_module(name: str) -> Fact | None:

    if name == "__main__" or name not in sys.modules or not project.is_users(name):
        return None
    with contextlib.suppress(SyntaxError, ValueError):
        return Fact(FactKind.IMPORTED, name, bytecode.of_module(text_of(sys.modules[name])).digest)
    return None


@contextlib.contextmanager
def _copying_output() -> Iterator[list[Tail]]:
    """Keep a copy of what Python prints, item by item, since a batch's output reaches the script in one stream."""
    printed: list[Tail] = []

    def keep(data: bytes) -> None:
        if not printed:
            printed.append(Tail())
        printed[0].append(data)

    def send(report: reports.Report) -> None:
        keep(reports.as_text(report))
        outer(report)

    def copying(write: Callable[[str], int]) -> Callable[[str], int]:
        def write_and_keep(text: str) -> int:
            written = write(text)
            keep(text.encode(errors="backslashreplace"))
            return written

        return write_and_keep

    outer, reports.send = reports.send, send
    own = [stream for stream in (sys.stdout, sys.stderr) if "write" not in getattr(stream, "__dict__", "write")]
    for stream in own:
        vars(stream)["write"] = copying(stream.write)
    try:
        yield printed
    finally:
        reports.send = outer
        for stream in own:
            vars(stream).pop("write", None)
