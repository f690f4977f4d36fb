"""A map's items, drawn from the user's iterables only as they are needed, and as they come back."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from workers.maps.engine import Span
from workers.serialize.clones import as_drawn, holds_its_items
from workers.serialize.sizes import rough_size

_SLOW_SOURCE = 0.005
_MOST_FORESEEN, _BYTES_FORESEEN, _SECONDS_FORESEEN = 1_000_000, 256 << 20, 2.0


class Finished(NamedTuple):
    """Items that are done. `indices` has no gaps. With a reducer there is one value for them all."""

    indices: range
    values: Sequence[Any]
    error: Exception | None = None
    """The error, if this is one item that failed for good."""
    size: int = 0
    """About how many bytes the values took to send."""
    is_recalled: bool = False


def in_runs(
    indices: Sequence[int], values: Sequence[Any], size: int = 0, *, is_recalled: bool = False
) -> list[Finished]:
    """A `Finished` for each stretch of `indices` that has no gap. `size` is that of one value."""
    if isinstance(indices, range):
        return [Finished(indices, values, None, size * len(indices), is_recalled)]
    starts = [at for at, index in enumerate(indices) if not at or index != indices[at - 1] + 1]
    return [
        Finished(
            range(indices[start], indices[end - 1] + 1), values[start:end], None, size * (end - start), is_recalled
        )
        for start, end in itertools.pairwise([*starts, len(indices)])
    ]


class Feed:
    def __init__(self, iterables: tuple[Iterable[Any], ...]) -> None:
        self.star = len(iterables) > 1
        self.total = _shortest(iterables)
        self.drawn = 0
        self.exhausted = False
        self.error: Exception | None = None
        """What the iterable itself raised, after `drawn` items."""
        # Slicing is quicker than iterating. A slice of a range is a range, which costs nothing to make or to send.
        self._sliced: Any = iterables[0] if type(iterables[0]) in (range, list) and not self.star else None
        self.is_at_hand = self.total is not None and all(map(holds_its_items, iterables))
        sources = list(map(as_drawn, iterables))
        self._items = zip(*sources, strict=False) if self.star else sources[0]

    @property
    def is_vast(self) -> bool:
        """Whether it has too many items to look at beforehand."""
        return (self.total or 0) > _MOST_FORESEEN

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

    def foresee(self, *, is_lazy: bool) -> Sequence[Any] | None:
        """All the items, before any is drawn. None if they are too many, too large or too slow to come."""
        most = _MOST_FORESEEN if is_lazy or self.total is None else math.inf
        if (self.total or 0) > most or (is_lazy and self._sliced is None):
            return None
        if self._sliced is None:
            items: list[Any] = []
            room, deadline = _BYTES_FORESEEN, time.monotonic() + _SECONDS_FORESEEN
            while not self.exhausted:
                if not self.is_at_hand and (len(items) > most or room < 0 or time.monotonic() > deadline):
                    self._items = itertools.chain(iter(items), self._items)
                    return None
                items += (more := self._pull(min(len(items) + 1, 4096)))
                room -= rough_size(more)
            self._sliced, self.total, self.exhausted = items, len(items), False
        return self._sliced  # type: ignore[no-any-return]

    def everything(self, most: int, what: str) -> Sequence[Any]:
        """All the items. Raises ValueError if there are more than `most`, and whatever the iterables raise."""
        items: Any = self._sliced if type(self._sliced) is range else []
        while not self.exhausted:
            if max(self.total or 0, len(items)) > most:
                raise ValueError(f"{what} takes all its items at once, and at most {most:,}.")
            if items is self._sliced:
                break
            items += self.draw(1 << 16).items
        if self.error is not None:
            raise self.error
        return items  # type: ignore[no-any-return]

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
