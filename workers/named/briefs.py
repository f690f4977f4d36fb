"""What each group of a named cluster is launched with, whether or not the client that added it is still there."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from managers import client_context
from managers.base import ClusterManager
from managers.client_context import ClientContext
from workers import cluster_folder
from workers.coordinator.core.allocations import Order
from workers.coordinator.named_work.store import Store
from workers.errors import LaunchError
from workers.protocol.bundles import bundle, unbundle
from workers.protocol.deposits import Brief
from workers.protocol.parcel import Payload, Ref
from workers.protocol.transfers import SharedParts

_BRIEFS = "groups"
_PARTS = ("manager", "packages", "data")


class Briefs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_group: dict[str, tuple[Brief, dict[str, Any]]] = {}
        self._shared: dict[str, SharedParts] = {}

    def put(self, group: str, sent: Payload) -> bool:
        """Returns whether the group's workers have other installed packages of `include=`. Then nothing changes."""
        earlier, (brief, parts) = self._by_group.get(group), _opened(sent)
        if earlier is not None and earlier[0].included[""] != brief.included[""]:
            return True
        if earlier is not None:  # its workers stand where the first client stood
            brief = earlier[0]._replace(included=brief.included)
            parts["manager"] = earlier[1]["manager"]
        if earlier is None or brief != earlier[0]:
            self._by_group[group] = brief, parts
            self._store.put_when_possible(_BRIEFS, group, bundle((group, brief), parts.values()))
        return False

    def remove(self, group: str) -> None:
        self._by_group.pop(group, None)
        self._shared.pop(group, None)
        self._store.remove(_BRIEFS, group)

    def load(self, groups: Collection[str]) -> None:
        """These, from an earlier coordinator. All others are removed."""
        for (group, brief), payloads in map(unbundle, self._store.load(_BRIEFS)):
            self._by_group[group] = Brief(*brief), dict(zip(_PARTS, payloads, strict=True))
            if group not in groups:
                self.remove(group)

    def manager_of(self, group: str) -> ClusterManager:
        return _load_manager(*self._by_group[group])

    def script_of(self, group: str) -> tuple[Any, ...]:
        return self._by_group[group][0].script

    def included(self, part: str, group: str, share: Callable[[Payload], Ref]) -> Any:
        brief, parts = self._by_group[group]
        if part == "digests":
            return {name: digest for name, digest in brief.included.items() if name}
        return self._shared.setdefault(group, SharedParts()).if_large(part, parts[part], share)

    @contextlib.contextmanager
    def launching(self, order: Order, group: str) -> Iterator[None]:
        brief, stem = (
            self._by_group[group][0],
            os.path.join(self._store.folder, cluster_folder.GUARDS, order.name),
        )
        token = client_context.current.set(ClientContext(brief.folder, brief.variables, stem))
        try:
            yield
        finally:
            client_context.current.reset(token)


def manager_in(sent: Payload) -> ClusterManager:
    return _load_manager(*_opened(sent))


def _opened(sent: Payload) -> tuple[Brief, dict[str, Any]]:
    head, payloads = unbundle(sent)
    return Brief(*head), dict(zip(_PARTS, payloads, strict=True))


def _load_manager(brief: Brief, parts: dict[str, Any]) -> ClusterManager:
    """The one thing of the user's that is loaded in this process, since it is here that it launches."""
    sys.path += [folder for folder in brief.script[0] or () if folder not in sys.path]
    try:
        manager: ClusterManager = pickle.loads(parts["manager"].parts[0])
    except ImportError as error:
        raise LaunchError(
            f"The cluster's coordinator runs in {sys.executable}, and cannot load this manager: {error}. Give attach a"
            " python= that has it."
        ) from None
    return manager
