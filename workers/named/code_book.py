"""The modules and states that clients have deposited. Workers have one version of each module."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from workers.coordinator.named_work.store import Store
from workers.errors import WorkersError
from workers.protocol.bundles import bundle, unbundle
from workers.protocol.deposits import Module
from workers.protocol.parcel import Payload
from workers.shipping import foresight, project
from workers.shipping.cache import read

_MODULES, _SERVED, _PARTS = "modules", "served", "states"


class CodeBook:
    def __init__(self, store: Store, notify: Callable[[str], None]) -> None:
        self._store, self._notify = store, notify
        self._modules: dict[str, Module] = {}
        self.parts: dict[int, Payload] = {}
        self.served: dict[str, None] = {}
        """The modules that a worker has asked for, in that order."""
        self._passed_over: set[str] = set()
        """Those of which a newer version was offered while other work ran."""

    def load(self) -> None:
        for modules, _ in map(unbundle, self._store.load(_MODULES)):
            self._modules = {fields[0]: Module(*fields) for fields in modules}
        for names, _ in map(unbundle, self._store.load(_SERVED)):
            self.served = dict.fromkeys(names)
        self.parts = {number: payload for number, (payload,) in map(unbundle, self._store.load(_PARTS))}

    def clear(self) -> None:
        for kind in (_MODULES, _SERVED, _PARTS):
            self._store.clear(kind)

    def add_parts(self, parts: Iterable[tuple[int, Payload]]) -> None:
        for number, payload in parts:
            self.parts[number] = payload
            self._store.put_when_possible(_PARTS, number, bundle(number, [payload]))

    def add_modules(self, offered: Sequence[Module], *, is_in_use: bool) -> tuple[list[str], list[str]]:
        """Returns the names that have got another version, and those that keep their old one because of other work.

        Raises:
            WorkersError: the client or the workers have imported one of those. Nothing has changed.
        """
        differing = [one for one in offered if self._modules.get(one.name, one).stamp != one.stamp]
        if is_in_use and (names := [one.name for one in differing if one.is_imported or one.name in self.served]):
            raise WorkersError(
                f"The cluster is running work with another version of {', '.join(names[:5])}, or with one that was"
                " imported under other arguments or variables, and a worker can have only one. Wait for that work,"
                " stop it with `del cluster.saved[name]`, or attach under another name."
            )
        names = [one.name for one in differing]
        if taken := [one for one in offered if one.name not in self._modules or (one in differing and not is_in_use)]:
            self._modules |= {one.name: one for one in taken}
            self._write_modules()
        self._passed_over = self._passed_over | {*names} if is_in_use else self._passed_over - {*names}
        return ([], names) if is_in_use else (names, [])

    def has(self, name: str) -> bool:
        return name in self._modules or name.partition(".")[0] in project.LIBRARY

    def find(self, name: str) -> tuple[Any, ...] | None:
        """The answer to `FindModule`, for one that it `has`."""
        if name not in self._modules:
            location = project.locate(name)
            return location and (tuple(location), False, read(location.file or "") if location.is_source else None, 0)
        if name not in self.served:
            self.served[name] = None
            self._write_served()
        if name in self._passed_over:
            self._passed_over.remove(name)
            self._notify(f"workers import {name} as it was before you changed it, since earlier work may need it so.")
        return self._modules[name].answer

    def ahead(self, name: str, has: Collection[str]) -> Payload:
        """The answer to `ModulesAhead`."""
        modules: dict[str, Any] = {name: one.answer for name, one in self._modules.items()}
        look_up = functools.cache(self.find) if project.is_of_library(name) else modules.get
        chosen = foresight.choose(name, has, modules, look_up, ())
        answers = {name: answer for name, answer in chosen.items() if answer}  # of others, only a client knows
        states = {answer[3]: self.parts.get(answer[3]) for answer in answers.values()}
        return foresight.packed({**answers}, {number: one for number, one in states.items() if isinstance(one, bytes)})

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._modules.pop(name, None)
            self.served.pop(name, None)
        self._write_modules()
        self._write_served()

    def _write_modules(self) -> None:
        """In one file, as a network file system is slow to make many."""
        self._store.put_when_possible(_MODULES, "", bundle(list(self._modules.values())))

    def _write_served(self) -> None:
        self._store.put_when_possible(_SERVED, "", bundle(list(self.served)))
