"""Setting workers up, now and whenever one joins or restarts."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from workers.api.packing import pack_wrapped, shown_name, unpack_outcome
from workers.client.base import WITH_THE_CLUSTER, Client, current
from workers.errors import WorkersError
from workers.execution.running import current_call
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, CallSpec, Target
from workers.serialize import caches, generators, pickling
from workers.serialize.lookups import global_names
from workers.serialize.streams import Streams, global_fingerprints, set_apart
from workers.state.calls import FollowingCall

T = TypeVar("T")
_UNSET = object()


def everywhere(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> dict[int, T]:
    """Call `f` on every worker, and return the results by id. If no worker was ever added, it runs in the driver.

    Once it has succeeded on all, it is replayed on each later or restarted worker before that takes work. A global
    that it assigns is the worker's own in later calls, until the script assigns it too. A worker that is removed or
    preempted meanwhile is left out of the results.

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
    # Generators are not reseeded here: every worker, also a later one, is to be set up alike.
    streams = Streams(None, outlives_script=client.outlives_its_client)
    function, arguments, _, state, _ = pack_wrapped(client, _set_up, f, args, kwargs, streams=streams)
    results: dict[int, T] = {}
    assigned = set(_stored_by(f, main := vars(sys.modules["__main__"])))
    if not client.has_had_workers:
        before = dict(main)
        results[DRIVER_ID] = f(*args, **kwargs)
        assigned |= _changed(main, before)
        client.assigned_here.update({name: main[name] for name in assigned if name in main})
    errors: dict[int, Exception] = {}
    client.keep_state(WITH_THE_CLUSTER, state)
    client.leave_on_workers(streams)
    for worker, outcome, payload in client.ask(
        requests.Everywhere(CallSpec(function, arguments, 0, target, state=state.number, name=shown_name(f)))
    ):
        try:
            results[worker], names = unpack_outcome(outcome, payload, worker, None)
            assigned.update(names)
        except Exception as error:
            errors[worker] = error
    client.claim(assigned, None if errors else arguments)
    client.after_output()
    if errors:
        first = next(iter(errors.values()))
        for worker, failure in list(errors.items())[:10]:
            first.add_note(f"everywhere failed on worker {worker}: {failure!r}")
        raise first
    return results


def _set_up(f: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[T, list[str]]:
    """Also gives the script's globals that it has assigned."""
    namespace, call = pickling.namespace, current_call()
    assert namespace is not None and isinstance(call, FollowingCall) and call.follower is not None
    call.functions.clear()  # some hold copies of globals that are about to change
    own = getattr(_plain(f), "__globals__", namespace.values)  # a module's lambda has brought copies of its globals
    before, own_before, worker = dict(namespace.values), dict(own), current().my_id
    with call.follower.recording(call.state, worker):
        value = f(*args, **kwargs)
        module = vars(sys.modules[own["__name__"]]) if own.get("__name__") in sys.modules else {}
        for name in _changed(own, own_before) if own is not namespace.values and own is not module else ():
            module[name] = own[name]
            call.follower.note_write(own["__name__"], (name,), own[name], call.state)
    # Values that merely arrived meanwhile, with a function that was loaded, are still the script's.
    arrived = {name for name, sent in namespace.bound.items() if namespace.values.get(name, _UNSET) is sent}
    assigned = (_changed(namespace.values, before) - arrived) | _stored_by(f, namespace.values)
    namespace.claim(assigned, call.follower.manifest.clock, call.state)
    namespace.lasting |= namespace.of_call
    caches.forget_users_of(assigned)
    found = filter(None, (generators.behind(namespace.values.get(name)) for name in assigned))
    set_apart(found, global_fingerprints(), worker)
    return value, sorted(assigned)


def forget(states: Collection[int]) -> None:
    """On a named cluster's worker: no work needs what the `everywhere` calls with these snapshots have assigned."""
    if isinstance(call := current_call(), FollowingCall) and call.follower is not None:
        call.follower.forget(states)


def _stored_by(f: Any, values: dict[str, Any]) -> frozenset[str]:
    """These count even if it assigns the value that was there."""
    is_of_the_script = getattr(f := _plain(f), "__globals__", None) is values
    return global_names(f.__code__, "STORE_GLOBAL") if is_of_the_script else frozenset()


def _changed(values: dict[str, Any], before: dict[str, Any]) -> set[str]:
    return {name for name, value in list(values.items()) if value is not before.get(name, _UNSET)}


def _plain(f: Any) -> Any:
    """The function behind partials and decorators."""
    while isinstance(f, functools.partial):
        f = f.func
    return inspect.unwrap(f)
