"""What stored results depend on besides their items, as a digest for each name, so that a change can be named."""

import contextlib
import re
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from workers.serialize import generators
from workers.shipping import project
from workers.shipping.sources import sources
from workers.store.former import keys
from workers.store.former.reach import imported_inside, reach
from workers.store.uses import unbound

Digests = dict[str, str]


def uses_of(f: Callable[..., Any], others: Iterable[Any] = ()) -> Digests:
    """The code and data that `f` reaches by name, in the script and the project. `others` are further starts."""
    found: defaultdict[str, set[bytes]] = defaultdict(set)
    for use in reach([f, *others]):
        if type(use.value) is types.FunctionType and use.name == use.value.__qualname__:
            found[use.label].add(keys.of_own_code(use.value))
            for module, code in _modules(imported_inside(use.value)):
                found[module].add(keys.key_of(code))
        elif use.name != "__file__" and generators.behind(use.value) is None:
            found[use.label].add(keys.of_data(use.value))
    return {label: keys.key_of(digests).hex() for label, digests in found.items()}


def bound_arguments(f: Any) -> Digests:
    return {name: keys.of_data(value, with_code=True).hex() for name, value in unbound(f)[1].items()}


def changed(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A name that only one of them has shows as a change in the function that uses it."""
    return sorted(name for name in earlier.keys() & now.keys() if earlier[name] != now[name])


def _modules(names: Iterable[str]) -> Iterator[tuple[str, types.CodeType]]:
    """The project's modules among these, and those that they import. Whole, as the driver may never load them."""
    waiting, seen = list(names), set()
    while waiting:
        if (name := waiting.pop()) in seen or not re.fullmatch(r"\w+(\.\w+)*", name):
            continue
        seen.add(name)
        location = project.locate(name)
        if location is None or not location.in_project or name.partition(".")[0] in project.LIBRARY:
            continue
        if (source := sources.text(location)) is not None:
            with contextlib.suppress(SyntaxError, ValueError):
                code = compile(source, name, "exec", dont_inherit=True, optimize=2)
                yield name, code
                package = name if location.folders is not None else name.rpartition(".")[0]
                waiting += imported_inside(types.FunctionType(code, {"__package__": package}))
