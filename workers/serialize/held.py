"""Arguments that the function holds too, on the worker: each is exchanged for the function's own object.

`overlaps` finds them in the script. Stored jobs name `brought` and `Held`: keep them.
"""

import gc
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from workers.serialize import by_value, homes
from workers.serialize.homes import Home
from workers.serialize.pickling import ATOMS
from workers.serialize.places import Places

Tie = int | dict[Any, "Tie"]
"""How a value is tied: the number of the held object that it is, or the ties of its `members_of`."""
_MOST_WATCHED, _LARGEST_WATCHED = 256, 1 << 20
_CODE = types.FunctionType | types.ModuleType | type


class Held:
    """The arguments that a function holds too.

    This is in the same pickle as the function, so these are the very objects that the function has.
    """

    def __init__(self, objects: list[Any], in_modules: dict[Home, Any], ties: Mapping[int, Tie | None]) -> None:
        self.objects, self.ties = objects, ties
        self.in_modules = in_modules
        """The modules' values that hold any of them. They stand in for a worker's own while the function runs."""
        self.in_classes: dict[type, dict[str, Any]] = {}
        self._are_unchanged: Callable[[], bool] | None = None

    def tied(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An item's arguments, with the function's own objects in place of their copies."""
        ties, given = self.ties.get(index), list[Any]()
        if isinstance(ties, dict):
            args = tuple(self._tied(one, ties.get(at), given) for at, one in enumerate(args))
            kwargs = {name: self._tied(one, ties.get(name), given) for name, one in kwargs.items()}
        self._are_unchanged = _watched(given) if given else None
        return args, kwargs

    @property
    def is_spoilt(self) -> bool:
        """Whether the last item has changed its arguments, which the next must not see in the function's objects."""
        return self._are_unchanged is not None and not self._are_unchanged()

    def _tied(self, value: Any, tie: Tie | None, given: list[Any]) -> Any:
        if tie is None:
            return value
        if isinstance(tie, int):
            given.append(self.objects[tie])
            return given[-1]
        members = members_of(value)
        own = {step: self._tied(members[step], inner, given) for step, inner in tie.items()}
        if isinstance(value, tuple):
            return tuple.__new__(type(value), (members | own).values())
        keys = list(value) if isinstance(value, dict) else range(len(members))
        for step, one in own.items():
            object.__setattr__(value, step, one) if type(step) is str else value.__setitem__(keys[step], one)
        return value


class Bringing(NamedTuple):
    """A wrapper that is pickled in place of a function to bring its `Held`, and arrives as that function."""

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
    """A value's members by position, or its attributes by name. A copy has them under the same keys."""
    if isinstance(value, dict | list | tuple):
        return dict(enumerate(value.values() if isinstance(value, dict) else value))
    in_class = (one for base in type(value).__mro__ for one in vars(base).values())
    slots = (one.__name__ for one in in_class if type(one) is types.MemberDescriptorType)
    return {name: getattr(value, name, None) for name in slots} | dict(homes.members(value))


def _watched(given: list[Any]) -> Callable[[], bool]:
    """A test that these objects are unchanged.

    It watches only their nearest parts, as each may lead to all the function's data.
    """
    parts = {id(one): one for one in given}
    for one in (holders := list(parts.values())):
        if (room := _MOST_WATCHED - len(parts)) > 0:
            homes.members(one)  # an object shows other members once something has asked for its `__dict__`
            inner = itertools.islice(gc.get_referents(one), room)
            new = (part for part in inner if type(part) not in ATOMS and not issubclass(type(part), _CODE))
            holders += [parts.setdefault(id(part), part) for part in new if id(part) not in parts]
    arrays = [one for one in holders if type(one).__name__ in ("ndarray", "Tensor", "bytearray", "array")]
    places, contents = Places(holders), list(map(_contents_of, arrays))
    return lambda: places.are_unchanged() and list(map(_contents_of, arrays)) == contents


def _contents_of(array: Any) -> object:
    if hasattr(array, "_version"):  # PyTorch counts its changes
        return array._version
    return array.flat[: _LARGEST_WATCHED // 8].tobytes() if hasattr(array, "flat") else bytes(array[:_LARGEST_WATCHED])
