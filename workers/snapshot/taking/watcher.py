"""The script's side: noticing, exactly, what it has changed since the last call."""

import contextlib
import functools
import logging
import operator
import os
import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

from workers import cpython
from workers.serialize import functions, homes
from workers.serialize.homes import Absent, Home
from workers.signal_handlers import reraise_if_from_handler, undisturbed
from workers.snapshot import contents, guesses, import_hooks, project, values
from workers.snapshot.manifest import AtImport, Kind, Manifest, Part, Source, described, part_of
from workers.snapshot.settings import TOPICS, live_tables, log_destinations, working_folder
from workers.snapshot.surroundings import LaunchSurroundings, WatchedTopic, checksums, describes_a_machine
from workers.snapshot.taking import patches
from workers.snapshot.taking.moment import Changing, LastingGlobals, Moment
from workers.snapshot.taking.sources import sources
from workers.snapshot.taking.tables import Homes, Slot, Unchanged, WatchedModule
from workers.threads import on_helper_thread

T = TypeVar("T")
_IMPORTS_PATIENCE, _CALLS_PATIENCE = 1.0, 60.0
"""How many seconds an import and a call wait for their turn to look.

An import must not wait long for its turn to look: the thread that is looking may be waiting for that import.
"""


class _Importing(threading.local):
    def __init__(self) -> None:
        self.modules: list[types.ModuleType] = []


class Watcher:
    """Watches the script's modules and settings, one for the process.

    It runs from the import of `workers`, since only then can it see modules being imported.
    """

    def __init__(self) -> None:
        self._running = False
        self._lock = threading.RLock()

    def start(self) -> None:
        if self._running:
            return
        self._running = True
        self._script, self._clock = int.from_bytes(os.urandom(7)) + 1, 0
        self._topics = {name: WatchedTopic(name) for name in TOPICS}
        self._first_variables, self._changed_variables = dict(os.environ), set[str]()
        self._modules: dict[str, WatchedModule] = {}
        self._homes: Homes = {}
        self._at_import: dict[str, Part] = {}
        self._imported_at: dict[str, int] = {}
        self._claims: dict[str, tuple[Any, int, int]] = {}
        """The value, digest and time of the script's last write, for each of its globals that `everywhere` assigned."""
        self.lasting = LastingGlobals()
        self._importing, self._asked_for = _Importing(), set[Home]()
        self._is_unchanged: Callable[[], bool] = bool
        self._moment: Moment | None = None
        cpython.watch_seeding_of_random()
        import_hooks.watch(sources.is_source_of_project, self._around_import)
        import_hooks.after_each(patches.note_import)
        patches.note_earlier_imports()
        sources.follow()
        for location in project.loaded_project():
            module = sys.modules[location.name]
            if location.is_source and not import_hooks.when_imported(
                module, functools.partial(self._after_import, module)
            ):
                self._watch(module, is_late=True)

    def stop(self) -> None:
        """Stop watching, because this process runs calls and is no driver so far."""
        if self._running:
            self._running, self._modules, self._homes = False, {}, {}
            import_hooks.unwatch(self._around_import)
            import_hooks.after_each(None)
            sys.meta_path = [finder for finder in sys.meta_path if finder is not sources]

    def current(self) -> Moment:
        """The script's present moment. While nothing changes, it is the same object."""
        moment = self._moment
        if moment is None or not self._holds() or moment is not self._moment:
            self._in_turn(lambda: self._refresh_after(moment), _CALLS_PATIENCE)
            assert self._moment is not None
            return self._moment
        return moment

    def _holds(self) -> bool:
        try:
            return self._is_unchanged()
        except Exception as error:  # the working folder or a module is gone, or a setting cannot be compared
            reraise_if_from_handler(error)
            return False

    def launch(self) -> LaunchSurroundings:
        return LaunchSurroundings(working_folder(), checksums(self._first_variables, os.environ))

    def first_value_of(self, variable: str) -> str | None:
        return self._first_variables.get(variable)

    def large_value_now(self, home: Home) -> Slot | None:
        """A large value as it is now, for a call that uses it without naming it. Later calls' snapshots have it."""
        self._asked_for.add(home)
        return self._check_large(home, True)

    def claim(self, names: Iterable[str]) -> None:
        """Note that `everywhere` has assigned these globals of the script. From now on its own writes count."""
        for name in names:
            value = vars(sys.modules["__main__"]).get(name, Absent)
            self._claims[name] = value, _digest(value), 0

    def excuse_changes(self) -> None:
        """Take in what `everywhere` has changed in this process, but not as a later write of the script's."""
        self._in_turn(lambda: self._look("", self._modules.values(), self._clock), _CALLS_PATIENCE)
        if patches.Patches.latest is not None:
            patches.Patches.latest.excuse()
        self._is_unchanged = bool

    def forget_other_threads(self) -> None:
        self._lock = threading.RLock()

    def _in_turn(self, look: Callable[[], T], patience: float) -> T | None:
        """Run `look`, one thread at a time. It is skipped if this thread is already looking, as pickling can import."""
        own, frame = sys._getframe().f_code, sys._getframe().f_back
        while frame is not None and frame.f_code is not own:
            frame = frame.f_back
        if frame is not None:
            return None
        try:
            # A signal handler that raised in the middle would leave the tables half written.
            return undisturbed(look) if self._lock.acquire(timeout=patience) else None
        finally:
            if cpython.is_held_by_this_thread(self._lock):
                self._lock.release()

    # Before a call

    def _refresh_after(self, seen: Moment | None) -> None:
        # Another thread may just have looked. If each looked again, each would keep all the others waiting.
        if self._moment is not seen and self._holds():
            return
        self._is_unchanged = bool
        self._discover()
        settings_hold = (
            self._glance_at_settings()
        )  # first, so that what another thread changes meanwhile shows next time
        importing = self._importing.modules
        self._look(importing[0].__name__ if importing else "", self._modules.values(), self._clock + 1)
        code, tables = self._code(), {name: one.part for name, one in self._modules.items()}
        settings = self._settings()
        quoted = {name for one in self._modules.values() for name in one.quoted_names}
        references = [{name: part.reference for name, part in parts.items()} for parts in (tables, settings)]
        variables, destinations = self._variables(quoted), log_destinations()
        base = Manifest(
            self._script, code.reference, references[0], references[1], variables, destinations, self._clock
        )
        changing = Changing(self._check_large, self._check_claims, self._check_lasting, self._asked_for)
        self._moment = Moment(base, [code, *tables.values(), *settings.values()], self._modules, changing)
        data = Unchanged.joined([one.unchanged for one in self._modules.values()], self._homes)
        self._is_unchanged = lambda: settings_hold() and data.holds()

    def _glance_at_settings(self) -> Callable[[], bool]:
        """A quick test that the settings are unchanged. It compares with `==`, which runs none of the user's code."""
        modules, readers = operator.itemgetter("sys", *self._modules), [os.getcwd, sys.getrecursionlimit]
        readers += [
            lambda: (len(sys.modules), modules(sys.modules), sources.changes, id(warnings.filters), id(sys.argv))
        ]
        for topic in TOPICS.values():
            if topic.glance is not None and topic.module in sys.modules:
                with contextlib.suppress(AttributeError, KeyError):  # another thread is still importing it
                    topic.glance(sys.modules[topic.module])
                    readers.append(functools.partial(topic.glance, sys.modules[topic.module]))
        tables, lists = live_tables(), [warnings.filters, sys.argv, logging.root.handlers]
        copies = [dict(dict.items(table)) for table in tables], list(map(list, lists))
        try:
            readings = list(map(operator.call, readers))
        except OSError:
            return bool
        return lambda: (tables, lists) == copies and list(map(operator.call, readers)) == readings

    def _settings(self) -> dict[str, Part]:
        for topic in self._topics.values():
            topic.look(per_thread=not on_helper_thread())  # a callback goes on with what its caller had set
        return {name: topic.part for name, topic in self._topics.items() if topic.part}

    def _variables(self, quoted: Collection[str]) -> dict[str, str | None]:
        now = dict(os.environ)
        self._changed_variables.update(name for name, _ in now.items() ^ self._first_variables.items())
        read = {name for name in quoted if name in now and not describes_a_machine(name)}
        return {name: now.get(name) for name in sorted(read | self._changed_variables)}

    def _code(self) -> Part:
        code, parts = {}, list[Part]()
        for name, version in sources.of_project().items():
            at_import = self._at_import.get(name) if name in self._modules else None
            text = None if version.source is None else _source_part(version.source)
            parts += filter(None, (text, at_import))
            code[name] = Source(
                tuple(version.location),  # type: ignore[arg-type]
                text.number if text else 0,
                version.digest,
                at_import.reference if at_import else None,
                version.is_by_path,
                guesses.registers_with(version.source or b"") if name in self._modules else (),
                self._imported_at.get(name, 0),
            )
        return described(code, parts)

    def _look(self, importer: str, modules: Iterable[WatchedModule], clock: int, *, in_depth: bool = True) -> None:
        """Read the modules that have changed.

        `importer` is the module whose top level has run since the last look, if it was not the script.
        """
        due = [one for one in modules if not one.unchanged.holds(in_depth=in_depth)]
        for _ in range(3 * bool(due)):  # an object may move to another home, and its aliases with it
            self._clock = clock
            functions.forget_all()  # one that was sent by name may have lost that name
            for one in due:
                one.read(clock, importer)
            due = [one for one in self._modules.values() if one.has_lost_a_home] if in_depth else []

    def _discover(self) -> None:
        """Find the modules that have gone, and those that came some other way than by an import that was seen."""
        for name in [name for name, one in self._modules.items() if sys.modules.get(name) is not one.module]:
            self._modules.pop(name).forget()
            self._at_import.pop(name, None)
        for location in project.loaded_project():
            module = sys.modules.get(location.name)
            is_new = location.is_source and location.name not in self._modules
            if is_new and module is not None and not getattr(module.__spec__, "_initializing", False):
                sources.note_loaded(location)
                self._watch(module, is_late=True)

    def _check_large(self, home: Home, is_sent: bool) -> Slot | None:
        def check() -> Slot | None:
            if (module := self._modules.get(home[0])) is None or home[1] not in module.large_paths:
                return None
            leads, slot = module.leads, module.check_large(home[1], self._clock + 1, is_sent=is_sent)
            self._clock = max(self._clock, slot.entry.written_at)
            if module.leads is not leads and self._moment is not None:
                self._moment.forget_uses()
            return slot

        module = self._modules.get(home[0])
        return (module and module.unchanged_large(home[1])) or self._in_turn(check, _CALLS_PATIENCE)

    def _check_claims(self, names: Collection[str]) -> dict[str, int]:
        if not self._claims:
            return {}
        for name, (earlier, digest, written_at) in list(self._claims.items()):
            value = vars(sys.modules["__main__"]).get(name, Absent)
            if not written_at and name in names and (not contents.is_same(value, earlier) or _digest(value) != digest):
                self._clock += 1
                self._claims[name] = None, 0, self._clock
        return {name: written_at for name, (_, _, written_at) in self._claims.items() if written_at}

    def _check_lasting(self, names: Collection[str], may_reach_any: bool) -> dict[str, bytes | str]:
        return self.lasting.changed() if may_reach_any or not self._claims.keys().isdisjoint(names) else {}

    # Imports

    def _watch(self, module: types.ModuleType, *, is_late: bool) -> None:
        name, superseded = module.__name__, set[int]()
        if (earlier := self._modules.pop(name, None)) is not None:
            earlier.forget()
            self._clock += 1
            superseded = {id(slot.value) for slot in earlier.slots.values() if slot.entry.kind is Kind.OWN}
        self._modules[name] = watched = WatchedModule(module, self._homes, is_late=is_late)
        if earlier is not None and earlier.module is module:  # a reload keeps what the module's code does not assign
            watched.inherit(earlier)
        importing = self._importing.modules
        watched.read(self._clock if earlier else 0, importing[0].__name__ if importing else name)
        functions.forget_all()
        for other in self._modules.values() if earlier is not None else ():
            other.supersede(superseded, self._clock)
        self._is_unchanged = bool

    @contextlib.contextmanager
    def _around_import(self, module: types.ModuleType) -> Iterator[None]:
        self._in_turn(lambda: self._before_import(module.__name__), _IMPORTS_PATIENCE)
        self._importing.modules.append(module)
        try:
            yield
            self._after_import(module)
        finally:
            self._importing.modules.pop()

    def _before_import(self, name: str) -> None:
        self._look_between_imports(0)
        settings = self._settings()
        changed = {
            (module, path): one for module, watched in self._modules.items() for path, one in watched.changed.items()
        }
        state = AtImport({name: part.reference for name, part in settings.items()}, self._variables(()), changed)
        self._at_import[name], self._imported_at[name] = described(state, settings.values()), self._clock

    def _after_import(self, module: types.ModuleType) -> None:
        def look() -> None:
            earlier = self._modules.get(module.__name__)
            self._look_between_imports(1, but=earlier)
            self._watch(module, is_late=False)

        if self._running and sys.modules.get(module.__name__) is module:
            self._in_turn(look, _IMPORTS_PATIENCE)

    def _look_between_imports(self, at_top: int, but: WatchedModule | None = None) -> None:
        """Look for changes before or after an import.

        Within a package, it looks only at the modules that the importing one holds. The rest is put down to the
        outermost.
        """
        importing, modules = self._importing.modules, list(self._modules.values())
        if is_nested := len(importing) > at_top:
            held, watched = list(homes.members(importing[-1]).values()), {id(one.module) for one in modules}
            names = {one.__name__ if id(one) in watched else self._homes.get(id(one), "?")[0] for one in held}
            modules = [one for one in modules if one.name in names]
        importer = importing[0].__name__ if importing else ""
        self._look(importer, [one for one in modules if one is not but], self._clock + 1, in_depth=not is_nested)
        self._is_unchanged = bool


@functools.lru_cache(4096)
def _source_part(source: bytes) -> Part:
    return part_of(source)


def _digest(value: object) -> int:
    try:
        return values.digest_of(value, {})[0]
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError, AttributeError):
        return 0


watcher = Watcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watcher.forget_other_threads)
