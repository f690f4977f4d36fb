"""How large a group of one manager's workers may be, as its queue says."""

import warnings
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Bound:
    workers: int
    source: str
    """Where the limit comes from, such as "that queue 'cpu' allows (cores_max in queue.yaml, line 4)"."""


@dataclass(frozen=True)
class GroupLimits:
    """The fewest and the most workers of a group.

    These are plain values, since a manager is pickled and its queue file may be on another host.
    """

    fewest: Bound | None = None
    most: Bound | None = None

    def check(self, size: int, now: int = 0) -> None:
        """Raises ValueError if `size` is outside the limits.

        Shrinking asks nothing of the scheduler, so it may go below `fewest`.
        """
        if self.most and size > self.most.workers:
            raise ValueError(f"{size} workers are more than the {self.most.workers} {self.most.source}.")
        if self.fewest and now < size < self.fewest.workers:
            raise ValueError(f"A group of {size} is less than the {self.fewest.workers} workers {self.fewest.source}.")

    def fit(self, minimum: int, maximum: int) -> int:
        """The maximum for a group that adapts. It is only a ceiling, so it is lowered with a warning, not refused."""
        self.check(minimum, now=minimum)
        if self.most and maximum > self.most.workers:
            text = f"The group will grow only to the {self.most.workers} workers {self.most.source}, not to {maximum}."
            warnings.warn(text, stacklevel=3)
            return self.most.workers
        self.check(maximum)
        return maximum
