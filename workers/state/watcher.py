"""The driver's side: noticing what the script changes, and naming the state in which each call is made."""

import contextlib
import functools
import itertools
import logging
import operator
import os
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from workers import reports
from workers.notices import notify_once
from workers.shipping import hooks, project
from workers.shipping.cache import read
from workers.shipping.sources import sources
from workers.state import shortcuts, source
from workers.state.description import Description, Origin, Part, part_of
from workers.state.glance import Glance
from workers.state.modules import WatchedModule
from workers.state.settings import TOPICS, live_tables
from workers.state.topics import WatchedTopic
from workers.threads import on_helper_thread
from workers.wire import caches, functions, homes, streams

_SHARE_OF_TIME = 0.05
_ALLOWANCE = 0.25
"""Large values are compared at every call until that has cost this many seconds, and then for a share of the time."""
_ALWAYS_FOR_A_MAP = 0.05
_CALLS_BEFORE_SPEED_UP = 8
_LOCK_PATIENCE = 1.0
_numbers = itertools.count(1)


class Watcher:
    """One for the process, from the import of `workers`, since only then can it see modules being imported."""

    def __init__(self) -> None:
        self._running = False
        self._lock = threading.RLock()
        self._looking = False

    def start(self, importer: types.FrameType | None = None) -> None:
        if self._running:
            return
        self._running = True
        self._topics = {name: WatchedTopic(name) for name in TOPICS}
        self._modules: dict[str, WatchedModule] = {}
        self._origins: dict[str, tuple[Origin, Part]] = {}
        self._registrars: dict[str, frozenset[str]] = {}
        self._unused: dict[str, frozenset[str]] = {}
        self._discovered_at = 0
        self._known_names: set[str] = set()
        self._description: Description | None = None
        self._outline: tuple[Any, ...] | None = None
        self._filters = warnings.filters
        self._glance, self._costly = Glance(), list[WatchedModule]()
        self._due_at, self._cost, self._unchecked = 0.0, 0.0, False
        self._until_speed_up = 0
        self._read_folder: Callable[[], object] = os.getcwd
        self._pick_modules: Callable[[Any], object] = operator.itemgetter("sys")
        self.at_import: dict[str, Part] = {}
        """By module: the state in which the driver imported it, and so workers do."""
        hooks.watch(sources.is_source_of_project, self._importing)
        sources.follow()
        sources.listeners.insert(0, self._reloading)
        found = {module.name: sys.modules[module.name] for module in project.loaded_project() if module.is_source}
        self._untouched = bool(found) and source.only_imported_so_far(importer)
        for name, module in found.items():
            if not getattr(homes.members(module).get("__spec__"), "_initializing", False):
                self._watch(name, WatchedModule(module, late=True, untouched=self._untouched))
        self._look()
        self.at_import = dict.fromkeys(found, self._state)

    def stop(self) -> None:
        """This process runs calls, and is no driver so far."""
        if self._running:
            self._running = False
            hooks.unwatch(self._importing)
            sources.listeners.remove(self._reloading)
            sys.meta_path = [finder for finder in sys.meta_path if finder is not sources]

    def current(self) -> Part:
        """The state as it is now. While nothing changes, it is the same object."""
        try:
            unchanged = self._read_outline() == self._outline and warnings.filters is self._filters
        except (OSError, KeyError):  # the working folder or a module is gone
            unchanged = False
        if not unchanged or not self._glance.holds():
            self._refresh()
        elif self._until_speed_up:
            self._count_down()
        if self._costly:
            if time.monotonic() >= self._due_at:
                self.look_in_depth()
            else:
                self._unchecked = True
        return self._state

    def before_map(self) -> Part:
        if self._cost < _ALWAYS_FOR_A_MAP:
            self._due_at = min(self._due_at, time.monotonic())
        return self.current()

    def settle(self) -> None:
        """No further call may come, so this is the last chance to tell of a change that calls have missed."""
        if self._running and self._unchecked:
            self._refresh()
            self.look_in_depth()

    def look_in_depth(self) -> None:
        with self._exclusively() as allowed:
            changed = allowed and self._compare_large_values(self._costly)
        if changed:
            self._refresh()

    def _compare_large_values(self, modules: Iterable[WatchedModule]) -> bool:
        """Returns whether any has changed."""
        began = time.monotonic()
        changed = {module: paths for module in modules if (paths := module.look_in_depth())}
        self._cost = time.monotonic() - began
        self._due_at = max(self._due_at, began - _ALLOWANCE / _SHARE_OF_TIME) + self._cost / _SHARE_OF_TIME
        for watched, paths in changed.items() if self._unchecked else ():
            if watched.module.__name__ in sources.asked_for:
                name = homes.describe(watched.module, paths[0])
                notify_once(
                    name,
                    f"{name} has changed in place, and is too large to compare at every call, so the calls made just"
                    " before may have seen its earlier contents. Assign a new value to that name instead.",
                )
        self._unchecked = False
        return bool(changed)

    def _count_down(self) -> None:
        self._until_speed_up = left = max(0, self._until_speed_up - 1)
        if not left:
            self._glance.speed_up()
            self._read_folder = shortcuts.folder_reader()  # its first answer looks like a change, and does no harm

    def _read_outline(self) -> tuple[Any, ...]:
        modules = sys.modules
        return self._read_folder(), sys.argv, sys.getrecursionlimit(), len(modules), self._pick_modules(modules)

    @contextlib.contextmanager
    def _exclusively(self, patience: float = -1) -> Iterator[bool]:
        """False if another thread is slow to finish, or this one is looking already: pickling can import."""
        acquired = allowed = False
        try:
            acquired = self._lock.acquire(timeout=patience)
            if allowed := acquired and not self._looking:
                self._looking = True
            yield allowed
        finally:
            if allowed:
                self._looking = False
            if acquired:
                self._lock.release()

    def _refresh(self) -> None:
        with self._exclusively() as allowed:
            if not allowed:
                return
            self._outline = None
            self._discover()
            # Before the look, so that what another thread changes meanwhile shows next time.
            self._pick_modules = operator.itemgetter("sys", *self._modules)
            outline, settings = None, self._glance_at_settings()
            with contextlib.suppress(OSError, KeyError):
                folder, argv, *rest = self._read_outline()
                outline = folder, list(argv), *rest
            self._look()
            self._costly = [module for module in self._modules.values() if module.is_costly]
            self._glance = Glance([settings, *(module.glance for module in self._modules.values())])
            self._outline, self._until_speed_up = outline, _CALLS_BEFORE_SPEED_UP

    def _glance_at_settings(self) -> Glance:
        glance, self._filters = Glance(), warnings.filters
        for table in live_tables():
            glance.add(table, dict(dict.items(table)), by_identity=False)
        for members in (self._filters, logging.root.handlers):
            glance.add(members, list(members), by_identity=False)
        for topic in TOPICS.values():
            if topic.glance is not None and topic.module in sys.modules:
                with contextlib.suppress(AttributeError):  # another thread is still importing it
                    glance.add_reader(functools.partial(topic.glance, sys.modules[topic.module]))
        return glance

    def _discover(self) -> None:
        """Find the modules that have gone, and those that came some other way than by an import that was seen."""
        gone = [name for name, watched in self._modules.items() if sys.modules.get(name) is not watched.module]
        for name in gone:
            del self._modules[name]
            self._registrars.pop(name, None)
        if not gone and self._discovered_at == len(sys.modules):
            return
        self._discovered_at = len(sys.modules)
        for location in project.loaded_project():
            if (name := location.name) not in self._modules and location.is_source and name in sys.modules:
                if name in self._known_names:
                    text = Part(read(location.file or "") or b"")
                    self._origins[name] = Origin(next(_numbers), tuple(location), text.reference), text  # type: ignore[arg-type]
                    self.at_import.pop(name, None)
                sources.note_loaded(location)
                self._watch(name, WatchedModule(sys.modules[name], late=True))
        for name, watched in self._modules.items():
            if name not in self._registrars:
                watched.describe_beginning()
                package = homes.members(watched.module).get("__package__") or ""
                self._registrars[name] = source.registers_with(source.text_of(watched.module), package) - {name}
        self._unused = source.unused_imports()

    def _look(self) -> None:
        for topic in self._topics.values():
            topic.look(per_thread=not on_helper_thread())  # a callback goes on with what its caller had set
        for module in self._modules.values():
            module.look()
        settings = {name: topic.part for name, topic in self._topics.items() if topic.part}
        modules = {name: module.part for name, module in self._modules.items() if module.part}
        description = Description(
            {name: (part.number, part.reference) for name, part in settings.items()},
            {name: (part.number, part.reference) for name, part in modules.items()},
            {name: origin for name, (origin, _) in self._origins.items()},
            {name: others for name, others in self._registrars.items() if others},
            self._unused,
            reports.destinations(),
        )
        if description != self._description:
            caches.module_versions = {name: part.number for name, part in modules.items()}
            texts = [text for _, text in self._origins.values()]
            self._state = part_of(description, [*settings.values(), *modules.values(), *texts])
            self._description = description
        self._note_generators()

    def _note_generators(self) -> None:
        held = {key: pair for module in reversed(self._modules.values()) for key, pair in module.generators.items()}
        if held or streams.reached_in_project is not None:
            functions.forget_all()  # one that named no generator may do so now
        streams.reached_in_project = functools.partial(_reached_generators, held) if held else None

    def _watch(self, name: str, module: WatchedModule) -> None:
        if name in self._known_names:
            functions.forget_all()  # a function that was sent by name may have lost that name
        self._known_names.add(name)
        self._modules[name] = module
        self._registrars.pop(name, None)
        self._discovered_at, self._outline = 0, None

    @contextlib.contextmanager
    def _importing(self, module: types.ModuleType) -> Iterator[None]:
        name = module.__name__
        earlier = self._modules.get(name)
        self._reloading([name], False)
        yield
        # An import must not wait long: the thread that is looking may be waiting for this very import.
        with self._exclusively(_LOCK_PATIENCE) as allowed:
            if allowed and sys.modules.get(name) is module:
                self._origins.pop(name, None)
                self._watch(name, watched := WatchedModule(module))
                if earlier is not None and earlier.module is module:
                    watched.carry_over(earlier)
                self._look()

    def _reloading(self, names: list[str], in_place: bool) -> None:
        with self._exclusively(_LOCK_PATIENCE) as allowed:
            if allowed:
                self._outline = None
                if time.monotonic() >= self._due_at:
                    self._compare_large_values(self._modules.values())
                self._look()
                self.at_import.update(dict.fromkeys(names, self._state))

    def forget_other_threads(self) -> None:
        self._lock, self._looking = threading.RLock(), False


def _reached_generators(held: dict[int, tuple[Any, homes.Home]], code: Sequence[Any]) -> list[tuple[Any, homes.Home]]:
    from workers.shipping.reach import reach
    from workers.wire.generators import behind

    return [held[key] for key in dict.fromkeys(id(behind(use.value)) for use in reach(code)) if key in held]


watcher = Watcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watcher.forget_other_threads)
