"""The driver's warning filters on a worker. They name their categories, so that no library is imported for them."""

import sys
import warnings
from typing import Any

from workers.shipping.hooks import is_importing

Entry = tuple[str, Any, tuple[str, str], Any, int]
"""As in `warnings.filters`, with the module and name of the category."""

_installed: list[Entry] | None = None
_arranged: list[Any] = []
"""With those of the worker's own code."""
_seen: tuple[int, object] = (0, None)
version = 0
"""Of the driver's filters. Whenever that changes, Python forgets which warnings it has shown."""


class _ByName(type):
    """A category that stands for another of this name, which need not be loaded."""

    spares_imports = False

    def __subclasscheck__(cls, other: type) -> bool:
        return name_of(cls) in map(name_of, other.__mro__) and not (
            cls.spares_imports and is_importing(sys._getframe())
        )


def name_of(category: type) -> tuple[str, str]:
    return category.__module__, category.__qualname__


def read(_: Any = None) -> dict[str, Any]:
    global _seen
    if warnings.filters is not _seen[1]:  # `catch_warnings` makes a new list, and with it a new start
        _seen = _seen[0] + 1, warnings.filters
    return {"": (_seen[0], [_portable(entry) for entry in warnings.filters])}


def write(_: Any, key: str, value: tuple[int, list[Entry]]) -> None:
    """Filters that the worker's own code added stay, behind those that the driver has added since."""
    global _installed, version
    if _installed is None:
        _installed = [] if sys.warnoptions else [entry for entry in read()[""][1] if entry[2][0] == "builtins"][-5:]
    entries, earlier = value[1], _installed
    fresh = next((at for at, entry in enumerate(entries) if entry in earlier), len(entries))
    own = [entry for entry in warnings.filters if _portable(entry) not in (*earlier, *entries)]
    _installed, version = entries, value[0]
    _arrange([*map(_usable, entries[:fresh]), *own, *map(_usable, entries[fresh:])])


def restore_order() -> None:
    """An import puts its filters first. In the driver that happened before the script added its own."""
    if _installed is not None and warnings.filters != _arranged:
        known = list(map(_portable, _arranged))
        _arrange([*(entry for entry in warnings.filters if _portable(entry) not in known), *_arranged])


def action_for(text: str, category: type, module: str, line: int) -> str:
    for action, pattern, kind, modules, at in warnings.filters:
        in_module = modules is None or (modules == module if isinstance(modules, str) else modules.match(module))
        if (pattern is None or pattern.match(text)) and issubclass(category, kind) and in_module and at in (0, line):
            return action
    return "default"


def _arrange(entries: list[Any]) -> None:
    global _arranged
    warnings.resetwarnings()  # which also makes Python forget what it has shown
    warnings.filters.extend(entries)  # type: ignore[attr-defined]
    _arranged = entries


def _portable(entry: Any) -> Entry:
    return entry[0], entry[1], name_of(entry[2]), entry[3], entry[4]


def _usable(entry: Entry) -> Any:
    """The driver had imported its libraries before it turned warnings into errors, and the worker may not have."""
    (module, name), spares_imports = entry[2], entry[0] == "error"
    category = getattr(sys.modules["builtins"], name, None) if module == "builtins" and not spares_imports else None
    members = {"__module__": module, "__qualname__": name, "spares_imports": spares_imports}
    return *entry[:2], category or _ByName(name, (Warning,), members), *entry[3:]
