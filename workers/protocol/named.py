"""What a script and a named cluster both know: deposits, and named maps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from workers.errors import WorkersError
from workers.protocol.calls import Target

# What a client leaves with a named cluster, so that workers can be launched and served when it has gone.


class LaunchConfig(NamedTuple):
    """What a group is launched with. It heads a bundle of the manager, and the included packages and data."""

    folder: str
    variables: dict[str, str] | None
    """The client's environment variables. None if it is on another machine."""
    script: tuple[Any, ...]
    """The answer to `DescribeScript`."""
    included: dict[str, str]
    """A digest of each included file."""


class Greeting(NamedTuple):
    lease: float
    has_had_workers: bool
    has_packages: bool = False
    """Whether the coordinator runs in an environment that `attach` built."""


# What a client and a coordinator both know of a map that belongs to the cluster.

NOT_YET_KNOWN = -1
"""The total of a map that waits for its items."""
HIDDEN = "\0"
"""The start of the name under which a call is saved only because another waits for it. No user's name has it."""


class MapWork(NamedTuple):
    """One run of a map: some items, and one version of the code. The map's name and its store outlast it."""

    run: bytes
    function: str
    """The function's name."""
    catalogue: bytes
    """The id of all that the map's items can reach."""
    grid: bytes
    """A digest of the items' keys."""
    total: int
    options: tuple[bool, int | None, bool, bool]
    state: int = 0
    watch: bytes = b""
    is_cancelled: bool = False
    waits_for: str = ""
    """The name of the saved call that is to give the map's items."""
    good: Sequence[tuple[bytes, bytes, bool]] = ()
    """The stored versions that still hold, for when the items come.

    Each is a catalogue, a trace, and whether it holds only for its own position.
    """
    has_folders: bool = False


class MapPolicy(NamedTuple):
    """How a map is run. That is up to whoever joined it last."""

    target: Target
    batch_size: int | None
    timeout: float | None
    retries: int
    retry_delay: float
    has_retry_if: bool
    has_on_error: bool
    labels_output: bool = False


class MapStatus(NamedTuple):
    """The answer to `ReadMap`."""

    work: Any
    cursor: tuple[int, int]
    is_at_end: bool
    entries: Any
    """A parcel of the entries that the map's store has gained."""
    questions: Sequence[Any]
    obstacle: Any
    running: Sequence[int]
    checkpoints: int
    """How many of the map's items have a checkpoint."""
    has_outputs: bool
    """Whether output files wait for a script."""


class ItemsNeeded(WorkersError):
    """Items must run that the cluster no longer has, as it was stopped or their results were damaged."""


def name_of_a_map(name: str) -> WorkersError:
    return WorkersError(
        f"The cluster has a map under the name {name!r}, and assigning to it would delete its results. Choose another"
        f" name, or free this one with `del cluster.saved[{name!r}]`."
    )


RETRY, USE_VALUE, GIVE_UP = range(3)
"""What a client decides about an item's error."""
