"""Setting workers up, now and whenever one joins or restarts."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from workers.client.base import WITH_THE_CLUSTER, Client, SetUpCall, current
from workers.client.packing import leave_out, pack_value, pack_wrapped, shown_name, unpack_outcome, unpack_value
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, CallSpec, Target
from workers.protocol.parcel import Parcel, Payload, private_copy
from workers.serialize.streams import Streams
from workers.worker.everywhere import changed_globals, set_up, stored_by

T = TypeVar("T")
_MOST_HELD = 256 << 10


def everywhere(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> dict[int, T]:
    """Call `f` on every worker, and return the results by id. If no worker was ever added, it runs in the driver.

    Once it has succeeded on all, it is replayed on each later or restarted worker before that takes work. A global
    that it assigns is the worker's own in later calls, until the script assigns it too. A worker that is removed or
    preempted meanwhile is left out of the results.

    Raises:
        Exception: the first worker's error, with a note on each other that failed. It is then not replayed.
        WorkersError: called on a worker.

    Order and replay:
        - On each worker it runs after the earlier calls to that id. It may overtake calls that still wait for `ANY` or
          a pool.
        - If all workers are still queued, it returns `{}`, and runs on each as it joins.
        - Replays keep the order of the original calls. A worker whose replay fails is removed, which counts as a
          failed launch.
        - The arguments, handles included, are kept until the cluster or group closes. Large ones are kept in a
          temporary file.
        - In a named cluster, the same call from a later script takes its place once no work needs the earlier one. Two
          attached scripts do not disturb each other's set-up.
    """
    return run_everywhere(current(), None, f, args, kwargs)


def run_everywhere(
    client: Client, target: Target, f: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[int, T]:
    if client.my_id != DRIVER_ID or client.serving() is not None:
        raise WorkersError("Only the driver's own code can call everywhere: a worker would wait for itself.")
    # Generators are not reseeded here: every worker, also a later one, is to be set up alike.
    streams = Streams(None, outlives_script=client.outlives_its_client)
    function, arguments, _, state, _ = pack_wrapped(client, set_up, f, args, kwargs, streams=streams)
    results: dict[int, T] = {}
    assigned = set(stored_by(f, main := vars(sys.modules["__main__"])))
    if not client.has_had_workers:
        before = dict(main)
        results[DRIVER_ID] = f(*args, **kwargs)
        assigned |= changed_globals(main, before)
        leave_out(client, {name: main[name] for name in assigned if name in main})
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
    client.claim(assigned, None if errors else _for_evidence(client, arguments, f, (args, kwargs), streams))
    client.after_output()
    if errors:
        first = next(iter(errors.values()))
        for worker, failure in list(errors.items())[:10]:
            first.add_note(f"everywhere failed on worker {worker}: {failure!r}")
        raise first
    return results


def _for_evidence(client: Client, call: Payload, f: object, data: object, streams: Streams) -> SetUpCall:
    """An `everywhere` call as a store sees it. Of a large one, only a digest of its bytes and its code are held."""
    if len(call) <= _MOST_HELD:
        return call
    total, code = hashlib.sha256(), list(streams.code.values())
    # A function's bytes hold its file's name and line numbers, which are no reason to compute anything again.
    if len(function := pack_value(client, "The function", f, snapshot=False)) <= _MOST_HELD:
        code.append(unpack_value("The function", private_copy(function)))
        call = pack_value(client, "An argument", data, snapshot=False)
    for part in call.parts if isinstance(call, Parcel) else [call]:
        total.update(part)
    return total.digest(), code
