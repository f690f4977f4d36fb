"""How a process that ran user code ended, in words. Live workers and detached jobs say it alike."""

import signal
from collections.abc import Callable
from typing import NamedTuple

_SIGKILL = 9  # Windows has no signal.SIGKILL
_FIRST_WINDOWS_CRASH = 0x80000000
_WINDOWS_CRASHES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "a DLL was not found",
    0xC000013A: "Ctrl-C or Ctrl-Break",
    0xC0000374: "heap corruption",
    0xC0000409: "abort, or a stack buffer overrun",
}


class Exit(NamedTuple):
    code: int
    """The exit code. It is negative for a signal."""
    peak_memory: int

    @property
    def killed(self) -> bool:
        """Whether the process died of SIGKILL, which is also what the kernel sends when memory runs out."""
        return self.code == -_SIGKILL


class Deaths:
    """Describes deaths. The kernel counts its kills for lack of memory, so make this before the process starts."""

    def __init__(self, count_memory_kills: Callable[[], int], memory_limit: Callable[[], int | None]) -> None:
        self._count_memory_kills, self._memory_limit = count_memory_kills, memory_limit
        self._memory_kills = count_memory_kills()
        self.was_for_memory = False
        """Whether the death that was described last was for lack of memory."""

    def describe(self, ended: Exit) -> str:
        """How the process ended, as the rest of the sentence "The process ...". Call it once for each death."""
        earlier_kills, self._memory_kills = self._memory_kills, self._count_memory_kills()
        how = _describe_code(ended.code)
        self.was_for_memory = ended.killed and self._memory_kills != earlier_kills
        if not self.was_for_memory:
            return how
        limit = self._memory_limit()
        allowed = f"the limit is {limit >> 20} MiB" if limit else "the machine had no more"
        return (
            f"{how}: it ran out of memory ({allowed}), and its peak was {ended.peak_memory >> 20} MiB."
            " Ask for more with memory=, or give each call less to hold"
        )


def _describe_code(code: int) -> str:
    if code in _WINDOWS_CRASHES:
        return f"crashed with 0x{code:08X} ({_WINDOWS_CRASHES[code]})"
    if code >= 0:
        return f"exited with code {code}" if code < _FIRST_WINDOWS_CRASH else f"exited with code 0x{code:08X}"
    try:
        return f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    except ValueError:
        return f"was killed by signal {-code}"
