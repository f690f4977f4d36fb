"""Single calls, and gangs: `remote_call` and its kin."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from workers.api.needs import Needs
from workers.api.where import Where, checked_members, resolve, resolve_call
from workers.client.future import Future
from workers.client.options import Duration, time_limit, with_hints
from workers.client.packing import Inputs, name_of, pack_call, pack_wrapped
from workers.client.state import pending_of
from workers.client.submitting import call_for, submit
from workers.errors import WorkersError
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID
from workers.serialize.streams import Streams
from workers.signal_handlers import undisturbed
from workers.worker.gang_rank import run_rank

# Single calls

T = TypeVar("T")


@with_hints
def remote_call(
    f: Callable[..., T], where: Where | Needs, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> Future[T]:
    """Start `f(*args, **kwargs)` on a worker, and return its future. The arguments are copied before this returns.

    An argument may be a future, or hold some in plain lists, tuples and dicts (not subclasses). The call then waits
    for them, on no worker, and gets their values. If one fails or is cancelled, so does this call.

    Args:
        where: a worker's id, a pool, `ANY`, or the `Needs` of this call.
        timeout: how long the call may run, in seconds or as `"5m"`. Waiting does not count.
            `f`'s own goes through `functools.partial`.

    Raises:
        pickle.PicklingError: `f` or an argument cannot be sent. It is also a WorkersError.
        TypeError, ValueError: `f` is not callable, or `where` or `timeout` makes no sense.

    The future raises `f`'s own exception, with the remote traceback as its cause; RemoteError if that exception cannot
    be rebuilt here; CallTimeout; or WorkerLost.

    Which worker runs a call for `ANY` or a pool:
        - A free worker takes it. On Linux, a long run of very quick calls, made one at a time, visits each worker and
          then gives each up to 64 in a row. To reach all workers, use `everywhere`.
        - The call prefers the worker that keeps most of its large inputs. If that worker is busy, the call waits for
          it 1 s for each 100 MiB, and at most 2 s. It waits the full 2 s for a value that is still being made.
        - A call with no kept inputs prefers an idle worker that has already opened its largest shared input.

    Futures as arguments, here and in `remote_do`, `remote_keep`, `remote_gang` and `Executor.submit`:
        - The call waits in the process that made it, and joins the queue when its last future is done. Later calls may
          pass it.
        - The values travel through that process, which holds one copy of each. For a large value, use `remote_keep`
          and pass the handle.
        - The call sees the script's classes and globals as they were when it was made. One that only a future's value
          uses is as it was in the call that made the value.
        - If a worker makes such a call and it is to run inline, the thread that waits for it runs it: in `result`,
          `exception`, `wait`, `as_completed` or `await`. Polling `done()` or waiting for a callback does not. The call
          then stays queued until a worker is free.
    """
    client, target, needs = resolve_call(where)
    return submit(client, target, f, args, kwargs, timeout, needs)


@with_hints
def remote_call_fetch(
    f: Callable[..., T], where: Where | Needs, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> T:
    """`remote_call(...).result()`, except that Ctrl-C also stops the call. Raises what those two raise."""
    client, target, needs = resolve_call(where)
    # The caller waits, so its arrays can be sent from where they are.
    inputs: Inputs = []
    streams = Streams(f, waits=client.my_id == DRIVER_ID)
    packed, limit = (
        pack_call(client, f, args, kwargs, snapshot=False, streams=streams, inputs=inputs),
        time_limit(timeout),
    )
    call = call_for(client, packed, target, limit, inputs, True, needs)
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
    f: Callable[..., Any], where: Where | Needs, /, *args: Any, timeout: Duration | None = None, **kwargs: Any
) -> None:
    """Like `remote_call`, but nothing comes back. If the call fails, its error is printed on standard error.

    A script or a `with` block that ends well waits for these calls, but not for one that only waits for a channel.

    Raises what `remote_call` itself raises.
    """
    client, target, needs = resolve_call(where)
    name = name_of(f)

    def report(future: Any) -> None:
        if (error := future.outcome()[1]) is not None:
            trace = "".join(traceback.format_exception(error))
            print(f"hpc-workers: remote_do({name}) failed:\n{trace}", end="", file=sys.stderr, flush=True)

    def count(change: int) -> None:
        pending_of(client).note_background(call, change > 0)
        if client.my_id != DRIVER_ID:
            client.tell(requests.CountBackground(change))

    inputs: Inputs = []
    packed = pack_wrapped(client, _discard, f, args, kwargs, streams=Streams(f, copies_maps=True), inputs=inputs)
    call = call_for(client, packed, target, time_limit(timeout), inputs, needs=needs)
    call.future.add_done_callback(report)
    call.future.add_done_callback(lambda _: count(-1))
    undisturbed(count, 1)
    try:
        call.submit()
    except BaseException:
        call.future.cancel()
        raise


def _discard(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    f(*args, **kwargs)


# One function on all workers of a pool at once.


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

    Ranks and start:
        - Ranks follow the workers' ids, with those of one host together. MASTER_ADDR is an address of rank 0 that
          every host has just reached.
        - The gang waits for workers that are still queued. A group that adapts first grows to its maximum.
        - Later calls and gangs wait behind it, so gangs never deadlock, even on pools that overlap.
        - A gang on a list of ids fails if one of those workers goes before it starts.
        - When the gang is stopped, a rank that is stuck in compiled code is killed after 5 s. Its worker gets a new
          runner.
        - PyTorch's default process group is destroyed when `f` ends.

    Checkpoints:
        - Once a rank has saved a checkpoint, a gang that is preempted or crashes starts again with as many ranks. It
          also starts again after `Requeue`. It waits for a requeued job or for successors, and fails if none are
          coming.
        - If every rank saves in step, each loads its own checkpoint from the last round that all ranks finished.
        - If one rank saves for all, or several save the same bytes, each loads the latest checkpoint.
        - A rank without a checkpoint may have been stopped before its first save. It counts as a rank that never saves
          in two cases: another rank has saved twice, or just one has saved and all others returned or raised `Requeue`
          by themselves.
        - Otherwise all ranks start afresh, as they do if some have saved different states and others none. So if ranks
          have their own states and do not wait for each other, let each save its initial state first.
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
