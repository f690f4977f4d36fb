"""Queue files: a site's settings, written once, in pysqa's format."""

import warnings
from typing import Any

from managers.base import ClusterManager, PathLike

__all__ = ["from_queue"]


def from_queue(
    name: str | None = None, n: int | None = None, config: PathLike | None = None, **overrides: Any
) -> ClusterManager:
    """A manager for one of the site's queues.

    Queues are looked for in `$WORKERS_QUEUES`, the project's `.queues`, `~/.queues` and `/etc/hpc-workers/queues`.

    Args:
        name: `"gpu"`, or `"cluster/gpu"` with a clusters.yaml. By default the primary queue.
        n: how many workers. By default the queue's own `n`, or the fewest that it allows.
        config: a queue file or its folder, to use instead of searching.
        overrides: options of the manager, or variables of the queue's template. `env`, `setup`, `options` and
            `include` add to the queue's; the others replace them, and None removes any.

    Raises:
        ValueError: there is no such queue, a file has a mistake, or the request is outside the queue's limits.
        TypeError: an unknown override.
        ManagerError: the host of a REMOTE queue cannot be reached.
    """
    # Only now, since a worker that has no PyYAML may import this name along with the user's code.
    from managers.queues.files import find_queue
    from managers.queues.recipe import Recipe

    recipe = Recipe(find_queue(name, config), overrides)
    try:
        return recipe.manager(n, overrides)
    finally:  # a note may explain a refusal
        for note in recipe.notes:
            warnings.warn(note, stacklevel=2)
