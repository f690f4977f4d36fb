"""The few things that are read from source text. None decides whether a value has changed, or what the script's is.

They choose between the script's value and the worker's own, and in doubt the script's wins. And they name the modules
that a worker must import for what those register with a library.
"""

import ast
import collections
import contextlib
import functools
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator

from workers.serialize import homes
from workers.serialize.homes import Path
from workers.snapshot import project
from workers.snapshot.cache import read

_OF_THE_HOST = re.compile(
    r"""(?i:.*(cuda|gpu|device|rocm|hostname|cpu_count|affinity).*) | mps | getfqdn | uname | node | platform | machine
    | system | processor | getpid | getppid | getuid | getuser | getlogin | virtual_memory | sysconf | get_num_threads
    | home | expanduser | gettempdir | getcwd | cwd | abspath | which | find_library | find_spec | executable
    | __file__ | __version__ | ImportError | ModuleNotFoundError | perf_counter(_ns)? | monotonic(_ns)? | process_time
    | default_timer | my_id | Get_rank""",
    re.VERBOSE,
)
_UNSTEADY = re.compile(
    r"random|default_rng|urandom|uuid\d|time|now|set|frozenset|hash|open|read\w*|load\w*|listdir|glob"
)
"""Names that explain a difference between two imports without the host."""
_MAY_REGISTER = re.compile(rb"^@?[\w.]*register|^\w+\.[\w.]+(\[.*\])? *=[^=]", re.MULTILINE | re.IGNORECASE)
_SETTINGS_THAT_FOLLOW = {"os", "sys", "atexit", "faulthandler", "logging", "warnings", "workers", "managers"}
_QUOTED = re.compile(rb"""["']([A-Za-z_]\w*)["']""")
_ASSIGNS = r"[-+*/|]?=(?!=)"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def text_of(module: object) -> bytes:
    """A module's source as its loader has it, which on a worker may be the only copy."""
    names = homes.members(module)
    with contextlib.suppress(Exception):
        return bytes(names["__loader__"].get_data(names["__file__"]))
    return read(names.get("__file__") or "") or b""


@functools.lru_cache(4096)
def quoted_names(source: bytes) -> frozenset[str]:
    return frozenset(name.decode() for name in _QUOTED.findall(source))


# What a module learns of its host


def is_of_the_host(path: Path, sources: Iterable[bytes], verdict: Callable[[str], bool | str | None]) -> bool:
    """Whether only the host explains why two imports have made a value differently.

    `verdict` says of another name, or of a variable in quotes: True if it is the host's, False if the imports differ
    in it otherwise, "same" if they agree, and None if that is not known.
    """
    bindings = [_bindings(source) for source in sources]
    spellings = [word for depth, step in enumerate(path) for word in (f"{step}", f".{step}")[bool(depth) :]]
    waiting, found = [word for word in spellings if any(word in one for one in bindings)][-1:], False
    for word in waiting:
        name = word.removeprefix(".")
        if (known := None if word is waiting[0] else verdict(name)) is not None:
            if not known:
                return False
            found |= known is True
            continue
        uses = {used for one in bindings for key in {word, name} for used in one.get(key, ())}
        if word is not waiting[0] and not any(name in one for one in bindings):  # it is not the project's own
            if _UNSTEADY.fullmatch(name):
                return False
            found |= name.isidentifier() and bool(_OF_THE_HOST.fullmatch(name))
        waiting += uses.difference(waiting)
    return found


@functools.lru_cache(256)
def _bindings(source: bytes) -> dict[str, set[str]]:
    """For each name, attribute, key or keyword that gets a value anywhere: the words that this value depends on.

    All but names begin with a dot.
    """
    found: dict[str, set[str]] = collections.defaultdict(set)

    def bind(name: str, nodes: list[ast.AST], local: dict[str, set[str]]) -> None:
        words = {word for node in nodes for word in _words(node)}
        words = words.difference(local).union(*(local[word] for word in words & local.keys()))
        found[name] |= words

    def visit(node: ast.AST, conditions: list[ast.AST], local: dict[str, set[str]]) -> None:
        if isinstance(node, _FUNCTIONS):
            shared = {name for one in ast.walk(node) if isinstance(one, ast.Global) for name in one.names}
            own = {one.arg for one in ast.walk(node) if isinstance(one, ast.arg)}
            own |= {one.id for one in ast.walk(node) if isinstance(one, ast.Name) and type(one.ctx) is ast.Store}
            local = dict.fromkeys(own - shared, set(_words(node)) - (own - shared))
            bind(node.name, [*conditions, node], local)
        elif isinstance(node, ast.If | ast.While):
            conditions = [*conditions, node.test]
        elif isinstance(node, ast.Try):
            conditions = [*conditions, *(one.type for one in node.handlers if one.type)]
        elif isinstance(node, ast.For):
            conditions = [*conditions, node.iter]
        for name, value in _assigned(node):
            if name not in local and (conditions or value):
                bind(name, [*conditions, value] if value else conditions, local)
        if isinstance(node, ast.ClassDef):  # its attributes are also those of its objects
            for name, value in (pair for one in node.body for pair in _assigned(one)):
                bind(f".{name}", [value] if value else [], local)
        for child in ast.iter_child_nodes(node):
            visit(child, conditions, local)

    for statement in _parse(source):
        visit(statement, [], {})
    return dict(found)


def _assigned(node: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value is not None:
        pairs = [(target, node.value) for target in (node.targets if isinstance(node, ast.Assign) else [node.target])]
        for target, value in pairs:
            if isinstance(target, ast.Tuple):
                is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
                pairs += zip(target.elts, value.elts if is_paired else [value] * len(target.elts), strict=True)  # type: ignore[attr-defined]
            else:
                yield _last_word(target), value
    elif isinstance(node, ast.Dict):
        yield from (
            (f".{getattr(key, 'value', '')}", value) for key, value in zip(node.keys, node.values, strict=True) if key
        )
    elif isinstance(node, ast.keyword) and node.arg:
        yield f".{node.arg}", node.value
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        if node.value.func.attr in ("append", "extend", "add", "update", "insert"):
            yield _last_word(node.value.func.value), node.value
    elif isinstance(node, ast.alias):
        yield node.asname or node.name, ast.Name(node.name) if node.asname else None


def _last_word(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return f".{node.slice.value!s}" if isinstance(node.slice, ast.Constant) else _last_word(node.value)
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _words(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            yield _last_word(node)
        elif isinstance(node, ast.Set | ast.SetComp):
            yield "set"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isupper():
            yield repr(node.value)


# What each process sets up for itself


def set_up_on_first_use(module: types.ModuleType) -> dict[str, str]:
    """The globals that a function assigns if they are not yet set, each with that function.

    Only if the worker would set them up as the script did: every function that reads one calls that function, nobody
    gives it arguments that they depend on, and the script does not assign them itself.
    """
    found: dict[str, str] = {}
    source = text_of(module)
    functions = [one for one in _parse(source) if isinstance(one, _FUNCTIONS)] if b"global " in source else []
    readers = (
        [one for top in _parse(source) for one in ast.walk(top) if isinstance(one, _FUNCTIONS)] if functions else []
    )
    for function in functions:
        nodes = list(ast.walk(function))
        shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        guarded = [node for node in nodes if isinstance(node, ast.If) and shared.intersection(_words(node.test))]
        if (
            not guarded
            or any(isinstance(node, ast.AugAssign) for node in nodes)
            or any(script_assigns((one,)) for one in shared)
        ):
            continue
        last = max(
            (
                one.lineno
                for one in nodes
                if isinstance(one, ast.Name) and one.id in shared and type(one.ctx) is ast.Store
            ),
            default=0,
        )
        end = max(last, *(node.end_lineno or 0 for node in guarded))
        used = {node.id for node in nodes if isinstance(node, ast.Name) and node.lineno <= end}
        needs_arguments = not used.isdisjoint(node.arg for node in nodes if isinstance(node, ast.arg))
        others = [set(_words(one)) for one in readers if one is not function]
        if not (needs_arguments and _is_given_arguments(function.name)) and all(
            function.name in words or shared.isdisjoint(words) for words in others
        ):
            found |= dict.fromkeys(sorted(shared), function.name)
    return found


def script_assigns(path: Path) -> bool:
    """Whether the script has a line such as `module.NAME = ...`, for a time when its module was not being watched."""
    return any(f".{path[-1]}" in _attributes_assigned(cell) for cell in _cells())


def may_be_assigned_from_outside(name: str) -> bool:
    """Whether other code may assign this global, by `module.NAME = ...` or `setattr`. A notebook's later cell may."""
    return "_ih" in vars(sys.modules["__main__"]) or _is_assigned_anywhere(name, len(sys.modules))


@functools.lru_cache(4096)
def _is_assigned_anywhere(name: str, modules_loaded: int) -> bool:
    sources = [one for one in (*_cells(), *_project_texts()) if name in _as_text(one)]
    return any(
        f".{name}" in _attributes_assigned(one) or re.search(rf"[\"'.]{name}[\"']", _as_text(one)) for one in sources
    )


def _project_texts() -> Iterator[bytes]:
    return (text_of(sys.modules.get(one.name)) for one in project.loaded_project())


@functools.lru_cache(4096)
def _attributes_assigned(source: str | bytes) -> frozenset[str]:
    """The attributes that the source assigns, each as `.name` and as `owner.name`."""
    nodes = (node for statement in _parse(source) for node in ast.walk(statement))
    stores = (one for one in nodes if isinstance(one, ast.Attribute | ast.Subscript) and type(one.ctx) is ast.Store)
    return frozenset(owner + _last_word(one) for one in stores for owner in ("", _last_word(one.value).lstrip(".")))


def _is_given_arguments(name: str) -> bool:
    sources = [*_cells(), *_project_texts()]
    return any(re.search(rf"(?<!def )\b{name}\s*\(\s*[^\s)]", _as_text(one)) for one in sources)


def _cells() -> list[str | bytes]:
    main = homes.members(sys.modules.get("__main__"))
    return main.get("_ih") or [_script_text(main.get("__file__"))]


@functools.cache
def _script_text(file: str | None) -> bytes:
    return read(file or "") or b""


# Who has changed a library's attribute since its import


def script_patches(owners: Iterable[str], name: str) -> bool:
    """Whether the script has `owner.name = ...`, `"owner.name"` or `owner, "name"`."""
    owners = [one.rpartition(".")[2] for one in owners]
    owner, word = "|".join(map(re.escape, owners)), re.escape(name)
    in_a_call = re.compile(rf"""\b({owner})(\.{word}["']|["']?,\s*(["']{word}["']|{word}=))""")
    assigned = {f"{one}.{name}" for one in owners}
    return any(assigned & _attributes_assigned(cell) or in_a_call.search(_as_text(cell)) for cell in _cells())


def is_assigned_in_each_process(library: str, name: str) -> bool:
    """Whether the library itself, or a project module's import, assigns this attribute. It may then be the host's."""
    name = re.escape(name)
    by_itself = rf"\bglobal [\w, ]*\b{name}\b|(?<!self)\.{name}\s*{_ASSIGNS}"
    return bool(re.search(by_itself, _as_text(text_of(sys.modules.get(library))))) or any(
        re.search(rf"(?m)^\w[\w.]*\.{name} *{_ASSIGNS}", _as_text(one)) for one in _project_texts()
    )


def assigned_before_this_library() -> list[list[str]]:
    """The dotted names that the script has assigned above its import of `workers`."""
    above = re.split(r"(?:from|import) [\w, ]*\bworkers\b", "\n".join(map(_as_text, _cells())), maxsplit=1)
    return [one.split(".") for one in re.findall(rf"(?m)^(\w+\.[\w.]+) *{_ASSIGNS}", above[0] if above[1:] else "")]


def _as_text(source: str | bytes) -> str:
    return source if isinstance(source, str) else source.decode(errors="replace")


# What an import leaves in a library


@functools.lru_cache(4096)
def registers_with(source: bytes) -> tuple[str, ...]:
    """The libraries in which importing this module registers or assigns something."""
    body = _parse(source) if _MAY_REGISTER.search(source) else []
    imported: dict[str, str] = {}
    touched: list[ast.AST] = []
    for statement in body:
        for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
            origin = alias.name if isinstance(statement, ast.Import) else "" if statement.level else statement.module  # type: ignore[attr-defined]
            imported[alias.asname or alias.name.partition(".")[0]] = (origin or "").partition(".")[0]
        calls = [statement.value] if isinstance(statement, ast.Expr) else getattr(statement, "decorator_list", [])
        touched += [one for one in calls if "register" in ast.unparse(one).partition("(")[0].lower()]
        touched += [one for one in getattr(statement, "targets", ()) if not isinstance(one, ast.Name)]
    libraries = {imported.get(re.split(r"\W", ast.unparse(one))[0], "") for one in touched}
    return tuple(sorted(one for one in libraries - _SETTINGS_THAT_FOLLOW if one and not project.is_users(one)))


@functools.lru_cache(16)
def _parse(source: str | bytes) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source).body
    return []
