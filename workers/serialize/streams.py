"""Copies of one random generator would all draw the same numbers. This gives each call and item its own stream.

A generator that a function *names*, as a global or in its closure, is reseeded before each call or item but the first.
Any other generator in a payload is only watched, so that the user can be told if several items drew from it.
Stored jobs name `arrived`, `at_home`, `Stream` and `Watch`: keep them.
"""

import hashlib
import os
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from workers.serialize import by_value, generators, homes
from workers.serialize.homes import Home
from workers.serialize.identities import Identities
from workers.serialize.lookups import global_names, mentioned_names


class Stream(NamedTuple):
    """A named generator, as its call or map gets it."""

    generator: Any
    state: Any
    use: int
    """How many calls and maps had it before."""
    first_item: int

    def begin(self, item: int) -> None:
        if (self.use, item) == (0, self.first_item):
            generators.restore(self.generator, self.state)
        else:
            place = f"{generators.fingerprint(self.state)}:{self.use}:{item}"
            generators.seed(self.generator, int.from_bytes(hashlib.blake2b(place.encode(), digest_size=16).digest()))
        _sent.discard(self.generator)  # for the calls that this one makes, it is a new generator


class Watch(NamedTuple):
    """Any other generator."""

    name: str
    """For the user."""
    token: str
    """The same for all copies of it."""
    fingerprint: str
    sender: str
    """The call or map that brought it."""
    sent_before: bool = False
    in_items: bool = False
    """Whether it came with some items of a map, and not with the function that all of them run."""


class _Record:
    uses = sendings = 0

    def __init__(self) -> None:
        self.token = os.urandom(8).hex()


class NeedsOwnBatch(Exception):
    """Several items bring a named generator for the first time, and a pickle does not show which of them does."""


_FUNCTION = (0,)
_sent: Identities[_Record] = Identities()
watched: Identities[Watch] | None = None
"""Set in a process that runs calls."""
reached_in_project: Callable[[Sequence[Any]], Iterable[tuple[Any, Home]]] | None = None
"""Set while the project's modules hold generators. Gives those that the code of these functions and classes names."""


class Arranged(NamedTuple):
    """Pickled in place of a value that has generators, and arrives as that value."""

    arguments: tuple[Any, list[Stream], list[tuple[Any, Watch]]]
    at_home: dict[int, Home]
    """By id: the generators of project modules, of which the worker has its own."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return arrived, self.arguments


class Streams:
    """The generators of one call or map of `f`, in however many payloads. With no `f`, they are only watched."""

    items: Sequence[int] = _FUNCTION
    """The positions of the items that are being pickled."""
    _sender = ""

    def __init__(self, f: Callable[..., Any] | None, *, lasting: bool = False) -> None:
        """`lasting` for a value that each worker loads once, and that many calls then use."""
        self.f, self._lasting = f, lasting
        self.known: dict[int, Stream] = {}

    def arrange(self, value: object, code: Sequence[Any], met: Sequence[Any]) -> Arranged | None:
        """Takes the functions, classes and generators that pickling `value` has met. None if no generator matters."""
        in_project = list(reached_in_project(code)) if reached_in_project and self.f is not None else []
        if not met and not in_project:
            return None
        named = {id(generator): generator for generator, _ in in_project}
        inner = {id(part) for generator in met for part in generators.parts_of(generator)}
        travelling = {id(generator): generator for generator in met if id(generator) not in inner}
        if self.f is not None:
            functions = (f for f in code if type(f) is types.FunctionType and not by_value.importable(f))
            used = map(generators.behind, [self.f, *(each for f in functions for each in _named_by(f))])
            named |= {id(generator): generator for generator in used if id(generator) in travelling}
        streams = self._streams([*named.values()])
        others = [(generator, self._watch(generator)) for key, generator in travelling.items() if key not in named]
        return Arranged((value, streams, others), {id(generator): home for generator, home in in_project})

    def _streams(self, named: Sequence[Any]) -> list[Stream]:
        new = [generator for generator in named if id(generator) not in self.known]
        if new and len(self.items) > 1:
            raise NeedsOwnBatch
        for generator in new:
            record = _record(generator)
            if generators.was_just_seeded(generator):
                record.uses = 0
            self.known[id(generator)] = Stream(generator, generators.state_of(generator), record.uses, self.items[0])
            record.uses += 1
        return [self.known[id(generator)] for generator in named]

    def _watch(self, generator: Any) -> Watch:
        if not self._sender and not self._lasting:
            self._sender = os.urandom(8).hex()
        record = _record(generator)
        record.sendings += 1
        fingerprint = generators.fingerprint(generators.state_of(generator))
        return Watch(
            f"a {type(generator).__name__}",
            record.token,
            fingerprint,
            self._sender,
            record.sendings > 1,
            self.items is not _FUNCTION,
        )


def watch_in_module(generator: Any, name: str) -> None:
    """Every worker's import makes this generator, and if it is seeded they all make the same."""
    if watched is not None and watched.get(generator) is None:
        fingerprint = generators.fingerprint(generators.state_of(generator))
        watched.put(generator, Watch(name, name, fingerprint, os.urandom(8).hex()))


def global_fingerprints() -> dict[str, str]:
    return {
        module: generators.fingerprint(generators.state_of(one)) for module, one in generators.global_ones().items()
    }


def watch_global_ones(before: dict[str, str], importer: str) -> None:
    """Those that an import has seeded: every worker's import does the same."""
    for module, fingerprint in global_fingerprints().items():
        if fingerprint != before.get(module) and watched is not None:
            watched.discard(generator := generators.global_ones()[module])
            watch_in_module(
                generator, f"{module.partition('.')[0]}'s global generator, which {importer} seeds on import,"
            )


def at_home(home: Home) -> Any:
    return generators.behind(homes.find(home))


def note_copy(original: Any, copy: Any) -> None:
    """From now on they count as one generator."""
    _sent.put(copy, _record(original))


def arrived(value: Any, streams: list[Stream], others: list[tuple[Any, Watch]]) -> Any:
    # Work that runs in the process that made it may have been given the generator itself, which needs no help.
    by_value.loading.loaded.streams += [one for one in streams if watched is not None or not _sent.get(one.generator)]
    if watched is not None:
        for stream in streams:
            watched.discard(stream.generator)
        for generator, watch in others:
            watched.put(generator, watch if watch.sender else watch._replace(sender=os.urandom(8).hex()))
    return value


def drawn_from() -> Iterator[Watch]:
    """The watched generators that have moved. Each is given once."""
    assert watched is not None
    for number, entry in watched.entries.copy().items():
        if generators.fingerprint(generators.state_of(entry[0])) != entry[1].fingerprint:
            del watched.entries[number]
            yield entry[1]
    watched.prune()


def advice(name: str) -> str:
    return (
        f"several calls or items drew the same random numbers, each from its own copy of {name} in the same state."
        " Give each item a generator of its own (`rng.spawn(n)`, or `item_seed()` with seed=), or make this one a"
        " global that the function names."
    )


def _record(generator: Any) -> _Record:
    return _sent.get(generator) or _sent.put(generator, _Record())


def _named_by(f: types.FunctionType) -> list[Any]:
    if "jumped" in mentioned_names(f.__code__):  # it makes its own streams, from the root as it is
        return []
    return [*map(f.__globals__.get, sorted(global_names(f.__code__, "LOAD_GLOBAL"))), *by_value.closure_of(f)]
