"""What the driver tells workers about code: where they start from, the project's modules, and every reload."""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from managers.base import HASH_SEED
from managers.launch import ManagerError
from workers.client.base import NO_STATE
from workers.errors import WorkersError
from workers.protocol.parcel import Payload
from workers.serialize import functions, pickling
from workers.shipping import project
from workers.shipping.sources import report_edit, sources
from workers.state.watcher import watcher

if TYPE_CHECKING:
    from workers.client.local import Hub
    from workers.coordinator.core.membership import Worker

# Much of workers.shipping is imported inside the methods: that way it loads while the first workers are starting.

_PUSH_SECONDS = 30


class Contents(NamedTuple):
    packages: Payload
    data: Payload
    """With the names of those that are executable, and of those that the worker also has as modules."""
    digests: dict[str, str]
    """Of each data file."""


class Shipment:
    """The files that one launch's `include=` names. Its methods block.

    Raises:
        ManagerError: they cannot be sent.
    """

    def __init__(self, entries: tuple[str, ...]) -> None:
        from workers.shipping.include import resolve

        self._lock = threading.Lock()
        try:
            self._files = resolve(entries)
            self._stamps, self._contents = self._stamp(), self._read()
        except (OSError, ValueError) as error:
            raise ManagerError(str(error)) from None

    def contents(self) -> Contents:
        """As they are now, or a worker that shares the driver's folder would take an edited file for a stranger's."""
        with self._lock, contextlib.suppress(OSError):  # if one is gone, the last reading stands
            if (stamps := self._stamp()) != self._stamps:
                self._stamps, self._contents = stamps, self._read()
        return self._contents

    def _stamp(self) -> list[tuple[int, int]]:
        origins = [*self._files.packages.values(), *self._files.data.values()]
        return [(status.st_mtime_ns, status.st_size) for status in map(os.stat, origins)]

    def _read(self) -> Contents:
        from workers.shipping import cache

        packages, data = self._files
        files = project.read_files(data)
        executable = {path for path, origin in data.items() if os.stat(origin).st_mode & 0o100}
        importable = set(packages.values())
        modules = {path for path, origin in data.items() if origin.endswith(".py") and origin in importable}
        return Contents(
            pickling.dumps(project.read_files(packages)),
            pickling.dumps((files, executable, modules)),
            {path: cache.digest({path: content}) for path, content in files.items()},
        )


class Code:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._following = False
        self._shadowed: list[str] = []
        self._served: set[str] = set()

    def follow(self) -> None:
        """Call for each `add_workers`, before any of its workers is admitted. Blocks."""
        if not self._following:
            self._following = True
            import_module("workers.node.settings")  # here, and not on the loop
            sources.listeners.append(self._changed)
        self._shadowed = sorted(project.shadowed_names())
        sources.follow()

    def close(self) -> None:
        if self._following:
            sources.listeners[:] = [listener for listener in sources.listeners if listener != self._changed]

    def settings(self, worker: "Worker") -> tuple[Callable[..., int], tuple[Any, ...]]:
        """A runner's first call, and its arguments."""
        from workers.node.settings import Launch, apply

        same_installation = worker.order.loopback and worker.identity.executable == sys.executable
        search_path = project.search_path() if same_installation else None
        includes = worker.order.shipment is not None
        direct_line = worker.direct.offer() if worker.order.loopback else None
        manager = worker.order.fleet.manager
        hash_seed = manager.worker_environment().get("PYTHONHASHSEED", HASH_SEED)
        launch = Launch(worker.order.state.reference, list(manager.env), manager.cwd is not None, hash_seed)
        return apply, (worker.id, search_path, self._shadowed, includes, not worker.restarts, direct_line, launch)

    def find_module(self, name: str) -> tuple[Any, ...] | None:
        """Its location, whether it is the project's, its source, and the state in which it was imported. Blocks."""
        self._served.add(name)
        if (version := sources.version(name)) is None:
            return None
        report_edit(version)
        state = watcher.at_import.get(name, NO_STATE)
        return tuple(version.location), version.location.in_project, version.source, state.number

    def _changed(self, names: list[str], in_place: bool) -> None:
        """In the thread that reloads. It waits, so that its next call cannot overtake the change."""
        from workers.shipping.reloading import run_again

        functions.forget_all()
        if self._served.isdisjoint(names):
            return
        call = pickling.dumps(run_again), pickling.dumps(((names, in_place), {}))

        async def push() -> None:
            self._hub.replay.run_first(*call)

        with contextlib.suppress(WorkersError, TimeoutError):  # it is closed, or closing
            pushed = self._hub.on_loop(lambda: self._hub.io.spawn(push()))
            if asyncio._get_running_loop() is not self._hub.io.loop:
                pushed.result(_PUSH_SECONDS)
