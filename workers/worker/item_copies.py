"""Items run on copies of the script's values. What they do to those must not depend on how they were batched."""

import collections
import contextlib
import dis
import enum
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from workers.errors import PayloadError
from workers.serialize import buffers, generators, homes
from workers.serialize.clones import Frozen
from workers.serialize.columns import Apart
from workers.serialize.pickling import ATOMS
from workers.signal_handlers import flush_output

WROTE = "wrote"
"""The effect of a batch that has written something. Any other effect names a copy that it changed, or is empty."""
_CHANGING_METHODS = frozenset({"append", "extend", "insert", "add", "update", "fill", "sort", "setattr", "__setitem__"})
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_COMPARED_EACH_TIME = 256 << 10
_IGNORED, _UNCHANGING, _CONTAINER, _OPAQUE = range(4)


class ChangedByAnother(PayloadError):
    """An item has changed a large value that others hold too. The whole batch fails, as any result may be wrong."""


class _Kinds(dict[type, int]):
    def __missing__(self, kind: Any) -> int:
        module = str(kind.__module__)
        is_code = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType | enum.Enum)
        if issubclass(kind, tuple | frozenset):
            found = _UNCHANGING
        elif is_code or kind is object or module.partition(".")[0] == "workers" or generators.kind_of(kind) is not None:
            found = _IGNORED
        elif kind.__hash__ not in (None, object.__hash__) and not module.startswith("torch"):
            found = _IGNORED  # it is hashed by its value, so that does not change
        else:
            is_installed = homes.is_installed(str(getattr(sys.modules.get(module), "__file__", "")))
            found = _OPAQUE if is_installed else _CONTAINER
        self[kind] = found
        return found


_kinds = _Kinds()


def each_with_its_own(items: Sequence[Any]) -> Iterator[Any]:
    """Iterate over a batch's items so that none sees what another did to an object that they share.

    They were loaded together, so several may hold one object.
    """
    if len(items) < 2 or type(items) in (range, Apart) or ATOMS.issuperset(map(type, items)) or not _has_repeats(items):
        return iter(items)
    holders = collections.Counter(number for item in items for number in set(map(id, _changeable_in([item]))))
    shared = list({id(one): one for one in _changeable_in(items) if holders[id(one)] > 1}.values())
    with contextlib.suppress(Exception):  # what could be loaded can almost always be pickled again
        if shared:
            return _watching(items, shared, Frozen(shared, keeps_generators=True), Frozen(items, keeps_generators=True))
    return iter(items)


def _watching(items: Sequence[Any], shared: list[Any], before: Frozen, whole: Frozen) -> Iterator[Any]:
    for at, item in enumerate(items):
        if at and (at == 1 or before.size <= _COMPARED_EACH_TIME) and not before.is_still(shared):
            yield from (Frozen(rest, keeps_generators=True).copy() for rest in whole.copy()[at:])
            return
        yield item
    if before.size > _COMPARED_EACH_TIME and not before.is_still(shared):
        raise ChangedByAnother(
            f"An item has changed a large {type(shared[0]).__name__} that other items hold too, so their results would"
            " depend on the order. Copy it in the function before you change it."
        )


def as_it_is_now(value: Any) -> Any:
    with contextlib.suppress(Exception):  # sending it will say what is wrong
        if _kinds[type(value)] != _IGNORED:
            return Frozen(value, keeps_generators=True).copy()
    return value


def _has_repeats(items: Sequence[Any]) -> bool:
    """Whether the items hold any changeable object twice.

    This looks at every object of every batch, so it goes level by level, and C does the work.
    """
    level, seen = items, set[int]()
    while kinds := {_kinds[kind] for kind in set(map(type, level))} - {_IGNORED}:
        changeable = _those_of(kinds - {_UNCHANGING}, level)
        count = len(seen)
        seen.update(map(id, changeable))
        if len(seen) - count < len(changeable):
            return True
        tuples = _those_of(kinds & {_UNCHANGING}, level)
        if len(set(map(id, tuples))) < len(tuples):  # twice is enough to show what one of them holds as repeated
            counts, by_id = collections.Counter(map(id, tuples)), dict(zip(map(id, tuples), tuples, strict=True))
            tuples = [*by_id.values(), *(by_id[number] for number, times in counts.items() if times > 1)]
        level = gc.get_referents(*(_those_of({_CONTAINER}, changeable) if _OPAQUE in kinds else changeable), *tuples)
    return False


def _those_of(kinds: set[int], level: Sequence[Any]) -> Sequence[Any]:
    present = set(map(type, level)) if kinds else set()
    wanted = {kind for kind in present if _kinds[kind] in kinds}
    if wanted == present:
        return level if wanted else ()
    return list(itertools.compress(level, map(wanted.__contains__, map(type, level))))


def _changeable_in(level: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    seen: set[int] = set()
    while level := list(itertools.compress(level, map(_kinds.__getitem__, map(type, level)))):
        kinds = list(map(_kinds.__getitem__, map(type, level)))
        found += itertools.compress(level, map(_UNCHANGING.__ne__, kinds))
        opened = {id(one): one for one in itertools.compress(level, map(_OPAQUE.__ne__, kinds)) if id(one) not in seen}
        seen.update(opened)
        level = gc.get_referents(*opened.values())
    return found


def returns_nothing(f: Any) -> bool:
    """Whether `f` returns nothing, going by its code. Only the maps of such a function pay for `Effects`."""
    while type(f) is functools.partial:
        f = f.func
    code = getattr(f, "__code__", None) or getattr(type(f).__call__, "__code__", None)
    return type(code) is types.CodeType and _returns_nothing(code)


@functools.lru_cache(256)
def _returns_nothing(code: types.CodeType) -> bool:
    if code.co_name == "<lambda>":
        return not _CHANGING_METHODS.isdisjoint(code.co_names)
    steps = itertools.pairwise(dis.get_instructions(code))
    values = [before if step.opname == "RETURN_VALUE" else step for before, step in steps if step.opname in _RETURNS]
    return all(step.opname.endswith(("_CONST", "_CONSTANT")) and step.argval is None for step in values)


class Effects:
    """Tells whether items that return nothing have written anything, or have only changed their copies."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._before: dict[str, Frozen] = {}
        for name, value in values.items():
            with contextlib.suppress(Exception):
                self._before[name] = Frozen(value, keeps_generators=True)
        self._writes = _count_writes()

    def effect(self, values: dict[str, Any]) -> str:
        flush_output()
        if self._writes is None or _count_writes() != self._writes or buffers.has_open_maps():
            return WROTE
        with contextlib.suppress(Exception):
            return next((name for name, before in self._before.items() if not before.is_still(values[name])), "")
        return WROTE


def _count_writes() -> list[bytes] | None:
    """This process's count of write calls, as lines of /proc/self/io. None outside Linux."""
    with contextlib.suppress(OSError), open("/proc/self/io", "rb") as counts:
        return [line for line in counts if line.startswith(b"syscw")] or None
    return None
