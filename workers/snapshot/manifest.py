"""A snapshot as it travels: a manifest, and parts that are named by the digest of what they hold.

Nothing here ever changes. When the script does, it makes a new manifest, which shares the parts that are still true.
"""

import enum
import hashlib
import io
import pickle
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from workers.cpython import remove_if_dead
from workers.protocol.parcel import Payload
from workers.serialize.homes import Home, Path

UNPICKLABLE = "it cannot be pickled"
_INLINE_BYTES = 2048
_alive: dict[int, "weakref.ref[Part]"] = {}
"""Weak references to the parts that exist, by digest.

Not a WeakValueDictionary, which runs Python code when a part goes. A Ctrl-C that came just then would be lost.
"""
_prune_at = _FIRST_PRUNING = 256

Reference = bytes | int
"""A small payload itself, or the digest by which a worker fetches a larger one if it needs it."""
Settings = dict[Any, tuple[int, bytes | str]]
"""A topic's settings. By key: how often the script has set it, and its pickled value or why there is none."""


class Part:
    """A payload that can be fetched by its digest, for as long as any work or later snapshot refers to it."""

    def __init__(self, number: int, payload: Payload, refers_to: Iterable["Part"]) -> None:
        self.number, self.payload, self.refers_to = number, payload, tuple(refers_to)

    @property
    def reference(self) -> Reference:
        is_small = isinstance(self.payload, bytes) and len(self.payload) <= _INLINE_BYTES
        return self.payload if is_small else self.number  # type: ignore[return-value]

    def with_all_it_needs(self) -> list["Part"]:
        found = {self.number: self}
        for part in (waiting := [self]):
            waiting += [found.setdefault(one.number, one) for one in part.refers_to if one.number not in found]
        return waiting


class Kind(enum.Enum):
    CONSTANT = "the value itself"
    VALUE = "a reference to its pickle"
    LARGE = "nothing: the manifest has its entry, if the call may use it"
    BRANCH = "the home of its class, or None for a dict. Its members have entries of their own"
    ALIAS = "the home of the same object, in the project or in a library"
    ANY = "nothing: it is whatever an edited module makes, and only leads to what the script has changed"
    OWN = "code, or something that cannot be sent. A reference to its pickle, or why there is none"


class Entry(NamedTuple):
    """One value in a module."""

    kind: Kind
    content: Any
    """What the entry holds, as its `Kind` says."""
    digest: int = 0
    """The digest of the value's pickle. For OWN, of what tells it from another of its type."""
    made_by: str = ""
    """The module whose import left it as it is. Empty if the script has changed it since."""
    written_at: int = 0
    """When it last changed, by the script's count of its changes."""
    is_original: bool = False
    """Whether it is still the object that the import put there."""
    refers_to: tuple[Home, ...] = ()
    """The objects in its pickle that have a home of their own."""
    has_generators: bool = False


class Table(NamedTuple):
    entries: dict[Path, Entry]
    """The module's values, by path. A branch comes before its members."""
    deleted: dict[Path, int]
    """The paths that the script has deleted, each with the time."""
    set_up_by: dict[str, str]
    """The globals that only a function of the module assigns, on first use, each with that function."""
    uses: tuple[str, ...]
    """The other modules whose objects it holds."""
    is_whole: bool = True
    """Whether the module has no other values."""

    def without_imported(self) -> "Table":
        changed = {
            path[: depth + 1] for path, one in self.entries.items() if not one.made_by for depth in range(len(path))
        }
        entries = {
            path: Entry(Kind.ANY, None) if one.made_by else one for path, one in self.entries.items() if path in changed
        }
        return self._replace(entries=entries, is_whole=False)

    @property
    def has_own_objects(self) -> bool:
        """Whether it has unpicklable objects, such as connections, which may depend on what the import saw."""
        return any(
            one.kind is Kind.OWN and type(one.content) is str and one.content.startswith(UNPICKLABLE)
            for one in self.entries.values()
        )


class Source(NamedTuple):
    """One of the project's modules."""

    location: tuple[str, str | None, tuple[str, ...] | None]
    text: int
    """The digest of its source. 0 for a namespace package or a compiled module."""
    compiled: str
    at_import: Reference | None
    """Its pickled `AtImport`, if the script has imported it."""
    is_by_path: bool = False
    """Whether it was loaded by its path, so that no import statement would find it."""
    registers_with: tuple[str, ...] = ()
    """The libraries in which its import leaves something."""
    imported_at: int = 0
    """When the script imported it, by the script's count of its changes."""


class AtImport(NamedTuple):
    """What a module's import may have seen, and a connection or file that it opened may depend on."""

    settings: Mapping[str, Reference]
    variables: Mapping[str, str | None]
    values: dict[Home, bytes]
    """The small values that had been changed in other modules."""


class Manifest(NamedTuple):
    script: int
    """The script's id, which tells the scripts of a named cluster apart."""
    code: Reference
    """The pickled `Source` of each module, by name."""
    tables: Mapping[str, Reference] = {}
    settings: Mapping[str, Reference] = {}
    """By topic, its pickled `Settings`."""
    variables: Mapping[str, str | None] = {}
    """The environment variables that the code reads, or that the script has changed."""
    destinations: tuple[tuple[str, str], ...] = ()
    """Where the script's log handlers write, each with its logger."""
    clock: int = 0
    large: Mapping[Home, Entry] = {}
    claimed: Mapping[str, int] = {}
    """When the script last wrote each of its own globals that `everywhere` has assigned."""
    patches: Mapping[Home, Reference | str] = {}
    """What the script has put in place of a library's attributes that the call names, or why it cannot be sent."""
    subclasses: Reference | str = ""
    """The subclasses of each class that the call may reach, or why they cannot be sent, if it uses `__subclasses__`."""
    files: Mapping[str, Mapping[str, tuple[int, bool]]] = {}
    """By group, what `include=` names: each file's digest, and whether it is executable."""
    script_waits: bool = False
    """Whether the script does nothing until the work is done, so that its present values are those of the call."""
    lasting: Mapping[str, Reference | str] = {}
    """Globals of the script that code which stays on workers may use, if they have changed. See `LastingGlobals`."""
    other_patches: Mapping[Home, Reference | str] = {}
    """Patched constants that only earlier calls have named. No library is imported for them."""
    aliases: Mapping[Home, tuple[Home, Path]] = {}
    """The values that are also inside another, as after `CURRENT = TABLE[3]`: with that one, and the steps there."""
    assigned: Mapping[Home, int] = {}
    """How often the script has assigned the modules' globals that calls assign too, even with the value they had."""


def number_of(digest: bytes) -> int:
    """A digest as a number that is small enough for a message, and never 0."""
    return int.from_bytes(digest[:8]) >> 1 or 1


def digest_of(data: bytes) -> int:
    return number_of(hashlib.sha256(data).digest())


def part_of(payload: Payload, refers_to: Iterable[Part] = (), number: int = 0) -> Part:
    """The part for a payload, shared with any equal one. `number` is the digest, if not simply the payload's."""
    global _prune_at
    number = number or digest_of(payload)  # type: ignore[arg-type]
    made = Part(number, payload, refers_to)
    while (part := _alive.setdefault(number, weakref.ref(made))()) is None:
        remove_if_dead(_alive, number)
    if len(_alive) > _prune_at:
        for old in list(_alive):
            remove_if_dead(_alive, old)
        _prune_at = _FIRST_PRUNING + 2 * len(_alive)
    return part


def described(value: object, refers_to: Iterable[Part] = ()) -> Part:
    """A part that holds one of the classes above. Equal values give equal bytes, whichever strings are one object."""
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True
    pickler.dump(value)
    return part_of(file.getvalue(), refers_to)


def part_numbered(number: int) -> Part | None:
    return None if (reference := _alive.get(number)) is None else reference()
