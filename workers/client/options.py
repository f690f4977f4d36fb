"""Checking the options that users pass: durations, names, and keywords in another library's words."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from datetime import timedelta
from typing import ParamSpec, TypeVar

# Durations as users give them: seconds, text such as `"5m"`, or a timedelta.

Duration = float | str | timedelta


def seconds(name: str, value: Duration, *, zero: bool = True) -> float:
    """A duration in seconds. Raises ValueError if it is infinite or negative, or is 0 and `zero` is false."""
    if isinstance(value, str | timedelta):
        from managers.units import parse_duration  # a worker fetches it from the driver, if it ever needs it

        return parse_duration(name, value, zero=zero)
    if not hasattr(value, "__float__") or not 0 <= value < math.inf or not (value or zero):
        least = "a number of seconds from 0" if zero else "a positive number of seconds"
        raise ValueError(f"{name} must be {least}, or a time such as '5m', not {value!r}")
    return float(value)


def time_limit(value: Duration | None, *, zero: bool = False) -> float | None:
    """A `timeout` argument in seconds, or None if there is no limit."""
    return None if value is None or value == math.inf else seconds("timeout", value, zero=zero)


def wait_limit(value: Duration | None) -> float | None:
    """A wait's timeout in seconds. As in the standard library, any number will do: a negative one has run out."""
    if isinstance(value, str | timedelta):
        return seconds("timeout", value)
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"timeout must be a number of seconds, or a time such as '5m', not {value!r}")
    return value


# The names that users give to groups, maps and what they save.

_LONGEST = 200


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A name is text, not {name!r}.")
    if not name.strip() or len(name) > _LONGEST or not name.isprintable():
        raise ValueError(f"A name has 1 to {_LONGEST} printable characters, unlike {name[: _LONGEST + 1]!r}.")
    return str.__str__(name)


# Hints for a call that does not fit a function's parameters, often because it is in another library's words.

P = ParamSpec("P")
T = TypeVar("T")

_COUNT = "The number of workers goes first in add_workers, as in add_workers(4) or add_workers(SlurmManager(4))."
_SET_UP = "To set workers up, call everywhere(f, *args)."
_OUR_NAMES = {
    **dict.fromkeys(("chunksize", "chunk_size", "batchsize", "batch_size"), ("batch_size", "chunk_size", "chunksize")),
    **dict.fromkeys(("max_retries", "retry", "retries"), ("retries",)),
    **dict.fromkeys(("verbose", "progress_bar", "tqdm", "desc"), ("progress",)),
    **dict.fromkeys(("random_state", "rng"), ("seed",)),
    **dict.fromkeys(("executor", "client", "group", "where"), ("pool",)),
    **dict.fromkeys(("array_parallelism", "slurm_array_parallelism", "max_workers"), ("max_running",)),
    "job_name": ("name",),
}
_ADVICE = {
    **dict.fromkeys(
        ("max_workers", "processes", "n_jobs", "n_workers", "num_workers", "workers", "n", "nprocs"), _COUNT
    ),
    **dict.fromkeys(("initializer", "initargs"), _SET_UP),
    **dict.fromkeys(("maxtasksperchild", "max_tasks_per_child"), "Give the manager max_calls=."),
    **dict.fromkeys(
        ("cpus", "gpus", "memory", "time", "partition", "account", "queue", "cores", "walltime", "env", "setup"),
        "Resources go to the manager, as in SlurmManager(8, time='1h', memory='2G').",
    ),
}
_MISSING = {
    "where": "After the function comes where to run it: a worker's id, a group or ANY, as in {name}(f, ANY, x).",
    "f": "The manager goes first, as in registry.{name}(SlurmManager(time='1h'), f, ...), or LocalManager() for here.",
    "command": "The manager goes first, as in registry.run(SlurmManager(time='1h'), command).",
}


def with_hints(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            assert error.__traceback__ is not None
            if error.__traceback__.tb_next is None and (hint := _hint(function, str(error), list(kwargs))):
                raise TypeError(f"{str(error).partition('. Did you mean')[0]}. {hint}") from None
            raise

    return checked


def _hint(function: Callable[..., object], complaint: str, given: list[str]) -> str:
    parameters = inspect.signature(function).parameters
    if missing := re.search(r"missing .*'(\w+)'$", complaint):
        fits = missing[1] == "where" or "manager" in parameters
        return _MISSING.get(missing[1], "").format(name=function.__name__) if fits else ""
    keywords = [name for name, one in parameters.items() if one.kind in (one.KEYWORD_ONLY, one.POSITIONAL_OR_KEYWORD)]
    if (
        "keyword argument" not in complaint
        or (word := next((one for one in given if one not in keywords), None)) is None
    ):
        return ""
    if ours := [name for name in _OUR_NAMES.get(word, ()) if name in keywords]:
        return f"Here it is called {ours[0]!r}."
    import difflib

    near = difflib.get_close_matches(word, keywords, n=1, cutoff=0.8)
    hints = [_ADVICE.get(word) or "".join(f"Did you mean {name!r}?" for name in near)]
    if "iterables" in parameters:
        hints.append(f"If it is meant for your function, map functools.partial(f, {word}=...).")
    return " ".join(filter(None, hints))
