"""What stored results depend on besides their items, as a digest for each name, so that a change can be named."""

import collections
import contextlib
import dis
import functools
import itertools
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from workers.serialize import annotations, generators, homes
from workers.serialize.by_value import closure_of
from workers.serialize.lookups import global_names, lookups_in, mentioned_names
from workers.serialize.pickling import ATOMS
from workers.snapshot import project
from workers.snapshot.taking.sources import sources
from workers.store.former import keys
from workers.store.uses import unbound

# What a function can reach by name in the user's own code: helpers, classes and data, from module to module.
# It reads names and runs nothing, so it misses what is looked up by a string or arrives as an argument.

_MOST_MEMBERS = 200
"""How many members of a container or an object are searched for functions."""
_MOST_OBJECTS = 3000
"""How many objects are followed, nearest first. From one function of a large package, all of it can be reached."""


class NamedUse(NamedTuple):
    module: str
    name: str
    """The name within the module: `RATE`, `Model.step`, or the variable of an outer function."""
    value: Any

    @property
    def label(self) -> str:
        return self.name if self.module == "__main__" else f"{self.module}.{self.name}"


def reach(roots: Iterable[Any]) -> Iterator[NamedUse]:
    is_users = functools.cache(project.is_users)
    waiting, seen = collections.deque(roots), dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if type(value := waiting.popleft()) in ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        uses: Iterable[NamedUse] = ()
        if type(value) is types.FunctionType and is_users(value.__globals__.get("__name__")):
            uses = _of_function(value)
        elif issubclass(type(value), type) and is_users(value.__module__):
            members = [item for item in vars(value).items() if _is_users_member(*item)]
            uses = (NamedUse(value.__module__, f"{value.__qualname__}.{name}", member) for name, member in members)
            waiting += value.__bases__
        for use in uses:
            waiting.append(use.value)
            yield use
        waiting += _inside(value)


def imported_inside(f: types.FunctionType) -> set[str]:
    """The modules that the import statements of `f` may name."""
    package, found = f.__globals__.get("__package__") or "", set()
    for name in global_names(f.__code__, "IMPORT_NAME"):
        for full in {name, f"{package}.{name}".strip(".")} - {""}:  # the level of a relative import is not read
            found |= {full, *(f"{full}.{part}" for part in global_names(f.__code__, "IMPORT_FROM"))}
    return found


def _of_function(f: types.FunctionType) -> Iterator[NamedUse]:
    module, code = f.__globals__["__name__"], f.__code__
    names = _globals_read(code) | lookups_in(code).names
    uses = [NamedUse(module, f.__qualname__, f)]
    uses += [NamedUse(module, name, f.__globals__[name]) for name in sorted(names & f.__globals__.keys())]
    uses += map(NamedUse, itertools.repeat(module), code.co_freevars, closure_of(f))
    yield from uses
    attributes = mentioned_names(code)
    modules = [*(use.value for use in uses), *map(sys.modules.get, sorted(imported_inside(f)))]
    seen = set()
    while modules:
        held: Any = modules.pop()
        if issubclass(type(held), types.ModuleType) and held not in seen and project.is_users(held.__name__):
            seen.add(held)
            for name, value in sorted(vars(held).copy().items()):
                if name in attributes or ("getattr" in attributes and not name.startswith("__")):
                    modules.append(value)
                    yield NamedUse(held.__name__, name, value)


@functools.lru_cache(4096)
def _globals_read(code: types.CodeType) -> frozenset[str]:
    """The globals that the code reads. A list that is only appended to, as a log is, has no bearing on the result."""
    steps = itertools.pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    loads = ((step.argval, after) for step, after in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    own = frozenset(name for name, after in loads if after.opcode not in dis.hasname or after.argval != "append")
    return own.union(*(_globals_read(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_users_member(name: str, value: object) -> bool:
    is_method = isinstance(value, types.FunctionType | staticmethod | classmethod) and name != annotations.EVALUATOR
    return is_method or not name.startswith("__")


def _inside(value: Any) -> list[Any]:
    """What calling `value`, or something in it, may run."""
    kind = type(value)
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind in (property, functools.cached_property):
        return [value.fget if kind is property else value.func]
    if kind in (list, tuple, dict):
        return list(itertools.islice(value.values() if kind is dict else value, _MOST_MEMBERS))
    if issubclass(kind, types.ModuleType | type) or str(kind.__module__).startswith(("workers.", "logging")):
        return []
    attributes = homes.members(value)
    defaults = (value.__defaults__, value.__kwdefaults__) if kind is types.FunctionType else ()
    return [kind, *defaults, *itertools.islice(list(attributes.values()), _MOST_MEMBERS)]


# The digests

Digests = dict[str, str]


def uses_of(f: Callable[..., Any], others: Iterable[Any] = ()) -> Digests:
    """The code and data that `f` reaches by name, in the script and the project. `others` are further starts."""
    found: defaultdict[str, set[bytes]] = defaultdict(set)
    for use in reach([f, *others]):
        if type(use.value) is types.FunctionType and use.name == use.value.__qualname__:
            found[use.label].add(keys.of_own_code(use.value))
            for module, code in _modules(imported_inside(use.value)):
                found[module].add(keys.key_of(code))
        elif use.name != "__file__" and generators.behind(use.value) is None:
            found[use.label].add(keys.of_data(use.value))
    return {label: keys.key_of(digests).hex() for label, digests in found.items()}


def bound_arguments(f: Any) -> Digests:
    return {name: keys.of_data(value, with_code=True).hex() for name, value in unbound(f)[1].items()}


def changed(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names whose digests differ. One that only one side has shows as a change in the function that uses it."""
    return sorted(name for name in earlier.keys() & now.keys() if earlier[name] != now[name])


def _modules(names: Iterable[str]) -> Iterator[tuple[str, types.CodeType]]:
    """The project's modules among these, and those that they import. Whole, as the driver may never load them."""
    waiting, seen = list(names), set()
    while waiting:
        if (name := waiting.pop()) in seen or not re.fullmatch(r"\w+(\.\w+)*", name):
            continue
        seen.add(name)
        location = project.locate(name)
        if location is None or not location.in_project or name.partition(".")[0] in project.LIBRARY:
            continue
        if (source := sources.text(location)) is not None:
            with contextlib.suppress(SyntaxError, ValueError):
                code = compile(source, name, "exec", dont_inherit=True, optimize=2)
                yield name, code
                package = name if location.folders is not None else name.rpartition(".")[0]
                waiting += imported_inside(types.FunctionType(code, {"__package__": package}))
