"""Saving a future in a named cluster. A call that still waits for others then waits in the coordinator."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from workers.api.dependents import Dependent
from workers.api.future import Future
from workers.api.inputs import Inputs
from workers.api.job import Job
from workers.api.packing import pack_call, pack_value, unpack_outcome
from workers.client.base import WITH_THE_CLUSTER, Client, Reply
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID, CallSpec, Fault
from workers.protocol.named_maps import HIDDEN
from workers.serialize.streams import Streams
from workers.threads import in_background


def save(client: Client, name: str, future: Future[Any]) -> int:
    """Returns the entry's token. It waits for what only this process can wait for."""
    call, token = future._call, None
    if future._saved_as is not None and not future.done():
        token = client.ask(requests.SaveStage(name, CallSpec(b"", b""), [future._saved_as]))
    elif isinstance(call, Dependent) and _can_wait_there(client, [future]):
        token = _save_waiting(client, name, call)
    if token is None and call is not None:
        if isinstance(call, Dependent):
            call.wait_until_passed_on()
        client.keep_state(WITH_THE_CLUSTER, call.script_state)
        token = client.ask(requests.SaveCall(name, client.key_of(call)))
    if token is None:  # the coordinator does not have its call: it has ended, or runs in this process
        outcome, result = (
            (messages.FAILED, error) if (error := future.exception()) else (messages.VALUE, future.result())
        )
        token = client.ask(requests.SaveOutcome(name, outcome, pack_value(client, "The result", result), future.worker))
    return int(token)


def hidden_call(client: Client, f: Callable[..., Any], args: tuple[Any, ...]) -> str | None:
    """Has the coordinator make this call once the futures in `args` have ended. Returns its name, if it can."""
    inputs: Inputs = []
    streams = Streams(f, outlives_script=True)
    function, arguments, flags, state, shown = pack_call(client, f, args, {}, streams=streams, inputs=inputs)
    if not _can_wait_there(client, inputs):
        return None
    spec, names = CallSpec(function, arguments, flags, None, None, state.number, name=shown), _names_of(client, inputs)
    client.keep_state(WITH_THE_CLUSTER, state)
    client.ask(requests.SaveStage(name := _hidden_name(), spec, names))
    return name


def follow(client: Client, future: Future[Any], name: str, token: int) -> None:
    """Have `future` end as the saved call does."""

    def settle() -> None:
        try:
            outcome, payload, future.worker, timeout = reply.result()
            future.settle(unpack_outcome(outcome, payload, future.worker, timeout))
        except Exception as error:
            future.settle(error=error)

    future._client, future._call, future._saved_as = client, None, (name, token)
    future.set_running_or_notify_cancel()
    client.send(reply := Reply(), requests.AwaitSaved(name))
    reply.listen(lambda: in_background(settle))


def _can_wait_there(client: Client, futures: Sequence[Future[Any]]) -> bool:
    seen = set(map(id, waiting := list(futures)))
    for future in waiting:
        call, is_ours = future._call, getattr(future, "_client", None) is client
        if is_ours and future._saved_as is not None:
            continue
        if not client.outlives_its_client or isinstance(future, Job):
            return False
        if not future.done():
            is_plain = call is not None and call.spec.target != DRIVER_ID and not call.spec.flags & messages.GANG
            if not (is_ours and is_plain and client.has_had_workers):
                return False
            more = [one for one in (call.inputs if isinstance(call, Dependent) else ()) if id(one) not in seen]
            waiting += more
            seen.update(map(id, more))
    return True


def _save_waiting(client: Client, name: str, call: Dependent) -> int | None:
    """None if it has stopped waiting meanwhile."""
    for earlier in call.blockers():  # in this order, a long chain needs no deep recursion
        if isinstance(earlier, Dependent) and earlier.future._saved_as is None:
            _save_one(client, _hidden_name(), earlier)
    return _save_one(client, name, call)


def _save_one(client: Client, name: str, call: Dependent) -> int | None:
    if (inputs := call.take_away()) is None:
        return None
    try:
        names = _names_of(client, inputs)
        client.keep_state(WITH_THE_CLUSTER, call.script_state)
        token: int = client.ask(requests.SaveStage(name, call.spec, names))
    except BaseException as error:
        call.failed(error, Fault.FINAL, -1)  # type: ignore[arg-type]
        raise
    follow(client, call.future, name, token)
    return token


def _names_of(client: Client, futures: Sequence[Future[Any]]) -> list[tuple[str, Any]]:
    """Each with its token."""
    found: list[tuple[str, Any]] = []
    for future in futures:
        if future._saved_as is not None and (isinstance(future, Job) or not future.done()):
            found.append(future._saved_as)
        else:
            found.append((name := _hidden_name(), save(client, name, future)))
    return found


def _hidden_name() -> str:
    return HIDDEN + os.urandom(8).hex()
