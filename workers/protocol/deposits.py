"""What a client leaves with a named cluster, so that workers can be launched and served when it has gone."""

from typing import Any, NamedTuple


class Brief(NamedTuple):
    """Of a group. It is the head of a bundle, whose payloads are the manager, and the included packages and data."""

    folder: str
    variables: dict[str, str] | None
    """None if the client is on another machine."""
    script: tuple[Any, ...]
    """The answer to `DescribeScript`."""
    included: dict[str, str]
    """A digest of each file."""


class Greeting(NamedTuple):
    lease: float
    has_had_workers: bool
    has_packages: bool = False
    """Whether the coordinator runs in an environment that `attach` built."""
