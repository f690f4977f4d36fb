"""Who takes a large value from whom. The bytes themselves go from host to host."""

import asyncio
import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from managers import certificates
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.coordinator.values import HeldValue
from workers.errors import WorkerLost
from workers.net import tls
from workers.protocol import requests
from workers.protocol.relaying import PickledError
from workers.protocol.transfers import STALL_SECONDS, TransferEnding, TransferSource

# Which hosts cannot reach each other. A few failures speak for a whole group, or each host would try every other.


class HostInGroup(NamedTuple):
    host: str
    group: str


_Pair = tuple[tuple[str, str], tuple[str, str]]


class Reachability:
    def __init__(self) -> None:
        self._failures: Counter[_Pair] = Counter()
        self._proven: set[_Pair] = set()

    def note(self, reader: HostInGroup, holder: HostInGroup, reached: bool) -> None:
        pairs = _pairs(reader, holder)
        if reached:
            self._proven.update(pairs)
        elif not self._failures[exact := next(iter(pairs))] or exact in self._proven:
            self._proven.discard(exact)
            self._failures.update(pairs.keys())

    def is_barred(self, reader: HostInGroup, holder: HostInGroup) -> bool:
        pairs = _pairs(reader, holder).items()
        return any(self._failures[pair] >= enough and pair not in self._proven for pair, enough in pairs)


def _pairs(reader: HostInGroup, holder: HostInGroup) -> dict[_Pair, int]:
    """The pairs that cover this route, each with the failures that bar it if it has never worked.

    One walled-in host must not bar its whole group.
    """
    from_host, to_host = ("host", reader.host), ("host", holder.host)
    if from_host == to_host:  # that needs no network, and says nothing about it
        return {(from_host, to_host): 1}
    from_group, to_group = ("group", reader.group), ("group", holder.group)
    return {(from_host, to_host): 1, (from_host, to_group): 2, (from_group, to_host): 2, (from_group, to_group): 5}


# The runners that have a shared value for their hosts, or are receiving it, and from whom each takes it.
# Each passes the bytes on as they arrive, and a newcomer goes to one that serves nobody. So the hosts form a chain,
# every link carries the value once, and the last has it hardly later than the first.

_MOST_FAILURES = 2
"""After this many sources have failed it, a runner takes the rest from the coordinator."""


@dataclass(eq=False)
class ChainMember:
    peer: Peer
    group: str
    source: "ChainMember | None" = None
    is_whole: bool = False
    is_suspect: bool = False
    """Whether the runner has let a reader down, and so is not asked again."""
    failed_it: set[Peer] = field(default_factory=set)


class Chain:
    def __init__(self) -> None:
        self.members: dict[Peer, ChainMember] = {}
        """The runners, in the order in which they came."""

    def choose_source(self, reader: ChainMember, may_reach: Callable[[Peer], bool]) -> ChainMember | None:
        """The reader's source, or None for the coordinator. A later member must be whole: `reader` may feed it."""
        self.members = {peer: member for peer, member in self.members.items() if not peer.is_gone}
        reader.source, candidates, came_before = None, [], True
        for member in self.members.values():
            if member is reader:
                came_before = False
            elif (came_before or member.is_whole) and not member.is_suspect and may_reach(member.peer):
                candidates.append(member)
        candidates = [member for member in candidates if member.peer not in reader.failed_it]
        if candidates and len(reader.failed_it) < _MOST_FAILURES:
            load = Counter(member.source for member in self.members.values() if not member.is_suspect)
            reader.source = min(candidates, key=lambda one: (one.group != reader.group, load[one], not one.is_whole))
        return reader.source


# Arranging transfers: a ticket for each, an offer from its holder, and what its end says about the network.

_ANSWERS_WITHIN = STALL_SECONDS / 2
"""Seconds for a runner to answer. One that takes longer is gone, or its call holds the GIL."""


class _Transfer(NamedTuple):
    reader: Peer
    holder: Peer
    offer: asyncio.Future[Any]
    ended: Callable[[TransferEnding], None]


class Broker:
    def __init__(self, io: IoLoop, is_remote: Callable[[Peer], bool]) -> None:
        """Only remote workers take part. For the others, the way through the coordinator is as short."""
        self._io, self.is_remote = io, is_remote
        self._reach = Reachability()
        self._transfers: dict[str, _Transfer] = {}
        self._chains: weakref.WeakKeyDictionary[HeldValue, Chain] = weakref.WeakKeyDictionary()
        self._credentials: asyncio.Future[tls.Credentials] | None = None

    async def kept(self, key: int, reader: Peer, holder: Peer) -> tuple[str, Any]:
        """Get a kept value to a reader. Gives ("value", payload), or ("offered", (source, sizes, refs))."""
        if not self._may_reach(reader, holder):
            return "value", await holder.ask(requests.Give(key))
        ticket, (addresses, sizes, payload) = await self._arrange(requests.OfferKept, key, reader, holder)
        return ("offered", (TransferSource(ticket, addresses), sizes, payload)) if addresses else ("value", payload)

    async def next_source(self, shared: HeldValue, reader: Peer) -> TransferSource | None:
        """The runner from which the reader is to take the value, or None for the coordinator."""
        if not self.is_remote(reader):
            return None
        chain = self._chains.setdefault(shared, Chain())
        member = chain.members.setdefault(reader, ChainMember(reader, _place(reader).group))

        def ended(ending: TransferEnding) -> None:
            if ending in (TransferEnding.UNREACHED, TransferEnding.BROKEN) and member.source is not None:
                member.failed_it.add(member.source.peer)
                member.source.is_suspect |= ending is TransferEnding.BROKEN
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
                    return TransferSource(ticket, addresses)
                self.end(ticket, TransferEnding.UNWANTED)
            source.is_suspect = True
        return None

    def note_copy(self, shared: HeldValue, peer: Peer, is_whole: bool) -> None:
        if (chain := self._chains.get(shared)) is not None and peer in chain.members:
            chain.members[peer].is_whole = is_whole
            if not is_whole:
                del chain.members[peer]

    def end(self, ticket: str, ending: TransferEnding) -> None:
        if (transfer := self._transfers.pop(ticket, None)) is not None:
            transfer.ended(ending)
            self._io.spawn(self._withdraw(ticket, transfer, ending))

    def runner_went(self, peer: Peer) -> None:
        for ticket in [ticket for ticket, transfer in self._transfers.items() if transfer.reader is peer]:
            self.end(ticket, TransferEnding.UNWANTED)

    def _may_reach(self, reader: Peer, holder: Peer) -> bool:
        are_remote = self.is_remote(reader) and self.is_remote(holder)
        return are_remote and not self._reach.is_barred(_place(reader), _place(holder))

    async def _arrange(
        self,
        kind: Callable[[int, Any], requests.Request],
        key: int,
        reader: Peer,
        holder: Peer,
        ended: Callable[[TransferEnding], None] = lambda ending: None,
    ) -> tuple[str, Any]:
        """Ask the holder for an offer. Gives the ticket, and the answer, which has its addresses first if it offers."""
        # Workers cannot make a certificate, as they need not have `cryptography`. This one is not the driver's own.
        self._credentials = self._credentials or self._io.blocking(certificates.make)
        credentials, ticket = await asyncio.shield(self._credentials), os.urandom(32).hex()
        offer = holder.ask(kind(key, (ticket, credentials, _place(reader).host == _place(holder).host)))
        self._transfers[ticket] = _Transfer(reader, holder, offer, ended)
        try:
            answer = await asyncio.shield(offer)
        except BaseException:
            self.end(ticket, TransferEnding.UNWANTED)
            raise
        if not answer[0]:
            self._transfers.pop(ticket, None)
        return ticket, answer

    async def _withdraw(self, ticket: str, transfer: _Transfer, ending: TransferEnding) -> None:
        places = _place(transfer.reader), _place(transfer.holder)
        if ending is TransferEnding.WHOLE:
            self._reach.note(*places, reached=True)
        with contextlib.suppress(WorkerLost, PickledError, TimeoutError):
            await transfer.offer
            async with asyncio.timeout(_ANSWERS_WITHIN):
                await transfer.holder.ask(requests.EndOffer(ticket))
            if ending is TransferEnding.UNREACHED:  # and the holder is well, so it was the network
                self._reach.note(*places, reached=False)


def _is_here(peer: Peer) -> bool:
    return peer.worker is not None and not peer.worker.queue.is_away


def _place(peer: Peer) -> HostInGroup:
    assert peer.worker is not None
    return HostInGroup(peer.worker.host, peer.worker.order.group)
