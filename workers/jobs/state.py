"""The script's snapshot at submission, stored with a job so that its items see what a live call would have.

Version 1 of that is read too.
"""

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workers.errors import WorkersError
from workers.jobs import layout
from workers.jobs.folder import RegistryFolder
from workers.protocol.parcel import Payload
from workers.serialize import homes, pickling
from workers.snapshot.manifest import Entry, Kind, Manifest, Part, Table, described, part_of
from workers.snapshot.surroundings import LaunchSurroundings, checksums
from workers.store import records
from workers.store.records import Damaged, Reader

# Reading version 1 of the state that is stored with a job: a list of what the script had changed.

_UNSURE = "as it was when its module was first seen"


class _Unpickler(pickle.Unpickler):
    """Loads the classes of version 1 as tuples of their fields."""

    def find_class(self, module: str, name: str) -> Any:
        return _Fields if module == "workers.state.description" else super().find_class(module, name)


class _Fields(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


def _from_version_1(number: int, readers: Sequence[Reader]) -> tuple[Part, LaunchSurroundings]:
    def payload(reference: bytes | int) -> Any:
        if isinstance(reference, bytes):
            return reference
        for reader in readers:
            with contextlib.suppress(Damaged):
                return layout.load_payload(reader, reference)
        raise Damaged(f"{readers[0].name} lacks a part of the script's state")

    def opened(reference: bytes | int) -> Any:
        data = payload(reference)
        return _Unpickler(io.BytesIO(data if isinstance(data, bytes) else data.parts[0])).load()

    def changes(scope: tuple[int, bytes | int]) -> dict[homes.Path, Any]:
        """A scope's changes, without those that imports made and will make again."""
        return {
            path: one for path, one in opened(scope[1])[0].items() if not one[1][0].startswith(_UNSURE) and not one[4]
        }

    topics, modules, *_ = opened(number)
    found = {name: {path[0]: payload(one[2]) for path, one in changes(scope).items()} for name, scope in topics.items()}
    variables = {str(name): pickling.loads(value) for name, value in found.pop("environment", {}).items()}
    settings = {name: described({key: (1, value) for key, value in values.items()}) for name, values in found.items()}
    tables = {}
    for name, scope in modules.items():
        entries, parts = dict[homes.Path, Entry](), []
        for path, (count, how, value, *_) in changes(scope).items():
            for depth in range(1, len(path)):
                entries.setdefault(path[:depth], Entry(Kind.ANY, None))
            entries[path] = Entry(Kind.OWN, "it could not be stored")
            if value is not None:
                parts.append(part := part_of(payload(value), number=count))
                entries[path] = Entry(Kind.VALUE, part.reference, count, "", 1, how[0] != "assigned")
        tables[name] = described(Table(entries, {}, {}, ()), parts)
    manifest = Manifest(
        script=1,
        code=described({}).reference,
        tables={name: part.reference for name, part in tables.items()},
        settings={name: part.reference for name, part in settings.items()},
        variables={name: None if value is homes.Absent else value for name, (value, _) in variables.items()},
    )
    first = {name: value for name, (_, value) in variables.items() if value is not homes.Absent}
    folder = pickling.loads(found["folder"][""]) if "folder" in found else None
    return described(manifest, [*tables.values(), *settings.values()]), LaunchSurroundings(folder, checksums(first))


# Storing and reading it

_FILE, _FORMER_VARIABLES = "state.records", "environment.private"
_VERSION = 2
"""The version of the stored state. Version 1, which had no number, held only what the script had changed."""


class StoredSnapshot(NamedTuple):
    number: int
    """The number of the snapshot's own part."""
    files: dict[str, str]
    """For each file of the copied project, where the script has it."""
    folders: list[str]
    """The script's own entries of sys.path."""
    folder: str | None
    inherited: list[int]
    """The checksums of the inherited variables. This and `folder` are as in `LaunchSurroundings`."""
    has_other_code: bool
    """Whether the project was copied again later."""


class StoredScript(NamedTuple):
    """A follower's stand-in for the script: it reads stored parts, since no script is there to ask."""

    fetch: Callable[[int], Payload | None]

    def parts(self, numbers: list[int]) -> list[Payload | None]:
        return [self.fetch(numbers[0]), *[None] * len(numbers[1:])]

    def entry_now(self, home: object) -> None:
        return None

    def variable(self, name: str) -> None:
        return None


def dumps(
    snapshot: Part,
    launch: LaunchSurroundings,
    files: dict[str, str],
    folders: list[str],
    *,
    has_other_code: bool = False,
) -> dict[str, bytes]:
    """The job's files that store a snapshot, by name."""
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


def copied(folder: RegistryFolder, source: str, files: dict[str, str]) -> dict[str, bytes] | None:
    """The snapshot that is stored in `source`, for a new copy of the project. None if the job has none."""
    if (data := folder.read(f"{source}/{_FILE}")) is None:
        return None
    reader = layout.reader_of(data, folder.path(f"{source}/{_FILE}"))
    stored: list[tuple[Any, bytes]] = [(record.label, reader.body(record)) for record in reader]
    if reader.damage or not stored:
        raise records.Damaged(f"{reader.name} is damaged")
    if "version" not in (about := stored[0][0]):
        variables = folder.read(f"{source}/{_FORMER_VARIABLES}")
        snapshot, launch = _from_version_1(
            about["number"], [reader, *([layout.reader_of(variables, reader.name)] if variables else [])]
        )
        return dumps(snapshot, launch, files, list(map(os.fsdecode, about["folders"])), has_other_code=True)
    stored[0] = about | {"files": _encoded(files), "has_other_code": True}, b""
    return {_FILE: records.file_of(stored)}


def _encoded(files: dict[str, str]) -> list[list[bytes]]:
    return [[os.fsencode(path), os.fsencode(origin)] for path, origin in files.items()]


def load(job: str) -> tuple[StoredSnapshot, Callable[[int], Payload | None]]:
    """Read a job's stored snapshot. Also returns the function that reads a part."""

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
    return StoredSnapshot(about["number"], files, folders, folder, about["inherited"], about["has_other_code"]), fetch
