"""One function on all workers of a pool at once."""

from collections.abc import Callable
from typing import Any, TypeVar

from workers.api.dependents import call_for
from workers.api.durations import Duration, time_limit
from workers.api.future import Future
from workers.api.gang_rank import run_rank
from workers.api.inputs import Inputs
from workers.api.packing import pack_wrapped
from workers.api.slips import with_hints
from workers.api.where import Where, checked_members, resolve
from workers.errors import WorkersError
from workers.protocol import messages
from workers.protocol.calls import DRIVER_ID
from workers.serialize.streams import Streams

T = TypeVar("T")


@with_hints
def remote_gang(
    f: Callable[..., T], pool: Where, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> Future[list[T]]:
    """Run `f(*args, **kwargs)` on all workers of `pool` at once, as the ranks of one parallel program.

    It starts when all of them are free. RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT
    are set for this call only. Returns a future of the results, by rank.

    Args:
        pool: a group or pool, a list of ids, or `ANY` for all workers.
        timeout: how long `f` may run. Waiting does not count.

    Raises:
        pickle.PicklingError: `f` or an argument cannot be sent.
        TypeError, ValueError: `f` is not callable, or `pool` or `timeout` makes no sense.
        WorkersError: no worker was added, or this is called from inside a worker's call.

    When one rank fails, the others are stopped. The future then raises the first cause, whose `rank` says where it was.
    """
    client, target = resolve(pool)
    if client.my_id != DRIVER_ID or client.serving() is not None:
        raise WorkersError("A worker's call cannot start a gang, which might wait for that very worker.")
    if target is None and not client.has_had_workers:
        raise WorkersError("A gang needs workers. See add_workers.")
    if isinstance(target, int):
        target = checked_members(client, [target])
    inputs: Inputs = []
    packed = pack_wrapped(client, run_rank, f, args, kwargs, streams=Streams(f), inputs=inputs)
    call = call_for(client, packed, target, time_limit(timeout), inputs)
    call.spec = call.spec._replace(flags=call.spec.flags | messages.GANG)
    call.submit()
    return call.future
