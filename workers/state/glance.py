"""Telling quickly that nothing has changed. This runs before every call, so the comparing is left to C."""

import gc
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter, call, getitem, is_
from typing import Any

from workers.serialize.homes import FunctionParts
from workers.signal_handlers import reraise_if_from_handler
from workers.state import shortcuts
from workers.state.data import Imprint, is_code

_KEEP_ORDER = (dict, OrderedDict, defaultdict, Counter)
_contents_of = attrgetter("cell_contents")


class _Comparison:
    def __init__(self) -> None:
        self.live: list[Any] = []
        self.copies: list[Any] = []
        self.holders: list[Any] = []
        self.keys: list[Any] = []
        self.members: list[Any] = []
        """Those for which `==` is not enough: 1 equals 1.0, and a new list may equal the old one for a while."""
        self.dicts: list[Any] = []
        self.orders: list[list[Any]] = []

    def add(self, live: Any, copy: Any, *, by_identity: bool) -> None:
        self.live.append(live)
        self.copies.append(copy)
        if by_identity and type(live) in _KEEP_ORDER and len(copy) > 1:
            self.dicts.append(live)
            self.orders.append(list(copy))
        if by_identity and not isinstance(copy, set):
            for key, member in copy.items() if isinstance(copy, dict) else enumerate(copy):
                if _may_equal_another(type(member)) and not (type(key) is str and key.startswith("__")):
                    self.holders.append(live)
                    self.keys.append(key)
                    self.members.append(member)

    def extend(self, other: "_Comparison") -> None:
        for name, items in vars(other).items():
            vars(self)[name] += items

    def holds(self) -> bool:
        return (
            self.live == self.copies
            and (not self.members or all(map(is_, map(getitem, self.holders, self.keys), self.members)))
            and (not self.dicts or list(map(list, self.dicts)) == self.orders)
        )


class Glance:
    def __init__(self, parts: Iterable["Glance"] = ()) -> None:
        self._dicts, self._others = _Comparison(), _Comparison()
        self._readers: list[Callable[[], object]] = []
        self._readings: list[object] = []
        self._cells: list[types.CellType] = []
        self._contents: list[object] = []
        self._read_versions: Callable[[], bytes] | None = None
        self._versions = b""
        for part in parts:
            self._dicts.extend(part._dicts)
            self._others.extend(part._others)
            self._cells += part._cells
            self._contents += part._contents
            self._readers += part._readers
            self._readings += part._readings

    def add(self, live: Any, copy: Any, *, by_identity: bool = True, of_instance: bool = False) -> None:
        """`of_instance` for an object's attributes, which CPython may write without counting."""
        if isinstance(live, FunctionParts):
            for name, cell in live.cells.items():
                if name in copy and not is_code(copy[name]):
                    self._cells.append(cell)
                    self._contents.append(copy[name])
            live, copy = vars(live.function), {name: copy[name] for name in copy if not name.startswith("<")}
            if not copy:  # as in nearly all functions, and those outnumber all else in a project
                return
        elif type(live) is types.MappingProxyType:  # a class's
            (live,) = gc.get_referents(live)
        counted = isinstance(live, dict) and not of_instance and type(live) is not OrderedDict  # nor `move_to_end`
        (self._dicts if counted else self._others).add(live, copy, by_identity=by_identity)

    def add_imprint(self, imprint: Imprint) -> None:
        for live, copy in zip(imprint.containers, imprint.copies, strict=True):
            self.add(live, copy, of_instance=True)
        self._readers += [array.tobytes for array in imprint.arrays]
        self._readings += imprint.contents

    def add_reader(self, reader: Callable[[], object]) -> None:
        self._readings.append(reader())
        self._readers.append(reader)

    def speed_up(self) -> None:
        self._read_versions = shortcuts.version_reader(self._dicts.live)

    def holds(self) -> bool:
        try:
            if (versions := self._read_versions and self._read_versions()) != self._versions:
                if not self._dicts.holds():
                    return False
                self._versions = versions or b""
            if self._cells and not all(map(is_, map(_contents_of, self._cells), self._contents)):
                return False
            return self._others.holds() and (not self._readers or list(map(call, self._readers)) == self._readings)
        except Exception as error:  # a new value's `==` has objected, as an array's does
            reraise_if_from_handler(error)
            return False


def _may_equal_another(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__ and kind not in (str, types.NoneType)
