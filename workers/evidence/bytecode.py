"""What a function's compiled code is and names, apart from comments, docstrings and layout."""

import dis
import functools
import hashlib
import itertools
import types
from typing import Any, NamedTuple

from workers.serialize.lookups import lookups_in

_NO_EFFECT = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_LAYOUT = ("__doc__", "__firstlineno__")
_LOADS_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_STORES_INTO = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
_ADDING_METHODS = ("add", "append", "extend", "insert", "put", "setdefault", "update")
_HAS_DOCSTRING = 0x4000000
_NESTED = 0x10


class Bytecode(NamedTuple):
    """A function's code, with all that is nested in it."""

    digest: bytes
    """A digest of the code, comparable only within one minor version of Python."""
    globals: set[str]
    """The globals that it reads. A list that it only appends to, as to a log, has no bearing on its result."""
    cells: set[str]
    """The variables of outer functions that it reads, by the same rule as `globals`."""
    attributes: set[str]
    passed: set[str]
    """Names and attributes whose value it uses whole, and not just for an attribute of it."""
    strings: set[str]
    imports: set[tuple[int, str]]
    """The modules that it imports, each after its number of leading dots."""
    assigned: set[str]
    """The globals and variables of outer functions that it assigns."""
    filled: set[str]
    """The names through which it stores something, as `cache` in `cache[key] = value`."""


@functools.lru_cache(8192)
def read(code: types.CodeType) -> Bytecode:
    steps = list(dis.get_instructions(code))
    kept = [step for step in steps if step.opname not in _NO_EFFECT]
    found = Bytecode(_digest(code, steps), *(set() for _ in Bytecode._fields[1:]))
    found.globals.update(lookups_in(code).names)
    starts: dict[object, str] = {}
    imported_as: dict[str, str] = {}
    last_local = ""
    for at, (step, after) in enumerate(itertools.pairwise([*kept, kept[-1]])):
        operation, value = step.opname, step.argval
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        next_attribute = after.argval if after.opname in _LOADS_AN_ATTRIBUTE else None
        if operation in _LOADS_A_GLOBAL or operation == "LOAD_DEREF" or "LOAD_FAST" in operation:
            names: tuple[str, ...] = (
                value if type(value) is tuple else (value,)
            )  # from Python 3.13, one step may load two
            starts[start], last_local = names[0], names[-1]
            found.passed.update(imported_as.get(name, name) for name in names[: len(names) - bool(next_attribute)])
            if next_attribute != "append" and "LOAD_FAST" not in operation:
                (found.cells if operation == "LOAD_DEREF" else found.globals).add(value)
        elif operation in _LOADS_AN_ATTRIBUTE or operation == "IMPORT_FROM":
            found.attributes.add(value)
            if operation != "IMPORT_FROM" and not next_attribute:
                found.passed.add(value)
        elif operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and value in code.co_freevars):
            found.assigned.add(value)
        elif operation == "IMPORT_NAME":
            found.imports.add((kept[at - 2].argval, value))
        elif step.opcode in dis.hasconst and after.argval not in _LAYOUT:
            _add_constant(found, value, code)
        if operation.startswith("IMPORT_") and type(after.argval) is str:
            imported_as[after.argval] = str(value).rpartition(".")[2]
        # An expression begins where its first name does.
        if operation in _STORES_INTO or (operation in _LOADS_AN_ATTRIBUTE and value in _ADDING_METHODS):
            found.filled.add(starts.get(start, last_local))
    return found


@functools.lru_cache(256)
def of_module(source: bytes) -> Bytecode:
    """Compile a module's source, and read its code. Raises SyntaxError or ValueError."""
    return read(compile(source, "<module>", "exec", dont_inherit=True))


def _add_constant(found: Bytecode, constant: Any, outer: types.CodeType) -> None:
    if type(constant) is str:
        found.strings.add(constant)
    elif type(constant) in (tuple, frozenset):
        for member in constant:
            _add_constant(found, member, outer)
    elif type(constant) is types.CodeType:
        inner = read(constant)
        inner = inner._replace(assigned=inner.assigned.difference(outer.co_cellvars))
        for own, more in zip(found[1:], inner[1:], strict=True):
            own.update(more)  # type: ignore[attr-defined]


def _digest(code: types.CodeType, steps: list[dis.Instruction]) -> bytes:
    """A digest of the code.

    Constants are taken where they are loaded, and jumps by their place among the steps that do something.
    """
    places: dict[int, int] = {}
    kept: list[dis.Instruction] = []
    for step in steps:
        places[step.offset] = len(kept)
        if step.opname == "STORE_NAME" and step.argval in _LAYOUT:
            kept.pop()
        elif step.opname not in _NO_EFFECT:
            kept.append(step)

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasconst:
            return _constant(code.co_consts[step.arg or 0])
        return places[step.argval] if step.opcode in dis.hasjrel else step.argrepr or step.arg

    handlers = [
        (places[one.start], places.get(one.end), places[one.target])
        for one in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    signature = code.co_varnames[: counts[0] + counts[2]], counts, code.co_flags & ~(_HAS_DOCSTRING | _NESTED)
    text = ascii((signature, [(step.opname, argument(step)) for step in kept], handlers))
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _constant(value: Any) -> object:
    if type(value) is types.CodeType:
        return read(value).digest
    if type(value) is frozenset:
        return sorted(map(ascii, value))
    return hex(value) if type(value) is int else value  # Python refuses to print a huge one in decimal
