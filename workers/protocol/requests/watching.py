"""Requests about what the cluster does and has used, and those of the debugger."""

from typing import Any

from workers.protocol.calls import Target
from workers.protocol.requests.base import Request


class ShowStacks(Request):
    """Answers with a `views.Stack` for each of these workers, or for all if the list is empty."""

    workers: list[int]


class ShowOverview(Request):
    """Answers with a `views.Overview`, which lists the workers that serve the target."""

    target: Target


class ShowUsage(Request):
    """Answers with a `views.Usage`."""


class MapProgress(Request):
    key: int
    name: str
    done: int
    failed: int
    total: int | None
    rate: float
    unrun: int
    """How many items since the last report were in an answered batch, but did not run."""
    has_ended: bool


class ItemFailed(Request):
    """One run of a map's item has failed. The item may yet be retried."""

    name: str
    item: int
    worker: int | None
    text: str
    lost: float
    """The seconds of the item's batch that went in vain, if it timed out."""


class NotableItem(Request):
    """The fields of a `views.Example`, for an item that was slow or has failed for good."""

    function: str
    item: int
    call: str
    seconds: float
    error: str


class OpenDebugger(Request):
    """Asks for a turn in the debugger, and then answers whether there is a terminal. It is passed on to the driver."""

    why: str


class Prompt(Request):
    """Asks for the user's next debugger line. Answers with it, or None if none comes. It is passed on to the driver."""

    text: str


class CloseDebugger(Request):
    """Ends the asker's turn in the debugger. It is passed on to the driver."""

    last_text: str
    has_quit: bool


class SourceOf(Request):
    file: str


class GiveStack(Request):
    """Asks a runner for the stack of its main thread."""


class LastUsage(Request):
    """Gives the driver the final usage, as the cluster closes."""

    usage: Any
