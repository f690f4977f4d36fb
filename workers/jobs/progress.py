"""What a user who waits for a job is shown: the progress bar, and why nothing is happening."""

import sys
import time
from typing import Any

from workers.jobs.status import UNFINISHED, JobStatus
from workers.jobs.text import as_text
from workers.observe.progress import progress_bar

_EXPLAIN_AFTER = 5.0


class ProgressDisplay:
    def __init__(self, progress: bool | str) -> None:
        self._progress = progress
        self._bar: Any = None
        self._counts: object = None
        self._changed_at = time.monotonic()
        self._told = ""

    def update(self, status: JobStatus) -> None:
        if status.counts != self._counts:
            self._counts, self._changed_at = status.counts, time.monotonic()
            if self._progress:
                self._draw(status)
        news = status.reason.partition(", estimated")[0]
        is_simply_running = status.state == "running" and news.startswith("on ")
        is_stalled = time.monotonic() > self._changed_at + _EXPLAIN_AFTER
        if is_stalled and not is_simply_running and news != self._told:
            self._told = news
            say = print if self._bar is None else self._bar.write
            say(as_text(f"The job {status.name!r} is {status.state}: {status.reason}"), file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self, status: JobStatus) -> None:
        ended = sum(count for state, count in status.counts.items() if state not in UNFINISHED)
        if self._bar is None:
            label = self._progress if isinstance(self._progress, str) else as_text(status.name)
            self._bar = progress_bar(total=len(status.items), initial=ended, desc=label)
        self._bar.update(ended - self._bar.n)
        self._bar.set_postfix_str(", ".join(f"{count} {state}" for state, count in status.counts.items()))
