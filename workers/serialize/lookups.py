"""Functions that may look a global up by a name in a string, as `eval("LIMIT")` and `frame.query("x > @LIMIT")` do."""

import dis
import enum
import functools
import itertools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_EVALUATORS = frozenset({"eval", "exec", "globals"})
_TAKE_FORMULAS = frozenset({"from_formula", "dmatrix", "dmatrices", "model_matrix", "ols", "glm", "logit", "mixedlm"})
_MAY_LOOK_UP = _EVALUATORS | _TAKE_FORMULAS | {"query", "numexpr", "ne"}
_OF_PYTHON = re.compile(r"__(builtins|spec|loader|cached|(conditional_)?annotations|annotate|warningregistry)__")
_OF_IPYTHON = re.compile(r"__.*__|_+|_i*\d*|_[dio]h|_exit_code|In|Out|exit|quit|get_ipython|open")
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
    """The names that the code's own strings spell out."""
    goes_through_all: bool
    """Whether it uses the globals in a way that gives no error for one that is missing."""

    def among(self, values: Mapping[str, Any]) -> list[str]:
        """The names of the globals that it may find."""
        if not self.goes_through_all:
            return sorted(self.names & values.keys())
        left_out = _OF_IPYTHON if "get_ipython" in values else _OF_PYTHON
        return [name for name in list(values) if name in self.names or not left_out.fullmatch(name)]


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
    holds_them = _holds_the_scripts_globals(code, mentioned)
    goes_through_all = holds_them or ("globals" in mentioned and _goes_through_globals(code))
    return Lookups(holds_them or not _MAY_LOOK_UP.isdisjoint(mentioned), frozenset(names), goes_through_all)


def _holds_the_scripts_globals(code: types.CodeType, mentioned: set[str]) -> bool:
    """Whether the code gets at the script's globals, as by `__main__`, `sys.modules[__name__]` or `frame.f_globals`."""
    if not mentioned.isdisjoint(("__main__", "f_globals", "__globals__")):
        return True
    if "modules" not in mentioned:
        return False
    words = [step.argval for step in dis.get_instructions(code) if type(step.argval) is str and step.argval != "get"]
    inner = (one for one in code.co_consts if type(one) is types.CodeType)
    is_looked_up = not {("modules", "__main__"), ("modules", "__name__")}.isdisjoint(itertools.pairwise(words))
    return is_looked_up or any(_holds_the_scripts_globals(one, mentioned) for one in inner)


def _goes_through_globals(code: types.CodeType) -> bool:
    steps = list(dis.get_instructions(code)) if "globals" in code.co_names else []
    for at in [at for at, step in enumerate(steps) if (step.opname, step.argval) == ("LOAD_GLOBAL", "globals")]:
        later = list(itertools.dropwhile(lambda step: step.opname in ("PUSH_NULL", "PRECALL"), steps[at + 1 :]))
        if later[0].opname != "CALL" or not _is_narrow_use(steps[at - 1], later[1:]):
            return True
    return any(_goes_through_globals(inner) for inner in code.co_consts if type(inner) is types.CodeType)


def _is_narrow_use(before: dis.Instruction, after: list[dis.Instruction]) -> bool:
    """Whether it is `globals()[...]`, `globals().update(...)`, `globals().get("x")` or `"x" in globals()`."""
    if after[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        words = " ".join(step.opname for step in after[1:5])
        is_spelt_out = re.match(r"LOAD_CONST (LOAD_(?!ATTR|METHOD)\w+ )?(PRE)?CALL", words)
        return after[0].argval == "update" or bool(after[0].argval == "get" and is_spelt_out)
    above = 0  # how many values lie on it
    for step in after:
        if above == 1 and (step.opname.endswith("_SUBSCR") or step.argrepr == "[]"):
            return True
        if (above := above + dis.stack_effect(step.opcode, step.arg)) <= 0:
            break
    return (before.opname, after[0].opname) == ("LOAD_CONST", "CONTAINS_OP")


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
    """All names in the code, attributes too: that errs on the safe side, and is far quicker than reading bytecode."""
    nested = (mentioned_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*nested)


@functools.lru_cache(4096)
def global_names(code: types.CodeType, *operations: str) -> frozenset[str]:
    """The names that `code`, and the code nested in it, uses with these bytecode operations."""
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in operations)
    return own.union(*(global_names(inner, *operations) for inner in code.co_consts if type(inner) is types.CodeType))


class Comparing(enum.IntEnum):
    """How some code may tell an object from its copy. `x is None` and `n == 0` cannot."""

    NOT_AT_ALL = 0
    BY_EQUALITY = 1
    BY_IDENTITY = 2


@functools.lru_cache(4096)
def comparing_in(code: types.CodeType) -> Comparing:
    if code.co_filename == "<string>" and code.co_name.startswith("__"):  # a dataclass's own
        return Comparing.NOT_AT_ALL
    found = {comparing_in(inner) for inner in code.co_consts if type(inner) is types.CodeType}
    found.update(_COMPARERS[name] for name in _COMPARERS.keys() & code.co_names)
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        is_of_two_values = not before.opname.startswith(("LOAD_CONST", "LOAD_COMMON", "LOAD_SMALL"))
        if (step.opname == "IS_OP" and is_of_two_values) or (step.opname, step.argval) == ("LOAD_GLOBAL", "id"):
            return Comparing.BY_IDENTITY
        if is_of_two_values and (step.opname == "CONTAINS_OP" or (step.opname[:4], step.argval) in _EQUALITIES):
            found.add(Comparing.BY_EQUALITY)
    return max(found, default=Comparing.NOT_AT_ALL)


_EQUALITIES = ("COMP", "=="), ("COMP", "!=")
_COMPARERS = dict.fromkeys(("is_", "is_not"), Comparing.BY_IDENTITY)
_COMPARERS |= dict.fromkeys(("index", "remove", "discard", "set", "frozenset", "eq", "ne"), Comparing.BY_EQUALITY)


def strings_in(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        yield from strings_in(constant) if type(constant) is types.CodeType else _strings(constant)


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for inner in constant:
            yield from _strings(inner)
