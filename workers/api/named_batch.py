"""A named map's side on the worker. Items and results are pickled one by one, so that the coordinator can part them."""

from collections.abc import Sequence
from typing import Any

from workers.api.batch import error_payload, item_error, run_items, spec_of, tracer_for
from workers.errors import PayloadError
from workers.execution.board import ARMED, WORK_DONE
from workers.execution.running import Packed, current_call
from workers.protocol import messages
from workers.protocol.bundles import bundle, refs_of, unbundle
from workers.protocol.codec import pack
from workers.protocol.parcel import Parcel, Payload
from workers.serialize import pickling
from workers.serialize.failures import payload_error

_NOT_YET = object()


def run_named_batch(arguments: Payload) -> Packed:
    """Gives a bundle: the outcome, time and trace of each item that ran, their logs, and their values or errors.

    The new traces follow as a last part.
    """
    call = current_call()
    assert call is not None
    (options, indices, watch), (code, *payloads) = unbundle(arguments)
    tracer = tracer_for(call, watch)
    spec = spec_of(call, (refs_of(code)[0], None, ()), options)
    items = pickling.loads_each(payloads, lambda _: _NOT_YET)
    for at in [at for at, item in enumerate(items) if item is _NOT_YET]:
        try:
            items[at] = call.adopt(call.load("An argument", payloads[at]))
        except PayloadError as error:
            if not at:
                return _answer([messages.RAISED], [error_payload(item_error(call, 0, messages.RAISED, error))], None)
            del items[at:]  # it comes first in a later batch
            break
    values, item_errors, report = run_items(call, spec, items, indices[: len(items)], tracer)
    call.cells[ARMED] = 0
    call.cells[WORK_DONE] += len(values) - 1  # the runner counts one for any call
    if not item_errors and (atoms := pickling.dumps_atoms(values)) is not None:
        return _answer([messages.VALUE] * len(atoms), atoms, report)
    errors = {error[0]: error for error in item_errors}
    results: list[Payload] = []
    for at, value in enumerate(values):
        try:
            results.append(error_payload(errors[at]) if at in errors else pickling.dumps(value, snapshot=False))
        except Exception as error:
            failure = payload_error("The result", f"pickled on {call.place}", error)
            errors[at] = item_error(call, at, messages.RAISED, failure)
            results.append(error_payload(errors[at]))
    return _answer([errors[at][1] if at in errors else messages.VALUE for at in range(len(values))], results, report)


def prepare_items(columns: Sequence[Any], seed: int | None, run: bytes) -> Packed:
    """For a map that has waited for futures: what its script would have handed over, had it known the items."""
    from workers.store import inputs, keys

    star = len(columns) > 1
    items = list(zip(*columns, strict=False) if star else columns[0])
    joined = b"".join(keys.Naming(star, seed).keys_of(range(len(items)), items, keys.Digester()))
    head = joined, keys.hashed(joined), inputs.entry(run, range(len(items)), items, star=star)
    return Packed(bundle(head, map(pickling.dumps, items)))


def _answer(outcomes: list[int], results: Sequence[Payload], report: Any) -> Packed:
    seconds, traces, new_traces, logs = report or ((), (), (), ())
    whole = bundle((outcomes, seconds, traces, logs), results)
    return Packed(Parcel([*whole.parts, memoryview(pack(new_traces))], whole.refs))
