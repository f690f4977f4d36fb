"""What a script's end does by itself, and a runner's must do by hand since it is forked and leaves by `os._exit`."""

import atexit
import contextlib
import gc
import io
import logging
import sys
import weakref
from collections.abc import Iterable
from typing import Any

_LAYERS = (io.TextIOWrapper, object, io.BufferedWriter | io.BufferedRandom, io.FileIO)


def forget_inherited_handlers() -> None:
    """They are the supervisor's. Two that the standard library registers only once are wanted here too."""
    atexit._clear()
    atexit.register(logging.shutdown)
    vars(weakref.finalize)["_registry"].clear()
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def tidy_up(holders: Iterable[dict[Any, Any]]) -> None:
    """Run the exit handlers, then the finalizers of what `holders` hold, and close the files that are still open."""
    atexit._run_exitfuncs()
    # Held here, as the collector would close a file before the buffer above it has been written.
    files = [found for found in gc.get_objects() if io.IOBase in type(found).__mro__ or type(found).__module__ == "_io"]
    for holder in holders:
        for key in reversed(list(holder)):
            if not callable(holder.get(key)) and not isinstance(
                holder.get(key), type(sys)
            ):  # a finalizer may need them
                holder.pop(key, None)
    gc.collect()
    for file in sorted(files, key=_depth):
        with contextlib.suppress(Exception):
            if file.writable():
                file.flush() if file.fileno() <= 2 else file.close()


def _depth(file: object) -> int:
    """Text goes into a compressor, that into a buffer, and that into the file itself."""
    return max((depth for depth, layer in enumerate(_LAYERS) if depth != 1 and isinstance(file, layer)), default=1)
