"""Taking a map's results from an earlier run."""

import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from workers.execution.items import Span

_SECONDS_AT_ONCE = 0.01
_MOST_AT_ONCE = 4096


class Memory(Protocol):
    """Results that outlive the map."""

    def recall(self, indices: Sequence[int], items: Sequence[Any]) -> dict[int, Any]: ...
    def record(self, indices: Sequence[int], values: Sequence[Any]) -> None: ...


class Finished(NamedTuple):
    """Items that are done. `indices` has no gaps. With a reducer there is one value for them all."""

    indices: range
    values: Sequence[Any]
    error: Exception | None = None
    """Set for one item that failed for good."""
    size: int = 0
    """About how many bytes the values took to send."""
    is_recalled: bool = False


class Recall:
    """Batches are sized by what workers measure, and no worker sees a recorded item. So this has a size of its own."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.size = 1

    def split(self, span: Span) -> tuple[list[Finished], Span]:
        """The items that are known, and the rest."""
        began = time.monotonic()
        known = self.memory.recall(*span)
        quick = 2 * len(known) >= len(span.items) and time.monotonic() < began + _SECONDS_AT_ONCE
        self.size = min(2 * self.size, _MOST_AT_ONCE) if quick else max(self.size // 2, 1)
        if not known:
            return [], span
        if len(known) == len(span.items):
            return in_runs(span.indices, list(known.values()), is_recalled=True), Span((), ())
        rest = [pair for pair in zip(*span, strict=True) if pair[0] not in known]
        finished = in_runs(list(known), list(known.values()), is_recalled=True)
        return finished, Span([index for index, _ in rest], [item for _, item in rest])


def in_runs(
    indices: Sequence[int], values: Sequence[Any], size: int = 0, *, is_recalled: bool = False
) -> list[Finished]:
    """One for each stretch of `indices` that has no gap. `size` is that of one value."""
    if isinstance(indices, range):
        return [Finished(indices, values, None, size * len(indices), is_recalled)]
    starts = [at for at, index in enumerate(indices) if not at or index != indices[at - 1] + 1]
    return [
        Finished(
            range(indices[start], indices[end - 1] + 1), values[start:end], None, size * (end - start), is_recalled
        )
        for start, end in itertools.pairwise([*starts, len(indices)])
    ]
