"""Adding and removing workers: the user's side of a group.

The first group also offers joblib its backend.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import managers
from managers.base import ClusterManager, whole_number
from managers.launch import ManagerError
from workers.api import exiting
from workers.api.pool import WorkerPool
from workers.api.roster import flatten_ids
from workers.client.base import Client
from workers.client.options import Duration, checked_name, seconds, time_limit, with_hints
from workers.driver.driver import Driver
from workers.errors import LaunchError, WorkersError
from workers.observe.notices import notify
from workers.protocol import requests
from workers.snapshot import import_hooks
from workers.threads import when_collected

# Registers the joblib backend "workers": now if joblib is loaded, and else if and when the user imports it.


@functools.cache
def _offer_joblib_backend() -> None:
    import_hooks.watch("joblib".__eq__, _importing)
    if sys.modules.get("joblib") is not None:
        import joblib  # waits, if another thread is still loading it

        _register(joblib)


@contextlib.contextmanager
def _importing(joblib: ModuleType) -> Iterator[None]:
    yield
    _register(joblib)


def _register(joblib: ModuleType) -> None:
    if hasattr(joblib, "register_parallel_backend"):  # not some script that happens to have the name
        joblib.register_parallel_backend("workers", _make_backend)


def _make_backend(**options: Any) -> object:
    return import_module("workers.integrations.joblib_backend").WorkersBackend(**options)


# The group


class WorkerGroup(WorkerPool):
    """The workers of one `add_workers` call: a live sequence of their ids, and a pool.

    As a context manager, it closes at the end of the block.
    """

    _client: Driver
    _target: str

    def __init__(
        self, driver: Driver, manager: ClusterManager, connect_timeout: float, name: str | None = None
    ) -> None:
        self._client, self._manager = driver, manager
        manager_digest = b"" if name is None else _manager_digest(driver, manager)
        request = requests.OpenGroup(driver.manager_to_send(manager), connect_timeout, name, manager_digest)
        self._target, self._is_new = driver.ask(request)
        driver.group_opened(self._target, manager)
        if name is None:
            when_collected(self, driver.tell, requests.ReleaseGroup(self._target))

    def _ids(self) -> Sequence[int]:
        return self._client.groups.get(self._target, ())

    def wait(self, n: int | None = None, timeout: Duration | None = None) -> "WorkerGroup":
        """Wait until `n` workers have joined; by default, all that are coming.

        Raises:
            LaunchError: that many cannot come.
            TimeoutError: they have not come yet. They still may.
        """
        whole_number("n", n, least=0)
        self._client.ask(requests.AwaitWorkers(self._target, n and int(n), time_limit(timeout, zero=True)))
        return self

    def scale(self, n: int) -> "WorkerGroup":
        """Grow or shrink to `n` workers, without waiting, and stop adapting. Busy workers finish their call first.

        Raises:
            TypeError, ValueError: `n` is not a whole number from 0 up, or is outside the limits of the group's queue.
            WorkersError: the group is closed, or its workers are started by hand.

        Shrinking gives up queued workers first, then idle ones. A worker's kept values move to the driver before it
        goes, and take memory there. One that cannot be pickled is lost.
        """
        whole_number("n", n, least=0)
        self._manager.group_limits.check(n, now=len(self))
        self._client.ask(requests.Scale(self._target, int(n)))
        return self

    @with_hints
    def adapt(self, minimum: int, maximum: int, idle: Duration = 60) -> "WorkerGroup":
        """Grow with the backlog up to `maximum`, and give back workers, down to `minimum`, that were `idle` so long.

        `idle` is in seconds, or a time such as `"10m"`. A worker's kept values move to the driver before it goes. If
        one cannot be pickled, the worker stays.

        Raises:
            ValueError: the bounds or `idle` make no sense, or the group's queue allows no size between the bounds.
            WorkersError: the group is closed, or its workers are started by hand.
        """
        whole_number("minimum", minimum, least=0)
        whole_number("maximum", maximum, least=max(minimum, 1))
        maximum = self._manager.group_limits.fit(minimum, maximum)
        self._client.ask(requests.Adapt(self._target, int(minimum), int(maximum), seconds("idle", idle)))
        return self

    def preempt(self, *ids: int, grace: Duration = 5) -> None:
        """Rehearse a preemption of these workers, or of all: they are warned now, and end after `grace` seconds.

        Raises:
            ValueError: an id is not in this group.
        """
        self._client.ask(requests.Preempt(self._target, flatten_ids(ids), seconds("grace", grace)))

    def close(self) -> None:
        """End these workers, and cancel those still queued. Their running calls fail with WorkerLost."""
        if self._client.is_connected:
            self._client.ask(requests.CloseGroup(self._target))

    def __enter__(self) -> "WorkerGroup":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        exiting.end(self._client, self.close, error, self._target)

    def __repr__(self) -> str:
        return f"<WorkerGroup of {self._manager!r}: {list(self)}>"

    def _ipython_display_(self) -> None:
        from workers.driver import notebook_table

        notebook_table.show(self._client, self._target, self._caption, repr(self))

    def _caption(self) -> str:
        return f"{super()._caption()} of {self._manager!r}"


def add(
    client: Client,
    workers: Any,
    min_workers: int | None,
    timeout: Duration | None,
    connect_timeout: Duration,
    name: str | None = None,
) -> WorkerGroup:
    driver = _driver(client, "add")
    if getattr(script := sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__" and (
        script is not sys.modules["__main__"]
    ):
        raise WorkersError(
            "multiprocessing is running the script again in a new process, and that would add workers again."
            ' Put the script\'s work under `if __name__ == "__main__":`.'
        )
    manager = _as_manager(workers)
    whole_number("min_workers", min_workers, least=0)
    if min_workers and manager.n and min_workers > manager.n:
        raise ValueError(f"min_workers is {min_workers}, but {manager!r} starts only {manager.n}.")
    limit = None if timeout is None else seconds("timeout", timeout)
    name = None if name is None else checked_name(name)
    group = WorkerGroup(driver, manager, seconds("connect_timeout", connect_timeout), name)
    try:
        driver.start_group(requests.StartGroup(group._target, min_workers and int(min_workers), limit))
    except BaseException as error:
        # Restarting a notebook's kernel interrupts it first, and that must not cost a named group its place.
        stays = not group._is_new or (
            name is not None and driver.outlives_its_client and type(error) is KeyboardInterrupt
        )
        if stays:
            error.add_note(f"The group {name!r} stays with the cluster, and the same call joins it again.")
        else:
            group.close()
        driver.after_output()
        if isinstance(error, TimeoutError):
            raise LaunchError(f"The launch timed out, and {'goes on' if stays else 'was cancelled'}: {error}") from None
        if isinstance(error, LaunchError):
            raise error.with_traceback(None) from error.__cause__
        raise
    _offer_joblib_backend()
    return group


def remove(client: Client, ids: Iterable[int | Iterable[int]]) -> None:
    _driver(client, "remove").ask(requests.RemoveWorkers(flatten_ids(ids)))


def _manager_digest(driver: Driver, manager: ClusterManager) -> bytes:
    """A digest that is equal for managers that start the same workers.

    A git branch in `packages` counts by what it holds now.
    """
    from managers.environments import ready
    from workers.driver.descriptions import of_manager
    from workers.named.driver import AttachedDriver
    from workers.named.site import has_changing_sources

    if not has_changing_sources(manager.packages) or manager.builds_on_each_host:
        return of_manager(manager)
    try:
        if not isinstance(driver, AttachedDriver) or driver.site.login.via is None:
            with ready(manager, notify, lambda: True) as prepared:
                python = prepared.python
        else:
            python = None if manager.via else driver.site.built_python(manager)
    except (ManagerError, WorkersError) as error:
        raise LaunchError(f"Could not start the workers of {manager!r}: {error}") from None
    return of_manager(manager) + ascii(python).encode()


def _driver(client: Client, verb: str) -> Driver:
    if not isinstance(client, Driver):
        raise WorkersError(f"Only the driver can {verb} workers, and this is worker {client.my_id}.")
    return client


def _as_manager(workers: Any) -> ClusterManager:
    if isinstance(workers, ClusterManager):
        return workers
    if isinstance(workers, type) and issubclass(workers, ClusterManager):
        raise TypeError(f"add_workers takes a manager, not its class: add_workers({workers.__name__}(4)).")
    if workers is None or hasattr(workers, "__index__"):
        return managers.LocalManager(workers)
    if isinstance(workers, list | tuple):
        manager: ClusterManager = managers.SSHManager(workers)
        return manager
    raise TypeError(f"add_workers takes a manager, a number, or a list of SSH hosts, not {workers!r}.")
