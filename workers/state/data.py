"""The data in a module, taken apart so that a change can be noticed, named and made again elsewhere."""

import collections
import contextlib
import enum
import functools
import hashlib
import itertools
import pickle
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from workers.serialize import annotations, buffers, generators, homes, sentinels
from workers.serialize.by_value import importable
from workers.serialize.homes import Absent, Path
from workers.serialize.identities import by_type
from workers.serialize.pickling import ATOMS
from workers.shipping import project

SMALL = 256
"""A name that holds no more values than this is compared at every call."""
SMALL_ARRAY = 16 << 10
_CHECKED_BYTES = 64 << 20
_SAMPLE = 4096
_MOST_SUMMARISED = 100_000
_SEQUENCES = (list, tuple, collections.deque)
_SETS = (set, frozenset)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_UNCHANGING_MODULES = frozenset({
    "__future__", "_thread", "datetime", "decimal", "fractions", "logging", "managers", "pathlib", "re", "types",
    "typing", "uuid", "workers",
})  # fmt: skip


class Flat:
    """Every value in a module by its path. Dicts, and the user's classes, functions and objects, are *branches*."""

    def __init__(self, module: types.ModuleType) -> None:
        self.values: dict[Path, Any] = {}
        copy = copy_of(homes.members(module))
        self.branches: dict[Path, tuple[Mapping[Any, Any], dict[Any, Any]]] = {(): (homes.members(module), copy)}
        """Each with a copy."""
        self._name = copy.get("__name__")
        self._room = 0
        for name, value in copy.items():
            if not _is_bookkeeping(name, value) and value is not sys.modules.get(f"{self._name}.{name}", Absent):
                self._room = SMALL
                self._add((name,), value, (id(module),))

    def _add(self, path: Path, value: Any, above: tuple[int, ...]) -> None:
        self.values[path] = value
        if type(value) in ATOMS or id(value) in above or not self._is_branch(path, value):
            return
        inside = homes.members(value)
        if not is_code(value):
            if len(inside) > self._room or not all(map(_is_key, inside)):
                return
            self._room -= len(inside)
        self.branches[path] = inside, (copy := copy_of(inside))
        for key, member in copy.items():
            if inside is value or not _is_bookkeeping(key, member):
                self._add((*path, key), member, (*above, id(value)))

    def _is_branch(self, path: Path, value: Any) -> bool:
        """A class or function that has its own place elsewhere is taken apart there."""
        kind = type(value)
        if issubclass(kind, type):
            at_home = value.__module__ == self._name and value.__qualname__.split(".") == list(path)
            return at_home and not issubclass(value, enum.Enum)
        if kind is types.FunctionType:
            module = value.__globals__.get("__name__")
            if value.__code__.co_filename.startswith("<") or module == "__main__":  # generated, or sent whole
                return False
            return (value.__module__ == self._name or not importable(value)) and (
                module == self._name or project.is_users(module)
            )
        return (issubclass(kind, dict) or is_record(kind)) and not belongs_to_a_library(value)


class Imprint:
    """What it takes to notice that a value which is no branch has changed in place."""

    def __init__(self, value: object) -> None:
        self.containers: list[Any] = []
        self.arrays: list[Any] = []
        self.costly: list[Any] = []
        """Too large or too opaque to compare at every call."""
        self._room = SMALL
        self._take(value)
        self.copies = [copy_of(container) for container in self.containers]
        self.contents = [array.tobytes() for array in self.arrays]
        self._checksums = list(map(_checksum, self.costly))
        self.costly = [one for one, checksum in zip(self.costly, self._checksums, strict=True) if checksum is not None]
        self._checksums = [checksum for checksum in self._checksums if checksum is not None]

    def __bool__(self) -> bool:
        return bool(self.containers or self.arrays or self.costly)

    def holds(self) -> bool:
        same_members = all(map(_same_members, self.containers, self.copies))
        return same_members and [array.tobytes() for array in self.arrays] == self.contents

    def holds_in_depth(self) -> bool:
        return list(map(_checksum, self.costly)) == self._checksums

    def _take(self, value: Any) -> None:
        kind = type(value)
        if cannot_change(value) or belongs_to_a_library(value):
            return
        if is_array(value) and value.nbytes <= SMALL_ARRAY and not value.dtype.hasobject:
            self.arrays.append(value)
            return
        inside = homes.members(value) if is_record(kind) else value
        if not issubclass(type(inside), (dict, *_SEQUENCES, *_SETS)) or len(inside) >= self._room:
            self.costly.append(value)
            return
        self._room -= len(inside) + 1
        if not issubclass(kind, tuple | frozenset):
            self.containers.append(inside)
        for member in list(inside.values() if isinstance(inside, dict) else inside):
            self._take(member)


@by_type
def is_record(kind: type) -> bool:
    """Whether its objects are no more than their attributes: those of the user's own classes, and namespaces."""
    own = kind.__name__ in ("Namespace", "SimpleNamespace") or project.is_users(kind.__module__)
    special = issubclass(kind, (enum.Enum, type, dict, int, float, str, *_SEQUENCES, *_SETS))
    return own and not special and bool(kind.__dictoffset__) and generators.kind_of(kind) is None


def is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and buffers.window_of(value) is None


def cannot_change(value: Any) -> bool:
    """Or changes only in ways that are not data. Random generators move, but are seen to as streams."""
    return type(value) in ATOMS or _is_unchanging(type(value))


@by_type
def _is_unchanging(kind: type) -> bool:
    if issubclass(kind, (*_CODE, enum.Enum, int, float, complex, str, bytes, range)) or kind is object:
        return True
    if _is_descriptor(kind) or generators.kind_of(kind) is not None:
        return True
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(kind, getattr(numpy, "generic", ())):
        return True
    return str(kind.__module__).partition(".")[0] in _UNCHANGING_MODULES and not is_record(kind)


def is_code(value: object) -> bool:
    return issubclass(type(value), _CODE) or _is_descriptor(type(value))


def _is_descriptor(kind: type) -> bool:
    """From Python 3.13 partials and bound methods have a `__get__` too. They hold data all the same."""
    return hasattr(kind, "__get__") and not issubclass(kind, (functools.partial, types.MethodType))


def belongs_to_a_library(value: object) -> bool:
    """As `os.environ` and `sys.path` do. A module that has imported one holds the worker's own, and rightly so."""
    module = type(value).__module__
    if module != "builtins" and project.is_users(module):
        return False
    return id(value) in map(
        id, list(homes.members(sys.modules.get("sys" if module == "builtins" else module)).values())
    )


def note_sentinels(module: types.ModuleType, flat: Flat) -> None:
    for path, value in flat.values.items():
        if sentinels.compares_by_identity(type(value)) and value is not None and not is_code(value):
            home = sentinels.in_project.get(value)
            if home is None or not homes.holds(home, value):  # a module that imports it comes later
                sentinels.in_project.put(value, (module.__name__, path))


def copy_of(container: Any) -> Any:
    """Of a built-in type, so that comparing the two runs none of the user's code."""
    ordered = type(container) is collections.OrderedDict  # which keeps its order apart from the dict's
    if isinstance(container, dict | types.MappingProxyType):
        return dict(dict.items(container)) if isinstance(container, dict) and not ordered else dict(container)
    if isinstance(container, collections.deque):
        return collections.deque(container)
    return set(container) if isinstance(container, set) else list(container)


def is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and type(first) in (int, str, bytes) and first == second)


def store(parent: Any, key: Any, value: Any) -> None:
    """Raises none of the user's own objections: the driver has already made this change."""
    if issubclass(type(parent), type):
        if value is not Absent:
            type.__setattr__(parent, key, value)
        elif key in vars(parent):
            type.__delattr__(parent, key)
    elif value is Absent:
        if key in homes.members(parent):
            del homes.members(parent)[key]  # type: ignore[attr-defined]
    else:
        homes.members(parent)[key] = value  # type: ignore[index]


def can_refill(target: Any, contents: Any) -> bool:
    """Whether `target` can be changed in place, for all that hold it."""
    if type(target) is not type(contents) or target is contents:
        return False
    if is_array(target):
        return bool((target.shape, target.dtype) == (contents.shape, contents.dtype) and target.flags.writeable)
    return _is_only_attributes(type(target)) or isinstance(target, dict | list | set | bytearray | collections.deque)


def _is_only_attributes(kind: Any) -> bool:
    in_python = kind.__new__ is object.__new__ and kind.__dictoffset__
    return bool(in_python or is_record(kind)) and not any(getattr(base, "__slots__", ()) for base in kind.__mro__)


def refill(target: Any, contents: Any) -> None:
    if is_array(target):
        target[...] = contents
        return
    if _is_only_attributes(type(target)):
        target, contents = vars(target), vars(contents)
    target.clear()
    for key, value in contents.items() if isinstance(target, dict) else ():
        target[key] = value  # a Counter's `update` would add
    if not isinstance(target, dict):
        target.update(contents) if isinstance(target, set) else target.extend(contents)


def summary(value: object) -> bytes:
    """Equal in two processes for equal plain data. Of other objects only the type counts."""
    return hashlib.blake2b(b"".join(_pieces(value, 8)), digest_size=8).digest()


def outline(value: object, *, is_branch: bool) -> bytes:
    """Like `summary`, less what has paths of its own."""
    return summary(type(value) if is_branch and not is_code(value) else value)


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    kind = type(value)
    yield kind.__qualname__.encode()
    if is_array(value):
        yield repr((value.shape, value.dtype.str, None if value.dtype.hasobject else _checksum(value.data))).encode()
    elif issubclass(kind, str | bytes) and len(value) > _SAMPLE:  # its repr would be a still larger copy
        pieces = (value[at : at + _SAMPLE] for at in range(0, len(value), _SAMPLE))
        encoded = pieces if issubclass(kind, bytes) else (piece.encode(errors="surrogatepass") for piece in pieces)
        yield b"%d" % functools.reduce(lambda total, piece: zlib.crc32(piece, total), encoded, 0)
    elif issubclass(kind, _CODE):
        yield f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}".encode()
    elif cannot_change(value):
        plain = kind is not object and not is_code(value) and generators.kind_of(kind) is None
        yield ascii(value).partition(" at 0x")[0].encode() if plain else b""
    elif issubclass(kind, (dict, *_SEQUENCES, *_SETS)) and len(value) > _MOST_SUMMARISED:
        yield b"%d" % len(value)
    elif depth and issubclass(kind, _SEQUENCES):
        yield from itertools.chain.from_iterable(_pieces(member, depth - 1) for member in value)
    elif depth and (issubclass(kind, (dict, *_SETS)) or is_record(kind)) and not belongs_to_a_library(value):
        members = value if issubclass(kind, _SETS) else copy_of(homes.members(value)).items()
        yield from sorted(b"".join(_pieces(member, depth - 1)) for member in members)
    yield b";"


def _is_bookkeeping(name: object, value: object) -> bool:
    """What Python itself keeps in modules and classes."""
    special = isinstance(name, str) and (
        (name.startswith(("__", "@")) and not name[-1].isalnum()) or name == "_abc_impl"
    )
    return special and (type(value) is not types.FunctionType or name == annotations.EVALUATOR)


def _is_key(key: object) -> bool:
    return type(key) in ATOMS or (type(key) is tuple and all(map(_is_key, key)))


def _same_members(container: Any, copy: Any) -> bool:
    if isinstance(copy, set):
        return bool(container == copy)
    if isinstance(copy, dict):
        container, copy = [*(now := copy_of(container)), *now.values()], [*copy, *copy.values()]
    return len(container) == len(copy) and all(map(is_same, list(container), copy))


class _Enough(Exception):
    pass


class _Summer(pickle.Pickler):
    """Sums a value's pickle without keeping it. Of a huge buffer it takes samples, and of a huge pickle the start."""

    def __init__(self) -> None:
        self.total = self._size = 0
        super().__init__(self, 5, buffer_callback=self._add_buffer)

    def write(self, data: Any) -> None:
        self.total, self._size = zlib.crc32(data, self.total), self._size + len(data)
        if self._size > _CHECKED_BYTES:
            raise _Enough

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.add_bytes(buffer.raw())

    def add_bytes(self, view: memoryview) -> None:
        stride = _SAMPLE * -(-len(view) // _CHECKED_BYTES)
        for piece in [view] if stride <= _SAMPLE else (view[at : at + _SAMPLE] for at in range(0, len(view), stride)):
            self.total = zlib.crc32(piece, self.total)

    def reducer_override(self, obj: Any) -> Any:
        if obj is not int and obj is not list and issubclass(type(obj), _CODE):
            return int, (id(obj),)
        if issubclass(type(obj), dict):  # its own methods may do anything, even import
            return list, (list(dict.items(obj)),)
        if (window := buffers.window_of(obj)) is not None:  # its contents are the file's business
            return int, (window.start,)
        return NotImplemented


def _checksum(value: object) -> int | None:
    """None for a value that cannot be pickled."""
    summer = _Summer()
    try:
        with contextlib.suppress(_Enough):
            if isinstance(value, memoryview):
                summer.add_bytes(
                    value.cast("B") if value.c_contiguous and value.nbytes else memoryview(value.tobytes())
                )
            else:
                summer.dump(value)
    except Exception:
        return None
    return summer.total
