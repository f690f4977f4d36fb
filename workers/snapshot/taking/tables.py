"""One project module as the script has it: a table of its values, and an exact test of whether any has changed."""

import abc
import contextlib
import enum
import functools
import gc
import importlib.machinery
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from workers.serialize import by_value, caches, homes, pickling, sentinels
from workers.serialize.failures import lack_of_memory
from workers.serialize.homes import Absent, Home, Path
from workers.serialize.places import Places, Reader, plain_holders
from workers.signal_handlers import reraise_if_from_handler
from workers.snapshot import contents, guesses, project, values
from workers.snapshot.manifest import UNPICKLABLE, Entry, Kind, Part, Table, described, part_of
from workers.snapshot.values import StandIn, without_stand_in

Homes = dict[int, Home]
"""By id, where each object of the project was first seen. Elsewhere it is an alias."""


_UNCHANGING = frozenset(
    {"__future__", "datetime", "decimal", "fractions", "logging", "pathlib", "re", "typing", "uuid"}
)


class Slot(NamedTuple):
    """One path of a module."""

    value: Any
    entry: Entry
    pickled: values.Pickled | None = None
    part: Part | None = None
    evidence: Sequence[Any] = ()
    """Objects that would be others after a change that neither its identity nor a pickle shows."""
    bulk: Places | None = None
    """For a large value of plain containers: a quicker test than pickling it again."""


class Unchanged:
    """A test of whether some modules' values are as they were."""

    def __init__(self, places: Places, leaves: list[Any], opaque: list[Slot], found_at: Homes) -> None:
        """`leaves` are compared by their pickle."""
        self._places, self._leaves, self._opaque, self._homes = places, leaves, opaque, found_at
        self._roots = set(map(id, leaves))
        self._pickled = (pickled := self._pickle()) and pickled.copied()

    @classmethod
    def joined(cls, parts: Sequence["Unchanged"], found_at: Homes) -> "Unchanged":
        holders = [one for part in parts for one in part._places.holders]
        readers = [one for part in parts for one in part._places.readers]
        leaves = [one for part in parts for one in part._leaves]
        return cls(Places(holders, readers), leaves, [slot for part in parts for slot in part._opaque], found_at)

    def holds(self, *, in_depth: bool = True) -> bool:
        if not self._places.are_unchanged():
            return False
        if in_depth and self._leaves and not (self._pickled and (now := self._pickle()) and self._pickled.equals(now)):
            return False
        opaque = self._opaque if in_depth else ()
        return not opaque or all(_are_same(contents.identities_in(one.value), one.evidence) for one in opaque)

    def _pickle(self) -> values.Pickled | None:
        try:
            with values.quietly():
                return values.pickled(self._leaves, self._homes, roots=self._roots) if self._leaves else None
        except Exception as error:
            reraise_if_from_handler(error)
            return None


class WatchedModule:
    def __init__(self, module: types.ModuleType, found_at: Homes, *, is_late: bool) -> None:
        """`is_late` if its import ended some time ago, so that the script may have changed it unseen."""
        self.module, self.name = module, module.__name__
        self._homes, self._is_late = found_at, is_late
        self._compares_bytecode = (
            is_late and type(vars(module).get("__loader__")) is importlib.machinery.SourceFileLoader
        )
        self.quoted_names = guesses.quoted_names(guesses.text_of(module))
        self.slots: dict[Path, Slot] = {}
        self._as_imported: dict[Path, tuple[list[Any], Slot]] = {}
        """What imports have left at each path: its identity, and its slot without any copy."""
        self._deleted: dict[Path, int] = {}
        self._large: dict[Path, Slot] = {}
        """The large values that a call has needed, as they then were."""
        self._within: dict[Path, tuple[object, set[int], dict[int, Path]]] = {}
        """The ids of the objects in each value as it last was, and the steps to those that were asked for."""
        self._not_from_source: dict[Path, Any] = {}
        """What a fresh import would not give: code that a reload has replaced, and values that have outlived one."""
        self._imported_at = 0
        self.unchanged = Unchanged(Places([]), [], [], found_at)

    @functools.cached_property
    def part(self) -> Part:
        entries = {path: slot.entry for path, slot in self.slots.items()}
        is_changed = self._is_late or not all(entry.made_by for entry in entries.values())
        uses = {home[0] for entry in entries.values() for home in _homes_in(entry)}
        uses |= {
            str(getattr(one, "__module__", ""))
            for slot in self.slots.values()
            for one in getattr(slot.pickled, "code", ())
        }
        set_up_by = guesses.set_up_on_first_use(self.module) if is_changed else {}
        table = Table(entries, self._deleted, set_up_by, tuple(sorted(uses)))
        return described(table, filter(None, (slot.part for slot in self.slots.values())))

    @functools.cached_property
    def changed(self) -> dict[Path, bytes]:
        """The pickles of the small, plain values that have been written since the import."""
        written = [(path, slot) for path, slot in self.slots.items() if slot.entry.written_at > self._imported_at]
        found = {path: pickle.dumps(slot.value) for path, slot in written if slot.entry.kind is Kind.CONSTANT}
        return found | {
            path: slot.entry.content
            for path, slot in written
            if slot.pickled
            and type(slot.entry.content) is bytes
            and not any(project.is_users(getattr(one, "__module__", None)) for one in slot.pickled.code)
            and not slot.pickled.homes
        }

    @functools.cached_property
    def large_paths(self) -> Collection[Path]:
        return dict.fromkeys(path for path, slot in self.slots.items() if slot.entry.kind is Kind.LARGE)

    @functools.cached_property
    def leads(self) -> dict[Any, list[Any]]:
        """For each global, the functions, classes, modules and names that using it may lead to."""
        found: dict[Any, list[Any]] = {}
        for path, slot in self.slots.items():
            slot, leads = self._large.get(path, slot), found.setdefault(path[0], [])
            leads += [home[1][0] for home in _homes_in(slot.entry) if home[1]]
            if slot.pickled is not None:
                leads += slot.pickled.code
            if slot.entry.kind is Kind.OWN and not slot.evidence:
                leads += contents.code_within(slot.value)
            else:  # a string may name a variable, or an attribute
                leads += [_lead(one) for one in slot.evidence or [slot.value]]
        return found

    @property
    def has_lost_a_home(self) -> bool:
        """Whether an object that one of its values names by its home has moved."""
        aliases = ((slot.entry.content, slot.value) for slot in self.slots.values() if slot.entry.kind is Kind.ALIAS)
        return not all(_lives_at(*alias) for alias in aliases)

    def generators(self) -> Iterator[tuple[Path, list[Any]]]:
        slots = ((path, self._large.get(path, slot)) for path, slot in self.slots.items())
        return ((path, slot.pickled.generators) for path, slot in slots if slot.pickled and slot.pickled.generators)

    def places_in(self, path: Path, slot: Slot, wanted: Mapping[int, Any]) -> dict[int, Path]:
        """The steps to each of the `wanted` objects that is inside the value, by id."""
        seen, inside, earlier = self._within.get(path, (None, set(), {}))
        if seen != (version := (slot.entry.digest, id(slot.value), id(slot.bulk))):
            inside = _ids_in(slot) - {id(slot.value)}
        places: dict[int, Path] = {}
        for number in filter(inside.__contains__, wanted):  # a search is slow, so it is only for what is there
            if contents.step_to(slot.value, steps := earlier.get(number, ())) is not wanted[number]:
                near = [(above, wanted[found]) for found, above in places.items()]
                steps = contents.steps_from(near, wanted[number]) or contents.steps_from(
                    [((), slot.value)], wanted[number]
                )
            if steps:
                places[number] = steps
            else:
                inside.remove(number)
        self._within[path] = version, inside, earlier | places if len(earlier) < contents.MOST_MEMBERS else places
        return places

    def has_looked_into(self, path: Path) -> bool:
        return path in self._large and self._large[path].entry.content is not None

    def read(self, clock: int, importer: str) -> None:
        """Make the table anew. `importer` is the module whose import has made the changes, if it was not the script."""
        earlier, slots = self.slots, dict[Path, Slot]()
        self._holders: list[Any] = [vars(self.module)]
        self._readers: list[Reader] = []
        self._imported_at = self._imported_at if earlier else clock
        self._release_homes([path for path, slot in earlier.items() if not _lives_at((self.name, path), slot.value)])
        with values.quietly():
            for name, value in contents.members_of(self.module).items():
                self._room = contents.MOST_MEMBERS
                self._add(slots, (name,), value, clock, importer)
        self._release_homes(earlier.keys() - slots.keys())
        gone = {path: clock for path in earlier if path not in slots and (len(path) == 1 or path[:-1] in slots)}
        self._deleted = {path: at for path, at in (self._deleted | gone).items() if path not in slots}
        self._large = {
            path: one for path, one in self._large.items() if path in slots and slots[path].value is one.value
        }
        self.slots, self._within = slots, {path: one for path, one in self._within.items() if path in self._large}
        for name in ("part", "changed", "large_paths", "leads"):
            vars(self).pop(name, None)
        leaves = [slot.value for slot in slots.values() if slot.pickled and _may_change(slot.value)]
        opaque = [one for one in slots.values() if one.evidence[1:]]
        self.unchanged = Unchanged(Places(self._holders, self._readers), leaves, opaque, self._homes)

    def forget(self) -> None:
        self._release_homes(self.slots)

    def inherit(self, earlier: "WatchedModule") -> None:
        """Note which values from before a reload a fresh import would not give."""
        own = earlier.slots.items()
        self._not_from_source = {
            path: slot.value
            for path, slot in own
            if not slot.entry.made_by or (slot.entry.kind is Kind.OWN and not slot.evidence)
        }

    def supersede(self, replaced: Collection[int], clock: int) -> None:
        """Read the module again if it holds code that a reload of another has replaced. `replaced` has the ids."""
        held = {path: slot.value for path, slot in self.slots.items() if id(slot.value) in replaced}
        if held or self.has_lost_a_home or any(contents.has_outdated_bases(slot.value) for slot in self.slots.values()):
            self._not_from_source |= held
            self.read(clock, "")

    def unchanged_large(self, path: Path) -> Slot | None:
        """What `check_large` gave last, if a quick test shows that it still holds. Any thread may ask at any time."""
        slot, earlier = self.slots.get(path), self._large.get(path)
        if slot is None or earlier is None or earlier.bulk is None or earlier.value is not slot.value:
            return None
        return earlier if slot.entry.kind is Kind.LARGE and earlier.bulk.are_unchanged() else None

    def check_large(self, path: Path, clock: int, *, is_sent: bool) -> Slot:
        """A large value as it is now. Unless it `is_sent`, only its digest is taken."""
        slot, earlier = self.slots[path], self._large.get(path)
        holders = plain_holders(slot.value) if is_sent else None
        bulk = None if holders is None else Places(holders)  # first, so that a change made meanwhile shows next time
        with values.quietly():
            if is_sent or (earlier and earlier.pickled):
                now = self._leaf(slot.value, earlier, only_if_small=False)
            else:
                now = _guarded(slot.value, lambda: _digest_only(slot.value))
        history = earlier.entry[3:6] if earlier else slot.entry[3:6]
        if earlier is not None and not _is_as(now, earlier):
            history = "", clock, slot.entry.is_original
        elif not now.entry.digest:
            history = "", *history[1:]
        self._large[path] = now = now._replace(entry=Entry(*now.entry[:3], *history, *now.entry[6:]), bulk=bulk)
        if earlier is None or _code_in(earlier) != _code_in(now):
            vars(self).pop("leads", None)
        return now

    def _release_homes(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if self._homes.get(number := id(self.slots[path].value)) == (self.name, path):
                del self._homes[number]

    def _add(self, slots: dict[Path, Slot], path: Path, value: Any, clock: int, importer: str) -> None:
        before, identity = self.slots.get(path), _identity(value)
        is_rebound = before is None or not contents.is_same(before.value, value)
        is_foreign = self._not_from_source.get(path, Absent) is value or _is_the_scripts(value)
        is_foreign |= self._is_late and not self.slots and guesses.script_assigns(path)
        by_import = bool(importer) and not is_foreign and (is_rebound or bool(before and before.entry.made_by))
        as_imported = self._as_imported.get(path)
        is_original = by_import or (not is_foreign and as_imported is not None and _are_same(as_imported[0], identity))
        slot, members = self._describe(path, value, before, is_original)
        is_unchanged = (
            before is not None
            and not is_rebound
            and (_is_as(slot, before) or Kind.ALIAS in (slot.entry.kind, before.entry.kind))
        )
        if before is not None and is_unchanged:
            made_by, written_at = before.entry.made_by * is_original, before.entry.written_at
        elif by_import:
            made_by, written_at = importer, clock
        else:  # it may be as it was again, as after `mock.patch`
            made_by = (
                as_imported[1].entry.made_by if is_original and as_imported and _is_as(slot, as_imported[1]) else ""
            )
            written_at = clock
        slots[path] = slot = slot._replace(
            entry=Entry(*slot.entry[:3], made_by, written_at, is_original, *slot.entry[6:])
        )
        if by_import and not is_unchanged:
            self._as_imported[path] = identity, slot._replace(pickled=None, part=None)
        for key, member in members.items():
            self._add(slots, (*path, key), member, clock, importer)

    def _describe(self, path: Path, value: Any, before: Slot | None, is_original: bool) -> tuple[Slot, dict[Any, Any]]:
        if contents.is_constant(value):
            return Slot(value, Entry(Kind.CONSTANT, value)), {}
        if type(value) is StandIn:  # this is a job or a worker that has workers of its own
            return Slot(value, Entry(Kind.LARGE, None)), {}
        here, home = (self.name, path), self._homes.get(id(value))
        if home is None or not _lives_at(home, value):
            home = contents.home_in_a_library(value) or _home_of_definition(value) or here
            if home == here and type(value) not in (tuple, frozenset):
                self._homes[id(value)] = here
        if home != here:
            return Slot(value, Entry(Kind.ALIAS, home)), {}
        if sentinels.compares_by_identity(type(value)) and not callable(value):
            sentinels.in_project.put(value, here)
        if is_original and (type(value) is object or contents.is_made_by_each_import(value, path[-1])):
            return self._own(value), self._open(value)
        if contents.is_data_branch(value) and len(homes.members(value)) <= self._room:
            self._room -= len(members := self._open(value))
            kind = None if type(value) is dict else (type(value).__module__, tuple(type(value).__qualname__.split(".")))
            return Slot(value, Entry(Kind.BRANCH, kind)), members
        try:
            return self._leaf(value, before, only_if_small=True), {}
        except values.TooLarge:
            return Slot(value, Entry(Kind.LARGE, None)), {}

    def _open(self, value: Any) -> dict[Any, Any]:
        """A value's members, which are watched from now on."""
        members, inside = contents.members_of(value), homes.members(value)
        if type(value) is types.FunctionType:
            self._holders += [value, vars(value), *(value.__closure__ or ())]
        elif type(value) is caches.CachedFunction:
            self._holders.append(vars(caches.clearings_of(value)))
        elif homes.is_per_thread(value):
            self._readers.append(functools.partial(contents.hidden_members, value))
        elif members or contents.is_data_branch(value) or isinstance(value, type):
            self._holders += gc.get_referents(inside) if type(inside) is types.MappingProxyType else [inside]
            self._readers += [functools.partial(contents.hidden_members, value)] * issubclass(type(value), abc.ABCMeta)
        return members

    def _own(self, value: Any) -> Slot:
        digest = contents.label_digest(value, with_bytecode=self._compares_bytecode)
        entry, part = Entry(Kind.OWN, "the worker's import makes something else of it", digest), None
        # The script may have put it there unseen, or the file may have been edited since the import.
        if self._is_late and type(value) is types.FunctionType:
            with contextlib.suppress(Exception):
                part = part_of(values.pickled(value, self._homes, only_if_small=True).data)
                entry = entry._replace(content=part.reference)
        return Slot(value, entry, None, part)

    def _leaf(self, value: Any, before: Slot | None, *, only_if_small: bool) -> Slot:
        def pickle_it() -> Slot:
            pickled = values.pickled(without_stand_in(value), self._homes, only_if_small=only_if_small)
            if before is not None and before.pickled is not None and before.pickled.equals(pickled):
                return before._replace(value=value)
            pickled, digest = pickled.copied(), values.digest_of(without_stand_in(value), self._homes)[0]
            part = part_of(pickled.payload, number=digest)
            entry = Entry(Kind.VALUE, part.reference, digest, "", 0, False, pickled.homes, bool(pickled.generators))
            return Slot(value, entry, pickled, part)

        return _guarded(value, pickle_it)


def _ids_in(slot: Slot) -> set[int]:
    if slot.bulk is None:
        with values.quietly():
            return pickling.ids_in(slot.value)
    members = gc.get_referents(slot.value, *slot.bulk.holders)
    tuples = itertools.compress(members, map({tuple, frozenset}.__contains__, map(type, members)))
    return {*map(id, slot.bulk.holders), *map(id, tuples)}


def _digest_only(value: Any) -> Slot:
    return Slot(value, Entry(Kind.VALUE, None, values.digest_of(without_stand_in(value), {})[0]))


def _guarded(value: Any, describe: Callable[[], Slot]) -> Slot:
    try:
        return describe()
    except values.TooLarge:
        raise
    except Exception as error:
        reraise_if_from_handler(error)
        if type(value) is StandIn:
            return Slot(value, Entry(Kind.OWN, str(error)))
        if lack := lack_of_memory(error):
            return Slot(value, Entry(Kind.OWN, f"it cannot be copied for the workers, as the script is {lack}"))
        why = f"{UNPICKLABLE} ({type(error).__name__}: {str(error).partition(' at 0x')[0]})"
        return Slot(value, Entry(Kind.OWN, why, contents.label_digest(value)), evidence=contents.identities_in(value))


def _homes_in(entry: Entry) -> Sequence[Home]:
    return [entry.content] if entry.kind is Kind.ALIAS else entry.refers_to


def _lead(value: Any) -> Any:
    return value if issubclass(type(value), str | type | types.FunctionType | types.ModuleType) else type(value)


def _code_in(slot: Slot) -> object:
    return slot.pickled and (
        list(map(id, slot.pickled.code)),
        list(map(id, slot.pickled.generators)),
        slot.pickled.homes,
    )


def _is_the_scripts(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__.get("__name__") == "__main__"


def _identity(value: Any) -> list[Any]:
    return [value, value.__code__] if type(value) is types.FunctionType else [value]


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(contents.is_same, first, second))


def _is_as(now: Slot, before: Slot) -> bool:
    alike = (now.entry.kind, now.entry.digest) == (before.entry.kind, before.entry.digest)
    return alike and _are_same(now.evidence, before.evidence)


def _may_change(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return not all(contents.is_constant(one) or not _may_change(one) for one in value)
    return str(kind.__module__).partition(".")[0] not in _UNCHANGING and not issubclass(
        kind, range | complex | str | bytes | enum.Enum
    )


def _lives_at(home: Home, value: object) -> bool:
    return contents.at(sys.modules.get(home[0]), home[1]) is value


def _home_of_definition(value: Any) -> Home | None:
    if type(value) is not types.FunctionType and not isinstance(value, type):
        return None
    home = value.__module__, tuple(value.__qualname__.split("."))
    return home if by_value.importable(value) and homes.holds(home, value) else None
