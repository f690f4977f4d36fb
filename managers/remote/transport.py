"""What lies between a login and the SSH implementation that carries it. All of it runs on the logins' event loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


class Receiver(Protocol):
    def received(self, data: bytes) -> None:
        """The remote command's standard output."""

    def complained(self, data: bytes) -> None:
        """Its standard error, and SSH's own."""

    def ended(self, how: str) -> None: ...


@dataclass(frozen=True)
class Transport:
    """The remote command's standard input."""

    write: Callable[[bytes], None]
    abort: Callable[[], None]
    descriptors: tuple[int, ...]
    """A process that holds these keeps the login open."""
