"""Arguments that the function holds too, on the worker: each is exchanged for the function's own object.

`overlaps` finds them in the script. Stored jobs name `brought` and `Held`: keep them.
"""

import gc
import itertools
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from workers.serialize import by_value, homes
from workers.serialize.clones import Frozen
from workers.serialize.homes import Home
from workers.serialize.pickling import ATOMS
from workers.serialize.places import Places
from workers.signal_handlers import reraise_if_from_handler

Tie = int | dict[Any, "Tie"]
"""How a value is tied: the number of the held object that it is, or the ties of its `members_of`."""
_MOST_WATCHED, _LONGEST_WATCHED, _LARGEST_WATCHED = 64, 10_000, 1 << 20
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
        self._earlier: _Earlier | None = None

    def tied(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An item's arguments, with the function's own objects in place of their copies."""
        ties, given = self.ties.get(index), list[Any]()
        if isinstance(ties, dict):
            args = tuple(self._tied(one, ties.get(at), given) for at, one in enumerate(args))
            kwargs = {name: self._tied(one, ties.get(name), given) for name, one in kwargs.items()}
        self._earlier = _Earlier(given) if given else None
        return args, kwargs

    def undo(self, values: list[Any]) -> bool:
        """Undo what the last item has done to the function's objects. False if only loading it again can.

        That item's result is the last of `values`, and is replaced by a copy that keeps the changes.
        """
        if (earlier := self._earlier) is None or earlier.still_holds():
            self._earlier = None
            return True
        try:
            result = Frozen(values[-1], keeps_generators=True)
            if earlier.may_be_reached_by(result.shared):
                return False
            values[-1] = result.copy()
        except Exception as error:
            reraise_if_from_handler(error)
            return False
        earlier.restore()
        self._earlier = None if earlier.still_holds() else earlier
        return self._earlier is None

    @property
    def may_be_changed(self) -> bool:
        """Whether an item has had the function's objects since the last `undo` that succeeded."""
        return self._earlier is not None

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


class _Earlier:
    """Some objects as they were before an item ran. Only their nearest parts, as each may lead to all the rest."""

    def __init__(self, given: list[Any]) -> None:
        self._parts = parts = {id(one): one for one in given}
        for one in (holders := list(parts.values())):
            if (room := _MOST_WATCHED - len(parts)) > 0 and not _is_long(one):
                # An object shows other members once something has asked for its `__dict__`.
                inner = itertools.islice([homes.members(one) or None, *gc.get_referents(one)], room)
                new = (part for part in inner if type(part) not in ATOMS and not issubclass(type(part), _CODE))
                holders += [parts.setdefault(id(part), part) for part in new if id(part) not in parts]
        holders = [one for one in holders if not _is_long(one)]
        self._arrays = [one for one in holders if type(one).__name__ in ("ndarray", "Tensor", "bytearray", "array")]
        self._places, self._contents = Places(holders), list(map(_contents_of, self._arrays))
        self._copies = [(one, one.copy()) for one in holders if type(one) in (list, dict) or _is_small_array(one)]

    def still_holds(self) -> bool:
        return self._places.are_unchanged() and list(map(_contents_of, self._arrays)) == self._contents

    def may_be_reached_by(self, shared: list[Any]) -> bool:
        """Whether a copy that shares these could still see one of the objects, as through a closure."""
        return any(id(one) in self._parts or getattr(one, "__closure__", None) for one in shared)

    def restore(self) -> None:
        for one, earlier in self._copies:
            if type(one) is dict:
                one.clear()
                one.update(earlier)
            elif type(one) is list:
                one[:] = earlier
            elif one.flags.writeable and one.shape == earlier.shape:
                one[...] = earlier


def _is_long(value: Any) -> bool:
    return type(value) in (list, dict, set, tuple) and len(value) > _LONGEST_WATCHED


def _is_small_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and value.nbytes <= _LARGEST_WATCHED


def _contents_of(array: Any) -> object:
    if hasattr(array, "_version"):  # PyTorch counts its changes
        return array._version
    return array.flat[: _LARGEST_WATCHED // 8].tobytes() if hasattr(array, "flat") else bytes(array[:_LARGEST_WATCHED])
