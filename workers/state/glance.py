"""Telling quickly that nothing has changed. This runs before every call, so the comparing is left to C."""

import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

from workers.state.data import Imprint


class Glance:
    def __init__(self, parts: Iterable["Glance"] = ()) -> None:
        self.live: list[Any] = []
        self.copies: list[Any] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._members: list[Any] = []
        """Those for which `==` is not enough: 1 equals 1.0, and a new list may equal the old one for a while."""
        self._readers: list[Callable[[], object]] = []
        self._readings: list[object] = []
        for part in parts:
            for name, items in vars(part).items():
                vars(self)[name] += items

    def add_table(self, live: Any, copy: Any) -> None:
        self.live.append(live)
        self.copies.append(copy)

    def add_container(self, live: Any, copy: Any) -> None:
        self.add_table(live, copy)
        for key, member in copy.items() if isinstance(copy, dict) else () if isinstance(copy, set) else enumerate(copy):
            if _may_equal_another(type(member)) and not (type(key) is str and key.startswith("__")):
                self._holders.append(live)
                self._keys.append(key)
                self._members.append(member)

    def add_imprint(self, imprint: Imprint) -> None:
        for live, copy in zip(imprint.containers, imprint.copies, strict=True):
            self.add_container(live, copy)
        self._readers += [array.tobytes for array in imprint.arrays]
        self._readings += imprint.contents

    def add_reader(self, reader: Callable[[], object]) -> None:
        self._readings.append(reader())
        self._readers.append(reader)

    def holds(self) -> bool:
        try:
            return (
                self.live == self.copies
                and all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._members))
                and (not self._readers or list(map(operator.call, self._readers)) == self._readings)
            )
        except Exception:  # a new value's `==` has objected, as an array's does
            return False


def _may_equal_another(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__ and kind not in (str, types.NoneType)
