"""Prefetching modules: the driver guesses which a worker will import next, and the worker asks for many."""

import collections
import contextlib
import functools
import itertools
import pkgutil
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from workers.protocol import requests
from workers.protocol.codec import pack, unpack
from workers.protocol.parcel import Parcel
from workers.snapshot.cache import read
from workers.snapshot.project import Location, is_of_library

# The modules that a worker is likely to import next, so that it need not ask for them one by one.
# It is a guess, from import statements and from what the script has imported. A wrong one costs only bytes.

Answer = tuple[Any, bool, bytes | None, str] | None
"""The answer to `FindModule`: a location, whether it is the project's, its source, and its digest if compiled."""
_MOST_BYTES = 4 << 20
_MOST_NAMES = 5000
_STATEMENT = re.compile(r"(?:^|[;:])[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]*(\([^)]*\)|[^\n#;]*)", re.MULTILINE)


def choose_modules(
    name: str, has: Collection[str], others: Iterable[str], look_up: Callable[[str], Answer], skipped: Collection[str]
) -> dict[str, Answer]:
    """Answers for `name` and all that it imports, then for the modules beside it, then for `others`.

    Of the library a worker has most already. So for a module of that, only what it imports from there is chosen.

    Args:
        has: the modules that the worker does not need.
        skipped: top-level names that workers never ask about.
    """
    answers: dict[str, Answer] = {}
    seen, room = set[str](), _MOST_BYTES
    in_library = is_of_library(name)
    for root in [name] if in_library else itertools.chain([name], _neighbours(name, look_up), others):
        waiting = collections.deque([root])
        while waiting and len(seen) < _MOST_NAMES:
            if (one := waiting.popleft()) in seen or one == "__main__" or is_of_library(one) != in_library:
                continue
            seen.add(one)
            parent = one.rpartition(".")[0]
            if one.partition(".")[0] in skipped or (parent and not _is_package(look_up(parent))):
                continue
            answer = look_up(one)
            source = (answer and answer[2]) or b""
            if one not in has and len(source) <= room and (answer is not None or not parent):
                answers[one], room = answer, room - len(source)
            if answer and source and (one in answers or one == name):
                waiting += imported_by(source, one if _is_package(answer) else parent)
    return answers


def packed(answers: dict[str, Answer]) -> Parcel:
    return Parcel([memoryview(zlib.compress(pack(list(answers.items())), 1))])


def unpacked(parcel: Parcel) -> dict[str, Answer]:
    return dict(unpack(zlib.decompress(parcel.parts[0])))


def _is_package(answer: Answer) -> bool:
    return answer is not None and (answer[1] or answer[2] is not None) and answer[0][2] is not None


def _neighbours(name: str, look_up: Callable[[str], Answer]) -> Iterator[str]:
    """The modules beside `name` in its package, which may import its plug-ins by name, with no import statement."""
    if (parent := name.rpartition(".")[0]) and (answer := look_up(parent)) is not None:
        yield from (f"{parent}.{module.name}" for module in pkgutil.iter_modules(answer[0][2] or ()))


@functools.lru_cache(_MOST_NAMES)
def imported_by(source: bytes, package: str) -> tuple[str, ...]:
    """The modules that the source may import, with the packages above them.

    Parsing the source properly would hold the script up for seconds.
    """
    found: list[str] = []
    for origin, listed in _STATEMENT.findall(source.decode(errors="replace").replace("\\\n", " ")):
        if dots := len(origin) - len(origin.lstrip(".")):
            origin = f"{package.rsplit('.', dots - 1)[0]}.{origin[dots:]}"
        for words in map(str.split, re.sub(r"#.*|[()]", "", listed).split(",")):
            steps = itertools.takewhile(
                str.isidentifier, filter(None, f"{origin}.{words[0]}".split(".")) if words else ()
            )
            found += itertools.accumulate(steps, "{}.{}".format)
    return tuple(dict.fromkeys(found))


# A worker's questions about modules. Once a call imports several of the project's, it asks for many at once.

_FIRST_LOOK = 2
"""At which of a call's imports of project modules prefetching begins. Many calls need only one module."""


class Prefetcher:
    def __init__(self, client: requests.Asker, call_number: Callable[[], float]) -> None:
        self._client, self._call_number = client, call_number
        self._call, self._asked = 0.0, 0
        self._answers: dict[str, Any] = {}
        self._found: set[str] = set()
        """The names that the driver has a module for."""
        self._sees_files = False
        """Whether the driver's files are in sight, so that one which cannot be read has been removed."""

    def module(self, name: str) -> Any:
        """The answer to `FindModule`."""
        self._note_call()
        if (answer := self._answers.pop(name, self)) is self:
            answer = self._client.ask(requests.FindModule(name))
            if _has_source(answer) and self.note_import(name) and not is_of_library(name):
                self._sees_files = _on_disk(answer) == answer[2]
        elif _has_source(answer) and not is_of_library(name):
            if (source := _on_disk(answer)) == answer[2] or (source is None and not self._sees_files):
                self._client.tell(requests.TookModule(name))
            else:  # this very call may have changed it
                answer = self._client.ask(requests.FindModule(name))
        if answer is not None:
            self._found.add(name)
        return answer

    def note_import(self, name: str, *, is_known: bool = False) -> bool:
        """Count the import of a module that has a source. Returns whether it has asked which modules may follow."""
        self._note_call()
        self._asked += 1
        if is_due := self._asked == _FIRST_LOOK or (self._asked > _FIRST_LOOK and not is_known):
            with contextlib.suppress(Exception):  # a guess that fails must not fail the import
                self._look_ahead(name)
        return is_due

    def _note_call(self) -> None:
        if self._call != (call := self._call_number()):  # a file may have been edited since
            self._call, self._asked, self._answers = call, 0, {}

    def _look_ahead(self, name: str) -> None:

        has = [name, *self._answers, *(one for one in self._found.copy() if one in sys.modules)]
        has += filter(is_of_library, list(sys.modules))
        self._answers |= unpacked(self._client.ask(requests.ModulesAhead(name, has)))


def _on_disk(answer: Any) -> bytes | None:
    return read(Location(*answer[0]).file or "")


def _has_source(answer: Any) -> bool:
    return answer is not None and answer[2] is not None
