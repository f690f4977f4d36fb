"""A worker's side: entering the snapshot of each call."""

import contextlib
import functools
import importlib
import operator
import os
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

from workers.errors import PayloadError
from workers.protocol.parcel import Parcel, Payload, private_copy
from workers.serialize import caches, classes, functions, generators, homes, pickling, streams
from workers.serialize.by_value import HandleNamespace, Namespace, Write
from workers.serialize.homes import Absent, Home, Path
from workers.snapshot import contents, guesses, import_hooks, settings, values
from workers.snapshot.cache import read
from workers.snapshot.entering.additions import Additions
from workers.snapshot.entering.copies import ModuleCopy
from workers.snapshot.entering.versions import (
    ANY_SCRIPT,
    FollowedPatches,
    LoadedModule,
    ModuleVersions,
    Writes,
    differences,
    lend_values,
)
from workers.snapshot.manifest import AtImport, Entry, Manifest, Reference, Source, Table, digest_of
from workers.snapshot.prefetch import imported_by
from workers.snapshot.settings import TOPICS
from workers.snapshot.surroundings import FollowedFolder, FollowedTopic, FollowedVariables, LaunchSurroundings
from workers.snapshot.values import StandIn

_LIBRARIES = {topic.module for topic in TOPICS.values()} | {module for module, _ in generators.GLOBAL_ONES}


class Script(Protocol):
    """The script, or whatever keeps its snapshots."""

    def parts(self, numbers: list[int]) -> list[Payload | None]: ...
    def entry_now(self, home: Home) -> Entry | None: ...
    def variable(self, name: str) -> tuple[str | None] | None: ...


class _ImportsUnderWay(threading.local):
    def __init__(self) -> None:
        self.modules: list[str] = []
        self.states: list[tuple[AtImport, contextlib.ExitStack]] = []
        self.is_settling = False


class Follower:
    def __init__(self, script: Script, launch: LaunchSurroundings, namespace: Namespace) -> None:
        self._script, self._namespace = script, namespace
        self.manifest = Manifest(0, 0)
        self.code: dict[str, Source] = {}
        self.from_project: dict[str, str | None] = {}
        """The project's modules, each with its file in the script. The finder fills this."""
        self.has_other_code = False
        """Whether the modules were edited after the snapshot, on purpose. Only what the script changed follows then."""
        self.on_change: Any = lambda: None
        """A callback for when a name may have come to mean other code."""
        self.main_globals: dict[str, Any] = {}
        """The globals of the functions that the script has defined and put into modules."""
        self.lasting: dict[str, Any] = {}
        """The values of `Manifest.lasting`."""
        self.described = functools.lru_cache(512)(lambda reference: pickle.loads(self.payload(reference).parts[0]))
        self.additions = Additions(namespace)
        self._ahead: dict[int, Payload | None] = {}
        self._misses = 0
        self._topics = {name: FollowedTopic(name) for name in TOPICS} | {"folder": FollowedFolder(launch)}
        self._variables = FollowedVariables(launch, script.variable)
        self._versions = ModuleVersions()
        self._writes = Writes()
        self._verdicts: dict[str, bool] = {}
        """Whether the worker's own value is kept, by the name of each value in which the two imports differ."""
        self._patches = FollowedPatches(self.load)
        self._importing, self._unsettled = _ImportsUnderWay(), dict[str, ModuleCopy]()
        self._begun: list[ModuleCopy] = []
        self._aliases: dict[Home, tuple[Home, Path]] = {}
        """The manifest's aliases that are yet to be joined, when their modules have been imported."""
        self._recorded: dict[ModuleCopy, dict[Path, tuple[Any, int]]] | None = None
        self._modules_loaded = 0
        self._subclasses: dict[type, list[type]] = {}
        """The script's subclasses, held here because their bases hold them only weakly."""
        values.find_home = self.find
        import_hooks.watch(self._matters, self._around_import)

    @property
    def copies(self) -> list[ModuleCopy]:
        return [one.copy for one in self._versions.active.values()]

    def follow(self, number: int) -> None:
        earlier, self._misses = self.manifest, 0
        self.manifest = manifest = self.described(number)
        self.code = self.described(manifest.code)
        settings.drivers_destinations = manifest.destinations
        if (earlier.script, earlier.code, earlier.tables.keys()) != (
            manifest.script,
            manifest.code,
            manifest.tables.keys(),
        ) and self._versions.switch(self._is_wanted):
            self._forget_code()
            self.additions.forget()
        changed = self._variables.follow(manifest.variables, manifest.script)
        libraries = self._follow_settings(manifest.settings)
        self._namespace.enter(manifest.script, manifest.claimed)
        outdated = [
            copy.name
            for copy in self.copies
            if copy.followed != self._wanted(copy.name)
            or copy.has_other_large_values(self._large(copy.name))
            or "folder" in libraries
            or (changed and not changed.isdisjoint(guesses.quoted_names(guesses.text_of(copy.module))))
        ]
        self._aliases = dict(manifest.aliases)
        for alias, (home, _) in self._aliases.items():  # calls may have changed the table, or moved its rows
            if (
                home[0] not in outdated
                and self._apart(alias)
                and self._versions.active[home[0]].copy.was_changed(home[1])
            ):
                outdated.append(home[0])
        due = self._versions.dependents([*outdated, *libraries]) if outdated or libraries else set()
        self._unsettled = {copy.name: copy for copy in self.copies if copy.name in due or copy.followed is None}
        self._settle()
        for (name, path), _ in manifest.assigned.items() - earlier.assigned.items():
            if name in self._versions.active:
                self._versions.active[name].copy.assign_again(path)
        caches.forget_users_of(due)
        if due or libraries or changed:
            self.additions.forget()
        self._modules_loaded = 0
        self.lasting = {name: self._lasting(name, content) for name, content in manifest.lasting.items()}
        if manifest.subclasses:
            self._subclasses = self._lasting("subclasses", manifest.subclasses)
            classes.list_as(self._subclasses)

    def reset(self, modules: Collection[str]) -> None:
        """Drop these modules, and make the next snapshot find every other one out of date."""
        if self._versions.drop(modules):
            self._forget_code()
        self.additions.forget()
        for copy in self.copies:
            copy.followed = None

    def _lasting(self, name: str, content: Reference | str) -> Any:
        def refuse() -> None:
            raise PayloadError(f"The script's {name} cannot be used on a worker: {content!s}.")

        if isinstance(content, str):
            return StandIn(refuse)
        return self.load(content)

    def catch_up(self) -> None:
        """Apply the script's patches and registrations after loading a call, which may have imported modules."""
        if self._modules_loaded != len(sys.modules):
            for name, source in self.code.items():
                if name not in sys.modules and any(map(_is_loaded, source.registers_with)):
                    importlib.import_module(name)
            others = {home: one for home, one in self.manifest.other_patches.items() if _is_loaded(home[0])}
            self._patches.follow({**others, **self.manifest.patches})
            settings.restore_filter_order()
            self._modules_loaded = len(sys.modules)

    def changed_in_place(self) -> str:
        """Names one of the script's values that calls have changed in a module, if there is any."""
        return next(
            (contents.describe(copy.name, path) for copy in self.copies for path in copy.changed_in_place()), ""
        )

    def let_go(self) -> None:
        """Drop all references at the worker's end, so that only the modules themselves hold their values."""
        self._reveal()
        self._versions, self._writes, self.main_globals = ModuleVersions(), Writes(), {}
        self._namespace.forget(None)

    def _reveal(self) -> None:
        for copy in self.copies:
            copy.reveal()

    # What `everywhere` writes

    @contextlib.contextmanager
    def recording(self, state: int, worker: int) -> Iterator[None]:
        """Record what is written to modules meanwhile. It stays for this script's calls until the script writes it."""
        self._recorded = recorded = {copy: copy.observed() for copy in self.copies}
        drawn, written = streams.global_fingerprints(), []
        try:
            yield
        finally:
            self._recorded = None
        for copy, before in recorded.items():
            for path, value in differences(before, copy.observed()).items():
                self.note_write(copy.name, path, value, state)
                written += [value] * (
                    path not in (copy.table.entries if copy.table else ()) or value is not before[path][0]
                )
        streams.set_apart(map(generators.behind, filter(generators.behind, written)), drawn, worker)

    def note_write(self, module: str, path: Path, value: object, state: int, script: int | None = None) -> None:
        script = self.manifest.script if script is None else script
        self._writes.note(script, module, path, Write(value, self.manifest.clock, state))
        if (loaded := self._versions.active.get(module)) is not None:
            loaded.copy.followed = self._wanted(module)
        self._share_writes()

    def forget(self, states: Collection[int]) -> None:
        """Forget the writes of the `everywhere` calls with these states, which are no longer needed."""
        self._writes.forget(states)
        self._namespace.forget(states)

    def _share_writes(self) -> None:
        """Tell the namespace what `everywhere` has assigned in modules.

        A module's lambda travels with copies of its globals, which must not hide those values.
        """
        self._namespace.owned_elsewhere = self._writes.globals_in_force(self.manifest.script, self._table)

    # For the copies, and the finder

    def payload(self, reference: Reference) -> Parcel:
        payload = reference if isinstance(reference, bytes) else self._ahead.pop(reference, None)
        if payload is None:
            numbers = [reference, *self._needed_soon(reference)]
            payload, *others = self._script.parts(numbers)  # type: ignore[arg-type]
            self._ahead |= dict(zip(numbers[1:], others, strict=True))  # type: ignore[arg-type]
        if payload is None:
            raise PayloadError("The script that made this call has left, and its code and data are no longer there.")
        return Parcel([memoryview(payload)]) if isinstance(payload, bytes) else payload

    def source_of(self, name: str) -> bytes | None:
        if not (source := self.code[name]).text:
            return None
        own = read(source.location[1] or "")
        return own if own is not None and digest_of(own) == source.text else bytes(self.payload(source.text).parts[0])

    def load(self, reference: Reference) -> Any:
        loaded = pickling.loads_into(private_copy(self.payload(reference)), HandleNamespace(self._namespace))
        self.main_globals |= loaded.globals
        return loaded.value

    def find(self, home: Home, holder: tuple[Any, Any] | None = None) -> Any:
        module = sys.modules[home[0]] if _is_loaded(home[0]) else importlib.import_module(home[0])
        if (loaded := self._versions.active.get(home[0])) is None:
            return contents.at(module, home[1])
        if self._unsettled.pop(home[0], None):
            self._begin(loaded.copy)
        value = loaded.copy.value_at(home[1])
        if holder is not None:
            loaded.copy.note_holder(home[1], holder)
        return value

    def entry_now(self, home: Home) -> tuple[Entry | None, bool]:
        """The entry of a large value that the snapshot lacks, and whether it is as it was when the call was made."""
        if home in self.manifest.large:
            return self.manifest.large[home], True
        return self._script.entry_now(home), self.manifest.script_waits

    def has_its_own(self, home: Home) -> bool:
        """Whether any part of this value is not the script's on purpose: the host's, or set by `everywhere`."""
        table, written = self._table(home[0]), self._writes.seen_by(self.manifest.script, home[0])
        own = [*written, *(path for path in (table.entries if table else ()) if self._verdicts.get(str(path[-1])))]
        return any(all(map(operator.eq, path, home[1])) for path in own)

    def is_of_the_host(self, module: str, path: Path, made_by: str) -> bool:
        related = self._versions.imported_along_with([module, made_by])
        known = {copy.name: homes.members(copy.module) for copy in related}

        def verdict(word: str) -> bool | str | None:
            if word.startswith("'"):
                return self._variables.is_the_workers(word[1:-1]) or "same"
            if word in self._verdicts:
                return self._verdicts[word]
            is_data = any(
                word in names and not callable(names[word]) and not issubclass(type(names[word]), types.ModuleType)
                for names in known.values()
            )
            return "same" if is_data and word != "__file__" else None

        is_own = guesses.is_of_the_host(path, [guesses.text_of(copy.module) for copy in related], verdict)
        self._verdicts[str(path[-1])] = is_own
        return is_own

    # Modules

    def _table(self, name: str) -> Table | None:
        table: Table | None = self.described(self.manifest.tables[name]) if name in self.manifest.tables else None
        return table.without_imported() if table and self.has_other_code else table

    def _large(self, name: str) -> dict[Path, Entry]:
        return {path: entry for (module, path), entry in self.manifest.large.items() if module == name}

    def _wanted(self, name: str) -> object:
        has_writes = bool(self._writes.own(self.manifest.script, name))
        return self.manifest.tables.get(name), has_writes and self.manifest.script

    def _begin(self, copy: ModuleCopy) -> None:
        writes, held = self._writes.seen_by(self.manifest.script, copy.name), self._writes.ids_held(copy.name)
        copy.begin(self._table(copy.name), self._large(copy.name), writes, held)
        self._begun.append(copy)

    def _settle(self) -> None:
        """Make the modules that are due equal to their tables. Loading a value may import more of them."""
        try:
            self._importing.is_settling = True
            while self._unsettled or self._begun:
                if not self._begun:
                    self._begin(self._unsettled.pop(next(iter(self._unsettled))))
                (copy := self._begun.pop(0)).finish()
                copy.followed = self._wanted(copy.name)
                if self._recorded is not None:
                    self._recorded[copy] = copy.observed()
                self._forget_code()
            for copy in self.copies:
                copy.show(self._large(copy.name))
            for alias, (home, _) in list(self._aliases.items()):
                if {alias[0], home[0]} <= self._versions.active.keys():
                    for copy in self.copies if (pair := self._apart(alias)) else ():
                        copy.exchange(*pair)
                    del self._aliases[alias]
            self._share_writes()
        finally:
            self._importing.is_settling = False

    def _apart(self, alias: Home) -> tuple[Any, ...]:
        """The alias's object and the one in its table, if those are two here."""
        (home, steps), active = self._aliases[alias], self._versions.active
        own, table = (active[name].copy.as_sent(path) if name in active else Absent for name, path in (alias, home))
        inner = contents.step_to(table, steps)
        return (own, inner) if own is not inner and type(own) is type(inner) and own is not Absent else ()

    def _forget_code(self) -> None:
        functions.forget_all()
        self.on_change()

    def _inputs_of(self, name: str, imports: frozenset[str]) -> object:
        if (source := self.code.get(name)) is not None and (table := self._table(name)) is not None:
            return source.at_import if table.has_own_objects else None
        # Only workers import it, so no table says what it took from the script's modules or variables.
        return self.manifest.script if not imports.isdisjoint(["os", "sys", *self.manifest.tables]) else None

    def _is_wanted(self, name: str, loaded: LoadedModule) -> bool:
        if (source := self.code.get(name)) is None:  # the worker asked for it, and this snapshot may be older than that
            return loaded.script == self.manifest.script
        return loaded.source == (source.location[1], source.text) and loaded.inputs == self._inputs_of(
            name, loaded.imports
        )

    def _needed_soon(self, wanted: Reference) -> list[int]:
        """The other parts to fetch with `wanted`. A call that has needed two is likely to need the other modules."""
        self._misses += 1
        if self._misses < 3:
            return []
        missing = [
            (self.manifest.tables.get(name), one.text, one.at_import)
            for name, one in self.code.items()
            if name not in sys.modules
        ]
        unsettled = [self.manifest.tables.get(name) for name in self._unsettled]
        numbers = (one for one in (*unsettled, *(part for parts in missing for part in parts)) if type(one) is int)
        return [one for one in dict.fromkeys(numbers) if one and one != wanted and not self._ahead.get(one)]

    # Settings

    def _follow_settings(self, recorded: Mapping[str, Reference]) -> list[str]:
        """Apply the script's settings. Returns the libraries whose results may now differ."""
        changed = []
        for name, topic in self._topics.items():
            if topic.followed != (reference := recorded.get(name)) and _is_loaded(topic.topic.module):
                written = topic.follow({} if reference is None else self.described(reference))
                topic.followed = reference
                if topic.topic.changes_results and written:
                    changed.append("folder" if name == "folder" else topic.topic.module)
        return changed

    # Imports

    def _matters(self, name: str) -> bool:
        return (
            name in self.from_project
            or name in _LIBRARIES
            or any(name in one.registers_with for one in self.code.values())
        )

    @contextlib.contextmanager
    def _around_import(self, module: types.ModuleType) -> Iterator[None]:
        name, importing = module.__name__, self._importing
        with self._importing_project(module) if name in self.from_project else contextlib.nullcontext():
            yield
            _finishing.add(name)
        try:
            self._follow_settings(self._present_settings())
            if not importing.modules and not importing.is_settling:
                self._settle()
                self._modules_loaded = 0
                if not _is_inside_another_import():
                    with contextlib.suppress(PayloadError):  # the call raises it, and the import must not fail
                        self.catch_up()
            streams.begin_again([name])
        finally:
            _finishing.discard(name)

    @contextlib.contextmanager
    def _importing_project(self, module: types.ModuleType) -> Iterator[None]:
        name, importing, source = module.__name__, self._importing, self.code.get(module.__name__)
        text = guesses.text_of(module)
        imports = frozenset(imported_by(text, vars(module).get("__package__") or ""))
        self._versions.active.pop(name, None)
        if name in self.manifest.tables:
            self._reveal()
        others = [] if importing.modules else self._versions.imported_along_with(imports)
        before, drawn = {copy: copy.observed() for copy in others}, streams.global_fingerprints()
        with contextlib.ExitStack() as afterwards:
            importing.modules.append(name)
            afterwards.callback(importing.modules.pop)
            # The working folder and the settings belong to the whole process, so a thread must not switch them.
            if source and source.at_import and threading.current_thread() is threading.main_thread():
                for other in self._versions.imported_along_with(imports):
                    for key, original in other.code_replaced_after(source.imported_at).items():
                        contents.lend(other.module, key, original, afterwards)
                afterwards.enter_context(self._as_at(self.described(source.at_import)))
            yield
        self._unsettled[name] = copy = ModuleCopy(module, self)
        version = self.from_project[name], digest_of(text)
        self._versions.active[name] = LoadedModule(
            copy, version, self._inputs_of(name, imports), self.manifest.script, imports
        )
        if importing.states:
            lend_values(*importing.states[-1], [name])
        for other, observed in before.items():
            for path, value in differences(observed, other.observed()).items():
                if name in self.manifest.tables:
                    other.settle_again(path)
                else:
                    self.note_write(other.name, path, value, 0, ANY_SCRIPT)
        streams.set_apart((), drawn, os.urandom(16))

    @contextlib.contextmanager
    def _as_at(self, state: AtImport) -> Iterator[None]:
        """Temporarily make the settings and other modules' values as they were when the script made this import."""
        states = self._importing.states
        with contextlib.ExitStack() as afterwards:
            for topic in self._topics.values():
                if topic.followed is not None and topic.name not in ("warnings", "folder") and not states:
                    afterwards.enter_context(topic.kept())
            afterwards.callback(self._follow_settings, self._present_settings())
            afterwards.enter_context(self._variables.as_at(state.variables))
            states.append((state, afterwards))
            afterwards.callback(states.pop)
            self._follow_settings(state.settings)
            lend_values(state, afterwards, self._versions.active)
            yield

    def _present_settings(self) -> Mapping[str, Reference]:
        return self._importing.states[-1][0].settings if self._importing.states else self.manifest.settings


_finishing: set[str] = set()
"""Modules whose code has run, while Python still counts them as being imported."""


def _is_inside_another_import() -> bool:
    """Whether an outer import is under way.

    A library that is half imported cannot be patched, or imported by one of the project's modules.
    """
    return sum(frame.f_code.co_name == "_load_unlocked" for frame, _ in traceback.walk_stack(None)) > 1


def _is_loaded(name: str) -> bool:
    spec = homes.members(sys.modules.get(name)).get("__spec__")
    return name in sys.modules and (name in _finishing or not getattr(spec, "_initializing", False))
