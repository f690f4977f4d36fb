"""What a result depended on. No I/O, and none of the user's objects, so the coordinator can hold these too.

The script makes one `Catalogue` for a map: all that its function can reach. A worker makes a `Trace` for each item:
what it ran and read. The part of the catalogue that the trace leads to, and the trace's facts, are the item's evidence.
"""

import enum
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from workers.evidence import files
from workers.protocol.codec import pack

PYTHON, SET_UP = "Python", "everywhere"
"""The labels that every catalogue has. Others are `model:RATE` for a value, `model:solve()` for a function's code,
`model:Net{}` for a class, `model:*` for a whole module's source, `$NAME` for a variable, and these before a name:
"""
BOUND, CLOSURE, FILE, INCLUDED, PACKAGE, SETTINGS = "bound ", "closure ", "file ", "included ", "package ", "settings "


class Catalogue(NamedTuple):
    function: str
    """The function's name. Results of another function, or other bound arguments, are other work, not out of date."""
    digests: Mapping[str, bytes] = {}
    """The digest of each thing that the function can reach, by label."""
    leads_to: Mapping[str, Sequence[str]] = {}
    roots: Sequence[str] = ()
    """The labels that every item depends on."""
    optional: Sequence[str] = ()
    """The functions that count only for the items that ran them."""
    cached: Sequence[str] = ()
    """The functions that may keep what they have computed. All that they reach counts, whether or not it ran."""
    parameters: Sequence[str] = ()
    """The names of the function's parameters, for a table."""
    former: Mapping[str, Any] | None = None
    """The digests that an earlier release stored. For its results they take the place of the fields above."""

    def counted(self, ran: Collection[str] | None, also: Iterable[str] = (), ignored: Collection[str] = ()) -> set[str]:
        """The labels that an item depended on. If it is not known which functions it `ran`, any may have."""
        idle = set() if ran is None else set(self.optional).difference(ran)
        starts = [*self.roots, *also]
        # What ran counts even if nothing seems to lead to it, unless something that is ignored does.
        starts += set(ran or ()) - self._reached(ignored, ())
        found = self._reached(starts, idle.union(ignored))
        return found | self._reached(found.intersection(self.cached), ignored)

    def _reached(self, starts: Iterable[str], barred: Collection[str]) -> set[str]:
        found = {label for label in starts if label not in barred}
        for label in (waiting := list(found)):
            more = [one for one in self.leads_to.get(label, ()) if one not in found and one not in barred]
            found.update(more)
            waiting += more
        return found


class FactKind(enum.IntEnum):
    READ = 0
    NAMED = 1
    """A file that the item's arguments or its command name."""
    MENTIONED = 2
    """A file that the code or a value names. It counts if that does."""
    WRITTEN = 3
    """A mentioned file that some item has written, so that it is no input."""
    LISTED = files.LISTED
    MATCHED = files.MATCHED
    """A glob pattern."""
    PROBED = files.PROBED
    """Something that the item looked for, as with `os.path.exists`."""
    IMPORTED = 7
    """One of the project's modules that the catalogue did not foresee."""
    LEFT = 8
    """The folder that the item left, on the script's machine."""
    DREW = 9
    """The item drew from the script's generator in this state. Its result holds only for its position in the map."""
    DREW_GLOBAL = 10
    FINISHED = -1
    """A wrapper, never stored, that carries a whole fact to the item's process, which could not make it by itself."""


class Fact(NamedTuple):
    kind: int
    name: str
    digest: bytes | None = None
    """The digest of the contents. None for a file that was not there, and empty if they are not known."""
    stamp: Sequence[int] | None = None
    """A file's size, times and inode. While these are the same, so is the file."""
    folder: int = 0
    """The inode of the folder around it, which shows whether another process sees the same file."""


class Trace(NamedTuple):
    earlier: bytes = b""
    """The id of another trace whose facts hold too: those of what stayed on the worker from item to item."""
    ran: Sequence[str] | None = None
    """The labels of the functions that ran, if that is known."""
    facts: Sequence[Fact] = ()


def packed(value: Catalogue | Trace) -> tuple[bytes, bytes]:
    """The id and the bytes of a catalogue or trace."""
    data = pack(value)
    return hashlib.blake2b(data, digest_size=12).digest(), data


def shown(label: str) -> str:
    """A label as the user would write it."""
    module, has_module, name = label.partition(":")
    if " " in module or not has_module:
        return label.split(" ", 1)[-1].removeprefix("$").rstrip()
    name = name.removesuffix("()").removesuffix("{}").removesuffix("*").removesuffix(".")
    return name if module == "__main__" and name else f"{module}.{name}".removesuffix(".")


def is_among(label: str, names: Collection[str]) -> bool:
    """Whether one of `names` names the label: `RATE` and `model` both name `model.RATE`."""
    text = shown(label)
    if " " in label.partition(":")[0]:
        return text in names
    return any(f".{name}." in f".{text}." for name in names)


class TracePlan(NamedTuple):
    """What a worker is told of a catalogue."""

    token: bytes
    """A token that differs for each run, so that a worker knows which traces that run has had."""
    functions: Sequence[str]
    caches: Sequence[str]
    """The functions that may keep what they have read, and would read it again if they were reset."""
    set_up: Sequence[str]
    """The functions that have run once and for all."""
    modules: Sequence[str]
    strings: Sequence[str]
    """The strings in the function's code and values. Any may name a file."""
