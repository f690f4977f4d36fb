"""Hints for a call that does not fit a function's parameters, often because it is in another library's words."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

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
