"""pmap, pimap, preduce and remote_map."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from workers.api.needs import Needs, for_items
from workers.api.where import Where, refuse_needs_in_a_call, resolve
from workers.client.base import current
from workers.client.options import Duration, checked_name, seconds, time_limit, with_hints
from workers.client.packing import name_of, with_values
from workers.errors import WorkerLost
from workers.maps.feed import Feed, Finished
from workers.maps.mapping import Keeping, Mapping, PackedMap, Policy
from workers.maps.spec import check_files_ahead, checked_spec, with_overlaps
from workers.observe.progress import progress_bar
from workers.serialize.clones import copied_whole

if TYPE_CHECKING:
    from workers.maps.job import BaseJob
    from workers.store.reuse import Stale

T = TypeVar("T")
BatchSize = int | Literal["auto"]
Folder = str | os.PathLike[str] | Callable[..., str | os.PathLike[str]]
_AHEAD_PER_WORKER = 256
_BYTES_AHEAD = 64 << 20
_ITEMS_NAMED = 8


@with_hints
def pmap(
    f: Callable[..., T],
    /,
    *iterables: Iterable[Any],
    pool: Where | None = None,
    batch_size: BatchSize = "auto",
    timeout: Duration | None = None,
    retries: int = 0,
    retry_delay: Duration = 0,
    retry_if: Callable[[Exception], bool] | None = None,
    on_error: Callable[[Exception], Any] | None = None,
    progress: bool | str = False,
    seed: Any = None,
    journal: str | os.PathLike[str] | None = None,
    key: Callable[..., Any] | None = None,
    name: str | None = None,
    stale: "Stale" = "auto",
    ignore: Iterable[str] = (),
    folder: Folder | None = None,
    needs: Needs | Callable[..., Needs | None] | None = None,
    label_output: bool = False,
) -> list[T]:
    """`list(map(f, *iterables))`, on the workers. If none was ever added, it runs in the driver.

    Items of a worker that is lost run again elsewhere, which spends no retries.

    Args:
        pool: the workers to use. By default all, including those that join meanwhile.
        batch_size: items per message. By default it follows how long they take.
        timeout: how long each item may run, in seconds or as `"5m"`.
        retries: further attempts for an item that raised or timed out, `retry_delay` later, if
            `retry_if(exception)` agrees.
        on_error: called here with the exception of an item that has failed for good; gives the item's value.
        progress: show a progress bar. Text is its label.
        seed: seed the global generators of `random`, NumPy and PyTorch for each item, from this and its position.
            A whole number or a SeedSequence.
        journal: a folder in which each result is recorded, and from which a later run takes those that still hold.
        key: called with an item's arguments; names the item in the journal. By default the arguments themselves do.
        name: the map belongs to the cluster, and goes on without this call. The same call joins it, running or done.
        stale: what to do about stored results whose code, values or files have changed. "auto" computes them again if
            they took under an hour in all, and else raises StaleResults. Or "recompute", "raise" or "keep".
        ignore: the names of values, functions, variables and files that never make a stored result out of date.
        folder: a template such as `"runs/{re}"`, with fields as in a `Command`, or a function of an item's arguments.
            Each item runs in an empty folder, which then arrives under that name, with `stdout.txt` and `stderr.txt`.
        needs: the `Needs` of each item, or a function of its arguments that returns them. Items then go one by one.
        label_output: begin each line that an item prints on a worker with `[item N]`. Items then go one by one.

    Raises:
        Exception: the first error of an item: its own, CallTimeout, or WorkerLost if it killed its runner twice or no
            worker is left. Whatever is raised, Ctrl-C included, has `.partial`: the finished results by index.
            An item's error also has `.item`, its index, and `.inputs`, its arguments.
        StaleResults: see `stale`. Nothing has been run.
        TypeError, ValueError: an option makes no sense. Nothing has been run.

    Batches:
        - A worker hands back the rest of a batch that takes too long. A map starts with the size that the last map of
          the same function reached.
        - Each worker loads the function once for the map.
        - An item runs again if its worker or runner dies before the results of its batch are delivered.

    `seed` does not disturb the global generators: afterwards they are as they were. In a log file, `progress` writes a
    plain line every 30 s.
    """
    policy = _policy(batch_size, timeout, retries, retry_delay, retry_if, on_error, needs, label_output)
    keeping = _keeping(journal, key, name, stale, ignore)
    if name is not None:
        from workers.api.map_jobs import start_job

        named: list[T] = start_job(f, iterables, pool, policy, progress, seed, keeping, folder, waits=True).result()
        return named
    run = _Run(f, iterables, pool, policy, progress, seed, keeping, folder)
    with run as finishing:
        for finished in finishing:
            if finished.error is not None:
                raise finished.error
            run.held[finished.indices.start] = finished
    results: list[T] = []
    for start in sorted(run.held):
        results += run.held[start].values
    return results


@with_hints
def pimap(
    f: Callable[..., T],
    /,
    *iterables: Iterable[Any],
    ordered: bool = True,
    pool: Where | None = None,
    batch_size: BatchSize = "auto",
    timeout: Duration | None = None,
    retries: int = 0,
    retry_delay: Duration = 0,
    retry_if: Callable[[Exception], bool] | None = None,
    on_error: Callable[[Exception], Any] | None = None,
    progress: bool | str = False,
    seed: Any = None,
    journal: str | os.PathLike[str] | None = None,
    key: Callable[..., Any] | None = None,
    stale: "Stale" = "auto",
    ignore: Iterable[str] = (),
    folder: Folder | None = None,
    needs: Needs | Callable[..., Needs | None] | None = None,
    label_output: bool = False,
) -> Generator[T, None, None]:
    """A lazy `pmap`: it reads only a little ahead, so the iterables may be endless. Closing it stops the work.

    With `ordered=False` results come as they finish. Errors are those of `pmap`; in order, an item's error is raised
    when its turn comes. `.partial` holds the results that had finished but were not yet yielded.

    While it waits for one slow item, it holds at most 64 MiB of later results, or one for each worker if that is more.
    """
    policy = _policy(batch_size, timeout, retries, retry_delay, retry_if, on_error, needs, label_output)
    run = _Run(
        f, iterables, pool, policy, progress, seed, _keeping(journal, key, None, stale, ignore), folder, waits=False
    )

    def results() -> Generator[T, None, None]:
        with run as finishing:
            for finished in run.in_order(finishing) if ordered else finishing:
                if finished.error is not None:
                    raise finished.error
                yield from finished.values

    return results()


@with_hints
def remote_map(
    f: Callable[..., T],
    /,
    *iterables: Iterable[Any],
    pool: Where | None = None,
    batch_size: BatchSize = "auto",
    timeout: Duration | None = None,
    retries: int = 0,
    retry_delay: Duration = 0,
    retry_if: Callable[[Exception], bool] | None = None,
    on_error: Callable[[Exception], Any] | None = None,
    progress: bool | str = False,
    seed: Any = None,
    journal: str | os.PathLike[str] | None = None,
    key: Callable[..., Any] | None = None,
    name: str | None = None,
    stale: "Stale" = "auto",
    ignore: Iterable[str] = (),
    folder: Folder | None = None,
    needs: Needs | Callable[..., Needs | None] | None = None,
    label_output: bool = False,
) -> "BaseJob":
    """Start a `pmap`, and return its job at once. An item that fails does not stop the others.

    The job is a future of the list of results. An iterable may be a job or a future too, or a list that holds some.
    The items are copied before this returns. `progress` shows a bar while `wait` or `result` does.

    Raises:
        StaleResults, TypeError, ValueError: as for `pmap`. Nothing has been run.
    """
    from workers.api.map_jobs import start_job

    policy = _policy(batch_size, timeout, retries, retry_delay, retry_if, on_error, needs, label_output)
    return start_job(f, iterables, pool, policy, progress, seed, _keeping(journal, key, name, stale, ignore), folder)


@with_hints
def preduce(
    f: Callable[..., T],
    op: Callable[[T, T], T],
    /,
    *iterables: Iterable[Any],
    pool: Where | None = None,
    batch_size: BatchSize = "auto",
    timeout: Duration | None = None,
    retries: int = 0,
    retry_delay: Duration = 0,
    retry_if: Callable[[Exception], bool] | None = None,
    progress: bool | str = False,
    seed: Any = None,
) -> T:
    """`functools.reduce(op, map(f, *iterables))`, with each batch reduced on its worker first.

    The order of the items is kept, so `op` need not be commutative, but it must be associative.

    Raises:
        ValueError: there are no items.
        Exception: as for `pmap`, or whatever `op` raises.

    Batches vary from run to run, and so may the last digits of a floating-point sum. `batch_size=1` gives exactly the
    serial result. Items run again if the driver cannot load their batch's combined result. Later results are held as
    in `pimap`.
    """
    if not callable(op):
        raise TypeError(f"preduce takes the function, then the reducer, then the iterables; {op!r} is no reducer.")
    run = _Run(
        f, iterables, pool, _policy(batch_size, timeout, retries, retry_delay, retry_if, None), progress, seed, op=op
    )
    total: list[T] = []
    with run as finishing:
        for finished in run.in_order(finishing):
            if finished.error is not None:
                raise finished.error
            total = [functools.reduce(op, [*total, *finished.values])]
    if not total:
        raise ValueError("preduce needs at least one item.")
    return total[0]


def _policy(
    batch_size: BatchSize,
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


def _keeping(journal: Any, key: Any, name: str | None, stale: object, ignore: object) -> Keeping | None:
    if name is not None and (journal is not None or key is not None):
        raise ValueError("A named map keeps its results in its cluster, so it takes no journal= or key=.")
    if journal is None and name is None:
        if key is not None:
            raise ValueError("key names the items in a journal, so it needs journal=.")
        if stale != "auto" or ignore:
            raise ValueError("stale= and ignore= are about stored results, so they need journal= or name=.")
        return None
    from workers.store.reuse import Choices

    return Keeping(journal, key, None if name is None else checked_name(name), Choices.checked(stale, ignore))


def _is_exception_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


class _Run:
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
        folder: Folder | None = None,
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
        """Finished and not handed out, by first index."""
        self._held_bytes = 0

    def __enter__(self) -> Iterator[Finished]:
        return self._finishing()

    def _finishing(self) -> Iterator[Finished]:
        """The journal is opened and closed inside the `with` block. A signal at its very edge would skip `__exit__`."""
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
        """While the item that is due runs long, results must not pile up behind it without bound."""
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
