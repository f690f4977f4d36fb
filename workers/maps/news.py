"""What a map tells the coordinator, which opens no payload: how far it is, and which items failed."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

from workers.client.base import Client
from workers.client.packing import shown_name
from workers.errors import WorkerLost
from workers.observe.text import describe_call
from workers.protocol import requests

_INTERVAL = 0.5
"""Seconds between reports of progress. A map that is shorter, and in which all goes well, says nothing."""
_keys = itertools.count(int.from_bytes(os.urandom(3)) << 24 | 1)
"""The source of maps' keys. It starts at random, as clients on many machines share one coordinator."""


class MapNews:
    def __init__(self, client: Client, f: object, total: int | None) -> None:
        self._client, self._total = client, total
        self.name, self._key = shown_name(f), next(_keys) ^ client.my_id << 48
        self.given_up = self._ran = self._unrun = 0
        self._worker: int | None = None
        self._began = self._told_at = time.monotonic()

    def items(self, indices: Sequence[int]) -> tuple[int, int | Sequence[int]]:
        """The `items` of a batch's spec: the map's key, and the indices, or only the first if they have no gap."""
        return self._key, indices[0] if _are_consecutive(indices) else list(indices)

    def answered(self, worker: int | None, ran: int, sent: int) -> None:
        self._worker, self._ran, self._unrun = worker, self._ran + ran, self._unrun + sent - ran

    def item_failed(self, index: int, error: Exception, lost: float) -> None:
        text = "" if type(error) is WorkerLost else _headline(error)  # the coordinator has seen a death for itself
        self._client.tell(requests.ItemFailed(self.name, index, self._worker, text, lost))

    def notable(self, index: int, args: Sequence[Any], seconds: float = 0.0, error: Exception | None = None) -> None:
        self.given_up += error is not None
        call, text = describe_call(self.name, args), "" if error is None else _headline(error)
        self._client.tell(requests.NotableItem(self.name, index, call, seconds, text))

    def update(self, done: int) -> None:
        if time.monotonic() > self._told_at + _INTERVAL:
            self._tell(done, has_ended=False)

    def end(self, done: int) -> None:
        if self._unrun or self._told_at > self._began:
            self._tell(done, has_ended=True)

    def _tell(self, done: int, *, has_ended: bool) -> None:
        self._told_at, unrun, self._unrun = time.monotonic(), self._unrun, 0
        rate = self._ran / max(self._told_at - self._began, 1e-6)
        progress = done, self.given_up, self._total, rate
        self._client.tell(requests.MapProgress(self._key, self.name, *progress, unrun, has_ended))


def _headline(error: Exception) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:1000].encode(errors="backslashreplace").decode()
    except Exception:  # from the user's own `__str__`
        return type(error).__name__


def _are_consecutive(indices: Sequence[int]) -> bool:
    return type(indices) is range or list(indices) == list(range(indices[0], indices[0] + len(indices)))
