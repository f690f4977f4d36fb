"""Bundles on disk, each in a record file of its own. docs/api.md gives the format."""

import contextlib
import functools
import hashlib
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping

from managers import janitor
from workers.coordinator.channels import Channel
from workers.coordinator.keeping import Kept
from workers.coordinator.values import HeldValue, Shared
from workers.net.link import nothing
from workers.protocol.bundles import bundle
from workers.protocol.parcel import Parcel, Ref, copy_of
from workers.snapshot import cache
from workers.store import records
from workers.threads import when_collected

Outline = tuple[list[int], list[int]]
"""The sizes of a parcel's parts, and the keys of its refs."""
_VALUES, _CONTENTS = "values", "contents"


class BundleFiles:
    """A folder of bundles, with the shared values that they mention. Its methods block, and raise OSError."""

    def __init__(self, folder: str, revive: Callable[[int, Parcel], HeldValue]) -> None:
        """`revive` makes a value from its key and its entry. With no `folder`, it has one until `close`."""
        self._call_off_removal: Callable[[], None] | None = None
        if not folder:
            folder = tempfile.mkdtemp(prefix="hpc-workers-")
            self._call_off_removal = janitor.guard(janitor.removal_of(folder), os.environ)
        self.folder, self._revive = folder, revive
        self._unwritten: dict[str, tuple[str, object, Parcel, Callable[[], None]]] = {}
        self._values: weakref.WeakSet[Ref] = weakref.WeakSet()
        """The values that are on disk."""
        self.mentioned: weakref.WeakSet[Ref] = weakref.WeakSet()
        """The kept values and channels that entries refer to. They change, so only `put_contents` stores them."""
        self.damaged: list[str] = []

    def put(self, kind: str, key: object, parcel: Parcel, *, sync: bool = True) -> None:
        """Write an entry. Readers see the old one or the new one, whenever this process ends."""
        self.replace(key, {kind: parcel}, (), sync=sync)

    def replace(
        self, key: object, entries: Mapping[str, Parcel], old_kinds: Collection[str], *, sync: bool = True
    ) -> None:
        """Put these entries, by kind, in place of the key's old ones. If one cannot be written, nothing changes."""
        paths = {kind: self._path(kind, key) for kind in entries}
        with contextlib.ExitStack() as drafts:
            for kind, path in reversed(paths.items()):  # so that they appear in the order given
                outline, body = self.flatten(entries[kind])
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                with open(drafts.enter_context(cache.drafted(path)), "xb") as file:
                    file.writelines([records.first_line(), records.encode(os.urandom(4), outline, body), body])
                    file.flush()
                    if sync:
                        os.fsync(file.fileno())
        for path in paths.values():
            self._unwritten.pop(path, None)
        for kind in set(old_kinds) - entries.keys():
            self.remove(kind, key)

    def put_contents(self) -> None:
        """Store the channels and the moved kept values that entries refer to, directly or not, when possible."""
        for value in HeldValue.reachable_from(self.mentioned):
            if isinstance(value, Kept | Channel) and value not in self._values and (contents := value.contents):
                stored = functools.partial(self._values.add, value)
                self.put_when_possible(_CONTENTS, value.key, contents, stored)

    def put_when_possible(self, kind: str, key: object, parcel: Parcel, then: Callable[[], None] = nothing) -> None:
        """Write an entry now, or when there is room: it is needed only once this process has ended. Never raises."""
        self._unwritten[self._path(kind, key)] = kind, key, parcel, then
        self.catch_up()

    def catch_up(self) -> OSError | None:
        """Write what is still waiting for room. Returns why that cannot be done."""
        try:
            for kind, key, parcel, then in list(self._unwritten.values()):
                self.put(kind, key, parcel, sync=then is not nothing)
                then()
        except OSError as error:
            return error
        return None

    def close(self) -> None:
        if self._call_off_removal is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            self._call_off_removal()

    def remove(self, kind: str, key: object) -> None:
        self._unwritten.pop(self._path(kind, key), None)
        _remove(self._path(kind, key))

    def load(self, kind: str) -> Iterator[Parcel]:
        """The entries of one kind. Those that cannot be read are left out, and listed in `damaged`."""
        for path in self._paths(kind):
            if ".draft" in os.path.basename(path):
                _remove(path)
            elif (parcel := self._read(path)) is not None:
                yield parcel

    def clear(self, kind: str) -> None:
        for path in self._paths(kind):
            _remove(path)

    def drop_unused_values(self) -> None:
        """Remove the stored values that no entry mentions. Call it once all has been loaded."""
        for kind in (_VALUES, _CONTENTS):
            for path in set(self._paths(kind)) - {self._path(kind, ref.key) for ref in self._values}:
                _remove(path)

    def flatten(self, parcel: Parcel) -> tuple[Outline, bytes]:
        for ref in parcel.refs:
            if isinstance(ref, Kept | Channel):
                self.mentioned.add(ref)
            elif isinstance(ref, Shared) and ref not in self._values:
                self.put(_VALUES, ref.key, bundle(None, [ref.payload]))
                self._keep_while_it_lives(_VALUES, ref)
        return (list(map(len, parcel.parts)), [ref.key for ref in parcel.refs]), b"".join(parcel.parts)

    def rebuild(self, outline: Outline, body: bytes | memoryview, find: Callable[[int], Ref] | None = None) -> Parcel:
        sizes, keys = outline
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return Parcel([copy_of(memoryview(body)[start:end]) for start, end in ends], list(map(find or self.ref, keys)))

    def ref(self, key: int) -> Ref:
        """The value with this key. For a channel or kept value that died with its coordinator, a ref to nothing."""
        return (
            HeldValue.with_key(key) or self._load_value(_VALUES, key) or self._load_value(_CONTENTS, key) or _bare(key)
        )

    def _load_value(self, kind: str, key: int) -> HeldValue | None:
        if not os.path.exists(path := self._path(kind, key)) or (parcel := self._read(path, _bare)) is None:
            return None
        self._keep_while_it_lives(kind, value := self._revive(key, parcel))
        for payload in value.payloads:  # only now, as a channel's item may mention that very channel
            if isinstance(payload, Parcel):
                payload.refs = [self.ref(ref.key) for ref in payload.refs]
        if kind == _CONTENTS:
            self.mentioned.add(value)
        if isinstance(value, Channel):
            value.before_change = functools.partial(self._drop_contents, key)
        return value

    def _drop_contents(self, key: int) -> None:
        """Remove a channel's stored items. If this coordinator dies, the next must not hand out those already taken."""
        self._values.discard(self.ref(key))
        self.remove(_CONTENTS, key)

    def _keep_while_it_lives(self, kind: str, ref: Ref) -> None:
        self._values.add(ref)
        when_collected(ref, _remove, self._path(kind, ref.key))

    def _read(self, path: str, find: Callable[[int], Ref] | None = None) -> Parcel | None:
        with contextlib.suppress(records.Damaged), open(path, "rb") as file:
            reader = records.Reader(file, path)
            for record in reader:
                return self.rebuild(record.label, reader.body(record), find)
        self.damaged.append(path)
        return None

    def _paths(self, kind: str) -> list[str]:
        folder = os.path.join(self.folder, kind)
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))] if os.path.isdir(folder) else []

    def _path(self, kind: str, key: object) -> str:
        return os.path.join(self.folder, kind, hashlib.sha256(ascii(key).encode()).hexdigest()[:32])


def _bare(key: int) -> Ref:
    return Ref(key, None)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
