"""Finding the arguments that a function holds too, as in `pmap(force, BODIES)` where `force` skips `other is body`.

A function and its arguments are pickled apart, so such an argument would arrive as another object. It is tied to
the function's own (see `held`) if the user's code may compare it in a way that could tell, or has it as a key.
"""

import collections
import enum
import functools
import gc
import itertools
import os
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from workers.serialize import functions, generators, pickling
from workers.serialize.clones import Frozen, is_at_hand, is_users_class
from workers.serialize.held import Bringing, Held, Tie, members_of
from workers.serialize.homes import Home, cached_by_type, is_installed
from workers.serialize.lookups import Comparing, comparing_in
from workers.serialize.pickling import ATOMS
from workers.serialize.streams import Streams
from workers.serialize.survey import Survey
from workers.signal_handlers import reraise_if_from_handler

Objects = dict[int, Any]
"""Objects by their ids."""
_CODE = types.FunctionType | types.BuiltinFunctionType | types.ModuleType | type
_NO_DATA = _CODE | types.CodeType | types.FrameType | enum.Enum
_LIBRARY_FOLDERS = ("<frozen ", os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep)
_by_proof: "weakref.WeakKeyDictionary[Any, _Contents]" = weakref.WeakKeyDictionary()
"""The contents of each value, by the survey or the places which show that it is unchanged."""


class ModuleValue(NamedTuple):
    home: Home
    value: Any
    is_branch: bool
    """Whether its members are values of their own."""
    bulk: Callable[[], object]
    """A function that gives one object while a large value of plain containers is unchanged, and otherwise None."""


class _CannotBeTied(Exception):
    pass


class Overlaps:
    """The arguments of one call or map that its function holds too.

    Its `columns` are the iterables, by the position or keyword of their argument.
    """

    def __init__(self, found: Objects, in_modules: dict[Home, Any]) -> None:
        self._found, self._in_modules = found, in_modules
        self._numbers = dict(zip(found, itertools.count()))
        self._states: dict[int, Any] = {}
        """The objects as they were at first, if they may change before the last is drawn or sent."""
        self.ties: dict[int, dict[Any, Tie] | None] = {}
        """The ties of each item that has any, by its index."""

    @classmethod
    def of(cls, f: Any, columns: Mapping[Any, Any], work: Streams, *, is_lasting: bool = False) -> "Overlaps | None":
        """Find the overlaps, or None. If it `is_lasting`, `f` may be pickled again after the script has gone on."""
        others = [one for one in columns.values() if not is_at_hand(one) and _is_data(type(one))]
        listed = [one for one in columns.values() if is_at_hand(one) and _may_hold_objects(one)]
        if not (kinds := _kinds_among(listed)) and not others:
            return None
        code = dict(work.code or _Contents.of(f).code)
        for kind in filter(is_users_class, kinds - code.keys()):
            code |= {kind: kind} | _Contents.of(kind).code
        holders = _Holders(f, code, work.moment)
        if not (holders.is_exact or others or any(map(_may_lead_to_identity, kinds))) or not holders.objects:
            return None
        given = _levels(itertools.chain(*listed), _is_open), _levels(_sources_of(others), _is_data)
        if not (found := holders.those_held(itertools.chain(*given))):
            return None
        overlaps = cls(found, holders.in_modules(found))
        if others or is_lasting:
            overlaps._note_states()
        for step, column in columns.items():
            for index, item in enumerate(column) if any(column is one for one in listed) else ():
                overlaps._note(index, step, item)
        return overlaps

    @classmethod
    def of_call(cls, f: Any, args: Sequence[Any], kwargs: Mapping[str, Any], work: Streams) -> "Overlaps | None":
        """Find the overlaps of one call. If `work` has any code, it has that of the arguments too."""
        if work.code and not _Holders(f, work.code, work.moment).is_exact:
            kinds = [one for one in work.code if isinstance(one, type) and _equals_only_itself(one)]
            levels = _levels([*args, *kwargs.values()] if kinds else (), _is_open)
            if all(set(map(type, level)).isdisjoint(kinds) for _, level in levels):
                return None
        return cls.of(f, {step: [one] for step, one in (*enumerate(args), *kwargs.items())}, work)

    def watching(self, iterables: Sequence[Any]) -> tuple[Any, ...]:
        """The iterables to draw from. Those that were not at hand are looked at as they go by, before any copy."""
        return tuple(
            _Watched(one, step, functools.partial(self._note, may_have_changed=True))
            if not is_at_hand(one) and _is_data(type(one))
            else one
            for step, one in enumerate(iterables)
        )

    def bringing(self, code: Any) -> Any:
        """What to pickle for the function. An object that has changed is no longer the argument that it was."""
        if self._states and not self._are_unchanged(self._found.values()):
            return code
        return Bringing(code, Held(list(self._found.values()), self._in_modules, self.ties))

    def _note(self, index: int, step: Any, item: Any, *, may_have_changed: bool = False) -> None:
        """Record an item's ties. It is tied wholly or not at all, so no object is in it as itself and as a copy."""
        met: Objects = {}
        try:
            if (tie := self._tie(item, met)) is None:
                return
            # An iterator may yield one object again and again, refilled.
            if may_have_changed and not self._are_unchanged(met[one] for one in met.keys() & self._found.keys()):
                raise _CannotBeTied
            if (ties := self.ties.setdefault(index, {})) is not None:
                ties[step] = tie
        except (_CannotBeTied, RecursionError):
            self.ties[index] = None

    def _tie(self, value: Any, met: Objects) -> Tie | None:
        if id(value) in self._found:
            met[id(value)] = value
            return self._numbers[id(value)]
        if not _is_data(kind := type(value)) or (id(value) in met and not isinstance(value, tuple)):
            return None
        met[id(value)] = value
        if kind in (list, tuple) and ATOMS.issuperset(map(type, value)):
            return None
        out_of_reach = value if kind is dict else () if _arrives_alike(kind) else [value]
        if any(self._found.keys() & numbers for numbers, _ in _levels(out_of_reach, _is_data)):
            raise _CannotBeTied
        members = members_of(value) if _arrives_alike(kind) else {}
        ties = {step: self._tie(one, met) for step, one in members.items() if type(one) not in ATOMS}
        return {step: tie for step, tie in ties.items() if tie is not None} or None

    def _note_states(self) -> None:
        for one in (waiting := list(self._found.values())):
            if id(one) not in self._states:
                state = self._states[id(one)] = _state_of(one)
                waiting += filter(lambda inner: is_users_class(type(inner)), state[1])

    def _are_unchanged(self, objects: Iterable[Any]) -> bool:
        seen = set[int]()
        for one in (waiting := list(objects)):
            if id(one) not in seen and id(one) in self._states:
                seen.add(id(one))
                if (earlier := self._states[id(one)])[0] != _state_of(one)[0]:
                    return False
                waiting += earlier[1]
        return True


class _Watched:
    def __init__(self, iterable: Any, step: int, see: Callable[[int, int, Any], None]) -> None:
        self._iterable, self._step, self._see = iterable, step, see

    def __len__(self) -> int:
        return len(self._iterable)

    def __iter__(self) -> Iterator[Any]:
        for index, item in enumerate(self._iterable):
            self._see(index, self._step, item)
            yield item


class _Contents:
    def __init__(self, met: Collection[Any], *, lacks_bulk: bool = False) -> None:
        """If it `lacks_bulk`, `met` leaves out what is in large containers of numbers and text."""
        self._met, self._lacks_bulk = met, lacks_bulk
        self._told_apart: dict[Comparing, Objects] = {}

    @functools.cached_property
    def code(self) -> dict[Any, Any]:
        """The functions, classes and modules among them, as `Streams.code` has those."""
        code = _those(self._met, lambda kind: issubclass(kind, _CODE) and kind is not types.BuiltinFunctionType)
        return {one.__code__ if type(one) is types.FunctionType else one: one for one in code}

    def told_apart(self, comparing: Comparing) -> Objects:
        """The objects whose copies would not do for code that compares so."""
        if comparing not in self._told_apart:
            met: Collection[Any] = self._met
            if comparing is Comparing.BY_IDENTITY:
                met = _within(met, _is_data).values() if self._lacks_bulk else list(_those(met, _is_data))
            elif (met := list(_those(met, _equals_only_itself))) and comparing is Comparing.NOT_AT_ALL:
                tables = _those(self._met, lambda kind: issubclass(kind, dict | set | frozenset))
                met = list(_those(_within(itertools.chain(*tables), _is_tuple).values(), _equals_only_itself))
            self._told_apart[comparing] = _by_id(met)
        return self._told_apart[comparing]

    @classmethod
    def of(cls, code: Any) -> "_Contents":
        if (entry := functions.known(code)) is not None:
            return _by_proof.get(entry.survey) or _by_proof.setdefault(
                entry.survey, cls(entry.survey.met, lacks_bulk=True)
            )
        survey = Survey.of(code, may_be_large=True)
        return cls(pickling.objects_in(code)) if survey is None else cls(survey.met, lacks_bulk=True)


class _Holders:
    """The function's own pickle, and the values in modules that this code may use."""

    def __init__(self, f: Any, code: Mapping[Any, Any], moment: Any) -> None:
        in_modules, values = moment.reached(code) if moment else (Comparing.NOT_AT_ALL, ())
        self._f, self._values = f, cast(Sequence[ModuleValue], values)
        self._comparing = max(in_modules, _comparing_in(frozenset(code)))
        self.is_exact = self._comparing is Comparing.BY_IDENTITY
        """Whether every kind of object counts."""

    @functools.cached_property
    def objects(self) -> list[Objects]:
        parts = _Contents.of(self._f), *self._in_each.values()
        return list(filter(None, (one.told_apart(self._comparing) for one in parts)))

    def those_held(self, given: Iterable[tuple[set[int], list[Any]]]) -> Objects:
        found: Objects = {}
        for numbers, level in given:
            if held := set[int]().union(*(part.keys() & numbers for part in self.objects)):
                found |= {id(one): one for one in level if id(one) in held}
        return found

    def in_modules(self, found: Objects) -> dict[Home, Any]:
        """The modules' values that hold any of the `found` objects, and the values that share an object with those."""
        values, sent, wanted = {one.home: one.value for one in self._values}, dict[Home, Any](), found
        comparing = max(self._comparing, Comparing.BY_EQUALITY)
        inside = {home: one.told_apart(comparing).keys() for home, one in self._in_each.items()}
        while due := [home for home, own in inside.items() if home not in sent and own & wanted.keys()]:
            sent |= {home: values[home] for home in due}
            wanted = _within(map(values.__getitem__, due), _is_open)
        return sent

    @functools.cached_property
    def _in_each(self) -> dict[Home, _Contents]:
        return {one.home: _contents_of(one) for one in self._values}


def _contents_of(one: ModuleValue) -> _Contents:
    if (bulk := one.bulk()) is not None:
        return _by_proof.get(bulk) or _by_proof.setdefault(bulk, _Contents([one.value], lacks_bulk=True))
    return _Contents([one.value] if one.is_branch else _within([one.value], _is_data).values())


def _levels(values: Iterable[Any], opens: Callable[[type], bool]) -> Iterator[tuple[set[int], list[Any]]]:
    """The objects in these values, each once, with their ids. It goes level by level, so that C does the work."""
    seen, level = {id(())}, list(values)
    while level := list(_those(level, _is_data)):
        if len(numbers := set(map(id, level))) < len(level) or not numbers.isdisjoint(seen):
            numbers -= seen
            level = [one for number, one in _by_id(level).items() if number in numbers]
        yield numbers, level
        seen |= numbers
        level = gc.get_referents(*_those(level, opens))


def _within(values: Iterable[Any], opens: Callable[[type], bool]) -> Objects:
    return _by_id(itertools.chain.from_iterable(level for _, level in _levels(values, opens)))


def _those(values: Collection[Any], is_wanted: Callable[[Any], bool]) -> Iterable[Any]:
    if (wanted := set(filter(is_wanted, kinds := set(map(type, values))))) == kinds:
        return values
    return itertools.compress(values, map(wanted.__contains__, map(type, values))) if wanted else ()


def _by_id(values: Iterable[Any]) -> Objects:
    values = list(values)
    return dict(zip(map(id, values), values, strict=True))


def _may_hold_objects(column: Any) -> bool:
    return not isinstance(column, range | str | bytes) and getattr(column, "dtype", "O") == "O"


def _kinds_among(columns: list[Any]) -> set[type]:
    """The types of the items, and of the members of the first if that is a tuple."""
    firsts = [one for column in columns for one in itertools.islice(column, 1) if isinstance(one, tuple)]
    return set(filter(_is_data, set(map(type, itertools.chain(*columns, *firsts)))))


def _sources_of(iterators: list[Any]) -> list[Any]:
    """The iterators, and the globals that a generator names, which the collector sees only through its function."""
    frames = [one.gi_frame for one in _those(_within(iterators, _is_data).values(), _is_generator)]
    return [*iterators, *(frame.f_globals.get(name) for frame in frames if frame for name in frame.f_code.co_names)]


def _state_of(value: Any) -> tuple[object, list[Any]]:
    try:
        frozen = Frozen(value, is_shallow=True)
        return frozen.fingerprint(), frozen.shared
    except Exception as error:  # sending it will say what is wrong
        reraise_if_from_handler(error)
        return object(), []


@functools.lru_cache(512)
def _comparing_in(code: frozenset[Any]) -> Comparing:
    """How the user's code compares objects. `code` has the keys of `Streams.code`."""
    own = (one for one in code if type(one) is types.CodeType and _is_users_file(one.co_filename))
    return max(map(comparing_in, own), default=Comparing.NOT_AT_ALL)


def _is_users_file(file: str) -> bool:
    return not (is_installed(file) or file.startswith(_LIBRARY_FOLDERS))


def _is_tuple(kind: type) -> bool:
    return issubclass(kind, tuple)


def _is_generator(kind: type) -> bool:
    return kind is types.GeneratorType


@cached_by_type
def _is_data(kind: Any) -> bool:
    """Whether a copy could be told from an object of this type.

    The others are constants, or stay themselves in their own ways.
    """
    if kind in ATOMS or kind is object or issubclass(kind, _NO_DATA) or generators.kind_of(kind) is not None:
        return False
    package = str(kind.__module__).partition(".")[0]
    is_constant = kind.__hash__ not in (None, object.__hash__) and package != "torch" and not _is_open(kind)
    return package not in ("workers", "logging") and (not is_constant or kind is types.MethodType)


@cached_by_type
def _is_open(kind: Any) -> bool:
    """Whether to look inside objects of this type. A library's share parts among themselves, which means nothing."""
    return issubclass(kind, list | tuple | dict | set | frozenset | collections.deque) or is_users_class(kind)


def _may_lead_to_identity(kind: Any) -> bool:
    return _is_open(kind) or _equals_only_itself(kind)


@cached_by_type
def _equals_only_itself(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__ and _is_data(kind) and kind.__module__ not in ("builtins", "dataclasses")


@cached_by_type
def _arrives_alike(kind: Any) -> bool:
    """Whether a copy has the same `members_of`."""
    is_record = is_users_class(kind) and _is_data(kind) and pickling.leaves_it_to_pickle(kind)
    return kind in (list, tuple, dict) or pickling.is_named_tuple(kind) or is_record
