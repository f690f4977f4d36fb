"""What a client and a coordinator both know of a map that belongs to the cluster."""

from typing import NamedTuple

from workers.errors import WorkersError
from workers.protocol.calls import Target


class MapWork(NamedTuple):
    """What never changes about it."""

    function: str
    """Its name."""
    function_digest: str
    items_digest: str
    release: str
    python: str
    """The versions that made the digests and the payloads."""
    total: int
    options: tuple[bool, int | None, bool, bool]
    state: int
    uses: dict[str, str]
    """A digest of each function and value that it reaches."""


class MapPolicy(NamedTuple):
    """How it is run. That is up to whoever joined it last."""

    target: Target
    batch_size: int | None
    timeout: float | None
    retries: int
    retry_delay: float
    has_retry_if: bool
    has_on_error: bool


class ItemsNeeded(WorkersError):
    """Items must run that the cluster no longer has, as their code has changed or their results were damaged."""


def name_of_a_map(name: str) -> WorkersError:
    return WorkersError(
        f"The cluster has a map under the name {name!r}, and assigning to it would delete its results. Choose another"
        f" name, or free this one with `del cluster.saved[{name!r}]`."
    )


DONE, FAILED, SENT, VOID = "done", "failed", "sent", "void"
"""The kinds of record in its log. The last cancels a damaged DONE."""
RETRY, USE_VALUE, GIVE_UP = range(3)
"""What a client decides about an item's error."""
