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

from workers.errors import PayloadError
from workers.serialize import functions
from workers.serialize.homes import is_a_library
from workers.serialize.pickling import ATOMS, ids_in
from workers.serialize.survey import Survey

_LOCAL = ("LOAD_FAST", "LOAD_DEREF")
_CHANGED = "the function holds it too, and has changed since the map was made. Use pmap, or pass indices"
_MOST_REMEMBERED = 512
_by_code: dict[frozenset[Any], set[str]] = {}


class Overlaps:
    def __init__(self, f: object, code: Mapping[Any, Any], *, is_lazy: bool = False) -> None:
        """`code` is `Streams.code`. If the work `is_lazy`, the script may change `f` before its arguments come."""
        self._f = f
        if (comparisons := _by_code.get(key := frozenset(code))) is None:
            if len(_by_code) >= _MOST_REMEMBERED:
                _by_code.clear()
            own = (one.__code__ for one in code.values() if _is_the_scripts(one))
            comparisons = _by_code[key] = set(itertools.chain.from_iterable(map(_comparisons, own)))
        self._survey = Survey.of(f, may_be_large=True) if is_lazy and comparisons else None
        self._comparisons = set() if is_lazy and self._survey is None else comparisons

    def among(self, arguments: Iterable[Any]) -> bool:
        if not self._comparisons:
            return False
        arguments = list(arguments)
        kinds = set(filter(self._could_be_told_apart, set(map(type, arguments)) - ATOMS))
        candidates = itertools.compress(arguments, map(kinds.__contains__, map(type, arguments)))
        if not kinds:
            return False
        # A survey takes a tuple's copy to be as good as the tuple.
        held = self._all_held if any(issubclass(kind, tuple) for kind in kinds) else self._held
        found = any(map(held.__contains__, map(id, candidates)))
        if found and self._survey is not None and not self._survey.holds():
            raise PayloadError(_CHANGED)
        return found

    def _could_be_told_apart(self, kind: Any) -> bool:
        if kind not in (list, dict, set) and is_a_library(kind.__module__):
            return False
        return "is" in self._comparisons or kind.__eq__ is object.__eq__

    @functools.cached_property
    def _held(self) -> Any:
        return functions.objects_in(self._f)

    @functools.cached_property
    def _all_held(self) -> set[int]:
        return ids_in(self._f)


def _is_the_scripts(code: object) -> bool:
    return type(code) is types.FunctionType and code.__globals__.get("__name__") == "__main__"


def _comparisons(code: types.CodeType) -> Iterable[str]:
    """`x is None` and `n == 0` cannot tell an object from its copy."""
    if code.co_filename == "<string>" and code.co_name.startswith("__"):  # a dataclass's own
        return
    yield from (kind for name, kind in (("id", "is"), ("index", "==")) if name in code.co_names)
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "CONTAINS_OP" or (before.opname.startswith(_LOCAL) and step.argval in ("==", "!=")):
            yield "=="
        elif step.opname == "IS_OP" and not before.opname.startswith(("LOAD_CONST", "LOAD_COMMON")):
            yield "is"
    for inner in code.co_consts:
        yield from _comparisons(inner) if type(inner) is types.CodeType else ()
