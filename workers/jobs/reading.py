"""Reading a job back: its results, its logs and its inputs."""

import contextlib
import itertools
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from workers.errors import LaunchError, WorkerLost, WorkersError
from workers.jobs import layout, outcomes
from workers.jobs.folder import RegistryFolder
from workers.jobs.history import Element, JobHistory
from workers.jobs.store import Look
from workers.jobs.work import Arguments
from workers.maps.job import JobCancelled, add_exit_codes, row_of
from workers.observe import tail
from workers.observe.notices import flush_notices, notify_once
from workers.observe.text import as_text, describe_call, name_the_item
from workers.protocol.parcel import Parcel
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.store.records import Damaged, Reader, Record
from workers.store.uses import parameters_of
from workers.store.values import PYTHON

# Reading the values and exceptions of a job's items.

_BYTES_AT_ONCE = 16 << 20
_TAIL_BYTES = 8000


class _StoredValue(NamedTuple):
    item: int
    path: str
    offset: int
    size: int
    checksum: int
    due: float
    """The time by which the value is visible on every host."""


def values(folder: RegistryFolder, history: JobHistory, *, leave_out_unreadable: bool = False) -> dict[int, Any]:
    """The values of the items that are done."""
    _pass_notices_on(history)
    found = {}
    for place, body in _bodies(folder, _stored_values(history, "done")):
        try:
            what = f"The result of item {place.item} of {history.name!r}"
            found[place.item] = outcomes.loads_value(_verified(folder, place, body), what)
        except WorkersError as error:
            if not leave_out_unreadable:
                note_modules(error, folder, history.code(history.places[place.item][0]).spec)
                raise
    return found


def note_modules(error: WorkersError, folder: RegistryFolder, spec: layout.Spec) -> None:
    """Add a note of where the job's modules are, to an error in loading something stored."""
    if isinstance(error.__cause__, ImportError | AttributeError) and "project" in spec.code:
        error.add_note(f"The job's own modules are in {folder.path(spec.code['project'])}.")


def error_of_item(folder: RegistryFolder, look: Look, item: int) -> Exception:
    """What `result` raises for an item that did not succeed."""
    history, status = look.history, look.status.items[item]
    _pass_notices_on(history)
    if stored := [place for place in _stored_values(history, "failed") if place.item == item]:
        place, body = next(_bodies(folder, stored))
        own = outcomes.loads_error(_verified(folder, place, body))
        if history.spec.kind == "command":
            own.add_note(_last_output(folder, history, item).strip())
        return own
    text = f"The job {history.name!r} has no result. {status.reason}"
    if status.state == "cancelled":
        return JobCancelled(text)
    submission, number = history.places[item]
    has_outcome = item in submission.elements[number].outcomes
    kind = WorkerLost if status.state == "lost" else WorkersError if has_outcome else LaunchError
    return kind(text + _last_output(folder, history, item))


def _pass_notices_on(history: JobHistory) -> None:
    for submission in history.submissions:
        for topic, text in submission.facts_named(layout.NOTICE):
            notify_once(topic, as_text(f"in the job {history.name!r}, {text}"))
    flush_notices()


def _last_output(folder: RegistryFolder, history: JobHistory, item: int) -> str:
    submission, number = history.places[item]
    path, found = layout.log_file(submission.folder, number), submission.elements[number].outcomes.get(item)
    end = found[0].log_end if found else None
    data = (
        folder.read(path, -_TAIL_BYTES)
        if end is None
        else folder.read(path, max(0, end - _TAIL_BYTES), min(end, _TAIL_BYTES))
    )
    return tail.quote(f"The end of its log, {folder.path(path)}", (data or b"").decode(errors="replace"))


def _stored_values(history: JobHistory, state: str) -> list[_StoredValue]:
    places = []
    for item, (submission, number) in enumerate(history.places):
        element = submission.elements[number]
        outcome, path = element.outcomes.get(item) or (None, "")
        if outcome and outcome.state == state and outcome.value:
            seen = 0 if submission.plan.local else element.last_run.get("seen", 0)
            offset, size, checksum = outcome.value
            file = f"{path.removesuffix('.states')}.values"
            places.append(_StoredValue(item, file, offset, size, checksum, seen + layout.BEAT + layout.FILE_DELAY))
    return places


def _bodies(folder: RegistryFolder, places: Sequence[_StoredValue]) -> Iterator[tuple[_StoredValue, bytes | None]]:
    start = size = 0
    for stop, place in enumerate(places, 1):
        if (size := size + place.size) >= _BYTES_AT_ONCE or stop == len(places):
            some = places[start:stop]
            yield from zip(some, folder.read_all([(one.path, one.offset, one.size) for one in some]), strict=True)
            start, size = stop, 0


def _verified(folder: RegistryFolder, place: _StoredValue, body: bytes | None) -> bytes:
    """A value's bytes, once they match its checksum. On NFS they may at first be missing, short or zeros."""
    while body is None or len(body) != place.size or zlib.crc32(body) != place.checksum:
        if time.time() > place.due or (body and len(body) == place.size and body[-1]):
            raise Damaged(
                f"The result of item {place.item} in {folder.path(place.path)} is {'damaged' if body else 'missing'}. "
                f"`resubmit(items=[{place.item}])` computes it again."
            )
        time.sleep(0.5)
        body = folder.read(place.path, place.offset, place.size)
    return body


# Reading a job's logs. Each element has one file, and each outcome says where in it the item's output ends.

_FILES_AT_ONCE = 100


def whole_log(folder: RegistryFolder, history: JobHistory) -> str:
    return "".join(_text(data) for _, data in _contents(folder, history))


def log_of_item(folder: RegistryFolder, history: JobHistory, item: int) -> str:
    pieces = [
        (path, start, -1 if end is None else end - start)
        for path, element in _files(history)
        for owner, start, end in (_spans(element) if item in element.items else ())
        if owner == item
    ]
    return "".join(_text(data or b"") for data in folder.read_all(pieces))


def search_logs(folder: RegistryFolder, history: JobHistory, pattern: re.Pattern[str]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for element, data in _contents(folder, history):
        for item, start, end in _spans(element):
            if item >= 0 and (lines := list(filter(pattern.search, _text(data[start:end]).splitlines()))):
                found.setdefault(item, []).extend(lines)
    return dict(sorted(found.items()))


class LogFollower:
    def __init__(self, folder: RegistryFolder) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def new_lines(self, history: JobHistory, *, last: bool) -> Iterator[str]:
        """The lines logged since the last call. An incomplete line waits, unless this is the `last` time."""
        paths = [path for path, _ in _files(history)]
        news = self._folder.read_all([(path, self._offsets.get(path, 0), -1) for path in paths])
        for path, data in zip(paths, news, strict=True):
            if data := data and (data if last else data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]):
                self._offsets[path] = self._offsets.get(path, 0) + len(data)
                yield from _text(data).splitlines()


def _files(history: JobHistory) -> Iterator[tuple[str, Element]]:
    for submission in history.submissions:
        for number, element in enumerate(submission.elements):
            yield layout.log_file(submission.folder, number), element


def _contents(folder: RegistryFolder, history: JobHistory) -> Iterator[tuple[Element, bytes]]:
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


# Reading a job's inputs back, and setting them beside its results.

_CODE_LOADERS = (b"\x8c\x07marshal", b"\x8c\x08CodeType")
"""Strings of which a pickle has at least one if it holds compiled code."""


class StoredWork:
    """A job's work.records, with its latest code. Its methods raise WorkersError."""

    def __init__(self, folder: RegistryFolder, history: JobHistory) -> None:
        self._folder, self._name = folder, history.name
        place, self._spec = history.code()
        path = f"{place}/{layout.WORK_FILE}"
        self._file = folder.open(path)
        self._reader = Reader(self._file, folder.path(path))
        self._records: dict[object, list[Record]] = {}
        for record in self._reader:
            self._records.setdefault(record.label, []).append(record)
        self._last: tuple[int, list[Arguments]] = (-1, [])

    def close(self) -> None:
        self._file.close()

    def function(self) -> Any:
        return self._load("function", f"The function of {self._name!r}")

    def folders(self) -> Any:
        return self._load("folders", "The function for folder=")

    def item(self, item: int) -> Arguments:
        chunk, position = divmod(item, self._spec.chunk_size)
        if self._last[0] != chunk:
            self._last = chunk, self._load(chunk, f"The input of item {item} of {self._name!r}")
        args, kwargs = self._last[1][position]
        return args, kwargs

    def shown(self, item: int) -> Arguments:
        """An item's arguments as the user is shown them, without the text of a command's script."""
        args, kwargs = self.item(item)
        return args[:1] if self._spec.kind == "command" else args, kwargs

    def _load(self, label: object, what: str) -> Any:
        if label not in self._records or self._reader.damage:
            raise Damaged(f"{self._reader.name} is damaged")
        parts = [bytearray(self._reader.body(record)) for record in self._records[label]]
        try:
            if self._spec.python != PYTHON and any(name in parts[0] for name in _CODE_LOADERS):  # it could crash us
                raise ValueError(f"it holds code of a script under Python {self._spec.python}, and this is {PYTHON}")
            return pickling.loads_into(Parcel([memoryview(part) for part in parts]), None).value
        except Exception as cause:
            error = payload_error(what, "loaded", cause)
            note_modules(error, self._folder, self._spec)
            raise error from cause


def load_inputs(folder: RegistryFolder, history: JobHistory) -> list[Arguments]:
    with contextlib.closing(StoredWork(folder, history)) as work:
        return list(map(work.shown, range(history.spec.count)))


def calls_as_text(
    folder: RegistryFolder, history: JobHistory, items: Iterable[int]
) -> Iterator[tuple[tuple[Any, ...] | None, str]]:
    """Each item's arguments, and its call as text. None and no text where they cannot be loaded."""
    work = None
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(WorkersError):
            work = stack.enter_context(contextlib.closing(StoredWork(folder, history)))
        unreadable = -1
        for item in items:
            args = None
            if work is not None and item // history.spec.chunk_size != unreadable:
                try:
                    args = work.shown(item)[0]
                except WorkersError:
                    unreadable = item // history.spec.chunk_size
            yield args, "" if args is None else describe_call(history.spec.title, args)


def name_item(error: Exception, folder: RegistryFolder, history: JobHistory, item: int) -> None:
    [(args, _)] = calls_as_text(folder, history, [item])
    name_the_item(error, history.spec.title, item, args)


def table(folder: RegistryFolder, look: Look) -> list[dict[str, Any]]:
    history, found = look.history, values(folder, look.history)
    names, rows = _parameters(folder, history), []
    each = zip(load_inputs(folder, history), look.status.items, history.places, strict=True)
    for item, ((args, kwargs), status, (submission, _)) in enumerate(each):
        revision = history.code(submission).spec.revision
        rows.append(row_of(names, args, kwargs, status, found.get(item), revision))
    if history.spec.kind == "map":
        add_exit_codes(rows, _readable_errors(folder, history))
    return rows


def _readable_errors(folder: RegistryFolder, history: JobHistory) -> dict[int, Exception]:
    errors = {}
    for place, body in _bodies(folder, _stored_values(history, "failed")):
        with contextlib.suppress(Damaged):
            errors[place.item] = outcomes.loads_error(_verified(folder, place, body))
    return errors


def _parameters(folder: RegistryFolder, history: JobHistory) -> list[str]:
    spec = history.code().spec
    if spec.kind == "command":
        return ["command"]
    if spec.parameters is not None:
        return spec.parameters
    with contextlib.suppress(WorkersError), contextlib.closing(StoredWork(folder, history)) as work:
        return parameters_of(work.function())
    return []
