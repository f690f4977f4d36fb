"""Who is in the cluster."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

from workers.client.base import current
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID


class WorkerInfo(NamedTuple):
    """One worker, at the moment of asking."""

    id: int
    host: str
    pid: int
    """The runner's: the process in which calls run."""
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
    """The last MiB that a worker printed, also after it has gone. Raises ValueError for an unknown id."""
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
