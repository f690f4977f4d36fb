"""Cluster: a driver with its own workers, ids and settings."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, MutableMapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from workers.api import (
    calls,
    everywhere,
    exiting,
    handles,
    launching,
    map_run,  # noqa: F401 - now, while the first workers start, and not in the first map
    maps,
    roster,
)
from workers.client.base import current
from workers.client.options import Duration, seconds, with_hints
from workers.coordinator.coordinator import Settings
from workers.driver.driver import Driver
from workers.driver.local import LocalDriver
from workers.driver.output import Output
from workers.named.coordinator import NamedCoordinator
from workers.net.listening import Binding, Listen
from workers.signal_handlers import interruptible, uncaught_error

P = ParamSpec("P")
T = TypeVar("T")

open_drivers: list[Driver] = []


def _local_driver(output: Output, settings: Settings) -> Driver:
    return LocalDriver(output, settings, NamedCoordinator)


def _method(function: Callable[P, T]) -> Callable[Concatenate["Cluster", P], T]:
    @functools.wraps(function)
    def on_this_cluster(self: "Cluster", /, *args: P.args, **kwargs: P.kwargs) -> T:
        chosen = current.chosen.set(self._driver)
        try:
            return function(*args, **kwargs)
        finally:
            current.chosen.reset(chosen)

    del on_this_cluster.__wrapped__  # or `help` would drop the function's first parameter for `self`
    return on_this_cluster


class Cluster:
    """A driver with workers of its own. In a `with` block it is the current cluster, and at the end it is closed.

    The module's functions act on a default cluster, so most scripts need none. They are all methods here too.

    Args:
        echo: show the workers' output as it comes.
        log_dir: also write it to `worker-ID.log` in this folder.
        listen: where workers may connect: an address, an interface, a port, a range of ports, or both, as in
            `"ib0:9000-9100"`. By default any port on all interfaces.
        liveness: seconds without a sign of life after which a worker is lost.
        lease: how long workers and SSH relays hold on for a driver that they cannot reach.
        debug: a call that raises waits in the debugger, at this terminal or in this notebook.

    Raises:
        ValueError: `listen`, `liveness` or `lease` makes no sense.
        OSError: `log_dir` cannot be made.

    A thread uses the cluster of its own `with` block. A thread that has none uses the latest block in the process.

    `listen`:
        - It takes forms such as `"10.0.0.5"`, `"login1-ib"`, `"ib0"`, `9000`, `range(9000, 9101)`, `"[fd00::5]:9000"`
          and `("ib0", range(9000, 9101))`. An interface stands for its first address, IPv4 if it has one.
        - The first `add_workers` that needs the port opens it, or raises LaunchError.
        - It does not apply to local workers, to the relay behind SSH, or to a worker's own ports. Link-local IPv6
          addresses are not used.

    Output:
        - Its order is kept within each stream. If the script's output goes to a file, a worker's progress bar is
          written every 30 s and when it ends.
        - A slow reader, such as `| less`, loses nothing: the rest waits in a temporary file. If that would use over
          half of the free space there, all work waits for the reader.
        - A call or map returns after its output has been shown, unless the reader has taken nothing for a second. A
          timeout or an error waits a second at most. The script's end waits for the rest, unless you press Ctrl-C.
        - Files in `log_dir` are appended to. While that disk is full, a marker says how much is missing.
    """

    _make_driver: Callable[[Output, Settings], Driver] = _local_driver

    @with_hints
    def __init__(
        self,
        *,
        echo: bool = True,
        log_dir: str | os.PathLike[str] | None = None,
        listen: Listen = None,
        liveness: Duration = 60,
        lease: Duration = "5m",
        debug: bool = False,
    ) -> None:
        liveness = seconds("liveness", liveness, zero=False)
        binding = Binding.parse(listen)
        folder = None if log_dir is None else os.path.abspath(os.path.expanduser(log_dir))
        settings = Settings(binding, liveness, folder, seconds("lease", lease), bool(debug))
        self._driver: Driver = Cluster._make_driver(Output(echo, folder), settings)
        open_drivers.append(self._driver)

    def close(self) -> None:
        """End its workers and cancel its jobs. It waits for `remote_do`; other calls fail with WorkerLost."""
        close_driver(self._driver)

    @functools.cached_property
    def saved(self) -> MutableMapping[str, Any]:
        """Futures, handles and channels by name, and the jobs of named maps. They outlive the client of `attach`.

        An assignment replaces the old value once the new one is on disk. It is refused if a map has the name. Saving a
        kept value waits for the futures among its call's arguments. Saving a call also saves the calls that it waits
        for. `del` on a named map stops it, and deletes its results.
        """
        from workers.named.saved import Saved

        return Saved(self._driver)

    def __enter__(self) -> "Cluster":
        current.stack.append(self._driver)
        current.blocks.set((*current.blocks.get(), self._driver))
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    add_workers = _method(launching.add_workers)
    remove_workers = _method(launching.remove_workers)
    worker_ids = _method(roster.worker_ids)
    worker_info = _method(roster.worker_info)
    worker_logs = _method(roster.worker_logs)
    worker_stacks = _method(roster.worker_stacks)
    report = _method(roster.report)
    my_id = _method(roster.my_id)
    interrupt = _method(roster.interrupt)
    remote_call = _method(calls.remote_call)
    remote_call_fetch = _method(calls.remote_call_fetch)
    remote_do = _method(calls.remote_do)
    remote_gang = _method(calls.remote_gang)
    remote_keep = _method(handles.remote_keep)
    share = _method(handles.share)
    per_worker = _method(handles.per_worker)
    everywhere = _method(everywhere.everywhere)
    pmap = _method(maps.pmap)
    pimap = _method(maps.pimap)
    remote_map = _method(maps.remote_map)
    preduce = _method(maps.preduce)


def default_driver() -> Driver:
    return Cluster()._driver


def close_driver(driver: Driver, error: BaseException | None = None) -> None:
    exiting.end(driver, lambda: _close(driver), error or sys.exception())


def _close(driver: Driver) -> None:
    with contextlib.suppress(ValueError):  # one by one, since other threads add theirs meanwhile
        while True:
            current.stack.remove(driver)
    current.blocks.set(tuple(block for block in current.blocks.get() if block is not driver))
    driver.close()
    if driver in open_drivers:
        open_drivers.remove(driver)


@atexit.register
def _close_all() -> None:
    for driver in open_drivers[::-1]:
        with interruptible():  # workers leave when their links close, and the janitor cancels the jobs
            close_driver(driver, uncaught_error())


def _disown_all() -> None:
    for driver in open_drivers:  # they stay listed: collecting them would close descriptors that the parent uses
        driver.disown()
    current.stack.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
