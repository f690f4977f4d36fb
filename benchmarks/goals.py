"""Targets for the path that clusters use. Each is worked out from the figures of one run."""

from collections.abc import Callable
from typing import NamedTuple


class Goal(NamedTuple):
    title: str
    figure: tuple[str, str]
    """The names of a row and a peer."""
    limit: float
    of: str = ""
    base: Callable[[Callable[[str, str], float]], float] = lambda figure: 1.0
    """What `limit` multiplies, which `of` puts in words."""
    at_least: bool = False


def _like(row, peer):
    return lambda figure: figure(row, peer)


GOALS = [
    Goal(
        "round trip over SSH",
        ("round-trip", "ssh"),
        1,
        "(two echoes through `ssh host cat`, plus ours over TLS)",
        lambda figure: 2 * figure("round-trip", "cat") + figure("round-trip", "tls"),
    ),
    Goal("256 MiB echo over TLS", ("array", "tls"), 0.8, "a bare TLS socket", _like("array", "tls-socket"), True),
    Goal("256 MiB echo over SSH", ("array", "ssh"), 0.6, "`ssh host cat`", _like("array", "cat"), True),
    Goal("a 512 MiB file over SSH", ("file", "ssh"), 0.8, "scp", _like("file", "scp"), True),
    Goal("trivial map over TLS", ("map", "tls"), 0.9, "Pool", _like("map", "pool"), True),
    Goal("uneven map over TLS", ("uneven", "tls"), 1, "ProcessPoolExecutor", _like("uneven", "executor"), True),
    Goal("`share` of 256 MiB to 8 hosts", ("spread", "tls"), 1.5, "the time to one", _like("spread-one", "tls")),
    Goal("what the driver sends for that", ("spread-sent", "tls"), 1.1),
    Goal("through the driver, for a 256 MiB kept value", ("kept", "tls"), 1),
    Goal("extra wait for a project of 100 modules, 50 ms away", ("imports", "tls"), 10),
]
