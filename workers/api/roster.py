"""Who is in the cluster, what each worker is executing, and what the run has used."""

import operator
import os
from collections.abc import Iterable
from typing import NamedTuple

from workers.client.base import current
from workers.observe import stacks
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID
from workers.protocol.views import Stack, Usage

# Who is in the cluster


class WorkerInfo(NamedTuple):
    """One worker, at the moment of asking."""

    id: int
    host: str
    pid: int
    """The process id of the runner, in which calls run."""
    job: str | None
    state: str
    """`starting`, `ready`, `restarting`, `draining`, `removed` or `lost`."""
    restarts: int
    """How often its runner has been replaced."""
    peak_memory: int
    """The most bytes that one of its runners has held, as of its last finished call."""


def my_id() -> int:
    """This process's id: 1 in the driver, and 2 or more on a worker."""
    return current().my_id if current.stack else DRIVER_ID


def worker_ids() -> list[int]:
    """The workers that take work, in order. The driver is not one of them."""
    return list(current().ask(requests.Members(None)))


def worker_info(id: int) -> WorkerInfo:
    """Where a worker runs and how it is, also after it has gone. Raises ValueError for an unknown id."""
    return WorkerInfo(*current().ask(requests.Describe(operator.index(id))))


def worker_logs(id: int) -> str:
    """The last MiB that a worker printed, also after it has gone. Raises ValueError for an unknown id.

    Once 32 later workers have gone too, only its last 8 KiB are kept.
    """
    text: str = current().ask(requests.LastOutput(operator.index(id)))
    return text


def interrupt(*ids: int | Iterable[int]) -> None:
    """Raise KeyboardInterrupt in the calls that these workers, or all, are running. Idle workers are not affected.

    Raises:
        ValueError: there never was such a worker.
    """
    if (chosen := flatten_ids(ids)) or not ids:
        current().ask(requests.InterruptWorkers(chosen))


def flatten_ids(ids: Iterable[int | Iterable[int]]) -> list[int]:
    return [operator.index(one) for given in ids for one in (given if isinstance(given, Iterable) else [given])]


# What the workers are executing, and what the run has used.


class Text(str):
    """Text that shows without quotes or escapes at a prompt and in a notebook."""

    __repr__ = str.__str__


def worker_stacks(*ids: int | Iterable[int]) -> str:
    """What these workers, or all, are executing, and for how long. Equal stacks are merged.

    It answers within two seconds, also while a call holds the GIL, and disturbs no call.

    Raises:
        ValueError: there never was such a worker.
    """
    chosen = flatten_ids(ids)
    found = current().ask(requests.ShowStacks(chosen)) if chosen or not ids else []
    return Text(stacks.full_stacks([Stack.of(stack) for stack in found]))


def report(path: str | os.PathLike[str] | None = None) -> str:
    """What the run has used so far, where the rest of the allocation went, and what to ask for next time.

    It returns the text, for you to print. As a method it also works once the cluster is closed.

    Args:
        path: also write it there, as one self-contained HTML file with a timeline for each worker.

    Raises:
        OSError: the file cannot be written.

    The allocation is each worker's CPUs times its lifetime. Its shares are:
        - work: CPU time used by calls, with their threads and child processes.
        - unused in calls: the calls waited, or used fewer CPUs than their worker had.
        - start-up: starting Python, joining, and `everywhere`.
        - transfer: sending calls and results.
        - idle: no call to run. "The tail" is idle time while other workers finished the last items.
        - lost work: calls that timed out, crashed, were interrupted or lost their worker.

    It lists the ten slowest calls and items of 5 ms or more, and the first five failures of each type. An item that
    succeeds on a retry is no failure. Their inputs are shown.

    It suggests as many workers as were busy at once, 1.4 times the time, 1.2 times the peak memory, and fewer `cpus`
    if the calls used half or less. After a kill for memory it suggests twice the memory. Options that may hold secrets
    appear as `...`.

    Accuracy:
        - CPU time, allocated time and a worker's peak memory agree within a tenth with sacct's TotalCPU, CPUTime and
          MaxRSS, as tested with jobacct_gather/linux. A job counts from its workers' start, so a long prolog counts as
          queue wait.
        - CPU time is read for each worker. It is split between lost and finished calls by how long they ran.
        - A function's peak memory is its runner's, plus that of a program that it ran if this was the largest so far.
          Calls under 1 ms have no figure.
        - A worker's peak also counts the sum of all its processes. That sum is read four times a second, so a briefer
          peak can be missed.
        - Outside Linux, a function's peak includes those of earlier calls. On macOS all time in calls counts as work.
        - It keeps 256 function names, 50 types of failure, the last 2,000 former workers, and about 20,000 bars of
          timeline. Beyond that, neighbouring bars are merged.
    """
    from workers.driver.report import as_plain_text

    client = current()
    usage = Usage.of(getattr(client, "last_usage", None) or client.ask(requests.ShowUsage()))
    if path is not None:
        from workers.driver.report import as_page

        html = as_page(usage)
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write(html)
    return Text(as_plain_text(usage))
