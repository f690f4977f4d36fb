"""Setting workers up, now and whenever one joins or restarts."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from workers.api.packing import pack_wrapped, shown_name, unpack_outcome
from workers.client.base import WITH_THE_CLUSTER, Client, current
from workers.errors import WorkersError
from workers.execution.running import current_call
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, CallSpec, Target
from workers.serialize import caches, pickling
from workers.serialize.by_value import Namespace, ScriptNamespace
from workers.serialize.lookups import global_names
from workers.serialize.streams import Streams

T = TypeVar("T")
_UNSET = object()


def everywhere(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> dict[int, T]:
    """Call `f` on every worker, and return the results by id. If no worker was ever added, it runs in the driver.

    Once it has succeeded on all, it is replayed on each later or restarted worker before that takes work. A global
    that it assigns belongs to the worker from then on, and later calls see it. A worker that is removed or preempted
    meanwhile is left out of the results.

    Raises:
        Exception: the first worker's error, with a note on each other that failed. It is then not replayed.
        WorkersError: called on a worker.
    """
    return run_everywhere(current(), None, f, args, kwargs)


def run_everywhere(
    client: Client, target: Target, f: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[int, T]:
    if client.my_id != DRIVER_ID or client.serving() is not None:
        raise WorkersError("Only the driver's own code can call everywhere: a worker would wait for itself.")
    client.state(f, for_map=True)
    # Generators are not reseeded here: every worker, also a later one, is to be set up alike.
    function, arguments, _, state, _ = pack_wrapped(client, _set_up, f, args, kwargs, streams=Streams(None))
    results: dict[int, T] = {}
    if not client.has_had_workers:
        home = ScriptNamespace(vars(sys.modules["__main__"]))
        with _claiming_globals(home, f):
            results[DRIVER_ID] = f(*args, **kwargs)
        client.assigned_here.update({name: home.values[name] for name in home.owned if name in home.values})
    errors: dict[int, Exception] = {}
    client.keep_state(WITH_THE_CLUSTER, state)
    for worker, outcome, payload in client.ask(
        requests.Everywhere(CallSpec(function, arguments, 0, target, state=state.number, name=shown_name(f)))
    ):
        try:
            results[worker] = unpack_outcome(outcome, payload, worker, None)
        except Exception as error:
            errors[worker] = error
    client.after_output()
    if errors:
        first = next(iter(errors.values()))
        for worker, failure in list(errors.items())[:10]:
            first.add_note(f"everywhere failed on worker {worker}: {failure!r}")
        raise first
    return results


def _set_up(f: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    namespace, call = pickling.namespace, current_call()
    assert namespace is not None and call is not None
    call.functions.clear()  # some hold copies of globals that are about to change
    with _claiming_globals(namespace, f), _claiming_module_globals(namespace, f):
        return f(*args, **kwargs)


@contextlib.contextmanager
def _claiming_globals(namespace: Namespace, f: Any) -> Iterator[None]:
    before = dict(namespace.values)
    yield
    # Values that merely arrived meanwhile, with a function that was loaded, are still the driver's.
    arrived = {name for name, value in namespace.bound.items() if namespace.values.get(name, _UNSET) is value}
    namespace.owned |= (assigned := _changed(namespace.values, before) - arrived)
    namespace.lasting |= namespace.of_call
    caches.forget_users_of(assigned)
    if getattr(f := _plain(f), "__globals__", None) is namespace.values:  # even if it assigned the value that was there
        namespace.owned.update(global_names(f.__code__, "STORE_GLOBAL"))


@contextlib.contextmanager
def _claiming_module_globals(namespace: Namespace, f: Any) -> Iterator[None]:
    """For a function of another module than `__main__`, whose lambdas and closures bring copies of its globals."""
    own = getattr(_plain(f), "__globals__", namespace.values)
    module_name = own.get("__name__", "")
    module = vars(sys.modules[module_name]) if module_name in sys.modules else own
    homes = [] if own is namespace.values else [(home, dict(home)) for home in (module, own)]
    yield
    for home, before in homes:
        for name in _changed(home, before):
            module[name] = home[name]
            namespace.owned_elsewhere.setdefault(module_name, {})[name] = module


def _changed(values: dict[str, Any], before: dict[str, Any]) -> set[str]:
    return {name for name, value in list(values.items()) if value is not before.get(name, _UNSET)}


def _plain(f: Any) -> Any:
    """The function behind partials and decorators."""
    while isinstance(f, functools.partial):
        f = f.func
    return inspect.unwrap(f)
