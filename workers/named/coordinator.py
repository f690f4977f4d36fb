"""The coordinator with named maps and `cluster.saved` added. An ordinary cluster has them too, until it ends."""

import asyncio
import functools
from importlib import import_module
from typing import TYPE_CHECKING, Any

from workers.coordinator.coordinator import Coordinator
from workers.coordinator.peers import Peer
from workers.protocol import requests

if TYPE_CHECKING:
    from workers.named.work.entries import NamedWork


class NamedCoordinator(Coordinator):
    @functools.cached_property
    def named_work(self) -> "NamedWork":
        from workers.named.work.entries import NamedWork  # most clusters have none

        core, driver, folder = self._core, self._driver, self._settings.folder
        parts = core.placement, core.membership.interrupt, core.generation
        return NamedWork(self._io, *parts, folder, self.services, driver.tell, functools.partial(self.serve, driver))

    def _answer(self, peer: Peer, request: requests.Request) -> Any:
        if type(request) in requests.ABOUT_NAMED_WORK:
            return self.named_work.answer(peer, request)
        if type(request) is requests.CheckFiles:
            return self._io.blocking(import_module("workers.evidence.files").changes_where_seen, request.facts)
        return super()._answer(peer, request)

    async def _close_extensions(self) -> None:
        if "named_work" in vars(self):
            await asyncio.sleep(0)  # it hears of its failed batches
            self.named_work.close()
