"""Arguments that the function holds too, as in `pmap(force, BODIES)` where `force` skips `other is body`.

A function and its arguments are pickled apart, so such an argument would arrive as another object. Where the code
could tell, they must be pickled together. That costs a pickle of the function for each call or batch.
"""

import dis
import functools
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from workers.serialize import functions
from workers.serialize.homes import is_a_library
from workers.serialize.pickling import ATOMS

_LOCAL = ("LOAD_FAST", "LOAD_DEREF")
_MOST_REMEMBERED = 512
_by_code: dict[frozenset[Any], set[str]] = {}


class Overlaps:
    def __init__(self, f: object, code: Mapping[Any, Any]) -> None:
        """`code` is `Streams.code`."""
        self._f = f
        if (comparisons := _by_code.get(key := frozenset(code))) is None:
            if len(_by_code) >= _MOST_REMEMBERED:
                _by_code.clear()
            own = (one.__code__ for one in code.values() if _is_the_scripts(one))
            comparisons = _by_code[key] = set(itertools.chain.from_iterable(map(_comparisons, own)))
        self._comparisons = comparisons

    def among(self, arguments: Iterable[Any]) -> bool:
        if not self._comparisons:
            return False
        arguments = list(arguments)
        kinds = set(filter(self._could_be_told_apart, set(map(type, arguments)) - ATOMS))
        candidates = itertools.compress(arguments, map(kinds.__contains__, map(type, arguments)))
        return bool(kinds) and any(map(self._held.__contains__, map(id, candidates)))

    def _could_be_told_apart(self, kind: Any) -> bool:
        if kind not in (list, dict, set) and is_a_library(kind.__module__):
            return False
        return "is" in self._comparisons or kind.__eq__ is object.__eq__

    @functools.cached_property
    def _held(self) -> Any:
        return functions.objects_in(self._f)


def _is_the_scripts(code: object) -> bool:
    return type(code) is types.FunctionType and code.__globals__.get("__name__") == "__main__"


def _comparisons(code: types.CodeType) -> Iterable[str]:
    """`x is None` and `n == 0` cannot tell an object from its copy."""
    if code.co_filename == "<string>" and code.co_name.startswith("__"):  # a dataclass's own
        return
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "CONTAINS_OP" or (before.opname.startswith(_LOCAL) and step.argval in ("==", "!=")):
            yield "=="
        elif step.opname == "IS_OP" and not before.opname.startswith(("LOAD_CONST", "LOAD_COMMON")):
            yield "is"
    for inner in code.co_consts:
        yield from _comparisons(inner) if type(inner) is types.CodeType else ()
