"""Results that have no evidence, but the digests of the release that stored them. They hold while those match."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workers.evidence import catalogue
from workers.serialize.by_value import importable
from workers.store import values
from workers.store.former import keys, layouts, uses
from workers.store.keys import function_name
from workers.store.reuse import CurrentWork, Former


class FormerJournal(Former):
    """Compares today's work with a former journal.

    Its items are known by keys, and each file begins with the digests of its function.
    """

    def __init__(self, work: CurrentWork) -> None:
        self._work, self._f = work, work.uses.f
        self._now = keys.fingerprint(self._f), uses.bound_arguments(self._f), uses.uses_of(self._f)

    def keys_of(self, indices: Sequence[int], items: Sequence[Any]) -> list[bytes]:
        return list(map(keys.key_of, self._work.naming.names_of(indices, items)))

    def is_of_this_work(self, then: Mapping[str, Any]) -> bool:
        return (then["function"], then.get("bound", self._now[1])) == (function_name(self._f), self._now[1])

    def changes(self, then: Mapping[str, Any]) -> list[str]:
        return _changes(then, then["fingerprint"] == self._now[0], self._now[2])


class FormerGrid(Former):
    """Compares today's work with a former named map or job.

    Its items are known only all together. A longer grid that begins with them fits too.
    """

    def __init__(
        self, f: Callable[..., Any], kind: str, seed: int | None, arguments: Callable[[int], list[Any]]
    ) -> None:
        """`arguments(n)` gives the arguments of the first n items, each with its keywords."""
        self._f, self._kind, self._seed, self._arguments = f, kind, seed, functools.lru_cache(1)(arguments)

    def keys_of(self, indices: Sequence[int], items: Sequence[Any]) -> list[bytes]:
        return list(map(layouts.key_of_position, indices))

    def is_of_this_work(self, then: Mapping[str, Any]) -> bool:
        is_same_function = then["function"] in (name := function_name(self._f), name.rpartition("<locals>.")[2])
        return is_same_function and then["items"] == digest_of_arguments(
            self._kind, self._seed, self._arguments(then["total"])
        )

    def changes(self, then: Mapping[str, Any]) -> list[str]:
        in_items = _code_in(self._arguments(then["total"]))
        passed = [code for code in in_items if not importable(code)]
        own, *others = (keys.fingerprint(code, with_data=True) for code in (self._f, *passed))
        fingerprint = (keys.key_of((own, set(others))) if others else own).hex()
        return _changes(then, then["fingerprint"] == fingerprint, uses.uses_of(self._f, in_items))


def digest_of_arguments(kind: str, seed: int | None, items: Sequence[Any]) -> str:
    try:
        return keys.key_of((kind, seed, list(items))).hex()
    except Exception:  # too deep, or of a type that only cloudpickle knows
        return hashlib.sha256(values.dumps((kind, seed, items))).hexdigest()


def _changes(then: Mapping[str, Any], has_same_fingerprint: bool, now: Mapping[str, str]) -> list[str]:
    if then["python"] != values.PYTHON:
        return [catalogue.PYTHON]
    return uses.changed(then.get("uses", {}), now) or [then["function"]] * (not has_same_fingerprint)


def _code_in(items: Sequence[Any]) -> list[Any]:
    try:
        return keys.code_within(list(items))
    except Exception:  # then the digest of the arguments is that of their pickle, which holds the code
        return []
