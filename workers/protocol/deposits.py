"""What a client leaves with a named cluster, so that workers can be launched and served when it has gone."""

from typing import Any, NamedTuple


class Module(NamedTuple):
    name: str
    answer: tuple[Any, ...]
    """To `FindModule`."""
    stamp: bytes
    """Equal for two scripts in which importing it has the same effect, as far as that can be told."""
    is_imported: bool
    """By the client itself."""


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
    served: list[str]
    """The project's modules that workers have imported."""
    launched_in: list[tuple[str, dict[str, str] | None]]
    """The folder and variables of each group's brief."""
    has_packages: bool = False
    """Whether the coordinator runs in an environment that `attach` built."""
