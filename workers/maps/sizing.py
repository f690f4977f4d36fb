"""How many items go in a batch, and how many batches are out at once.

In a small pool a batch aims at `protocol.calls.BATCH_SECONDS`, by which the coordinator also decides how many calls to
send ahead. In a large pool it is longer: see `_ROUNDS_PER_BATCH`.
"""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any

from workers.protocol.calls import SHORTEST_WORTHWHILE, Target

MAX_BATCH = 1 << 15
_MAX_BATCH_BYTES = 1 << 20
_GROWTH = 16
_CAPACITY_AGE, _CAPACITY_AGE_PER_WORKER = 0.1, 0.0002
"""Seconds until the pool's capacity is asked for again.

The coordinator looks at every worker to answer, so a large pool is asked less often.
"""
_COST_OF_A_BATCH = 0.0003
"""About how many seconds the driver spends on a batch. A *round* is the time to give every worker one."""
_ROUNDS_PER_BATCH = 4
"""How many rounds a batch lasts in a large pool, so that a worker seldom finds the driver busy with others."""
_FIRST_BATCHES = 256
"""How many batches go out at once at the start. More follow at the driver's pace, in case the items are long."""
_WORKERS_PER_SAMPLE = 16
"""An item's time is averaged over one batch for this many workers, as a large pool has many batches under way."""
_LONGEST_EVEN_SHARE = 0.1
_STEADY = 1.5
"""The largest ratio between two batches' times per item at which the items count as alike."""
_MOST_REMEMBERED = 256
_UNKNOWN = 1, math.inf, 0.0, False


class Sizer:
    """Sizes batches by time: long enough that their cost is lost in the work, short enough to keep workers level.

    It can afford to guess high, because a supervisor hands back the rest of a batch that overruns. So a map
    starts with the size that the last one of its function reached.
    """

    def __init__(
        self,
        capacity: Callable[[], tuple[int, float]],
        learnt: dict[Hashable, Any],
        target: Target,
        fixed: int | None,
        kind: Hashable,
    ) -> None:
        """`capacity` gives the number of workers and the best length of a batch. `learnt` is shared between maps."""
        self._capacity, self._learnt, self._target, self._fixed, self._kind = capacity, learnt, target, fixed, kind
        self.workers: int
        self._size: int
        self._asked_at, self.workers, self._seconds = learnt.get(("pool", target), (-math.inf, 1, 0.0))
        self._size, self._per_item, self._bytes_per_item, self._was_steady = learnt.get(kind, _UNKNOWN)
        self._even_share, self._began = 0, time.monotonic()
        self._is_growing = self._per_item == math.inf
        self._recent_items = self._recent_seconds = 0.0
        """The items and seconds of the batches that have come back. Earlier ones count for less and less."""
        self._whole_share: float = MAX_BATCH
        self._quickest, self._slowest = math.inf, 0.0

    def refresh(self) -> None:
        if time.monotonic() - self._asked_at > max(_CAPACITY_AGE, _CAPACITY_AGE_PER_WORKER * self.workers):
            workers, seconds = self._capacity()
            self.workers, self._asked_at = max(workers, 1), time.monotonic()
            self._seconds = max(seconds, _ROUNDS_PER_BATCH * self._round)
            self._learnt["pool", self._target] = self._asked_at, self.workers, self._seconds

    def begin(self, total: int | None) -> None:
        """Begin a map. A short one whose items were all alike last time is dealt out in one even batch per worker."""
        self.refresh()
        self._began = time.monotonic()
        self._whole_share = total / self.workers if total else MAX_BATCH
        if total and self._per_item < math.inf and self._fixed is None:
            share = math.ceil(total / self.workers)
            is_light = share * self._bytes_per_item <= _MAX_BATCH_BYTES and share <= MAX_BATCH
            if share <= self._size or (self._was_steady and is_light and share * self._per_item <= _LONGEST_EVEN_SHARE):
                self._even_share = max(share, min(self._size, int(SHORTEST_WORTHWHILE / self._per_item)))

    def planned(self, items: int) -> float:
        """How long a batch may take before the rest of it is handed back. 0 for the usual time."""
        return max(_STEADY * items * self._per_item if self._even_share else 0.0, 2 * _ROUNDS_PER_BATCH * self._round)

    @property
    def _round(self) -> float:
        return self.workers * _COST_OF_A_BATCH

    def end(self) -> None:
        if len(self._learnt) > _MOST_REMEMBERED:
            self._learnt.clear()
        if self._fixed is None:
            is_steady = 0 < self._slowest <= _STEADY * self._quickest
            self._learnt[self._kind] = self._size, self._per_item, self._bytes_per_item, is_steady

    @property
    def window(self) -> int:
        """How many batches may be out: for each worker, one that runs and two that are on their way there or back."""
        if self._fixed is not None or not self._is_growing:
            return 3 * self.workers
        # The first batches are too short, and a large pool would lose whole rounds to them.
        return min(3 * self.workers, _FIRST_BATCHES + int((time.monotonic() - self._began) / _COST_OF_A_BATCH))

    def size(self, remaining: int | None = None) -> int:
        if self._fixed is not None:
            return self._fixed
        if remaining is None:
            return self._size
        if self._even_share:
            return self._even_share
        # Towards the end, smaller batches let all workers finish together. Each step down costs a round, so a large
        # pool takes fewer of them, and none to batches that would end before the driver has been round.
        each, in_a_round = remaining / self.workers, self._round / self._per_item
        for_the_driver = max(min(each, _ROUNDS_PER_BATCH * in_a_round), min(in_a_round, self._whole_share))
        fewest = max(SHORTEST_WORTHWHILE / self._per_item, for_the_driver)
        return min(self._size, max(math.ceil(each / 2), int(fewest), 1))

    def measured(self, items: int, seconds: float, size_in_bytes: int) -> None:
        if items:
            kept = max(0.0, 1 - _WORKERS_PER_SAMPLE / self.workers)
            self._recent_items = kept * self._recent_items + items
            self._recent_seconds = kept * self._recent_seconds + max(seconds, 1e-7)
            self._per_item, own = self._recent_seconds / self._recent_items, max(seconds, 1e-7) / items
            self._bytes_per_item = size_in_bytes / items
            self._quickest, self._slowest = min(self._quickest, own), max(self._slowest, own)
            fitting = min(self._seconds / self._per_item, _MAX_BATCH_BYTES * items / (size_in_bytes + 1), MAX_BATCH)
            # A small batch is mostly overhead, so it is no reason to shrink unless it was really slow.
            fitting = max(fitting, self._size) if seconds < self._seconds / 8 and size_in_bytes < 4096 else fitting
            self._size = max(1, int(min(fitting, max(_GROWTH * self._recent_items, self._size))))
            self._is_growing &= self._size < int(fitting)

    def overran(self) -> None:
        self._size, self._even_share, self._slowest = 1, 0, math.inf
        self._recent_items = self._recent_seconds = 0.0
