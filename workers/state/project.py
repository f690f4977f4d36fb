"""The project's modules as the driver watches them: which there are, and what a worker must know to import them."""

import functools
import sys
import types
from collections.abc import Collection, Sequence
from typing import Any

from workers.serialize import functions, generators, homes, streams
from workers.shipping import project
from workers.shipping.cache import read
from workers.shipping.reach import reach
from workers.shipping.sources import sources
from workers.state import source
from workers.state.description import Origin, Part, fresh_number
from workers.state.modules import WatchedModule


class WatchedProject:
    def __init__(self) -> None:
        self.modules: dict[str, WatchedModule] = {}
        self.origins: dict[str, tuple[Origin, Part]] = {}
        """Each with the part that holds its source."""
        self.unused: dict[str, frozenset[str]] = {}
        self._registers_with: dict[str, frozenset[str]] = {}
        self._count_subclasses: set[str] = set()
        self._known_names: set[str] = set()
        self._discovered_at = 0
        self._with_generators: object = [], None

    def watch(self, name: str, module: WatchedModule) -> None:
        if name in self._known_names:
            functions.forget_all()  # a function that was sent by name may have lost that name
        self._known_names.add(name)
        self.modules[name] = module
        self._registers_with.pop(name, None)
        self._discovered_at = 0

    def note_import(self, module: types.ModuleType) -> None:
        name = module.__name__
        earlier = self.modules.get(name)
        self.origins.pop(name, None)
        self.watch(name, watched := WatchedModule(module))
        if earlier is not None and earlier.module is module:
            watched.include(earlier.changed_paths)  # a reload keeps what the module's code does not assign again

    def look(self, importer: str | None) -> None:
        """`importer` is the module whose top level has run since the last look, if it was not the script."""
        for module in self.modules.values():
            module.look(importer)
        held = {key: pair for module in reversed(self.modules.values()) for key, pair in module.generators.items()}
        if (
            now := (list(held), [module.assignments for module in self.modules.values()] if held else None)
        ) == self._with_generators:
            return
        self._with_generators = now
        functions.forget_all()  # one that named no generator may do so now
        streams.reached_in_project = functools.partial(_reached_generators, held, {}) if held else None

    def prepare_for_calls(self, still_importing: Collection[str]) -> None:
        """What is too slow to do at every import."""
        self._discover()
        self.look(None)
        for module in self.modules.values():
            module.complete(still_importing)

    def registrars(self) -> dict[str, frozenset[str]]:
        found = {name: others for name, others in self._registers_with.items() if others}
        for name, module in self.modules.items():
            found |= {importer: found.get(importer, frozenset()) | {name} for importer in module.needs_imports}
        return found

    def _discover(self) -> None:
        """Find the modules that have gone, and those that came some other way than by an import that was seen."""
        gone = [name for name, watched in self.modules.items() if sys.modules.get(name) is not watched.module]
        for name in gone:
            del self.modules[name]
            self._registers_with.pop(name, None)
        if not gone and self._discovered_at == len(sys.modules):
            return
        for location in project.loaded_project():
            if (name := location.name) not in self.modules and location.is_source and name in sys.modules:
                if name in self._known_names:
                    part = Part(read(location.file or "") or b"")
                    self.origins[name] = Origin(fresh_number(), location, part.reference), part
                sources.note_loaded(location)
                self.watch(name, WatchedModule(sys.modules[name], late=True))
        texts = {
            name: source.text_of(one.module) for name, one in self.modules.items() if name not in self._registers_with
        }
        self._count_subclasses.update(name for name, text in texts.items() if b"__subclasses__" in text)
        for name, text in texts.items():
            package = homes.members(self.modules[name].module).get("__package__") or ""
            self._registers_with[name] = source.registers_with(text, package, self._count_subclasses) - {name}
        self.unused, self._discovered_at = source.unused_imports(), len(sys.modules)


def _reached_generators(
    held: dict[int, tuple[Any, homes.Home]], known: dict[object, list[int]], code: Sequence[Any]
) -> list[tuple[Any, homes.Home]]:
    roots = frozenset(getattr(one, "__code__", one) for one in code)
    if roots not in known:
        known[roots] = [
            key for key in dict.fromkeys(id(generators.behind(use.value)) for use in reach(code)) if key in held
        ]
    return [held[key] for key in known[roots]]
