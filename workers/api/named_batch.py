"""A named map's side on the worker. Items and results are pickled one by one, so that the coordinator can part them."""

from typing import Any

from workers.api.batch import error_payload, item_error, run_items, spec_of
from workers.errors import PayloadError
from workers.execution.board import ARMED, WORK_DONE
from workers.execution.running import Packed, current_call
from workers.protocol import messages
from workers.protocol.bundles import bundle, refs_of, unbundle
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.failures import payload_error


def run_named_batch(arguments: Payload) -> Packed:
    """Gives a bundle: the outcome of each item that ran, and its value or error."""
    call = current_call()
    assert call is not None
    (options, indices), (code, *payloads) = unbundle(arguments)
    spec = spec_of(call, (refs_of(code)[0], None, ()), options)
    items: list[Any] = []
    for payload in payloads:
        try:
            items.append(call.adopt(call.load("An argument", payload)))
        except PayloadError as error:
            if items:  # it comes first in a later batch
                break
            return Packed(bundle([messages.RAISED], [error_payload(item_error(call, 0, messages.RAISED, error))]))
    values, item_errors = run_items(call, spec, items, indices[: len(items)])
    call.cells[ARMED] = 0
    call.cells[WORK_DONE] += len(values) - 1  # the runner counts one for any call
    errors = {error[0]: error for error in item_errors}
    results: list[Payload] = []
    for at, value in enumerate(values):
        try:
            results.append(error_payload(errors[at]) if at in errors else pickling.dumps(value, snapshot=False))
        except Exception as error:
            failure = payload_error("The result", f"pickled on {call.place}", error)
            errors[at] = item_error(call, at, messages.RAISED, failure)
            results.append(error_payload(errors[at]))
    return Packed(bundle([errors[at][1] if at in errors else messages.VALUE for at in range(len(values))], results))
