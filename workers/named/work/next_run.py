"""A named map from one run to the next: after a restart, when it is given other items or code, and as a stage."""

import collections
from collections.abc import Sequence
from typing import Any

from workers.errors import WorkersError
from workers.named.work.map_log import Cursor, Log
from workers.named.work.map_run import VERSION, NamedMap, WorkContext
from workers.protocol.bundles import bundle, refs_of, target_from, unbundle
from workers.protocol.named import MapPolicy, MapWork
from workers.protocol.parcel import Payload, Ref
from workers.store import results
from workers.store.former import layouts
from workers.store.index import NONE, Index, Judgement, Matcher
from workers.store.results import Entry


def restored(around: WorkContext, entry: Payload) -> NamedMap:
    """The map in a stored entry. Raises OSError if it is of version 1, and there is no room to migrate it."""
    (name, map_id, fields, policy, *version), (held,) = unbundle(entry)
    policy, log, refs = MapPolicy(target_from(policy[0]), *policy[1:]), Log(around.store, map_id), refs_of(held)
    if version > [VERSION]:
        raise WorkersError(f"The map {name!r} was stored by a later release. Upgrade hpc-workers.")
    if version:
        return NamedMap(around, name, log, MapWork(*fields), policy, refs)
    function, fingerprint, items, _, python, total, options, _, uses = fields
    catalogue = layouts.catalogue_of_grid(function, fingerprint, items, python, total, uses)
    log.migrate(run := bytes.fromhex(map_id), catalogue)
    return NamedMap(around, name, log, MapWork(run, function, catalogue[0], b"", total, options), policy, ())


def begin(new: NamedMap, entries: Sequence[Entry], old: NamedMap | None, read_up_to: Cursor | None) -> None:
    """Put `new` in the place of `old`. Raises OSError, and then `old` goes on.

    Args:
        entries: for its store, among them the rows that it takes over.
        read_up_to: how much of the store the script has seen, if what `old` is computing holds for `new` too.
    """
    new.tally.note(*entries)
    new.tally.log.sync()
    checkpoints = {} if old is None else dict(old.checkpoints)
    if old is not None:
        old.drop_checkpoints(list(checkpoints))  # first, as they are stored by position
    new.store()
    if old is not None:
        new.owners = old.owners
        if read_up_to is not None:
            _carry_over(old, new, checkpoints, read_up_to)
        old.end()
    new.queue_the_rest()


def with_items(waiting: NamedMap, prepared: Payload) -> tuple[NamedMap, list[Entry]]:
    """The next run of a map whose items have come from `batches.prepare_items`, and its entries, for `begin`."""
    (joined, grid, inputs), items = unbundle(prepared)
    around, index, keys = waiting.around, waiting.tally.index(), results.split_keys(joined)
    good = {(catalogue, trace): Judgement((), is_placed) for catalogue, trace, is_placed in waiting.work.good}
    matcher = Matcher(index, lambda numbers: {n: good.get(index.versions[n], Judgement(None)) for n in numbers})
    rows = matcher.match(range(len(keys)), keys).rows
    work = waiting.work._replace(total=len(keys), grid=grid, waits_for="", good=())
    refs: list[Ref] = [waiting.refs[0], around.share(bundle((list(range(len(keys))), joined), items))]
    entries: list[Any] = [inputs, *index.copies(work.run, rows)]
    return NamedMap(around, waiting.name, waiting.tally.log, work, waiting.policy, refs), entries


def _carry_over(old: NamedMap, new: NamedMap, checkpoints: dict[int, Payload], read_up_to: Cursor) -> None:
    """Give `new` the common items that have ended since the script looked, are running, or have a checkpoint."""
    late = Index()
    late.add(entry for entry, _ in old.tally.log.scan(read_up_to) if entry[0] == results.BLOCK and entry[1][1])
    begun = [*(index for batch in old.out for index in batch.span.indices), *checkpoints]
    is_same_grid = old.work.total == new.work.total and old.work.grid in (b"", new.work.grid)
    key_of = new.key_of if is_same_grid and not old.refs else old.key_of  # one that was stopped has no items
    wanted = {*map(late.key, range(len(late))), *map(key_of, begun)} - {bytes(results.KEY_SIZE)}
    places: dict[bytes, list[int]] = collections.defaultdict(list)
    for index in reversed(range(new.work.total) if wanted else ()):
        if not new.tally.has_ended[index] and (key := new.key_of(index)) in wanted:
            places[key].append(index)
    rows = [NONE] * new.work.total
    for row in range(len(late)):
        if places[late.key(row)]:
            rows[places[late.key(row)].pop()] = row
    new.tally.note(*late.copies(new.work.run, rows))
    moved = {index: places[key].pop() for index in dict.fromkeys(begun) if places[key := key_of(index)]}
    for index in checkpoints.keys() & moved.keys():
        new.put_checkpoint(moved[index], checkpoints[index])
    for batch in [batch for batch in old.out if all(index in moved for index in batch.span.indices)]:
        new.adopt(batch, [moved[index] for index in batch.span.indices])
