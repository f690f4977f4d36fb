"""The hooks that tell `file_reads` of a file: Python's audit events, common native readers, and spawned children."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

from workers.errors import PayloadError
from workers.evidence.catalogue import FactKind
from workers.serialize import pickling
from workers.snapshot import import_hooks
from workers.worker import file_reads
from workers.worker.child_log import as_line, unknown
from workers.worker.file_reads import children, is_traced, note, note_path, receiver

_ONE_WORD = re.compile(r"[\w./=+-]+")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_NATIVE_READERS = {
    "h5py": "File",
    "netCDF4": "Dataset",
    "polars": "read_avro read_csv read_ipc read_json read_ndjson read_parquet"
    " scan_csv scan_ipc scan_ndjson scan_parquet",
    "pyarrow": "OSFile input_stream memory_map",
    "pyarrow.csv": "open_csv read_csv",
    "pyarrow.dataset": "dataset",
    "pyarrow.feather": "read_feather read_table",
    "pyarrow.ipc": "open_file open_stream",
    "pyarrow.json": "read_json",
    "pyarrow.parquet": "ParquetDataset ParquetFile read_table",
}
_SPAWNERS = ("multiprocessing.spawn", "loky.backend.spawn", "joblib.externals.loky.backend.spawn")
_NAMES_OF_THE_PATH = ("source", "name", "filename", "path", "input_file")


@functools.cache
def start() -> None:
    """Install the hooks. This cannot be undone."""

    events, refusal = _EVENTS, PayloadError  # the hook outlives the module's globals

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events:
            try:
                events[event](*arguments)
            except refusal:
                raise
            except Exception:  # whatever is wrong with a path is for its reader to say
                pass

    sys.addaudithook(hear)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=children.prepare)
    import_hooks.watch((watched := {*_NATIVE_READERS, *_SPAWNERS}).__contains__, _after_import)
    for name in watched & sys.modules.keys():
        _watch(sys.modules[name])


# Python's audit events


def _opened(path: Any, _: object, flags: int) -> None:
    if type(path) is not int:
        note(FactKind.WRITTEN if flags & _WRITING else FactKind.READ, os.fsdecode(path))


def _listed(path: Any) -> None:
    # A pattern has an event of its own, and does not depend on the other names in the folder.
    if type(path) is not int and sys._getframe(2).f_globals["__name__"] not in ("glob", "shutil"):
        caller: Any = sys._getframe(2)
        if "_scandir" not in caller.f_code.co_name:
            note(FactKind.LISTED, os.fsdecode(path or os.curdir))


def _started(command: Any, folder: Any = None) -> None:
    """Note the files that a program's command names. It reads its files unseen, but is likely to name them there."""
    words = _words(command)
    for word in [*words, *filter(None, map(shutil.which, words[:1]))]:
        note(FactKind.NAMED, os.path.join(os.fsdecode(folder or ""), word.rpartition("=")[2]))


def _words(command: Any) -> list[str]:
    if isinstance(command, list | tuple):
        return [word for part in command for word in _words(part)]
    if _ONE_WORD.fullmatch(text := os.fsdecode(command or "")):
        return [text]
    with contextlib.suppress(ValueError):  # a quote that never ends
        return [text, *shlex.split(text.replace("<", " "))] if text else []
    return []


def _executed(code: Any) -> None:
    if code.co_name == "<module>" and sys._getframe(2).f_code.co_filename == "<frozen importlib._bootstrap>":
        note(FactKind.IMPORTED, code.co_filename)


_EVENTS: dict[str, Callable[..., object]] = {
    "open": _opened,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "glob.glob/2": lambda pattern, _, root, __: note(FactKind.MATCHED, os.path.join(root or "", os.fsdecode(pattern))),
    "pathlib.Path.glob": lambda folder, pattern: note(FactKind.MATCHED, os.path.join(folder, pattern)),
    "pathlib.Path.rglob": lambda folder, pattern: note(FactKind.MATCHED, os.path.join(folder, "**", pattern)),
    "os.rename": lambda _, target, *__: note(FactKind.WRITTEN, os.fsdecode(target)),
    "os.mkdir": lambda path, *_: note(FactKind.WRITTEN, os.fsdecode(path)),
    "sqlite3.connect": lambda database: note(FactKind.NAMED, os.fsdecode(database)),
    "ctypes.dlopen": lambda library: note(FactKind.NAMED, os.fsdecode(library)),
    "subprocess.Popen": lambda _, words, folder, *__: _started(words, folder),
    "os.system": _started,
    "exec": _executed,
}


# Native readers, whose files Python does not open


@contextlib.contextmanager
def _after_import(module: types.ModuleType) -> Iterator[None]:
    yield
    _watch(module)


def _watch(module: types.ModuleType) -> None:
    if module.__name__ in _SPAWNERS and (prepare := vars(module).get("get_preparation_data")):
        vars(module)["get_preparation_data"] = _with_invitation(prepare)
    for name in _NATIVE_READERS.get(module.__name__, "").split():
        if (reader := vars(module).get(name)) is None:
            continue
        if not isinstance(reader, type):
            setattr(module, name, watched := _watching(reader, 0))
            watched.__module__ = module.__name__  # where pickle will find it
            continue
        try:
            reader.__init__ = _watching(reader.__init__, 1)  # type: ignore[misc]
        except TypeError:  # a compiled class cannot be changed
            setattr(module, name, _watching_class(reader, module.__name__))


def _watching(reader: Any, place: int) -> Any:
    """Wrap a reader so that its file is noted. `place` is that of the path in its arguments; the mode may follow it."""

    @functools.wraps(reader)
    def watched(*args: Any, **options: Any) -> Any:
        _note_source(args[place:], options)
        return reader(*args, **options)

    return watched


def _watching_class(reader: type, module: str) -> type:
    """A stand-in for a compiled reader class.

    It makes objects of the real class, and stands for that in `isinstance`.
    """

    class Watching(type):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            _note_source(args, options)
            return reader(*args, **options) if cls is watched else super().__call__(*args, **options)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, reader) if cls is watched else super().__instancecheck__(value)

    watched = Watching(reader.__name__, (reader,), {"__module__": module, "__slots__": ()})
    return watched


def _note_source(args: tuple[Any, ...], options: dict[str, Any]) -> None:
    source: Any = args[0] if args else next((options[name] for name in _NAMES_OF_THE_PATH if name in options), None)
    mode = options.get("mode", args[1] if args[1:] else None)
    for path in source if type(source) in (list, tuple) else [source]:
        if isinstance(path, str | os.PathLike):
            is_written = type(mode) is str and mode in ("w", "wb", "w-", "x", "a", "ab")
            note(FactKind.WRITTEN, os.fsdecode(path)) if is_written else note_path(path)


# Children that are not forked


def _with_invitation(prepare: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Wrap `get_preparation_data` so that spawned children report their reads.

    A child unpickles that dict before all else, and ignores the keys that it does not know. Unlike a variable or a
    start-up file, that reaches no other program.
    """

    @functools.wraps(prepare)
    def prepared(*args: Any, **options: Any) -> dict[str, Any]:
        data = prepare(*args, **options)
        # On a worker, a pool that any call starts may serve a stored map later.
        if pickling.namespace is not None or children.is_listening:
            children.prepare()
            if children.log is not None:
                data["hpc-workers"] = _Invitation(children.log)
            elif is_traced():
                receiver()([unknown("a child process")])
        return data

    return prepared


class _Invitation:
    _ACCEPT = """
import os, sys
own, sys.path, descriptor = sys.path, path, log.detach()
try:
    from workers.worker.read_hooks import watch_for_parent
    watch_for_parent(descriptor, folder)
except Exception:
    os.write(descriptor, unknown)
finally:
    sys.path = own
"""
    """The code that the child runs. It lacks its parent's `sys.path` as yet, and must go on if the import fails."""

    def __init__(self, log: IO[bytes]) -> None:
        self._log = log

    def __reduce__(self) -> tuple[Any, ...]:
        log = sys.modules["multiprocessing.reduction"].DupFd(self._log.fileno())
        folder, line = file_reads.first_folder(), as_line(unknown("a child process"))
        return exec, (self._ACCEPT, {"path": sys.path, "log": log, "folder": folder, "unknown": line})


def watch_for_parent(descriptor: int, folder: str | None) -> None:
    """Report a spawned child's reads to its parent, for the rest of its life."""
    os.set_inheritable(descriptor, False)
    children.use(open(descriptor, "ab", buffering=0, closefd=False))  # noqa: SIM115
    start()
    file_reads.watch_for_good(folder)
