"""Reading a job's inputs back, and setting them beside its results."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from workers.api.tables import row_of
from workers.errors import WorkersError
from workers.jobs import layout, results
from workers.jobs.folder import Folder
from workers.jobs.history import History
from workers.jobs.store import Look
from workers.jobs.work import Arguments
from workers.observe.inputs import describe_call, name_the_item
from workers.protocol.parcel import Parcel
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.store.records import Damaged, Reader, Record
from workers.store.uses import parameters_of
from workers.store.values import PYTHON

_CODE_LOADERS = (b"\x8c\x07marshal", b"\x8c\x08CodeType")
"""A pickle that holds compiled code has one of these strings."""


class StoredWork:
    """A job's work.records, with its latest code. Its methods raise WorkersError."""

    def __init__(self, folder: Folder, history: History) -> None:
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

    def item(self, item: int) -> Arguments:
        chunk, position = divmod(item, self._spec.chunk_size)
        if self._last[0] != chunk:
            self._last = chunk, self._load(chunk, f"The input of item {item} of {self._name!r}")
        args, kwargs = self._last[1][position]
        return args, kwargs

    def shown(self, item: int) -> Arguments:
        """Without the text of a command's script."""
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
            results.note_modules(error, self._folder, self._spec)
            raise error from cause


def load(folder: Folder, history: History) -> list[Arguments]:
    with contextlib.closing(StoredWork(folder, history)) as work:
        return list(map(work.shown, range(history.spec.count)))


def calls(folder: Folder, history: History, items: Iterable[int]) -> Iterator[tuple[tuple[Any, ...] | None, str]]:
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


def name_item(error: Exception, folder: Folder, history: History, item: int) -> None:
    [(args, _)] = calls(folder, history, [item])
    name_the_item(error, history.spec.title, item, args)


def table(folder: Folder, look: Look) -> list[dict[str, Any]]:
    history, values = look.history, results.values(folder, look.history)
    names, rows = _parameters(folder, history), []
    each = zip(load(folder, history), look.status.items, history.places, strict=True)
    for item, ((args, kwargs), status, (submission, _)) in enumerate(each):
        revision = history.code(submission).spec.revision
        rows.append(row_of(names, args, kwargs, status, values.get(item), revision))
    return rows


def _parameters(folder: Folder, history: History) -> list[str]:
    spec = history.code().spec
    if spec.kind == "command":
        return ["command"]
    if spec.parameters is not None:
        return spec.parameters
    with contextlib.suppress(WorkersError), contextlib.closing(StoredWork(folder, history)) as work:
        return parameters_of(work.function())
    return []
