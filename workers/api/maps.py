"""pmap, pimap, preduce and remote_map.

Each imports what runs it. A script imports these before `add_workers`, and its workers would wait for that.
"""

import functools
import os
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from workers.api.needs import Needs
from workers.api.where import Where
from workers.client.options import Duration, with_hints

if TYPE_CHECKING:
    from workers.maps.job import BaseJob
    from workers.store.reuse import Stale

T = TypeVar("T")
BatchSize = int | Literal["auto"]
Folder = str | os.PathLike[str] | Callable[..., str | os.PathLike[str]]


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
    from workers.api import map_run

    policy = map_run.checked_policy(batch_size, timeout, retries, retry_delay, retry_if, on_error, needs, label_output)
    keeping = map_run.checked_keeping(journal, key, name, stale, ignore)
    if name is not None:
        from workers.api.map_jobs import start_job

        named: list[T] = start_job(f, iterables, pool, policy, progress, seed, keeping, folder, waits=True).result()
        return named
    run = map_run.MapRun(f, iterables, pool, policy, progress, seed, keeping, folder)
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
    from workers.api import map_run

    policy = map_run.checked_policy(batch_size, timeout, retries, retry_delay, retry_if, on_error, needs, label_output)
    run = map_run.MapRun(
        f,
        iterables,
        pool,
        policy,
        progress,
        seed,
        map_run.checked_keeping(journal, key, None, stale, ignore),
        folder,
        waits=False,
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
    from workers.api import map_run
    from workers.api.map_jobs import start_job

    policy = map_run.checked_policy(batch_size, timeout, retries, retry_delay, retry_if, on_error, needs, label_output)
    return start_job(
        f, iterables, pool, policy, progress, seed, map_run.checked_keeping(journal, key, name, stale, ignore), folder
    )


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
    from workers.api import map_run

    if not callable(op):
        raise TypeError(f"preduce takes the function, then the reducer, then the iterables; {op!r} is no reducer.")
    run = map_run.MapRun(
        f,
        iterables,
        pool,
        map_run.checked_policy(batch_size, timeout, retries, retry_delay, retry_if, None),
        progress,
        seed,
        op=op,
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
