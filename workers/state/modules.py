"""One project module as the driver watches it: which of its data has changed since its import."""

import itertools
import types
from typing import NamedTuple

from workers.state import data
from workers.state.data import Flat, Imprint
from workers.state.description import Change, How, Part, Scope, part_of
from workers.state.glance import Glance
from workers.wire import generators, homes, pickling, sentinels
from workers.wire.by_value import importable
from workers.wire.homes import Absent, Path
from workers.wire.parcel import private_copy

MAX_BYTES = 100 << 20
"""Of one value."""
_numbers = itertools.count(1)


class _Sent(NamedTuple):
    how: How
    number: int
    part: Part | None
    obstacle: str = ""

    @property
    def holds_code(self) -> bool:
        return self.part is not None and b"_function_state" in _contents(self.part)[0]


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
        self._first_paths: frozenset[Path] | None = None
        self._imprints: dict[Path, Imprint] = {}
        self._adopt(Flat(module), {})

    @property
    def is_costly(self) -> bool:
        """Whether `look_in_depth` has anything to do."""
        return any(imprint.costly for imprint in self._imprints.values())

    def carry_over(self, earlier: "WatchedModule") -> None:
        """A reload keeps whatever the module's code does not assign again, and a new worker would lack that."""
        paths = (path for path, sent in earlier._sent.items() if sent.how is not How.UNSURE)
        self._send({path: earlier._sent[path].how for path in paths if path[:-1] in self._flat.branches})
        self._adopt(self._flat, {})

    def look(self) -> None:
        if not self.glance.holds():
            flat = Flat(self.module)
            changed = self._differences(flat)
            changed = {path: self._sent[path].how for path in self._outdated()} | changed
            self._send(changed)
            self._adopt(flat, changed)

    def look_in_depth(self) -> list[Path]:
        """Returns what has changed in place."""
        self.look()
        changed = {path: How.REFILLED for path, imprint in self._imprints.items() if not imprint.holds_in_depth()}
        if changed:
            self._send(changed)
            self._adopt(self._flat, changed)
        return list(changed)

    def describe_beginning(self) -> None:
        """What happened before it was first seen, only a worker can tell, by comparing with its own fresh import."""
        if not self._late:
            return
        unsure = {}
        for path, value in self._flat.values.items():
            costly = path in self._imprints and bool(self._imprints[path].costly)
            if self._is_as_defined(path, value) or (costly and self._untouched) or self._sent_above(path):
                continue
            unsure[path] = sent = _Sent(How.UNSURE, next(_numbers), None) if costly else self._pickled(path, How.UNSURE)
            self._summaries[sent.number] = data.outline(value, is_branch=path in self._flat.branches)
        self._sent, self._first_paths = unsure | self._sent, frozenset(self._flat.values)
        self._describe()
        self._adopt(self._flat, {})
        self._late = False

    def _is_as_defined(self, path: Path, value: object) -> bool:
        """Code that is where the module's own `def`, `class`, `import` or decorator would have put it."""
        if not isinstance(value, type | types.FunctionType):
            return data.is_code(value)
        in_namespace = data.is_code(self._flat.values.get(path[:-1], self.module))
        return value.__module__ != "__main__" and in_namespace and (value.__name__ == path[-1] or not importable(value))

    def _outdated(self) -> list[Path]:
        """Values that hold a function by value have taken its globals along, and those change by themselves."""
        holding = ((path, sent.part) for path, sent in self._sent.items() if sent.holds_code)
        now = ((path, part, self._pickled(path, How.ASSIGNED).part) for path, part in holding)
        return [path for path, old, new in now if not old or not new or _contents(old) != _contents(new)]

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
                kept = path in self._imprints and not any(path[: depth + 1] in changed for depth in range(len(path)))
                if imprint := self._imprints[path] if kept else Imprint(value):
                    imprints[path] = imprint
                    glance.add_imprint(imprint)
        if any(sent.holds_code for sent in self._sent.values()):
            glance.add_reader(self._outdated)
        note_sentinels(self.module, flat)
        self._flat, self._imprints, self.glance = flat, imprints, glance

    def _sent_above(self, path: Path) -> Path | None:
        """The path, this one or one that leads to it, whose whole value already follows."""
        above = (path[: depth + 1] for depth in range(len(path)))
        return next((one for one in above if one in self._sent and self._sent[one].how is not How.UNSURE), None)

    def _send(self, changed: dict[Path, How]) -> None:
        """Once changed, a path is in every later state, also if it has its first value again."""
        wholes = {}
        for path, how in changed.items():
            whole = self._sent_above(path) or path
            assigned_before = whole in self._sent and self._sent[whole].how is How.ASSIGNED
            wholes[whole] = How.ASSIGNED if assigned_before else how if whole == path else How.REFILLED
        if wholes:
            kept = {
                path: sent
                for path, sent in self._sent.items()
                if not any(path[: depth + 1] in wholes for depth in range(len(path)))
            }
            self._sent = kept | {path: self._pickled(path, how) for path, how in wholes.items()}
            self._describe()

    def _pickled(self, path: Path, how: How) -> _Sent:
        value = homes.at(self.module, path)
        try:
            payload = pickling.dumps(value, snapshot=False)
        except Exception as error:
            obstacle = f"cannot be pickled ({type(error).__name__}: {error})"
        else:
            if len(payload) <= MAX_BYTES:
                return _Sent(how, next(_numbers), Part(private_copy(payload)))
            obstacle = f"is over the limit of {MAX_BYTES >> 20} MiB"
        return _Sent(how, next(_numbers), None, f"{homes.describe(self.module, path)} {obstacle}")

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
            )
            for path, sent in self._sent.items()
        }
        parts = [sent.part for sent in self._sent.values() if sent.part and not obstacle]
        self.part = part_of(Scope(changes, obstacle, self._first_paths, self._untouched), parts)


def note_sentinels(module: types.ModuleType, flat: Flat) -> None:
    for path, value in flat.values.items():
        if sentinels.compares_by_identity(type(value)) and value is not None and not data.is_code(value):
            home = sentinels.in_project.get(value)
            if home is None or not homes.holds(home, value):  # a module that imports it comes later
                sentinels.in_project.put(value, (module.__name__, path))


def _contents(part: Part) -> list[bytes]:
    return [part.payload] if isinstance(part.payload, bytes) else list(map(bytes, part.payload.parts))


def _is_reordered(path: Path, old: Flat, new: Flat) -> bool:
    """Whether setting and deleting a dict's keys one by one would leave them in another order than they are."""
    if path not in new.branches or not isinstance(new.values[path], dict):
        return False
    before, now = old.branches[path][1], new.branches[path][1]
    return [*(key for key in before if key in now), *(key for key in now if key not in before)] != list(now)
