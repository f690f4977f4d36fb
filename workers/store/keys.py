"""Digests of values that are the same in every process. An item's key is the digest of its arguments.

A pickle will not do: it depends on the order of sets, on which equal objects are identical, and on memory layout.
Stores hold these digests, so the encoding of a type must never change.
"""

import copy
import copyreg
import enum
import functools
import hashlib
import itertools
import marshal
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from workers.errors import WorkersError
from workers.evidence import bytecode
from workers.serialize import generators, homes, pickling, travelling
from workers.serialize.buffers import window_of
from workers.serialize.by_value import closure_of
from workers.serialize.caches import CachedFunction
from workers.serialize.homes import cached_by_type
from workers.serialize.pickling import ATOMS
from workers.signal_handlers import reraise_if_from_handler
from workers.snapshot import project
from workers.store import values

# Tensors and data frames by their contents. The pickles of equal ones differ with how they lie in memory.


def _parts_of_frame(value: Any) -> tuple[Any, ...] | None:
    """The contents of a tensor or data frame, as arrays and plain values. None for any other type."""
    kind = type(value)
    take_apart = _LIBRARIES.get(str(kind.__module__).partition(".")[0])
    return take_apart(value, {base.__name__ for base in kind.__mro__}) if take_apart else None


def _torch(tensor: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    if "Tensor" not in kinds or tensor.is_meta:
        return None
    import torch

    about = str(tensor.dtype), str(tensor.layout), tuple(tensor.shape), tensor.requires_grad
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return about, tensor.indices(), tensor.values()
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).resolve_conj().resolve_neg()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return about, flat.view(torch.uint8).numpy()


def _pandas(value: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    if "DataFrame" in kinds:
        return value.columns, value.index, value.attrs, [_column(column) for _, column in value.items()]
    if "Series" in kinds:
        return value.name, value.index, value.attrs, _column(value)
    if "MultiIndex" in kinds:
        return tuple(value.get_level_values(level) for level in range(value.nlevels))
    if "RangeIndex" in kinds:
        return value.name, range(value.start, value.stop, value.step)
    return (value.name, getattr(value, "freqstr", None), _column(value)) if "Index" in kinds else None


def _column(column: Any) -> tuple[Any, ...]:
    dtype = column.dtype
    if type(dtype).__module__.startswith("numpy"):
        return (column.to_numpy(),)
    if dtype.name == "category":
        return dtype.categories, dtype.ordered, column.array.codes
    return repr(dtype), column.array.asi8 if hasattr(column.array, "asi8") else column.tolist()


def _pyarrow(value: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    import pyarrow

    if kinds & {"Table", "RecordBatch"}:
        return value.column_names, value.schema.metadata, value.columns
    if not kinds & {"Array", "ChunkedArray"}:
        return None
    kind, types = value.type, pyarrow.types
    if types.is_temporal(kind) and kind.bit_width == 64:  # Python's own times lack nanoseconds
        value = value.cast(pyarrow.int64())
    is_numeric = (types.is_integer(value.type) or types.is_floating(value.type)) and not value.null_count
    return str(kind), value.to_numpy() if is_numeric else value.to_pylist()


def _polars(value: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    if "DataFrame" in kinds:
        return tuple(value.get_columns())
    if "Series" not in kinds:
        return None
    return value.name, str(value.dtype), (value.to_physical() if value.dtype.is_temporal() else value).to_list()


_LIBRARIES = {"torch": _torch, "pandas": _pandas, "pyarrow": _pyarrow, "polars": _polars}


# The digests

SIZE = 16
_STABLE_MARSHAL = 2
"""The version of marshal to use. Later versions note which objects are identical."""
_OPTIONS = (*ATOMS, tuple, types.FunctionType)
_MOST_STRINGS = 200

SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"N",
    type(...): lambda _: b"E",
    bool: lambda value: b"T" if value else b"F",
    int: lambda value: b"i%x;" % value,
    float: lambda value: b"f%s;" % value.hex().encode(),
    complex: lambda value: b"c%s,%s;" % (value.real.hex().encode(), value.imag.hex().encode()),
    str: lambda value: tagged(b"s", value.encode("utf-8", "surrogatepass")),
    bytes: lambda value: tagged(b"b", value),
    bytearray: lambda value: tagged(b"B", value),
}


def hashed(data: Any) -> bytes:
    return hashlib.blake2b(data, digest_size=SIZE).digest()


def tagged(tag: bytes, data: bytes) -> bytes:
    return b"%s%d:%s" % (tag, len(data), data if len(data) <= 64 else hashed(data))


def digest_of(value: object) -> bytes:
    """The digest of any value. It never raises. Named functions and classes count by their names."""
    return Digester(is_tolerant=True).digest(value)


def of_plain_tuples(tuples: Iterable[tuple[Any, ...]]) -> list[bytes]:
    """`digest_of` each tuple, a few times quicker. They must hold nothing but None, numbers, text and bytes."""
    encoded = map(marshal.dumps, tuples, itertools.repeat(_STABLE_MARSHAL))
    return [data.ljust(SIZE) if len(data) <= SIZE else hashed(data) for data in encoded]


def function_name(f: Any) -> str:
    while isinstance(f, functools.partial):
        f = f.func
    return str(getattr(f, "__qualname__", type(f).__qualname__))


def is_named(f: types.FunctionType) -> bool:
    """Whether a function's module and name tell it from all others. A lambda's and an inner function's do not."""
    return "<" not in f.__code__.co_qualname


def is_users(f: types.FunctionType) -> bool:
    return project.is_users(f.__globals__.get("__name__", "__main__"))


def state_of(generator: Any) -> str:
    """A digest of a random generator's state.

    Sending a freshly seeded one changes how it is written down, but no number to come.
    """
    if type(generator).__name__ in ("Random", "RandomState"):
        generators.was_just_seeded(generator := copy.deepcopy(generator))
    return generators.fingerprint(generators.state_of(generator))


def contents_of_array(numpy: Any, array: Any, hash_bytes: Callable[[Any], bytes]) -> object:
    dtype = array.dtype
    if dtype.names:  # the padding between fields, like that in a long double, holds anything
        return [(name, array[name]) for name in dtype.names]
    if dtype.char in "gG":
        return [str(number) for number in array.flat]
    if dtype.hasobject or dtype.kind in "SU":  # the width of text is that of the longest in the whole grid
        return array.tolist()
    return dtype.str, hash_bytes(numpy.ascontiguousarray(array).reshape(-1).view("u1"))


def attributes_of(value: object) -> dict[str, Any]:
    """An object's attributes, without cached properties, which appear only once they have been asked for."""
    return {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


class Naming(NamedTuple):
    """How a map's items get their keys."""

    star: bool
    """Whether an item is a tuple of arguments."""
    seed: int | None = None
    key: Callable[..., Any] | None = None
    folder: Callable[[int, Sequence[Any]], str] | None = None
    """The function that names an item's folder."""
    counts_position: bool = False

    def names_of(self, indices: Sequence[int], items: Sequence[Any]) -> Iterable[Any]:
        arguments = items if self.star else zip(items)
        names: Iterable[Any] = arguments if self.key is None else itertools.starmap(self.key, arguments)
        if self.folder is not None or self.counts_position or (self.key is not None and travelling.is_in_use()):
            names = map(self._with_files, names, indices, items if self.star else zip(items))
        return names if self.seed is None else zip(names, itertools.repeat(self.seed), indices)

    def _with_files(self, name: Any, index: int, args: Sequence[Any]) -> Any:
        files = [file.identity() for file in pickling.files_in(args)] if self.key else []
        more = self.folder and self.folder(index, args), index if self.counts_position else None, files or None
        return name if more == (None, None, None) else (name, more)

    def keys_of(self, indices: Sequence[int], items: Sequence[Any], digester: "Digester") -> list[bytes]:
        """The keys of these items. Raises WorkersError for an item that cannot be named."""
        kinds, found = set(map(type, itertools.chain.from_iterable(items) if self.star else items)), []
        if self.key is None and self.seed is None and kinds <= ATOMS and not (self.folder or self.counts_position):
            return of_plain_tuples(self.names_of(indices, items))
        for index, name in zip(indices, self.names_of(indices, items), strict=True):
            try:
                found.append(digester.digest(name))
            except Exception as error:
                reraise_if_from_handler(error)
                if isinstance(error, travelling.CannotTravel):
                    raise
                raise WorkersError(
                    f"Item {index} cannot be named in the store ({type(error).__name__}: {error}). Pass key=, a"
                    " function that takes an item's arguments and returns something simple that identifies it."
                ) from error
        if self.key is not None:  # their methods still count
            digester.digest(kinds)
        return found


class Digester:
    """Digests values, and notes the code, text and random generators that it meets in them."""

    def __init__(self, *, is_tolerant: bool = False) -> None:
        """Unless it `is_tolerant`, the digester raises whatever pickling would."""
        self._is_tolerant = is_tolerant
        self._within: dict[int, int] = {}
        self._known: dict[int, tuple[object, bytes]] = {}
        self._has_cycle = self._is_cached = False
        self.code: dict[int, Any] = {}
        """The functions, classes and modules that were met, by id."""
        self.cached: set[int] = set()
        """The ids of the functions whose results something may keep, so that they do not run each time."""
        self.instances: set[type] = set()
        self.strings: set[str] = set()
        self.generators: list[Any] = []

    def digest(self, value: object) -> bytes:
        if type(value) is tuple and ATOMS.issuperset(map(type, value)):
            self._note_strings(value)
            return of_plain_tuples([value])[0]
        try:
            return hashed(self._encode(value))
        except RecursionError:  # pickle needs fewer frames
            return self._or_unique(lambda: hashed(values.dumps(value)))
        finally:
            if self._has_cycle:  # how those are encoded depends on where the cycle was entered
                self._known, self._has_cycle = {}, False

    def _encode(self, value: Any) -> bytes:
        if (scalar := SCALARS.get(type(value))) is not None:
            if type(value) is str:
                self._note_strings((value,))
            return scalar(value)
        if (number := id(value)) in self._known and not self._is_cached:
            return self._known[number][1]
        if number in self._within:
            self._has_cycle = True
            return b"^%d;" % (len(self._within) - self._within[number])
        self._within[number] = len(self._within)
        try:
            self._known[number] = known = value, self._compound(value)
            return known[1]
        finally:
            del self._within[number]

    def _note_strings(self, members: Iterable[object]) -> None:
        if len(self.strings) < _MOST_STRINGS:
            self.strings.update(one for one in members if type(one) is str)

    def _in_order(self, tag: bytes, members: Sequence[Any]) -> bytes:
        if ATOMS.issuperset(map(type, members)):
            self._note_strings(members[:_MOST_STRINGS])
            return tagged(tag + b"=", marshal.dumps(tuple(members), _STABLE_MARSHAL))
        return tagged(tag, b"".join(map(self._encode, members)))

    def _in_any_order(self, tag: bytes, members: Iterable[Any]) -> bytes:
        return tagged(tag, b"".join(sorted(map(self._encode, members))))

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is tuple or kind is list:
            return self._in_order(b"(" if kind is tuple else b"[", value)
        if kind is dict or kind is types.MappingProxyType:
            return self._in_order(b"{", [*value.keys(), *value.values()])
        if issubclass(kind, set | frozenset):
            return self._encode((kind, getattr(value, "__dict__", None))) + self._in_any_order(b"<", value)
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            return self._code(value)
        if kind is types.MethodType:
            return self._in_order(b"m", (value.__func__, value.__self__))
        if kind is types.CodeType:
            return b"K" + bytecode.read(value).digest
        if issubclass(kind, pathlib.PurePath):
            return self._in_order(b"p", (value.as_posix(),))
        if issubclass(kind, travelling.Travels):
            return self._or_unique(lambda: tagged(b"P", marshal.dumps(value.identity(), _STABLE_MARSHAL)))
        if issubclass(kind, enum.Enum):
            return self._in_order(b"e", (kind, value.name, value.value))
        if kind in (staticmethod, classmethod):
            return self._in_order(b"@", (kind.__name__, value.__func__))
        if kind is property:
            return self._in_order(b"@", (value.fget, value.fset, value.fdel))
        if kind is functools.cached_property:
            return self._as_cached(b"@", (value.func,))
        if generators.kind_of(kind) is not None:
            return self._generator(value)
        numpy = sys.modules.get("numpy")
        if numpy is not None and (kind in (numpy.ndarray, numpy.memmap) or issubclass(kind, numpy.generic)):
            return self._array(numpy, value)
        if (taken_apart := _parts_of_frame(value)) is not None:
            return self._in_order(b"t", (kind.__name__, *taken_apart))
        if hasattr(kind, "_stands_for"):  # a handle
            return self._or_unique(lambda: self._as_cached(b"h", (value._stands_for(),)))
        return self._object(value)

    def _as_cached(self, tag: bytes, members: Sequence[Any]) -> bytes:
        outer, self._is_cached = self._is_cached, True
        try:
            return self._in_order(tag, members)
        finally:
            self._is_cached = outer

    def _or_unique(self, encode: Callable[[], bytes]) -> bytes:
        """`encode()`, or if that fails and this is tolerant, random bytes: what cannot be read may have changed."""
        try:
            return encode()
        except Exception as error:
            reraise_if_from_handler(error)
            if not self._is_tolerant:
                raise
            return os.urandom(SIZE)

    def _code(self, value: Any) -> bytes:
        self.code[id(value)] = value
        if self._is_cached:
            self.cached.add(id(value))
        if issubclass(type(value), types.ModuleType):
            return self._in_order(b"M", (value.__name__,))
        # This library's names may move from one release to the next.
        name = f"{'workers' if str(value.__module__).startswith('workers.') else value.__module__} {value.__qualname__}"
        if isinstance(value, type):
            if "<locals>" not in name or not project.is_users(value.__module__):
                return tagged(b"C", name.encode())
            # All the classes that one function makes have the same name.
            return self._in_order(b"C", (name, value.__bases__, members_of(value)))
        if is_users(value) and is_named(value):
            return tagged(b"g", f"{value.__globals__.get('__name__')} {value.__code__.co_qualname}".encode())
        if is_users(value):
            only_appended_to = set(value.__code__.co_freevars) - bytecode.read(value.__code__).cells
            parts = homes.members(value).items()
            return self._in_order(b"L", (value.__code__, {k: v for k, v in parts if k[1:-1] not in only_appended_to}))
        if is_named(value):
            return tagged(b"g", name.encode())
        if "__wrapped__" not in vars(value):
            return self._as_cached(b"w", (name, closure_of(value)))
        # A library's decorator. Its closure has its options, and perhaps its cache.
        options = [one for one in closure_of(value) if type(one) in _OPTIONS]
        return self._as_cached(b"w", (name, value.__wrapped__, vars(value).get("registry"), options))

    def _generator(self, value: Any) -> bytes:
        if (home := generators.global_home(value)) is not None:  # it counts for the items that draw from it
            return self._in_order(b"g", home)
        self.generators.append(value)
        return tagged(b"r", f"{type(value).__name__} {state_of(value)}".encode())

    def _array(self, numpy: Any, value: Any) -> bytes:
        if (window := window_of(value)) is not None:  # it may be huge, so it counts as a file that is named
            self.strings.add(window.path)
            return self._in_order(b"W", (window.path, window.start, window.shape, window.strides, window.dtype.str))
        array = numpy.asarray(value)
        contents = contents_of_array(numpy, array, lambda data: hashlib.sha256(data).digest())
        return self._in_order(b"a", (isinstance(value, numpy.generic), array.shape, contents))

    def _object(self, value: Any) -> bytes:
        """Encode an object by the parts from which pickle would rebuild it."""
        kind = type(value)
        wrapped = homes.members(value).get("__wrapped__") if callable(value) else None
        if kind is CachedFunction or (wrapped is not None and not _is_users_class(kind)):
            return self._as_cached(b"w", (kind.__name__, wrapped))
        if _is_users_class(kind):
            self.instances.add(kind)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            reraise_if_from_handler(error)
            if not self._is_tolerant or isinstance(error, RecursionError):
                raise
            # A lock, a connection or an open file. Each worker has its own, of which only the name can matter.
            names = [getattr(value, name, None) for name in ("name", "filename")]
            own = attributes_of(value) if _is_users_class(kind) else None
            own = (dict(homes.members(value)) or own) if homes.is_per_thread(value) else own
            return self._in_order(b"?", (kind, own, *(name for name in names if type(name) is str)))
        if isinstance(reduced, str):
            return self._in_order(b"g", (getattr(value, "__module__", None), reduced))
        make, arguments, state, members, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict and state.keys() == getattr(value, "__dict__", {}).keys():
            state = {name: state[name] for name in sorted(attributes_of(value), key=str)}
        return self._in_order(b"o", (make, arguments, state, list(members or ()), list(pairs or ())))


@cached_by_type
def _is_users_class(kind: type) -> bool:
    return project.is_users(kind.__module__)


def members_of(cls: type) -> dict[str, Any]:
    """A class's members, without what Python and its libraries keep there for themselves."""

    def counts(name: str, value: object) -> bool:
        if name[:1] != "_" or (name[-1] != "_" and name != "_abc_impl"):
            return type(value) not in (types.MemberDescriptorType, types.GetSetDescriptorType)
        is_method = type(value) in (types.FunctionType, staticmethod, classmethod) and not name.startswith("__annotat")
        return is_method or name in ("__slots__", "__pydantic_fields__")

    return {name: value for name, value in vars(cls).items() if counts(name, value)}
