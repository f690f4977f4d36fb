"""Requests about handles and channels, and about transfers of their values."""

from typing import Any

from workers.protocol.calls import CallSpec
from workers.protocol.parcel import Payload, Ref
from workers.protocol.requests.base import Request


class Release(Request):
    key: int
    received: int
    sent: int


class Dropped(Request):
    """The driver's own handle is gone, so its copies among a worker's globals are stale."""

    ref: Ref


class Share(Request):
    payload: Payload


class Fetch(Request):
    ref: Ref


class Locate(Request):
    """Asks where a shared value is.

    Answers with None, None and the payload, or for a large one with this host's copy or None, and its `outline`.
    """

    ref: Ref


class NoteCopy(Request):
    ref: Ref
    location: Any
    is_whole: bool


class NextSource(Request):
    """Answers with a `transfers.Source` for this shared value, or with None if it is to come from the coordinator."""

    ref: Ref


class FetchPiece(Request):
    ref: Ref
    start: int
    end: int


class TransferEnded(Request):
    ticket: str
    ending: int


class Keep(Request):
    pass


class MakeKept(Request):
    """Submits the call that makes a kept value. Answers whether the asker is to run it itself."""

    ref: Ref
    spec: CallSpec


class SettleKept(Request):
    ref: Ref
    outcome: int
    payload: Payload


class ReadsOfKept(Request):
    """Adds to the files that the value's traced call has read. Answers, as `Call.has_read` takes them, with all."""

    ref: Ref
    reads: Any


class FetchKept(Request):
    ref: Ref
    on_main_thread: bool
    within: int | None


class OpenChannel(Request):
    capacity: int


class Put(Request):
    ref: Ref
    item: Payload
    timeout: float | None
    on_main_thread: bool
    within: int | None


class Take(Request):
    ref: Ref
    remove: bool
    timeout: float | None
    on_main_thread: bool
    within: int | None


class Restore(Request):
    ref: Ref
    item: Payload


class CloseChannel(Request):
    ref: Ref


class OfferChannelLine(Request):
    """A runner asks for a direct line for channels. Answers with what it needs to dial, or None if it gets none."""


class AcceptChannelLine(Request):
    """Says that the runner has dialled its channel line. Answers whether the line is open."""


class Give(Request):
    key: int


class OfferShared(Request):
    """Asks a runner to offer a shared value to a reader.

    The terms are a ticket, TLS credentials, and whether the reader is on the same host.
    """

    key: int
    terms: tuple[str, Any, bool]


class OfferKept(Request):
    """Like `OfferShared`, for a kept value. A small value comes in the answer."""

    key: int
    terms: tuple[str, Any, bool]


class EndOffer(Request):
    ticket: str


class MayUse(Request):
    """Answers whether the client holds one of these channels, whether it has one thread, and whether that waits."""

    keys: list[int]


class BlockerOf(Request):
    """Asks about a kept value whose call waits for futures. Answers with the key of a call that it needs, or None."""

    key: int


class HoldState(Request):
    """Tells the driver to keep the state with this number until `key` is forgotten."""

    key: int
    number: int


class Forget(Request):
    key: int
