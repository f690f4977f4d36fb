"""Functions that may look a global up by a name in a string, as `eval("LIMIT")` and `frame.query("x > @LIMIT")` do."""

import dis
import functools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_EVALUATORS = frozenset({"eval", "exec", "globals"})
_TAKE_FORMULAS = frozenset({"from_formula", "dmatrix", "dmatrices", "model_matrix", "ols", "glm", "logit", "mixedlm"})
_MAY_LOOK_UP = _EVALUATORS | _TAKE_FORMULAS | {"query", "f_globals", "__main__", "numexpr", "ne"}
_OF_THE_INTERPRETER = re.compile(r"__.*__|_+|_i*\d*|_[dio]h|_exit_code|In|Out|exit|quit|get_ipython|open")
"""Python's and IPython's own globals."""
_NARROW_USE = re.compile(
    r"globals CALL (LOAD_(?!ATTR|METHOD)|update|get LOAD_CONST (LOAD_(?!ATTR|METHOD)\w+ )?CALL)"
    r"|LOAD_CONST globals CALL CONTAINS_OP"
)
"""In bytecode: `globals()[...]`, `globals().update(...)`, `globals().get("x")` and `"x" in globals()`."""
_WORD = re.compile(r"[^\W\d]\w*")
_PANDAS_VARIABLE = re.compile(r"(?<!\w)@([^\W\d]\w*)")
_FORMULA = re.compile(r"[\w)]\s*~\s*[\w(]")

ADVICE = (
    "A worker gets the script's globals that a function's code names, and this name is only in a string that was made"
    " elsewhere. Pass the value as an argument, or name the global in the function."
)


class Lookups(NamedTuple):
    possible: bool
    names: frozenset[str]
    """Those that its own strings spell out."""
    goes_through_all: bool
    """Whether it uses `globals()` in a way that gives no error for one that is missing."""

    def among(self, values: Mapping[str, Any]) -> list[str]:
        """The names of the globals that it may find."""
        if not self.goes_through_all:
            return sorted(self.names & values.keys())
        own = (name for name, value in list(values.items()) if not issubclass(type(value), types.ModuleType))
        return [name for name in own if not _OF_THE_INTERPRETER.fullmatch(name)]


@functools.lru_cache(1024)
def lookups_in(code: types.CodeType) -> Lookups:
    mentioned, names = mentioned_names(code), set()
    if not _MAY_LOOK_UP.isdisjoint(mentioned):
        # `model.eval()` is common and takes no string, so only the builtin counts.
        any_word = (
            not _EVALUATORS.isdisjoint(global_names(code, "LOAD_GLOBAL"))
            or {"evaluate", "ne"} <= mentioned
            or {"evaluate", "numexpr"} <= mentioned
        )
        for text in _strings(global_names(code, "LOAD_CONST")):  # which leaves the docstring out
            is_formula = _FORMULA.search(text) and not _TAKE_FORMULAS.isdisjoint(mentioned)
            names.update((_WORD if any_word or is_formula else _PANDAS_VARIABLE).findall(text))
    is_possible = not _MAY_LOOK_UP.isdisjoint(mentioned)
    return Lookups(is_possible, frozenset(names), "globals" in mentioned and _goes_through_globals(code))


def _goes_through_globals(code: types.CodeType) -> bool:
    """Not if it only subscripts or fills them, or asks for a name that it spells out."""
    if "globals" in code.co_names:
        words = (_word_for(step) for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "PUSH_NULL"))
        if "globals CALL" in _NARROW_USE.sub("", " ".join(words)):
            return True
    return any(_goes_through_globals(inner) for inner in code.co_consts if type(inner) is types.CodeType)


def _word_for(step: dis.Instruction) -> str:
    is_name = step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
    return step.argval if is_name and step.argval in ("globals", "get", "update") else step.opname


def may_have_failed(error: BaseException, by_call: bool) -> bool:
    """Whether `error` is that of such a lookup. `by_call` if the call's own code may make one."""
    frames = error.__traceback__
    while frames is not None and frames.tb_next is not None:
        frames = frames.tb_next
    if frames is None or not isinstance(error, NameError | KeyError):
        return False
    code = frames.tb_frame.f_code
    if isinstance(error, KeyError):
        return by_call and "globals" in code.co_names
    return code.co_filename == "<string>" or getattr(error, "name", None) not in code.co_names


def mentioned_names(code: types.CodeType) -> set[str]:
    """Attribute names too: that errs on the safe side, and is far quicker than reading the bytecode."""
    nested = (mentioned_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*nested)


@functools.lru_cache(4096)
def global_names(code: types.CodeType, *operations: str) -> frozenset[str]:
    """The names that `code`, and the code nested in it, uses with these bytecode operations."""
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in operations)
    return own.union(*(global_names(inner, *operations) for inner in code.co_consts if type(inner) is types.CodeType))


def strings_in(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        yield from strings_in(constant) if type(constant) is types.CodeType else _strings(constant)


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for inner in constant:
            yield from _strings(inner)
