"""A worker's own copy of a project module, into which the driver's changes are written."""

import copy
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.serialize import generators, homes, streams
from workers.serialize.homes import Absent, Path
from workers.state import data, source
from workers.state.data import Flat
from workers.state.description import Change, How, Reference, Scope

_written: dict[tuple[int, Any], Any] = {}
"""By holder and key, since two modules may hold one dict: the value that the driver's change put there."""
_undo: dict[tuple[int, Any], Callable[[], object]] = {}
"""Likewise: what brings back the value from before the first change."""


class Doubt(NamedTuple):
    """A value that may differ from the driver's. The user is told if it still does after a call that uses it."""

    summary: bytes | None
    why: str
    unless_reached: str = ""
    """A function that would set it up."""


class ModuleCopy:
    def __init__(self, module: types.ModuleType, load: Callable[[Reference], Any]) -> None:
        self.module = module
        self.scope_number = 0
        self.doubts: dict[Path, Doubt] = {}
        self._load = load
        flat = Flat(module)
        self._imported, self._branches = flat.values, set(flat.branches)
        self._own: set[Path] = set()
        self._applied: dict[Path, Change] = {}
        self._as_they_are: set[int] = set()
        """Unsure changes that are not to be applied."""
        self._deleted: dict[Path, Change] | None = None
        self._slots: dict[Path, tuple[int, Any]] = {}
        self._loaded: dict[Path, dict[int, Any]] = {}
        """The last two values of each path, since every later import goes back to an earlier state for a moment."""
        data.note_sentinels(module, flat)
        for path, value in flat.values.items():
            if (generator := generators.behind(value)) is not None:
                streams.watch_in_module(generator, homes.describe(module, path))

    def changed_paths(self) -> list[Path]:
        now = Flat(self.module).values
        assigned = [path for path in now | self._imported if not data.is_same(now.get(path), self._imported.get(path))]
        return [path for path in [*assigned, *self._applied] if path[:-1] not in assigned]

    def note_own(self, scope: Scope) -> None:
        """What the worker's own code has assigned stays the worker's."""
        for path in scope.changes:
            value = homes.at(self.module, path)
            written = _written.get((id(homes.at(self.module, path[:-1])), path[-1]), self)
            if not data.is_same(value, self._imported.get(path, Absent)) and value is not written:
                self._own.add(path)

    def follow(self, number: int, scope: Scope) -> None:
        """All of its changes, or none. Raises whatever loading a value does."""
        if scope.obstacle:
            why = f"{scope.obstacle}, and a module's changes follow all together or not at all"
            self._doubt_all(scope, why)
        else:
            changes = scope.changes | self._deletions(scope)
            due = {path: change for path, change in changes.items() if self._is_due(path, change, scope)}
            values = {path: self._value(path, change) for path, change in due.items()}
            due = {path: change for path, change in due.items() if not self._is_made_by_imports(path, change)}
            for path in [path for path in reversed(self._applied) if path not in changes]:
                self._revert(
                    path,
                    replaced=any(
                        path[:depth] in changes and changes[path[:depth]].how is not How.UNSURE
                        for depth in range(1, len(path))
                    ),
                )
            for path in sorted(due, key=len):
                self._apply(path, due[path], values[path])
        for name, function in scope.set_up_by if number != self.scope_number else ():
            why = f"{function}() sets it up once in each process, and has not run there. Call it with everywhere()."
            self.doubts[(name,)] = Doubt(None, why, function)
        self.scope_number = number

    def give_up(self, number: int, scope: Scope, error: Exception) -> None:
        self._doubt_all(scope, f"its module's changes cannot be loaded there ({type(error).__name__}: {error})")
        self.scope_number = number

    def differs(self, path: Path) -> bool:
        doubt, value = self.doubts[path], homes.at(self.module, path)
        if doubt.unless_reached:
            return data.is_same(value, self._imported.get(path, Absent))
        return path not in self._own and (doubt.summary is None or doubt.summary != data.summary(value))

    def _doubt_all(self, scope: Scope, why: str) -> None:
        sure = {path: change for path, change in scope.changes.items() if change.how is not How.UNSURE}
        advice = f"{why}. Make the change on the workers too, with everywhere()."
        self.doubts = {path: Doubt(change.summary, advice) for path, change in (sure or scope.changes).items()}

    def _deletions(self, scope: Scope) -> dict[Path, Change]:
        """Data that the script deleted before the driver first saw the module."""
        if scope.paths is None:
            return {}
        if self._deleted is None:
            holders = {(), *(path[:-1] for path in scope.paths)}
            gone = [
                path for path, value in self._imported.items() if path not in scope.paths and not data.is_code(value)
            ]
            self._deleted = {
                path: _DELETED._replace(number=-1 - at) for at, path in enumerate(gone) if path[:-1] in holders
            }
        return self._deleted

    def _is_made_by_imports(self, path: Path, change: Change) -> bool:
        """If so, what is there now is the driver's doing and not the worker's own."""
        made = bool(change.importers) and all(name in sys.modules for name in change.importers)
        if made and (path not in self._applied or self._applied[path].number != change.number):
            _written[self._slot(path)] = homes.at(self.module, path)
            self._applied[path] = change
        return made

    def _is_due(self, path: Path, change: Change, scope: Scope) -> bool:
        if change.number in self._as_they_are or any(path[: depth + 1] in self._own for depth in range(len(path))):
            return False
        if self._is_made_by_imports(path, change) or (change.importers and change.value is None):
            return False
        if path in self._applied:
            overwritten = homes.at(self.module, path) is not _written.get(self._slot(path), Absent)  # by an import
            return self._applied[path].number != change.number or (overwritten and change.how is How.ASSIGNED)
        if change.how is not How.UNSURE:
            self.doubts.pop(path, None)
            return True
        outline = data.outline(homes.at(self.module, path), is_branch=path in self._branches)
        if homes.at(self.module, path[:-1]) is not Absent and change.summary != outline:
            computed = source.computed_names(source.text_of(self.module))
            if change.value is not None and computed.isdisjoint((path[0], ".".join(map(str, path[:2])))):
                return True
            if not scope.untouched and path not in self._branches:
                self.doubts[path] = Doubt(change.summary, _SEEN_LATE)
        self._as_they_are.add(change.number)
        return False

    def _value(self, path: Path, change: Change) -> Any:
        kept = self._loaded.setdefault(path, {})
        if change.number not in kept:
            assert change.value is not None
            kept[change.number] = self._load(change.value)
            if len(kept) > 2:
                del kept[min(kept.keys() - {change.number})]
        return kept[change.number]

    def _slot(self, path: Path) -> tuple[int, Any]:
        return id(homes.at(self.module, path[:-1])), path[-1]

    def _apply(self, path: Path, change: Change, value: Any) -> None:
        holder, present = homes.at(self.module, path[:-1]), homes.at(self.module, path)
        if holder is Absent:
            return
        in_place = change.how is not How.ASSIGNED and data.can_refill(present, value)
        self._slots[path] = slot = self._slot(path)
        if slot not in _undo:
            contents = copy.copy(present) if in_place else None

            def undo() -> None:
                self._store(holder, path[-1], present)
                if in_place:
                    data.refill(present, contents)

            _undo[slot] = undo
        if in_place:
            data.refill(present, value)
        self._store(holder, path[-1], present if in_place else value)
        self._applied[path] = change

    def _revert(self, path: Path, *, replaced: bool) -> None:
        slot, change, present = self._slots.pop(path, None), self._applied.pop(path), homes.at(self.module, path)
        if slot and not replaced and path not in self._own and (undo := _undo.pop(slot, None)):
            kept = self._loaded.get(path, {})
            if change.how is not How.ASSIGNED and data.can_refill(present, kept.get(change.number)):
                kept[change.number] = copy.copy(present)  # with what the running call has done to it
            undo()

    @staticmethod
    def _store(holder: Any, key: Any, value: Any) -> None:
        if homes.members(holder).get(key, Absent) is not value:
            data.store(holder, key, value)
        _written[id(holder), key] = value


_SEEN_LATE = (
    "the module was imported before `workers` was, so it is not known whether the script changed it. If it did, import"
    " `workers` first; if each host should have its own value, that also ends this notice."
)
_DELETED = Change(0, How.UNSURE, pickle.dumps(Absent), data.summary(Absent))
