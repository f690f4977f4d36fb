"""A map that its caller runs, from checking its options to handing out its results."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from workers.api.needs import for_items
from workers.api.where import Where, refuse_needs_in_a_call, resolve
from workers.client.base import current
from workers.client.options import Duration, checked_name, seconds, time_limit
from workers.client.packing import name_of, with_values
from workers.errors import WorkerLost
from workers.maps.feed import Feed, Finished
from workers.maps.mapping import Keeping, Mapping, PackedMap, Policy
from workers.maps.spec import check_files_ahead, checked_spec, with_overlaps
from workers.observe.progress import progress_bar
from workers.serialize.clones import copied_whole

_AHEAD_PER_WORKER = 256
_BYTES_AHEAD = 64 << 20
_ITEMS_NAMED = 8


def checked_policy(
    batch_size: Any,
    timeout: Duration | None,
    retries: int,
    retry_delay: Duration,
    retry_if: Callable[[Exception], bool] | None,
    on_error: Callable[[Exception], Any] | None,
    needs: object = None,
    label_output: bool = False,
) -> Policy:
    if needs is not None:
        refuse_needs_in_a_call(current())
    if batch_size != "auto" and (not hasattr(batch_size, "__index__") or operator.index(batch_size) < 1):
        raise ValueError(f'batch_size must be "auto" or a whole number from 1, not {batch_size!r}')
    if operator.index(retries) < 0:
        raise ValueError("retries cannot be negative")
    for name, handler in (("retry_if", retry_if), ("on_error", on_error)):
        if handler is not None and (not callable(handler) or _is_exception_type(handler)):
            raise TypeError(f"{name} takes a function of the exception, such as `lambda error: ...`, not {handler!r}")
    size = 1 if needs is not None or label_output else None if batch_size == "auto" else operator.index(batch_size)
    delay = seconds("retry_delay", retry_delay)
    handling = time_limit(timeout), retries, delay, retry_if, on_error
    return Policy(size, *handling, need_of=for_items(needs), labels_output=bool(label_output))


def checked_keeping(journal: Any, key: Any, name: str | None, stale: object, ignore: object) -> Keeping | None:
    if name is not None and (journal is not None or key is not None):
        raise ValueError("A named map keeps its results in its cluster, so it takes no journal= or key=.")
    if journal is None and name is None:
        if key is not None:
            raise ValueError("key names the items in a journal, so it needs journal=.")
        if stale != "auto" or ignore:
            raise ValueError("stale= and ignore= are about stored results, so they need journal= or name=.")
        return None
    from workers.store.reuse import Choices  # most maps keep nothing

    return Keeping(journal, key, None if name is None else checked_name(name), Choices.checked(stale, ignore))


def _is_exception_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


class MapRun:
    """One map from start to end. Entering it gives the finished items; leaving it stops whatever still runs."""

    def __init__(
        self,
        f: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        pool: Where | None,
        policy: Policy,
        progress: bool | str,
        seed: Any,
        keeping: Keeping | None = None,
        folder: Any = None,
        *,
        op: Callable[[Any, Any], Any] | None = None,
        waits: bool = True,
    ) -> None:
        keep_going = op is None and (policy.retries > 0 or policy.on_error is not None)
        spec = checked_spec(f, iterables, seed, folder, reducer=op, keep_going=keep_going)
        client, target = resolve(pool)
        iterables = tuple(map(with_values, iterables))
        self._recall = recall = keeping and keeping.recall(client, target, spec)  # before pickling draws on it
        packed = PackedMap(client, spec, waits=waits)
        self._spec, iterables = with_overlaps(client, spec, iterables, packed.streams)
        if self._spec.overlaps is not None:
            packed.pack(self._spec)
            # The function's own objects are taken now, so the items that they stand for must be too.
            iterables = iterables if waits else tuple(map(copied_whole, iterables))
        check_files_ahead(self._spec, feed := Feed(iterables), is_stored=keeping is not None, is_lazy=not waits)
        self._mapping = Mapping(client, target, self._spec, feed, policy, packed)
        self._progress, self._waits, self._mapping.recall = progress, waits, recall
        self._resources = contextlib.ExitStack()
        self._next: int | None = None
        """The index that is due next, when items are handed out in order."""
        self.held: dict[int, Finished] = {}
        """The items that have finished and are not yet handed out, by first index."""
        self._held_bytes = 0

    def __enter__(self) -> Iterator[Finished]:
        return self._finishing()

    def _finishing(self) -> Iterator[Finished]:
        """Yield the finished items.

        The journal is opened and closed here, inside the `with` block. A signal at the block's very edge would skip
        `__exit__`.
        """
        if (recall := self._recall) is not None:
            self._resources.callback(recall.journal.close)
            recall.open()
            recall.look_ahead(self._mapping.feed, is_lazy=not self._waits)
        if self._waits and self._spec.reducer is None:
            self._mapping.plan()
        if self._spec.folders is not None:
            self._resources.enter_context(self._spec.folders.with_drafts())
        finishing = self._mapping.run(self._may_draw)
        yield from self._with_bar(finishing) if self._progress else filter(None, finishing)
        if recall is not None:
            recall.journal.close()
            if self._waits:
                recall.move_generators_on()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        running = self._mapping.with_workers if error is not None else []
        with self._resources:
            late = self._mapping.stop()
        if error is not None and self._spec.reducer is None:
            vars(error)["partial"] = _by_index([*self.held.values(), *late])
        if isinstance(error, KeyboardInterrupt) or (isinstance(error, WorkerLost) and not hasattr(error, "inputs")):
            error.add_note(self._how_far(error, late, running))

    def _how_far(self, error: BaseException, late: list[Finished], running: list[int]) -> str:
        mapping, is_lost = self._mapping, isinstance(error, WorkerLost)
        done = mapping.done
        unfinished = sorted(set(running or mapping.last_cut_off).difference(*(piece.indices for piece in late)))
        text = f"{done} of {mapping.feed.total or 'the'} items of {name_of(self._spec.f)} are done."
        if unfinished:
            more = f" and {len(unfinished) - _ITEMS_NAMED} more" * (len(unfinished) > _ITEMS_NAMED)
            text += f" The workers had items {', '.join(map(str, unfinished[:_ITEMS_NAMED]))}{more}."
        if self._recall is not None:
            text += " The journal has the results: the same map goes on from there."
        elif self._spec.reducer is None:
            text += (
                " This error's `.partial` has the results that you have not had; journal= keeps them for a later run."
            )
        return (
            text + " With replace=True the manager replaces workers that are lost or reach their time limit." * is_lost
        )

    def in_order(self, finishing: Iterator[Finished]) -> Iterator[Finished]:
        self._next = 0
        for finished in finishing:
            self.held[finished.indices.start] = finished
            self._held_bytes += finished.size
            while self._next in self.held:
                due = self.held.pop(self._next)
                self._held_bytes -= due.size
                self._next = due.indices.stop
                yield due

    def _may_draw(self) -> bool:
        """Whether more items may be drawn. Results must not pile up without bound behind a slow item that is due."""
        sizer = self._mapping.sizer
        limit = max(_AHEAD_PER_WORKER * sizer.workers, 4 * sizer.window * sizer.size())
        if self._held_bytes > _BYTES_AHEAD and len(self.held) >= sizer.workers:
            return False
        return self._next is None or self._mapping.feed.drawn - self._next < limit

    def _with_bar(self, finishing: Iterator[Finished | None]) -> Iterator[Finished]:
        label = self._progress if isinstance(self._progress, str) else name_of(self._spec.f)
        bar = self._resources.enter_context(progress_bar(total=self._mapping.feed.total, desc=label, miniters=0))
        for finished in finishing:
            if finished and finished.is_recalled:  # they took no time, and must not count in the rate
                bar.initial += len(finished.indices)
            bar.update(len(finished.indices) if finished and finished.error is None else 0)
            if finished:
                yield finished


def _by_index(pieces: Sequence[Finished]) -> dict[int, Any]:
    pairs = (pair for piece in pieces for pair in zip(piece.indices, piece.values, strict=False))
    return dict(sorted(pairs, key=operator.itemgetter(0)))
