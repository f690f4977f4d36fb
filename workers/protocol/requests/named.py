"""Requests about named maps and `cluster.saved`, and those that only a named cluster has."""

from typing import Any

from workers.protocol.calls import CallSpec
from workers.protocol.parcel import Payload, Ref
from workers.protocol.requests.base import Request


class CheckFiles(Request):
    """Answers as `evidence.files.changes_where_seen` does on the coordinator's host."""

    facts: Any


class MapNames(Request):
    pass


class OpenMap(Request):
    """Answers with its id and its present `MapWork`, or with None."""

    name: str


class JoinMap(Request):
    """Goes on with its present run, or begins another. Answers with the map's id.

    The answer is None if the run needs `refs` and there are none, or if the present one is no longer `seen`.
    """

    name: str
    work: Any
    policy: Any
    refs: list[Ref]
    entries: Payload
    """For its store."""
    seen: bytes | None
    read_up_to: Any
    """The script's cursor, if what the present run is computing holds for the new one too."""


class ReadMap(Request):
    """Answers with a `MapStatus`, once there is news or after `patience` seconds."""

    name: str
    map_id: str
    cursor: Any
    decides: bool
    patience: float
    with_details: bool


class ReadValues(Request):
    """Answers with a bundle, in which a damaged value is empty."""

    name: str
    map_id: str
    places: Payload


class CancelMap(Request):
    name: str
    map_id: str


class RunAgain(Request):
    name: str
    map_id: str
    items: Payload
    """With the places of any damaged values."""


class Decide(Request):
    name: str
    map_id: str
    item: int
    verdict: int
    value: Payload


class SavedNames(Request):
    only: str | None


class SaveHandle(Request):
    name: str
    payload: Payload


class SaveOutcome(Request):
    name: str
    outcome: int
    payload: Payload
    worker: int | None


class SaveCall(Request):
    """Answers with the entry's token, or with None if the coordinator no longer has that call."""

    name: str
    key: int


class SaveStage(Request):
    """A call whose arguments have gaps for other entries. With no function, it is another name for its one input."""

    name: str
    spec: CallSpec
    inputs: list[tuple[str, Any]]
    """Each with its token."""


class LoadSaved(Request):
    """Answers with its kind, and what a client needs to make it again."""

    name: str


class AwaitSaved(Request):
    name: str


class Unsave(Request):
    name: str


class Attach(Request):
    """Makes a client of a monitor. Answers with a `deposits.Greeting`."""

    lease: float | None
    process: str
    """What to call the script in a message."""


class Deposit(Request):
    """A snapshot, for workers to fetch when this client has gone. Answers with the parts that are still missing."""

    needs: list[tuple[int, list[int]]]
    """Each part with those that it refers to. The first is the snapshot itself."""
    parts: list[tuple[int, Payload]]


class TakenOver(Request):
    """To a runner: nothing that it has asked so far will be answered."""

    generation: int


class CaughtUp(Request):
    """The runner's reply. What it sends from here on is meant for the successor."""

    generation: int
