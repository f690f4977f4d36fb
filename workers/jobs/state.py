"""The script's snapshot at submission, stored with a job so that its items see what a live call would have."""

import contextlib
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.errors import WorkersError
from workers.jobs import layout
from workers.jobs.folder import Folder
from workers.protocol.parcel import Payload
from workers.state.manifest import Part
from workers.state.surroundings import Launch
from workers.store import records
from workers.store.records import Reader

_FILE, _FORMER_VARIABLES = "state.records", "environment.private"
_VERSION = 2
"""Version 1, which had no number, held only what the script had changed."""


class Stored(NamedTuple):
    number: int
    """Of the snapshot itself."""
    files: dict[str, str]
    """For each file of the copied project, where the script has it."""
    folders: list[str]
    """The script's own entries of sys.path."""
    folder: str | None
    inherited: list[int]
    """These two as in `Launch`."""
    has_other_code: bool
    """Whether the project was copied again later."""


class Script(NamedTuple):
    """For a follower. Nobody is there to be asked."""

    fetch: Callable[[int], Payload | None]

    def parts(self, numbers: list[int]) -> list[Payload | None]:
        return [self.fetch(numbers[0]), *[None] * len(numbers[1:])]

    def entry_now(self, home: object) -> None:
        return None

    def variable(self, name: str) -> None:
        return None


def dumps(
    snapshot: Part, launch: Launch, files: dict[str, str], folders: list[str], *, has_other_code: bool = False
) -> dict[str, bytes]:
    """The job's files, by name."""
    about = {
        "version": _VERSION,
        "number": snapshot.number,
        "files": _encoded(files),
        "folders": list(map(os.fsencode, folders)),
        "folder": launch.folder and os.fsencode(launch.folder),
        "inherited": list(launch.inherited),
        "has_other_code": has_other_code,
    }
    parts: dict[int, Any] = {part.number: part.payload for part in snapshot.with_all_it_needs()}
    code = pickle.loads(parts[snapshot.number]).code
    sources = pickle.loads(parts.get(code, code)).values()
    in_the_copy = {one.text for one in sources} - {one.text for one in sources if one.is_by_path}
    stored: list[tuple[object, Any]] = [(about, b"")]
    for number in [number for number in parts if number not in in_the_copy]:
        with contextlib.suppress(WorkersError):  # it holds a handle. An item that needs it raises
            stored += layout.payload_records(number, parts[number])
    return {_FILE: records.file_of(stored)}


def copied(folder: Folder, source: str, files: dict[str, str]) -> dict[str, bytes] | None:
    """The snapshot that is stored in `source`, for a new copy of the project. None if the job has none."""
    if (data := folder.read(f"{source}/{_FILE}")) is None:
        return None
    reader = layout.reader_of(data, folder.path(f"{source}/{_FILE}"))
    stored: list[tuple[Any, bytes]] = [(record.label, reader.body(record)) for record in reader]
    if reader.damage or not stored:
        raise records.Damaged(f"{reader.name} is damaged")
    if "version" not in (about := stored[0][0]):
        from workers.jobs.former_state import converted

        variables = folder.read(f"{source}/{_FORMER_VARIABLES}")
        snapshot, launch = converted(
            about["number"], [reader, *([layout.reader_of(variables, reader.name)] if variables else [])]
        )
        return dumps(snapshot, launch, files, list(map(os.fsdecode, about["folders"])), has_other_code=True)
    stored[0] = about | {"files": _encoded(files), "has_other_code": True}, b""
    return {_FILE: records.file_of(stored)}


def _encoded(files: dict[str, str]) -> list[list[bytes]]:
    return [[os.fsencode(path), os.fsencode(origin)] for path, origin in files.items()]


def load(job: str) -> tuple[Stored, Callable[[int], Payload | None]]:
    """Also returns the function that reads a part."""

    def fetch(number: int) -> Payload | None:
        with contextlib.suppress(OSError, records.Damaged), open(f"{job}/{_FILE}", "rb") as file:
            return layout.load_payload(Reader(file, file.name), number)
        return None

    with open(f"{job}/{_FILE}", "rb") as file:
        first = next(iter(Reader(file, file.name)), None)
    if first is None or not isinstance(about := first.label, dict):
        raise records.Damaged(f"{file.name} is damaged")
    files = {os.fsdecode(path): os.fsdecode(origin) for path, origin in about["files"]}
    folders, folder = list(map(os.fsdecode, about["folders"])), about["folder"] and os.fsdecode(about["folder"])
    return Stored(about["number"], files, folders, folder, about["inherited"], about["has_other_code"]), fetch
