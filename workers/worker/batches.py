"""A map's side on the worker: running one batch of items."""

import contextlib
import functools
import os
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from workers.client import host_copy
from workers.client.base import Client
from workers.client.state import values_of
from workers.cpython import is_only_in
from workers.errors import PayloadError, Requeue
from workers.observe.text import describe_call
from workers.protocol import messages, requests
from workers.protocol.bundles import bundle, refs_of, unbundle
from workers.protocol.calls import SLOW_FROM
from workers.protocol.codec import pack
from workers.protocol.parcel import Parcel, Payload, Ref, private_copy
from workers.serialize import pickling, travelling
from workers.serialize.by_value import Loaded, closure_of
from workers.serialize.columns import in_columns
from workers.serialize.failures import dumps_error, payload_error
from workers.serialize.functions import pickler_for
from workers.worker import item_copies, running, seeds
from workers.worker.board import ARMED, EPOCH, ITEM, WORK_DONE
from workers.worker.running import Packed, Running, current_call

if TYPE_CHECKING:
    from workers.serialize.overlaps import Overlaps
    from workers.worker.tracing import BatchReport, Tracer

# A batch


class MapSpec(NamedTuple):
    """What all batches of a map have in common."""

    f: Callable[..., Any]
    star: bool
    """Whether an item is a tuple of arguments."""
    seed: int | None
    reducer: Callable[[Any, Any], Any] | None
    keep_going: bool
    """Whether the items after a failed one are still wanted."""
    folders: Any = None
    """The map's `Folders`, if it has `folder=`. See `workers.files.folders`."""
    overlaps: "Overlaps | None" = None
    """The arguments that the function holds too. Set only in the script."""
    load_again: Callable[[], object] = int
    """Loads the map's function again. Set only on the worker."""

    def code(self) -> Any:
        """The part that a worker loads once. Most often it is the function alone, whose pickle may be at hand."""
        code = self.f if self.reducer is self.folders is None else _Code(self.f, self.reducer, self.folders)
        return code if self.overlaps is None else self.overlaps.bringing(code)

    @property
    def options(self) -> "Options":
        return self.star, self.seed, self.reducer is not None, self.keep_going


class _Code(NamedTuple):
    f: Callable[..., Any]
    reducer: Callable[[Any, Any], Any] | None
    folders: Any


Options = tuple[bool, int | None, bool, bool]
Source = tuple[Ref | bytes, bytes | None, Sequence[Ref]]
"""Where a batch finds `MapSpec.code`: its map's name, then its pickle and refs if it is small enough to come along.

The name is a shared value, which goes when the map does. Code that is small and holds no handle needs none.
"""
_SENT_ALONG = 16 << 10
_RECENT_MAPS = 8
_recent: dict[bytes, Loaded] = {}

ItemError = tuple[int, int, list[bytearray], Sequence[Ref]]
"""An item's place in its batch, an outcome as for a call, and the parts and refs of its pickled error."""


def error_payload(error: ItemError) -> Payload:
    return Parcel([memoryview(part) for part in error[2]], error[3])


def source_of(client: Client, code: Payload) -> Source:
    if isinstance(code, bytes) and len(code) <= _SENT_ALONG:
        return os.urandom(8), code, ()
    if isinstance(code, Parcel) and len(code.parts) == 1 and len(code) <= _SENT_ALONG:
        return client.ask(requests.Share(code)), bytes(code.parts[0]), list(code.refs)
    return client.ask(requests.Share(code)), None, ()


def run_batch(
    source: Source,
    options: Options,
    items: Sequence[Any],
    indices: Sequence[int],
    may_be_in_vain: bool,
    watch: bytes | None,
    ties: dict[int, Any] | None,
) -> Packed:
    """Run a batch. Returns (how many ran, their values, their errors, their effect, a report, the slow ones).

    With a reducer there is one value. Only with a `watch` is there a report: see `workers.worker.tracing`.
    It stops early when the supervisor takes the rest back, after a timeout or a requeue, and at `max_calls`.
    """
    call = current_call()
    assert call is not None
    tracer = None if watch is None else tracer_for(call, watch)  # first, as it may reset modules
    spec = spec_of(call, source, options, ties)
    effects = (
        item_copies.Effects(_copies_for(call, spec.f, items))
        if may_be_in_vain and call is running.process_call
        else None
    )
    values, item_errors, report = run_items(call, spec, items, indices, tracer)
    effect = item_copies.WROTE
    if effects is not None and not item_errors and all(value is None for value in values):
        effect = effects.effect(_copies_for(call, spec.f, items)) or call.changed_module_data()
    count = len(values)
    if spec.reducer is not None:
        values = _fold(spec.reducer, values[: count - len(item_errors)])
    call.cells[ARMED] = 0
    more = effect, report and tuple(report), call.slow_items
    payload = _pack(call, count, values, item_errors, more, folded=spec.reducer is not None)
    call.cells[WORK_DONE] += count - 1  # the runner counts one for any call
    return Packed(payload)


def run_items(
    call: Running, spec: MapSpec, items: Sequence[Any], indices: Sequence[int], tracer: "Tracer | None"
) -> tuple[list[Any], list[ItemError], "BatchReport | None"]:
    """Run the items. Returns a value for each that ran (None if it failed), the errors, and the tracer's report."""
    call.ready()
    call.indices, call.slow_items = indices, []
    remaining = item_copies.each_with_its_own(items[:left] if (left := call.calls_left()) else items)
    run = _run_all if spec.folders is None else _run_in_folders
    if tracer is None:
        return *run(call, spec, remaining, indices), None
    with tracer.batch(call, remaining) as (report, traced):
        return *run(call, spec, traced, indices), report


def tracer_for(call: Running, watch: bytes) -> "Tracer":
    from workers.worker import tracing  # most workers never run a stored map

    return tracing.tracer_for(call, watch)


def _run_all(
    call: Running, spec: MapSpec, remaining: Iterator[Any], indices: Sequence[int]
) -> tuple[list[Any], list[ItemError]]:
    values: list[Any] = []
    item_errors: list[ItemError] = []
    # An item with a `checkpoint` method, a timeout or random numbers needs more than the bare loop.
    bare = call.timeout is None and spec.seed is None and call.checkpoint is None and not _has_checkpoint(spec.f)
    run = (
        _bare_loop
        if bare and not call.streams and call.holding is None and spec.folders is None
        else _careful_loop
        if spec.seed is None
        else seeds.restoring()(_careful_loop)
    )
    while True:
        try:
            run(call, spec, remaining, indices, values)
            break
        except BaseException as error:
            if (isinstance(error, KeyboardInterrupt) and not call.timed_out) or isinstance(
                error, item_copies.ChangedByAnother
            ):
                raise
            at = int(call.cells[ITEM])
            values[at:] = [None]
            requeued = isinstance(error, Requeue)
            outcome = messages.TIMED_OUT if call.timed_out else messages.REQUEUED if requeued else messages.RAISED
            item_errors.append(item_error(call, at, outcome, error))
            if outcome != messages.RAISED or not spec.keep_going:
                break
    if call.holding is not None and values:
        call.holding.held.undo(values)
    call.check_inputs()
    return values, item_errors


def _run_in_folders(
    call: Running, spec: MapSpec, remaining: Iterator[Any], indices: Sequence[int]
) -> tuple[list[Any], list[ItemError]]:
    with contextlib.closing(spec.folders.for_batch(call)) as folders:
        values, item_errors = _run_all(call, spec._replace(folders=folders), remaining, indices)
        for index, error in folders.finish().items():
            values[at := indices.index(index)] = None
            item_errors.append(item_error(call, at, messages.RAISED, error))
    return values, sorted(item_errors, key=lambda one: one[0])


def spec_of(call: Running, source: Source, options: Options, ties: dict[int, Any] | None = None) -> MapSpec:
    """Load a map's spec on the worker. `ties` are those of a batch, if the function's pickle may lack some."""
    code = _code_from(call, source)
    if call.holding is not None and ties is not None:
        call.holding.held.ties = ties
    star, seed, _, keep_going = options
    f, reducer, folders = code if type(code) is _Code else (code, None, None)
    return MapSpec(f, star, seed, reducer, keep_going, folders, load_again=lambda: spec_of(call, source, options, ties))


def _code_from(call: Running, source: Source) -> Any:
    name, data, refs = source
    known: Loaded | None
    if isinstance(name, Ref):
        values = values_of(name.client)
        known = values.get(name.key, lambda: _loaded(call, name, data, refs))
        call.forget_function = functools.partial(values.drop, name.key)
        return call.adopt(known)
    if (known := _recent.get(name)) is None:
        known = _recent[name] = call.kept(cast(bytes, data))
        for old in list(_recent)[:-_RECENT_MAPS]:
            _recent.pop(old, None)
    call.forget_function = lambda: _recent.pop(name, None)
    return call.adopt(known)  # a call in between may have brought other values of the same globals


def _loaded(call: Running, name: Ref, data: bytes | None, refs: Sequence[Ref]) -> Loaded:
    client = cast(Client, name.client)
    if data is None:
        return call.load("The function", private_copy(host_copy.fetch(client, name)[0]))
    client.tell(requests.Fetch(name))  # only those who fetch a value are told when to forget it
    return call.kept(private_copy(Parcel([memoryview(data)], refs)))


def _copies_for(call: Running, f: Any, items: Sequence[Any]) -> dict[str, Any]:
    """What the items can change, by the name that the user knows it by."""
    found = {"its arguments": items, "its own object": getattr(f, "__self__", f)}
    if type(f) is types.FunctionType:
        found |= zip(f.__code__.co_freevars, closure_of(f), strict=True)
    names = call.namespace.of_call - call.namespace.owned if call.namespace else ()
    return found | {name: vars(sys.modules["__main__"]).get(name) for name in sorted(names)}


def _has_checkpoint(f: object) -> bool:
    return hasattr(f, "checkpoint") or hasattr(f, "__submitit_checkpoint__")


def _bare_loop(call: Running, spec: MapSpec, items: Iterator[Any], indices: Sequence[int], values: list[Any]) -> None:
    cells, epoch, f, star = call.cells, call.epoch, spec.f, spec.star
    at = float(len(values))  # as the board holds it
    clock, slow = time.perf_counter, SLOW_FROM
    began = clock()
    for item in items:
        cells[ITEM] = at
        if cells[EPOCH] != epoch and at:  # the first always runs, so that every batch gets somewhere
            return
        call.checkpoint = None
        values.append(f(*item) if star else f(item))
        if (now := clock()) - began > slow:
            call.slow_items.append((now - began, int(at)))
        began = now
        if not at and _is_held_elsewhere(values):
            return _careful_loop(call, spec, items, indices, values)
        at += 1.0


def _careful_loop(
    call: Running, spec: MapSpec, items: Iterator[Any], indices: Sequence[int], values: list[Any]
) -> None:
    for at, item in enumerate(items, len(values)):
        if at and _is_held_elsewhere(values):  # the next item may change it, and return it again
            values[-1] = item_copies.as_it_is_now(values[-1])
        call.cells[ITEM] = at
        if at:
            call.checkpoint = None
            if call.cells[EPOCH] != call.epoch:
                return
        if call.holding is not None:
            spec = spec._replace(f=_unspoilt(call, spec, values))
        call.begin_item(indices[at])
        if spec.seed is not None:
            call.seed = seeds.seed_item(spec.seed, indices[at])
        args, began = item if spec.star else (item,), time.perf_counter()
        values.append(spec.folders.run(indices[at], spec.f, args) if spec.folders else call.call(spec.f, args, {}))
        if (seconds := time.perf_counter() - began) > SLOW_FROM:
            call.slow_items.append((seconds, at))


def _unspoilt(call: Running, spec: MapSpec, values: list[Any]) -> Any:
    """The function as it was before the last item, which may have changed an argument that it holds too."""
    assert call.holding is not None
    if values and not call.holding.held.undo(values):
        call.forget_function()
        spec.load_again()
        call.show_held()
    return code.f if type(code := call.holding.value) is _Code else code


def _is_held_elsewhere(values: list[Any]) -> bool:
    """Whether the last value is a container that the function keeps."""
    return type(values[-1]) not in pickling.ATOMS and not is_only_in(values, -1)


def _fold(reducer: Callable[[Any, Any], Any], values: list[Any]) -> list[Any]:
    return [functools.reduce(reducer, values)] if values else []


def item_error(call: Running, at: int, outcome: int, error: BaseException) -> ItemError:
    call.note_error(error)
    payload = dumps_error(error, call.place)
    return at, outcome, [bytearray(part) for part in payload.parts], payload.refs


@travelling.returning()
def _pack(
    call: Running, count: int, values: list[Any], item_errors: list[ItemError], more: tuple[Any, ...], *, folded: bool
) -> Payload:
    try:
        return _dumps((count, in_columns(values), item_errors, *more))
    except Exception as error:
        if folded:
            raise payload_error("The result", f"pickled on {call.place}", error) from error
    for at, value in enumerate(values):  # only the items at fault fail
        try:
            _dumps(value)
        except Exception as error:
            values[at] = None
            item_errors.append(
                item_error(call, at, messages.RAISED, payload_error("The result", f"pickled on {call.place}", error))
            )
    return _dumps((count, values, sorted(item_errors, key=lambda one: one[0]), *more))


def _dumps(result: object) -> Payload:
    return pickling.dumps(result, snapshot=False, kind=pickler_for())


# A named map's side on the worker. Items and results are pickled one by one, so that the coordinator can part them.

_NOT_YET = object()


def run_named_batch(arguments: Payload) -> Packed:
    """Run a named map's batch. Returns a bundle: each item's outcome, time, trace, log, and value or error.

    It describes the arguments of those that were slow or failed. The new traces follow as a last part.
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
    notable = {at for _, at in call.slow_items} | {error[0] for error in item_errors}
    described = [(at, describe_call("", items[at] if spec.star else items[at : at + 1])) for at in notable]
    if not item_errors and (atoms := pickling.dumps_atoms(values)) is not None:
        return _answer([messages.VALUE] * len(atoms), atoms, report, described)
    errors = {error[0]: error for error in item_errors}
    results: list[Payload] = []
    for at, value in enumerate(values):
        try:
            with travelling.returning():
                results.append(error_payload(errors[at]) if at in errors else _dumps(value))
        except Exception as error:
            failure = payload_error("The result", f"pickled on {call.place}", error)
            errors[at] = item_error(call, at, messages.RAISED, failure)
            results.append(error_payload(errors[at]))
    outcomes = [errors[at][1] if at in errors else messages.VALUE for at in range(len(values))]
    return _answer(outcomes, results, report, described)


def hand_over_leftovers(arguments: Payload) -> None:
    """In a new runner, send back the folder of the item in which the last died.

    It takes what `run_named_batch` does.
    """
    call = current_call()
    assert call is not None
    (options, (index,), _), (code, payload) = unbundle(arguments)
    spec, item = spec_of(call, (refs_of(code)[0], None, ()), options), call.load("An argument", payload).value
    if spec.folders is not None:
        spec.folders.hand_over_leftovers(index, spec.folders.name_of(index, item if spec.star else (item,)))


def prepare_items(columns: Sequence[Any], seed: int | None, run: bytes) -> Packed:
    """The keys and pickled items of a map that has waited for futures.

    They are what its script would have handed over, had it known the items.
    """
    from workers.store import inputs, keys

    star = len(columns) > 1
    items = list(zip(*columns, strict=False) if star else columns[0])
    joined = b"".join(keys.Naming(star, seed).keys_of(range(len(items)), items, keys.Digester()))
    head = joined, keys.hashed(joined), inputs.entry(run, range(len(items)), items, star=star)
    return Packed(bundle(head, map(pickling.dumps, items)))


def _answer(outcomes: list[int], results: Sequence[Payload], report: Any, described: Sequence[Any] = ()) -> Packed:
    seconds, traces, new_traces, logs = report or ((), (), (), ())
    whole = bundle((outcomes, seconds, traces, logs, described), results)
    return Packed(Parcel([*whole.parts, memoryview(pack(new_traces))], whole.refs))
