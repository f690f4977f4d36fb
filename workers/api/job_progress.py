"""What a user who waits for a job is shown: the progress bar, and why nothing is happening."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from workers.api.statuses import UNFINISHED, JobState, JobStatus
from workers.observe.progress import progress_bar
from workers.observe.text import as_text

_EXPLAIN_AFTER = 5.0


class ProgressDisplay:
    def __init__(self, progress: bool | str) -> None:
        self._progress = progress
        self._bar: Any = None
        self._counts: object = None
        self._changed_at = time.monotonic()
        self._told = ""

    def update(self, status: JobStatus) -> None:
        self.show(status.name, status.counts)
        news = status.reason.partition(", estimated")[0]
        is_simply_running = status.state == "running" and news.startswith("on ")
        is_stalled = time.monotonic() > self._changed_at + _EXPLAIN_AFTER
        if is_stalled and not is_simply_running and news != self._told:
            self._told = news
            say = print if self._bar is None else self._bar.write
            say(as_text(f"The job {status.name!r} is {status.state}: {status.reason}"), file=sys.stderr)

    def show(self, name: str, counts: Mapping[JobState, int]) -> None:
        if counts != self._counts:
            self._counts, self._changed_at = counts, time.monotonic()
            if self._progress:
                self._draw(name, counts)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self, name: str, counts: Mapping[JobState, int]) -> None:
        ended = sum(count for state, count in counts.items() if state not in UNFINISHED)
        if self._bar is None:
            label = self._progress if isinstance(self._progress, str) else as_text(name)
            self._bar = progress_bar(total=sum(counts.values()), initial=ended, desc=label)
        self._bar.total = sum(counts.values())
        self._bar.update(ended - self._bar.n)
        self._bar.set_postfix_str(", ".join(f"{count} {state}" for state, count in counts.items()))
