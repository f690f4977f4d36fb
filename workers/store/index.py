"""What has been read of a store: where its results are, and their evidence. No I/O, and no value."""

import array
import bisect
import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from workers.evidence.catalogue import Catalogue, Fact, FactKind, Trace
from workers.protocol.codec import pack, unpack
from workers.store import results
from workers.store.results import KEY_SIZE, Block, Done, Entry, Place

NONE = -1
"""The row number that stands for no row."""
_AT_ONCE = 1 << 15
_PLACE = ("files", "offsets", "sizes", "checksums")


class Failure(NamedTuple):
    item: int
    outcome: int
    worker: int | None
    timeout: float | None
    times: int
    """How often the item has failed."""
    place: Sequence[int]
    """Where the item's error is stored."""


class RunOutcomes:
    """What has become of the items of one run."""

    def __init__(self, id: bytes = b"", total: int = 0) -> None:
        self.id = id
        self.rows = array.array("q", [NONE]) * total
        self.failures: dict[int, Failure] = {}
        self.news = array.array("q")
        """The items that have got a result, in that order. Whoever follows the run takes them out."""
        self.done = 0


class Index:
    """The results of a store, as numbered rows. A *version* is the evidence that some rows have in common."""

    def __init__(self) -> None:
        self.catalogues: dict[bytes, Catalogue] = {}
        self.traces: dict[bytes, Trace] = {}
        self.versions: list[tuple[bytes, bytes]] = []
        """For each version, the ids of its catalogue and its trace."""
        self.version_of = array.array("I")
        self.columns = {name: array.array(code) for name, code in results.COLUMNS.items() if name != "trace_numbers"}
        self.accepted: set[bytes] = set()
        self.written: set[str] = set()
        """The files that are named in the code and that items write."""
        self.inputs: dict[bytes, list[tuple[Sequence[int], bytes]]] = collections.defaultdict(list)
        """The stored arguments, by run: some indices, and the pickle of their arguments."""
        self.logs: dict[tuple[bytes, int], str] = collections.defaultdict(str)
        """What each item printed, by run and index."""
        self._runs: list[tuple[int, bytes]] = []
        """The first row of each block, and its run."""
        self.run = RunOutcomes()
        """The outcomes of the run that is being followed."""
        self._numbers: dict[tuple[bytes, bytes], int] = {}
        self._keys = bytearray()
        self._void: set[tuple[int, int]] = set()
        self._by_key: dict[bytes, int] = {}
        self._more_by_key: dict[bytes, list[int]] = {}
        self._keyed = 0

    def __len__(self) -> int:
        return len(self.version_of)

    def add(self, entries: Iterable[Entry]) -> None:
        """Add entries to the index. Kinds that it does not know are ignored."""
        for kind, body in entries:
            if kind == results.BLOCK:
                self._add_block(Block(*body))
            elif kind == results.CATALOGUE and body[0] not in self.catalogues:
                self.catalogues[body[0]] = Catalogue(*unpack(body[1])[: len(Catalogue._fields)])
            elif kind == results.TRACES:
                self._add_traces(body)
            elif kind == results.ACCEPTED:
                self.accepted.update(body)
            elif kind == results.INPUTS:
                self.inputs[body[0]].append(body[1:])
            elif kind == results.VOID:
                self._add_void(*body)
            elif kind == results.FAILED and body[0] == self.run.id:
                self.run.failures[body[1]] = Failure(*body[1:])
            elif kind == results.LOGS:
                for index, text in body[1]:
                    self.logs[body[0], index] += text

    def key(self, row: int) -> bytes:
        return bytes(self._keys[row * KEY_SIZE : (row + 1) * KEY_SIZE])

    def place(self, row: int) -> Place:
        return Place(*(self.columns[name][row] for name in _PLACE))

    def places(self, rows: Sequence[int]) -> list[list[int]]:
        """Where the values of these rows are, as a column for each field of `Place`."""
        if (part := results.as_slice(rows)) is not None:
            return [self.columns[name][part].tolist() for name in _PLACE]
        return [list(map(self.columns[name].__getitem__, rows)) for name in _PLACE]

    def origins(self, rows: Iterable[int]) -> list[tuple[bytes, int]]:
        """The run that computed each row, and its index in that. A row may be a copy of an earlier one."""
        return [
            (self._runs[bisect.bisect(self._runs, row, key=lambda one: one[0]) - 1][1], self.columns["indices"][row])
            for row in self._originals(rows)
        ]

    def is_void(self, row: int) -> bool:
        return bool(self._void) and self.place(row)[:2] in self._void

    def copies(self, run: bytes, rows: Sequence[int]) -> list[Entry]:
        """The entries that make these rows, except NONE, the results of a run's items."""
        entries: list[Entry] = []
        for start in range(0, len(rows), _AT_ONCE):
            indices = [at for at in range(start, min(len(rows), start + _AT_ONCE)) if rows[at] != NONE]
            some = list(map(rows.__getitem__, indices))
            seconds = list(map(self.columns["seconds"].__getitem__, some))
            done = Done([bytes(KEY_SIZE * len(some))], indices, seconds, [results.NO_TRACE] * len(some))
            entries += [(results.BLOCK, results.block_of(run, b"", done, self.places(some)))] if some else []
        return entries

    def code_versions(self) -> dict[int, int]:
        """For the done items of the run: which of the store's catalogues each was computed with, from 1."""
        numbers = {id: number for number, id in enumerate(self.catalogues, 1)}
        done = {index: row for index, row in enumerate(self.run.rows) if row != NONE}
        originals = zip(done, self._originals(done.values()), strict=True)
        return {index: numbers.get(self.versions[self.version_of[row]][0], len(numbers)) for index, row in originals}

    def as_entries(self) -> Iterator[Entry]:
        """The fewest entries that give the same rows and evidence. They do not tell which run a row came from."""
        yield from ((results.CATALOGUE, (id, pack(one))) for id, one in self.catalogues.items())
        yield results.TRACES, [(id, pack(trace)) for id, trace in self.traces.items()]
        yield results.ACCEPTED, list(self.accepted)
        start, catalogues = 0, [catalogue for catalogue, _ in self.versions]
        for catalogue, group in itertools.groupby(self.version_of, catalogues.__getitem__):
            traces = [self.versions[number][1] for number in group]
            rows = slice(start, start := start + len(traces))
            indices, seconds, *places = (column[rows] for column in self.columns.values())
            done = Done([bytes(self._keys[rows.start * KEY_SIZE : rows.stop * KEY_SIZE])], indices, seconds, traces)
            yield results.BLOCK, results.block_of(b"", catalogue, done, places)

    def _originals(self, rows: Iterable[int]) -> list[int]:
        places = zip(reversed(self.columns["files"]), reversed(self.columns["offsets"]), strict=True)
        first = dict(zip(places, reversed(range(len(self))), strict=True))
        return [first[self.place(row)[:2]] for row in rows]

    def first_rows(self, keys: Sequence[bytes]) -> tuple[list[int], Mapping[bytes, list[int]]]:
        """For each key its first row or NONE, and by key the later rows."""
        while self._keyed < len(self):
            self._add_keys(range(self._keyed, min(len(self), self._keyed + _AT_ONCE)))
        return list(map(self._by_key.get, keys, itertools.repeat(NONE))), self._more_by_key

    def all_keys(self) -> list[bytes]:
        self.first_rows(())
        return list(self._by_key)

    def forget_keys(self) -> None:
        """Drop the lookup of rows by key, which takes more memory than all the rest."""
        self._by_key, self._more_by_key, self._keyed = {}, {}, 0

    def _add_keys(self, rows: range) -> None:
        keys = results.split_keys(bytes(self._keys[rows.start * KEY_SIZE : rows.stop * KEY_SIZE]))
        self._keyed, numbers = rows.stop, list(rows)
        copied = {number for number in set(self.version_of[rows.start : rows.stop]) if not self.versions[number][0]}
        if copied:
            numbers = [row for row in rows if self.version_of[row] not in copied]
            keys = [keys[row - rows.start] for row in numbers]
        if (first := list(map(self._by_key.setdefault, keys, numbers))) != numbers:
            for key, row, earlier in zip(keys, numbers, first, strict=True):
                if row != earlier:
                    self._more_by_key.setdefault(key, []).append(row)

    def _add_block(self, block: Block) -> None:
        first, numbers = len(self), []
        for version in ((block.catalogue, trace) for trace in block.traces):
            numbers.append(self._numbers.setdefault(version, len(self.versions)))
            self.versions += [version] * (numbers[-1] == len(self.versions))
        own = results.column(block, "trace_numbers")
        self.version_of.extend(
            array.array("I", numbers) * len(own) if len(numbers) == 1 else map(numbers.__getitem__, own)
        )
        self._runs.append((first, block.run))
        self._keys += block.keys
        for name, values in self.columns.items():
            values.frombytes(getattr(block, name))
        if block.run == self.run.id and (run := self.run).rows:
            part = results.as_slice(indices := results.column(block, "indices"))
            if part and not run.failures and run.rows[part].count(NONE) == len(indices):
                run.rows[part], run.done = array.array("q", range(first, len(self))), run.done + len(indices)
                run.news.extend(range(part.start, part.stop))
                return
            for row, index in enumerate(indices, first):
                if run.rows[index] == NONE:  # an item's first result stands
                    run.rows[index] = row
                    run.done += 1
                    run.news.append(index)
                    run.failures.pop(index, None)

    def _add_traces(self, traces: Iterable[tuple[bytes, bytes]]) -> None:
        for id, data in traces:
            earlier, ran, facts = unpack(data)[:3]
            self.traces[id] = trace = Trace(earlier, ran, [Fact(*fact) for fact in facts])
            self.written.update(fact.name for fact in trace.facts if fact.kind == FactKind.WRITTEN)

    def _add_void(self, run: bytes, indices: Sequence[int], places: Sequence[Sequence[int]]) -> None:
        """Mark these items of the run to run again, and the values at `places` as not to be used."""
        self._void.update((file, offset) for file, offset, *_ in places)
        for index in indices if run == self.run.id and self.run.rows else ():
            self.run.failures.pop(index, None)
            self.run.done -= self.run.rows[index] != NONE
            self.run.rows[index] = NONE


class Judgement(NamedTuple):
    """Whether the results of one version still hold."""

    changed: Collection[str] | None = ()
    """What has changed since. None if it is of other work."""
    is_for_its_position: bool = False
    """Whether its item drew random numbers, which another position would repeat."""


class Match(NamedTuple):
    rows: list[int]
    """For each item, a result that is good or NONE."""
    stale: dict[int, int]
    """The newest result of each item whose results are all out of date, by the item's place among the items."""


class Matcher:
    """Finds the results for the items of one run. Each is given once, so equal items stay separate samples."""

    def __init__(self, index: Index, judge: Callable[[set[int]], Mapping[int, Judgement]]) -> None:
        """`judge` gives the verdicts on some versions."""
        self._index, self._judge = index, judge
        self._taken = bytearray()
        self._left: dict[bytes, _Candidates] = {}
        """The candidates that remain, for each key that has several rows."""

    def match(self, indices: Sequence[int], keys: Sequence[bytes]) -> Match:
        index, taken = self._index, self._taken
        taken += bytes(len(index) - len(taken))
        (rows, more), version_of = index.first_rows(keys), index.version_of
        known = set(rows) - {NONE}
        later = [row for key in (more.keys() & keys if more else ()) if key not in self._left for row in more[key]]
        verdicts = self._judge(set(map(version_of.__getitem__, itertools.chain(known, later))))
        found = Match(rows, {})
        is_simple = not later and not self._left and not index._void and len(known) + rows.count(NONE) == len(rows)
        if (
            is_simple
            and not any(map(taken.__getitem__, known))
            and all(one == Judgement() for one in verdicts.values())
        ):
            for row in known:
                taken[row] = True
            return found
        for at, (position, key, first) in enumerate(zip(indices, keys, rows, strict=True)):
            if first == NONE:
                continue
            if (candidates := self._left.get(key)) is None:
                usable = [row for row in (first, *more.get(key, ())) if not taken[row] and not index.is_void(row)]
                candidates = _Candidates(index, usable, verdicts, taken)
                if key in more:
                    self._left[key] = candidates
            rows[at] = candidates.take(position, is_stale=False)
            if rows[at] == NONE and (stale := candidates.take(position, is_stale=True)) != NONE:
                found.stale[at] = stale
        return found


class _Candidates:
    """The rows of one key."""

    def __init__(self, index: Index, rows: list[int], verdicts: Mapping[int, Judgement], taken: bytearray) -> None:
        self._taken = taken
        self._lists: dict[tuple[bool, int | None], list[int]] = {}
        """The rows, by whether they are out of date and by their position or None for any. The last goes first."""
        files, positions = index.columns["files"], index.columns["indices"]
        for row in sorted(rows, key=lambda row: (-files[row], -positions[row])):
            changed, is_for_its_position = verdicts[index.version_of[row]]
            for position in () if changed is None else (positions[row], None)[: 2 - is_for_its_position]:
                self._lists.setdefault((bool(changed), position), []).append(row)
        for (is_stale, position), listed in self._lists.items():
            if is_stale or position is not None:  # the newest, as after a `resubmit`
                listed.sort()

    def take(self, position: int, *, is_stale: bool) -> int:
        for listed in (self._lists.get((is_stale, position), []), self._lists.get((is_stale, None), [])):
            while listed:
                if not self._taken[row := listed.pop()]:
                    self._taken[row] = True
                    return row
        return NONE


def in_portions(index: Index, rows: Sequence[int], most_bytes: int) -> Iterable[slice]:
    """Cuts `rows` so that the values of each part are not much over that size."""
    start, sizes = 0, array.array("Q", itertools.accumulate(map(index.columns["sizes"].__getitem__, rows), initial=0))
    while start < len(rows):
        stop = min(bisect.bisect(sizes, sizes[start] + most_bytes), start + _AT_ONCE, len(rows))
        yield slice(start, start := stop)
