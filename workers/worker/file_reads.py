"""The record of which files the user's code has read, for the running item and for each function.

A runner watches from its start: a file that an earlier call has read into a cache matters to the items that use it.
What is read for an item somewhere else is handed to `read_elsewhere`: by a child of `fork`, `multiprocessing` or loky,
by a nested call, or by the checkpoint of an earlier run.
The driver watches from the first call that an item makes to it.
"""

import collections
import contextlib
import contextvars
import functools
import glob
import os
import socket
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from workers.evidence import files
from workers.evidence.catalogue import FactKind
from workers.protocol import messages
from workers.protocol.bundles import bundle
from workers.protocol.calls import Call, CallSpec
from workers.serialize.homes import is_installed
from workers.snapshot import project
from workers.snapshot.settings import working_folder
from workers.threads import on_main_thread
from workers.worker.child_log import ChildLog, Read, unknown

Seen = dict[tuple[int, str], Any]
"""Files that were used, by kind and name. Each has the stamp that it had when it was read."""
_Noted = dict[tuple[int, str, tuple[str, ...]], Any]
"""The stamp of each `Read`."""

_READ_SOURCE_CODE = ("linecache", "tokenize")
_CALL_THE_USER = {
    "workers.worker.file_reads",
    "workers.worker.read_hooks",
    "workers.files.folders",
    "workers.files.command",
}
_RUN_A_FUNCTION = {"workers.worker.batches", "workers.worker.running", "workers.api.handles"}
"""The modules that call the user's function. What they call is the user's choice, even if it is a library's."""
_MOST_REMEMBERED = 20_000
_PATH_MODULES = ("genericpath", "pathlib", "posixpath", "ntpath")
_PROBES = dict.fromkeys(("exists", "isdir", "isfile", "is_dir", "is_file"), FactKind.PROBED)
_PROBES |= dict.fromkeys(("getsize", "stat"), FactKind.READ)

by_function: dict[str, Seen] = {}
"""What has been read while each of the user's functions ran."""
overflowed: set[str] = set()
"""The functions that have read too many files to remember."""
remembered_whole: set[str] = set()
"""The functions that a stored map has said may keep what they read."""
of_item: Seen = {}
"""What has been read since the running item began."""
is_in_item = False
own_folders: set[str] = set()
"""The library's scratch folders and copies. What is in those is no input, or counts in another way."""
read_elsewhere: collections.deque[Read] = collections.deque()
"""What other processes and calls have read for the running item, until `gather`. Any thread may add to it."""
check_input: Callable[[str], None] | None = None
"""A check that raises PayloadError for a file that the user's code must not read."""
_is_unnoticed = contextvars.ContextVar("unnoticed", default=False)
_first_folder: str | None = None
"""The working folder of the running batch. Names are relative to that, even if an item goes elsewhere."""
_inline_call: contextvars.ContextVar[_Noted | None] = contextvars.ContextVar("traced call", default=None)
_inline_calls: dict[int, _Noted] = {}
"""The traced calls that run inline. The driver runs several at once, beside the script's own code."""
_inline_lock, _inline_watch = threading.Lock(), contextlib.ExitStack()


def uses_file(path: str | os.PathLike[str]) -> None:
    """Declare that the result of the running item of a stored map depends on this file, folder or glob pattern.

    Only needed for one that compiled code or another program opens, and that no argument, value or command names.
    Elsewhere it does nothing.

    Raises:
        TypeError: `path` is no path.
    """
    note_path(os.fspath(path))


def note_path(path: Any, kind: int = FactKind.READ) -> None:
    """Note the use of a file, of a folder with all that is in it, or of a pattern's matches."""
    name = os.path.expanduser(os.fsdecode(path))
    if os.path.isdir(name):
        for folder, _, names in os.walk(name):
            note(FactKind.LISTED, folder)
            for one in names:
                note(kind, os.path.join(folder, one))
    elif "*" in name and not os.path.exists(name):
        note(FactKind.MATCHED, name)
        for one in glob.glob(name, recursive=True):
            note_path(one, kind)
    else:
        note(kind, name)


def note_of_item(kind: int, name: str, state: Any = None) -> None:
    if is_in_item:
        of_item.setdefault((kind, name), state or files.stamp_of(name))


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Record no use of files inside the block. It goes around the library's own work on files."""
    token = _is_unnoticed.set(True)  # the item's other threads go on reading meanwhile
    try:
        yield
    finally:
        _is_unnoticed.reset(token)


children = ChildLog(unnoticed)


def note(kind: int, name: str) -> None:
    if _is_unnoticed.get():
        return
    if name.startswith(files.OF_THE_SYSTEM) or is_installed(name) or project.is_standard(name):
        return
    if (functions := _users_functions(is_import=kind == FactKind.IMPORTED)) is None:
        return
    if check_input is not None and kind in (FactKind.READ, FactKind.NAMED):
        check_input(name)
    if _first_folder is not None and not os.path.isabs(name) and not is_in_first_folder():
        name = os.path.abspath(name)
    if own_folders and name.startswith(tuple(own_folders)):
        return
    if kind == FactKind.READ and os.path.islink(name):  # the link may be in a scratch folder
        note(kind, os.path.realpath(name))
    key, stamp = (kind, os.path.normpath(name)), state_of(kind, name)
    if kind == FactKind.NAMED and stamp is None:
        return
    _record(*key, stamp, functions)
    if (noted := _inline_call.get()) is not None:
        noted.setdefault((*key, tuple(functions)), stamp)
    elif _inline_calls and not on_main_thread():  # any of them may have started this thread
        _note_for_inline_calls(*key, stamp, functions)
    children.tell_parent((*key, stamp, functions))


def _record(kind: int, name: str, stamp: Any, functions: Collection[str]) -> None:
    if is_in_item and (FactKind.WRITTEN, name) not in of_item:
        of_item.setdefault((kind, name), stamp)
    for function in functions:
        if kind == FactKind.WRITTEN:
            by_function.get(function, {}).pop((FactKind.READ, name), None)
        elif len(seen := by_function.setdefault(function, {})) < _MOST_REMEMBERED or function in remembered_whole:
            seen[kind, name] = stamp
        else:
            overflowed.add(function)


def _note_for_inline_calls(kind: int, name: str, stamp: Any, functions: Collection[str]) -> None:
    for noted in (calls := list(_inline_calls.values())):
        if kind != FactKind.WRITTEN or len(calls) == 1:  # one call's output may be another's input
            noted.setdefault((kind, name, tuple(functions)), stamp)


def is_its_own(kind: int, name: str, then: Any) -> bool:
    """Whether the item has made, changed or removed this file unseen, as through a program in a scratch folder."""
    if kind == FactKind.FINISHED or not (os.path.isabs(name) or is_in_first_folder()):
        return False
    now = state_of(kind, name)
    return now != then and (kind != FactKind.READ or now is None)


def state_of(kind: int, name: str) -> tuple[int, int, int, int] | None:
    return (files.type_of(name), 0, 0, 0) if kind == FactKind.PROBED else files.stamp_of(name)


def is_in_first_folder() -> bool:
    return working_folder() == _first_folder


def first_folder() -> str | None:
    return _first_folder or working_folder()


def watch_for_good(folder: str | None) -> None:
    """Watch `os.stat` for the rest of a spawned child's life. `folder` is its parent's first."""
    global _first_folder
    _replace_stat(contextlib.ExitStack())
    _first_folder = folder


@contextlib.contextmanager
def watching_items() -> Iterator[None]:
    global _first_folder
    outer, _first_folder = _first_folder, working_folder()
    try:
        with contextlib.ExitStack() as undo:
            children.listen(True)
            _replace_stat(undo)
            yield
    finally:
        _first_folder = outer
        children.listen(is_in_item or bool(_inline_calls))


def _replace_stat(undo: contextlib.ExitStack) -> None:
    """Wrap `os.stat` until `undo` closes, since Python has no audit event for it."""
    real = os.stat

    @functools.wraps(real)
    def stat(path: Any, **options: Any) -> os.stat_result:
        if (is_in_item or children.is_listening) and options.get("dir_fd") is None:
            with contextlib.suppress(Exception):
                _looked_at(path)
        return real(path, **options)

    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in able:
            undo.callback(able.discard, stat)
            able.add(stat)
    undo.callback(setattr, os, "stat", real)
    os.stat = stat


def _looked_at(path: Any) -> None:
    """Note a `stat` of this path, if the user's code asked for it.

    Libraries look at many files that they do not need.
    """
    frame, asked = sys._getframe(2), "stat"
    while str(frame.f_globals.get("__name__")).partition(".")[0] in _PATH_MODULES and frame.f_back is not None:
        frame, asked = frame.f_back, frame.f_code.co_name
    if asked in _PROBES and is_users(frame.f_globals.get("__name__"), frame.f_code.co_filename):
        note(_PROBES[asked], os.fsdecode(path))


def _users_functions(*, is_import: bool) -> list[str] | None:
    """The user's functions on the stack. None if Python, this library or another library's import uses the file."""
    found: list[str] = []
    is_settled = is_import
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if is_users(module, code.co_filename):
            found.append(f"{'__main__' if module == '__mp_main__' else module}:{code.co_qualname}()")
        elif not found and module in _RUN_A_FUNCTION:
            is_settled = True
        elif not found and not is_settled:
            is_ours = str(module).startswith("workers.") and module not in _CALL_THE_USER
            reads_source = module in _READ_SOURCE_CODE or code.co_name == "_fixup_main_from_path"  # in a spawned child
            if is_ours or reads_source or code.co_filename == "<frozen importlib._bootstrap>":
                return None
        frame = frame.f_back
    return found


@functools.lru_cache(4096)
def is_users(module: object, file: str) -> bool:
    return not file.startswith("<frozen") and (module == "__mp_main__" or project.is_users(module))


# What has been read elsewhere for an item


def gather() -> None:
    """Count for the running item what has been read elsewhere."""
    if children.is_parent:
        with _inline_lock if _inline_calls else contextlib.nullcontext():
            for read in children.news():
                read_elsewhere.append(read)
                _note_for_inline_calls(*read)
    with contextlib.suppress(IndexError):  # another thread has taken the last
        while read_elsewhere:
            _record(*read_elsewhere.popleft())


def so_far(lasting: Iterable[str] = ()) -> list[Read]:
    """What the running item has read, and what these functions have ever read here, as they may have kept it."""
    gather()
    found: list[Read]
    if (noted := _inline_call.get()) is None:
        found = [(int(kind), name, stamp, ()) for (kind, name), stamp in of_item.items() if kind != FactKind.LEFT]
    else:
        found = [(int(kind), name, stamp, ()) for (kind, name, _), stamp in noted.copy().items()]
        for (kind, name, functions), stamp in noted.copy().items():
            _record(kind, name, stamp, functions)
    for label in lasting:
        found += [(int(kind), name, stamp, (label,)) for (kind, name), stamp in read_by(label).items()]
    return found


def read_by(label: str) -> Seen:
    return by_function.get(label, {}).copy()


# Nested calls


def is_traced() -> bool:
    """Whether the result of a stored item may depend on the code that is running."""
    return is_in_item or _inline_call.get() is not None


def receiver() -> Callable[[Sequence[Read] | None], None]:
    """A function that counts reads made elsewhere for the code that is running now. Any thread may call it later."""
    noted, callers = _inline_call.get(), _users_functions(is_import=True) or []

    def receive(reads: Sequence[Read] | None) -> None:
        for kind, name, stamp, functions in [unknown("a crashed call")] if reads is None else reads:
            if noted is None:
                read_elsewhere.append((kind, name, stamp, (*functions, *callers)))
            else:
                noted.setdefault((kind, name, (*functions, *callers)), stamp)

    return receive


def traced(call: Call) -> CallSpec:
    """The call's spec, changed so that it reports the files it reads.

    The result of the stored item that makes this call depends on them, wherever it runs.
    """
    call.on_reads, spec = receiver(), call.spec
    function = bundle((sorted(remembered_whole), _place()), [spec.function])
    return spec._replace(function=function, flags=spec.flags | messages.TRACED)


@contextlib.contextmanager
def reporting(head: Any, tell: Callable[[list[Read]], object], *, is_inline: bool) -> Iterator[None]:
    """Tell what a `traced` call reads inside the block, and what the functions that cache have read here before."""
    lasting, callers_place = head
    remembered_whole.update(lasting)
    with _as_an_inline_call() if is_inline else _as_an_item():
        try:
            yield
        finally:
            if reads := so_far(lasting):
                tell(reads if callers_place == _place() else [*reads, *_finished(reads)])


def _place() -> str:
    return f"{socket.gethostname()}:{_first_folder}"


def _finished(reads: Sequence[Read]) -> Iterator[Read]:
    """The facts as they are here, for a caller that may find other files under these names, or none."""
    written, place = {name for kind, name, *_ in reads if kind == FactKind.WRITTEN}, _place()
    for kind, name, stamp, functions in reads:
        is_input = kind not in (FactKind.FINISHED, FactKind.IMPORTED) and name not in written
        if is_input and not is_its_own(kind, name, stamp):
            yield FactKind.FINISHED.value, f"{place} {kind} {name}", files.fact_of(kind, name, stamp), functions


@contextlib.contextmanager
def _as_an_item() -> Iterator[None]:
    global is_in_item, of_item
    outer = is_in_item, of_item
    with watching_items():
        is_in_item, of_item = True, {}
        try:
            yield
        finally:
            is_in_item, of_item = outer


@contextlib.contextmanager
def _as_an_inline_call() -> Iterator[None]:
    noted: _Noted = {}
    token = _inline_call.set(noted)
    try:
        with _inline_lock:
            if not _inline_calls:
                _inline_watch.enter_context(watching_items())
            _inline_calls[id(noted)] = noted
        yield
    finally:
        _inline_call.reset(token)
        with _inline_lock:
            _inline_calls.pop(id(noted), None)
            if not _inline_calls:
                _inline_watch.close()
