"""Following a reload in the driver, so that nothing on the worker goes on running the old code."""

import contextlib
import importlib
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any

from workers.execution import running

_superseded: dict[tuple[str, str], list[Any]] = {}
"""By module and name: the earlier functions and classes, which other modules and kept values may still hold."""


def run_again(names: Sequence[str], in_place: bool) -> None:
    assert running.process_call is not None
    running.process_call.functions.clear()
    importlib.invalidate_caches()
    modules = {name: sys.modules[name] for name in names if name in sys.modules}
    for name, module in modules.items():
        for key, value in _definitions(module, name).items():
            # After `best = slow` becomes `best = fast`, `slow` must not get the code of `fast`.
            own_name = getattr(value, "__name__", key)
            if own_name == key or vars(module).get(own_name) is not value:
                _superseded.setdefault((name, key), []).append(value)
        if not in_place:
            del sys.modules[name]
    for name, module in modules.items():
        try:
            fresh = importlib.reload(module) if in_place else importlib.import_module(name)
        except (Exception, SystemExit):
            print(f"hpc-workers: {name} could not be reloaded:\n{traceback.format_exc()}", end="", file=sys.stderr)
            _drop(name)
            continue
        for key, value in _definitions(fresh, name).items():
            for old in _superseded.get((name, key), ()):
                _update(old, value)


def _definitions(module: types.ModuleType, name: str) -> dict[str, Any]:
    """Its functions and classes, without those that it imports."""
    values = list(vars(module).items())
    return {key: value for key, value in values if callable(value) and getattr(value, "__module__", None) == name}


def _drop(name: str) -> None:
    """Its next use then imports it again, and fails in a call that the user sees."""
    sys.modules.pop(name, None)
    parent, _, last = name.rpartition(".")
    with contextlib.suppress(KeyError, AttributeError):
        delattr(sys.modules[parent], last)


def _update(old: Any, new: Any) -> None:
    """Give an old function or class the new one's code."""
    if old is new:
        return
    if isinstance(old, type) and isinstance(new, type):
        _update_class(old, new)
    elif type(old) is not type(new):
        return
    elif isinstance(old, property):
        for part in ("fget", "fset", "fdel"):
            _update(getattr(old, part), getattr(new, part))
    elif hasattr(old, "__wrapped__") and hasattr(new, "__wrapped__"):  # static and class methods too
        _update(old.__wrapped__, new.__wrapped__)
        getattr(old, "cache_clear", lambda: None)()
    elif isinstance(old, types.FunctionType):
        _update_function(old, new)


def _update_function(old: types.FunctionType, new: types.FunctionType) -> None:
    """A function cannot be given another closure or other globals, so the new code has to fit those that it has."""
    same_module = old.__globals__.get("__name__") == new.__globals__.get("__name__")
    if same_module and old.__code__.co_freevars == new.__code__.co_freevars:
        old.__globals__.update(new.__globals__)  # they are two if the module was imported anew
        old.__code__, old.__defaults__, old.__kwdefaults__ = new.__code__, new.__defaults__, new.__kwdefaults__


def _update_class(old: type, new: type) -> None:
    for key, value in vars(new).items():
        if key in vars(old) and isinstance(value, types.FunctionType | property | staticmethod | classmethod):
            _update(vars(old)[key], value)
        elif not key.startswith("_") or isinstance(value, types.FunctionType):
            with contextlib.suppress(AttributeError, TypeError):  # an enumeration's members, for example
                if not isinstance(value, types.MemberDescriptorType):
                    setattr(old, key, value)
