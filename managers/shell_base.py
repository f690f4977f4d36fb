"""The interface that the local shell and the SSH shell implement. Its users import it from `managers.shell`."""

import shlex
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from managers.launch import ManagerError, Request

Overlay = Mapping[str, str | None] | None

OUTPUT_LIMIT = 1 << 20
"""How much of a started process's output is kept, from its end."""


class LoginLost(ManagerError):
    """The SSH login has ended for good. Its guards run on the far side, and what it started is stopped."""


@dataclass(frozen=True)
class Completed:
    argv: tuple[str, ...]
    code: int | None
    """The exit code. None if killed for taking too long; 127 if there is no such program; negative for a signal."""
    stdout: str
    stderr: str

    def describe(self) -> str:
        ending = "did not finish in time" if self.code is None else f"exited with code {self.code}"
        printed = (self.stdout + self.stderr).strip()
        return f"`{shlex.join(self.argv)}` {ending}" + (f" and printed:\n{printed}" if printed else "")


class Process(ABC):
    """A command that runs on, in a process group of its own."""

    pid: int

    @abstractmethod
    def poll(self) -> int | None:
        """The exit code once the process has ended and its output is in. Cheap. Raises ManagerError on a lost login."""

    @abstractmethod
    def output(self) -> str:
        """The standard output and error so far, merged. Cheap, and never raises."""

    @abstractmethod
    def stop(self, grace: float = 2.0) -> None:
        """Send SIGTERM to the process group, and SIGKILL after `grace` seconds. Waits for the end. Never raises."""


class Shell(ABC):
    """Runs commands on one machine, from any thread. Methods raise ManagerError when it cannot be reached.

    `env` is laid over the machine's own environment, and a value of None removes a variable.
    """

    host: str | None
    """The host as the user named it; None for this machine."""

    @abstractmethod
    def run(self, argv: Sequence[str], *, stdin: str = "", env: Overlay = None, timeout: float = 60) -> Completed:
        """Run a command to its end. It has no terminal, so it cannot wait at a prompt."""

    @abstractmethod
    def start(self, argv: Sequence[str], *, stdin: str = "", env: Overlay = None) -> Process:
        """Start a command, which gets `stdin` and then the end of its input."""

    @abstractmethod
    def environment(self) -> Mapping[str, str]:
        """The variables that commands get on the shell's machine."""

    @abstractmethod
    def address(self, request: Request, *, loopback: bool = False) -> str:
        """Where workers started from the shell's machine reach the driver. With `loopback` they run on that machine."""

    @abstractmethod
    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        """A TCP connection made from the shell's machine. Raises OSError."""

    @abstractmethod
    def guard(self, argv: Sequence[str], *, env: Overlay = None) -> Callable[[], None]:
        """Have a command run there if the driver dies or its lease runs out. Returns the function that calls it off.

        It is run several times over some seconds, to catch a submission that was under way.
        """

    def is_cut_off(self) -> bool:
        """Whether the login is down or silent just now, and may come back. Never blocks."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Give up this use of the machine. A login ends with its last use."""
