"""A cached function of the script keeps its cache on a worker, until the function or what it uses changes."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from workers.serialize import by_value

CachedFunction: Any = type(functools.cache(len))


class Version(NamedTuple):
    identity: int
    """The id of the sender's object: two of the same code have a cache each."""
    digest: bytes
    """The digest of the function's pickle, which holds all that it uses."""
    names: frozenset[str]
    """The names that its code and that of its helpers mention, and the modules that it uses."""
    clearings: int


kept: dict[str, tuple[Version, Any]] = {}
"""The cached functions on this worker, by qualified name, so that a new definition frees the old one's values."""


class _CountedClear:
    """Stands in for a function's `cache_clear`, so that workers hear of it."""

    def __init__(self, function: Any) -> None:
        self._function, self.count = function, 0

    def __call__(self) -> None:
        self.count += 1
        CachedFunction.cache_clear(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._function, "cache_clear")


def clearings_of(function: Any) -> _CountedClear:
    counted = vars(function).setdefault("cache_clear", _CountedClear(function))
    return counted if type(counted) is _CountedClear else _CountedClear(function)


def cached(function: Callable[..., Any], parameters: dict[str, Any], name: str, version: Version | None) -> Any:
    """Load a cached function, reusing a worker's own while the version is the same. Stored jobs name this: keep it."""
    if version is None or by_value.loading.namespace is None:
        return functools.lru_cache(**parameters)(function)
    if name not in kept or kept[name][0] != version:
        kept[name] = version, functools.lru_cache(**parameters)(function)
    return kept[name][1]


def forget_users_of(names: Collection[str]) -> None:
    """Clear the caches of the functions that use these globals or modules, which have changed on the worker."""
    for version, function in list(kept.values()):
        if not version.names.isdisjoint(names):
            function.cache_clear()
