"""What has become of the items of a named map's present run. Their results are on disk, and not in memory."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from workers.coordinator.named_work.log import Log
from workers.protocol.parcel import Payload
from workers.store import results
from workers.store.index import Failure, Index, Run
from workers.store.results import Block, Done, Entry


class Sent(NamedTuple):
    worker: int
    ticket: int
    indices: Sequence[int]


class Tally:
    def __init__(self, log: Log, run: bytes, total: int, cannot_write: Callable[[OSError], None]) -> None:
        self.log, self._run, self._total, self._cannot_write = log, run, total, cannot_write
        self.has_ended = bytearray(max(total, 0))
        """For each item, whether it is done or has failed for good."""
        self.done = 0
        self.failed: dict[int, Failure] = {}
        self._unwritten: deque[Callable[[], None]] = deque()

    @property
    def is_complete(self) -> bool:
        return self.done + len(self.failed) == self._total

    @property
    def waits_for_room(self) -> bool:
        return bool(self._unwritten)

    def index(self) -> Index:
        """All of the map's store, following this run."""
        index = Index()
        index.run = Run(self._run, len(self.has_ended))
        index.add(entry for entry, _ in self.log.scan())
        return index

    def recover(self) -> list[Sent]:
        """Read the log. Returns the batches that may still be running, each cut to the items that are its own."""
        sent: list[Sent] = []
        last_sent_in: dict[int, int] = {}
        for (kind, body), _ in self.log.scan():
            if kind == results.BLOCK:
                self.log.hold_handles(Block(*body))
            if kind == results.SENT and body[0] == self._run:
                last_sent_in.update(dict.fromkeys(body[3], len(sent)))
                sent.append(Sent(*body[1:]))
            for index in self.count((kind, body)):
                last_sent_in.pop(index, None)
        running = []
        for number in sorted(set(last_sent_in.values())):
            indices = sent[number].indices
            own = next((at for at, index in enumerate(indices) if last_sent_in.get(index) != number), len(indices))
            running += [sent[number]._replace(indices=indices[:own])] if own else []
        return running

    def count(self, entry: Entry) -> Sequence[int]:
        """Take note of an entry that is in the log. Returns the items that it is about."""
        kind, body = entry
        if kind not in (results.BLOCK, results.FAILED, results.VOID) or body[0] != self._run:
            return ()
        indices: Sequence[int] = [body[1]] if kind == results.FAILED else body[1]
        indices = results.column(Block(*body), "indices") if kind == results.BLOCK else indices
        for index in indices:
            self.done -= self.has_ended[index] and self.failed.pop(index, None) is None
            self.has_ended[index] = kind != results.VOID
        if kind == results.FAILED:
            self.failed[body[1]] = Failure(*body[1:])
        self.done += len(indices) * (kind == results.BLOCK)
        return indices

    def note(self, *entries: Entry) -> None:
        """Raises OSError."""
        self.log.note(*entries)
        for entry in entries:
            self.count(entry)

    def note_sent(self, sent: Sent) -> None:
        with contextlib.suppress(OSError):  # it costs no more than a second run after a coordinator's death
            self.log.note((results.SENT, (self._run, *sent)))

    def add(self, catalogue: bytes, done: Done, values: Sequence[Payload], others: Sequence[Entry]) -> None:
        def write() -> None:
            self.log.add(self._run, catalogue, done, values, *others)
            self.done += len(values)

        for index in done.indices:
            self.has_ended[index] = True
        self._put(write if values else functools.partial(self.log.note, *others))

    def add_failure(self, index: int, detail: Sequence[object], error: Payload) -> None:
        self._put(lambda: self.note((results.FAILED, (self._run, index, *detail, self.log.add_error(error)))))

    def write(self, *, sync: bool = False) -> None:
        """What has been waiting for room."""
        try:
            while self._unwritten:
                self._unwritten[0]()
                self._unwritten.popleft()
            if sync:
                self.log.sync()
        except OSError as error:
            self._cannot_write(error)

    def _put(self, write: Callable[[], None]) -> None:
        self._unwritten.append(write)
        self.write()
