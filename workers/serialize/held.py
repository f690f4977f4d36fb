"""Arguments that the function holds too, on the worker: each is exchanged for the function's own object.

`overlaps` finds them in the script. Stored jobs name `brought` and `Held`: keep them.
"""

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from workers.serialize import by_value, homes
from workers.serialize.clones import Frozen
from workers.serialize.homes import Home

Tie = int | dict[Any, "Tie"]
"""For a value: the number of the held object that it is, or the ties of its `members_of`."""
_LARGEST_RESTORED = 256 << 10


class Held:
    """It is in the same pickle as the function, so these are the very objects that the function has."""

    def __init__(self, objects: list[Any], in_modules: dict[Home, Any], ties: Mapping[int, Tie]) -> None:
        self.objects, self.ties = objects, ties
        self.in_modules = in_modules
        """The modules' values that hold any of them. They stand in for a worker's own while the function runs."""
        self.in_classes: dict[type, dict[str, Any]] = {}
        self._too_large: set[int] = set()

    def call(self, index: int, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An item may change its argument, as it may any copy. Later ones must not see that in the function's."""
        ties, given = self.ties.get(index), dict[int, Any]()
        if not isinstance(ties, dict):
            return f(*args, **kwargs)
        args = tuple(self._tied(one, ties.get(at), given) for at, one in enumerate(args))
        kwargs = {name: self._tied(one, ties.get(name), given) for name, one in kwargs.items()}
        before = list(self._frozen(given))
        try:
            value = f(*args, **kwargs)
            is_changed = not all(frozen.is_still(one) for one, frozen in before)
            return Frozen(value, keeps_generators=True).copy() if is_changed else value
        finally:
            for one, frozen in before:
                if not frozen.is_still(one):
                    _refill(one, frozen.copy())

    def _tied(self, value: Any, tie: Tie | None, given: dict[int, Any]) -> Any:
        if tie is None:
            return value
        if isinstance(tie, int):
            return given.setdefault(tie, self.objects[tie])
        members = members_of(value)
        own = {step: self._tied(members[step], inner, given) for step, inner in tie.items()}
        if isinstance(value, tuple):
            return tuple.__new__(type(value), (members | own).values())
        keys = list(value) if isinstance(value, dict) else range(len(members))
        for step, one in own.items():
            object.__setattr__(value, step, one) if type(step) is str else value.__setitem__(keys[step], one)
        return value

    def _frozen(self, given: dict[int, Any]) -> Iterator[tuple[Any, Frozen]]:
        for number in given.keys() - self._too_large:
            with contextlib.suppress(Exception):  # an earlier item may have left anything in it
                frozen = Frozen(given[number], keeps_generators=True, is_shallow=True)
                if frozen.size > _LARGEST_RESTORED:
                    self._too_large.add(number)
                else:
                    yield given[number], frozen


class Bringing(NamedTuple):
    """Pickled in place of a function, and arrives as that."""

    code: Any
    held: Held

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return brought, (self.code, self.held)


def brought(code: Any, held: Held) -> Any:
    (loaded := by_value.loading.loaded).held = held
    # An argument's pickle may bring these classes again, with other copies of their data.
    held.in_classes = {
        cls: {name: one for name, one in vars(cls).items() if name[:2] != "__" and not hasattr(type(one), "__get__")}
        for cls in loaded.classes
    }
    return code


def members_of(value: Any) -> dict[Any, Any]:
    """By position, and attributes by name. A copy has them under the same."""
    inside: Iterable[Any] = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    )
    if isinstance(value, dict | list | tuple):
        return dict(enumerate(inside))
    slots = (
        one for base in type(value).__mro__ for one in vars(base).values() if type(one) is types.MemberDescriptorType
    )
    return {one.__name__: getattr(value, one.__name__, None) for one in slots} | dict(homes.members(value))


def _refill(target: Any, earlier: Any) -> None:
    if type(target) in (dict, set):
        target.clear()
        target.update(earlier)
    elif type(target) is list or type(target).__name__ == "ndarray":
        target[... if type(target) is not list else slice(None)] = earlier
    elif not isinstance(target, dict | list | tuple):
        getattr(target, "__dict__", {}).clear()
        for name, one in members_of(earlier).items():
            object.__setattr__(target, name, one)
