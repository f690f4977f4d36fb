"""The script between two changes, and the snapshot that each call made meanwhile gets of it."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from workers.serialize import generators
from workers.serialize.homes import Home
from workers.state import reach
from workers.state.lasting import pickled_or_why_not
from workers.state.manifest import Kind, Manifest, Part, Reference, described, part_of
from workers.state.surroundings import describes_a_machine
from workers.state.tables import Slot, WatchedModule

Files = tuple[dict[str, dict[str, tuple[int, bool]]], list[Part]]
"""`Manifest.files`, and their parts."""
_MOST_USES = 512
_ONLY_COMPUTE = frozenset({
    "builtins", "bisect", "cmath", "collections", "copy", "dataclasses", "enum", "functools", "heapq", "itertools",
    "math", "numpy", "operator", "pandas", "random", "scipy", "statistics", "time", "torch", "types", "typing",
    "cloudpickle", "workers",  # they put the call together
})  # fmt: skip


class Changing(NamedTuple):
    """The parts of a snapshot that are looked at only for the calls that may use them. The watcher has these."""

    large: Callable[[Home, bool], Slot | None]
    claimed: Callable[[Collection[str]], dict[str, int]]
    lasting: Callable[[Collection[str], bool], dict[str, bytes | str]]
    asked_for: set[Home]
    """The large values that a call has used without naming them."""


class _Use:
    """What some code may use."""

    def __init__(self, found: reach.Reach, modules: Mapping[str, WatchedModule]) -> None:
        self.reach = found
        self.large = [
            (name, path) for name, one in modules.items() for path in one.large_paths if path[0] in found.names
        ]
        self.generators = [
            (f"{name} {path} {number}", generator)
            for name, one in modules.items()
            for path, held in one.generators()
            if path[0] in found.names
            for number, generator in enumerate(held)
            if generators.behind(generator) is generator
        ]
        self.members: list[Any] = []
        self.patches: list[tuple[Home, Any]] = []
        self.snapshots: dict[bool, tuple[object, Part]] = {}
        """The last, by whether the script waited, with all in it that may differ from call to call."""

    def find_patches(self) -> list[tuple[Home, Any]]:
        named = [
            (home, key, inside[key]) for home, inside in self.reach.holders for key in self.reach.names if key in inside
        ]
        if [id(one[2]) for one in named] != [id(one[2]) for one in self.members]:
            self.members = named
            self.patches = sorted(
                (((home[0], (*home[1], key)), one) for home, key, one in named if reach.is_a_patch(one)),
                key=lambda pair: pair[0],
            )
        return self.patches


class Moment:
    def __init__(
        self, base: Manifest, parts: list[Part], modules: Mapping[str, WatchedModule], changing: Changing
    ) -> None:
        """`base` has all that does not depend on the call."""
        self.base, self._parts, self._modules, self._changing = base, parts, dict(modules), changing
        self._environment = dict(os.environ)
        self._uses: dict[Hashable, _Use] = {}
        self._index: reach.Index | None = None

    def forget_uses(self) -> None:
        """A large value has been looked into, and has shown more code."""
        self._uses, self._index = {}, None

    def generators(self, code: Iterable[Any]) -> list[tuple[str, Any]]:
        """Those in modules that this code may draw from, each with the name by which a worker knows its own."""
        if (use := self._use(code)).large:
            use = self._checked(code)[0]
        return use.generators

    def only_computes(self, code: Iterable[Any]) -> bool:
        """Whether it names no library through which it could reach the world without writing."""
        return self._use(code).reach.libraries <= _ONLY_COMPUTE

    def snapshot(
        self,
        code: Iterable[Any],
        files: Files,
        *,
        waits: bool,
        outlives_script: bool = False,
        has_handles: bool = False,
    ) -> Part:
        """For work that has this code in it. If it `outlives_script`, nothing can be asked later."""
        use, large = self._checked(code, again=True)
        if outlives_script:
            others = [(name, path) for name, one in self._modules.items() for path in one.large_paths]
            large |= {
                home: slot for home in others if home not in large and (slot := self._changing.large(home, False))
            }
        waits &= not outlives_script
        patches = {home: pickled_or_why_not(value) for home, value in use.find_patches()} if use.reach.holders else {}
        entries = {home: slot.entry for home, slot in large.items()}
        lasting = self._changing.lasting(use.reach.names, has_handles or use.reach.looks_up_names)
        varying = entries, self._changing.claimed(use.reach.names), patches, files[0], lasting
        if (last := use.snapshots.get(waits)) is None or last[0] != varying:
            pickles = {one: part_of(one) for one in (*patches.values(), *lasting.values()) if isinstance(one, bytes)}
            manifest = self.base._replace(
                clock=max([self.base.clock, *varying[1].values(), *(one.written_at for one in entries.values())]),
                large=entries,
                variables=self._variables(use.reach.strings),
                claimed=varying[1],
                patches={home: _reference(one, pickles) for home, one in patches.items()},
                lasting={name: _reference(one, pickles) for name, one in lasting.items()},
                imports=self._subclassing() if "__subclasses__" in use.reach.names else (),
                files=files[0],
                script_waits=waits and any(one.large_paths for one in self._modules.values()),
            )
            parts = [*(slot.part for slot in large.values()), *pickles.values()]
            needed = [*self._parts, *files[1], *(part for part in parts if isinstance(part, Part))]
            last = use.snapshots[waits] = varying, described(manifest, needed)
        return last[1]

    def _use(self, code: Iterable[Any]) -> _Use:
        if (use := self._uses.get(key := reach.key_of(code))) is None:
            if self._index is None:
                self._index = self._make_index()
            if len(self._uses) >= _MOST_USES:
                self._uses.clear()
            use = self._uses[key] = _Use(reach.reach(code, self._index), self._modules)
        return use

    def _checked(self, code: Iterable[Any], *, again: bool = False) -> tuple[_Use, dict[Home, Slot]]:
        """With the large values that it may use. Each may hold code that names others."""
        use, large, checked = self._use(code), dict[Home, Slot](), set[Home]()
        while due := [home for home in (*use.large, *self._changing.asked_for) if home not in checked]:
            checked.update(due)
            for home in due:
                is_due = again or (home[0] in self._modules and not self._modules[home[0]].has_looked_into(home[1]))
                if is_due and (slot := self._changing.large(home, True)) is not None:
                    large[home] = slot
            use = self._use(code)
        return use, large

    def _make_index(self) -> reach.Index:
        index: dict[Any, list[Any]] = {}
        for one in self._modules.values():
            index[one.module] = list(one.leads)
            for name, leads in one.leads.items():
                index.setdefault(name, []).extend(leads)
        return index

    def _variables(self, strings: Collection[str]) -> dict[str, str | None]:
        read = (name for name in sorted(strings) if name.isupper() or name in self._environment)
        return {name: self._environment.get(name) for name in read if not describes_a_machine(name)} | dict(
            self.base.variables
        )

    def _subclassing(self) -> tuple[str, ...]:
        """The modules that add to what `__subclasses__` gives for a class of another."""

        def extends_another(value: Any, module: str) -> bool:
            return isinstance(value, type) and any(
                base.__module__ in self._modules.keys() - {module} for base in value.__bases__
            )

        own = (
            (name, slot)
            for name, one in self._modules.items()
            for slot in one.slots.values()
            if slot.entry.kind is Kind.OWN
        )
        return tuple(dict.fromkeys(name for name, slot in own if extends_another(slot.value, name)))


def _reference(pickled: bytes | str, parts: Mapping[bytes, Part]) -> Reference | str:
    return pickled if isinstance(pickled, str) else parts[pickled].reference
