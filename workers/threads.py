"""Threads for whatever may block, so that I/O threads never do.

Not a ThreadPoolExecutor: that has a fixed size, which blocked callbacks can use up, and it refuses work at exit.
"""

import contextlib
import os
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

_IDLE_SECONDS = 5.0
_NAME = "workers-helper"


class _Helpers:
    """Keeps one thread spare: whichever takes the last free place starts another before it runs its job.

    So a job never waits behind one that blocks, and a burst of short jobs does not start a thread each.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._free = 0

    def run(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._jobs.put((function, arguments))
        if not self._free:
            with self._lock:
                self._keep_one_free()

    def _keep_one_free(self) -> None:
        if not self._free:
            with contextlib.suppress(RuntimeError):  # at exit, some Python versions start no threads
                threading.Thread(target=self._serve, name=_NAME, daemon=True).start()
                self._free += 1

    def _serve(self) -> None:
        while True:
            try:
                function, arguments = self._jobs.get(timeout=_IDLE_SECONDS if self._free > 1 else None)
            except queue.Empty:
                with self._lock:
                    if self._free > 1:
                        self._free -= 1
                        return
                continue
            with self._lock:
                self._free -= 1
                self._keep_one_free()
            try:
                function(*arguments)
            except BaseException:
                traceback.print_exc()
            del function, arguments
            with self._lock:
                self._free += 1


_helpers = _Helpers()


def in_background(function: Callable[..., object], *arguments: Any) -> None:
    _helpers.run(function, arguments)


def on_helper_thread() -> bool:
    return threading.current_thread().name == _NAME


def _forget_parents_threads() -> None:
    global _helpers
    _helpers = _Helpers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
