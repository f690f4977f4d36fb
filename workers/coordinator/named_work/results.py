"""What has become of a named map's items. Only the places of the results are in memory."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workers.coordinator.named_work.log import Entry, Log
from workers.journal.records import Damaged
from workers.protocol.bundles import bundle
from workers.protocol.named_maps import DONE, FAILED, SENT, VOID
from workers.protocol.parcel import Parcel, Payload

_BYTES_AT_ONCE, _ENTRIES_AT_ONCE = 8 << 20, 512


class Sent(NamedTuple):
    worker: int
    ticket: int
    indices: Sequence[int]


class Results:
    def __init__(self, log: Log, total: int, cannot_write: Callable[[OSError], None]) -> None:
        self.log, self._cannot_write = log, cannot_write
        self.has_ended = bytearray(total)
        """For each item, whether it is done or has failed for good."""
        self.done = 0
        self.failed: dict[int, Entry] = {}
        """The detail of each is its outcome, its worker, its timeout, and how often it has failed."""
        self.entries: list[Entry] = []
        self._unwritten: deque[tuple[str, Sequence[int], Any, Parcel]] = deque()

    @property
    def are_complete(self) -> bool:
        return self.done + len(self.failed) == len(self.has_ended)

    @property
    def wait_for_room(self) -> bool:
        return bool(self._unwritten)

    def recover(self) -> list[Sent]:
        """Read the log. Returns the batches that may still be running, each cut to the items that are its own."""
        sent: list[Sent] = []
        last_sent_in: dict[int, int] = {}
        for entry in self.log.scan():
            if entry.kind == SENT:
                last_sent_in.update(dict.fromkeys(entry.indices, len(sent)))
                sent.append(Sent(entry.detail[0], entry.detail[1], entry.indices))
                continue
            if entry.kind == VOID:
                self._void(entry.indices)
                continue
            self._count(entry)
            for index in entry.indices:
                self.has_ended[index] = True
                last_sent_in.pop(index, None)
        running = []
        for number in sorted(set(last_sent_in.values())):
            indices = sent[number].indices
            own = next((at for at, index in enumerate(indices) if last_sent_in.get(index) != number), len(indices))
            running += [sent[number]._replace(indices=indices[:own])] if own else []
        return running

    def note_sent(self, sent: Sent) -> None:
        with contextlib.suppress(OSError):  # it costs no more than a second run after a coordinator's death
            self.log.append(SENT, sent.indices, (sent.worker, sent.ticket))

    def add(self, kind: str, indices: Sequence[int], payloads: Sequence[Payload], detail: Any = None) -> None:
        """An item's first result stands."""
        if new := [(index, one) for index, one in zip(indices, payloads, strict=True) if not self.has_ended[index]]:
            for index, _ in new:
                self.has_ended[index] = True
            self._unwritten.append((kind, [index for index, _ in new], detail, bundle(None, [one for _, one in new])))
            self.write()

    def write(self, *, sync: bool = False) -> None:
        try:
            while self._unwritten:
                self._count(self.log.append(*self._unwritten[0]))
                self._unwritten.popleft()
            if sync:
                self.log.sync()
        except OSError as error:
            self._cannot_write(error)

    def reopen(self, retries: int) -> dict[int, int]:
        """The failed items for which that leaves a retry have not ended after all. Gives how often each has failed."""
        failures = {index: entry.detail[3] for index, entry in self.failed.items() if entry.detail[3] <= retries}
        if failures:
            self.log.append(VOID, list(failures))
            self._void(list(failures))
        return failures

    def read(
        self, cursor: int, on_damage: Callable[[Sequence[int], Exception], None]
    ) -> tuple[int, list[tuple[str, list[int], Any, Parcel]]]:
        """Some entries from `cursor` on, and the cursor after them. The items of a damaged one have to run again."""
        found, size = [], 0
        for entry in self.entries[cursor : cursor + _ENTRIES_AT_ONCE]:
            cursor += 1
            if entry.kind == DONE or self.failed.get(entry.indices[0]) is entry:
                try:
                    found.append((entry.kind, list(entry.indices), entry.detail, self.log.read(entry)))
                except (FileNotFoundError, Damaged) as error:
                    self.log.append(VOID, entry.indices)
                    self._void(entry.indices)
                    on_damage(entry.indices, error)
            if (size := size + entry.record.size) > _BYTES_AT_ONCE:
                break
        return cursor, found

    def _void(self, indices: Sequence[int]) -> None:
        for at, entry in enumerate(self.entries):
            if entry.kind == DONE and entry.indices == indices:
                self.entries[at] = entry._replace(kind=VOID)
                self.done -= len(indices)
        for index in indices:
            self.has_ended[index] = False
            self.failed.pop(index, None)

    def _count(self, entry: Entry) -> None:
        self.entries.append(entry)
        if entry.kind == FAILED:
            self.failed[entry.indices[0]] = entry
        else:
            self.done += len(entry.indices)
            self.failed.pop(entry.indices[0], None)
