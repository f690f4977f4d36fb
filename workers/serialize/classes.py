"""Classes that travel by value, rebuilt as the script has them.

cloudpickle makes a class anew at every load, which runs its metaclass and `__init_subclass__` again. It also sorts the
attributes, and drops `__slots__`, an enum's aliases and whatever equals a base's attribute. Stored pickles name
`make_once`: keep it.
"""

import enum
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

_by_token: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
hooks_run = 0
"""How often making a class here has run the user's own code, which may have entered it in a registry once more."""


def faithful(cls: type, reduced: Any) -> Any:
    """What to use instead of what cloudpickle's `reducer_override` gave."""
    make, arguments, (attributes, slots), *rest = reduced
    _by_token[arguments[-2]] = cls
    if isinstance(cls, enum.EnumType):
        members = {name: one.value for name, one in cls.__members__.items()}  # type: ignore[var-annotated]
        arguments = (*arguments[:3], members, *arguments[4:])
        attributes = {name: one for name, one in attributes.items() if name not in members}
    else:
        if "__slots__" in vars(cls):
            arguments = (*arguments[:3], arguments[3] | {"__slots__": vars(cls)["__slots__"]}, *arguments[4:])
        special = {name: one for name, one in attributes.items() if _is_special(name)}
        own = ((name, one) for name, one in vars(cls).items() if type(one) is not types.MemberDescriptorType)
        attributes = special | {name: one for name, one in own if not _is_special(name)}
    return make_once, (make, *arguments), (attributes, slots), *rest


def _is_special(name: str) -> bool:
    return name == "_abc_impl" or name[:2] == name[-2:] == "__"


def make_once(make: Any, *arguments: Any) -> type:
    global hooks_run
    if (cls := _by_token.get(arguments[-2])) is None:
        cls = _by_token[arguments[-2]] = make(*arguments)
        hooks = [vars(base).get("__init_subclass__") for base in cls.__mro__[1:]]
        hooks += [vars(base).get(name) for base in type.mro(type(cls)) for name in ("__new__", "__init__")]
        hooks_run += any(map(_is_the_users, hooks))
    return cls


def _is_the_users(hook: object) -> bool:
    if type(f := getattr(hook, "__func__", hook)) is not types.FunctionType:
        return False
    return (
        str(f.__module__).partition(".")[0] not in sys.stdlib_module_names and "-packages" not in f.__code__.co_filename
    )


def descendants(roots: Iterable[type]) -> list[type]:
    """Each class's subclasses, in the order in which it lists them."""
    found, seen = list[type](), set[type]()
    for cls in (waiting := list(roots)):
        if cls not in seen:
            seen.add(cls)
            own: list[type] = type.__subclasses__(cls)
            found += own
            waiting += own
    return found


def list_in_order(subclasses: Iterable[type]) -> None:
    """A class goes to the end of its bases' lists when it is given those bases again."""
    for cls in subclasses:
        type.__setattr__(cls, "__bases__", cls.__bases__)
