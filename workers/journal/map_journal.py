"""The journal of a map: a folder with one record file for each run that added results."""

import contextlib
import os
import pickle
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workers.errors import WorkersError
from workers.journal import keys, uses, values
from workers.journal.lock import Busy, Lock
from workers.journal.records import Damaged, Reader, Record, Stretch, Writer
from workers.serialize.failures import payload_error
from workers.signal_handlers import undisturbed

_FILE_NAME = re.compile(r"(\d+)\.records")
_PLACE = struct.Struct(">IQQQI")
"""A result's file, index in its map, offset, size and checksum: compact, and big-endian so that places sort."""
_WITH_BODY = struct.Struct(">IQ")
"""A small result needs no second reading: its place is the first two of those, and then its pickle."""
_IS_BODY = pickle.PROTO[0]
"""How a pickle begins, and no offset does."""


class MapJournal:
    """Gives a map the results of earlier runs, and records the new ones. Raises WorkersError.

    Each recorded result is handed out once per run: a hundred equal items of a random function stay a hundred samples.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        f: Callable[..., Any],
        *,
        star: bool,
        key: Callable[..., Any] | None,
        seed: int | None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"journal takes the path of a folder, not {folder!r}")
        if key is not None and not callable(key):
            raise TypeError(f"key takes a function of an item's arguments, not {key!r}")
        self._folder = os.path.abspath(os.path.expanduser(folder))
        self._star, self._key, self._seed = star, key, seed
        self._about: dict[str, Any] = {
            "function": keys.function_name(f),
            "fingerprint": keys.fingerprint(f),
            "python": values.PYTHON,
            "bound": uses.bound_arguments(f),
            "uses": uses.uses_of(f),
        }
        self._other_arguments: list[str] = []
        """The bound arguments that were different in runs whose results are passed over."""
        self._paths: list[str] = []
        self._places: dict[bytes, bytes] = {}
        self._further_places: dict[bytes, list[bytes]] = {}
        """Of keys that have several results, the last to be handed out first."""
        self._awaited: dict[int, bytes] = {}
        self._warned: set[str] = set()
        self._writer: Writer | None = None
        self._resources = contextlib.ExitStack()

    def open(self) -> None:
        """The caller must `close` it, also if this raises."""
        with self._explained("opened"):
            os.makedirs(self._folder, exist_ok=True)
            undisturbed(lambda: self._resources.callback(Lock(os.path.join(self._folder, "lock")).close))
            numbered = (_FILE_NAME.fullmatch(name) for name in os.listdir(self._folder))
            files = sorted((int(found[1]), found[0]) for found in numbered if found)
            for _, name in files:
                self._index(os.path.join(self._folder, name))
        self._next_number = files[-1][0] + 1 if files else 1
        if self._other_arguments and not self._places:
            self._warn_once(
                "bound",
                f"The function has changed: the journal {self._folder} holds results for other values of its bound"
                f" arguments ({uses.listed(sorted(set(self._other_arguments)))}). They are kept, and not used.",
            )
        for key_, further in self._further_places.items():
            further.append(self._places.pop(key_))
            further.sort(reverse=True)

    def recall(self, indices: Sequence[int], items: Sequence[Any]) -> dict[int, Any]:
        """The recorded values among `items`, by index. The others may be recorded later."""
        is_plain = not self._star and self._key is None and self._seed is None
        names = (is_plain and keys.keys_of_lone_scalars(items)) or list(map(self._key_of, indices, items))
        wanted = zip(indices, names, strict=True)
        known: dict[int, Any] = {}
        if not self._places and not self._further_places:
            self._awaited.update(wanted)
            return known
        if (loaded := self._all_in_memory(names)) is not None:
            return dict(zip(indices, loaded, strict=True))
        with self._explained("read"), contextlib.ExitStack() as opened:
            readers: dict[int, Reader] = {}
            for index, key in wanted:
                while index not in known and (place := self._take_place(key)):
                    if place[_WITH_BODY.size] == _IS_BODY:
                        path = self._paths[_WITH_BODY.unpack_from(place)[0]]
                        known.update(self._unpickle(index, path, place[_WITH_BODY.size :]))
                        continue
                    number, _, *where = _PLACE.unpack(place)
                    if number not in readers:
                        path = self._paths[number]
                        readers[number] = Reader(opened.enter_context(open(path, "rb")), path)
                    known.update(self._load(index, readers[number], Record(None, *where)))
                if index not in known:
                    self._awaited[index] = key
        return known

    def record(self, indices: Sequence[int], values: Sequence[Any]) -> None:
        records: list[tuple[object, bytes]] = [
            ([self._awaited.pop(index), index], _dumps(index, value))
            for index, value in zip(indices, values, strict=True)
        ]
        with self._explained("written"):
            (self._writer or self._begin_file()).append(records)

    def close(self) -> None:
        with self._explained("written"):
            undisturbed(self._resources.close)

    def _all_in_memory(self, names: list[bytes]) -> list[Any] | None:
        """The usual resume of many small results, at a fraction of the cost. None if any needs more care."""
        with contextlib.suppress(Exception):
            places = list(map(self._places.__getitem__, names))
            if {place[_WITH_BODY.size] for place in places} == {_IS_BODY} and len(set(names)) == len(names):
                loaded = [pickle.loads(place[_WITH_BODY.size :]) for place in places]
                for name in names:
                    del self._places[name]
                return loaded
        return None

    def _begin_file(self) -> Writer:
        while True:
            try:
                writer = Writer(os.path.join(self._folder, f"{self._next_number:06}.records"))
                break
            except FileExistsError:  # a second writer, where the file system has no locks
                self._next_number += 1
        self._resources.callback(writer.close)
        writer.append([(self._about, b"")])
        self._writer = writer
        return writer

    def _index(self, path: str) -> None:
        number = len(self._paths)
        self._paths.append(path)
        with open(path, "rb") as file:
            reader = Reader(file, path)
            for found in reader.scan(in_stretches=True):
                if isinstance(found, Stretch):
                    begin = _WITH_BODY.pack
                    places = [begin(number, label[1]) + body for label, body in zip(*found, strict=True)]
                    self._add_places([label[0] for label in found.labels], places)
                    continue
                label, offset, size, checksum = found
                if isinstance(label, dict):
                    if other := self._differently_bound(label):
                        self._other_arguments += other
                        return
                    self._compare(label)
                    continue
                self._add_places([label[0]], [_PLACE.pack(number, label[1], offset, size, checksum)])
        if reader.damage:
            self._warn_of_damage(path, reader.damage[0])

    def _add_places(self, names: list[bytes], places: list[bytes]) -> None:
        if (first := list(map(self._places.setdefault, names, places))) != places:
            for name, place, kept in zip(names, places, first, strict=True):
                if kept is not place:
                    self._further_places.setdefault(name, []).append(place)

    def _differently_bound(self, earlier: dict[str, Any]) -> list[str]:
        bound: dict[str, str] = self._about["bound"]
        if "bound" in earlier:
            return [name for name in bound | earlier["bound"] if bound.get(name) != earlier["bound"].get(name)]
        # A file without that field has only the fingerprint, which cannot tell other arguments from other code.
        differs = earlier["python"] == values.PYTHON and earlier["fingerprint"] != self._about["fingerprint"]
        return list(bound) if differs else []

    def _compare(self, earlier: dict[str, Any]) -> None:
        comparable = earlier["python"] == values.PYTHON
        names = uses.changed(earlier.get("uses", {}), self._about["uses"]) if comparable else []
        telling = "fingerprint" if comparable else "function"
        if names or earlier[telling] != self._about[telling]:
            which = f", which differed in {uses.listed(names)}" if names else ""
            self._warn_once(
                "changed",
                f"The function has changed: the journal {self._folder} holds results of another version of "
                f"{earlier['function']}{which}. They are used all the same. To compute them anew, use another folder.",
            )

    def _key_of(self, index: int, item: Any) -> bytes:
        arguments = tuple(item) if self._star else (item,)
        name = arguments if self._key is None else self._key(*arguments)
        try:
            return keys.key_of(name if self._seed is None else (name, self._seed, index))
        except Exception as error:
            raise WorkersError(
                f"Item {index} cannot be named in the journal ({type(error).__name__}: {error}). Pass key=, a function "
                "that takes an item's arguments and returns something simple that identifies it."
            ) from error

    def _take_place(self, key: bytes) -> bytes | None:
        further = self._further_places.get(key)
        return further.pop() if further else self._places.pop(key, None)

    def _load(self, index: int, reader: Reader, record: Record) -> dict[int, Any]:
        try:
            data = reader.body(record)
        except Damaged:
            self._warn_of_damage(reader.name, record.offset)
            return {}
        return self._unpickle(index, reader.name, data)

    def _unpickle(self, index: int, path: str, data: bytes) -> dict[int, Any]:
        try:
            return {index: pickle.loads(data)}
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
        self._warn_once("unloadable", f"Results in {path} cannot be loaded, so their items run again: {why}")
        return {}

    def _warn_of_damage(self, path: str, offset: int) -> None:
        self._warn_once(
            path, f"{path} is damaged at byte {offset}. Its other results are kept, and the missing items run again."
        )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Busy as holder:
            raise WorkersError(
                f"The journal {self._folder} is in use by another map, in {holder}. Give each map its own folder."
            ) from None
        except OSError as error:
            why = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror or error
            kept = " What it had recorded is kept: the same map will go on from there." if verb == "written" else ""
            raise WorkersError(f"The journal {self._folder} cannot be {verb}: {why}.{kept}") from error


def _dumps(index: int, value: object) -> bytes:
    with contextlib.suppress(Exception):  # classes by name where that works: the same script will read them
        return values.dumps_by_name(value)
    try:
        return values.dumps(value)
    except Exception as error:
        raise payload_error(f"The result of item {index}", "stored in the journal", error) from error
