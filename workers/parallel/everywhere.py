"""Setting workers up, now and whenever one joins or restarts."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from workers.context import DRIVER_ID, Context, Target, current
from workers.parallel.packing import pack_call, unpack_outcome
from workers.wire import by_value, pickling
from workers.wire.by_value import Home, Namespace
from workers.wire.functions import global_names

T = TypeVar("T")
_UNSET = object()


def everywhere(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> dict[int, T]:
    """Call `f` on every worker, and return the results by id. If no worker was ever added, it runs in the driver.

    Once it has succeeded on all, it is replayed on each later or restarted worker before that takes work. A global
    that it assigns belongs to the worker from then on, and later calls see it.

    Raises:
        Exception: the first worker's error, with a note on each other that failed. It is then not replayed.
        WorkersError: called on a worker.
    """
    return run_everywhere(current(), None, f, args, kwargs)


def run_everywhere(
    context: Context, target: Target, f: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[int, T]:
    pack_call(f, (), {})  # for its clearer errors
    function, arguments, _ = pack_call(_set_up, (f, args, kwargs), {})
    results: dict[int, T] = {}
    if not context.ask("has_had_workers"):
        home = Home(vars(sys.modules["__main__"]))
        with _claiming_globals(home, f):
            results[DRIVER_ID] = f(*args, **kwargs)
        by_value.stays_home.update({name: home.values[name] for name in home.owned if name in home.values})
    errors: dict[int, Exception] = {}
    for worker, outcome, payload in context.ask("everywhere", function, arguments, target):
        try:
            if outcome < 0:
                raise pickling.loads(payload)
            results[worker] = unpack_outcome(outcome, payload, worker, None)
        except Exception as error:
            errors[worker] = error
    context.after_output()
    if errors:
        first = next(iter(errors.values()))
        for worker, failure in list(errors.items())[:10]:
            first.add_note(f"everywhere failed on worker {worker}: {failure!r}")
        raise first
    return results


def _set_up(f: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    assert pickling.namespace is not None
    with _claiming_globals(pickling.namespace, f):
        return f(*args, **kwargs)


@contextlib.contextmanager
def _claiming_globals(namespace: Namespace, f: Any) -> Iterator[None]:
    before = dict(namespace.values)
    yield
    if getattr(f, "__globals__", None) is namespace.values:  # even if it assigned the value that was there
        namespace.owned.update(global_names(f.__code__, "STORE_GLOBAL"))
    for name, value in list(namespace.values.items()):
        if value is not before.get(name, _UNSET) and value is not namespace.bound.get(name, _UNSET):
            namespace.owned.add(name)
