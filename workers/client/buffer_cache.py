"""Large values that calls keep bringing. Each is held once, and crosses to a host once, for as long as it is unchanged.

The driver keeps a snapshot, and compares the value with it whenever the value is pickled. A payload then holds only a
reference. A worker gives each call its own copy, which on Linux costs nothing until the call writes to it.
"""

import contextlib
import functools
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

from workers.client import host_copy
from workers.client.base import Client
from workers.client.memory_files import PrivateMaps
from workers.client.state import PerClient, values_of
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID
from workers.protocol.parcel import Parcel, Payload, Ref, copy_of
from workers.serialize import functions, pickling
from workers.serialize.failures import lack_of_memory, payload_error
from workers.threads import OWN_THREADS, Once, in_background, when_collected

_WORTHWHILE = 128 << 10
_SAMPLED = 256
_IDLE_SECONDS = 300.0
_COMPARED_AT_ONCE = 4 << 20
"""How many bytes are compared in one step. Other threads get the GIL between steps."""


class _Entry:
    held: tuple[bytes, Ref | None] = b"", None
    """The snapshot and its ref, in one value because several threads may pickle."""
    changes = 0
    passes = 0
    """How many more times the value travels in the payload itself. A snapshot of what keeps changing is wasted."""
    sample = b""
    """Some bytes of an argument as it last travelled. If even these differ, a snapshot is not worth trying."""
    used_at = 0.0


_entries_of = PerClient(dict[Hashable, _Entry])


def clear(client: Client) -> None:
    _entries_of(client).clear()


def thinned(client: Client, payload: Payload, *, function: object = None, snapshot: bool = True) -> Payload:
    """`payload`, which points into the user's own buffers, with references in place of the large ones.

    Args:
        function: if the payload is that of a function, or a future whose value it is. That is cached at once,
            and an argument only when it comes again.
        snapshot: copy the buffers that stay in the payload.
    """
    if isinstance(payload, bytes):
        return payload
    if function is not None and is_used_by(client):
        _watch(client)
    refs, own, plan = list(payload.refs), [], []
    for position, part in enumerate(payload.parts):
        try:
            if (ref := _cached(client, part, position, function)) is not None:
                plan.append(len(refs))
                refs.append(ref)
            else:
                plan.append(-1)
                own.append(copy_of(part) if snapshot and position else part)
        except (MemoryError, OSError) as error:
            if not lack_of_memory(error):  # a signal handler's
                raise
            user = "the call" if function is None else getattr(function, "__name__", "the function")
            raise payload_error(f"A value of {len(part) >> 20} MiB that {user} uses", "copied", error) from error
    if len(refs) == len(payload.refs):
        return Parcel(own, refs)
    recipe = _Recipe(plan, [pickle.PickleBuffer(part) for part in own])
    return Parcel([memoryview(pickle.dumps(recipe, pickling.PROTOCOL, buffer_callback=lambda _: False)), *own], refs)


def is_used_by(client: Client) -> bool:
    return client.my_id == DRIVER_ID and client.has_had_workers


def kind_of(f: Any) -> Hashable:
    """A key that is the same for each call of one function, however it is bound."""
    while isinstance(f, functools.partial):
        f = f.func
    kind: Any = getattr(f, "__code__", None) or (type(f), str(getattr(f, "__qualname__", "")))
    return cast(Hashable, kind)


def _cached(client: Client, part: memoryview, position: int, function: object) -> Ref | None:
    if len(part) < _WORTHWHILE or not is_used_by(client):
        return None
    # The key is only a guess at which snapshot to compare with.
    owner = _owner_of(part) if position else None
    owner = function if isinstance(function, Once) else owner
    if owner is None and (position or function is None):
        return None
    key = (
        (id(function), position)
        if isinstance(function, Once)
        else kind_of(function)
        if owner is None
        else (id(owner), cast(Any, part.obj).__array_interface__["data"][0], len(part))
    )
    if (entry := _entries_of(client).get(key)) is None:
        entry = _entries_of(client)[key] = _Entry()
        if owner is not None:
            when_collected(owner, _forget, weakref.ref(client), key, weakref.ref(entry))
        _watch(client)
    entry.used_at = time.monotonic()
    held, ref = entry.held
    if ref is not None and _is_equal(held, part):
        return ref
    if ref is not None and function is None:
        entry.changes += 1
        entry.passes = 2**entry.changes
    entry.held, held, ref = (b"", None), b"", None
    if function is None:
        earlier, entry.sample = entry.sample, part[:_SAMPLED].tobytes() + part[:: len(part) // _SAMPLED | 1].tobytes()
        if entry.passes > 0 or entry.sample != earlier:
            entry.passes = max(0, entry.passes - 1)
            return None
    held = bytes(part)
    ref = cast(Ref, client.ask(requests.Share(Parcel([memoryview(b"-"), memoryview(held)]))))
    entry.held = held, ref
    return ref


def _owner_of(part: memoryview) -> Any:
    """The array that has this memory, and not a view of it that was made for pickling. None if it is no array's."""
    owner: Any = part.obj
    while hasattr(getattr(owner, "base", None), "__array_interface__"):
        owner = owner.base
    return owner if hasattr(owner, "__array_interface__") and type(owner).__weakrefoffset__ else None


def _is_equal(held: bytes, part: memoryview) -> bool:
    """Whether the bytes are equal. `startswith` is as fast as memory allows; `==` on a memoryview goes byte by byte."""
    steps = range(0, len(part), _COMPARED_AT_ONCE)
    return len(held) == len(part) and all(held.startswith(part[at : at + _COMPARED_AT_ONCE], at) for at in steps)


def _forget(client: Callable[[], Client | None], key: Hashable, entry: Callable[[], _Entry | None]) -> None:
    if (alive := client()) is not None and _entries_of(alive).get(key) is entry():
        _entries_of(alive).pop(key, None)


_watched: weakref.WeakSet[Client] = weakref.WeakSet()


def _drop_idle(client: Client | None) -> bool:
    """Drop the entries that have not been used lately. Returns whether the client is still there."""
    entries = {} if client is None else _entries_of(client)
    for key, entry in entries.copy().items():
        if entry.used_at < time.monotonic() - _IDLE_SECONDS:
            entries.pop(key, None)
    return client is not None


def _watch(client: Client) -> None:
    def keep_dropping(alive: Callable[[], Client | None]) -> None:
        while _drop_idle(alive()):
            time.sleep(_IDLE_SECONDS / 10)
            functions.forget_large()

    if client not in _watched:
        _watched.add(client)
        thread = threading.Thread(
            target=keep_dropping, args=[weakref.ref(client)], name=f"{OWN_THREADS}buffer_cache", daemon=True
        )
        in_background(thread.start)


# On the worker


class _Recipe(NamedTuple):
    plan: list[int]
    """For each part of the original payload, the number of its ref, or -1 for the next of `own`."""
    own: list[pickle.PickleBuffer]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _load, tuple(self)


def _load(plan: list[int], own: list[Any]) -> Any:
    others = iter(own)
    data, *buffers = (
        next(others) if number < 0 else _contents(pickling.ref_at(number), writable=position > 0)
        for position, number in enumerate(plan)
    )
    return pickle.loads(data, buffers=buffers)


def _contents(ref: Ref, *, writable: bool) -> memoryview:
    def fetched() -> tuple[Any, ...]:
        parcel, location = host_copy.fetch(cast(Client, ref.client), ref)
        return parcel, location, location and PrivateMaps(location.descriptor)

    parcel, location, maps = values_of(ref.client).get(ref.key, fetched)
    assert isinstance(parcel, Parcel)
    if writable and location is not None and maps is not None:
        with contextlib.suppress(OSError):
            return cast(memoryview, maps.take()[location.place_of(1)])
    return copy_of(parcel.parts[1]) if writable else parcel.parts[1]
