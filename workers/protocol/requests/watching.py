"""Requests about what the cluster does and has used, and those of the debugger."""

from typing import Any

from workers.protocol.calls import Target
from workers.protocol.requests.base import Request


class ShowStacks(Request):
    """Answers with a `views.Stack` for each. All, if there are none."""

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
    """Items since the last word that were in an answered batch, but did not run."""
    has_ended: bool


class ItemFailed(Request):
    """In one run of it. It may yet be retried."""

    name: str
    item: int
    worker: int | None
    text: str
    lost: float = 0.0
    """The seconds of its batch that went in vain, if it timed out."""


class NotableItem(Request):
    """The fields of a `views.Example`, for one that was slow or has failed for good."""

    function: str
    item: int
    call: str
    seconds: float
    error: str


class OpenDebugger(Request):
    """Answers, when it is the asker's turn, whether there is a terminal. The coordinator asks the driver the same."""

    why: str


class Prompt(Request):
    """Answers with the user's line, or None if there will be none. Also passed on to the driver."""

    text: str


class CloseDebugger(Request):
    """Also passed on to the driver."""

    last_text: str
    has_quit: bool


class SourceOf(Request):
    file: str


class GiveStack(Request):
    """To a runner."""


class LastUsage(Request):
    """To the driver, as the cluster closes."""

    usage: Any
