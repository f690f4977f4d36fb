"""All that a map's function can reach in the script and the project, each part with a digest.

It follows names, from the function's code through values, classes and modules, and runs none of the user's functions.
"""

import collections
import contextlib
import functools
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from workers.evidence import bytecode
from workers.evidence.catalogue import (
    BOUND,
    CLOSURE,
    FILE,
    INCLUDED,
    PACKAGE,
    PYTHON,
    SET_UP,
    SETTINGS,
    Catalogue,
    TracePlan,
    packed,
    shown,
)
from workers.evidence.files import may_be_a_path
from workers.serialize import annotations, by_value, generators, homes
from workers.serialize.lookups import lookups_in
from workers.snapshot import project
from workers.snapshot.settings import TOPICS, log_destinations
from workers.snapshot.surroundings import is_left_to_workers
from workers.snapshot.taking.sources import sources
from workers.store import keys, values
from workers.store.keys import Digester

_RUN_CODE_UNSEEN = frozenset({
    "concurrent", "dask", "jax", "joblib", "keras", "loky", "mpi4py", "multiprocessing", "numba", "pathos", "ray",
    "taichi", "tensorflow", "warp",
    "compile", "fork", "jit", "script", "Executor", "pimap", "pmap", "preduce", "remote_call", "remote_call_fetch",
    "remote_do", "remote_gang", "remote_keep", "remote_map",
    "__code__", "__defaults__", "getfullargspec", "getsource", "signature",
})  # fmt: skip
"""Names that run a function in another process, compile it or read it. If one is used, all that is reached counts."""
_IMPORT_BY_NAME = frozenset({"__import__", "import_module", "instantiate", "modules", "resolve_name"})
_READ_ANY_GLOBAL = frozenset({"eval", "exec", "globals"})
_READ_VARIABLES = frozenset({"environ", "expandvars", "getenv"})
_LOOK_FOR_MEMBERS = frozenset(
    {"AttributeError", "__annotations__", "__dict__", "dir", "getattr", "getmembers", "hasattr"}
)
_LOOK_FOR_MEMBERS |= {"get_type_hints", "vars"}
_SETTINGS_OF_NO_RESULT = ("logging", "os", "sys", "warnings")
_IN_A_TEXT = re.compile(r"(?<=\$)\w+|(?<=\$\{)\w+|^\w+_(?=[%{])")
"""Matches the variable in `"$DATA/a"`, or the prefix of variables in `"RUN_%s"`."""
_CONTAINERS = (dict, list, set, collections.deque)
_BUILD_AN_OBJECT = ("__init__", "__new__", "__post_init__", "__setstate__")


class ItemSurroundings(NamedTuple):
    """What a map's items get from its cluster, or from its job's manager."""

    set_up: Sequence[Any] = ()
    """The calls of `everywhere`."""
    variables: Sequence[Mapping[str, str]] = ()
    """The `env=` of each manager."""
    included: Mapping[str, int] = {}
    """The digest of each data file in `include=`."""


class Uses:
    def __init__(self, f: Callable[..., Any], around: ItemSurroundings) -> None:
        self.f, self._around = f, around
        self.digests: dict[str, bytes] = {}
        self.generators: list[Any] = []
        """The random generators in the values that the function reaches."""
        self.of_items: set[str] = set()
        """The labels of the classes and functions that are among the items."""
        self._leads: dict[str, set[str]] = collections.defaultdict(set)
        self._seen: dict[tuple[str, int], object] = {}
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._functions: dict[str, list[types.FunctionType]] = collections.defaultdict(list)
        """The user's functions, by the label of a named function or of the value that holds one."""
        self._cached: set[str] = set()
        self._lasting: set[type] = set()
        """The classes whose objects outlast an item."""
        self._strings: dict[str, set[str]] = collections.defaultdict(set)
        self._words: set[str] = set()
        """The libraries and attributes that any of its code names."""
        self._modules: set[str] = set()
        self._described: tuple[bytes, bytes, Catalogue] | None = None
        self._roots = self._add_function(f)
        self._add_value(SET_UP, set_up := list(around.set_up), is_cached=True)
        self.digests[SET_UP] = keys.digest_of(list(dict.fromkeys(map(keys.digest_of, set_up))))
        self.digests[PYTHON] = values.PYTHON.encode()
        self.digests |= {INCLUDED + path: b"%x" % digest for path, digest in around.included.items()}
        self._roots += [SET_UP, PYTHON]
        self._finish()

    def add_items(self, digester: Digester) -> None:
        """Add the code that `digester` has met in some items."""
        before = len(self._seen)
        self.of_items |= self._labels_of(digester, "items")
        if len(self._seen) != before:
            self._finish()

    def depend_on(self, name: str, digest: bytes) -> None:
        """Make every item depend on `name`, with this digest."""
        self.digests[label := PACKAGE + name] = digest
        self._roots.append(label)
        self._described = None

    def digest_now(self, label: str) -> bytes | None:
        """Today's digest for a label. None if the function no longer uses it."""
        if label not in self.digests and label.endswith(":*"):
            return digest_of_module(label.removesuffix(":*"))
        return self.digests.get(label)

    @property
    def functions(self) -> list[types.FunctionType]:
        """The user's functions that were reached."""
        return [f for functions in self._functions.values() for f in functions]

    @property
    def classes(self) -> list[type]:
        """The user's classes that were reached."""
        return [value for (label, _), value in self._seen.items() if label.endswith("{}") and isinstance(value, type)]

    @property
    def id(self) -> bytes:
        return self._describe()[0]

    @property
    def stored(self) -> tuple[bytes, bytes]:
        """The catalogue's id and its bytes."""
        return self._describe()[:2]

    @property
    def catalogue(self) -> Catalogue:
        return self._describe()[2]

    def watch(self) -> TracePlan:
        """What a worker needs to know to trace the items."""
        own = {label: list(map(_label_of, functions)) for label, functions in self._functions.items()}
        lasting = self.catalogue._replace(roots=list(self._cached)).counted(None)
        made_once = self.catalogue._replace(roots=[SET_UP]).counted(None)
        # Of a module that the script has imported too, the values count, and not the files that they were read from.
        whole = [label.removesuffix("*") + "<module>()" for label in self.digests if label.endswith(":*")]
        texts, logs = set().union(*self._strings.values()), {place for _, place in log_destinations()}
        return TracePlan(
            os.urandom(8),
            sorted({name for names in own.values() for name in names}),
            sorted({name for label in lasting - made_once for name in own.get(label, ())}),
            sorted({name for label in made_once for name in own.get(label, ())}.union(whole)),
            sorted(self._modules),
            sorted(text for text in texts if may_be_a_path(text) and not (logs and os.path.abspath(text) in logs)),
        )

    def _describe(self) -> tuple[bytes, bytes, Catalogue]:
        if self._described is None:
            named = [label for label in self._functions if label.endswith("()")]
            optional = set(named) - self._cached if self._words.isdisjoint(_RUN_CODE_UNSEEN) else ()
            catalogue = Catalogue(
                keys.function_name(self.f),
                dict(sorted(self.digests.items())),
                {label: sorted(leads) for label, leads in sorted(self._leads.items()) if leads},
                self._roots,
                sorted(optional),
                sorted(self._cached),
                parameters_of(self.f),
            )
            self._described = *packed(catalogue), catalogue
        return self._described

    # Following names

    def _add_function(self, f: Any) -> list[str]:
        """Add the mapped function, taken apart so that a change can be named. Returns the labels of the parts."""
        f, parts = unbound(f)
        parts = {BOUND + name: value for name, value in parts.items()}
        if type(f) is types.FunctionType and keys.is_users(f) and not keys.is_named(f):
            read = bytecode.read(f.__code__).cells
            cells = {name: homes.members(f).get(f"<{name}>") for name in f.__code__.co_freevars if name in read}
            parts |= {CLOSURE + name: value for name, value in cells.items()}
            self._follow(label := f"{CLOSURE}{f.__name__} ", f, has_own_label=True)
            roots = [label]
        else:
            parts[f"{CLOSURE}{keys.function_name(f)} "], roots = f, []
        for label, value in parts.items():
            self._add_value(label, value)
        return [*roots, *parts]

    def _finish(self) -> None:
        while self._waiting:
            self._waiting.popleft()()
            for cls in self.classes if not self._waiting and "__subclasses__" in self._words else ():
                if self._is_new(label := f"{cls.__module__}:{cls.__qualname__}.__subclasses__", cls):
                    self._leads[label.replace(".__subclasses__", "{}")].add(
                        self._add_value(label, type.__subclasses__(cls))
                    )
        self._find_caches()
        for cls in self.classes if self._words & _LOOK_FOR_MEMBERS else ():  # then a new one matters too
            names = {*keys.members_of(cls), *annotations.names_in(cls)}
            self._note(label := f"{cls.__module__}:{cls.__qualname__}.", keys.digest_of(names))
            self._leads[label.removesuffix(".") + "{}"].add(label)
        reads_variables = not self._words.isdisjoint(_READ_VARIABLES)
        for label, strings in self._strings.items():
            self._leads[label].update(FILE + text for text in strings if may_be_a_path(text))
            names = {name for text in strings if reads_variables for name in (text, *_IN_A_TEXT.findall(text))}
            self._leads[label].update(filter(None, map(self._variable, names)))
        self._described = None

    def _is_new(self, label: str, value: object) -> bool:
        """Whether a value is seen under this label for the first time. It is held, so that its id is not reused."""
        is_new = (label, id(value)) not in self._seen
        self._seen[label, id(value)] = value
        return is_new

    def _note(self, label: str, digest: bytes) -> None:
        """Record a label's digest, merged with any other: a rerun notebook cell gives two objects one name."""
        known = self.digests.setdefault(label, digest)
        if known != digest:
            self.digests[label] = keys.hashed(b"".join(sorted((known, digest))))

    def _add_value(self, label: str, value: object, *, is_cached: bool = False) -> str:
        if self._is_new(label, value):
            digester = Digester(is_tolerant=True)
            self._note(label, digester.digest(value))
            self._leads[label] |= self._labels_of(digester, label)
            self._strings[label] |= digester.strings
            self._lasting |= digester.instances
            self.generators += digester.generators
            self._cached |= {label} if is_cached else set()
        return label

    def _labels_of(self, digester: Digester, holder: str) -> set[str]:
        found = set()
        for number, code in digester.code.items():
            labels = self._add_code(code, holder)
            found |= labels
            self._cached |= labels if number in digester.cached else set()
        return found

    def _add_code(self, code: Any, holder: str) -> set[str]:
        if issubclass(type(code), types.ModuleType):
            return self._add_module(code.__name__, None)
        if isinstance(code, type):
            if not project.is_users(code.__module__):
                return self._add_library(code.__module__)
            if self._is_new(label := f"{code.__module__}:{code.__qualname__}{{}}", code):
                self._waiting.append(functools.partial(self._read_class, label, code))
            return {label}
        if not keys.is_users(code):
            self._words.add(code.__name__)
            return self._add_library(code.__globals__.get("__name__", ""))
        # The code of a function with no name of its own is part of the value that holds it.
        label = _label_of(code) if keys.is_named(code) else f"{CLOSURE}{shown(holder)}  "
        self._follow(label, code, has_own_label=keys.is_named(code))
        return {label}

    def _follow(self, label: str, f: types.FunctionType, *, has_own_label: bool) -> None:
        if self._is_new(label, f):
            self._functions[label].append(f)
            self._waiting.append(functools.partial(self._read_function, label, f, has_own_label))

    def _read_function(self, label: str, f: types.FunctionType, has_own_label: bool) -> None:
        code, module, leads = bytecode.read(f.__code__), f.__globals__.get("__name__", "__main__"), self._leads[label]
        if has_own_label:
            closure = {f"<{name}>" for name in f.__code__.co_freevars}
            parts = {name: part for name, part in homes.members(f).items() if name not in closure}
            self._add_value(label, (f.__code__, parts))
        self._modules.add(module)
        self._strings[label] |= code.strings
        self._words |= code.attributes | code.globals
        held = [name for level, name in code.imports for name in _imported(level, name, code, f.__globals__)]
        for name in sorted(code.globals.union(lookups_in(f.__code__).among(f.__globals__))):
            if issubclass(type(value := by_value.resolved(f.__globals__.get(name, homes.Absent))), types.ModuleType):
                self._note(own := f"{module}:{name}", value.__name__.encode())
                leads |= {own} | self._add_module(value.__name__, None if name in code.passed else code)
            else:
                leads.add(self._add_value(f"{module}:{name}", value))
        for name in held:
            leads |= self._add_module(name, None if name.rpartition(".")[2] in code.passed else code)
        if module != "__main__" and code.globals & _READ_ANY_GLOBAL:
            leads |= self._add_module(module, None)
        if (code.globals | code.attributes) & _IMPORT_BY_NAME:
            leads.update(*(self._add_module(one.name, None) for one in project.loaded_project()))

    def _read_class(self, label: str, cls: type) -> None:
        members, self._modules = keys.members_of(cls), self._modules | {cls.__module__}
        # A new method changes nothing, unless Python calls it or it hides one of a base.
        hiding = [name for name in members if name[:2] == "__" or any(hasattr(base, name) for base in cls.__bases__)]
        self._add_value(label, (cls.__bases__, type(cls), sorted(hiding)))
        for name, member in members.items():
            own = f"{label.removesuffix('{}')}.{name}"
            if type(member) is types.FunctionType and _label_of(member) == f"{own}()":
                self._leads[label] |= self._add_code(member, own)
            else:
                self._leads[label].add(self._add_value(own, member))

    def _add_module(self, name: str, user: bytecode.Bytecode | None) -> set[str]:
        """Add the members that the code `user` names. With none, as for a module that is passed around, add all."""
        if (location := project.locate(name)) is None and name not in sys.modules:
            if "." in name:
                return set()
            self.digests[label := f"{name}:*"] = b""  # an import that is optional may succeed one day
            return {label}
        if name != "__main__" and (location is None or not location.in_project or project.is_of_library(name)):
            return self._add_library(name)
        self._modules.add(name)
        if name not in sys.modules or (location is not None and location.file and not location.is_source):
            return {self._add_source(name)}
        members, found = dict(homes.members(sys.modules[name])), set()
        if user is None:
            wanted = {member for member in members if member[:2] != "__" and name != "__main__"}
            if not self._is_new(f"{name}:{{}}", None):
                return {f"{name}:{{}}"}
            self._note(f"{name}:{{}}", keys.digest_of(sorted(wanted)))
        else:
            wanted = (user.attributes | {"__getattr__"}) & members.keys()
        for member in sorted(wanted):
            value = members[member]
            if not issubclass(type(value), types.ModuleType):
                found.add(self._add_value(f"{name}:{member}", value))
            elif user is None or member in user.passed:
                found |= self._add_module(value.__name__, None)
            elif self._is_new(f"{name}:{member} for", user):  # modules may hold each other
                self._leads[f"{name}:{member}"] |= self._add_module(value.__name__, user)
            found.add(f"{name}:{member}")
        if user is None:
            self._leads[f"{name}:{{}}"] |= found
            return {f"{name}:{{}}"}
        return found

    def _add_source(self, name: str) -> str:
        """Add a module as a whole, because only workers import it or it is compiled. Returns its label."""
        if (label := f"{name}:*") not in self.digests:
            self.digests[label] = digest_of_module(name) or b""
            if (code := _code_of_module(name)) is not None:
                self._strings[label] |= code.strings
                self._words |= code.attributes
                is_package = (location := project.locate(name)) is not None and location.folders is not None
                place = {"__package__": name if is_package else name.rpartition(".")[0]}
                for other in [one for level, given in code.imports for one in _imported(level, given, code, place)]:
                    self._leads[label] |= self._add_module(
                        other, None if other.rpartition(".")[2] in code.passed else code
                    )
                self._cached.add(label)
        return label

    def _add_library(self, module: str) -> set[str]:
        self._words.add(name := module.partition(".")[0])
        found = {}
        if name not in sys.stdlib_module_names and not project.is_of_library(name):
            found[PACKAGE + name] = _version_of(name).encode()
        if topics := [one for one in TOPICS.values() if one.module == name and name not in _SETTINGS_OF_NO_RESULT]:
            settings = [topic.read(sys.modules[name]) for topic in topics if name in sys.modules]
            found[SETTINGS + f"the settings of {name}"] = keys.digest_of(settings)
        self.digests |= found
        return set(found)

    def _variable(self, name: str) -> str | None:
        """Add an environment variable, if `name` may be one, and return its label.

        `RUN_` stands for all that begin so, as in `f"RUN_{number}"`.
        """
        if not name.isidentifier() or is_left_to_workers(name) or not (name.isupper() or name in os.environ):
            return None
        seen = [{**os.environ, **own} for own in self._around.variables or [{}]]
        is_meant = (lambda one: one.startswith(name)) if name.endswith("_") else name.__eq__
        found = {pair for variables in seen for pair in variables.items() if is_meant(pair[0])}
        self.digests[f"${name}"] = keys.digest_of(found)
        return f"${name}"

    # What may stay from one item to the next

    def _find_caches(self) -> None:
        """Find the functions that keep something. An item depends on all that they ran, even if they do not rerun."""
        size = -1
        while size != (size := len(self._cached) + len(self._lasting)):
            reached = Catalogue("", {}, self._leads, list(self._cached)).counted(None)  # type: ignore[arg-type]
            held = (value for (label, _), value in self._seen.items() if label in reached)
            self._lasting |= {value for value in held if isinstance(value, type)}
            methods = {id(one) for cls in self._lasting for base in cls.__mro__ for one in vars(base).values()}
            methods |= {id(getattr(one, "fget", None)) for cls in self._lasting for one in vars(cls).values()}
            for label, functions in self._functions.items():
                for f in [f for f in functions if _keeps_something(f, is_method=id(f) in methods)]:
                    self._cached.add(label)
                    self._cached |= self._callers_of(f) if self._only_stores(label, f) else set()

    def _only_stores(self, label: str, f: types.FunctionType) -> bool:
        """Whether what `f` keeps can only have come from its caller."""
        callees = {one for lead in self._leads[label] for one in (lead, *self._leads.get(lead, ()))}
        is_given_a_value = f.__code__.co_argcount > 1 + ("." in f.__qualname__) or _assigns_a_parameter(f)
        return is_given_a_value and callees.isdisjoint(self._functions.keys() - {label})

    def _callers_of(self, f: types.FunctionType) -> set[str]:
        return {
            label
            for label, functions in self._functions.items()
            for code in (bytecode.read(one.__code__) for one in functions)
            if f.__name__ in code.globals or f.__name__ in code.attributes
        }


def _keeps_something(f: types.FunctionType, *, is_method: bool) -> bool:
    code, names, parts = bytecode.read(f.__code__), f.__code__.co_varnames, homes.members(f)
    lasting = {name: f.__globals__.get(name) for name in code.globals}
    lasting |= {name: parts.get(f"<{name}>") for name in code.cells.intersection(f.__code__.co_freevars)}
    lasting |= dict(zip(reversed(names[: f.__code__.co_argcount]), reversed(f.__defaults__ or ()), strict=False))
    lasting |= f.__kwdefaults__ or {}
    filled = {name for name in code.filled & lasting.keys() if lasting[name] is not None}
    return bool(
        code.assigned
        or any(type(lasting[name]) is not types.ModuleType or project.is_users(name) for name in filled)
        or any(isinstance(value, _CONTAINERS) and not value for value in lasting.values())
        or (is_method and f.__name__ not in _BUILD_AN_OBJECT and code.filled.intersection(names[:1]))
    )


def _assigns_a_parameter(f: types.FunctionType) -> bool:
    return bool(f.__code__.co_argcount and bytecode.read(f.__code__).assigned)


def _label_of(f: types.FunctionType) -> str:
    return f"{f.__globals__.get('__name__', '__main__')}:{f.__code__.co_qualname}()"


def unbound(f: Any) -> tuple[Any, dict[str, Any]]:
    """The function behind a `partial`, a method or a callable object, and by name the values that those bind."""
    bound: dict[str, Any] = {}
    positional: tuple[Any, ...] = ()
    while isinstance(f, functools.partial):
        positional, bound, f = (*f.args, *positional), f.keywords | bound, f.func
    names = parameters_of(f) if positional else []
    bound |= {names[at] if at < len(names) else f"argument {at + 1}": value for at, value in enumerate(positional)}
    owner = getattr(f, "__self__", None) if inspect.isroutine(f) else f
    if owner is None or isinstance(owner, type | types.ModuleType) or hasattr(owner, "__wrapped__"):
        return f, bound
    if hasattr(owner, "takes_a_folder"):  # a command's line is its code
        return f, bound
    return type(f) if owner is f else getattr(f, "__func__", f.__name__), bound | {"self": owner}


def parameters_of(f: Callable[..., Any]) -> list[str]:
    """The names of the parameters of `f` that can be given by position."""
    try:
        return [
            one.name for one in annotations.signature(f).parameters.values() if one.kind <= one.POSITIONAL_OR_KEYWORD
        ]
    except (TypeError, ValueError):
        return []


def _imported(level: int, name: str, code: bytecode.Bytecode, place: Mapping[str, Any]) -> Iterable[str]:
    """The modules that one import statement may load."""
    try:
        name = importlib.util.resolve_name("." * level + name, place.get("__package__"))
    except (ImportError, ValueError):
        return
    steps = name.split(".")
    yield from (".".join(steps[: count + 1]) for count in range(len(steps)))
    if (location := project.locate(name)) is not None and location.in_project and location.folders is not None:
        yield from (f"{name}.{member}" for member in sorted(code.attributes))


def digest_of_module(name: str) -> bytes | None:
    if (code := _code_of_module(name)) is not None:
        return code.digest
    return (version := sources.peek(name)) and version.digest.encode()


def _code_of_module(name: str) -> bytecode.Bytecode | None:
    location = project.locate(name)
    if location is not None and location.in_project and (source := sources.text(location)) is not None:
        with contextlib.suppress(SyntaxError, ValueError):
            return bytecode.of_module(source)
    return None


@functools.cache
def _version_of(package: str) -> str:
    import importlib.metadata

    from workers.snapshot.installed import distributions_of

    found = list(importlib.metadata.distributions(name=package))[:1] or distributions_of(package)
    return " ".join(sorted(one.version for one in found))


def script_generators(uses: Uses) -> dict[str, Any]:
    """The script's random generators that the items may draw from, by their present state."""
    found = [*generators.outermost(uses.generators), *(one for _, one in generators.seeded_global_ones())]
    return {keys.state_of(one): one for one in found}
