"""`everywhere` on a worker: running the call, and noting which globals it has assigned."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from workers.client.base import current
from workers.serialize import caches, generators, pickling
from workers.serialize.lookups import global_names
from workers.serialize.streams import global_fingerprints, set_apart
from workers.worker.running import current_call
from workers.worker.service import FollowingCall

T = TypeVar("T")


_UNSET = object()


def set_up(f: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[T, list[str]]:
    """Call `f` for `everywhere`. Returns its value, and the names of the script's globals that it has assigned."""
    namespace, call = pickling.namespace, current_call()
    assert namespace is not None and isinstance(call, FollowingCall) and call.follower is not None
    call.functions.clear()  # some hold copies of globals that are about to change
    own = getattr(_plain(f), "__globals__", namespace.values)  # a module's lambda has brought copies of its globals
    before, own_before, worker = dict(namespace.values), dict(own), current().my_id
    with call.follower.recording(call.state, worker):
        value = f(*args, **kwargs)
        module = vars(sys.modules[own["__name__"]]) if own.get("__name__") in sys.modules else {}
        for name in changed_globals(own, own_before) if own is not namespace.values and own is not module else ():
            module[name] = own[name]
            call.follower.note_write(own["__name__"], (name,), own[name], call.state)
    # Values that merely arrived meanwhile, with a function that was loaded, are still the script's.
    arrived = {name for name, sent in namespace.bound.items() if namespace.values.get(name, _UNSET) is sent}
    assigned = (changed_globals(namespace.values, before) - arrived) | stored_by(f, namespace.values)
    namespace.claim(assigned, call.follower.manifest.clock, call.state)
    namespace.keep_call()
    caches.forget_users_of(assigned)
    found = filter(None, (generators.behind(namespace.values.get(name)) for name in assigned))
    set_apart(found, global_fingerprints(), worker)
    return value, sorted(assigned)


def forget(states: Collection[int]) -> None:
    """Forget what the `everywhere` calls with these snapshots assigned, once no work of a named cluster needs it."""
    if isinstance(call := current_call(), FollowingCall) and call.follower is not None:
        call.follower.forget(states)


def stored_by(f: Any, values: dict[str, Any]) -> frozenset[str]:
    """The script's globals that `f`'s code assigns. They count even if it assigns the value that was there."""
    is_of_the_script = getattr(f := _plain(f), "__globals__", None) is values
    return global_names(f.__code__, "STORE_GLOBAL") if is_of_the_script else frozenset()


def changed_globals(values: dict[str, Any], before: dict[str, Any]) -> set[str]:
    return {name for name, value in list(values.items()) if value is not before.get(name, _UNSET)}


def _plain(f: Any) -> Any:
    """The function behind partials and decorators."""
    while isinstance(f, functools.partial):
        f = f.func
    return inspect.unwrap(f)
