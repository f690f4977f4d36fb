"""The modules that a worker is likely to import next, so that it need not ask for them one by one.

It is a guess, from import statements and from what the script has imported. A wrong one costs only bytes.
"""

import collections
import functools
import itertools
import pkgutil
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from workers.protocol.codec import pack, unpack
from workers.protocol.parcel import Parcel
from workers.shipping.project import is_of_library

Answer = tuple[Any, bool, bytes | None, str] | None
"""To `FindModule`: a location, whether it is the project's, its source, and its digest if it is compiled."""
_MOST_BYTES = 4 << 20
_MOST_NAMES = 5000
_STATEMENT = re.compile(r"(?:^|[;:])[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]*(\([^)]*\)|[^\n#;]*)", re.MULTILINE)


def choose(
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
    """A package that imports its plug-ins by their names has no statement for them."""
    if (parent := name.rpartition(".")[0]) and (answer := look_up(parent)) is not None:
        yield from (f"{parent}.{module.name}" for module in pkgutil.iter_modules(answer[0][2] or ()))


@functools.lru_cache(_MOST_NAMES)
def imported_by(source: bytes, package: str) -> tuple[str, ...]:
    """With the packages above them. Parsing the source properly would hold the script up for seconds."""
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
