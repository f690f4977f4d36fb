"""What workers have printed, on its way from the I/O thread to a terminal, a handler or a disk. None of it is lost."""

import contextlib
import contextvars
import time
from collections.abc import Callable
from typing import Any

from workers.observe.notices import Spool, notify, notify_once
from workers.observe.overflow import Overflow
from workers.threads import on_main_thread

_PATIENCE = 1.0
"""A reader that takes nothing for this many seconds counts as stuck."""

_Sink = tuple[Callable[..., object], contextvars.Context | None]


class Backlog:
    """Runs writes in order on a helper thread. `reader` names whatever they write to."""

    def __init__(self, reader: str) -> None:
        self._reader, self._spool = reader, Spool()
        self._latest: Overflow | None = None
        self._sinks: dict[tuple[object, int], tuple[int, _Sink]] = {}
        """Those that the latest overflow's records name, with their numbers."""
        self._accepted = self._written = 0
        self._stuck_at = -1
        self.is_hurried = self._is_abandoned = False

    def put(self, write: Callable[..., object], *values: Any, context: contextvars.Context | None = None) -> None:
        """From the I/O thread. The values are of built-in types. It waits only if they fit neither memory nor disk."""
        while not self._is_abandoned:
            try:
                if self._latest is not None and self._add(self._latest, write, values, context):
                    return
            except OSError as error:
                if not on_main_thread():  # that one only helps out with a single read, and Ctrl-C must reach it
                    if self.is_hurried:
                        self.abandon()
                    why = f"the temporary folder can keep no more of it ({error.strerror})"
                    notify_once("backlog", f"all work waits for {self._reader} to take the workers' output, as {why}.")
                    time.sleep(0.05)
                    continue
            self._latest, self._sinks = Overflow(), {}
            self._add(self._latest, write, values, context)
            self._spool.put(self._write_all, self._latest, self._sinks)
            return

    def flush(self, *, briefly: bool) -> bool:
        """Wait until what has come so far is written, but not for a reader that is stuck. Returns whether all is."""
        wanted = self._accepted
        while (written := self._written) < wanted and written != self._stuck_at:
            self._spool.flush(_PATIENCE)
            self._stuck_at = written
            if briefly:
                break
        return self._written >= wanted

    def close(self) -> None:
        try:
            if not self.flush(briefly=True) and not self.is_hurried:
                notify(f"waiting for {self._reader} to take the rest of the workers' output. Ctrl-C skips it.")
                self._spool.flush(None)
        finally:
            self.abandon()

    def abandon(self) -> None:
        if not self._is_abandoned and self._written < self._accepted:
            notify(f"the rest of the workers' output is skipped, as {self._reader} did not take it in time.")
        self._is_abandoned = True

    def _add(self, to: Overflow, write: Callable[..., object], values: Any, context: Any) -> bool:
        number, _ = self._sinks.setdefault((write, id(context)), (len(self._sinks), (write, context)))
        self._accepted += (is_added := to.add((number, values)))
        return is_added

    def _write_all(self, overflow: Overflow, numbered: dict[Any, tuple[int, _Sink]]) -> None:
        sinks: list[_Sink] = []
        for number, values in overflow:
            if self._is_abandoned:
                return
            sinks = sinks or [sink for _, sink in numbered.copy().values()]  # whole, now that no more can be added
            write, context = sinks[number]
            with contextlib.suppress(BaseException):  # a closed terminal must not stop the computation
                (contextvars.Context() if context is None else context.copy()).run(write, *values)
            self._written += 1
