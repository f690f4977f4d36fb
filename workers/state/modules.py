"""One project module as the driver watches it: which of its data has changed since its import."""

import functools
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from workers.protocol.parcel import private_copy
from workers.serialize import generators, homes, pickling
from workers.serialize.by_value import importable
from workers.serialize.failures import lack_of_memory
from workers.serialize.homes import Absent, Path
from workers.serialize.streams import Streams
from workers.state import data, source
from workers.state.data import Flat, Imprint
from workers.state.description import NO_ROOM, Change, How, Part, Scope, fresh_number, part_of
from workers.state.glance import Glance

MAX_BYTES = 100 << 20
"""Of one value."""


class _Sent(NamedTuple):
    how: How
    number: int
    part: Part | None
    obstacle: str = ""
    with_code: list[bytes] | None = None
    """Its plain pickle, if that holds a function by value."""
    importers: frozenset[str] = frozenset()


class _At:
    """Arrives as the worker's own object at this place."""

    def __init__(self, home: homes.Home) -> None:
        self._home = home

    def __reduce__(self) -> tuple[Any, ...]:
        return homes.find, (self._home,)


class WatchedModule:
    def __init__(self, module: types.ModuleType, *, late: bool = False, untouched: bool = False) -> None:
        """`late` if the import is some time ago. `untouched` if the script has only imported since."""
        self.module = module
        self.part: Part | None = None
        """Its pickled `Scope`."""
        self._sent: dict[Path, _Sent] = {}
        self._summaries: dict[int, bytes] = {}
        """By the number of the change."""
        self._late, self._untouched = late, untouched
        self._was_late = late
        self._imprints: dict[Path, Imprint] = {}
        self._unpickled: set[Path] = set()
        """Changes by imports, which can be thousands, wait until a call is made."""
        self.needs_imports: set[str] = set()
        """Modules whose import has put something here that a copy cannot stand for."""
        self.assignments = 0
        """How often a name has been given other code, and so may lead elsewhere."""
        self._set_up_by: dict[str, str] = {}
        self._adopt(Flat(module), {})
        self._first_paths = frozenset(self._flat.values)

    @property
    def has_large_values(self) -> bool:
        return any(imprint.costly for imprint in self._imprints.values())

    @property
    def changed_paths(self) -> list[Path]:
        return [path for path, sent in self._sent.items() if sent.how is not How.UNSURE and not sent.importers]

    def include(self, paths: Iterable[Path]) -> None:
        """These differ from a fresh import, though they have not changed since this watch began."""
        if present := [path for path in paths if path[:-1] in self._flat.branches]:
            self._first_paths |= set(present)
            self._change(self._flat, dict.fromkeys(present, How.REFILLED), None)

    def look(self, importer: str | None) -> None:
        if not self.glance.holds():
            flat = Flat(self.module)
            outdated = {path: self._sent[path].how for path in self._outdated()}
            self._change(flat, outdated | self._differences(flat), importer)

    def look_in_depth(self, importer: str | None) -> list[Path]:
        """Returns the large values that have changed in place."""
        if not self.has_large_values:
            return []
        self.look(importer)
        changed = {path: How.REFILLED for path, imprint in self._imprints.items() if not imprint.holds_in_depth()}
        if changed:
            self._change(self._flat, changed, importer)
        return list(changed)

    def complete(self, still_importing: Collection[str]) -> None:
        """Before a call. A module that makes calls while it is being imported is in truth the script."""
        by_script = {
            path: sent.how for path, sent in self._sent.items() if sent.importers.intersection(still_importing)
        }
        if not (self._late or self._unpickled or by_script):
            return
        for path in self._unpickled & self._sent.keys():
            earlier = self._sent[path]
            sent = self._pickled(path, earlier.how)
            if sent.with_code or sent.obstacle:
                self.needs_imports |= earlier.importers.difference(still_importing)
            else:
                self._sent[path] = sent._replace(importers=earlier.importers)
        if self._late:
            self._sent = self._unsure() | self._sent
        self._change(self._flat, by_script, None)
        self._describe()
        self._unpickled, self._late = set(), False

    def _unsure(self) -> dict[Path, _Sent]:
        """What happened before it was first seen, only a worker can tell, by comparing with its own fresh import."""
        unsure = {}
        for path, value in self._flat.values.items():
            costly = path in self._imprints and bool(self._imprints[path].costly)
            if (
                self._is_as_defined(path, value)
                or (costly and self._untouched)
                or self._sent_above(path)
                or self._is_lazy(path)
            ):
                continue
            sent = _Sent(How.UNSURE, fresh_number(), None) if costly else self._pickled(path, How.UNSURE)
            if sent.with_code and b"_main_function" not in sent.with_code[0]:  # a module's own closure is never copied
                sent = _Sent(How.UNSURE, sent.number, None)
            unsure[path] = sent
            self._summaries[sent.number] = data.outline(value, is_branch=path in self._flat.branches)
        return unsure

    @functools.cached_property
    def _lazy(self) -> dict[str, str]:
        return source.set_up_lazily(source.text_of(self.module))

    def _is_lazy(self, path: Path) -> bool:
        """Whether each process sets it up for itself. Not if the script names it: then it may have assigned it."""
        return path[0] in self._lazy and not source.script_mentions(str(path[0]))

    def _is_as_defined(self, path: Path, value: object) -> bool:
        """Code that is where the module's own `def`, `class`, `import` or decorator would have put it."""
        if not isinstance(value, type | types.FunctionType):
            return data.is_code(value)
        in_namespace = data.is_code(self._flat.values.get(path[:-1], self.module))
        return value.__module__ != "__main__" and in_namespace and (value.__name__ == path[-1] or not importable(value))

    def _outdated(self) -> list[Path]:
        """Values that hold a function by value have taken its globals along, and those change by themselves."""
        holding = [(path, sent.with_code) for path, sent in self._sent.items() if sent.with_code]
        return [path for path, before in holding if _plain_pickle(homes.at(self.module, path)) != before]

    def _differences(self, flat: Flat) -> dict[Path, How]:
        old, changed = self._flat, dict[Path, How]()
        for path in sorted(flat.values | old.values, key=len):
            if any(path[:depth] in changed for depth in range(1, len(path))):
                continue
            if not data.is_same(old.values.get(path, Absent), flat.values.get(path, Absent)):
                changed[path] = How.ASSIGNED
            elif (
                (path in old.branches) != (path in flat.branches)
                or _is_reordered(path, old, flat)
                or (path in self._imprints and not self._imprints[path].holds())
            ):
                changed[path] = How.REFILLED
        return changed

    def _adopt(self, flat: Flat, changed: dict[Path, How]) -> None:
        glance, imprints, self.generators = Glance(), {}, {}
        for path, (live, copy) in flat.branches.items():
            glance.add(live, copy, of_instance=data.is_record(type(flat.values.get(path))))
        for path, value in flat.values.items():
            if type(value) in pickling.ATOMS or data.is_code(value):
                continue
            if (generator := generators.behind(value)) is not None:
                self.generators[id(generator)] = generator, (self.module.__name__, path)
            elif path not in flat.branches:
                kept = path in self._imprints and not _is_within(path, changed)
                if imprint := self._imprints[path] if kept else Imprint(value):
                    imprints[path] = imprint
                    glance.add_imprint(imprint)
        if any(sent.with_code for sent in self._sent.values()):
            glance.add_reader(self._outdated)
        data.note_sentinels(self.module, flat)
        self._flat, self._imprints, self.glance = flat, imprints, glance

    def _sent_above(self, path: Path) -> Path | None:
        """The path, this one or one that leads to it, whose whole value already follows."""
        above = (path[: depth + 1] for depth in range(len(path)))
        return next((one for one in above if one in self._sent and self._sent[one].how is not How.UNSURE), None)

    def _change(self, flat: Flat, changed: dict[Path, How], importer: str | None) -> None:
        """Once changed, a path is in every later state, also if it has its first value again."""
        wholes = {}
        for path, how in changed.items():
            if self._is_lazy(path):
                self._set_up_by[str(path[0])] = self._lazy[str(path[0])]
                continue
            whole = self._sent_above(path) or path
            assigned_before = whole in self._sent and self._sent[whole].how is How.ASSIGNED
            wholes[whole] = How.ASSIGNED if assigned_before else how if whole == path else How.REFILLED
        sent = {path: one for path, one in self._sent.items() if not _is_within(path, wholes)}
        for path, how in wholes.items():
            if path in flat.values or path in self._first_paths:  # what came and went leaves no trace
                sent[path] = self._by_import(path, how, importer) or self._pickled(path, how, flat)
        self._sent = sent
        self.assignments += any(data.is_code(flat.values.get(path)) for path in changed)
        if changed:
            self._describe()
        self._adopt(flat, changed)

    def _by_import(self, path: Path, how: How, importer: str | None) -> _Sent | None:
        earlier = self._sent.get(path)
        if importer is None or importer == self.module.__name__ or (earlier and path in self.changed_paths):
            return None
        importers = frozenset({importer, *(earlier.importers if earlier else ())})
        value = homes.at(self.module, path)
        if type(value) in pickling.ATOMS:
            return _Sent(how, fresh_number(), Part(pickling.dumps(value)), importers=importers)
        self._unpickled.add(path)
        return _Sent(how, fresh_number(), None, importers=importers)

    def _pickled(self, path: Path, how: How, flat: Flat | None = None) -> _Sent:
        value = homes.at(self.module, path)
        if flat and how is How.ASSIGNED and (other := self._other_path(value, path, flat)):
            return _Sent(how, fresh_number(), Part(pickling.dumps(_At((self.module.__name__, other)))))
        try:
            payload = pickling.dumps(value, snapshot=False, streams=Streams(None, lasting=True))
            if len(payload) <= MAX_BYTES:
                has_code = b"_function_state" in (payload if isinstance(payload, bytes) else bytes(payload.parts[0]))
                return _Sent(
                    how, fresh_number(), Part(private_copy(payload)), "", _plain_pickle(value) if has_code else None
                )
            obstacle = f"is over the limit of {MAX_BYTES >> 20} MiB"
        except Exception as error:
            obstacle = f"cannot be pickled ({type(error).__name__}: {error})"
            if lack := lack_of_memory(error):
                obstacle = f"{NO_ROOM}: the script is {lack}. No value over {MAX_BYTES >> 20} MiB is sent"
        return _Sent(how, fresh_number(), None, f"{homes.describe(self.module, path)} {obstacle}")

    def _other_path(self, value: object, path: Path, flat: Flat) -> Path | None:
        """After `current = EXACT`, the two must be one object on a worker too."""
        if data.cannot_change(value):
            return None
        others = (other for other, one in flat.values.items() if one is value and other != path)
        as_imported = (
            other for other in others if other in self._first_paths and self._flat.values.get(other) is value
        )
        return next((other for other in as_imported if not self._sent_above(other)), None)

    def _describe(self) -> None:
        sure = {path: sent for path, sent in self._sent.items() if sent.how is not How.UNSURE}
        obstacle = next((sent.obstacle for sent in sure.values() if sent.obstacle), "")
        for path, sent in sure.items() if obstacle else ():
            if sent.number not in self._summaries:
                self._summaries[sent.number] = data.summary(homes.at(self.module, path))
        self._summaries = {
            sent.number: self._summaries[sent.number] for sent in self._sent.values() if sent.number in self._summaries
        }
        changes = {
            path: Change(
                sent.number,
                sent.how,
                sent.part.reference if sent.part and not obstacle else None,
                self._summaries.get(sent.number),
                sent.importers,
            )
            for path, sent in self._sent.items()
        }
        parts = [sent.part for sent in self._sent.values() if sent.part and not obstacle]
        self.part = part_of(
            Scope(
                changes,
                obstacle,
                self._first_paths if self._was_late else None,
                self._untouched,
                tuple(self._set_up_by.items()),
            ),
            parts,
        )


def _plain_pickle(value: object) -> list[bytes]:
    try:
        payload = pickling.dumps(value, snapshot=False)
    except Exception:
        return []
    return [payload] if isinstance(payload, bytes) else list(map(bytes, payload.parts))


def _is_within(path: Path, others: Collection[Path]) -> bool:
    return any(path[: depth + 1] in others for depth in range(len(path)))


def _is_reordered(path: Path, old: Flat, new: Flat) -> bool:
    """Whether setting and deleting a dict's keys one by one would leave them in another order than they are."""
    if path not in new.branches or not isinstance(new.values[path], dict):
        return False
    before, now = old.branches[path][1], new.branches[path][1]
    return [*(key for key in before if key in now), *(key for key in now if key not in before)] != list(now)
