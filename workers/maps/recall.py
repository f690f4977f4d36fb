"""A map's side of its journal: taking the results that still hold, and recording the new ones."""

import functools
import itertools
import operator
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from workers.client.base import Client
from workers.client.packing import pack_call
from workers.client.submitting import call_for
from workers.evidence import files
from workers.evidence.catalogue import Fact
from workers.maps.engine import Span
from workers.maps.feed import Feed, Finished, in_runs
from workers.observe.notices import notify
from workers.protocol import requests
from workers.protocol.calls import Target
from workers.protocol.codec import pack
from workers.protocol.parcel import private_copy
from workers.serialize import pickling
from workers.store import inputs, results
from workers.store.index import NONE, Index
from workers.store.journal import UNREADABLE, Journal
from workers.store.results import Done, Entry
from workers.store.reuse import CheckFiles, Choices, CurrentWork, Reuse
from workers.store.uses import ItemSurroundings
from workers.threads import Once
from workers.worker.batches import MapSpec

# What a stored map needs to know of its cluster: how the workers were set up, and which files they see.

_QUIET_FOR = 2.0


def work_of(client: Client, spec: MapSpec, key: Callable[..., Any] | None = None) -> CurrentWork:
    if key is not None and not callable(key):
        raise TypeError(f"key takes a function of an item's arguments, not {key!r}")
    set_up, variables, included = client.surroundings()
    calls = [one if isinstance(one, tuple) else pickling.loads(private_copy(one)) for one in set_up]
    around = ItemSurroundings(calls, variables, included)
    return CurrentWork(spec.f, around, star=spec.star, seed=spec.seed, key=key, folders=spec.folders)


def file_checker(client: Client, target: Target) -> CheckFiles:
    return functools.partial(_check_files, client, target)


def _check_files(client: Client, target: Target, facts: list[Fact]) -> list[bytes | None]:
    """Check the files for changes: here or in the coordinator if possible, as workers may be busy or still queued."""

    def on_a_worker(unseen: list[tuple[Any, ...]]) -> Any:
        *packed, _ = pack_call(client, files.changes, (unseen,), {})
        (call := call_for(client, (*packed, ""), target, None, [])).submit()  # type: ignore[arg-type]
        if not Once.wait(call.future, _QUIET_FOR):
            notify("waiting for a free worker, to check files that stored results depend on and that only workers see.")
        return call.future.result()

    ways: list[Callable[[Any], Any]] = [files.changes_where_seen]
    ways += [lambda unseen: client.ask(requests.CheckFiles(unseen))] * client.outlives_its_client
    found: dict[Fact, Any] = dict.fromkeys(facts, False)
    for check in [*ways, on_a_worker] if client.has_had_workers else [files.changes]:
        if unseen := [fact for fact in facts if found[fact] is False]:
            found.update(zip(unseen, check(list(map(tuple, unseen))), strict=True))
    return [found[fact] for fact in facts]


# Taking and recording results

_SECONDS_AT_ONCE = 0.01
_MOST_AT_ONCE = 4096


class Recall:
    """Takes a map's results from its journal, and records new ones.

    Batches are sized by what workers measure, and no worker sees a recorded item. So this has a size of its own.
    """

    def __init__(self, journal: Journal, work: CurrentWork, choices: Choices, check_files: CheckFiles) -> None:
        self.journal, self.work, self.size = journal, work, 1
        self._reuse = Reuse(journal.index, work, choices, check_files)
        self._run = os.urandom(8)
        self._planned: tuple[bytes, list[int]] | None = None
        """The keys and rows of all items, if they were known beforehand."""
        self.earlier_seconds: dict[int, float] = {}
        """How long each item whose result is out of date took, by index."""
        self._awaited: dict[int, bytes] = {}
        self._watch = self._catalogue = b"", b""
        self._unwritten: list[Entry] = []
        self._drawn: set[int] = set()
        """The versions of the results that have been taken."""
        self._traces = Index()
        """The traces of the items that have run, if there are generators that they may have drawn from."""

    def open(self) -> None:
        """Open the journal. The caller must close it, also if this raises."""
        self.journal.open()
        if self.journal.has_former:
            from workers.store.former.comparing import FormerJournal

            self._reuse.former = FormerJournal(self.work)

    def look_ahead(self, feed: Feed, *, is_lazy: bool) -> None:
        """Say what is out of date before anything is spent. A lazy map's items may change before their turn."""
        if len(self.journal.index) and (items := feed.foresee(is_lazy=is_lazy)) is not None:
            keys, found = self._reuse.survey(items)
            self.earlier_seconds = {} if is_lazy else self._reuse.seconds_of(found)
            planned = keys, self._reuse.settle(found)
            self._planned = None if is_lazy else planned
            self._reuse.begin_again()

    def expect(self, span: Span) -> None:
        """Note that these items are to run, whatever the journal has."""
        self._awaited.update(zip(span.indices, self.work.keys_of(*span), strict=True))

    @property
    def watch(self) -> bytes:
        if self._watch[0] != self.work.uses.id:
            self._watch = self.work.uses.id, pack(self.work.uses.watch())
        return self._watch[1]

    def split(self, span: Span) -> tuple[list[Finished], Span]:
        """The items that are known, and the rest."""
        began, indices = time.monotonic(), span.indices
        if self._planned is None:
            keys, rows = self._reuse.find(*span)
            self._awaited.update(zip(indices, keys, strict=True))
        else:
            rows = self._planned[1][indices[0] : indices[-1] + 1] if indices else []
        if tokens := self._reuse.take_accepted():
            self.journal.note((results.ACCEPTED, tokens))
        known, values = self._load(indices, rows)
        quick = 2 * len(known) >= len(indices) and time.monotonic() < began + _SECONDS_AT_ONCE
        self.size = min(2 * self.size, _MOST_AT_ONCE) if quick else max(self.size // 2, 1)
        if not known:
            return [], span
        for index in known if self._planned is None else ():
            del self._awaited[index]
        if len(known) == len(indices):
            return in_runs(indices, values, is_recalled=True), Span((), ())
        finished, taken = in_runs(known, values, is_recalled=True), set(known)
        rest = [pair for pair in zip(*span, strict=True) if pair[0] not in taken]
        return finished, Span([index for index, _ in rest], [item for _, item in rest])

    def has(self, index: int) -> bool:
        return self.row_of(index) != NONE

    def row_of(self, index: int) -> int:
        """The journal's row for an item of a planned map, if its result was recalled. Otherwise `NONE`."""
        return NONE if self._planned is None else self._planned[1][index]

    def hear(self, new_traces: Sequence[Any], logs: Sequence[tuple[int, str]]) -> None:
        """Take a batch's new traces and logs, before any of its items is recorded."""
        if new_traces:
            self._unwritten.append((results.TRACES, new_traces))
            self._traces.add(self._unwritten[-1:] if self.work.generators else ())
        if logs:
            self._unwritten.append((results.LOGS, (self._run, logs)))

    def record(self, span: Span, values: Sequence[Any], seconds: Sequence[float], traces: Sequence[bytes]) -> None:
        if self._planned is None:
            keys = list(map(self._awaited.pop, span.indices))
        else:
            keys = [results.keys_at(self._planned[0], span.indices)]
        if self._catalogue != self.work.uses.stored:
            self._catalogue = self.work.uses.stored
            self._unwritten.append((results.CATALOGUE, self._catalogue))
        given = inputs.entry(self._run, span.indices, span.items, star=self.work.naming.star)
        done = Done(keys, span.indices, seconds, traces)
        self.journal.record(self._run, self._catalogue[0], done, values, *self._unwritten, given)
        self._unwritten.clear()

    def move_generators_on(self) -> None:
        """Advance the generators after the map. The script goes on alike, whether items drew numbers now or earlier."""
        index = self.journal.index
        earlier = (index.traces.get(index.versions[number][1]) for number in self._drawn)
        self.work.move_generators_on(itertools.chain(filter(None, earlier), self._traces.traces.values()))

    def _load(self, indices: Sequence[int], rows: Sequence[int]) -> tuple[Sequence[int], list[Any]]:
        if NONE in rows:
            indices = [index for index, row in zip(indices, rows, strict=True) if row != NONE]
            rows = [row for row in rows if row != NONE]
        if not rows:
            return (), []
        if self.work.generators:
            self._drawn.update(map(self.journal.index.version_of.__getitem__, rows))
        values = self.journal.values(rows)
        if all(readable := list(map(operator.is_not, values, itertools.repeat(UNREADABLE)))):
            return indices, values
        return list(itertools.compress(indices, readable)), list(itertools.compress(values, readable))
