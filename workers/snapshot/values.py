"""One value of a module: pickling it, naming it by a digest, and standing in for it on a worker."""

import contextlib
import copy
import hashlib
import importlib
import io
import marshal
import operator
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from workers.protocol.parcel import INLINE_LIMIT, Parcel, Payload
from workers.serialize import annotations, buffers, by_value, generators, homes, pickling, sentinels, travelling
from workers.serialize.homes import Home, Identities
from workers.snapshot.manifest import number_of

# Pickling one value of a module: to send it, to notice that it has changed, and to name it by a digest.

_COMPARED_AT_ONCE = 4 << 20
"""How many bytes are compared in one step. Other threads get the GIL in between."""
_blank_generators: Identities[bytes] = Identities()


class TooLarge(Exception):
    pass


class Pickled(NamedTuple):
    data: bytes
    buffers: list[Any]
    """The large buffers. They point into the value itself, unless this is from `copied`."""
    refs: list[Any]
    code: list[Any]
    generators: list[Any]
    homes: tuple[Home, ...]

    def copied(self) -> "Pickled":
        return self._replace(buffers=list(map(bytes, self.buffers)))

    def equals(self, later: "Pickled") -> bool:
        """Whether this copy equals a later pickle.

        `startswith` compares as fast as memory allows, and `==` on a memoryview byte by byte.
        """
        return (
            (self.data, self.refs, list(map(len, self.buffers)))
            == (later.data, later.refs, list(map(len, later.buffers)))
            and list(map(id, self.generators)) == list(map(id, later.generators))
            and all(
                held.startswith(part[at : at + _COMPARED_AT_ONCE], at)
                for held, part in zip(self.buffers, later.buffers, strict=True)
                for at in range(0, len(part), _COMPARED_AT_ONCE)
            )
        )

    @property
    def payload(self) -> Payload:
        if len(self.data) <= INLINE_LIMIT and not self.buffers and not self.refs:
            return self.data
        return Parcel([memoryview(self.data), *(memoryview(one) for one in self.buffers)], self.refs)


def _equals_only_itself(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


class _Limited(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + len(data) > INLINE_LIMIT:
            raise TooLarge
        return super().write(data)


class _WithHomes(pickling.Pickler):
    """A pickler that names objects by their home if they have another, and sends a generator without its state."""

    def __init__(self, roots: Collection[int], homes_by_id: Mapping[int, Home], file: Any) -> None:
        super().__init__(file=file)
        self._roots, self._homes = roots, homes_by_id
        self.homes: dict[Home, None] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if id(obj) not in self._roots and (home := self._homes.get(id(obj))) and _equals_only_itself(kind):
            self.homes[home] = None
            return at_home, (home,)
        if generators.kind_of(kind) is not None and not generators.global_home(obj) and generators.behind(obj) is obj:
            self.generators.append(obj)
            return pickle.loads, (_blank_generators.get(obj) or _blank_generators.put(obj, _blank(obj)),)
        if kind is types.FunctionType and (id(obj) in self._roots or not by_value.importable(obj)):
            return self._reduce_function(obj)
        if kind is object and id(obj) in self._roots:  # its home still holds the worker's earlier one
            return sentinels.find, (object, {}, sentinels.token_of(obj), None)
        if (reduced := buffers.reduce_tensor_as_array(obj)) is not NotImplemented:
            return reduced
        return by_value.without_slot_names(obj, super().reducer_override(obj))

    def _reduce_function(self, f: types.FunctionType) -> Any:
        """Reduce a function. One that a module made keeps that module's globals, where a call's would bring copies."""
        self.code.append(f)
        module = f.__globals__.get("__name__")
        if module == "__main__" or homes.members(sys.modules.get(module or "")) is not f.__globals__:
            return by_value.mend(f, self._dynamic_function_reduce(f))
        names = f.__name__, f.__qualname__, f.__module__, f.__doc__
        return _empty_function, (f.__code__, module, names), dict(homes.members(f)), None, None, _fill_function


class _Digester(_WithHomes):
    """A pickler that makes a digest.

    It leaves out what differs between processes that hold equal values: the order of sets, which strings are one.
    """

    def __init__(self, root: object, homes_by_id: Mapping[int, Home]) -> None:
        self.hash = hashlib.sha256()
        super().__init__([id(root)], homes_by_id, types.SimpleNamespace(write=self.hash.update))
        self._strings: dict[Any, Any] = {}

    def persistent_id(self, obj: Any) -> Any:
        if (kind := type(obj)) is str or kind is bytes:
            return self._strings.setdefault(obj, obj)
        if (kind is set or kind is frozenset) and all(type(one) in (str, int, bytes, tuple) for one in obj):
            return [kind.__name__, *sorted(obj, key=ascii)]
        if kind is types.CodeType:  # later formats mark what happens to be held elsewhere too
            with contextlib.suppress(ValueError):
                return marshal.dumps(obj, 2)
        return None


def pickled(
    value: object, homes_by_id: Mapping[int, Home], *, only_if_small: bool = False, roots: Collection[int] = ()
) -> Pickled:
    """Pickle a module's value.

    `roots` are the ids of several values in it that are not to be named by their homes.

    Raises TooLarge, or whatever pickling raises.
    """
    pickler = _WithHomes(roots or [id(value)], homes_by_id, _Limited() if only_if_small else io.BytesIO())
    pickler.dump(value)
    if only_if_small and pickler.buffers:
        raise TooLarge
    travelling.outside_calls.update(pair for pair in pickler.files if pair[1] is not None)
    found = pickler.buffers, pickler.refs, pickler.code, pickler.generators, tuple(pickler.homes)
    return Pickled(pickler.file.getvalue(), *found)


def digest_of(value: object, homes_by_id: Mapping[int, Home]) -> tuple[int, list[Any]]:
    """A digest that is the same in every process for equal values, and the random generators in the value."""
    digester = _Digester(value, homes_by_id)
    digester.dump(value)
    for buffer in digester.buffers:
        digester.hash.update(buffer)
    digester.hash.update(ascii([[len(one) for one in digester.buffers], [ref.key for ref in digester.refs]]).encode())
    return number_of(digester.hash.digest()), digester.generators


@contextlib.contextmanager
def quietly() -> Any:
    """Hide Python's warnings about pickling things that the user never asked to have pickled. It leaves no trace."""
    outer, warnings.filters = warnings.filters, [("ignore", None, DeprecationWarning, None, 0), *warnings.filters]
    try:
        yield
    finally:
        warnings.filters = outer


find_home: Callable[[Home], Any] = homes.find
"""The function that finds the object at a home. A worker's follower replaces it, so that this is up to date."""


def at_home(home: Home) -> Any:
    return find_home(home)


def _blank(generator: Any) -> bytes:
    generators.seed(blank := copy.deepcopy(generator), 0)
    annotations.Pickler(file := io.BytesIO(), pickling.PROTOCOL).dump(blank)
    return file.getvalue()


def _empty_function(code: types.CodeType, module: str, names: tuple[Any, ...]) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    f = types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)
    f.__name__, f.__qualname__, f.__module__, f.__doc__ = names
    return f


def _fill_function(f: types.FunctionType, parts: dict[str, Any]) -> None:
    for name, part in parts.items():
        homes.FunctionParts(f)[name] = part


# What a worker puts in place of a value that it does not have. Any use gets the value, or raises and names it.

_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        one.__name__: one for one in (len, iter, next, reversed, bool, int, float, complex, bytes, str, repr, hash, abs)
    },
    **{name: getattr(operator, f"__{name}__") for name in f"{_BINARY} lt le eq ne gt ge neg pos invert index".split()},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains", "call")},
    **{f"i{name}": getattr(operator, f"i{name}") for name in _BINARY.split()},
    "format": format,
    "getattribute": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "buffer": lambda value, _: memoryview(value),
}


class StandIn:
    __slots__ = ("obtain",)

    def __init__(self, obtain: Callable[[], Any]) -> None:
        object.__setattr__(self, "obtain", obtain)


def without_stand_in(value: Any) -> Any:
    return object.__getattribute__(value, "obtain")() if type(value) is StandIn else value


def _forward(name: str, operation: Callable[..., Any]) -> None:
    setattr(StandIn, f"__{name}__", lambda self, /, *args, **kwargs: operation(without_stand_in(self), *args, **kwargs))


for _name, _operation in _OPERATIONS.items():
    _forward(_name, _operation)
for _name in [*(f"r{one}" for one in _BINARY.split()), "enter", "exit", "fspath"]:
    _forward(_name, lambda value, *args, name=f"__{_name}__": getattr(value, name)(*args))
