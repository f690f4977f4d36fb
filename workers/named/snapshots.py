"""The snapshots that scripts have deposited, each for as long as some work needs it, and the library's own code."""

import functools
import os
from collections.abc import Collection, Sequence
from typing import Any

from workers.coordinator.named_work.store import Store
from workers.protocol.bundles import bundle, unbundle
from workers.protocol.parcel import Payload
from workers.shipping import foresight, project
from workers.shipping.cache import read

_PARTS, _OWN_FILE_FROM = "snapshots", 256 << 10
_OF_EARLIER_RELEASES = ("modules", "served", "states")
"""Only the workers that ran then could use these."""


class Snapshots:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.parts: dict[int, Payload] = {}
        self._needs: dict[int, Sequence[int]] = {}
        self._files: dict[int, list[int]] = {}
        """The parts in each."""
        self._kept_for: Collection[int] = ()

    def load(self) -> None:
        for (file, needs), payloads in map(unbundle, self._store.load(_PARTS)):
            self._files[file] = list(needs := dict(needs))
            self._needs |= needs
            self.parts.update(zip(needs, payloads, strict=True))

    def clear(self) -> None:
        for kind in (_PARTS, *_OF_EARLIER_RELEASES):
            self._store.clear(kind)

    def add(self, needs: dict[int, Sequence[int]], parts: Sequence[tuple[int, Payload]]) -> list[int]:
        """`needs` has all the parts of a snapshot, each with those that it refers to. Returns those still missing."""
        self._needs |= needs
        self._kept_for = ()
        self.parts.update(parts)
        # Sites limit the number of files, and a project may have thousands of modules.
        small = [number for number, payload in parts if len(payload) < _OWN_FILE_FROM]
        large = [[number] for number, payload in parts if len(payload) >= _OWN_FILE_FROM]
        for numbers in filter(None, [small, *large]):
            self._files[file := int.from_bytes(os.urandom(7))] = numbers
            about = file, [(number, needs[number]) for number in numbers]
            self._store.put_when_possible(_PARTS, file, bundle(about, [self.parts[number] for number in numbers]))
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
            self._store.remove(_PARTS, file)


def library_module(name: str) -> tuple[Any, ...] | None:
    """The answer to `FindModule`."""
    location = project.locate(name)
    return location and (tuple(location), False, read(location.file or "") if location.is_source else None, "")


def library_ahead(name: str, has: Collection[str]) -> Payload:
    """The answer to `ModulesAhead`. Of the project's modules, only a script knows."""
    is_ours = project.is_of_library(name)
    return foresight.packed(foresight.choose(name, has, (), functools.cache(library_module), ()) if is_ours else {})
