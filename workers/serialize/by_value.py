"""Functions and classes that travel by value: where cloudpickle's way needs mending.

- It gives each loaded function fresh globals. Here, functions of `__main__` share one namespace on a worker.
- It overwrites a class's methods with frozen copies when an instance comes home.
- It drops the file name from code, and with it the source lines of a traceback.
- It cannot pickle a `singledispatch` function, nor the lock in Python 3.11's `cached_property`.
- It misses a global that is named only in a string, and an attribute that was deleted from a class.
- It copies the global generator behind `from random import gauss`, so that all workers draw the same numbers.
"""

import contextlib
import contextvars
import functools
import io
import marshal
import operator
import pkgutil
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from workers.serialize import annotations, classes
from workers.serialize.generators import global_home
from workers.serialize.lookups import lookups_in

_DISPATCHING_CODE = getattr(functools.singledispatch(len), "__code__")  # noqa: B009
LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)
"""The type of a lazy import, from Python 3.15."""
_MODULE_NAMES = ("__package__", "__name__", "__path__", "__file__")


class Loaded:
    """A payload's value, and what must be set up again whenever a call uses it."""

    value: Any = None
    looks_up_names = False
    """Whether a function in it may look for a global by a name in a string."""
    held: Any = None
    """The function's objects that are among its arguments too. See `workers.serialize.held`."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self.classes: list[type] = []
        self.streams: list[Any] = []
        self.map_copies: list[Any] = []


class Write(NamedTuple):
    """What `everywhere` has assigned."""

    value: Any
    clock: int
    """The script's count of its own changes, at that time."""
    state: int
    """The snapshot of the `everywhere` call."""


class Namespace:
    """The globals of the driver's `__main__`, as a worker sees them."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.owned: set[str] = set()
        """Names that this script's `everywhere` has assigned, and the script has not since. Calls keep them."""
        self.owned_elsewhere: dict[str, dict[str, Any]] = {}
        """What `everywhere` has likewise assigned in other modules: the values, by module and name."""
        self._writes: dict[int, dict[str, Write]] = {}
        """What `everywhere` has assigned, by script and name."""
        self._script = 0
        self.bound: dict[str, Any] = {}
        """The values last sent by the driver."""
        self.of_call: set[str] = set()
        """The names that came with the running call."""
        self.classes_of_call: set[type] = set()
        self.lasting: set[str] = set()
        """Names that came with something that outlives its call, such as a kept value, whose methods may use them."""
        self.call_lasts = False
        """Whether the running call makes such a thing."""

    def keep_call(self) -> None:
        """Make what the running call has brought, and what it adds to classes, outlive it."""
        self.lasting |= self.of_call
        self.call_lasts = True

    def bind(self, sent: dict[str, Any]) -> None:
        if self.owned:
            sent = {name: value for name, value in sent.items() if name not in self.owned}
        self.values.update(sent)
        self.bound.update(sent)
        self.of_call.update(sent)

    def refresh(self, sent: dict[str, Any]) -> None:
        """Update globals for code that earlier calls left here. What the call itself brings or opens replaces them."""
        sent = {name: value for name, value in sent.items() if name not in self.owned}
        self.values.update(sent)
        self.bound.update(sent)

    def enter(self, script: int, written: dict[str, int]) -> None:
        """Switch to a script's `everywhere` globals.

        `written` says when that script last wrote its own. Other scripts' values remain where it has none.
        """
        for name in self.owned & self.values.keys():  # calls may have assigned it since
            self._writes[self._script][name] = self._writes[self._script][name]._replace(value=self.values[name])
        own = {name: one for name, one in self._writes.get(script, {}).items() if one.clock >= written.get(name, 0)}
        for name in self.owned - own.keys() if script == self._script else ():
            self.values.pop(name, None)
        self.values.update({name: write.value for name, write in own.items()})
        self._script = script
        self.owned.clear()
        self.owned.update(own)

    def claim(self, names: Iterable[str], clock: int, state: int) -> None:
        """Record that `everywhere` has assigned these names."""
        writes = {name: Write(self.values[name], clock, state) for name in names if name in self.values}
        self._writes.setdefault(self._script, {}).update(writes)
        self.owned.update(writes)

    def forget(self, states: Collection[int] | None) -> None:
        """Forget what the `everywhere` calls with these snapshots, or all, have assigned."""
        for script, writes in self._writes.items():
            for name in [name for name, write in writes.items() if states is None or write.state in states]:
                del writes[name]
                if script == self._script:
                    self.owned.discard(name)

    def accept_class(self, cls: type) -> bool:
        """Whether the definition that is being loaded is to replace the one that this process has."""
        self.classes_of_call.add(cls)
        return True

    def offer(self, cls: type) -> None:
        """Bind a class by name even if no function mentions it: plain pickle, as in `torch.save`, looks it up."""
        if (name := cls.__qualname__) not in self.values and cls.__module__ == "__main__" and name.isidentifier():
            self.bind({name: cls})

    def drop_leftovers(self) -> None:
        """Remove what only earlier calls brought: the driver's value may have changed since, or hold a file open."""
        for name in self.bound.keys() - self.of_call - self.lasting - self.owned - set(_MODULE_NAMES):
            value = self.bound[name]
            if self.values.get(name) is value and not isinstance(value, types.ModuleType):
                del self.values[name], self.bound[name]


class HandleNamespace(Namespace):
    """The namespace for a value that a call opens, such as a shared one.

    That may be older than the call, so it spares what the call brought.
    """

    def __init__(self, namespace: Namespace) -> None:
        vars(self).update(vars(namespace), of_call=namespace.lasting)
        self._spared = namespace.of_call

    def bind(self, sent: dict[str, Any]) -> None:
        super().bind({name: value for name, value in sent.items() if name not in self._spared})

    def accept_class(self, cls: type) -> bool:
        return cls not in self.classes_of_call


class ScriptNamespace(Namespace):
    """The driver's real `__main__`: a worker's call to the driver sees the live globals, not a copy."""

    def bind(self, sent: dict[str, Any]) -> None:
        for name, value in sent.items():
            self.values.setdefault(name, value)


class _Loading(threading.local):
    namespace: Namespace | None = None
    loaded = Loaded()
    """The `Loaded` of the payload that is being loaded."""
    keep: Callable[[bytes], Loaded] | None = None
    """A function that loads the pickle of stable code, or gives what it loaded before."""


loading = _Loading()
stays_home: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("stays_home", default=None)
"""Globals to leave out of what is being pickled, for as long as they have these values."""
meets_earlier_runs = False
"""Whether this script has attached. What an earlier run of it left there is then made of this run's own classes."""
_defined_here: weakref.WeakSet[type] = weakref.WeakSet()
_defined_elsewhere: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
"""The classes that came from another process, each with the names of the attributes that last came."""
_never_sent: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
"""The attributes that such a class has here by right: Python or a metaclass made them, or a call that lasts."""


def repair(value: Any, reduced: Any) -> Any:
    """Reduce what cloudpickle cannot pickle, live or stored. None if what its `reducer_override` gave will do."""
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if is_by_value(reduced) and getattr(value, "__code__", None) is _DISPATCHING_CODE:
        return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register_all
    return None


def is_by_value(reduced: Any) -> bool:
    """Whether a pickler's `reducer_override` gave this for a function or class that travels whole."""
    return reduced is not NotImplemented and len(reduced) == 6 and reduced[5] is not annotations.fill_alias


def mend(value: Any, reduced: Any) -> Any:
    """For a payload: what to use instead of what cloudpickle's `reducer_override` gave for `value`."""
    if (repaired := repair(value, reduced)) is not None:
        return repaired
    if not is_by_value(reduced):
        if type(value) is types.CodeType:
            with contextlib.suppress(ValueError):  # a constant that only pickle can take
                return marshal.loads, (marshal.dumps(value),)
        if reduced is NotImplemented and (home := global_home(value)):
            return pkgutil.resolve_name, (":".join(home),)
        return reduced
    make, arguments, state, _, _, set_state = classes.faithful(value, reduced) if isinstance(value, type) else reduced
    if isinstance(value, type):
        if value not in _defined_elsewhere:
            _defined_here.add(value)
        if value.__module__ == "__main__":
            make, arguments = _make_main_class, (make, value.__qualname__, *arguments)
        return make, arguments, (set_state, state), None, None, _set_class_state
    if value.__globals__.get("__name__") != "__main__":
        return make, arguments, (set_state, state), None, None, _set_other_function_state
    used = state[1]["__globals__"]
    used.update({name: _LazyImport(one) for name, one in used.items() if type(one) is LAZY_IMPORT})
    lookups = lookups_in(value.__code__)
    for name in [name for name in lookups.among(value.__globals__) if name not in used]:
        with contextlib.suppress(Exception):  # the word may be there by chance, and must not fail the call
            annotations.Pickler(io.BytesIO(), 5, lambda buffer: False).dump(value.__globals__[name])
            used[name] = value.__globals__[name]
    if lookups.goes_through_all:  # and meets them in the script's order
        used.update({name: used.pop(name) for name in list(value.__globals__) if name in used})
    for name, kept in (stays_home.get() or {}).items():
        if name in used and used[name] is kept:
            del used[name]
    return _make_main_function, (make, *arguments), (set_state, state), None, None, _set_main_function_state


class _LazyImport(NamedTuple):
    """What a `lazy import` of the script has bound, if the script has not used it yet."""

    pending: Any

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if (value := resolved(self.pending)) is not self.pending:
            return operator.getitem, ([value], 0)
        return import_lazily, (repr(self.pending).split("'")[1],)  # workers may have what the script lacks


def resolved(value: Any) -> Any:
    """What a lazy import names, if that can be imported here. Otherwise `value` itself."""
    with contextlib.suppress(ImportError):
        if type(value) is LAZY_IMPORT:
            return value.resolve()
    return value


def import_lazily(name: str) -> Any:
    package, _, last = name.rpartition(".")
    exec(f"lazy {f'from {package} ' * bool(package)}import {last} as bound", scope := {"__name__": "__main__"})
    return next(value for key, value in scope.items() if key == "bound")  # a lookup would resolve it


def without_slot_names(value: Any, reduced: Any) -> Any:
    """Drop `__slotnames__` and what calls have added from a reduced class, for a pickle that is compared.

    Pickling an object adds `__slotnames__` to its class.
    """
    if isinstance(value, type) and is_by_value(reduced):
        for name in ("__slotnames__", *added_to(value)):
            reduced[2][1][0].pop(name, None)
    return reduced


def importable(value: Any) -> bool:
    """Whether another process finds `value` by its module and name."""
    module = getattr(value, "__module__", None)
    found: Any = None if module == "__main__" else sys.modules.get(module or "")
    for name in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is value


def closure_of(f: types.FunctionType) -> list[Any]:
    """The values in a function's closure, with None for a variable that has no value yet."""
    values = []
    for cell in f.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values


def load_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


_make_lru = load_cached
"""Another name for `load_cached`. Stored pickles name this, and the other functions that load."""


def _register_all(dispatcher: Any, implementations: dict[type, Any]) -> None:
    for kind, implementation in implementations.items():
        dispatcher.register(kind, implementation)


def own_class(token: str) -> type | None:
    """The class with this token, if it was defined in this process and so takes nothing from a pickle."""
    return cls if (cls := classes.by_token.get(token)) in _defined_here else None


def _make_main_class(make: Any, name: str, *arguments: Any) -> Any:
    cls = make(*arguments)
    if meets_earlier_runs and loading.namespace is None and cls not in _defined_here:
        own = vars(sys.modules["__main__"]).get(name)
        if isinstance(own, type) and own.__module__ == "__main__":
            _defined_here.add(cls := own)
    return cls


def _set_class_state(cls: type, setter_and_state: tuple[Any, Any]) -> None:
    if cls in _defined_here:
        return
    (set_state, state), namespace = setter_and_state, loading.namespace
    if namespace and not namespace.accept_class(cls):
        _add_missing(cls, state[0])
        return
    if namespace:
        loading.loaded.classes.append(cls)
    for gone in (_defined_elsewhere.get(cls, set()) - state[0].keys()) & vars(cls).keys():
        delattr(cls, gone)
    _defined_elsewhere[cls] = set(state[0])
    set_state(cls, state)
    _never_sent.setdefault(cls, vars(cls).keys() - state[0].keys())
    if namespace:
        namespace.offer(cls)


def added_to(cls: type) -> set[str]:
    """The attributes that calls have given to a class of the script. Python keeps its own books in special ones."""
    if (own := _never_sent.get(cls)) is None:
        return set()
    return {name for name in set(vars(cls)).difference(own, _defined_elsewhere[cls]) if not name.startswith("__")}


def keep_for_good(cls: type, names: Iterable[str]) -> None:
    _never_sent[cls].update(names)


def latest_load(value: Any) -> object:
    """A marker that is another object each time `value` is loaded, even for a class, which is filled in place."""
    return _defined_elsewhere.get(value, value) if issubclass(type(value), type) else value


def _add_missing(cls: type, attributes: dict[str, Any]) -> None:
    """Add the attributes that a class lacks. The call that made a value may have put there what the value needs."""
    for name, value in attributes.items():
        if not name.startswith("__") and not any(name in vars(base) for base in cls.__mro__):
            setattr(cls, name, value)
            _defined_elsewhere[cls].add(name)


def _set_other_function_state(function: types.FunctionType, setter_and_state: tuple[Any, Any]) -> None:
    set_state, state = setter_and_state
    set_state(function, state)
    if (namespace := loading.namespace) is not None and namespace.owned_elsewhere:
        module = function.__globals__.get("__name__", "")
        present = vars(sys.modules[module]) if module in sys.modules else {}  # calls may have assigned it since
        owned = namespace.owned_elsewhere.get(module, {})
        function.__globals__.update({name: present.get(name, value) for name, value in owned.items()})


def _make_main_function(make: Any, code: types.CodeType, module_globals: dict[str, Any], *rest: Any) -> Any:
    if (namespace := loading.namespace) is None:
        return make(code, module_globals, *rest)
    namespace.bind({name: module_globals[name] for name in _MODULE_NAMES if name in module_globals})
    return make(code, namespace.values, *rest)


def _set_main_function_state(function: types.FunctionType, setter_and_state: tuple[Any, Any]) -> None:
    set_state, (attributes, slots) = setter_and_state
    if (namespace := loading.namespace) is not None:
        loading.loaded.globals.update(slots["__globals__"])
        lookups = lookups_in(function.__code__)
        loading.loaded.looks_up_names |= lookups.possible
        namespace.bind(slots["__globals__"])
        for name in slots["__globals__"] if lookups.goes_through_all else ():
            if name in namespace.values:
                namespace.values[name] = namespace.values.pop(name)
        slots = slots | {"__globals__": {}}
    set_state(function, (attributes, slots))
