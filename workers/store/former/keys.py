"""The digests of values and functions that journals, named maps and jobs held up to 0504d45."""

import collections
import copyreg
import dataclasses
import datetime
import dis
import enum
import functools
import numbers
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workers.serialize.buffers import window_of
from workers.serialize.by_value import closure_of, importable
from workers.serialize.generators import global_home
from workers.serialize.lookups import global_names
from workers.serialize.pickling import ATOMS
from workers.store.keys import SCALARS, attributes_of, contents_of_array, hashed, tagged
from workers.stored_names import AS_RELEASED

_FIXED_KINDS = (
    *(types.FunctionType, types.ModuleType, type, functools.partial),
    type(functools.cache(len)),
    *(enum.Enum, pathlib.PurePath, numbers.Number, range, datetime.date, datetime.timedelta),
)


def key_of(value: object) -> bytes:
    """A digest that is equal for equal values of the same types. Raises whatever pickling `value` would."""
    return hashed(_Encoder().encode(value))


def fingerprint(f: Callable[..., Any], *, with_data: bool = False) -> bytes:
    """A digest of the code of `f`, its module's helpers, and the constants and bound arguments that they use.

    Comments and line numbers do not count. It is comparable only within one minor version of Python.
    `with_data` adds the lists, arrays and other objects that would be pickled along with it.
    """
    return hashed(_CodeEncoder(with_data).encode(f))


def of_own_code(f: types.FunctionType) -> bytes:
    """A digest of `f` without the functions that it calls. Comparable only within one minor version of Python."""
    return of_data((f.__code__, f.__defaults__, f.__kwdefaults__))


def of_data(value: object, *, with_code: bool = False) -> bytes:
    """A digest of a value, which never raises.

    Of what cannot be pickled only the type counts. Functions count by name, unless `with_code`.
    """
    return hashed(_DataEncoder(with_code).encode(value))


def code_within(value: object) -> list[Any]:
    """The functions and classes in `value`. Raises as `key_of` does."""
    encoder = _Encoder()
    encoder.encode(value)
    return list(encoder.met.values())


def _name(value: Any) -> str:
    module, name = value.__module__, getattr(value, "__qualname__", value.__name__)
    return f"{AS_RELEASED.get(name, module) if str(module).startswith('workers.') else module}.{name}"


class _Encoder:
    def __init__(self) -> None:
        self._within: dict[int, int] = {}
        self.met: dict[int, Any] = {}
        """The functions and classes that were met, by id."""

    def encode(self, value: Any) -> bytes:
        if (scalar := SCALARS.get(type(value))) is not None:
            return scalar(value)
        if id(value) in self._within:
            return b"^%d;" % self._within[id(value)]
        self._within[id(value)] = len(self._within)
        try:
            return self._compound(value)
        finally:
            del self._within[id(value)]

    def _in_order(self, tag: bytes, members: Iterable[Any]) -> bytes:
        return tagged(tag, b"".join(map(self.encode, members)))

    def _in_any_order(self, tag: bytes, members: Iterable[Any]) -> bytes:
        return tagged(tag, b"".join(sorted(map(self.encode, members))))

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is tuple or kind is list:
            return self._in_order(b"(" if kind is tuple else b"[", value)
        if kind is dict or kind is types.MappingProxyType:
            return self._in_any_order(b"{", value.items())
        if isinstance(value, set | frozenset):
            return self.encode((kind, getattr(value, "__dict__", None))) + self._in_any_order(b"<", value)
        if isinstance(value, type) or kind is types.FunctionType:
            self.met[id(value)] = value
            return self._class(value) if isinstance(value, type) else self._function(value)
        if kind is types.MethodType:
            return self._in_order(b"m", (value.__func__, value.__self__))
        if kind is types.CodeType:
            return self._code(value)
        if isinstance(value, types.ModuleType):
            return self._in_order(b"M", (value.__name__,))
        if isinstance(value, pathlib.PurePath):
            return self._in_order(b"p", (value.as_posix(),))
        if isinstance(value, enum.Enum):
            return self._in_order(b"e", (kind, value.name, value.value))
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            return self._in_order(b"d", (kind, attributes_of(value) | fields))
        numpy = sys.modules.get("numpy")
        if numpy is not None and (kind in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic)):
            return self._array(numpy, numpy.asarray(value))
        return self._object(value)

    def _class(self, cls: type) -> bytes:
        if "<locals>" not in cls.__qualname__:
            return self._in_order(b"C", (_name(cls),))
        # All the classes that one function makes have the same name.
        own = {name: value for name, value in _members(cls) if name == "__call__" or not name.startswith("_")}
        fixed = {name: value for name, value in own.items() if _is_fixed(value)}
        return self._in_order(b"C", (_name(cls), cls.__bases__, fixed))

    def _array(self, numpy: Any, array: Any) -> bytes:
        return self._in_order(b"a", (array.shape, contents_of_array(numpy, array, hashed)))

    def _object(self, value: Any) -> bytes:
        """Encode an object by the parts from which pickle would rebuild it."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            wrapped = getattr(value, "__wrapped__", None)
            return self._in_order(b"g", (getattr(value, "__module__", None), reduced, wrapped))
        make, arguments, state, members, pairs = (*reduced, None, None, None)[:5]
        of_pairs = self._in_order if isinstance(value, collections.OrderedDict) else self._in_any_order
        return self._in_order(b"o", (make, arguments, state, list(members or ()))) + of_pairs(b"{", pairs or ())

    def _function(self, f: types.FunctionType) -> bytes:
        if importable(f):
            return self._in_order(b"g", (_name(f),))
        return self._in_order(b"L", (_name(f), f.__code__, f.__defaults__, f.__kwdefaults__, closure_of(f)))

    def _code(self, code: types.CodeType) -> bytes:
        # Constants are taken where they are loaded, which leaves the docstring out.
        steps = [
            (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argrepr or step.arg)
            for step in dis.get_instructions(code)
            if step.opname != "NOP"
        ]
        return self._in_order(b"K", steps)


class _TolerantEncoder(_Encoder):
    def encode(self, value: Any) -> bytes:
        try:
            return super().encode(value)
        except Exception:
            return self._in_order(b"?", (_name(type(value)),))

    def _object(self, value: Any) -> bytes:
        if (home := global_home(value)) is not None:  # its state does not travel, and differs in every process
            return self._in_order(b"g", home)
        return super()._object(value)


class _DataEncoder(_TolerantEncoder):
    def __init__(self, with_code: bool) -> None:
        super().__init__()
        self._with_code = with_code

    def _function(self, f: types.FunctionType) -> bytes:
        return super()._function(f) if self._with_code else self._in_order(b"g", (_name(f),))

    def _array(self, numpy: Any, array: Any) -> bytes:
        if (window := window_of(array)) is not None:  # it may be huge, or be where the results go
            return self._in_order(b"w", (window.path, window.start, window.shape, window.strides))
        return super()._array(numpy, array)

    def _object(self, value: Any) -> bytes:
        if type(value).__name__ in ("_Shared", "_PerWorker"):
            return self._in_order(b"h", (value._stands_for(),))
        return super()._object(value)


class _CodeEncoder(_TolerantEncoder):
    """Follows functions into their module's helpers. Lists and other objects that they use change as a program runs,
    so of those only the type counts."""

    def __init__(self, with_data: bool) -> None:
        super().__init__()
        self._with_data = with_data
        self._home: str | None = None
        self._followed: set[object] = set()

    def _follows(self, value: Any) -> bool:
        if value in self._followed:
            return False
        self._followed.add(value)
        return value.__module__ in (self._home, "__main__") or not importable(value)

    def _function(self, f: types.FunctionType) -> bytes:
        self._home = self._home or f.__module__
        if not self._follows(f):
            return self._in_order(b"g", (f.__qualname__,))
        names = sorted(f.__globals__.keys() & set(global_names(f.__code__, "LOAD_GLOBAL")) - {"__file__"})
        used = [*closure_of(f), *(f.__globals__[name] for name in names)]
        # What evaluates a class's annotations holds the class's whole dict, with line numbers and caches.
        travels = self._with_data and not importable(f) and "__classdict__" not in f.__code__.co_freevars
        fixed = [value if travels or self._counts(value) else _name(type(value)) for value in used]
        return self._in_order(b"L", (f.__code__, f.__defaults__, f.__kwdefaults__, fixed))

    def _class(self, cls: type) -> bytes:
        if "__call__" in vars(cls) and cls.__module__ != "functools":
            self._home = self._home or cls.__module__
        if not self._follows(cls):
            return self._in_order(b"C", (cls.__qualname__, []))
        travels = self._with_data and not importable(cls)
        own = [
            (name, value)
            for name, value in _members(cls)
            if isinstance(value, types.FunctionType)
            or (not name.startswith("__") and (self._counts(value) or (travels and not name.startswith("_"))))
        ]
        return self._in_order(b"C", (cls.__qualname__, own, *(base for base in cls.__bases__ if base is not object)))

    def _counts(self, value: object) -> bool:
        """Whether a value counts by its contents.

        Settings may be a cache in truth. That is worth a needless warning, but not a refused job.
        """
        return _is_fixed(value) or (not self._with_data and type(value) is not list and _is_settings(value))


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """A class's members, with the plain function in place of each kind of method."""
    for name, value in vars(cls).items():
        if isinstance(value, staticmethod | classmethod):
            yield name, value.__func__
        elif isinstance(value, functools.cached_property):
            yield name, value.func
        else:
            yield name, value.fget if isinstance(value, property) else value


def _is_fixed(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_fixed, value))
    if type(value) in ATOMS or isinstance(value, _FIXED_KINDS):
        return True
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def _is_settings(value: object, depth: int = 4) -> bool:
    """Whether it is constants in a dict, a dataclass or a namespace, such as argparse's."""
    members: Iterable[object]
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
    elif dataclasses.is_dataclass(value):
        members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif type(value).__name__ in ("Namespace", "SimpleNamespace"):
        members = attributes_of(value).values()
    else:
        return False
    return depth > 0 and all(_is_fixed(member) or _is_settings(member, depth - 1) for member in members)
