"""Exceptions across processes: as themselves where possible, and always with their traceback."""

import contextlib
import errno
import linecache
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from workers.errors import (
    PROCESS_LIMIT_ADVICE,
    PayloadError,
    RemoteError,
    RemoteTraceback,
    WorkersError,
    tells_of_process_limit,
)
from workers.protocol.parcel import Parcel, Payload, traceback_in, with_traceback
from workers.serialize.pickling import dumps, loads, loads_into
from workers.serialize.travelling import CannotTravel
from workers.signal_handlers import reraise_if_from_handler

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep


def dumps_error(error: BaseException, where: str) -> Parcel:
    """Pickle an exception with its traceback. Never raises. `where` names this process in the traceback's heading."""
    name, text, trace = portray(error, where)
    if tells_of_process_limit(trace):
        vars(error).setdefault("__notes__", []).append(PROCESS_LIMIT_ADVICE)  # even if it is frozen
    # The exception is pickled apart, so that its name and text arrive even where it cannot be loaded.
    inner = dumps_faithfully(error)
    return with_traceback(dumps((name, text, [bytearray(part) for part in inner.parts], inner.refs)), trace)


def portray(error: BaseException, where: str) -> tuple[str, str, str]:
    """An exception's type name, text and traceback."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_LIBRARY):
        frames = frames.tb_next
    try:
        lines = traceback.format_exception(type(error), error, frames)
    except Exception:  # from 3.15 it looks for a near name in a package's folder, which may be only the script's
        lines = [*traceback.format_tb(frames), f"{type(error).__name__}: {_text(error)}"]
    trace = f"on {where}\n" + "".join(lines).rstrip()
    kind = type(error)
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    return name, _text(error), trace


def loads_error(payload: Payload) -> Exception:
    name, text, parts, refs = loads(payload)
    return rebuild(name, text, traceback_in(payload), Parcel([memoryview(part) for part in parts], refs))


def rebuild(name: str, text: str, trace: str, pickled: Payload) -> Exception:
    error: Exception = RemoteError(name, text, trace)
    with contextlib.suppress(BaseException):
        original = loads(pickled)
        # Raised as themselves, the others would end the caller's program or its loop.
        if isinstance(original, Exception) and not isinstance(original, StopIteration | StopAsyncIteration):
            error = original
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(_with_source(trace)))  # even on a frozen dataclass
    return error


def _with_source(trace: str) -> str:
    """Adds the lines that the worker could not look up and this process has in memory: those of a notebook's cells."""

    def complete(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[1], int(frame[2])).strip() if frame[1] in linecache.cache else ""
        return f"{frame[0]}    {line}\n" if line else frame[0]

    return re.sub(r'^  File "(.*)", line (\d+), in .*\n(?!    )', complete, trace, flags=re.MULTILINE)


def payload_error(what: str, verb: str, cause: BaseException) -> PayloadError:
    reraise_if_from_handler(cause)
    if isinstance(cause, CannotTravel):
        return cause
    why = lack_of_memory(cause) or f"{type(cause).__name__}: {_text(cause)}"
    error = PayloadError(f"{what} could not be {verb}: {why}")
    error.__cause__ = cause
    return error


def lack_of_memory(error: BaseException) -> str:
    """What to say if `error` is a failed allocation, which often has no text of its own. Otherwise empty."""
    if not isinstance(error, MemoryError) and not (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return ""
    text = f"out of memory ({_text(error) or 'MemoryError'})"
    if sys.platform != "win32":
        import resource

        for option, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                text += f", under a limit of {limit >> 20} MiB (`ulimit {option}`)"
    return text


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ failed)"


class _WithoutInit:
    """Pickles an exception so that loading skips its `__init__`.

    Pickle calls `cls(*args)`, which is wrong for the many exceptions whose `__init__` takes other arguments.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self._error), self._error.args, vars(self._error))


def _new_error(cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = cls.__new__(cls)
    BaseException.__setattr__(error, "args", args)
    vars(error).update(attributes)
    return error


class _WithCause:
    """Pickles an exception with the remote traceback that is its cause, which pickle would drop."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        inner, cause = dumps_faithfully(self._error), self._error.__cause__
        trace = str(cause) if isinstance(cause, RemoteTraceback) else None
        return _with_cause, ([bytearray(part) for part in inner.parts], inner.refs, repr(self._error), trace)


def _with_cause(parts: list[bytearray], refs: list[Any], text: str, trace: str | None) -> Any:
    error = loads(Parcel([memoryview(part) for part in parts], refs))
    error = WorkersError(text) if error is None else error
    BaseException.__setattr__(error, "__cause__", trace and RemoteTraceback(trace))
    return error


def dumps_with_cause(error: BaseException) -> Payload:
    """Pickle an error that came from elsewhere and is passed on, keeping its remote traceback."""
    return dumps(_WithCause(error))


def dumps_faithfully(error: BaseException, dumps: Callable[[object], Payload] = dumps) -> Parcel:
    best: Payload = pickle.dumps(None)
    for form in (error, _WithoutInit(error)):
        try:
            payload = dumps(form)
            copy = loads_into(payload, None).value
        except BaseException:
            continue
        if type(copy) is type(error):
            best = payload
            if _text(copy) == _text(error):
                break
    return Parcel([memoryview(best)]) if isinstance(best, bytes) else best
