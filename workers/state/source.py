"""What the text of a module or script tells, where watching it run could not."""

import ast
import contextlib
import dis
import functools
import itertools
import re
import sys
import types
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from workers.serialize import homes
from workers.shipping import project
from workers.shipping.cache import read

_PURE_BUILTINS = {"abs", "bool", "dict", "float", "frozenset", "int", "len", "list", "max", "min", "range", "round"}
_PURE_BUILTINS |= {"set", "sorted", "str", "sum", "tuple", "zip"}
_PURE_LIBRARIES = {"argparse", "collections", "dataclasses", "decimal", "fractions", "math", "numpy", "types"}
_IMPURE_PARTS = re.compile(r"random|load|from|parse|empty|memmap")
_CHANGING_STEPS = ("CALL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "BINARY_OP")
_MAY_REGISTER = re.compile(rb"^@?[\w.]*register|^\w+\.[\w.]+(\[.*\])? *=[^=]", re.MULTILINE | re.IGNORECASE)
_SETTINGS_THAT_FOLLOW = {"os", "sys", "atexit", "faulthandler", "logging", "warnings", "workers", "managers"}


def only_imported_so_far(frame: types.FrameType | None) -> bool:
    """Whether the script has done nothing but import since it first imported a module of the project."""
    while frame is not None:
        code, is_main = frame.f_code, frame.f_globals.get("__name__") == "__main__"
        if is_main or project.is_users(frame.f_globals.get("__name__")):
            if code.co_name != "<module>" or code.co_filename != frame.f_globals.get("__file__"):
                return False
            has_imported = False
            for step in dis.get_instructions(code):
                if step.offset < frame.f_lasti and has_imported and step.opname.startswith(_CHANGING_STEPS):
                    return False
                has_imported |= step.opname == "IMPORT_NAME" and project.is_users(step.argval)
            if is_main:
                return True
        frame = frame.f_back
    return False


def text_of(module: types.ModuleType) -> bytes:
    """As its loader has it, which on a worker may be the only copy."""
    with contextlib.suppress(Exception):
        return bytes(module.__loader__.get_data(module.__file__))  # type: ignore[union-attr]
    return b""


@functools.lru_cache(64)
def computed_names(source: bytes) -> frozenset[str]:
    """The names, and `Class.names`, whose value after the import may depend on the host, the time or a file.

    Any other name that differs between two processes was changed after the import.
    """
    pure, computed = set(_PURE_BUILTINS), set[str]()

    def visit(body: list[ast.stmt], prefix: str) -> None:
        for statement in itertools.chain.from_iterable(map(_one_by_one, body)):
            names = {prefix + name for name in _bound_by(statement)}
            if isinstance(statement, ast.ClassDef):
                visit(statement.body, f"{prefix}{statement.name}.")
            if _is_pure(statement, pure):
                pure.update(_bound_by(statement))
            else:
                pure.difference_update(names)
                computed.update(() if isinstance(statement, ast.FunctionDef) else names)

    visit(body := _parse(source), "")
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    others = (
        node
        for statement in body
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef)
        for node in ast.walk(statement)
    )
    for called in {_dotted(node) for node in others if isinstance(node, ast.Call)} & functions.keys():
        computed.update(*map(_bound_by, functions[called].body))
    return frozenset(computed)


def set_up_lazily(source: bytes) -> dict[str, str]:
    """The globals that a function assigns if they are not yet set, whatever its arguments, each with that function."""
    found: dict[str, str] = {}
    for function in _parse(source) if b"global " in source else ():
        nodes = list(ast.walk(function)) if isinstance(function, ast.FunctionDef) else []
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        tested = (part for node in nodes if isinstance(node, ast.If) for part in ast.walk(node.test))
        if not any(isinstance(part, ast.Name) and part.id in declared for part in tested):
            continue
        assignments = [
            node
            for node in nodes
            if isinstance(node, ast.Assign | ast.AugAssign) and declared.intersection(_bound_by(node))
        ]
        end = max((node.end_lineno or 0 for node in assignments), default=0)
        used = {node.id for node in nodes if isinstance(node, ast.Name) and node.lineno <= end}
        parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
        if not used & parameters and not any(isinstance(node, ast.AugAssign) for node in assignments):
            found |= dict.fromkeys(declared, getattr(function, "name", ""))
    return found


def script_mentions(word: str) -> bool:
    return any(_read_cell(cell)[1][word] for cell in _cells())


def _cells() -> list[str | bytes]:
    main = homes.members(sys.modules.get("__main__"))
    return main.get("_ih") or [_script_text(main.get("__file__"))]


def _one_by_one(statement: ast.stmt) -> list[ast.stmt]:
    """`a, b = 1, f()` as two assignments."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)) if len(names) == len(values):
            return [ast.Assign([name], value) for name, value in zip(names, values, strict=True)]
    return [statement]


def _is_pure(statement: ast.stmt, pure: set[str]) -> bool:
    if isinstance(statement, ast.ClassDef):
        return True
    if isinstance(statement, ast.Import | ast.ImportFrom):
        modules = _imports([statement], "").values()
        return all(name.partition(".")[0] in _PURE_LIBRARIES and not _IMPURE_PARTS.search(name) for name in modules)
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) or statement.value is None:
        return False
    nodes = list(ast.walk(statement.value))
    local = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - local
    return names <= pure and not any(map(_IMPURE_PARTS.search, words))


def _bound_by(statement: ast.stmt) -> Iterator[str]:
    """Also those that it may change in place."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
        return
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield _dotted(node).partition(".")[0]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and "." in (called := _dotted(node.value)):
            yield called.partition(".")[0]


def registers_with(source: bytes, package: str, counts_subclasses: Collection[str]) -> frozenset[str]:
    """The modules in which importing this one leaves something that does not follow as data."""
    may_subclass = any(name.rpartition(".")[2].encode() in source for name in counts_subclasses)
    if not may_subclass and not _MAY_REGISTER.search(source):
        return frozenset()
    body = _parse(source)
    imported, touched = _imports(body, package), set()
    for statement in body:
        decorators = getattr(statement, "decorator_list", [])
        calls = [statement.value] if isinstance(statement, ast.Expr) else decorators
        for text in map(_dotted, calls):
            if "register" in text.lower():
                touched.add(imported.get(text.partition(".")[0], ""))
        for target in statement.targets if isinstance(statement, ast.Assign) else ():
            owner = imported.get(_dotted(target).partition(".")[0], "")
            if not isinstance(target, ast.Name) and not project.is_users(_module_of(owner)):
                touched.add(owner)
        for base in statement.bases if isinstance(statement, ast.ClassDef) else ():
            owner = _module_of(imported.get(_dotted(base).partition(".")[0], ""))
            if owner in counts_subclasses:
                touched.add(owner)
    modules = {module if project.is_users(module) else module.partition(".")[0] for module in map(_module_of, touched)}
    return frozenset(modules - _SETTINGS_THAT_FOLLOW - {""})


def unused_imports() -> dict[str, frozenset[str]]:
    """What the script or notebook imports and never mentions again, each with the packages that it builds on."""
    imported: dict[str, str] = {}
    mentions: Counter[str] = Counter()
    for cell in _cells():
        imported |= _read_cell(cell)[0]
        mentions += _read_cell(cell)[1]
    unused = (module for word, module in imported.items() if not mentions[word] and module in sys.modules)
    ours = {*sys.stdlib_module_names, *project.LIBRARY}
    return {module: _builds_on(module) for module in unused if module.partition(".")[0] not in ours}


@functools.cache
def _script_text(file: str | None) -> bytes:
    return read(file or "") or b""


@functools.lru_cache(4096)
def _read_cell(text: str | bytes) -> tuple[dict[str, str], Counter[str]]:
    """The modules that it imports, by the word that would show a use of each, and the words that it uses."""
    nodes = [node for statement in _parse(text) for node in ast.walk(statement)]
    imported = {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            imported[alias.asname or module.rpartition(".")[2]] = module
    names = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    return imported, names + Counter(node.attr for node in nodes if isinstance(node, ast.Attribute))


@functools.cache
def _builds_on(name: str) -> frozenset[str]:
    own = [module for full, module in sys.modules.copy().items() if f"{full}.".startswith(f"{name}.")]
    values = [value for module in own for value in list(homes.members(module).values())]
    found = {homes.members(value).get("__name__") for value in values if type(value) is types.ModuleType}
    found |= {value.__module__ for value in values if type(value) in (type, types.FunctionType)}
    found |= {type(value).__module__ for value in values}
    return frozenset({str(module).partition(".")[0] for module in (*found, name)} - sys.stdlib_module_names)


def _parse(source: str | bytes) -> list[ast.stmt]:
    import warnings

    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source).body
    return []


def _imports(body: Iterable[ast.stmt], package: str) -> dict[str, str]:
    """By the name that each binds: the dotted name of a module, or of something in one."""
    found: dict[str, str] = {}
    for statement in body:
        if isinstance(statement, ast.Import):
            found |= {one.asname or one.name.partition(".")[0]: one.name for one in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            above = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
            module = ".".join(filter(None, (above, statement.module)))
            found |= {one.asname or one.name: f"{module}.{one.name}" for one in statement.names}
    return found


def _module_of(dotted: str) -> str:
    return dotted if dotted in sys.modules else dotted.rpartition(".")[0]


def _dotted(node: ast.AST) -> str:
    """`a.b.c` for `a.b(1)[2].c`."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Call | ast.Subscript):
        return _dotted(node.func if isinstance(node, ast.Call) else node.value)
    return node.id if isinstance(node, ast.Name) else ""
