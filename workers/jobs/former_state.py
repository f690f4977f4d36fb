"""Reading version 1 of the state that is stored with a job: a list of what the script had changed."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any

from workers.jobs import layout
from workers.serialize import homes, pickling
from workers.state.manifest import Entry, Kind, Manifest, Part, Table, described, part_of
from workers.state.surroundings import Launch, checksums
from workers.store.records import Damaged, Reader

_UNSURE = "as it was when its module was first seen"


class _Unpickler(pickle.Unpickler):
    """Gives the classes of that version as tuples of their fields."""

    def find_class(self, module: str, name: str) -> Any:
        return _Fields if module == "workers.state.description" else super().find_class(module, name)


class _Fields(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


def converted(number: int, readers: Sequence[Reader]) -> tuple[Part, Launch]:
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
        """Without those that imports made, which they will make again."""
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
    return described(manifest, [*tables.values(), *settings.values()]), Launch(folder, checksums(first))
