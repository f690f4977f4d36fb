"""Classes that travel by value, rebuilt as the script has them.

cloudpickle makes a class anew at every load, which runs its metaclass and `__init_subclass__` again. It also sorts the
attributes, and drops `__slots__`, whatever equals a base's attribute, an enum's aliases and its members' data, and
registrations with abstract classes. Stored pickles name `make_once`, `fill_enum` and `fill_and_register`: keep them.
"""

import abc
import contextlib
import enum
import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any

from workers import cpython
from workers.serialize.homes import is_a_library

by_token: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
hooks_run = 0
"""How often making a class here has run the user's own code, which may have entered it in a registry once more."""


def faithful(cls: Any, reduced: Any) -> Any:
    """What to use instead of what cloudpickle's `reducer_override` gave."""
    make, arguments, (attributes, more), _, _, set_state = reduced
    by_token[arguments[-2]], _tokens[cls] = cls, arguments[-2]
    if isinstance(cls, enum.EnumType):
        members: dict[str, Any] = dict(cls.__members__)
        arguments = (*arguments[:3], {name: one.value for name, one in members.items()}, *arguments[4:])
        attributes = {name: one for name, one in attributes.items() if name not in members}
        more = {name: {k: v for k, v in vars(one).items() if not k[0] == k[-1] == "_"} for name, one in members.items()}
        set_state = functools.partial(fill_enum, set_state)
    else:
        own = dict(vars(cls))
        slots = [name for name, one in own.items() if type(one) is types.MemberDescriptorType and one.__name__ == name]
        if "__slots__" in own and not issubclass(cls, tuple):  # a NamedTuple refuses to be given any
            kept = [name for name in ("__dict__", "__weakref__") if type(own.get(name)) is types.GetSetDescriptorType]
            arguments = (*arguments[:3], arguments[3] | {"__slots__": (*slots, *kept)}, *arguments[4:])
        attributes = {name: one for name, one in attributes.items() if _is_special(name)}
        attributes |= {name: one for name, one in own.items() if not _is_special(name) and name not in slots}
    if abstract := _registrations(abc.get_cache_token()).get(cls):
        set_state = functools.partial(fill_and_register, set_state, abstract)
    return make_once, (make, *arguments), (attributes, more), None, None, set_state


def token_of(code: object) -> str:
    """The token by which every process knows a class that this one has pickled. Otherwise empty."""
    return _tokens.get(code, "")


def _is_special(name: str) -> bool:
    return name == "_abc_impl" or name[:2] == name[-2:] == "__"


def fill_enum(set_state: Any, cls: Any, state: tuple[Any, dict[str, Any]]) -> None:
    set_state(cls, (state[0], {}))
    for name, attributes in state[1].items():
        vars(cls[name]).update(attributes)


def fill_and_register(set_state: Any, abstract: Iterable[abc.ABCMeta], cls: type, state: object) -> None:
    set_state(cls, state)
    for one in abstract:
        one.register(cls)


@functools.lru_cache(1)
def _registrations(version: object) -> "weakref.WeakKeyDictionary[type, tuple[abc.ABCMeta, ...]]":
    """For each class, the libraries' abstract ones that it is registered with. The user's own bring their lists."""
    found: weakref.WeakKeyDictionary[type, tuple[abc.ABCMeta, ...]] = weakref.WeakKeyDictionary()
    met: dict[int, type] = {}  # not every class can be hashed
    for one in (waiting := list[type]([object])):
        waiting += [met.setdefault(id(cls), cls) for cls in list[type](type.__subclasses__(one)) if id(cls) not in met]
        if isinstance(one, abc.ABCMeta) and "_abc_impl" in vars(one) and is_a_library(one.__module__):
            for cls in cpython.registered_with(one):
                found[cls] = *found.get(cls, ()), one
    return found


def make_once(make: Any, *arguments: Any) -> type:
    global hooks_run
    if (cls := by_token.get(arguments[-2])) is None:
        cls = by_token[arguments[-2]] = _make(make, arguments)
        hooks = [vars(base).get("__init_subclass__") for base in cls.__mro__[1:]]
        hooks += [vars(base).get(name) for base in type.mro(type(cls)) for name in ("__new__", "__init__")]
        hooks_run += any(map(_is_the_users, hooks))
    return cls


def _make(make: Any, arguments: tuple[Any, ...]) -> Any:
    """Make a class, if need be without the user's `__init_subclass__` hooks.

    A hook may require keywords of the class statement, which nothing keeps. What it did in the script follows.
    """
    try:
        return make(*arguments)
    except TypeError:
        if type(arguments[2]) is not tuple:  # an enum
            raise
    with contextlib.ExitStack() as put_back:
        for base in {one for given in types.resolve_bases(arguments[2]) for one in given.__mro__}:
            if _is_the_users(hook := vars(base).get("__init_subclass__")):
                put_back.callback(type.__setattr__, base, "__init_subclass__", hook)
                type.__delattr__(base, "__init_subclass__")
        return make(*arguments)


def _is_the_users(hook: object) -> bool:
    return type(f := getattr(hook, "__func__", hook)) is types.FunctionType and not is_a_library(f.__module__)


# `__subclasses__`

_dropped: "weakref.WeakSet[type]" = weakref.WeakSet()
"""Subclasses that this process still has and the script does not, as after a notebook's cell has run again."""


def subclasses_below(roots: Iterable[type]) -> dict[type, list[type]]:
    found: dict[type, list[type]] = {}
    for cls in (waiting := list(roots)):
        if cls not in found:
            found[cls] = type.__subclasses__(cls)
            waiting += found[cls]
    return found


def list_as(subclasses: dict[type, list[type]]) -> None:
    """Make `__subclasses__` give these, in this order."""
    _dropped.clear()
    for base, listed in subclasses.items():
        for cls in listed:  # a class goes to the end of its bases' lists when it is given those bases again
            type.__setattr__(cls, "__bases__", cls.__bases__)
        if others := set[type](type.__subclasses__(base)).difference(listed):
            _dropped.update(others)
            type.__setattr__(base, "__subclasses__", classmethod(subclasses_not_dropped))


def subclasses_not_dropped(cls: type) -> list[type]:
    return [one for one in list[type](type.__subclasses__(cls)) if one not in _dropped]
