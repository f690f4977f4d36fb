"""Packing a call and unpacking its outcome, with errors that say which part was at fault."""

import math
from collections.abc import Callable
from typing import Any

from workers.errors import CallTimeout
from workers.running import NO_ARGUMENTS
from workers.wire import messages, pickling
from workers.wire.failures import loads_error, payload_error
from workers.wire.functions import dumps_function
from workers.wire.parcel import Payload


def pack_call(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, snapshot: bool = True
) -> tuple[Payload, Payload, int]:
    """Returns the function, the arguments and the flags."""
    if not callable(f):
        raise TypeError(f"The first argument must be the function to call, not {f!r}.")
    try:
        function, stable = dumps_function(f)
    except Exception as error:
        raise payload_error(f"The function {name_of(f)}, or something that it uses,", "pickled", error) from error
    try:
        arguments = pickling.dumps((args, kwargs), snapshot=snapshot) if args or kwargs else NO_ARGUMENTS
    except Exception as error:
        raise payload_error(f"{_culprit(args, kwargs)} of {name_of(f)}", "pickled", error) from error
    return function, arguments, messages.STABLE if stable else 0


def pack_value(what: str, value: object) -> Payload:
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise payload_error(what, "pickled", error) from error


def unpack_value(what: str, payload: Payload) -> Any:
    try:
        return pickling.loads(payload)
    except (Exception, SystemExit) as error:
        raise payload_error(what, "loaded here", error) from error


def unpack_outcome(outcome: int, payload: Payload, worker: int | None, timeout: float | None) -> Any:
    """Returns the call's value, or raises its error."""
    if outcome <= messages.VALUE:
        return unpack_value(f"The result from worker {worker}", payload)
    raise error_of(outcome, payload, worker, timeout)


def error_of(outcome: int, payload: Payload, worker: int | None, timeout: float | None) -> Exception:
    error = loads_error(payload)
    if outcome != messages.TIMED_OUT:
        return error
    timed_out = CallTimeout(f"The call ran past its timeout of {timeout:g} s on worker {worker}, and was stopped.")
    timed_out.__cause__ = error.__cause__  # shows where it was
    return timed_out


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if isinstance(timeout, str) or not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return float(timeout)


def name_of(f: object) -> str:
    return getattr(f, "__qualname__", None) or type(f).__qualname__


def _culprit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    for name, value in (*enumerate(args, start=1), *kwargs.items()):
        try:
            pickling.dumps(value, snapshot=False)
        except Exception:
            return f"The argument {name!r} ({type(value).__qualname__})"
    return "An argument"
