"""Today's version of the functions and classes that a job's script defined, without running that script.

A script submits jobs and has other effects, so only its imports, definitions and constants are executed.
"""

import ast
import collections
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from workers.errors import WorkersError
from workers.evidence import bytecode
from workers.serialize.by_value import closure_of
from workers.serialize.lookups import global_names
from workers.snapshot import project
from workers.snapshot.cache import read

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_CONSTANT_PARTS = (
    *(ast.Constant, ast.Name, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.Attribute),
    *(ast.JoinedStr, ast.FormattedValue, ast.operator, ast.unaryop, ast.expr_context),
)
_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None))


def running_file() -> str | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return os.path.abspath(file) if isinstance(file, str) else None


def running_names() -> dict[str, Any]:
    """The globals of this process's script. The `workers` command has none that are the user's."""
    names = vars(sys.modules["__main__"])
    is_command = names.get("main") is getattr(sys.modules.get("workers.cli"), "main", object())
    return {} if is_command or names.get("__package__") in project.LIBRARY else names


def bindings(source: bytes, file: str) -> dict[str, list[ast.stmt]]:
    """For each global name, the top-level statements that may give it a value. Raises SyntaxError or ValueError."""
    found = collections.defaultdict(list)
    for statement in _statements(ast.parse(source, file).body):
        for name in set(_bound_by(statement)):
            found[name].append(statement)
    return dict(found)


def inner_code(old: types.CodeType, source: bytes, file: str) -> types.CodeType:
    """Today's version of a function that has no global name. Raises WorkersError."""
    everything = _codes_in(compile(source, file, "exec", dont_inherit=True))
    alike = [one for one in everything if _outline(one) == _outline(old)]
    same = [one for one in alike if bytecode.read(one).digest == bytecode.read(old).digest]
    if not same and len(alike) != 1:
        raise WorkersError(
            f"The job runs {old.co_qualname}, and {file} now has {len(alike) or 'none'} with its parameters and outer"
            " variables, so its new version cannot be told. Submit the unfinished items under a new name."
        )
    return (same or alike)[0]


def only_by_running(name: str, file: str | None) -> WorkersError:
    return WorkersError(
        f"The code uses {name}, whose value today only running {file} can compute. Run that script again, or call"
        ' `resubmit(code="current")` in it.'
    )


class ScriptSource:
    """Finds a name in this process if its script has defined it, and else in the file of the job's script."""

    def __init__(self, file: str | None, stored: Mapping[str, Any], earlier: bytes | None) -> None:
        """`stored` has the script's globals that were stored with the job, and `earlier` is its text at that time."""
        self._file, self._stored, self._earlier = file or "", stored, earlier
        self._source = read(file) if file else None
        self._bindings: dict[str, list[ast.stmt]] | None = None
        self._tried: set[object] = set()
        self._names: dict[str, Any] = {"__name__": "__main__", "__file__": file, "__package__": None}
        self.kept: set[str] = set()
        """The names that keep their stored value, for want of today's."""
        self.is_running = False
        """Whether anything was found in this process."""

    def find(self, qualified: str) -> Any:
        """Today's version of a function or class. Raises WorkersError."""
        name, *within = qualified.split(".")
        if callable(found := running_names().get(name)):
            self.is_running = True
        elif name in self._top_level():
            found = self.globals_with([name]).get(name)
            found = None if name in self.kept else found
        else:
            found = None
        for part in within:
            found = getattr(found, part, None)
        if found is None:
            raise self._missing(qualified)
        # A decorator without `functools.wraps` hides the function, and the stored one is still within its wrapper.
        inside = closure_of(found) if type(found) is types.FunctionType and found.__qualname__ != qualified else []
        return next((one for one in inside if getattr(one, "__qualname__", None) == qualified), found)

    def find_inner(self, old: types.FunctionType) -> tuple[types.CodeType, dict[str, Any]]:
        """The code and the globals for a lambda, or for a function that was defined in another."""
        code = old.__code__
        if self._source is None:
            self.kept.add(code.co_qualname)
        else:
            self._top_level()
            code = inner_code(code, self._source, self._file)
        needed = _globals_read(code)
        is_here = (running_file() or "") == self._file and (needed & self._stored.keys()) <= running_names().keys()
        return code, running_names() if is_here else self.globals_with(sorted(needed))

    def globals_with(self, names: list[str]) -> dict[str, Any]:
        for name in names:
            if name not in self._tried:
                self._tried.add(name)
                self._provide(name)
        return self._names

    def _provide(self, name: str) -> None:
        statements = self._top_level().get(name, [])
        if statements and all(_defines(one, name) for one in statements):
            for statement in statements:
                self._execute(statement)
        elif len(statements) == 1 and self._is_constant(name, statements[0]):
            self._execute(statements[0])
        elif statements and (name not in self._stored or not self._has_only_new_definitions()):
            raise only_by_running(name, self._file)
        elif not statements and self._execute_star_imports(name):
            pass
        elif name in self._stored:
            self._names[name] = self._stored[name]
            self.kept.add(name)

    def _execute_star_imports(self, name: str) -> bool:
        for statement in self._top_level().get("*", []):
            self._execute(statement)
        return name in self._names

    def _is_constant(self, name: str, statement: ast.stmt) -> bool:
        """Whether this assignment calls nothing, and gives a value that nothing can change in place."""
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            return False
        parts = list(ast.walk(statement.value))
        if not all(isinstance(part, _CONSTANT_PARTS) for part in parts):
            return False
        for other in {part.id for part in parts if isinstance(part, ast.Name)}:
            binders = self._top_level().get(other, [])
            if len(binders) > 1 or other == name:
                return False
            if other in ("sys", "os"):  # what they hold differs between processes
                return False
            if not binders or _defines(binders[0], other):
                continue
            if binders[0].lineno >= statement.lineno or not self._is_constant(other, binders[0]):
                return False
        return name not in self._stored or type(self._stored[name]) in _IMMUTABLE

    def _has_only_new_definitions(self) -> bool:
        """Whether all that the script runs to compute its globals is as it was. That is assumed if it is not known."""

        def steps(source: bytes) -> list[str]:
            statements = _statements(ast.parse(source).body)
            return [ast.dump(one) for one in statements if not isinstance(one, _DEFINITIONS + _IMPORTS)]

        return self._earlier is None or self._source is None or steps(self._earlier) == steps(self._source)

    def _execute(self, statement: ast.stmt) -> None:
        if statement in self._tried:
            return
        self._tried.add(statement)
        code = compile(ast.Module([*self._context(), statement], []), self._file, "exec", dont_inherit=True)
        needed = sorted(_globals_read(code))
        try:
            # A function's body may name what is defined later, and in turn needs this definition.
            self.globals_with([name for name in needed if self._is_bound_before(name, statement)])
            exec(code, self._names)
        except WorkersError:
            raise
        except Exception as error:
            raise WorkersError(f"Line {statement.lineno} of {self._file} failed: {error!r}") from error
        self.globals_with(needed)

    def _context(self) -> list[ast.stmt]:
        """The imports that make a statement compile as in the script: `math.pow(x)` differs if `math` is an import."""
        statements = {one for ones in self._top_level().values() for one in ones}
        imports: list[ast.stmt] = [one for one in statements if isinstance(one, _IMPORTS)]
        futures = list(filter(_is_future_import, imports))
        never = ast.If(ast.Constant(False), [ast.Pass(), *(one for one in imports if one not in futures)], [])
        return [*futures, ast.fix_missing_locations(never)]

    def _is_bound_before(self, name: str, statement: ast.stmt) -> bool:
        return all(one.lineno < statement.lineno for one in self._top_level().get(name, [])[:1])

    def _top_level(self) -> dict[str, list[ast.stmt]]:
        if self._bindings is None:
            try:
                self._bindings = bindings(self._source or b"", self._file)
            except (SyntaxError, ValueError) as error:
                raise WorkersError(f"{self._file} cannot be read: {error}") from error
        return self._bindings

    def _missing(self, name: str) -> WorkersError:
        where = f"neither in this process nor in {self._file}" if self._source else "not in this process"
        return WorkersError(
            f"The job's script defined {name}, and today's version is {where}. Define it under that name, and call"
            ' `resubmit(code="current")` there.'
        )


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The module's top-level statements, and those under its `if __name__ == "__main__"`."""
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from _statements(statement.body)
        else:
            yield statement


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
        yield from (name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names)
    elif isinstance(node, _IMPORTS):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _defines(statement: ast.stmt, name: str) -> bool:
    """Whether a statement binds `name` by `def`, `class` or `import`, the last perhaps under `try`."""
    if isinstance(statement, _DEFINITIONS):
        return statement.name == name
    return all(isinstance(one, _IMPORTS) for one in (statement.body if isinstance(statement, ast.Try) else [statement]))


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _globals_read(code: types.CodeType) -> set[str]:
    return {*global_names(code, "LOAD_GLOBAL"), *global_names(code, "LOAD_NAME")}


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _outline(code: types.CodeType) -> object:
    return code.co_qualname, code.co_freevars, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
