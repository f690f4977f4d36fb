"""What a script's end does by itself, and a runner's must do by hand since it is forked and leaves by `os._exit`."""

import contextlib
import gc
import io
import sys
from collections.abc import Iterable
from typing import Any

from workers import cpython
from workers.serialize.identities import by_type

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
    """coverage.py starts with the interpreter, so its exit handler was among those that a runner forgets."""
    if (kind := getattr(sys.modules.get("coverage"), "Coverage", None)) and (measuring := kind.current()):
        measuring.stop()
        measuring.save()


def _open_files() -> list[Any]:
    """Those that are open for writing, apart from the standard streams. The outermost come first."""
    files = []
    for found in gc.get_objects():
        if _is_file(type(found)):
            with contextlib.suppress(Exception):
                files += [found] if found.writable() and found.fileno() > 2 else []
    return sorted(files, key=_depth)


@by_type
def _is_file(kind: type) -> bool:
    return issubclass(kind, io.IOBase)


def _depth(file: object) -> int:
    """Text goes into a compressor, that into a buffer, and that into the file itself."""
    return max((depth for depth, layer in enumerate(_LAYERS) if depth != 1 and isinstance(file, layer)), default=1)
