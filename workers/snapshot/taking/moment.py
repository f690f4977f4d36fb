"""The script between two changes, and the snapshot that each call made meanwhile gets of it.

A snapshot has what its call can reach, and the globals that code on the workers still uses.
"""

import functools
import os
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from workers.serialize import classes, generators, pickling
from workers.serialize.homes import Home, Path
from workers.serialize.lookups import Comparing, comparing_in, global_names, lookups_in, mentioned_names, strings_in
from workers.serialize.overlaps import ModuleValue
from workers.signal_handlers import reraise_if_from_handler
from workers.snapshot import contents, project, values
from workers.snapshot.manifest import Kind, Manifest, Part, Reference, described, part_of
from workers.snapshot.surroundings import describes_a_machine
from workers.snapshot.taking import assignments
from workers.snapshot.taking.patches import Patches, PatchPickler, with_constants_in_force
from workers.snapshot.taking.tables import Slot, WatchedModule

# What a call may use: its code names values, and those hold code that names others.
# Only cost depends on this. A large value that it misses is a stand-in on the worker, which gets it or raises.

_LOOK_ANYWHERE = frozenset({"getattr", "globals", "vars", "eval", "exec", "__dict__"})

ReachIndex = Mapping[Any, list[Any]]
"""For each name of a module's global, what using it may lead to. A module is listed with its own names."""


class Reach(NamedTuple):
    names: frozenset[str]
    strings: frozenset[str]
    libraries: frozenset[str]
    """The modules outside the project that it names, or whose functions and classes it holds."""
    patches: Patches
    looks_up_names: bool
    classes: list[type]
    """The user's classes that the call may use."""
    code: list[types.CodeType]
    """The code of the user's functions that the call may use."""


def reach(code: Iterable[Any], index: ReachIndex) -> Reach:
    """What a call may use. `code` is what pickling the call has met: functions, classes and modules."""
    names, strings, libraries, modules = set[str](), set[str](), set[str](), dict[str, Any]()
    waiting, seen, looks_up, kinds = list(code), set[int](), False, list[type]()
    own_code: list[types.CodeType] = []
    for one in waiting:
        if id(one) in seen:
            continue
        seen.add(id(one))
        found: set[str] = set()
        if type(one) is str:
            found = {one}
            strings.add(one)
        elif issubclass(type(one), types.ModuleType):
            modules[one.__name__] = one
        elif type(one) is types.FunctionType and project.is_users(module := one.__globals__.get("__name__")):
            used, texts = _names_in(one.__code__)
            found = {*used, *texts, one.__qualname__.partition(".")[0]}
            strings |= texts
            own_code.append(one.__code__)
            looks_up |= lookups_in(one.__code__).possible
            held = [value for name in used if issubclass(type(value := one.__globals__.get(name)), types.ModuleType)]
            waiting += held
            if not _LOOK_ANYWHERE.isdisjoint(used):
                waiting += [name for place in (sys.modules.get(module or ""), *held) for name in index.get(place, ())]
            waiting += [sys.modules[name] for name in used if name in sys.modules and name not in one.__globals__]
        elif issubclass(type(one), type):
            kinds.append(one)
            found = {base.__name__ for base in one.__mro__ if project.is_users(base.__module__)}
        if callable(one) and type(module := getattr(one, "__module__", None)) is str and not project.is_users(module):
            libraries.add(module.partition(".")[0])
        for name in found - names:
            waiting += index.get(name, ())
        names |= found
    libraries |= {name.partition(".")[0] for name in modules if not project.is_users(name)}
    patches, own = Patches(modules.values(), kinds, names), [one for one in kinds if project.is_users(one.__module__)]
    return Reach(frozenset(names), frozenset(strings), frozenset(libraries), patches, looks_up, own, own_code)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    texts = frozenset(filter(str.isidentifier, strings_in(code))) | lookups_in(code).names
    return frozenset(mentioned_names(code)), texts


# The script's globals that went to workers with code that stays there: a kept value's, or an `everywhere` call's.
# A later call that only holds the handle does not bring them, so its snapshot has those that have changed since.

_TOO_LARGE = "it has changed since a kept value or everywhere() took it along, and only a call that names it gets it"


class LastingGlobals:
    def __init__(self) -> None:
        self._sent: dict[str, object] = {}
        self._used_later: set[str] = set()
        """The globals that lasting code may use later.

        Not those that only a maker itself names, as in `remote_keep(lambda: Model(DATA))`: it runs once.
        """

    def note(self, code: Iterable[Any], maker: object) -> None:
        main = vars(sys.modules["__main__"])
        for f in [one for one in code if type(one) is types.FunctionType and one.__globals__ is main]:
            names = global_names(f.__code__, "LOAD_GLOBAL") & main.keys()
            if f is not maker or any(type(one) is types.CodeType for one in f.__code__.co_consts):
                for name in names - self._used_later:
                    is_unchanged = name not in self._sent or self._sent[name] == self._fingerprint(name)
                    self._used_later.add(name)
                    self._sent[name] = self._fingerprint(name) if is_unchanged else None
            for name in names - self._sent.keys():
                self._sent[name] = self._fingerprint(name)

    def _fingerprint(self, name: str) -> object:
        is_compared = name in self._used_later and self._sent.get(name, True) is not None
        return _fingerprint(vars(sys.modules["__main__"])[name], with_contents=is_compared)

    def changed(self) -> dict[str, bytes | str]:
        """The globals that have changed since they were sent, each with its pickle or why there is none."""
        main, found = vars(sys.modules["__main__"]), dict[str, bytes | str]()
        for name, sent in list(self._sent.items()):
            if name in main and (now := self._fingerprint(name)) != sent:
                self._sent[name] = None  # workers may have had any value by now
                found[name] = _TOO_LARGE if type(now) is int else pickled_or_why_not(main[name])
        return found


def pickled_or_why_not(value: object, kind: Callable[[], pickling.Pickler] = pickling.Pickler) -> bytes | str:
    try:
        return pickling.dumps_whole(value, kind)
    except Exception as error:
        reraise_if_from_handler(error)
        return f"it cannot be pickled ({error!r})"


def _fingerprint(value: object, *, with_contents: bool) -> object:
    """Something to compare a value by later.

    It is an int for what is too large to send unasked: its digest if `with_contents`, and else its id.
    """
    if contents.is_constant(value):
        return type(value), repr(value)
    if isinstance(value, type | types.FunctionType | types.ModuleType):  # the globals of those have their own
        return (id(value),)
    try:
        with values.quietly():
            try:
                pickled = values.pickled(value, {}, only_if_small=True)
            except values.TooLarge:
                return values.digest_of(value, {})[0] if with_contents else id(value)
        return id(value) if pickled.refs else pickled.data
    except Exception as error:
        reraise_if_from_handler(error)
        return id(value)


# The moment

Files = tuple[dict[str, dict[str, tuple[int, bool]]], list[Part]]
"""`Manifest.files`, and their parts."""
Code = Mapping[Any, Any]
"""A call's code, as in `Streams.code`, whose keys are alike for all functions that one line makes."""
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

    def __init__(self, found: Reach, modules: Mapping[str, WatchedModule]) -> None:
        self.reach = found
        stored = {name for code in found.code for name in global_names(code, "STORE_GLOBAL", "STORE_ATTR")}
        assignments.watch((one.module for one in modules.values()), stored)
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
        self._modules = modules
        self.snapshots: dict[bool, tuple[object, Part]] = {}
        """The last snapshot, by whether the script waited, with all in it that may differ from call to call."""

    @functools.cached_property
    def comparing(self) -> Comparing:
        return max(map(comparing_in, self.reach.code), default=Comparing.NOT_AT_ALL)

    @functools.cached_property
    def data(self) -> list[ModuleValue]:
        return [
            ModuleValue((name, path), slot.value, slot.entry.kind is Kind.BRANCH, functools.partial(_bulk, one, path))
            for name, one in self._modules.items()
            for path, slot in one.slots.items()
            if path[0] in self.reach.names and slot.entry.kind not in (Kind.CONSTANT, Kind.OWN)
        ]


def _bulk(module: WatchedModule, path: Path) -> object:
    return (slot := module.unchanged_large(path)) and slot.bulk


class Moment:
    def __init__(
        self, base: Manifest, parts: list[Part], modules: Mapping[str, WatchedModule], changing: Changing
    ) -> None:
        """`base` has all that does not depend on the call."""
        self.base, self._parts, self._modules, self._changing = base, parts, dict(modules), changing
        self._environment = dict(os.environ)
        self._uses: dict[Hashable, _Use] = {}
        self._index: ReachIndex | None = None

    def forget_uses(self) -> None:
        """Forget what each code may use, because a large value has been looked into and has shown more code."""
        self._uses, self._index = {}, None

    def generators(self, code: Code) -> list[tuple[str, Any]]:
        """The modules' generators that this code may draw from, each with the name by which a worker knows its own."""
        if (use := self._use(code)).large:
            use = self._checked(code)[0]
        return use.generators

    def reached(self, code: Code) -> tuple[Comparing, list[ModuleValue]]:
        """How the modules' code that this may run compares objects, and their values that it names."""
        if not self._modules:
            return Comparing.NOT_AT_ALL, []
        use = self._checked(code)[0] if (use := self._use(code)).large else use
        return use.comparing, use.data

    def only_computes(self, code: Code) -> bool:
        """Whether the code names no library through which it could reach the world without writing."""
        return self._use(code).reach.libraries <= _ONLY_COMPUTE

    def snapshot(
        self,
        code: Code,
        files: Files,
        *,
        waits: bool,
        outlives_script: bool = False,
        has_handles: bool = False,
    ) -> Part:
        """The snapshot for work that has this code in it. If that `outlives_script`, nothing can be asked later."""
        use = self._use(code)
        use, large = self._checked(code, again=True) if use.large or self._changing.asked_for else (use, {})
        if outlives_script:
            others = [(name, path) for name, one in self._modules.items() for path in one.large_paths]
            large |= {
                home: slot for home in others if home not in large and (slot := self._changing.large(home, False))
            }
        waits &= not outlives_script
        named = use.reach.patches.find()
        patches: dict[Home, bytes | str] = {}
        for home, value in with_constants_in_force(named).items():
            patches[home] = pickled_or_why_not(value, functools.partial(PatchPickler, named))
        entries = {home: slot.entry for home, slot in large.items()} if large else {}
        lasting = self._changing.lasting(use.reach.names, has_handles or use.reach.looks_up_names)
        asks_for_subclasses = "__subclasses__" in use.reach.names
        subclasses = pickled_or_why_not(classes.subclasses_below(use.reach.classes)) if asks_for_subclasses else ""
        assigned = assignments.counts.copy()
        varying = entries, self._changing.claimed(use.reach.names), patches, files[0], lasting, subclasses, assigned
        if (last := use.snapshots.get(waits)) is None or last[0] != varying:
            sent = (*patches.values(), *lasting.values(), subclasses)
            pickles = {one: part_of(one) for one in sent if isinstance(one, bytes)}
            manifest = self.base._replace(
                clock=max([self.base.clock, *varying[1].values(), *(one.written_at for one in entries.values())]),
                large=entries,
                variables=self._variables(use.reach.strings),
                claimed=varying[1],
                patches={home: _reference(patches[home], pickles) for home in named},
                other_patches={home: _reference(one, pickles) for home, one in patches.items() if home not in named},
                lasting={name: _reference(one, pickles) for name, one in lasting.items()},
                subclasses=_reference(subclasses, pickles),
                aliases=self._aliases(use.reach.names, large),
                assigned={home: count for home, count in assigned.items() if count},
                files=files[0],
                script_waits=waits and any(one.large_paths for one in self._modules.values()),
            )
            parts = [*(slot.part for slot in large.values()), *pickles.values()]
            needed = [*self._parts, *files[1], *(part for part in parts if isinstance(part, Part))]
            last = use.snapshots[waits] = varying, described(manifest, needed)
        return last[1]

    def _use(self, code: Code) -> _Use:
        if (use := self._uses.get(key := frozenset(code))) is None:
            if self._index is None:
                self._index = self._make_index()
            if len(self._uses) >= _MOST_USES:
                self._uses.clear()
            use = self._uses[key] = _Use(reach(code.values(), self._index), self._modules)
        return use

    def _checked(self, code: Code, *, again: bool = False) -> tuple[_Use, dict[Home, Slot]]:
        """What the code may use, with the large values among that. Each may hold code that names others."""
        use, large, checked = self._use(code), dict[Home, Slot](), set[Home]()
        while due := [home for home in (*use.large, *self._changing.asked_for) if home not in checked]:
            checked.update(due)
            for home in due:
                is_due = again or (home[0] in self._modules and not self._modules[home[0]].has_looked_into(home[1]))
                if is_due and (slot := self._changing.large(home, True)) is not None:
                    large[home] = slot
            use = self._use(code)
        return use, large

    def _aliases(self, names: Collection[str], large: Mapping[Home, Slot]) -> dict[Home, tuple[Home, Path]]:
        slots = {
            (name, path): slot
            for name, one in self._modules.items()
            for path, slot in one.slots.items()
            if path[0] in names and slot.entry.kind in (Kind.VALUE, Kind.BRANCH, Kind.LARGE)
        } | dict(large)
        objects = {id(slot.value): slot.value for slot in slots.values() if type(slot.value) not in pickling.ATOMS}
        # A generator gets its stream by its path, so it must stay at that.
        places = {
            home: self._modules[home[0]].places_in(home[1], slot, objects)
            for home, slot in (slots.items() if len(objects) > 1 else ())
            if slot.entry.kind is Kind.VALUE and not slot.entry.has_generators and home[0] in self._modules
        }
        inner = set[int]().union(*places.values())
        found = {
            number: (home, steps)
            for home, inside in places.items()
            if id(slots[home].value) not in inner
            for number, steps in inside.items()
        }
        return {home: found[id(slot.value)] for home, slot in slots.items() if id(slot.value) in found}

    def _make_index(self) -> ReachIndex:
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


def _reference(pickled: bytes | str, parts: Mapping[bytes, Part]) -> Reference | str:
    return pickled if isinstance(pickled, str) else parts[pickled].reference
