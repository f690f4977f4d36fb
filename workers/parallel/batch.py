"""A map's side on the worker: running one batch of items."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from workers.board import ARMED, EPOCH, ITEM
from workers.context import Context
from workers.errors import Requeue
from workers.parallel import seeds
from workers.running import Packed, Running, current_call
from workers.wire import messages, pickling
from workers.wire.failures import dumps_error, payload_error
from workers.wire.parcel import Anchor, Parcel, Payload, private_copy


class Recipe(NamedTuple):
    """What all batches of a map have in common. It crosses the wire once per worker."""

    f: Callable[..., Any]
    star: bool
    """Whether an item is a tuple of arguments."""
    seed: int | None
    reducer: Callable[[Any, Any], Any] | None
    keep_going: bool
    """Whether the items after a failed one are still wanted."""


Mishap = tuple[int, int, list[bytearray], Sequence[Anchor]]
"""An item's place in its batch, an outcome as for a call, and the parts and anchors of its pickled error."""


def mishap_payload(mishap: Mishap) -> Payload:
    return Parcel([memoryview(part) for part in mishap[2]], mishap[3])


def run_batch(anchor: Anchor, items: Sequence[Any], indices: Sequence[int]) -> Packed:
    """Gives (how many items ran, their values, their mishaps). With a reducer there is one value, for all that worked.

    It stops early when the supervisor takes the rest back, and after a timeout or a requeue.
    """
    call = current_call()
    assert call is not None
    recipe = _recipe(call, anchor)
    call.ready(indices)
    values: list[Any] = []
    mishaps: list[Mishap] = []
    # An item with a `checkpoint` method, a timeout or random numbers needs more than the bare loop.
    bare = call.timeout is None and recipe.seed is None and call.checkpoint is None and not _has_checkpoint(recipe.f)
    run = (
        _bare_loop
        if bare and not call.streams
        else _careful_loop
        if recipe.seed is None
        else seeds.restoring()(_careful_loop)
    )
    remaining = iter(items)
    while True:
        try:
            run(call, recipe, remaining, indices, values)
            break
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not call.timed_out:
                raise
            at = int(call.cells[ITEM])
            values[at:] = [None]
            requeued = isinstance(error, Requeue)
            outcome = messages.TIMED_OUT if call.timed_out else messages.REQUEUED if requeued else messages.RAISED
            mishaps.append(_mishap(call, at, outcome, error))
            if outcome != messages.RAISED or not recipe.keep_going:
                break
    count = len(values)
    call.review(recipe.f, items[:1])
    if recipe.reducer is not None:
        values = _fold(recipe.reducer, values[: count - len(mishaps)])
    call.cells[ARMED] = 0
    return Packed(_pack(call, count, values, mishaps, folded=recipe.reducer is not None))


def _recipe(call: Running, anchor: Anchor) -> Recipe:
    context = cast(Context, anchor.context)
    if (known := context.values.get(anchor.key)) is None:
        known = context.values[anchor.key] = call.load("The function", private_copy(context.ask("fetch", anchor)))
    return cast(Recipe, call.adopt(known))  # a call in between may have brought other values of the same globals


def _has_checkpoint(f: object) -> bool:
    return hasattr(f, "checkpoint") or hasattr(f, "__submitit_checkpoint__")


def _bare_loop(call: Running, recipe: Recipe, items: Iterator[Any], _: object, values: list[Any]) -> None:
    cells, epoch, f, star, append = call.cells, call.epoch, recipe.f, recipe.star, values.append
    at = float(len(values))  # as the board holds it
    for item in items:
        cells[ITEM] = at
        if cells[EPOCH] != epoch and at:  # the first always runs, so that every batch gets somewhere
            return
        call.checkpoint = None
        append(f(*item) if star else f(item))
        at += 1.0


def _careful_loop(
    call: Running, recipe: Recipe, items: Iterator[Any], indices: Sequence[int], values: list[Any]
) -> None:
    for at, item in enumerate(items, len(values)):
        call.cells[ITEM] = at
        if at:
            call.checkpoint = None
            if call.cells[EPOCH] != call.epoch:
                return
        call.begin_item(indices[at])
        if recipe.seed is not None:
            call.seed = seeds.seed_item(recipe.seed, indices[at])
        values.append(call.call(recipe.f, item if recipe.star else (item,), {}))


def _fold(reducer: Callable[[Any, Any], Any], values: list[Any]) -> list[Any]:
    return [functools.reduce(reducer, values)] if values else []


def _mishap(call: Running, at: int, outcome: int, error: BaseException) -> Mishap:
    call.note_error(error)
    payload = dumps_error(error, call.place)
    if isinstance(payload, bytes):
        return at, outcome, [bytearray(payload)], ()
    return at, outcome, [bytearray(part) for part in payload.parts], payload.anchors


def _pack(call: Running, count: int, values: list[Any], mishaps: list[Mishap], *, folded: bool) -> Payload:
    try:
        return pickling.dumps((count, values, mishaps), snapshot=False)
    except Exception as error:
        if folded:
            raise payload_error("The result", f"pickled on {call.place}", error) from error
    for at, value in enumerate(values):  # only the items at fault fail
        try:
            pickling.dumps(value, snapshot=False)
        except Exception as error:
            values[at] = None
            mishaps.append(
                _mishap(call, at, messages.RAISED, payload_error("The result", f"pickled on {call.place}", error))
            )
    return pickling.dumps((count, values, sorted(mishaps, key=lambda mishap: mishap[0])), snapshot=False)
