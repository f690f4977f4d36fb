"""Copies of one random generator would all draw the same numbers. This gives each call and item its own stream.

A generator either travels in a payload, or is *resident*: in a module, in a shared value, or a library's global one.
Its first user may get it as it is. If that one draws from it, the script's own moves on to a fresh stream.
Stored jobs name `arrived`, `at_home`, `Stream` and `Watch`: keep them.
"""

import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from workers import cpython
from workers.serialize import by_value, generators, homes
from workers.serialize.homes import Identities
from workers.serialize.lookups import mentioned_names

FUNCTION, ONE_CALL = (-1,), (0,)
"""The values of `Streams.items` while a function, or one call's arguments, are pickled."""


class Stream(NamedTuple):
    """A generator, as one call or map gets it."""

    generator: Any
    """The generator itself, or the name of a resident one."""
    state: Any
    """The generator's state in the script. Only its fingerprint, if nothing needs more."""
    use: int
    """How many calls and maps had it in that state before. With 0, `first_item` gets it as it is."""
    first_item: int
    items: Sequence[int] | None = None
    """The items that hold the generator, or None if all do."""
    token: str = ""
    """The token to report if the generator is drawn from. Empty unless the script wants to hear of that."""

    def begin(self, item: int) -> None:
        if (generator := generator_of(self)) is None:
            return
        if (self.use, item) == (0, self.first_item):
            generators.restore(generator, self.state)
        else:
            generators.seed(generator, _number(generators.fingerprint(self.state), self.use, item))
        if type(self.state) is not str:
            _begun.put(generator, (self, item))
        _sent.discard(generator)  # for the calls that this one makes, it is a new generator


class Watch:
    """A placeholder that lets stored jobs load: they have one for each generator that was not reseeded."""

    def __new__(cls, *fields: object) -> "Watch":
        return super().__new__(cls)


class _Record:
    """How one of the script's generators has been sent so far."""

    fingerprint = ""
    uses = 0
    may_be_repeated = False
    """Whether a call has had it as it is, and may have drawn the numbers that come next."""

    def __init__(self) -> None:
        self.token = os.urandom(8).hex()
        self.last: dict[bool, tuple[object, str, int, int]] = {}
        """The last sender, fingerprint, use and first item, for a function's payload (True) and for arguments."""


_sent: Identities[_Record] = Identities()
reported: set[str] = set()
"""The tokens of the generators that a call has had as they are, and has drawn from."""


class Arranged(NamedTuple):
    """A wrapper that is pickled in place of a value that has generators, and arrives as that value."""

    arguments: tuple[Any, list[Stream]]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return arrived, self.arguments


class Streams:
    """The generators and the code of one call or map of `f`, in however many payloads.

    With no `f`, every process gets the generators as they are.
    """

    items: Sequence[int] = FUNCTION
    """The positions of the items that are being pickled."""
    split: Sequence[Any] = ()
    """The items that are being pickled, if there are several."""
    moment: Any = None
    """The script's `Moment`, set only in the script. See `workers.snapshot.taking.moment`."""
    holds_handles = holds_jobs = False
    may_draw = True
    """Whether the work may draw random numbers.

    False while the function only computes, and no item has brought a class or function of its own.
    """
    met: Sequence[Any] = ()
    """The generators in the last payload, if there is no `f`."""
    _sender: object = None

    def __init__(
        self,
        f: Callable[..., Any] | None,
        *,
        waits: bool = False,
        copies_maps: bool = False,
        outlives_script: bool = False,
    ) -> None:
        """
        Args:
            waits: the script does nothing else until the work is done, and then calls `finish`.
            copies_maps: it goes on at once, and may write to a memory map before the call reads it.
            outlives_script: the work may run when it has ended.
        """
        self.f, self.waits, self.copies_maps, self.outlives_script = f, waits, copies_maps, outlives_script
        self.code: dict[Any, Any] = {}
        """The functions, classes and modules that its payloads hold."""
        self.shared: dict[str, Any] = {}
        """The generators in the shared values that they mention."""
        self.files: dict[str, Any] = {}
        """By id, the tickets of the files that they mention."""
        self._given: dict[str, Any] = {}

    @property
    def has_any(self) -> bool:
        return self._sender is not None

    def note(self, code: Iterable[Any], refs: Iterable[Any] = ()) -> None:
        """Record the code and the handles that pickling a payload has met."""
        for one in code:
            self.code.setdefault(one.__code__ if type(one) is types.FunctionType else one, one)
            self.holds_jobs |= type(one) is types.FunctionType and "stands_for_a_future" in vars(one)
            self.may_draw |= str(getattr(one, "__module__", "")).partition(".")[0] not in ("builtins", "workers")
        for ref in refs:
            self.shared.update(ref.generators)
            self.holds_handles = True

    def note_as(self, earlier: "Streams") -> None:
        """Record what `earlier` has noted, for a payload that is used again."""
        self.code = earlier.code | self.code
        self.holds_jobs, self.may_draw = self.holds_jobs or earlier.holds_jobs, self.may_draw or earlier.may_draw

    def residents(self) -> list[tuple[str, Any]]:
        """The resident generators that the work may draw from, by name. Their streams come with the arguments."""
        if self.items is FUNCTION or not self.may_draw or (self.f is None and self.moment is None):
            return []
        in_modules = self.moment.generators(self.code) if self.moment else []
        return [*generators.seeded_global_ones(), *in_modules, *self.shared.items()]

    def arrange(self, value: object, met: Sequence[Any], generators_in: Callable[[Any], list[Any]]) -> Arranged | None:
        """Wrap `value` with streams for the generators that pickling it has `met`. None if there is none to see to."""
        residents = self.residents()
        if self.f is None:
            self.met = generators.outermost(met)
            alike = [Stream(name, generators.state_of(one), 0, 0) for name, one in residents]
            return Arranged((value, alike)) if alike else None
        if not (met or residents):
            return None
        self._sender = self._sender or object()
        holders: dict[int, list[int]] = {}
        if met and len(self.split) > 1:
            for index, item in zip(self.items, self.split, strict=True):
                for generator in generators_in(item):
                    holders.setdefault(id(generator), []).append(index)
        everyone = None if self.items is FUNCTION else self.items
        travelling = [] if self._makes_its_own_streams() else generators.outermost(met)
        streams = [self._stream(one, one, holders.get(id(one), everyone)) for one in travelling]
        streams += [self._stream(name, generator, everyone) for name, generator in residents]
        return Arranged((value, streams))

    def finish(self) -> None:
        """Move the script's generators on after the work, so that they do not give the numbers that it has drawn."""
        for token, generator in self._given.items():
            record = _record(generator)
            if token in reported:
                reported.discard(token)
                move_on(generator, record.fingerprint)
            record.may_be_repeated = False
        self._given = {}

    def _stream(self, sent: Any, generator: Any, items: Sequence[int] | None) -> Stream:
        record, is_anew = _record(generator), generators.was_just_seeded(generator)
        fingerprint = generators.fingerprint(state := generators.state_of(generator))
        last = record.last.get(self.items is FUNCTION)
        if is_anew or last is None or last[:2] != (self._sender, fingerprint):
            if is_anew or fingerprint != record.fingerprint:
                record.fingerprint, record.uses = fingerprint, 0
                record.may_be_repeated &= not is_anew
            # Unless it waits, the script may draw from a generator that it can name before the call does.
            is_only_given = (
                sent is generator and items is not None and not _is_a_global(_originals.get(generator) or generator)
            )
            if not record.uses and (record.may_be_repeated or not (self.waits or is_only_given)):
                record.uses = 1
            last = record.last[self.items is FUNCTION] = (
                self._sender,
                fingerprint,
                record.uses,
                items[0] if items else 0,
            )
            record.may_be_repeated |= not record.uses
            record.uses += 1
        is_as_it_is = last[2] == 0 and (items is None or last[3] in items)
        if is_as_it_is and self.waits:
            self._given[record.token] = _originals.get(generator) or generator
        state = state if is_as_it_is or not generators.global_home(generator) else fingerprint
        return Stream(sent, state, *last[2:], items, record.token if is_as_it_is and self.waits else "")

    def _makes_its_own_streams(self) -> bool:
        """Whether the code makes its own streams by `jumped`, from the root as it is."""
        return any(type(code) is types.CodeType and "jumped" in mentioned_names(code) for code in self.code)


_originals: Identities[Any] = Identities()


def move_on(generator: Any, fingerprint: str) -> None:
    """Move a generator to a fresh stream, derived from the state in which work has drawn from it."""
    generators.seed(generator, _number(fingerprint, "next"))
    generators.was_just_seeded(generator)  # so that it does not seem to have been


def note_copy(original: Any, copy: Any) -> None:
    """Count a generator and its copy as one from now on."""
    _sent.put(copy, _record(original))
    _originals.put(copy, original)


def _record(generator: Any) -> _Record:
    return _sent.get(generator) or _sent.put(generator, _Record())


def _is_a_global(generator: Any) -> bool:
    return any(value is generator for value in list(homes.members(sys.modules.get("__main__")).values()))


def _number(*place: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(place).encode(), digest_size=16).digest())


# In a process that runs calls

_runs_calls = False
_residents: dict[str, Any] = {}
_drawn: set[str] = set()
_begun: Identities[tuple[Stream, int]] = Identities()
running: tuple[Sequence[Stream], int] = (), 0
"""The streams of the present call, and its item. A resident may turn up only while that runs."""


def begin_running_calls() -> None:
    global _runs_calls
    _runs_calls = True


def arrived(value: Any, streams: list[Stream], watched: object = None) -> Any:
    # Work that runs in the script has the script's own residents, and may have been given a generator itself.
    own = (one for one in streams if _runs_calls or not (type(one.generator) is str or _sent.get(one.generator)))
    by_value.loading.loaded.streams += own
    for stream in streams if _runs_calls else ():
        if type(stream.generator) is not str:
            _copy_as_in_the_script(type(stream.generator))
    return value


def at_home(home: homes.Home) -> Any:
    return generators.behind(homes.find(home))


def add_resident(name: str, generator: Any) -> None:
    """Register a resident generator. Until a call brings it a stream, it draws numbers that no other process does."""
    if _runs_calls and _residents.get(name) is not generator:
        _residents[name] = generator
        generators.seed(generator, _number(os.urandom(16)))
        _copy_as_in_the_script(type(generator))
        begin_again([name])


def forget_residents(prefix: str) -> None:
    for name in [name for name in _residents.copy() if name.startswith(prefix)]:
        del _residents[name]


def begin_again(names: Iterable[str]) -> None:
    streams, item = running
    for stream in [
        stream for name in names for stream in streams if type(stream.generator) is str and stream.generator == name
    ]:
        stream.begin(item)


def global_fingerprints() -> dict[str, str]:
    return {name: generators.fingerprint(generators.state_of(one)) for name, one in generators.global_ones().items()}


def set_apart(found: Iterable[Any], earlier: dict[str, str], worker: object) -> None:
    """Reseed generators that every worker may have seeded alike: `found`, and global ones changed since `earlier`."""
    moved = [name for name, fingerprint in global_fingerprints().items() if fingerprint != earlier.get(name)]
    for generator in (*found, *map(_resident, moved)):
        generators.seed(generator, _number(generators.fingerprint(generators.state_of(generator)), worker))
    begin_again(moved)


def by_item(streams: Iterable[Stream]) -> dict[int | None, list[Stream]]:
    """The streams of each item. Under None are those of all items."""
    found: dict[int | None, list[Stream]] = {}
    for stream in streams:
        for item in (None,) if stream.items is None else stream.items:
            found.setdefault(item, []).append(stream)
    return found


def begin_item(streams: Sequence[Stream], item: int) -> None:
    global running
    _note_draws()
    running = streams, item
    for stream in streams:
        stream.begin(item)


def end_items() -> list[str]:
    """End the running items. Returns the tokens of the generators that were drawn from as they came."""
    global running
    _note_draws()
    running, found = ((), 0), list(_drawn)
    _drawn.clear()
    return found


def _note_draws() -> None:
    for stream in running[0]:
        generator = generator_of(stream) if stream.token and stream.first_item == running[1] else None
        if generator is not None and _has_moved(generator, stream.state):
            _drawn.add(stream.token)


def generator_of(stream: Stream) -> Any:
    return _resident(stream.generator) if type(stream.generator) is str else stream.generator


def _resident(name: str) -> Any:
    return _residents.get(name) or generators.global_ones().get(name)


def _has_moved(generator: Any, state: Any) -> bool:
    return generators.fingerprint(generators.state_of(generator)) != generators.fingerprint(state)


def _copy_as_in_the_script(kind: type) -> None:
    """Make a deep copy of an unused generator of this type start from the script's state.

    Items that only copy a generator, as scikit-learn's `clone` does, all get the same numbers in the script too.
    """

    def copied(generator: Any, memo: dict[int, Any]) -> Any:
        twin = cpython.deep_copy_by_reducing(generator, memo)
        if (begun := _begun.get(generator)) is not None and (stream := begun[0])[2:4] != (0, begun[1]):
            generators.seed(
                fresh := cpython.deep_copy_by_reducing(generator, {}),
                _number(generators.fingerprint(stream.state), stream.use, begun[1]),
            )
            if not _has_moved(generator, generators.state_of(fresh)):
                generators.restore(twin, stream.state)
        return twin

    cpython.set_deep_copier(kind, copied)
