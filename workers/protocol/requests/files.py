"""Requests about files that travel. See `workers.files`."""

from collections.abc import Sequence
from typing import Any

from workers.protocol.requests.base import Request


class OpenFiles(Request):
    """Answers with a ref of the input with this id, to take as a shared value is taken."""

    id: str
    holder: int


class ReadFiles(Request):
    """Asks the client that has some files for a range of their bytes."""

    key: str
    start: int
    end: int


class Deliver(Request):
    """Passes outputs from a worker on to its call's caller. Answers with None or a pickled error for each output.

    Each is a `Delivery` and a source: the stream itself, or else None from the worker and a ref from the coordinator.
    """

    outputs: Sequence[tuple[Any, Any]]


class DepositFiles(Request):
    """Leaves input files with the cluster, for the work that has this snapshot. Each is an id, a size and a path."""

    state: int
    inputs: Sequence[tuple[str, int, str]]


class Collect(Request):
    """The outputs that wait under this name are delivered to the asker. With a folder, only those meant for that."""

    name: str
    working_folder: str | None
