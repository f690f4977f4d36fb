"""What scripts leave with a named cluster for the time when they have gone: launch configurations and snapshots."""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from managers import client_context
from managers.base import ClusterManager
from managers.client_context import ClientContext
from workers import cluster_folder
from workers.coordinator.core.allocations import Order
from workers.errors import LaunchError
from workers.named.work.disk import BundleFiles
from workers.protocol.bundles import bundle, unbundle
from workers.protocol.named import LaunchConfig
from workers.protocol.parcel import Payload, Ref
from workers.protocol.transfers import SharedParts
from workers.snapshot import prefetch, project
from workers.snapshot.cache import read

# What each group of a named cluster is launched with, whether or not the client that added it is still there.

_CONFIGS = "groups"
_PARTS = ("manager", "packages", "data")


class LaunchConfigs:
    def __init__(self, store: BundleFiles) -> None:
        self._store = store
        self._by_group: dict[str, tuple[LaunchConfig, dict[str, Any]]] = {}
        self._shared: dict[str, SharedParts] = {}

    def put(self, group: str, sent: Payload) -> bool:
        """Store a group's configuration. True, with no change, if its workers have other packages of `include=`."""
        earlier, (config, parts) = self._by_group.get(group), _opened(sent)
        if earlier is not None and earlier[0].included[""] != config.included[""]:
            return True
        if earlier is not None:  # its workers stand where the first client stood
            config = earlier[0]._replace(included=config.included)
            parts["manager"] = earlier[1]["manager"]
        if earlier is None or config != earlier[0]:
            self._by_group[group] = config, parts
            self._store.put_when_possible(_CONFIGS, group, bundle((group, config), parts.values()))
        return False

    def remove(self, group: str) -> None:
        self._by_group.pop(group, None)
        self._shared.pop(group, None)
        self._store.remove(_CONFIGS, group)

    def load(self, groups: Collection[str]) -> None:
        """Load these groups' configurations, which an earlier coordinator stored. All others are removed."""
        for (group, config), payloads in map(unbundle, self._store.load(_CONFIGS)):
            self._by_group[group] = LaunchConfig(*config), dict(zip(_PARTS, payloads, strict=True))
            if group not in groups:
                self.remove(group)

    def manager_of(self, group: str) -> ClusterManager:
        return _load_manager(*self._by_group[group])

    def script_of(self, group: str) -> tuple[Any, ...]:
        return self._by_group[group][0].script

    def included(self, part: str, group: str, share: Callable[[Payload], Ref]) -> Any:
        config, parts = self._by_group[group]
        if part == "digests":
            return {name: digest for name, digest in config.included.items() if name}
        return self._shared.setdefault(group, SharedParts()).if_large(part, parts[part], share)

    @contextlib.contextmanager
    def launching(self, order: Order, group: str) -> Iterator[None]:
        config, stem = (
            self._by_group[group][0],
            os.path.join(self._store.folder, cluster_folder.GUARDS, order.name),
        )
        token = client_context.current.set(ClientContext(config.folder, config.variables, stem))
        try:
            yield
        finally:
            client_context.current.reset(token)


def manager_in(sent: Payload) -> ClusterManager:
    return _load_manager(*_opened(sent))


def _opened(sent: Payload) -> tuple[LaunchConfig, dict[str, Any]]:
    head, payloads = unbundle(sent)
    return LaunchConfig(*head), dict(zip(_PARTS, payloads, strict=True))


def _load_manager(config: LaunchConfig, parts: dict[str, Any]) -> ClusterManager:
    """Unpickle a manager: the one thing of the user's that is loaded in this process, since it launches from here."""
    sys.path += [folder for folder in config.script[0] or () if folder not in sys.path]
    try:
        manager: ClusterManager = pickle.loads(parts["manager"].parts[0])
    except ImportError as error:
        raise LaunchError(
            f"The cluster's coordinator runs in {sys.executable}, and cannot load this manager: {error}. Give attach a"
            " python= that has it."
        ) from None
    return manager


# The snapshots that scripts have deposited, each for as long as some work needs it, and the library's own code.

_SNAPSHOTS, _OWN_FILE_FROM = "snapshots", 256 << 10
_OF_EARLIER_RELEASES = ("modules", "served", "states")
"""The kinds of entry that earlier releases stored. Only the workers that ran then could use them."""


class Snapshots:
    def __init__(self, store: BundleFiles) -> None:
        self._store = store
        self.parts: dict[int, Payload] = {}
        self._needs: dict[int, Sequence[int]] = {}
        self._files: dict[int, list[int]] = {}
        """The numbers of the parts in each file."""
        self._kept_for: Collection[int] = ()

    def load(self) -> None:
        for (file, needs), payloads in map(unbundle, self._store.load(_SNAPSHOTS)):
            self._files[file] = list(needs := dict(needs))
            self._needs |= needs
            self.parts.update(zip(needs, payloads, strict=True))

    def clear(self) -> None:
        for kind in (_SNAPSHOTS, *_OF_EARLIER_RELEASES):
            self._store.clear(kind)

    def add(self, needs: dict[int, Sequence[int]], parts: Sequence[tuple[int, Payload]]) -> list[int]:
        """Store parts of a snapshot, and return those missing. `needs` lists all, each with those it refers to."""
        self._needs |= needs
        self._kept_for = ()
        self.parts.update(parts)
        # Sites limit the number of files, and a project may have thousands of modules.
        small = [number for number, payload in parts if len(payload) < _OWN_FILE_FROM]
        large = [[number] for number, payload in parts if len(payload) >= _OWN_FILE_FROM]
        for numbers in filter(None, [small, *large]):
            self._files[file := int.from_bytes(os.urandom(7))] = numbers
            about = file, [(number, needs[number]) for number in numbers]
            self._store.put_when_possible(_SNAPSHOTS, file, bundle(about, [self.parts[number] for number in numbers]))
        return [number for number in needs if number not in self.parts]

    def keep_only(self, snapshots: Collection[int]) -> None:
        if snapshots == self._kept_for:
            return
        needed, self._kept_for = set(snapshots), snapshots
        for number in (waiting := list(needed)):
            waiting += (more := set(self._needs.get(number, ())) - needed)
            needed |= more
        for number in self._needs.keys() - needed:
            del self._needs[number]
            self.parts.pop(number, None)
        for file in [file for file, numbers in self._files.items() if needed.isdisjoint(numbers)]:
            del self._files[file]
            self._store.remove(_SNAPSHOTS, file)


def library_module(name: str) -> tuple[Any, ...] | None:
    """The answer to `FindModule`."""
    location = project.locate(name)
    return location and (tuple(location), False, read(location.file or "") if location.is_source else None, "")


def library_ahead(name: str, has: Collection[str]) -> Payload:
    """The answer to `ModulesAhead`. Of the project's modules, only a script knows."""
    is_ours = project.is_of_library(name)
    return prefetch.packed(
        prefetch.choose_modules(name, has, (), functools.cache(library_module), ()) if is_ours else {}
    )
