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
    """Answers with the map's id and its present `MapWork`, or with None."""

    name: str


class JoinMap(Request):
    """Goes on with a map's present run, or begins another. Answers with the map's id.

    The answer is None if the run needs `refs` and there are none, or if the present one is no longer `seen`.
    """

    name: str
    work: Any
    policy: Any
    refs: list[Ref]
    entries: Payload
    """Entries for the map's store."""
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
    """Answers with a bundle of a map's stored values, in which a damaged one is empty."""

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
    """The indices of the items, and the places of any damaged values."""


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
    """Saves a call under a name. Answers with the entry's token, or None if the coordinator no longer has the call."""

    name: str
    key: int


class SaveStage(Request):
    """Saves a call whose arguments have gaps for other entries. With no function, it is another name for its input."""

    name: str
    spec: CallSpec
    inputs: list[tuple[str, Any]]
    """The name and the token of each entry that fills a gap."""


class LoadSaved(Request):
    """Answers with a saved entry's kind, and what a client needs to make it again."""

    name: str


class AwaitSaved(Request):
    name: str


class Unsave(Request):
    name: str


class Attach(Request):
    """Makes a client of a monitor. Answers with a `protocol.named.Greeting`."""

    lease: float | None
    process: str
    """What to call the script in a message."""


class Deposit(Request):
    """Leaves a snapshot for workers to fetch when this client has gone. Answers with the parts still missing."""

    needs: list[tuple[int, list[int]]]
    """The number of each part, with the numbers of those that it refers to. The first is the snapshot itself."""
    parts: list[tuple[int, Payload]]


class TakenOver(Request):
    """Tells a runner that a successor has taken over, and that nothing that it has asked so far will be answered."""

    generation: int


class CaughtUp(Request):
    """The runner's reply to `TakenOver`. What it sends from here on is meant for the successor."""

    generation: int
