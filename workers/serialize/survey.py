"""Whether a function would still pickle as it did, told without pickling it.

A survey lists every place, in the function and in all that it uses, that can be given another object. While each holds
the very same one, nothing has changed. What keeps its state where Python cannot see is not surveyed, nor is anything
large but plain containers of numbers and text.
"""

import abc
import builtins
import enum
import functools
import gc
import itertools
import operator
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from workers import cpython
from workers.serialize import buffers
from workers.serialize.by_value import importable
from workers.serialize.lookups import global_names, lookups_in
from workers.serialize.pickling import ATOMS, is_named_tuple, leaves_it_to_pickle
from workers.serialize.places import PLAIN, Places, Reader, plain_holders
from workers.signal_handlers import reraise_if_from_handler

PLAIN_METACLASSES = (type, abc.ABCMeta, enum.EnumType)
_OF_ENUMS = frozenset({"_member_names_", "_member_map_", "_value2member_map_", "_value_repr_", "_new_member_"})
"""The attributes of an enum that are made anew from its members when the class is loaded."""
_MOST_MEMBERS = 2000
_FROZEN_DICT = getattr(builtins, "frozendict", None)
"""The built-in `frozendict` type, from Python 3.15."""
_LEAST_BULK = 500
_LARGEST_ARRAY = 16 << 10
_UNSET = object()
_UNCHANGING = frozenset({
    *("builtins.complex", "builtins.range", "builtins.ellipsis", "builtins.getset_descriptor", "re.Pattern"),
    *("builtins.member_descriptor", "collections._tuplegetter", "_collections._tuplegetter", "datetime.date"),
    *("datetime.timedelta", "decimal.Decimal", "pathlib.PosixPath", "pathlib._local.PosixPath", "pathlib.WindowsPath"),
    *("numpy.float64", "numpy.float32", "numpy.int64", "numpy.int32", "numpy.bool", "numpy.ufunc"),
    *("builtins.sentinel", "builtins.wrapper_descriptor", "builtins.method_descriptor"),
})  # fmt: skip
_FUNCTION_PARTS = operator.attrgetter(
    *("__code__", "__defaults__", "__kwdefaults__", "__dict__", "__annotations__"),
    *("__name__", "__qualname__", "__module__", "__doc__"),
)
_CLASS_PARTS = operator.attrgetter("__bases__", "__name__", "__qualname__")
_WRAPPED: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    property: operator.attrgetter("fget", "fset", "fdel", "__doc__"),
    **dict.fromkeys((classmethod, staticmethod), lambda method: (method.__func__,)),
    types.CellType: lambda cell: (cell.cell_contents,),
}


class _Unsurveyable(Exception):
    pass


class Survey:
    def __init__(self, bound_anew: object, may_be_large: bool) -> None:
        self._may_be_large = may_be_large
        self.functions: list[types.FunctionType] = []
        """The functions that travel by value."""
        self.distinct: dict[int, Any] = {}
        """By id, the objects in it that a copy would not do for."""
        self._bound_anew = bound_anew
        self._seen: dict[int, Any] = {}
        self._room = _MOST_MEMBERS
        self._holders: list[Any] = []
        self._readers: list[Reader] = []
        self._globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._places: Places
        self._registrations = abc.get_cache_token()
        """A token that changes whenever a class is registered with an abstract one."""
        self._arrays: list[Any] = []
        self._contents: list[Any] = []

    @classmethod
    def of(cls, *values: Any, bound_anew: object = None, may_be_large: bool = False) -> "Survey | None":
        """Survey these values, or give None if that cannot be done. `bound_anew` are globals that each call sets."""
        survey = cls(bound_anew, may_be_large)
        try:
            survey._take_each(values)
            named = (functools.partial(_values_of, *pair) for pair in survey._globals.values())
            survey._places = Places(survey._holders, [*survey._readers, *named])
        except (_Unsurveyable, ValueError, NameError, AttributeError, RecursionError, RuntimeError) as error:
            reraise_if_from_handler(error)
            return None  # as for an empty cell, or a dict that another thread is filling
        survey._contents = list(map(_contents_of, survey._arrays))
        return survey

    @property
    def met(self) -> Collection[Any]:
        """All objects but constants, and the members of large plain containers."""
        return self._seen.values()

    def holds(self) -> bool:
        if self._registrations != abc.get_cache_token() or not self._places.are_unchanged():
            return False
        return not self._arrays or list(map(_contents_of, self._arrays)) == self._contents

    def _watch(self, holder: Any, members: Collection[Any]) -> None:
        self._holders.append(holder)
        self._take_each(members)

    def _take_each(self, values: Collection[Any]) -> None:
        self._room -= len(values)
        if self._room < 0:
            raise _Unsurveyable
        for value in values:
            if type(value) not in ATOMS and value is not _UNSET and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._take(value)

    def _take(self, value: Any) -> None:
        kind = type(value)
        is_large = self._may_be_large and kind in PLAIN and len(value) > _LEAST_BULK
        if is_large and (bulk := plain_holders(value)) is not None:
            self._holders += bulk
            self.distinct.update(zip(map(id, bulk), bulk, strict=True))
        elif kind in (tuple, frozenset):
            self._take_each(value)
        elif is_named_tuple(kind):
            self._take_each((kind, *value))
        elif kind in (list, set, dict):
            if len(value) > self._room:
                raise _Unsurveyable
            self.distinct[id(value)] = value
            self._watch(value, _keys_and_values(value) if kind is dict else tuple(value))
        elif kind is types.MappingProxyType:
            self._watch(_behind(value), _keys_and_values(value))
        elif kind is _FROZEN_DICT:
            self._take_each(_keys_and_values(value))
        elif kind in _WRAPPED:
            self._watch(value, _WRAPPED[kind](value))
        elif kind is types.BuiltinFunctionType:
            self._take_each([] if importable(value) else [value.__self__])
        elif issubclass(kind, enum.Enum):  # a member is found in its class
            self._take_each([kind])
        elif issubclass(kind, types.FunctionType | type):
            if not importable(value) and value not in (type(None), types.FunctionType):
                self.distinct[id(value)] = value
                self._take_function(value) if kind is types.FunctionType else self._take_class(value)
        elif issubclass(kind, types.ModuleType):
            if value.__spec__ is None or value.__name__ == "__main__":
                raise _Unsurveyable
        elif kind in (types.GenericAlias, types.UnionType) or kind.__module__ == "typing":
            if kind.__name__ == "TypeAliasType":  # its value is worked out later
                raise _Unsurveyable
            self._take_each((typing.get_origin(value), *typing.get_args(value)))
        elif (name := f"{kind.__module__}.{kind.__name__}") == "numpy.ndarray":
            if value.nbytes > _LARGEST_ARRAY or value.dtype.kind not in "biufc" or buffers.window_of(value):
                raise _Unsurveyable
            self._arrays.append(value)
            self.distinct[id(value)] = value
        elif kind is not types.CodeType and name not in _UNCHANGING:
            self._take_instance(value)

    def _take_function(self, f: types.FunctionType) -> None:
        if lookups_in(f.__code__).goes_through_all:
            raise _Unsurveyable
        self.functions.append(f)
        self._watch(f, _FUNCTION_PARTS(f))
        self._take_each(f.__closure__ or ())
        if (values := f.__globals__) is not self._bound_anew:
            used = global_names(f.__code__, "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
            self._globals.setdefault(id(values), (values, set()))[1].update(used := used | lookups_in(f.__code__).names)
            self._take_each([values.get(name, _UNSET) for name in used])

    def _take_class(self, cls: Any) -> None:
        # Another metaclass may keep more. So may a type that is written in C.
        if type(cls) not in PLAIN_METACLASSES or cls.__flags__ & cpython.IMMUTABLE_TYPE:
            raise _Unsurveyable
        self._readers.append(functools.partial(_CLASS_PARTS, cls))
        self._take_each(cls.__bases__)
        attributes = dict(vars(cls))
        if type(cls) is abc.ABCMeta:
            del attributes["_abc_impl"]
            self._take_each(cpython.registered_with(cls))
        elif type(cls) is enum.EnumType:
            attributes = {name: one for name, one in attributes.items() if name not in cls.__members__}
            for member in list[Any](cls.__members__.values()):
                self._watch(vars(member), list(vars(member).values()))
        self._watch(_behind(vars(cls)), [one for name, one in attributes.items() if name not in _OF_ENUMS])

    def _take_instance(self, value: Any) -> None:
        """Survey an object of the script's own plain classes, or what a dataclass holds.

        A library's may do anything when loaded.
        """
        kind: Any = type(value)
        bases = kind.__mro__[:-1]
        if (
            not bases
            or any(base.__module__ != "dataclasses" and importable(base) for base in bases)
            or not leaves_it_to_pickle(kind)
            or hasattr(kind, "__del__")
        ):
            raise _Unsurveyable
        slots = [one for base in bases for one in vars(base).values() if type(one) is types.MemberDescriptorType]
        self._watch(value, [kind, *(slot.__get__(value) for slot in slots)])
        if kind.__module__ != "dataclasses":
            self.distinct[id(value)] = value
        if kind.__dictoffset__:
            self._watch(vars(value), _keys_and_values(vars(value)))


def _behind(proxy: object) -> dict[Any, Any]:
    if type(mapping := gc.get_referents(proxy)[0]) is not dict:
        raise _Unsurveyable
    return mapping


def _values_of(values: dict[str, Any], names: Iterable[str]) -> Iterable[Any]:
    return map(values.get, names, itertools.repeat(_UNSET))


def _keys_and_values(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *mapping.values()) if mapping else ()


def _contents_of(array: Any) -> tuple[Any, ...]:
    return array.tobytes(), array.shape, array.strides, array.dtype.str, array.flags.writeable
