"""Handles: small stand-ins for values that should not travel with every call."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from workers.context import DRIVER_ID, Context, current
from workers.errors import WorkerLost
from workers.parallel import host_copy
from workers.parallel.calls import submit
from workers.parallel.packing import pack_call, pack_value, unpack_value
from workers.parallel.pool import Where, resolve
from workers.wire.failures import dumps_error, loads_error
from workers.wire.parcel import Anchor, Parcel, Payload

T = TypeVar("T")
_MISSING = object()


class Handle(Generic[T]):
    """Stands for a value. It can be passed to any process, and the value is freed when its last holder drops it."""

    def __init__(self, anchor: Anchor) -> None:
        self._anchor = anchor

    def get(self) -> T:
        """The value, fetched or built if this process does not have it yet.

        Raises:
            WorkerLost: the value was kept on a worker whose runner is gone.
            Exception: whatever the factory, or the call that was to make it, raised.
        """
        context = cast(Context, self._anchor.context)
        value = context.values.get(self._anchor.key, _MISSING)
        return cast(T, self._obtain(context) if value is _MISSING else value)

    def _obtain(self, context: Context) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._anchor,)

    def __deepcopy__(self, memo: object) -> "Handle[T]":
        return self

    def __repr__(self) -> str:
        return f"<Handle {self._anchor.key}>"


class _Shared(Handle[T]):
    def _obtain(self, context: Context) -> Any:
        key = self._anchor.key
        with vars(self._anchor).setdefault("opening", threading.RLock()):  # once, even if threads race for it
            if key not in context.values:
                context.values[key] = self._open(context)
            return context.values[key]

    def _open(self, context: Context) -> Any:
        mapped, location, payload = context.ask("locate", self._anchor, undo=lambda _: self._offer(context, None))
        if mapped:
            payload = self._host_copy(context, location, payload)
        if isinstance(payload, Parcel):
            payload = Parcel([part.toreadonly() for part in payload.parts], payload.anchors)
        return unpack_value("The shared value", payload)

    def _host_copy(self, context: Context, location: Any, parcel: Parcel) -> Payload:
        own = None
        try:
            if location is not None:
                with contextlib.suppress(OSError):
                    own, parts = host_copy.attach(host_copy.Location(*location))
                    return Parcel(parts, parcel.anchors)
                parcel = context.ask("fetch", self._anchor)
            with contextlib.suppress(OSError):
                own, parts = host_copy.publish(parcel)
                return Parcel(parts, parcel.anchors)
            return parcel
        finally:
            self._offer(context, own)

    def _offer(self, context: Context, location: host_copy.Location | None) -> None:
        if context.my_id != DRIVER_ID:
            context.tell("note_copy", self._anchor, location and tuple(location))


class _PerWorker(_Shared[T]):
    def _open(self, context: Context) -> Any:
        factory, args, kwargs = unpack_value("The factory", context.ask("fetch", self._anchor))
        return factory(*args, **kwargs)


class _Kept(Handle[T]):
    def _obtain(self, context: Context) -> Any:
        made, payload = context.ask("fetch_kept", self._anchor)
        if not made:
            raise loads_error(payload)
        if payload is not None:
            return unpack_value("The kept value", payload)
        if self._anchor.key not in context.values:
            raise WorkerLost(f"The value kept on worker {context.my_id} was lost when its runner was replaced.")
        return context.values[self._anchor.key]


def share(value: T) -> Handle[T]:
    """A handle to a snapshot of `value`, which each worker fetches at most once, when it first calls `get`.

    Large arrays in it are read-only, and on Linux all workers of a host map one copy.

    Raises:
        pickle.PicklingError: `value` cannot be pickled.
    """
    return _Shared(current().ask("share", pack_value("The shared value", value)))


def per_worker(factory: Callable[..., T], /, *args: Any, **kwargs: Any) -> Handle[T]:
    """A handle whose `get` calls `factory(*args, **kwargs)` once in each process, and then returns that object.

    Raises:
        pickle.PicklingError: the factory or its arguments cannot be pickled. Its result need not be picklable.
    """
    pack_call(factory, (), {})  # for its clearer errors
    return _PerWorker(current().ask("share", pack_value("An argument of the factory", (factory, args, kwargs))))


def remote_keep(
    f: Callable[..., T], where: Where, /, *args: Any, timeout: float | None = None, **kwargs: Any
) -> Handle[T]:
    """Like `remote_call`, but the result stays on its worker. Returns a handle at once.

    `get` waits for the call and raises its errors. On that worker it gives the object itself; elsewhere, a fresh copy.
    """
    context, target = resolve(where)
    anchor = context.ask("keep")

    def on_failure(future: Any) -> None:
        if (error := future.exception()) is not None:
            context.tell("settle", anchor, 0, dumps_error(error, f"worker {future.worker}"))

    submit(context, target, _keep, (anchor, f, args, kwargs), {}, timeout).add_done_callback(on_failure)
    return _Kept(anchor)


def _keep(anchor: Anchor, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    context = cast(Context, anchor.context)
    context.values[anchor.key] = f(*args, **kwargs)
    context.tell("settle", anchor, context.my_id, None)
