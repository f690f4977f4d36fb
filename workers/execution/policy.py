"""When work that ended without an answer runs again. Live calls, map items and detached jobs all ask here."""

import enum

from workers.errors import WorkersError
from workers.protocol.calls import Fault

MAX_REQUEUES = 100
"""How often one call or map item may be requeued or resumed from a checkpoint."""
MAX_STRIKES = 2
"""Work that has killed its process this often is not run again."""


class Verdict(enum.Enum):
    RUN_AGAIN = enum.auto()
    FAILED = enum.auto()
    """With the error of its last run."""
    REQUEUED_TOO_OFTEN = enum.auto()


class Attempts:
    """What has befallen one call or item so far."""

    def __init__(self, requeues: int = 0, strikes: int = 0) -> None:
        self.requeues, self.strikes = requeues, strikes
        self.needs_fresh_runner = False

    def made_progress(self) -> None:
        """It saved a checkpoint, so it is not stuck on one crash."""
        self.strikes = 0

    def requeued(self) -> Verdict:
        self.requeues += 1
        return Verdict.RUN_AGAIN if self.requeues <= MAX_REQUEUES else Verdict.REQUEUED_TOO_OFTEN

    def cut_off(self, fault: Fault, *, repeatable: bool) -> Verdict:
        """A map's item is `repeatable`. A call runs at most once, unless it has saved a checkpoint."""
        if fault >= Fault.TIMEOUT or not repeatable:
            self.strikes = 0
            return Verdict.FAILED
        self.strikes += fault is not Fault.NOBODY
        if fault is Fault.MAYBE_A_LEAK:  # only a run in a process of its own can show that it needs too much
            self.needs_fresh_runner = True
            return self.requeued()
        return Verdict.FAILED if self.strikes >= MAX_STRIKES else self.requeued()


def requeued_too_often() -> WorkersError:
    return WorkersError(f"The call was requeued {MAX_REQUEUES} times without finishing, which is the limit.")
