"""A map's items, drawn from the user's iterables only as they are needed."""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any

from workers.execution.items import Span
from workers.serialize.clones import as_drawn

_SLOW_SOURCE = 0.005


class Feed:
    def __init__(self, iterables: tuple[Iterable[Any], ...]) -> None:
        if not iterables:
            raise TypeError("A map needs at least one iterable after the function.")
        self.star = len(iterables) > 1
        self.total = _shortest(iterables)
        self.drawn = 0
        self.exhausted = False
        self.error: Exception | None = None
        """What the iterable itself raised, after `drawn` items."""
        # Slicing is quicker than iterating. A slice of a range is a range, which costs nothing to make or to send.
        self._sliced: Any = iterables[0] if type(iterables[0]) in (range, list) and not self.star else None
        sources = list(map(as_drawn, iterables))
        self._items = zip(*sources, strict=False) if self.star else sources[0]

    def draw(self, count: int) -> Span:
        """Up to `count` items; fewer if they are slow to come, so that those in hand need not wait."""
        items: Sequence[Any]
        if self._sliced is not None:
            items = self._sliced[self.drawn : self.drawn + count]
            self.exhausted = not self._sliced[self.drawn + count : self.drawn + count + 1]
        else:
            items = self._pull(count)
        self.drawn += len(items)
        return Span(range(self.drawn - len(items), self.drawn), items)

    def _pull(self, count: int) -> list[Any]:
        items: list[Any] = []
        give_up = time.monotonic() + _SLOW_SOURCE
        try:
            while len(items) < count and not self.exhausted and (not items or time.monotonic() < give_up):
                goal = count if self.total is not None else min(count, 2 * len(items) or 1)
                items.extend(itertools.islice(self._items, goal - len(items)))
                self.exhausted = len(items) < goal
        except Exception as error:
            self.error, self.exhausted = error, True
        return items


def _shortest(iterables: tuple[Any, ...]) -> int | None:
    try:
        return min(map(len, iterables))
    except (TypeError, OverflowError):  # some have a `__len__` that refuses, such as tqdm around a generator
        return None
