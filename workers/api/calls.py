"""Single calls."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from workers.api.dependents import call_for
from workers.api.durations import Duration, time_limit
from workers.api.future import Future
from workers.api.inputs import Inputs
from workers.api.packing import name_of, pack_call, pack_wrapped
from workers.api.slips import with_hints
from workers.api.where import Where, resolve
from workers.client.base import Client
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, Target
from workers.serialize.streams import Streams
from workers.signal_handlers import undisturbed

T = TypeVar("T")


@with_hints
def remote_call(
    f: Callable[..., T], where: Where, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> Future[T]:
    """Start `f(*args, **kwargs)` on a worker, and return its future. The arguments are copied before this returns.

    An argument may be a future, or hold some in plain lists, tuples and dicts (not subclasses). The call then waits
    for them, on no worker, and gets their values. If one fails or is cancelled, so does this call.

    Args:
        where: a worker's id, a pool, or `ANY`.
        timeout: how long the call may run, in seconds or as `"5m"`. Waiting does not count.
            `f`'s own goes through `functools.partial`.

    Raises:
        pickle.PicklingError: `f` or an argument cannot be sent. It is also a WorkersError.
        TypeError, ValueError: `f` is not callable, or `where` or `timeout` makes no sense.

    The future raises `f`'s own exception, with the remote traceback as its cause; RemoteError if that exception cannot
    be rebuilt here; CallTimeout; or WorkerLost.
    """
    client, target = resolve(where)
    return submit(client, target, f, args, kwargs, timeout)


@with_hints
def remote_call_fetch(
    f: Callable[..., T], where: Where, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> T:
    """`remote_call(...).result()`, except that Ctrl-C also stops the call. Raises what those two raise."""
    client, target = resolve(where)
    # The caller waits, so its arrays can be sent from where they are.
    inputs: Inputs = []
    streams = Streams(f, waits=client.my_id == DRIVER_ID)
    packed, limit = (
        pack_call(client, f, args, kwargs, snapshot=False, streams=streams, inputs=inputs),
        time_limit(timeout),
    )
    call = call_for(client, packed, target, limit, inputs, True)
    future: Future[T] = call.future
    try:
        call.submit()
        value = future.result()
        streams.finish()
        return value
    except BaseException:
        future.interrupt()
        del (
            future,
            call,
            packed,
            inputs,
            streams,
        )  # the traceback holds them, and that cycle would keep the arguments alive
        raise


@with_hints
def remote_do(
    f: Callable[..., Any], where: Where, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> None:
    """Like `remote_call`, but nothing comes back. If the call fails, its error is printed on standard error.

    A script or a `with` block that ends well waits for these calls, but not for one that only waits for a channel.

    Raises what `remote_call` itself raises.
    """
    client, target = resolve(where)
    name = name_of(f)

    def report(future: Any) -> None:
        if (error := future.outcome()[1]) is not None:
            trace = "".join(traceback.format_exception(error))
            print(f"hpc-workers: remote_do({name}) failed:\n{trace}", end="", file=sys.stderr, flush=True)

    def count(change: int) -> None:
        (client.background.add if change > 0 else client.background.discard)(call)
        if client.my_id != DRIVER_ID:
            client.tell(requests.CountBackground(change))

    inputs: Inputs = []
    packed = pack_wrapped(client, _discard, f, args, kwargs, streams=Streams(f, copies_maps=True), inputs=inputs)
    call = call_for(client, packed, target, time_limit(timeout), inputs)
    call.future.add_done_callback(report)
    call.future.add_done_callback(lambda _: count(-1))
    undisturbed(count, 1)
    try:
        call.submit()
    except BaseException:
        call.future.cancel()
        raise


def submit(
    client: Client,
    target: Target,
    f: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    timeout: Duration | None = None,
) -> Future[T]:
    inputs: Inputs = []
    packed = pack_call(client, f, args, kwargs, streams=Streams(f, copies_maps=True), inputs=inputs)
    call = call_for(client, packed, target, None if timeout is None else time_limit(timeout), inputs)
    call.submit()
    return call.future


def _discard(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    f(*args, **kwargs)
