"""Arguments that the function holds too, as in `pmap(force, BODIES)` where `force` skips `other is body`.

A function and its arguments are pickled apart, so such an argument would arrive as another object. Where the code
could tell, they must be pickled together. That costs a pickle of the function for each call or batch.
"""

import dis
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

from workers.serialize import functions
from workers.serialize.homes import is_a_library
from workers.serialize.pickling import ATOMS

_LOCAL = ("LOAD_FAST", "LOAD_DEREF")


class Overlaps:
    def __init__(self, f: object, code: Iterable[Any]) -> None:
        """`code` has the keys of `Streams.code`."""
        self._f = f
        self._comparisons = _comparisons_in(frozenset(code))

    def among(self, arguments: Iterable[Any]) -> bool:
        if not self._comparisons:
            return False
        arguments = list(arguments)
        kinds = set(filter(self._could_be_told_apart, set(map(type, arguments)) - ATOMS))
        return bool(kinds) and any(id(one) in self._held for one in arguments if type(one) in kinds)

    def _could_be_told_apart(self, kind: Any) -> bool:
        if kind not in (list, dict, set) and is_a_library(kind.__module__):
            return False
        return "is" in self._comparisons or kind.__eq__ is object.__eq__

    @functools.cached_property
    def _held(self) -> Any:
        return functions.objects_in(self._f)


@functools.lru_cache(512)
def _comparisons_in(code: frozenset[Any]) -> frozenset[str]:
    return frozenset(found for one in code if type(one) is types.CodeType for found in _comparisons(one))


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
