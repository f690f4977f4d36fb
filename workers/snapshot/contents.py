"""A module taken apart into values that each have a path, and writing such values back. For both sides."""

import abc
import collections
import contextlib
import enum
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from workers import cpython
from workers.serialize import annotations, buffers, caches, generators, homes
from workers.serialize.by_value import importable
from workers.serialize.homes import Absent, Home, Path, cached_by_type
from workers.serialize.pickling import ATOMS
from workers.snapshot import project
from workers.snapshot.manifest import digest_of

MOST_MEMBERS = 256
"""The most members that the dicts and objects under one name may have. What has more is one value."""
_LONGEST_CONSTANT = 2048
_PLAIN_BASES = ("builtins", "abc", "typing")
_PICKLING_METHODS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__slots__", "__getnewargs__")
_CLEARINGS, _CASES, _BASES, _REGISTERED = "<clearings>", "<cases>", "<bases>", "<registered "


def is_constant(value: Any) -> bool:
    return type(value) in ATOMS and (type(value) not in (str, bytes) or len(value) <= _LONGEST_CONSTANT)


def is_same(first: object, second: object) -> bool:
    """Whether two values are one object, or equal constants.

    Runs no `==` of the user's, and tells 1 from 1.0 and 0.0 from -0.0.
    """
    return first is second or (is_constant(first) and type(first) is type(second) and repr(first) == repr(second))


def is_code(value: object, name: object) -> bool:
    """Whether `value` is a function, class or descriptor, or what a decorator made of a function with this name."""
    kind = type(value)
    if issubclass(kind, type) or (hasattr(kind, "__get__") and kind not in (functools.partial, types.MethodType)):
        return True
    inside = homes.members(value) if callable(value) and not issubclass(kind, dict) else {}
    return "__wrapped__" in inside or is_same(inside.get("__name__"), name)


def is_made_by_each_import(value: object, name: object) -> bool:
    """Whether a worker has its own `value` from its import, so that only its members follow the script."""
    return is_code(value, name) or homes.is_per_thread(value)


def is_data_branch(value: Any) -> bool:
    """Whether `value` is a dict with names for keys, or an object that is no more than its attributes."""
    return all(type(key) is str for key in value) if type(value) is dict else _is_record(type(value))


@cached_by_type
def _is_record(kind: Any) -> bool:
    if kind.__name__ in ("Namespace", "SimpleNamespace") and kind.__module__ in ("argparse", "types"):
        return True
    own = [base for base in kind.__mro__ if base.__module__ not in _PLAIN_BASES]
    is_plain = all(
        project.is_users(base.__module__) and vars(base).keys().isdisjoint(_PICKLING_METHODS) for base in own
    )
    return bool(own) and is_plain and kind.__new__ is object.__new__ and importable(kind)


def home_in_a_library(value: Any) -> Home | None:
    """The home of a module, or of a library's function, class or own object, such as `os.environ` or `sys.path`."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        name = homes.members(value).get("__name__", "")
        return (name, ()) if sys.modules.get(name) is value and name != "__main__" else None
    if issubclass(kind, type | types.FunctionType) and importable(value):
        home = value.__module__, tuple(value.__qualname__.split("."))
        return home if not project.is_users(home[0]) and homes.holds(home, value) else None
    module = "sys" if kind in (list, dict) else str(kind.__module__)
    if module == "builtins" or project.is_users(module):
        return None
    for name in (module.partition(".")[0], module):
        for key, member in list(homes.members(sys.modules.get(name)).items()):
            if member is value:
                return name, (key,)
    return None


def members_of(value: Any) -> dict[Any, Any]:
    """The members of a module, a branch or some code that have a path, in a new dict."""
    kind, found = type(value), dict(homes.members(value))
    if issubclass(kind, types.ModuleType):  # its submodules are put there by their import
        name = found.get("__name__")
        found = {key: one for key, one in found.items() if one is not sys.modules.get(f"{name}.{key}", Absent)}
    elif homes.is_per_thread(value):  # any other object in a `threading.local` is what a thread sets up for itself
        return {key: one for key, one in found.items() if is_constant(one) or key == "<current>"}
    elif issubclass(kind, enum.EnumType):
        found = {key: one for key, one in found.items() if type(one) is types.FunctionType and key[0] != "_"}
    elif issubclass(kind, type) and not project.is_users(kind.__module__) and kind.__name__ not in ("type", "ABCMeta"):
        # A library's metaclass keeps its own books there.
        found = {key: one for key, one in found.items() if is_constant(one) or type(one) is types.FunctionType}
    elif kind is dict or _is_record(kind):
        return found
    elif not issubclass(kind, type) and (wrapped := wrapped_by(value)) is not None:
        if kind is caches.CachedFunction:
            return {"<wrapped>": wrapped, _CLEARINGS: caches.clearings_of(value).count}
        if kind is types.FunctionType and type(found.get("registry")) is types.MappingProxyType:
            return {"<wrapped>": wrapped, _CASES: cases_of(value)}
        if kind is not types.FunctionType or not project.is_users(value.__globals__.get("__name__")):
            return {"<wrapped>": wrapped}
    elif not issubclass(kind, type | types.FunctionType):
        return {}
    found |= _virtual_subclasses(value)
    if has_outdated_bases(value):
        found[_BASES] = value.__bases__
    return {key: one for key, one in found.items() if not _is_bookkeeping(key, one)}


def _virtual_subclasses(value: Any) -> dict[str, type]:
    registered = cpython.registered_with(value) if issubclass(type(value), abc.ABCMeta) else []
    named = {f"{_REGISTERED}{one.__module__}.{one.__qualname__}>": one for one in registered}
    return dict(sorted(named.items()))


def hidden_members(value: Any) -> list[Any]:
    """The members that `value` keeps where the garbage collector does not show them."""
    if homes.is_per_thread(value):
        return [part for pair in homes.members(value).items() for part in pair]
    return cpython.registered_with(value)


def has_outdated_bases(value: Any) -> bool:
    """Whether `value` is a class whose base has been replaced by a reload of another module."""
    return issubclass(type(value), type) and _present_bases(value) != value.__bases__


def _present_bases(kind: type) -> tuple[type, ...]:
    def present(base: type) -> type:
        if base.__module__ in (kind.__module__, "__main__") or not project.is_users(base.__module__):
            return base
        found = homes.members(sys.modules.get(base.__module__)).get(base.__qualname__)
        return found if issubclass(type(found), type) and not issubclass(found, base) else base  # type: ignore[arg-type,return-value]

    return tuple(map(present, kind.__bases__))


def member(parent: Any, key: Any) -> Any:
    if key in ("<wrapped>", _CLEARINGS, _CASES, _BASES) or _is_registration(parent, key):
        return members_of(parent).get(key, Absent)
    return homes.members(parent).get(key, Absent)


def _is_registration(parent: Any, key: Any) -> bool:
    return issubclass(type(parent), abc.ABCMeta) and key.startswith(_REGISTERED)


def at(start: Any, path: Path) -> Any:
    return Absent if start is None else functools.reduce(member, path, start)


def steps_from(starts: list[tuple[Path, Any]], target: object) -> Path:
    """The way to an object through plain containers and the user's objects, for `step_to`. Empty if there is none."""
    waiting, seen = list(starts), {id(value) for _, value in starts}
    for steps, holder in waiting:
        inside = _inside(holder)
        keys, members = (
            (list(dict.keys(inside)), list(dict.values(inside))) if isinstance(inside, dict) else ([], list(inside))
        )
        found = list(map(id, members))
        for at in [found.index(id(target))] if id(target) in found else range(len(members)):
            if type(one := members[at]) not in ATOMS and id(one) not in seen:
                seen.add(id(one))
                waiting.append(((*steps, at if not keys else keys[at] if is_constant(keys[at]) else (at,)), one))
                if one is target:
                    return waiting[-1][0]
    return ()


def step_to(value: Any, steps: Path) -> Any:
    """Follow `steps` into a value. Each is an index or a key, or for a key that is no constant, `(position,)`."""
    try:
        for step in steps:
            inside = _inside(value)
            if isinstance(inside, dict):
                value = list(dict.values(inside))[step[0]] if type(step) is tuple else dict.get(inside, step, Absent)
            else:
                value = inside[step]
    except (LookupError, TypeError):
        return Absent
    return value


def _inside(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is collections.deque or issubclass(kind, dict):
        return value
    if issubclass(kind, tuple):
        return tuple.__getitem__(value, slice(None))
    return homes.members(value) if _keeps_data_in_attributes(kind) else ()


@cached_by_type
def _keeps_data_in_attributes(kind: Any) -> bool:
    return _is_record(kind) or (project.is_users(kind.__module__) and not issubclass(kind, type | enum.Enum))


def wrapped_by(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod, property, functools.cached_property):
        return next(getattr(value, name) for name in ("__func__", "fget", "func") if hasattr(value, name))
    return homes.members(value).get("__wrapped__")


def cases_of(dispatcher: Any) -> dict[type, Any]:
    return gc.get_referents(dispatcher.registry)[0]  # type: ignore[no-any-return]


def code_within(value: Any) -> Iterator[Any]:
    """The functions that calling or using some code may run first."""
    if type(value) is property:
        yield from (value.fget, value.fset, value.fdel)
    yield from (value, wrapped_by(value))


def store(parent: Any, key: Any, value: Any) -> None:
    """Set or delete a member. It runs none of the user's own checks: the script has already made this change."""
    if key != _CASES and member(parent, key) is value:
        return
    if key == _BASES:
        parent.__bases__ = _present_bases(parent) if value is Absent else value
    elif _is_registration(parent, key):
        if issubclass(type(value), type) and value is not Absent:  # it cannot be undone
            parent.register(value)
    elif issubclass(type(parent), type):
        if value is not Absent:
            type.__setattr__(parent, key, value)
        elif key in vars(parent):
            type.__delattr__(parent, key)
    elif key == _CASES:
        cases = dict(value)
        cases_of(parent).clear()
        for kind, implementation in cases.items():
            parent.register(kind, implementation)
    elif key not in (_CLEARINGS, "<wrapped>"):
        inside: Any = homes.members(parent)
        if value is not Absent:
            inside[key] = value
        elif key in inside:
            del inside[key]


def lend(holder: Any, key: object, lent: object, afterwards: contextlib.ExitStack) -> None:
    """Set a member until `afterwards` closes. The earlier value then returns, unless `lent` has been replaced."""

    def take_back(earlier: object) -> None:
        if member(holder, key) is lent:
            store(holder, key, earlier)

    afterwards.callback(take_back, member(holder, key))
    store(holder, key, lent)


def refill(target: Any, contents: Any) -> bool:
    """Change `target` in place, for all that hold it. False if it cannot be."""
    kind = type(target)
    if kind is not type(contents) or generators.kind_of(kind) is not None:
        return False
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        is_alike = (target.shape, target.dtype) == (contents.shape, contents.dtype) and target.flags.writeable
        if fits := is_alike and target.flags.owndata and buffers.window_of(contents) is None:
            target[...] = contents
        return bool(fits)
    if kind in (list, bytearray):
        target[:] = contents
    elif kind in (dict, set):
        target.clear()
        target.update(contents)
    else:
        return False
    return True


def identities_in(value: Any) -> list[Any]:
    """What can be seen of a value that cannot be pickled. If the script changes it, this gives other objects.

    Of a library's object only the public constants count: it may change the rest merely by being used.
    """
    found, seen = [value], set()
    for one in found:
        kind = type(one)
        if kind in ATOMS or id(one) in seen or len(found) > 16 * MOST_MEMBERS or is_code(one, ""):
            continue
        seen.add(id(one))
        if issubclass(kind, dict):
            found += [*dict.keys(one), *dict.values(one)]
        elif kind in (list, tuple, set, collections.deque):
            found += one
        elif project.is_users(kind.__module__):
            found += (member for key, member in homes.members(one).items() if key[0] != "_")
        elif not issubclass(kind, types.ModuleType):
            found += (member for key, member in homes.members(one).items() if key[0] != "_" and is_constant(member))
    return found


def _label(value: Any, *, with_bytecode: bool) -> tuple[Any, ...]:
    """A label that is equal in two processes for what the same line of a module makes."""
    kind = type(value)
    if kind is types.FunctionType:
        code = value.__code__
        return code.co_qualname, _bytecode(code) if with_bytecode else code.co_firstlineno
    if issubclass(kind, type):
        return value.__module__, value.__qualname__
    if (wrapped := wrapped_by(value)) is not None and wrapped is not value:
        return kind.__qualname__, _label(wrapped, with_bytecode=with_bytecode)
    return kind.__qualname__, len(value) if kind in (dict, list) else None


def label_digest(value: Any, *, with_bytecode: bool = False) -> int:
    return digest_of(ascii(_label(value, with_bytecode=with_bytecode)).encode())


def has_label(value: Any, digest: int) -> bool:
    return label_digest(value) == digest or label_digest(value, with_bytecode=True) == digest


def move_to_device_of(own: Any, value: Any) -> None:
    """Move the script's weights to the device that the worker's import chose for that model."""
    module = getattr(sys.modules.get("torch.nn"), "Module", ())
    if (
        issubclass(type(own), module)
        and type(value) is type(own)
        and len(devices := {one.device for one in own.parameters()}) == 1
    ):
        value.to(*devices)


def _bytecode(code: Any) -> object:
    if type(code) is frozenset:
        return sorted(map(repr, code))
    if type(code) is not types.CodeType:
        return code
    return code.co_code, code.co_names, [_bytecode(constant) for constant in code.co_consts]


def _is_bookkeeping(name: object, value: object) -> bool:
    """Whether a member is what Python itself, or pytest, keeps in modules, classes and functions."""
    special = not isinstance(name, str) or name.startswith("@") or name[:2] == name[-2:] == "__"
    special |= name in ("_abc_impl", "pytestmark")
    return special and (type(value) is not types.FunctionType or name in (annotations.EVALUATOR, "__wrapped__"))


def describe(module: str, path: Path) -> str:
    loaded = sys.modules.get(module)
    return ".".join(map(str, (module, *path))) if loaded is None else homes.describe(loaded, path)
