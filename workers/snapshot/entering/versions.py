"""What a worker keeps apart for each script: versions of modules, the writes of `everywhere`, and patches."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from workers.errors import PayloadError
from workers.serialize import homes
from workers.serialize.by_value import Write
from workers.serialize.homes import Absent, Home, Path
from workers.snapshot import contents
from workers.snapshot.entering.copies import ModuleCopy
from workers.snapshot.manifest import AtImport, Reference, Table

# Which version of each project module a worker has in `sys.modules`. Those that other work needs are set aside.

_MOST_SET_ASIDE = 4


class LoadedModule(NamedTuple):
    copy: ModuleCopy
    source: tuple[str | None, int]
    """Its file in the script, and the digest of its text."""
    inputs: object
    """What else its import depended on, but for the values that its table sets right."""
    script: int
    imports: frozenset[str]
    """The modules that its import statements may name."""


class ModuleVersions:
    """The project's modules on a worker: those in use, and those set aside.

    A package is exchanged whole, with all that import it, since their classes and functions refer to each other.
    """

    def __init__(self) -> None:
        self.active: dict[str, LoadedModule] = {}
        self._aside: list[tuple[dict[str, LoadedModule], dict[str, Any], dict[str, LoadedModule]]] = []
        """The groups set aside: what left together, its entries of `sys.modules`, and what stayed that it may use."""

    def dependents(self, changed: Iterable[str], unit: Callable[[str], str] = str) -> set[str]:
        """The `changed` modules, and those that may have taken something from them."""
        found, size = set(map(unit, changed)), 0
        while size != (size := len(found)):
            found |= {unit(name) for name, one in self.active.items() if not found.isdisjoint(map(unit, _needs(one)))}
        return {name for name in self.active if unit(name) in found}

    def imported_along_with(self, imports: Collection[str]) -> list[ModuleCopy]:
        for name in (names := [name for name in imports if name in self.active]):
            names += (self.active[name].imports & self.active.keys()).difference(names)
        return [self.active[name].copy for name in names]

    def drop(self, names: Collection[str]) -> bool:
        """Drop these modules and all that import them. Returns whether there were any."""
        self._aside = []  # or one of those could take the place of a module that is yet to be imported
        has_changed, self._aside = self.switch(lambda name, _: name not in names), []
        return has_changed

    def switch(self, is_wanted: Callable[[str, LoadedModule], bool]) -> bool:
        """Set unwanted modules aside, and bring wanted ones back. Returns whether a name now means another module."""
        leaving = self.dependents((name for name, one in self.active.items() if not is_wanted(name, one)), _package)
        if leaving:
            packages = set(map(_package, leaving))
            modules = {name: sys.modules.pop(name) for name in list(sys.modules) if _package(name) in packages}
            gone = {name: self.active.pop(name) for name in list(self.active) if name in leaving}
            stayed = {
                one.name: self.active[one.name]
                for left in gone.values()
                for one in self.imported_along_with(left.imports)
            }
            self._aside = [*self._aside[1 - _MOST_SET_ASIDE :], (gone, modules, stayed)]
        for aside in self._aside[::-1]:
            gone, modules, stayed = aside
            has_room = sys.modules.keys().isdisjoint(modules) and all(
                self.active.get(name) is stayed[name] for name in stayed
            )
            if has_room and all(is_wanted(*pair) for pair in gone.items()):
                self._aside = [one for one in self._aside if one is not aside]
                self.active |= gone
                sys.modules.update(modules)
                leaving |= gone.keys()
        return bool(leaving)


def _package(name: str) -> str:
    return name.partition(".")[0]


def _needs(loaded: LoadedModule) -> frozenset[str]:
    """The modules that it imports, and those whose objects the script has put into it."""
    return loaded.imports.union(loaded.copy.table.uses) if loaded.copy.table else loaded.imports


# What `everywhere` has written into a worker's modules. It stays for its script, until that writes it too.

ANY_SCRIPT = 0
"""The script id for the writes of imports that only workers have made."""
Observed = dict[Path, tuple[Any, int]]


class Writes:
    def __init__(self) -> None:
        self._by_script: dict[int, dict[str, dict[Path, Write]]] = {}

    def note(self, script: int, module: str, path: Path, write: Write) -> None:
        writes = self._by_script.setdefault(script, {}).setdefault(module, {})
        for below in [one for one in writes if one[: len(path)] == path]:
            del writes[below]
        writes[path] = write

    def forget(self, states: Collection[int]) -> None:
        for modules in self._by_script.values():
            for name, writes in modules.items():
                modules[name] = {path: write for path, write in writes.items() if write.state not in states}

    def own(self, script: int, module: str) -> dict[Path, Write]:
        return self._by_script.get(script, {}).get(module, {})

    def seen_by(self, script: int, module: str) -> dict[Path, Write]:
        return self.own(ANY_SCRIPT, module) | self.own(script, module)

    def ids_held(self, module: str) -> set[int]:
        """The ids of the objects that any script's writes hold."""
        return {id(write.value) for script in self._by_script for write in self.own(script, module).values()}

    def globals_in_force(self, script: int, table_of: Callable[[str], Table | None]) -> dict[str, dict[str, Any]]:
        """The globals that `everywhere` has written and the script has not written since, by module and name."""
        found: dict[str, dict[str, Any]] = {}
        for module in self._by_script.get(script, ()):
            entries = table.entries if (table := table_of(module)) else {}
            for path, write in self.seen_by(script, module).items():
                is_later = write.clock >= getattr(entries.get(path), "written_at", 0)
                if len(path) == 1 and write.value is not Absent and is_later:
                    found.setdefault(module, {})[str(path[0])] = write.value
        return found


def differences(before: Observed, after: Observed) -> dict[Path, Any]:
    pairs = ((path, before.get(path, (Absent, 0)), after.get(path, (Absent, 0))) for path in before | after)
    return {path: now[0] for path, then, now in pairs if not contents.is_same(then[0], now[0]) or then[1] != now[1]}


# Values that a worker puts in place for a while: the script's patches of libraries, and what an import once saw.


class FollowedPatches:
    def __init__(self, load: Callable[[Reference], Any]) -> None:
        self._load = load
        self._made: dict[Home, tuple[object, contextlib.ExitStack]] = {}

    def follow(self, patches: Mapping[Home, Reference | str]) -> None:
        for home in [home for home, (content, _) in self._made.items() if patches.get(home) != content]:
            self._made.pop(home)[1].close()
        for (module, path), content in patches.items():
            if isinstance(content, str):
                raise PayloadError(
                    f"The script has replaced {contents.describe(module, path)}, and {content}. Patch it inside the"
                    " function that you call."
                )
        # All are loaded first, as one may hold the library's own object that another replaces.
        due = {home: self._load(content) for home, content in patches.items() if home not in self._made}  # type: ignore[arg-type]
        for (module, path), value in due.items():
            self._made[module, path] = patches[module, path], (undo := contextlib.ExitStack())
            holder = homes.find((module, path[:-1]))
            if not contents.is_same(contents.member(holder, path[-1]), value):  # as after a setting has followed
                contents.lend(holder, path[-1], value, undo)


def lend_values(state: AtImport, afterwards: contextlib.ExitStack, modules: Collection[str]) -> None:
    for (module, path), payload in state.values.items():
        if module in modules and (holder := contents.at(sys.modules.get(module), path[:-1])) is not Absent:
            with contextlib.suppress(Exception):
                lent, earlier = pickle.loads(payload), contents.member(holder, path[-1])
                if type(earlier) not in (list, set, dict) or earlier != lent:  # the import may add to it
                    contents.lend(holder, path[-1], lent, afterwards)
