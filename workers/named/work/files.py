"""The files that a named cluster keeps: inputs for when their script has gone, and outputs until it is back."""

import asyncio
import collections
import contextlib
import hashlib
import os
import shutil
from collections.abc import Collection, Sequence
from typing import Any, BinaryIO

from workers.coordinator.files import HeldFiles, Reader
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.files import outbox, trees
from workers.files.outbox import Delivery
from workers.protocol import requests
from workers.protocol.parcel import Parcel
from workers.protocol.relaying import PickledError, pickled
from workers.snapshot import cache

_INPUTS, _OUTPUTS = "files", "outbox"
_AT = ".at"
"""The suffix of an input that is not copied, since this host has it. The file holds its path."""
_PIECES_AHEAD, _AT_ONCE, _SENT_ALONG = 4, 64, 64 << 10


class StoredFiles:
    """A named cluster's files. Inputs have a folder for each snapshot, and go with it; outputs one for each name."""

    def __init__(self, io: IoLoop, folder: str) -> None:
        self._io, self._inputs, self._outputs = io, os.path.join(folder, _INPUTS), os.path.join(folder, _OUTPUTS)
        self._handing_over: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._kept_for: Collection[int] | None = None

    # Inputs

    async def deposit(self, script: Peer, state: int, inputs: Sequence[tuple[str, int, str]]) -> None:
        """Copy a script's input files into the snapshot's folder. Raises OSError."""
        os.makedirs(folder := os.path.join(self._inputs, str(state)), 0o700, exist_ok=True)
        self._kept_for = None
        for at in range(0, len(inputs), _AT_ONCE):
            await asyncio.gather(*(self._deposit(script, folder, *one) for one in inputs[at : at + _AT_ONCE]))

    def reader_of(self, id: str) -> Reader | None:
        if path := self._find(id):
            return self._reader(trees.read_in_file(path))
        if path := self._find(id + _AT):
            with open(path, "rb") as file:
                return self._reader(_read_if_unchanged(os.fsdecode(file.read()), id))
        return None

    def keep_only(self, states: Collection[int]) -> None:
        if states != self._kept_for:
            self._kept_for = states
            for name in set(_names(self._inputs)) - set(map(str, states)):
                shutil.rmtree(os.path.join(self._inputs, name), ignore_errors=True)

    async def _deposit(self, script: Peer, folder: str, id: str, size: int, origin: str) -> None:
        if earlier := self._find(id):
            with contextlib.suppress(OSError):
                os.link(earlier, os.path.join(folder, id))
        if os.path.exists(path := os.path.join(folder, id)):
            return
        if size > trees.HUGE and await self._io.blocking(lambda: bool(trees.has_id(origin, id, size))):
            cache.write(path + _AT, os.fsencode(origin))
            return
        # One that has changed since it was sent may belong to other work. If not, the call that needs it says so.
        with contextlib.suppress(PickledError), cache.drafted(path) as draft, open(draft, "xb") as file:
            await self._copy(lambda _, *span: script.ask(requests.ReadFiles(id, *span)), script, size, file)

    def _find(self, name: str) -> str | None:
        paths = (os.path.join(self._inputs, state, name) for state in _names(self._inputs))
        return next(filter(os.path.exists, paths), None)

    # Outputs

    async def keep(self, name: str, request: requests.Deliver, sender: Peer) -> list[Any]:
        return [await self._keep(name, Delivery(*one), source, sender) for one, source in request.outputs]

    async def _keep(self, name: str, delivery: Delivery, source: Any, sender: Peer) -> Any:
        try:
            with outbox.storing(self._outbox_of(name), delivery) as file:
                if isinstance(source, HeldFiles):
                    await self._copy(source.read, sender, delivery.size, file)
                else:
                    file.writelines(source.parts)
        except OSError as error:
            return pickled(OSError(error.errno, f"{delivery.path} cannot be kept in {self._outputs}: {error.strerror}"))
        except PickledError as error:
            return error.payload
        return None

    def has_outputs(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._outbox_of(name)) as waiting:
            return any(not one.name.startswith(".") for one in waiting)
        return False

    async def hand_over(self, name: str, script: Peer, *, working_folder: str | None = None) -> None:
        """Give the script the outputs that wait under this name. With a `working_folder`, only those meant for that."""
        if script.worker is not None or not os.path.isdir(folder := self._outbox_of(name)):
            return
        async with self._handing_over[name]:
            names, errors = _names(folder), []
            for at in range(0, len(names), _AT_ONCE):
                paths = [os.path.join(folder, one) for one in names[at : at + _AT_ONCE]]
                waiting = {path: self._opened(path, script) for path in paths}
                due = {path: pair for path, pair in waiting.items() if working_folder in (None, pair[0].anchor)}
                answer = await script.ask(requests.Deliver(list(due.values()))) if due else ()
                for path, error in zip(due, answer, strict=True):
                    errors.append(PickledError(error)) if error else os.unlink(path)
            if errors:
                raise errors[0]

    def _opened(self, path: str, script: Peer) -> tuple[Delivery, Any]:
        with open(path, "rb") as file:
            delivery, start = outbox.opened(begins := file.read(_SENT_ALONG))
        if len(begins) - start < delivery.size:
            return delivery, HeldFiles(script.client, self._reader(trees.read_in_file(path, start)))
        return delivery, Parcel([memoryview(begins)[start:]])

    def forget(self, name: str) -> None:
        shutil.rmtree(self._outbox_of(name), ignore_errors=True)

    def _outbox_of(self, name: str) -> str:
        return os.path.join(self._outputs, hashlib.sha256(ascii(name).encode()).hexdigest()[:32])

    def _reader(self, read: trees.Read) -> Reader:
        return lambda _, start, end: self._io.blocking(lambda: Parcel([memoryview(read(start, end))]))

    async def _copy(self, read: Reader, asker: Peer, size: int, file: BinaryIO) -> None:
        asked: collections.deque[asyncio.Future[Parcel]] = collections.deque()
        try:
            for start in range(0, size, trees.PIECE):
                asked.append(asyncio.ensure_future(read(asker, start, start + trees.PIECE)))
                while len(asked) > _PIECES_AHEAD * (start + trees.PIECE < size):
                    await self._io.blocking(file.writelines, (await asked.popleft()).parts)
        finally:
            for piece in asked:
                piece.cancel() or piece.exception()


def _read_if_unchanged(path: str, id: str) -> trees.Read:
    found: list[trees.Tree] = []

    def read(start: int, end: int) -> bytes:
        if not found:
            if (tree := trees.Tree(path, is_input=True)).id() != id:
                raise trees.Changed(f"{path} has changed since it was handed to the cluster. Make the same call again.")
            found.append(tree)
        return found[0].read(start, end)

    return read


def _names(folder: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    return []
