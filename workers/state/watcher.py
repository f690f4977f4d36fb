"""The driver's side: noticing what the script changes, and naming the state in which each call is made."""

import collections
import contextlib
import functools
import logging
import operator
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from workers.observe.notices import notify_once
from workers.serialize import caches, homes
from workers.serialize.ration import Ration
from workers.shipping import hooks, project
from workers.shipping.reach import code_of, reach
from workers.shipping.sources import sources
from workers.signal_handlers import reraise_if_from_handler
from workers.state import description, log_handlers, shortcuts, source
from workers.state.description import Description, Part, part_of
from workers.state.glance import Glance
from workers.state.modules import WatchedModule
from workers.state.project import WatchedProject
from workers.state.settings import TOPICS, live_tables
from workers.state.topics import WatchedTopic
from workers.threads import on_helper_thread

_ALWAYS_FOR_A_MAP = 0.05
"""Seconds. Large values are compared before each map if it takes no longer."""
_CALLS_BEFORE_SPEED_UP = 8
_IMPORTS_PATIENCE, _CALLS_PATIENCE = 1.0, 60.0
"""An import must not wait long for its turn to look: the thread that is looking may be waiting for that import."""


class _Importing(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


class Watcher:
    """One for the process, from the import of `workers`, since only then can it see modules being imported."""

    def __init__(self) -> None:
        self._running = False
        self._lock = threading.RLock()

    def start(self, importer: types.FrameType | None = None) -> None:
        if self._running:
            return
        self._running = True
        self._topics = {name: WatchedTopic(name) for name in TOPICS}
        self._project, self._importing = WatchedProject(), _Importing()
        self._description: Description | None = None
        self._outline: tuple[Any, ...] | None = None
        self._filters, self._glance, self._until_speed_up = warnings.filters, Glance(), 0
        self._read_folder: Callable[[], object] = os.getcwd
        self._pick_modules: Callable[[Any], object] = operator.itemgetter("sys")
        self._has_large_values, self._ration, self._imports_ration = False, Ration(), Ration()
        self._unchecked: collections.deque[object] = collections.deque(maxlen=16)
        """The code of the last calls that were made without comparing the large values."""
        self.at_import: dict[str, Part] = {}
        """By module: the state in which the driver imported it, and so workers do."""
        hooks.watch(sources.is_source_of_project, self._around_import)
        sources.follow()
        sources.listeners.insert(0, self._before_import)
        found = {module.name: sys.modules[module.name] for module in project.loaded_project() if module.is_source}
        untouched = bool(found) and source.only_imported_so_far(importer)
        for name, module in found.items():
            if name in description.followed:  # this is a job or a worker that starts workers of its own
                self._project.watch(name, watched := WatchedModule(module))
                watched.include(description.followed[name]())
            elif not hooks.when_imported(module, functools.partial(self._after_import, module)):
                self._project.watch(name, WatchedModule(module, late=True, untouched=untouched))
        self._describe()
        self.at_import = dict.fromkeys(found, self._state)

    def stop(self) -> None:
        """This process runs calls, and is no driver so far."""
        if self._running:
            self._running = False
            hooks.unwatch(self._around_import)
            sources.listeners.remove(self._before_import)
            sys.meta_path = [finder for finder in sys.meta_path if finder is not sources]

    def current(self, f: object = None) -> Part:
        """The state as it is now, for a call of `f`. While nothing changes, it is the same object."""
        state = self._state
        try:
            unchanged = self._read_outline() == self._outline and warnings.filters is self._filters
        except (OSError, KeyError) as error:  # the working folder or a module is gone
            reraise_if_from_handler(error)
            unchanged = False
        if not unchanged or not self._glance.holds() or state is not self._state:
            state = self._in_turn(self._refresh, _CALLS_PATIENCE)
        elif self._until_speed_up:
            self._count_down()
        if self._has_large_values:
            if self._ration.is_due:
                state = self._in_turn(self._look_in_depth, _CALLS_PATIENCE)
            elif f is not None:
                self._unchecked.append(code_of(f))
        return state

    def before_map(self, f: object = None) -> Part:
        if self._ration.last_cost < _ALWAYS_FOR_A_MAP:
            self._ration.due_at = 0
        return self.current(f)

    def settle(self) -> None:
        """No further call may come, so this is the last chance to tell of a change that calls have missed."""
        if self._running and self._unchecked:
            self._in_turn(self._look_in_depth, _CALLS_PATIENCE)

    def forget_other_threads(self) -> None:
        self._lock = threading.RLock()

    def _count_down(self) -> None:
        self._until_speed_up = left = max(0, self._until_speed_up - 1)
        if not left:
            self._glance.speed_up()
            self._read_folder = shortcuts.folder_reader()  # its first answer looks like a change, and does no harm

    def _read_outline(self) -> tuple[Any, ...]:
        modules = sys.modules
        return self._read_folder(), sys.argv, sys.getrecursionlimit(), len(modules), self._pick_modules(modules)

    def _in_turn(self, look: Callable[[], object], patience: float) -> Part:
        """One thread looks at a time. Pickling can import, so this one may be looking already, and then does not."""
        own, frame = sys._getframe().f_code, sys._getframe().f_back
        while frame is not None and frame.f_code is not own:
            frame = frame.f_back
        if frame is not None or not self._lock.acquire(timeout=patience):
            return self._state
        try:
            look()
            return self._state
        finally:
            self._lock.release()

    def _refresh(self) -> None:
        self._outline = None
        self._project.prepare_for_calls(self._importing.names)
        modules = self._project.modules
        for name in self._project.origins:
            self.at_import.pop(name, None)
        # Before the settings are read, so that what another thread changes meanwhile shows next time.
        self._pick_modules = operator.itemgetter("sys", *modules)
        outline, settings = None, self._glance_at_settings()
        with contextlib.suppress(OSError, KeyError):
            folder, argv, *rest = self._read_outline()
            outline = folder, list(argv), *rest
        self._describe()
        self._has_large_values = any(module.has_large_values for module in modules.values())
        self._glance = Glance([settings, *(module.glance for module in modules.values())])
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

    def _look_in_depth(self) -> None:
        if self._compare_large_values(None):
            self._refresh()

    def _compare_large_values(self, importer: str | None) -> bool:
        """Returns whether any has changed."""
        with self._ration.spending():
            modules = self._project.modules.values()
            changed = [(module.module, path) for module in modules for path in module.look_in_depth(importer)]
        reached = {use.name.partition(".")[0] for use in reach(self._unchecked)} if changed else set()
        for name in (homes.describe(module, path) for module, path in changed if path[0] in reached):
            notify_once(
                name,
                f"{name} has changed in place, and is too large to compare at every call, so the calls made just before"
                " may have seen its earlier contents. Assign a new value to that name instead.",
            )
        self._unchecked.clear()
        return bool(changed)

    def _describe(self) -> None:
        for topic in self._topics.values():
            topic.look(per_thread=not on_helper_thread())  # a callback goes on with what its caller had set
        settings = {name: topic.part for name, topic in self._topics.items() if topic.part}
        modules = {name: module.part for name, module in self._project.modules.items() if module.part}
        described = Description(
            {name: (part.number, part.reference) for name, part in settings.items()},
            {name: (part.number, part.reference) for name, part in modules.items()},
            {name: origin for name, (origin, _) in self._project.origins.items()},
            self._project.registrars(),
            self._project.unused,
            log_handlers.destinations(),
        )
        if described != self._description:
            caches.module_versions = {name: part.number for name, part in modules.items()}
            texts = [text for _, text in self._project.origins.values()]
            self._state = part_of(described, [*settings.values(), *modules.values(), *texts])
            self._description = described

    # Imports

    @contextlib.contextmanager
    def _around_import(self, module: types.ModuleType) -> Iterator[None]:
        self._before_import([module.__name__])
        self._importing.names.append(module.__name__)
        try:
            yield
            self._after_import(module)
        finally:
            self._importing.names.pop()

    def _before_import(self, names: list[str], in_place: bool = False) -> None:
        def look() -> None:
            if self._ration.is_due and not self._importing.names:
                self._compare_large_values(None)
            self._look_between_imports(0)

        self.at_import.update(dict.fromkeys(names, self._in_turn(look, _IMPORTS_PATIENCE)))

    def _after_import(self, module: types.ModuleType) -> None:
        def look() -> None:
            if self._ration.is_due and len(self._importing.names) == 1:
                self._compare_large_values(module.__name__)
            self._look_between_imports(1)
            self._project.note_import(module)

        if self._running and sys.modules.get(module.__name__) is module:
            self._in_turn(look, _IMPORTS_PATIENCE)

    def _look_between_imports(self, at_top: int) -> None:
        """Within a large package not at every import: what is missed is put down to the module above."""
        self._outline, names = None, self._importing.names
        if len(names) <= at_top or self._imports_ration.is_due:
            with self._imports_ration.spending():
                self._project.look(names[-1] if names else None)
                self._describe()


watcher = Watcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watcher.forget_other_threads)
