"""Requests about files that travel. See `workers.files`."""

from collections.abc import Sequence
from typing import Any

from workers.protocol.requests.base import Request


class OpenFiles(Request):
    """Answers with a ref of this input, to take as a shared value is taken."""

    id: str
    holder: int


class ReadFiles(Request):
    """To the client that has them."""

    key: str
    start: int
    end: int


class Deliver(Request):
    """From a worker, and on to its call's caller. Answers with None or a pickled error for each output.

    Each is a `Delivery` and a source: the stream itself, or else None from the worker and a ref from the coordinator.
    """

    outputs: Sequence[tuple[Any, Any]]


class DepositFiles(Request):
    """For the work that has this snapshot: the id, size and path of each input."""

    state: int
    inputs: Sequence[tuple[str, int, str]]


class Collect(Request):
    """The outputs that wait under this name are delivered to the asker. With a folder, only those meant for that."""

    name: str
    working_folder: str | None
