"""Arranging transfers: a ticket for each, an offer from its holder, and what its end says about the network."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.coordinator.transfers.chain import Chain, Member
from workers.coordinator.transfers.reach import Place, Reach
from workers.coordinator.values import Shared
from workers.errors import WorkerLost
from workers.net import tls
from workers.protocol import requests
from workers.protocol.relaying import PickledError
from workers.protocol.transfers import STALL_SECONDS, Ending, Source

_ANSWERS_WITHIN = STALL_SECONDS / 2
"""A runner that takes longer is gone, or its call holds the GIL."""


class _Transfer(NamedTuple):
    reader: Peer
    holder: Peer
    offer: asyncio.Future[Any]
    ended: Callable[[Ending], None]


class Broker:
    def __init__(self, io: IoLoop, is_remote: Callable[[Peer], bool]) -> None:
        """Only remote workers take part. For the others, the way through the coordinator is as short."""
        self._io, self.is_remote = io, is_remote
        self._reach = Reach()
        self._transfers: dict[str, _Transfer] = {}
        self._chains: weakref.WeakKeyDictionary[Shared, Chain] = weakref.WeakKeyDictionary()
        self._credentials: asyncio.Future[tls.Credentials] | None = None

    async def kept(self, key: int, reader: Peer, holder: Peer) -> tuple[str, Any]:
        """Gives ("value", payload), or ("offered", (source, sizes, refs))."""
        if not self._may_reach(reader, holder):
            return "value", await holder.ask(requests.Give(key))
        ticket, (addresses, sizes, payload) = await self._arrange(requests.OfferKept, key, reader, holder)
        return ("offered", (Source(ticket, addresses), sizes, payload)) if addresses else ("value", payload)

    async def next_source(self, shared: Shared, reader: Peer) -> Source | None:
        """None for the coordinator."""
        if not self.is_remote(reader):
            return None
        chain = self._chains.setdefault(shared, Chain())
        member = chain.members.setdefault(reader, Member(reader, _place(reader).group))

        def ended(ending: Ending) -> None:
            if ending in (Ending.UNREACHED, Ending.BROKEN) and member.source is not None:
                member.failed_it.add(member.source.peer)
                member.source.is_suspect |= ending is Ending.BROKEN
            member.source = None

        while source := chain.choose_source(member, lambda one: _is_here(one) and self._may_reach(reader, one)):
            try:
                async with asyncio.timeout(_ANSWERS_WITHIN):
                    ticket, (addresses, *_) = await self._arrange(
                        requests.OfferShared, shared.key, reader, source.peer, ended
                    )
            except TimeoutError:
                member.failed_it.add(source.peer)
            except (WorkerLost, PickledError):
                pass
            else:
                if addresses and chain.members.get(source.peer) is source:  # or it has begun again, behind this one
                    return Source(ticket, addresses)
                self.end(ticket, Ending.UNWANTED)
            source.is_suspect = True
        return None

    def note_copy(self, shared: Shared, peer: Peer, is_whole: bool) -> None:
        if (chain := self._chains.get(shared)) is not None and peer in chain.members:
            chain.members[peer].is_whole = is_whole
            if not is_whole:
                del chain.members[peer]

    def end(self, ticket: str, ending: Ending) -> None:
        if (transfer := self._transfers.pop(ticket, None)) is not None:
            transfer.ended(ending)
            self._io.spawn(self._withdraw(ticket, transfer, ending))

    def runner_went(self, peer: Peer) -> None:
        for ticket in [ticket for ticket, transfer in self._transfers.items() if transfer.reader is peer]:
            self.end(ticket, Ending.UNWANTED)

    def _may_reach(self, reader: Peer, holder: Peer) -> bool:
        are_remote = self.is_remote(reader) and self.is_remote(holder)
        return are_remote and not self._reach.is_barred(_place(reader), _place(holder))

    async def _arrange(
        self,
        kind: Callable[[int, Any], requests.Request],
        key: int,
        reader: Peer,
        holder: Peer,
        ended: Callable[[Ending], None] = lambda ending: None,
    ) -> tuple[str, Any]:
        """Gives the ticket, and the holder's answer, which begins with its addresses if it has made an offer."""
        # Workers cannot make a certificate, as they need not have `cryptography`. This one is not the driver's own.
        self._credentials = self._credentials or self._io.blocking(tls.make_credentials)
        credentials, ticket = await asyncio.shield(self._credentials), os.urandom(32).hex()
        offer = holder.ask(kind(key, (ticket, credentials, _place(reader).host == _place(holder).host)))
        self._transfers[ticket] = _Transfer(reader, holder, offer, ended)
        try:
            answer = await asyncio.shield(offer)
        except BaseException:
            self.end(ticket, Ending.UNWANTED)
            raise
        if not answer[0]:
            self._transfers.pop(ticket, None)
        return ticket, answer

    async def _withdraw(self, ticket: str, transfer: _Transfer, ending: Ending) -> None:
        places = _place(transfer.reader), _place(transfer.holder)
        if ending is Ending.WHOLE:
            self._reach.note(*places, reached=True)
        with contextlib.suppress(WorkerLost, PickledError, TimeoutError):
            await transfer.offer
            async with asyncio.timeout(_ANSWERS_WITHIN):
                await transfer.holder.ask(requests.EndOffer(ticket))
            if ending is Ending.UNREACHED:  # and the holder is well, so it was the network
                self._reach.note(*places, reached=False)


def _is_here(peer: Peer) -> bool:
    return peer.worker is not None and not peer.worker.queue.is_away


def _place(peer: Peer) -> Place:
    assert peer.worker is not None
    return Place(peer.worker.host, peer.worker.order.group)
