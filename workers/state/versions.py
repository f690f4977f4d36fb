"""Which version of each project module a worker has in `sys.modules`. Those that other work needs are set aside."""

import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from workers.state.copies import ModuleCopy

_MOST_SET_ASIDE = 4


class Loaded(NamedTuple):
    copy: ModuleCopy
    source: tuple[str | None, int]
    """Its file in the script, and the digest of its text."""
    inputs: object
    """What else its import depended on, but for the values that its table sets right."""
    script: int
    imports: frozenset[str]
    """The modules that its import statements may name."""


class Versions:
    """A package is exchanged whole, with all that import it, since their classes and functions refer to each other."""

    def __init__(self) -> None:
        self.active: dict[str, Loaded] = {}
        self._aside: list[tuple[dict[str, Loaded], dict[str, Any], dict[str, Loaded]]] = []
        """Each has what left together, its entries of `sys.modules`, and what stayed that it may refer to."""

    def dependents(self, changed: Iterable[str], unit: Callable[[str], str] = str) -> set[str]:
        """These, and the modules that may have taken something from them."""
        found, size = set(map(unit, changed)), 0
        while size != (size := len(found)):
            found |= {unit(name) for name, one in self.active.items() if not found.isdisjoint(map(unit, _needs(one)))}
        return {name for name in self.active if unit(name) in found}

    def imported_along_with(self, imports: Collection[str]) -> list[ModuleCopy]:
        for name in (names := [name for name in imports if name in self.active]):
            names += (self.active[name].imports & self.active.keys()).difference(names)
        return [self.active[name].copy for name in names]

    def drop(self, names: Collection[str]) -> bool:
        """With all that import them. Returns whether there were any."""
        self._aside = []  # or one of those could take the place of a module that is yet to be imported
        has_changed, self._aside = self.switch(lambda name, _: name not in names), []
        return has_changed

    def switch(self, is_wanted: Callable[[str, Loaded], bool]) -> bool:
        """Returns whether a name has come to mean another module."""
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


def _needs(loaded: Loaded) -> frozenset[str]:
    """With the modules whose objects the script has put into it."""
    return loaded.imports.union(loaded.copy.table.uses) if loaded.copy.table else loaded.imports
