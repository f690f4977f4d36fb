"""Reading a job's logs. Each element has one file, and each outcome says where in it the item's output ends."""

import itertools
import re
from collections.abc import Iterator

from workers.jobs import layout
from workers.jobs.folder import Folder
from workers.jobs.history import Element, History

_FILES_AT_ONCE = 100


def whole(folder: Folder, history: History) -> str:
    return "".join(_text(data) for _, data in _contents(folder, history))


def of_item(folder: Folder, history: History, item: int) -> str:
    pieces = [
        (path, start, -1 if end is None else end - start)
        for path, element in _files(history)
        for owner, start, end in (_spans(element) if item in element.items else ())
        if owner == item
    ]
    return "".join(_text(data or b"") for data in folder.read_all(pieces))


def search(folder: Folder, history: History, pattern: re.Pattern[str]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for element, data in _contents(folder, history):
        for item, start, end in _spans(element):
            if item >= 0 and (lines := list(filter(pattern.search, _text(data[start:end]).splitlines()))):
                found.setdefault(item, []).extend(lines)
    return dict(sorted(found.items()))


class LogFollower:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def new_lines(self, history: History, *, last: bool) -> Iterator[str]:
        """A line that is not yet complete waits, unless this is the `last` time."""
        paths = [path for path, _ in _files(history)]
        news = self._folder.read_all([(path, self._offsets.get(path, 0), -1) for path in paths])
        for path, data in zip(paths, news, strict=True):
            if data := data and (data if last else data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]):
                self._offsets[path] = self._offsets.get(path, 0) + len(data)
                yield from _text(data).splitlines()


def _files(history: History) -> Iterator[tuple[str, Element]]:
    for submission in history.submissions:
        for number, element in enumerate(submission.elements):
            yield layout.log_file(submission.folder, number), element


def _contents(folder: Folder, history: History) -> Iterator[tuple[Element, bytes]]:
    files = _files(history)
    while some := list(itertools.islice(files, _FILES_AT_ONCE)):
        for (_, element), data in zip(some, folder.read_all([(path, 0, -1) for path, _ in some]), strict=True):
            yield element, data or b""


def _spans(element: Element) -> Iterator[tuple[int, int, int | None]]:
    """Each item that has begun, and where its output starts and ends. The last has the rest of the file."""
    start = 0
    for item in element.items:
        if item not in element.outcomes or item == element.items[-1]:
            yield item, start, None
            return
        end = max(start, element.outcomes[item][0].log_end)
        yield item, start, end
        start = end


def _text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\r\n", "\n")
