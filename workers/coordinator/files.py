"""Files on their way: from whom a worker takes an input, and to whom an output goes. Only pieces pass through here."""

import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from workers.coordinator.links import WorkerLink
from workers.coordinator.peers import Owners, Peer
from workers.coordinator.values import HeldValue
from workers.errors import WorkerLost
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID
from workers.protocol.parcel import Parcel

Reader = Callable[[Peer, int, int], Awaitable[Parcel]]
"""Gives a stream's bytes from one position to another, for this asker."""


class HeldFiles(HeldValue):
    """A file or a folder, as a stream."""

    def __init__(self, client: object, read: Reader) -> None:
        super().__init__(client, lambda key, users: None)
        self.read = read


class FileStore(Protocol):
    """A named cluster's store of files. See `workers.named.work.files`."""

    def reader_of(self, id: str) -> Reader | None: ...
    async def keep(self, name: str, request: requests.Deliver, sender: Peer) -> list[Any]: ...


class FileExchange:
    store: FileStore | None = None

    def __init__(self, links: Mapping[int, WorkerLink], driver: Peer) -> None:
        self._links, self._driver = links, driver
        self._inputs: weakref.WeakValueDictionary[str, HeldFiles] = weakref.WeakValueDictionary()

    def open(self, id: str, holder: int) -> HeldFiles:
        """The value for an input's contents. All who want them get the same one, to take it from each other."""
        read = (self.store and self.store.reader_of(id)) or self._reader_at(holder, id)
        files = self._inputs.setdefault(id, HeldFiles(self._driver.client, read))
        files.read = read  # an earlier holder may have gone
        return files

    def deliver(self, sender: Peer, request: requests.Deliver) -> Awaitable[Any]:
        def source_of(token: str) -> HeldFiles:
            return HeldFiles(self._driver.client, self._reader_at(sender.id, token))

        request = requests.Deliver([(one, source or source_of(one[0])) for one, source in request.outputs])
        call = sender.asking_call
        for link in self._links.values():
            if call in link.peer.calls.values():
                return link.peer.ask(request)
        if call and isinstance(call.caller, Owners) and call.caller.name and self.store is not None:
            return self.store.keep(call.caller.name, request, sender)
        return self._driver.ask_for(sender, request)

    def _reader_at(self, holder: int, key: str) -> Reader:
        def read(asker: Peer, start: int, end: int) -> Awaitable[Parcel]:
            if holder == DRIVER_ID:
                return self._driver.ask_for(asker, requests.ReadFiles(key, start, end))
            if holder not in self._links:
                raise WorkerLost(f"Worker {holder}, which had these files, has gone.")
            return self._links[holder].peer.ask(requests.ReadFiles(key, start, end))

        return read
