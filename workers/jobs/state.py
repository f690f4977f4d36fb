"""The driver's state at submission, stored with a job so that its items see what a live call would have."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workers.errors import WorkersError
from workers.jobs import layout
from workers.jobs.folder import Folder
from workers.journal import records
from workers.journal.records import Reader
from workers.protocol.parcel import Payload
from workers.state.description import Part

_PUBLIC, _PRIVATE = "state.records", "environment.private"


class Stored(NamedTuple):
    number: int
    """Of the state itself."""
    import_states: dict[str, int]
    files: dict[str, str]
    """For each file of the copied project, where the script has it."""
    folders: list[str]
    """The script's own entries of sys.path."""


def dumps(state: Part, at_import: dict[str, Part], files: dict[str, str], folders: list[str]) -> dict[str, bytes]:
    """The job's files, by name."""
    about = {
        "number": state.number,
        "import_states": {name: part.number for name, part in at_import.items()},
        "files": _encoded(files),
        "folders": list(map(os.fsencode, folders)),
    }
    stored: dict[str, list[tuple[object, Any]]] = {_PUBLIC: [(about, b"")]}
    for part in _with_their_parts([state, *at_import.values()]):
        with contextlib.suppress(WorkersError):  # it holds a handle. An item that needs it is told.
            labelled = layout.payload_records(part.number, part.payload)
            stored.setdefault(_PRIVATE if part.private else _PUBLIC, []).extend(labelled)
    return {name: records.file_of(contents) for name, contents in stored.items()}


def copied(folder: Folder, source: str, files: dict[str, str]) -> dict[str, bytes] | None:
    """The state that is stored in `source`, for a new copy of the project. None if the job has none."""
    if (public := folder.read(f"{source}/{_PUBLIC}")) is None:
        return None
    reader = layout.reader_of(public, folder.path(f"{source}/{_PUBLIC}"))
    stored: list[tuple[Any, bytes]] = [(record.label, reader.body(record)) for record in reader]
    if reader.damage or not stored:
        raise records.Damaged(f"{reader.name} is damaged")
    stored[0] = stored[0][0] | {"files": _encoded(files)}, b""
    private = folder.read(f"{source}/{_PRIVATE}")
    return {_PUBLIC: records.file_of(stored), **({_PRIVATE: private} if private else {})}


def _encoded(files: dict[str, str]) -> list[list[bytes]]:
    return [[os.fsencode(path), os.fsencode(origin)] for path, origin in files.items()]


def load(job: str) -> tuple[Stored, Callable[[int], Payload | None]]:
    """Also returns the function that reads a part."""

    def fetch(number: int) -> Payload | None:
        for name in (_PUBLIC, _PRIVATE):
            with contextlib.suppress(OSError, records.Damaged), open(f"{job}/{name}", "rb") as file:
                return layout.load_payload(Reader(file, file.name), number)
        return None

    with open(f"{job}/{_PUBLIC}", "rb") as file:
        first = next(iter(Reader(file, file.name)), None)
    if first is None or not isinstance(first.label, dict):
        raise records.Damaged(f"{file.name} is damaged")
    files = {os.fsdecode(path): os.fsdecode(origin) for path, origin in first.label["files"]}
    folders = list(map(os.fsdecode, first.label["folders"]))
    return Stored(first.label["number"], first.label["import_states"], files, folders), fetch


def _with_their_parts(states: Sequence[Part]) -> list[Part]:
    """Those that are fetched by number."""
    found = {state.number: state for state in states}
    waiting = list(found.values())
    for part in waiting:
        for inner in part.refers_to:
            if inner.number not in found:
                found[inner.number] = inner
                waiting.append(inner)
    tops = {state.number for state in states}
    return [part for number, part in found.items() if number in tops or part.reference == number]
