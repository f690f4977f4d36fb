"""add_workers and remove_workers. Importing them loads no driver, as a worker may import them along with user code."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, cast

from workers.client.base import current
from workers.client.options import Duration, seconds, with_hints

if TYPE_CHECKING:
    from managers import ClusterManager
    from workers.api.group import WorkerGroup


@with_hints
def add_workers(
    workers: "ClusterManager | int | Sequence[str | tuple[str, int | str]] | None" = None,
    /,
    *,
    min_workers: int | None = None,
    timeout: Duration | None = None,
    connect_timeout: Duration = 60,
    name: str | None = None,
) -> "WorkerGroup":
    """Start workers, and return once they have joined.

    Args:
        workers: a manager, a number of local workers, or a list of SSH hosts. By default one local worker per CPU.
        min_workers: return when this many have joined, or at once for 0. The rest keep coming.
        timeout: seconds to wait in all, the queue included.
        connect_timeout: seconds that a job may run before its workers have connected.
        name: if the cluster has a group of this name, that is returned, so that a script or cell can run again.

    Raises:
        LaunchError: too few workers can come, or `timeout` passed. The launch is cancelled, as it is on Ctrl-C.
        TypeError, ValueError: an argument makes no sense. Nothing has been started.
        WorkersError: called on a worker, or the group of that name has another manager.
    """
    with contextlib.ExitStack() as stack:
        # Checking any other argument takes the driver, and nothing may be started before it has been checked.
        is_plain = (workers is None or type(workers) is int) and min_workers is timeout is name is None
        if is_plain and not current.stack and "workers.api.cluster" not in sys.modules:
            from workers.coordinator.head_start import launched

            limit = seconds("connect_timeout", connect_timeout)
            workers = stack.enter_context(launched(cast(int | None, workers), limit))
        client = current()
        from workers.api import group

        return group.add(client, workers, min_workers, timeout, connect_timeout, name)


def remove_workers(*ids: int | Iterable[int]) -> None:
    """End these workers now. Their running calls fail with WorkerLost; their map items run elsewhere.

    Raises:
        ValueError: an id is the driver's, or was never a worker's.
        WorkersError: called on a worker.
    """
    from workers.api import group

    group.remove(current(), ids)
