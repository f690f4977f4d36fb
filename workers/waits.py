"""Waiting for a future so that Ctrl-C, or a call's timeout, can end the wait."""

import math
import sys
import time
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_SLICE = 0.1

if sys.platform == "win32":

    def result_of(future: Future[T], timeout: float | None = None) -> T:
        """No signal ends a wait for a lock on Windows, so this waits in slices."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            try:  # noqa: SIM105 - the hot path
                future.exception(min(left, _SLICE))
            except TimeoutError:
                pass
        return Future.result(future, 0)

else:
    result_of = Future.result
