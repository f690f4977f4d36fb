"""Adding and removing workers: the user's side of a fleet."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from datetime import timedelta
from typing import Any

from managers.base import ClusterManager, whole_number
from workers.api.joblib_hook import offer_backend
from workers.api.pool import WorkerPool
from workers.client.base import DRIVER_ID, Client
from workers.client.local import Hub
from workers.coordinator.core.groups import Fleet
from workers.coordinator.core.scaling import adapt
from workers.errors import LaunchError, WorkersError
from workers.protocol import messages


class WorkerGroup(WorkerPool):
    """The workers of one `add_workers` call: a live sequence of their ids, and a pool.

    As a context manager, it closes at the end of the block.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._client = fleet.hub
        self._target = fleet.name

    def _ids(self) -> Sequence[int]:
        return self._fleet.ids

    def wait(self, n: int | None = None, timeout: float | None = None) -> "WorkerGroup":
        """Wait until `n` workers have joined; by default, all that are coming.

        Raises:
            LaunchError: that many cannot come.
            TimeoutError: they have not come yet. They still may.
        """
        whole_number("n", n, least=0)
        _on_loop(self._fleet.hub, lambda: self._fleet.wait(n, timeout))
        return self

    def scale(self, n: int) -> "WorkerGroup":
        """Grow or shrink to `n` workers, without waiting, and stop adapting. Busy workers finish their call first.

        Raises:
            TypeError, ValueError: `n` is not a whole number from 0 up.
            WorkersError: the group is closed, or its workers are started by hand.
        """
        whole_number("n", n, least=0)

        async def scale() -> None:
            self._resizable().scale(n)

        _on_loop(self._fleet.hub, scale)
        return self

    def adapt(self, minimum: int, maximum: int, idle: float | str | timedelta = 60) -> "WorkerGroup":
        """Grow with the backlog up to `maximum`, and give back workers, down to `minimum`, that were `idle` so long.

        `idle` is in seconds, or a time such as `"10m"`.

        Raises:
            ValueError: the bounds or `idle` make no sense.
            WorkersError: the group is closed, or its workers are started by hand.
        """
        whole_number("minimum", minimum, least=0)
        whole_number("maximum", maximum, least=max(minimum, 1))
        seconds = _seconds("idle", idle)

        async def start() -> None:
            fleet = self._resizable()
            fleet.proved_itself()
            fleet.maximum = maximum
            fleet.adapting = fleet.hub.io.spawn(adapt(fleet, minimum, maximum, seconds))

        _on_loop(self._fleet.hub, start)
        return self

    def preempt(self, *ids: int, grace: float = 5) -> None:
        """Rehearse a preemption of these workers, or of all: they are warned now, and end after `grace` seconds.

        Raises:
            ValueError: an id is not in this group.
        """
        seconds = _seconds("grace", grace)

        async def warn() -> None:
            workers = self._fleet.workers
            if strangers := set(ids) - workers.keys():
                raise ValueError(f"Not in this group: {sorted(strangers)}")
            warned = [workers[worker_id] for worker_id in ids or self._fleet.ids]
            for worker in warned:
                worker.command(messages.PREEMPT, seconds, "it was preempted, as a rehearsal")
            await self._fleet.changes.until(lambda: not any(worker.id in self._fleet.ids for worker in warned))

        _on_loop(self._fleet.hub, warn)

    def close(self) -> None:
        """End these workers, and cancel those still queued. Their running calls fail with WorkerLost."""
        hub, fleet = self._fleet.hub, self._fleet
        if not hub.closed:
            hub.on_loop(lambda: hub.io.spawn(fleet.close("its group was closed"))).result()

    def __enter__(self) -> "WorkerGroup":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<WorkerGroup of {self._fleet.manager!r}: {list(self)}>"

    def _caption(self) -> str:
        return f"{super()._caption()} of {self._fleet.manager!r}"

    def _resizable(self) -> Fleet:
        fleet = self._fleet
        if fleet.closed or fleet.manager.open_ended:
            raise WorkersError("This group is closed." if fleet.closed else "These workers are started by hand.")
        fleet.stop_adapting()
        return fleet


def add(
    client: Client, workers: Any, min_workers: int | None, timeout: float | None, connect_timeout: float
) -> WorkerGroup:
    hub = _driver(client, "add")
    manager = _as_manager(workers)
    whole_number("min_workers", min_workers, least=0)
    if min_workers and manager.n and min_workers > manager.n:
        raise ValueError(f"min_workers is {min_workers}, but {manager!r} starts only {manager.n}.")
    fleet = Fleet(hub, manager, _seconds("connect_timeout", connect_timeout))
    limit = None if timeout is None else _seconds("timeout", timeout)

    async def launch() -> None:
        hub.fleets[fleet.name] = fleet
        fleet.order(None)
        # Even when no worker is waited for, a submission that is refused should raise here.
        await fleet.changes.until(lambda: all(order.submitted for order in fleet.orders), limit)
        if fleet.error is not None and not fleet.size:
            raise fleet.error
        await fleet.wait(min_workers, limit)
        if min_workers is None and not fleet.ids and not manager.open_ended:
            raise LaunchError(f"The workers of {manager!r} were lost as they joined.")
        fleet.establish()
        hub.has_had_workers = True

    group = WorkerGroup(fleet)
    try:
        _on_loop(hub, launch)
    except BaseException as error:
        group.close()
        hub.after_output()
        if isinstance(error, TimeoutError):
            raise LaunchError(f"The launch timed out, and was cancelled: {error}") from None
        if isinstance(error, LaunchError):
            raise error.with_traceback(None) from error.__cause__
        raise
    offer_backend()
    return group


def remove(client: Client, ids: list[int]) -> None:
    hub = _driver(client, "remove")

    async def dismiss() -> None:
        for worker_id in ids:
            if worker_id == DRIVER_ID:
                raise ValueError("Id 1 is the driver, which cannot be removed.")
            hub.record_of(worker_id)
        workers = [hub.workers[worker_id] for worker_id in ids if worker_id in hub.workers]
        for worker in workers:
            worker.dismiss("remove_workers was called", at_once=True)
        for worker in workers:
            await worker.order.fleet.changes.until(lambda: worker.id not in hub.workers and not worker.order.cancelling)  # noqa: B023

    _on_loop(hub, dismiss)


def _driver(client: Client, verb: str) -> Hub:
    if not isinstance(client, Hub):
        raise WorkersError(f"Only the driver can {verb} workers, and this is worker {client.my_id}.")
    return client


def _on_loop(hub: Hub, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    def start() -> asyncio.Future[None]:
        return hub.io.spawn(work())

    hub.wait(lambda request: hub.on_loop(start, request))


def _as_manager(workers: Any) -> ClusterManager:
    import managers

    if isinstance(workers, ClusterManager):
        return workers
    if workers is None or hasattr(workers, "__index__"):
        return managers.LocalManager(workers)
    if isinstance(workers, list | tuple):
        manager: ClusterManager = managers.SSHManager(workers)
        return manager
    raise TypeError(f"add_workers takes a manager, a number, or a list of SSH hosts, not {workers!r}.")


def _seconds(name: str, value: float | str | timedelta) -> float:
    if isinstance(value, str | timedelta):
        from managers.units import parse_duration

        return float(parse_duration(name, value))
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number of seconds, not {value!r}")
    return float(value)
