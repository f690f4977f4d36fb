"""How often a comparison that is costly may be made."""

import contextlib
import time
from collections.abc import Iterator

_SHARE_OF_TIME = 0.05
_AT_FIRST = 0.25


class Ration:
    """Every time, until that has cost a quarter of a second; from then on, for a twentieth of the time."""

    def __init__(self) -> None:
        self.due_at = self.last_cost = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.last_cost = time.monotonic() - began
        self.due_at = max(self.due_at, began - _AT_FIRST / _SHARE_OF_TIME) + self.last_cost / _SHARE_OF_TIME
