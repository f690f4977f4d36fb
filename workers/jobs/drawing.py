"""Drawing all the items of a detached map, within limits that an endless iterator soon reaches."""

import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from workers.jobs import processes
from workers.jobs.work import Arguments
from workers.node.system import family
from workers.observe.amounts import size
from workers.serialize.clones import as_drawn

_MOST_ITEMS = 10_000_000
_MOST_FROM_ITERATORS = 1_000_000
_MOST_MEMORY = 2 << 30
_LARGEST_DRAW = 256


def all_items(iterables: Sequence[Iterable[Any]]) -> list[Arguments]:
    """Raises ValueError if there are too many."""
    lengths = list(map(_length, iterables))
    rows = zip(*map(as_drawn, iterables), strict=False)
    if min(lengths) <= _MOST_ITEMS:
        most, memory, why = _MOST_ITEMS, math.inf, f"at most {_MOST_ITEMS:,}"
    elif math.inf not in lengths:
        raise _refusal(f"at most {_MOST_ITEMS:,}")
    else:
        # Storing the items takes twice their memory again, and a control group's limit kills without an error.
        most, memory = _MOST_FROM_ITERATORS, min(_MOST_MEMORY, (family.memory_limit() or sys.maxsize) // 3)
        why = f"from an iterator at most {most:,}, in {size(memory)} of memory. If yours ends, pass a list"
    items: list[Arguments] = []
    before = processes.peak_memory() or 0
    try:
        while drawn := list(itertools.islice(rows, min(len(items) // 8 + 1, _LARGEST_DRAW))):
            items += [(args, {}) for args in drawn]
            if len(items) > most or (processes.peak_memory() or 0) - before > memory:
                raise _refusal(why)
    except MemoryError as error:
        count = len(items)
        items.clear()
        raise _refusal(f"{why}. This process ran out of memory after {count:,}") from error
    except ValueError:
        items.clear()  # a notebook keeps the traceback, and with it this frame
        raise
    return items


def _length(iterable: Any) -> float:
    """Infinite if it is not known."""
    try:
        return len(iterable)
    except OverflowError:
        return sys.maxsize
    except TypeError:
        return math.inf


def _refusal(limit: str) -> ValueError:
    return ValueError(f"Nothing was submitted. A detached map takes all its items at once, and {limit}.")
