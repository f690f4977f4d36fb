"""How a job on a node hears that it is about to be stopped."""

import contextlib
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Self

from workers.jobs.history import Facts
from workers.jobs.items import WARNINGS


class WarningSignals:
    """Catches the scheduler's signals, so that none of them ends this process."""

    def __init__(self, note: Callable[[Facts], None]) -> None:
        self._note = note
        self._heard: list[int] = []
        self._noted = False
        self._listener: subprocess.Popen[bytes] | None = None
        self._listening = False

    def __enter__(self) -> Self:
        for number in (*WARNINGS, signal.SIGINT):
            signal.signal(number, self.hear)
        return self

    def __exit__(self, *_: object) -> None:
        if self._listener is not None and self._listener.stdin is not None:
            self._listener.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._listener.wait(2)
            self._listener.kill()

    def hear(self, number: int, _: object = None) -> None:
        number = signal.SIGTERM if number == signal.SIGINT else number  # LSF begins with SIGINT
        if number not in self._heard:
            self._heard.append(number)

    @property
    def signal(self) -> int | None:
        """The latest signal. Reading this also records the first one, since a signal handler cannot safely write."""
        if self._heard and not self._noted:
            self._noted = True
            self._note({"signal": signal.Signals(self._heard[0]).name})
        return self._heard[-1] if self._heard else None

    @property
    def may_be_cancellation(self) -> bool:
        """SIGUSR1 only ever warns of a limit. Grid Engine announces a deletion with SIGUSR2."""
        return any(signal.Signals(number).name != "SIGUSR1" for number in self._heard)

    def listen(self, command: list[str]) -> None:
        """Start the manager's `warning_command`, once. The job does without it where it cannot run."""
        if not self._listening:
            self._listening = True
            with contextlib.suppress(OSError):
                pipe = subprocess.PIPE
                self._listener = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
                threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._listener is not None and self._listener.stdout is not None
        for line in self._listener.stdout:
            if (name := line.decode(errors="replace").strip()) in signal.Signals.__members__:
                self.hear(signal.Signals[name])
