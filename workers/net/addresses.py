"""Addresses as text, and the line with which a worker asks to be dialled."""

import re
from collections.abc import Iterable
from typing import NamedTuple

LOCAL = "local"
"""The host name that stands for the driver's loopback listener, which speaks no TLS."""
_ANNOUNCEMENT = "hpc-workers: cannot reach the driver, so listening for it: "


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(address: str) -> list[Endpoint]:
    """The endpoints in `host:port,[v6]:port,...`. Raises ValueError for any other text."""
    endpoints = []
    for part in address.split(","):
        match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:\[\]\s]+)):([0-9]{1,5})", part.strip())
        if not match or not 0 < int(match[3]) < 65536:
            raise ValueError(
                f"{part!r} is not an address: write host:port, or [IPv6]:port, with commas between several"
            )
        endpoints.append(Endpoint(match[1] or match[2], int(match[3])))
    return endpoints


def format_address(endpoints: Iterable[Endpoint]) -> str:
    return ",".join(map(str, endpoints))


def announcement(endpoints: Iterable[Endpoint]) -> str:
    return f'{_ANNOUNCEMENT}"{format_address(endpoints)}"'


def find_announcements(output: str) -> set[str]:
    """The addresses announced in a launch's output, one for each worker."""
    found = set()
    for address in re.findall(re.escape(_ANNOUNCEMENT) + r'"([^"\s]+)"', output):
        try:
            parse_address(address)
        except ValueError:
            continue  # torn by another task's output; the worker repeats it
        found.add(address)
    return found


def describe_failure(error: BaseException) -> str:
    """How a connection attempt ended, in a few words."""
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return (error.strerror if isinstance(error, OSError) else None) or str(error) or type(error).__name__
