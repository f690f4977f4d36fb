"""A worker's own import of a project module, which it makes equal to the script's table of that module."""

import contextlib
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from workers.errors import PayloadError
from workers.serialize import caches, generators, homes, sentinels, streams
from workers.serialize.by_value import Write
from workers.serialize.homes import Absent, Home, Path
from workers.snapshot import contents, values
from workers.snapshot.manifest import Entry, Kind, Reference, Table
from workers.snapshot.values import StandIn

_FIX = "Let each worker make its own: as the module is imported, with everywhere(), or with per_worker()."
_ALL = -1
_taken: dict[int, tuple["weakref.ref[ModuleCopy]", Path]] = {}
"""By id, the path that each object stands for. Two names for one may be two objects in the script."""


class FollowerView(Protocol):
    """What a copy needs of its follower."""

    def load(self, reference: Reference) -> Any: ...
    def find(self, home: Home, holder: tuple[Any, Any] | None = None) -> Any: ...
    def is_of_the_host(self, module: str, path: Path, made_by: str) -> bool: ...
    def entry_now(self, home: Home) -> tuple[Entry | None, bool]: ...


class ModuleCopy:
    def __init__(self, module: types.ModuleType, around: FollowerView) -> None:
        self.module, self.name, self._around = module, module.__name__, around
        self.followed: object = None
        """An identifier of the table and the writes that the copy was last made equal to."""
        self.table: Table | None = None
        self.large: dict[Path, Entry] = {}
        self._writes: dict[Path, Write] = {}
        self._held_by_writes: set[int] = set()
        self._at_import: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._made: dict[Path, Any] = {}
        """The objects that stand for those which the script has assigned."""
        self._kept: dict[Path, Any] = {}
        """The objects of its own import that stand for the script's."""
        self._settled: dict[Path, Any] = {(): module}
        self._open: dict[Path, int] = {(): _ALL}
        """The branches whose members follow, if the script wrote them after this time."""
        self._own_names: set[Any] = set()
        self._verified: dict[Path, tuple[int, Any]] = {}
        """The digest and the object of each large value that is up to date."""
        self._is_shown: dict[Path, bool | None] = {}
        """Whether each large value is in place: False while it has a stand-in, None while that is merely taken away."""
        self._holders: dict[Path, list[tuple[Any, Any]]] = {}
        """Where each large value is: its home, and its aliases."""

    def begin(self, table: Table | None, large: dict[Path, Entry], writes: dict[Path, Write], held: set[int]) -> None:
        """Forget what calls have assigned. `held` are the ids of the objects that any script's writes hold."""
        self._members_at_import(self.module)  # only now, as the import that led to this one may have added some
        self.reveal()
        self.followed, self.table, self.large, self._writes, self._held_by_writes = None, table, large, writes, held
        self._settled, self._open, self._verified, self._is_shown = {(): self.module}, {(): _ALL}, {}, {}
        self._own_names = self._set_up_here() if table else set()
        entries = table.entries if table else {}
        self._made = {
            path: one for path, one in self._made.items() if path in entries and not entries[path].is_original
        }

    def finish(self) -> None:
        entries = self.table.entries if self.table else {}
        for path in (*entries, *self._writes):
            self.value_at(path)
        keys: dict[Path, list[Any]] = {path: [] for path, since in self._open.items() if since == _ALL and self.table}
        for path in entries:
            keys.get(path[:-1], []).append(path[-1])
        for path, wanted in keys.items():
            self._tidy(path, self._settled[path], wanted)

    def value_at(self, path: Path) -> Any:
        """The value at a path, after bringing it and whatever it needs up to date."""
        if path in self._settled:
            return self._settled[path]
        parent = self.value_at(path[:-1])
        present = self._settled[path] = contents.member(parent, path[-1])
        entry, write = self.table and self.table.entries.get(path), self._writes.get(path)
        if path[:-1] not in self._open:
            return present
        if write is not None and write.clock >= self._written_at(path):
            value = write.value
            if entry and entry.kind is Kind.BRANCH and contents.is_data_branch(value):
                self._open[path] = write.clock
        elif entry and entry.written_at > self._open[path[:-1]]:
            value = self._chosen(path, entry, parent)
        else:
            return present
        contents.store(parent, path[-1], value)
        self._settled[path] = value
        return value

    def settle_again(self, path: Path) -> None:
        """Update a path again after an import changed it, as that import did in the script before the snapshot."""
        if (parent := self._settled.get(path[:-1], Absent)) is not Absent:
            self._members_at_import(parent)[path[-1]] = contents.member(parent, path[-1])
            below = [one for one in (self.table.entries if self.table else ()) if one[: len(path)] == path]
            for one in (path, *below):
                self._settled.pop(one, None)
            for one in below:
                self.value_at(one)

    def assign_again(self, path: Path) -> None:
        """Undo what calls have assigned to this global alone, so that the rest of the module stays warm."""
        if path in self._settled:
            contents.store(self.module, path[0], self._settled[path])

    def code_replaced_after(self, clock: int) -> dict[Any, Any]:
        """By name, the functions and classes of its import that the script has replaced since then."""
        entries = self.table.entries if self.table else {}
        return {
            name: own
            for name, own in (self._members_at_import(self.module) if entries else {}).items()
            if (name,) in entries and entries[name,].written_at > clock and contents.is_code(own, name)
        }

    def observed(self) -> dict[Path, tuple[Any, int]]:
        """What is at each path now, with a digest if it can change in place."""
        found = {}
        for above in list(self._open):
            for key, value in contents.members_of(self._settled[above]).items():
                entry = self.table.entries.get(path := (*above, key)) if self.table else None
                is_leaf = entry is not None and entry.kind in (Kind.VALUE, Kind.LARGE)
                found[(*above, key)] = value, self._digest(value, self.large.get(path, entry))[0] if is_leaf else 0
        return found

    def changed_in_place(self) -> Iterator[Path]:
        """The script's values that calls have changed in this copy."""
        for path, (value, digest) in self.observed().items() if self.table else ():
            entry = self.large.get(path) or self.table.entries.get(path)  # type: ignore[union-attr]
            is_added = len(path) > 1 and value is not self._settled.get(path) and type(self._settled[path[:-1]]) is dict
            if path[:1] not in self._writes and (
                is_added or (digest and value is self._settled.get(path) and entry and digest != entry.digest)
            ):
                yield path

    # Aliases into other values

    def as_sent(self, path: Path) -> Any:
        """What stands for the script's value, whatever calls have assigned. Absent if `everywhere` has had a hand."""
        is_written = any(one[0] == path[0] for one in self._writes) or path[0] in self._own_names
        return Absent if is_written or type(value := self._settled.get(path, Absent)) is StandIn else value

    def was_changed(self, path: Path) -> bool:
        entry = self.large.get(path) or (self.table and self.table.entries.get(path))
        return entry is not None and self._digest(self._settled[path], entry)[0] != entry.digest

    def exchange(self, old: Any, new: Any) -> None:
        """Replace `old` with `new`, which is equal and is kept up to date as part of another value."""
        for path in [path for path, value in self._settled.items() if value is old]:
            if contents.member(parent := self._settled.get(path[:-1]), path[-1]) is old:
                contents.store(parent, path[-1], new)
            for below in [one for one in self._settled if one[: len(path)] == path]:
                self._settled[below] = contents.at(new, below[len(path) :])
                self._open.pop(below, None)
                if below in self._verified:
                    self._verified[below] = self._verified[below][0], self._settled[below]
                if below != path:
                    self._is_shown.pop(below, None)

    # Large values

    def has_other_large_values(self, large: dict[Path, Entry]) -> bool:
        set_up_by = self.table.set_up_by.keys() - self._own_names if self.table else ()
        if any(entry.kind is Kind.OWN and path[0] in set_up_by for path, entry in large.items()):
            return True
        return any(path in large and large[path].digest != digest for path, (digest, _) in self._verified.items())

    def show(self, large: dict[Path, Entry]) -> None:
        """Put in place the large values that the next call may use. Others may be out of date, and get stand-ins."""
        self.large = large
        for path in list(self._is_shown):
            if self._is_shown[path] is not _is_sent(large.get(path)):
                self._replace_large(path, self._large_value(path))

    def reveal(self) -> None:
        """Take the stand-ins of large values away, for an import or for exit handlers. `show` brings them back."""
        for path in [path for path, is_shown in self._is_shown.items() if is_shown is False]:
            if (value := self._verified[path][1] if path in self._verified else self._candidate(path)) is not Absent:
                self._replace_large(path, value)
                self._is_shown[path] = None

    def note_holder(self, path: Path, holder: tuple[Any, Any]) -> None:
        if path in self._holders and not any(one is holder[0] and key == holder[1] for one, key in self._holders[path]):
            self._holders[path].append(holder)

    def _replace_large(self, path: Path, value: Any) -> None:
        for parent, key in self._holders[path]:
            if contents.member(parent, key) is self._settled.get(path):
                contents.store(parent, key, value)
        self._settled[path] = value

    def _large_value(self, path: Path) -> Any:
        self._is_shown[path] = _is_sent(entry := self.large.get(path))
        if not self._is_shown[path]:
            return StandIn(lambda: self._obtain(path))
        assert entry is not None
        if path not in self._verified:
            self._verified[path] = entry.digest, self._chosen(path, entry, self._settled[path[:-1]])
        return self._verified[path][1]

    def _obtain(self, path: Path) -> Any:
        """Get a large value that the call reached though its code does not name it, perhaps by a name in a string."""
        if type(self._settled.get(path)) is StandIn and not _is_sent(self.large.get(path)):
            entry, is_of_the_call = self._around.entry_now((self.name, path))
            is_sure = entry is not None and (is_of_the_call and _is_sent(entry))
            if entry is None or not (is_sure or entry.digest == self._digest(self._candidate(path), entry)[0] != 0):
                raise PayloadError(
                    f"{contents.describe(self.name, path)} is large, and was not sent, since the call's code does not"
                    " name it. Name it in the function that you call."
                )
            self._verified.pop(path, None)
            self.large = self.large | {path: entry if entry.content else entry._replace(content=b"")}
            self._replace_large(path, self._large_value(path))
        return self._settled[path]

    # Choosing

    def _chosen(self, path: Path, entry: Entry, parent: Any) -> Any:
        own = self._members_at_import(parent).get(path[-1], Absent)
        if path[0] in self._own_names:
            return own
        if entry.kind is Kind.ANY:
            return own if own is Absent else self._opened(path, own)
        if entry.kind is Kind.LARGE:
            self._holders.setdefault(path, [])
            self.note_holder(path, (parent, path[-1]))
            return self._large_value(path)
        if (value := self._if_equal(path, entry, parent, own)) is not _DIFFERENT:
            if type(value) is caches.CachedFunction:
                caches.CachedFunction.cache_clear(value)
            if sentinels.compares_by_identity(type(value)) and not callable(value) and entry.kind is not Kind.ALIAS:
                sentinels.in_project.put(value, (self.name, path))
            return value
        is_light = entry.kind is not Kind.VALUE or isinstance(entry.content, bytes)
        if entry.made_by and is_light and self._around.is_of_the_host(self.name, path, entry.made_by):
            return own
        try:
            return self._as_in_the_script(path, entry, parent, own)
        except Exception as error:
            if entry.kind is Kind.ALIAS and entry.made_by and own is not Absent:  # another version of a library
                return own
            why = entry.content if type(entry.content) is str else f"it cannot be loaded there ({error!r})"
            return StandIn(lambda: _refuse(contents.describe(self.name, path), why))

    def _if_equal(self, path: Path, entry: Entry, parent: Any, own: Any) -> Any:
        """The object that this process has for the entry, if that is up to date."""
        if entry.kind is Kind.CONSTANT:
            return own if contents.is_same(own, entry.content) else _DIFFERENT
        if entry.kind is Kind.ALIAS:
            is_loaded = entry.content[0] in sys.modules
            with contextlib.suppress(Exception):
                if is_loaded and self._around.find(entry.content, (parent, path[-1])) is own is not Absent:
                    return own
            return _DIFFERENT
        if entry.kind is Kind.OWN:
            for value in (own, contents.member(parent, path[-1])) if entry.made_by else ():
                if value is not Absent and contents.has_label(value, entry.digest):
                    return self._opened(path, value) if contents.is_made_by_each_import(value, path[-1]) else value
            return _DIFFERENT
        value = self._candidate(path, entry)
        if entry.kind is Kind.BRANCH:
            kind = dict if entry.content is None else contents.at(sys.modules.get(entry.content[0]), entry.content[1])
            return self._opened(path, value) if type(value) is kind else _DIFFERENT
        digest, found = self._digest(value, entry)
        return self._with_generators(path, value, found) if digest == entry.digest else _DIFFERENT

    def _as_in_the_script(self, path: Path, entry: Entry, parent: Any, own: Any) -> Any:
        if entry.kind is Kind.CONSTANT:
            return entry.content
        if entry.kind is Kind.ALIAS:
            if (found := self._around.find(entry.content, (parent, path[-1]))) is Absent:
                raise LookupError(f"there is no {contents.describe(*entry.content)}")
            return found
        if entry.kind is Kind.BRANCH:
            kind = dict if entry.content is None else self._around.find(entry.content)
            self._take(path, kind.__new__(kind), self._made)
            return self._opened(path, self._made[path])
        if entry.kind is Kind.OWN and type(entry.content) is str:
            if entry.made_by and entry.made_by not in sys.modules:  # that import puts it here
                self._around.find((entry.made_by, ()))
                if (value := self._if_equal(path, entry, parent, own)) is not _DIFFERENT:
                    return value
            raise LookupError
        value, present = self._around.load(entry.content), self._candidate(path, entry)
        if entry.made_by:
            contents.move_to_device_of(own, value)
        if present is own and id(own) not in self._held_by_writes and contents.refill(own, value):
            value = own
        else:
            self._take(path, value, self._made)
        return self._with_generators(path, value, self._digest(value, entry)[1] if entry.has_generators else [])

    def _candidate(self, path: Path, entry: Entry | None = None) -> Any:
        """The object that may stand for this path, and for no other."""
        assert self.table is not None
        if (entry or self.table.entries[path]).is_original and path not in self._made:
            own = self._members_at_import(self._settled[path[:-1]]).get(path[-1], Absent)
            if own is Absent or self._take(path, own, self._kept):
                return own
        return self._made.get(path, Absent)

    def _take(self, path: Path, value: Any, into: dict[Path, Any]) -> bool:
        """Make `value` stand for this path. False if it already stands for another path."""
        if (taken := _taken.get(id(value))) is not None and (other := taken[0]()) is not None:
            is_held = other._made.get(taken[1]) is value or other._kept.get(taken[1]) is value
            if is_held and (other.name, taken[1]) != (self.name, path) and into is self._kept:
                return False
        into[path], _taken[id(value)] = value, (weakref.ref(self), path)
        return True

    def _digest(self, value: Any, entry: Any) -> tuple[int, list[Any]]:
        if value is Absent or type(value) is StandIn:
            return 0, []
        try:
            with values.quietly():
                return values.digest_of(value, {id(self._around.find(home)): home for home in entry.refers_to})
        except Exception:
            return 0, []

    def _opened(self, path: Path, value: Any) -> Any:
        self._open[path] = _ALL
        return value

    def _with_generators(self, path: Path, value: Any, found: list[Any]) -> Any:
        for number, generator in enumerate(found):
            if generators.behind(generator) is generator:
                streams.add_resident(f"{self.name} {path} {number}", generator)
        return value

    def _tidy(self, path: Path, branch: Any, wanted: list[Any]) -> None:
        """Remove the members that the script's branch lacks, and put the rest in the script's order."""
        assert self.table is not None
        at_import, inside = self._members_at_import(branch), contents.members_of(branch)
        for key in inside.keys() - set(wanted):
            here = (*path, key)
            is_written = here in self._writes and self._writes[here].clock >= self._written_at(here)
            is_imported = key in at_import and here not in self.table.deleted
            if not is_written and not (
                is_imported and (not self.table.is_whole or self._is_kept(here, at_import[key]))
            ):
                contents.store(branch, key, Absent)
        members: Any = homes.members(branch)
        is_ordered = self.table.is_whole and bool(path) and self.table.entries[path].kind is Kind.BRANCH
        if is_ordered and list(filter(set(wanted).__contains__, members)) != wanted:
            members.update({key: members.pop(key) for key in wanted if key in members})

    def _is_kept(self, path: Path, value: object) -> bool:
        """Whether to keep a member that only this process's import has made."""
        is_of_a_class = (
            len(path) > 1 and isinstance(self._settled[path[:-1]], type) and contents.is_code(value, path[-1])
        )
        return is_of_a_class or self._around.is_of_the_host(self.name, path, self.name)

    def _members_at_import(self, branch: Any) -> dict[Any, Any]:
        if id(branch) not in self._at_import:
            self._at_import[id(branch)] = branch, contents.members_of(branch)
        return self._at_import[id(branch)][1]

    def _written_at(self, path: Path) -> int:
        """When the script last wrote this path, or something that holds it."""
        if self.table is None:
            return 0
        above = [path[: depth + 1] for depth in range(len(path))]
        entries = (self.large.get(one) or self.table.entries.get(one) for one in above)
        return max(self.table.deleted.get(path, 0), *(entry.written_at if entry else 0 for entry in entries))

    def _set_up_here(self) -> set[Any]:
        """The globals of each function that sets something up on first use which cannot be sent, or is the host's."""
        assert self.table is not None
        set_up_by, functions = self.table.set_up_by, set()
        for path, entry in self.table.entries.items() if set_up_by else ():
            entry = self.large.get(path, entry)
            if path[0] in set_up_by and (
                (entry.kind is Kind.OWN and type(entry.content) is str)
                or (entry.kind is not Kind.LARGE and self._around.is_of_the_host(self.name, path[:1], self.name))
            ):
                functions.add(set_up_by[str(path[0])])
        return {name for name, function in set_up_by.items() if function in functions}


_DIFFERENT = object()


def _is_sent(entry: Entry | None) -> bool:
    return entry is not None and entry.content is not None


def _refuse(name: str, why: str) -> None:
    raise PayloadError(f"The script's {name} cannot be used on a worker: {why}. {_FIX}")
