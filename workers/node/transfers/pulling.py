"""The reader's end: taking a value from another runner, or piece by piece from the coordinator."""

import contextlib
import socket
from collections import deque
from typing import Any

from workers.client.base import Client, Reply
from workers.node.transfers import wire
from workers.node.transfers.content import Content
from workers.once import Once
from workers.protocol import requests
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.protocol.transfers import Address, Ending, Source
from workers.threads import in_background

_CONNECT_SECONDS = 2.5
"""Enough for one lost packet. A firewall that drops them all costs this much, once."""
_PIECE_BYTES, _PIECES_AHEAD = 2 << 20, 4


def take_shared(client: Client, ref: Ref, content: Content) -> None:
    """From one source after another, each going on where the last stopped."""
    while not content.is_whole:
        if (source := client.ask(requests.NextSource(ref), lambda late: decline(client, late))) is None:
            _from_coordinator(client, ref, content)
        else:
            _from_runner(client, Source(*source), content)


def take_kept(client: Client, ref: Ref, source: Any, sizes: tuple[int, ...], refs: Parcel) -> Payload:
    _from_runner(client, Source(*source), content := Content.empty(sizes))
    if content.is_whole:
        return Parcel(content.parts, refs.refs)
    del content
    payload: Payload = client.ask(requests.Fetch(ref))
    return payload


def decline(client: Client, source: Any) -> None:
    if source is not None:
        client.tell(requests.TransferEnded(Source(*source).ticket, int(Ending.UNWANTED)))


def _from_coordinator(client: Client, ref: Ref, content: Content) -> None:
    """In pieces, so that the next host can have the first while the last are still to come."""
    asked: deque[Reply] = deque()
    starts = iter(range(content.filled, content.size, _PIECE_BYTES))
    while not content.is_whole:
        while len(asked) < _PIECES_AHEAD and (start := next(starts, None)) is not None:
            asked.append(Reply())
            client.send(asked[-1], requests.FetchPiece(ref, start, start + _PIECE_BYTES))
        for part in asked.popleft().result().parts:
            content.append(part)


def _from_runner(client: Client, source: Source, content: Content) -> None:
    ending, first = Ending.UNWANTED, Once()
    try:
        failed: list[Address] = []
        for address in source.addresses:
            in_background(_dial, source, address, first, failed)
        if (link := first.outcome()[0]) is None:
            ending = Ending.UNREACHED
        else:
            wire.receive(link, content)
            ending = Ending.WHOLE if content.is_whole else Ending.UNWANTED
    except wire.FAILURES:
        ending = Ending.BROKEN
    finally:
        if not first.settle() and (link := first.outcome()[0]) is not None:
            link.close()
        client.tell(requests.TransferEnded(source.ticket, int(ending)))


def _dial(source: Source, address: Address, first: Once, failed: list[Address]) -> None:
    """All addresses are tried at once. `first` gets the first link that is proved, or None once all have failed."""
    try:
        with contextlib.suppress(*wire.FAILURES), contextlib.ExitStack() as unless_chosen:
            sock = unless_chosen.enter_context(_connect(address))
            if not first.done() and first.settle(wire.greet(sock, source.ticket)):
                unless_chosen.pop_all()
    finally:
        failed.append(address)
        if len(failed) == len(source.addresses):
            first.settle()


def _connect(address: Address) -> socket.socket:
    if not isinstance(address, bytes):
        return socket.create_connection(address, _CONNECT_SECONDS)
    with socket.socket(getattr(socket, "AF_UNIX")) as sock:  # noqa: B009 - Windows lacks it, and offers none
        sock.settimeout(_CONNECT_SECONDS)
        sock.connect(address)
        return sock.dup()
