"""The driver's terminal, lent to one worker's debugger at a time."""

import asyncio
import time
import weakref
from typing import Any

from workers.coordinator.loop import Changes
from workers.coordinator.metering.meter import item_of
from workers.coordinator.peers import Peer
from workers.observe.stacks import call_text
from workers.protocol import requests
from workers.protocol.views import Sample

_PAUSE = 0.3
"""Between two turns: a map that has just failed stops its other items, which spares the user their prompts."""


class Debugging:
    def __init__(self, driver: Peer) -> None:
        self._driver = driver
        self._holder: Peer | None = None
        self._waiting: list[Peer] = []
        self._changes = Changes()
        self._left_at: weakref.WeakKeyDictionary[Peer, float] = weakref.WeakKeyDictionary()
        self._last_turn_ended = 0.0

    def involves(self, peer: Peer) -> bool:
        return peer is self._holder or peer in self._waiting

    def has_held_up(self, peer: Peer, since: float) -> bool:
        return self.involves(peer) or self._left_at.get(peer, 0.0) > since

    async def open(self, peer: Peer, why: str, sample: asyncio.Future[Any]) -> bool:
        """`sample` will say which item the worker is at."""
        if peer is self._holder:  # it has stepped onto another breakpoint
            return True
        self._waiting.append(peer)
        try:
            position = Sample(*await asyncio.shield(sample))
            await self._changes.until(
                lambda: peer not in self._waiting or (not self._holder and self._waiting[0] is peer)
            )
            await asyncio.sleep(self._last_turn_ended + _PAUSE - time.monotonic())
            if peer not in self._waiting:
                return False
            self._holder = peer
            assert peer.worker is not None
            call = peer.worker.queue.sent.get(position.ticket)
            what = call_text(call.spec.name, item_of(call.spec, position.item)) if call else "a thread"
            if not await self._driver.ask_for(peer, requests.OpenDebugger(f"{what} on worker {peer.id} {why}")):
                self._holder = None
            return peer is self._holder
        except BaseException:
            self.close(peer, "", has_quit=False)
            raise
        finally:
            if peer in self._waiting:
                self._waiting.remove(peer)
            self._changes.announce()

    def prompt(self, peer: Peer, text: str) -> asyncio.Future[Any] | None:
        return self._driver.ask_for(peer, requests.Prompt(text)) if peer is self._holder else None

    def close(self, peer: Peer, last_text: str, *, has_quit: bool) -> None:
        """Whoever quits does not want the prompts of those that wait either."""
        if peer is self._holder:
            self._holder = None
            self._last_turn_ended = self._left_at[peer] = time.monotonic()
            self._driver.tell(requests.CloseDebugger(last_text, has_quit))
            if has_quit:
                self._waiting.clear()
            self._changes.announce()

    def runner_went(self, peer: Peer) -> None:
        self.close(peer, "", has_quit=False)
