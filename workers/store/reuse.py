"""Which stored results a run may use: the one test of "the same work", and what `stale=` makes of its answer."""

import array
import collections
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, Literal, NamedTuple, get_args

from workers.errors import StaleResults
from workers.evidence import files
from workers.evidence.catalogue import BOUND, FILE, INCLUDED, PYTHON, Catalogue, Fact, FactKind, Trace, is_among, shown
from workers.observe.notices import flush_notices, notify
from workers.observe.text import counted, listed, long_duration, printable
from workers.serialize import streams
from workers.store import keys, results
from workers.store.index import NONE, Index, Judgement, Match, Matcher
from workers.store.keys import Digester
from workers.store.uses import ItemSurroundings, Uses, digest_of_module, script_generators

Stale = Literal["auto", "recompute", "raise", "keep"]
CheckFiles = Callable[[list[Fact]], list[bytes | None]]
"""A function like `workers.evidence.files.changes`, run where the items would see the files."""
_WORTH_ASKING = 3600.0
"""Seconds of work, from which results are not computed again unasked."""
_WORTH_ORDERING = 0.05
_AT_ONCE = 1 << 14
_UNKNOWN = "its record"
_ABOUT_FILES = frozenset(FactKind) - {FactKind.WRITTEN, FactKind.IMPORTED, FactKind.DREW, FactKind.DREW_GLOBAL}


class Choices(NamedTuple):
    stale: Stale = "auto"
    ignore: Collection[str] = ()

    @classmethod
    def checked(cls, stale: Any, ignore: Any) -> "Choices":
        if not isinstance(stale, str) or stale not in get_args(Stale):
            raise ValueError(f'stale must be "auto", "recompute", "raise" or "keep", not {stale!r}')
        names = [ignore] if isinstance(ignore, str | os.PathLike) or not isinstance(ignore, Iterable) else list(ignore)
        if not all(isinstance(name, str | os.PathLike) for name in names):
            raise TypeError(f'ignore takes names, such as ["STARTED", "log_progress"], not {ignore!r}')
        return cls(stale, frozenset(map(os.fspath, names)))  # type: ignore[arg-type]


class CurrentWork:
    """A function as it is now, and how its items are named."""

    def __init__(
        self,
        f: Callable[..., Any],
        around: ItemSurroundings,
        *,
        star: bool,
        seed: int | None = None,
        key: Callable[..., Any] | None = None,
        folders: Any = None,
    ) -> None:
        """With `star`, each item is a tuple of arguments."""
        counts_position = getattr(getattr(f, "func", f), "uses_its_position", None) is True
        self.uses = Uses(f, around)
        self.naming = keys.Naming(star, seed, key, folders and folders.name_of, counts_position)
        self.generators = script_generators(self.uses)

    def keys_of(self, indices: Sequence[int], items: Sequence[Any], *, is_tolerant: bool = False) -> list[bytes]:
        """The keys of these items. Also adds their classes and functions to `uses`. Raises WorkersError."""
        found = self.naming.keys_of(indices, items, digester := Digester(is_tolerant=is_tolerant))
        self.uses.add_items(digester)
        return found

    def keys_in_parts(self, items: Sequence[Any], *, is_tolerant: bool = False) -> Iterator[bytes]:
        """The keys of all items, joined in parts.

        If `is_tolerant`, what cannot be pickled is left for pickling to report.
        """
        for part in _parts(items):
            yield b"".join(self.keys_of(part, items[part.start : part.stop], is_tolerant=is_tolerant))

    def add_code(self, code: Iterable[Any]) -> None:
        """Add to `uses` the classes and functions that may be among items that are not known yet."""
        (digester := Digester(is_tolerant=True)).digest(list(code))
        self.uses.add_items(digester)

    def move_generators_on(self, traces: Iterable[Trace]) -> None:
        """Advance the script's random generators that the items with these traces have drawn from."""
        states = {fact.name for trace in traces for fact in trace.facts if fact.kind >= FactKind.DREW}
        for state in states & self.generators.keys():
            streams.move_on(self.generators[state], state)


class Reuse:
    """Finds the results for one run, and deals with those that are out of date. Its methods raise StaleResults."""

    def __init__(self, index: Index, work: CurrentWork, choices: Choices, check_files: CheckFiles) -> None:
        self._index, self._work, self._choices, self._check_files = index, work, choices, check_files
        self._matcher = Matcher(index, self.judge)
        self._verdicts: dict[int, Judgement] = {}
        self._judged_with = b""
        self._tokens: dict[int, bytes] = {}
        """For each version that is out of date, what `stale="keep"` records of it."""
        self._file_changes: dict[Fact, bytes | None] = {}
        self._has_decided = False
        self._accepted, self._recorded = set[bytes](), set[bytes]()
        self.former: Former | None = None

    def survey(self, items: Sequence[Any], known_keys: bytes | None = None) -> tuple[bytes, Match]:
        """Look up all items at once. Returns their joined keys, and what the store has for them. Then call `settle`."""
        named = b"".join(self._work.keys_in_parts(items)) if known_keys is None else known_keys
        whole = Match(array.array("q"), {})  # type: ignore[arg-type]
        for part in _parts(items):
            joined = named[part.start * results.KEY_SIZE : part.stop * results.KEY_SIZE]
            found = self._match(part, items[part.start : part.stop], results.split_keys(joined))
            whole.rows.extend(found.rows)
            whole.stale.update((part.start + at, row) for at, row in found.stale.items())
        self._index.forget_keys()
        return named, whole

    def seconds_of(self, found: Match) -> dict[int, float]:
        """How long each out-of-date result took, by position. Empty if all are too quick for their order to matter."""
        seconds = {at: float(self._index.columns["seconds"][row]) for at, row in found.stale.items()}
        return seconds if max(seconds.values(), default=0) > _WORTH_ORDERING else {}

    def settle(self, found: Match) -> list[int]:
        """Says what is out of date, or raises. Returns the row to use for each item, or NONE."""
        self._decide(found.stale.values(), f"{len(found.stale):,} of {counted(len(found.rows), 'result')}")
        return self._with_kept(found)

    def carries_over(self, present: bytes, found: Match | None, checkpoints: int) -> bool:
        """Whether the items that have begun with the catalogue `present` go on, and keep their checkpoints."""
        stale = self._choices.stale
        if found is not None and not found.stale and self.is_current(present):
            return True
        if checkpoints and stale in ("auto", "raise"):  # nothing tells how much work they hold
            raise StaleResults(
                f"The work has changed since {counted(checkpoints, 'unfinished item')} saved a checkpoint. Nothing has"
                ' been run. Pass stale="recompute" to start afresh, or stale="keep" to go on from there.'
            )
        return found is not None and stale == "keep" and self.is_of_this_work(present)

    def good_versions(self) -> list[tuple[bytes, bytes, bool]]:
        """The versions that hold, for a map whose items are known only after this process ends. See `MapWork.good`."""
        self.decide_blindly()
        verdicts = self.judge(range(len(self._index.versions)))
        keeps = self._choices.stale == "keep"
        self._accepted.update(self._tokens.values() if keeps else ())
        good = {n: one for n, one in verdicts.items() if one.changed is not None and (keeps or not one.changed)}
        return [(*self._index.versions[number], one.is_for_its_position) for number, one in good.items()]

    def find(self, indices: Sequence[int], items: Sequence[Any]) -> tuple[list[bytes], list[int]]:
        """The keys and the rows to use for the next few items of a map that does not know them all."""
        found = self._match(indices, items, names := self._work.keys_of(indices, items))
        if found.stale:
            self.decide_blindly()
        return names, self._with_kept(found)

    def decide_blindly(self) -> None:
        """Report what is out of date, or raise, among all the results that may turn out to be wanted."""
        if not self._has_decided:
            every = self._index.all_keys()
            stale = Matcher(self._index, self._judge_for_any_position).match(range(len(every)), every).stale.values()
            self._decide(stale, f"Up to {counted(len(stale), 'stored result')}")

    def is_current(self, id: bytes) -> bool:
        """Whether all would be as in that catalogue, for an item that has yet to run."""
        if not self.is_of_this_work(id):
            return False
        if (then := self._index.catalogues[id]).former is not None:
            return self.former is not None and not self.former.changes(then.former)
        return not self._changed_labels(then, None, [label for label in then.digests if label.startswith(INCLUDED)])

    def begin_again(self) -> None:
        """Forget which results have been given out, so that each can be given once more."""
        self._matcher = Matcher(self._index, self.judge)

    def take_accepted(self) -> list[bytes]:
        """What `stale="keep"` has accepted since the last time, for the caller to record."""
        tokens, self._accepted = self._accepted - self._recorded, set()
        self._recorded |= tokens
        return list(tokens)

    def _match(self, indices: Sequence[int], items: Sequence[Any], names: list[bytes]) -> Match:
        if not len(self._index):
            return Match([NONE] * len(names), {})
        found = self._matcher.match(indices, names)
        if self.former is not None and (missing := [at for at, row in enumerate(found.rows) if row == NONE]):
            positions = [indices[at] for at in missing]
            earlier = self._matcher.match(positions, self.former.keys_of(positions, [items[at] for at in missing]))
            for number, at in enumerate(missing):
                found.rows[at] = earlier.rows[number]
                if found.rows[at] != NONE:
                    found.stale.pop(at, None)
                elif number in earlier.stale:
                    found.stale.setdefault(at, earlier.stale[number])
        return found

    def _with_kept(self, found: Match) -> list[int]:
        for at, row in found.stale.items() if self._choices.stale == "keep" else ():
            found.rows[at] = row
            self._accepted.add(self._tokens[self._index.version_of[row]])
        return found.rows

    def _decide(self, rows: Collection[int], how_many: str) -> None:
        if not rows:
            return
        self._has_decided, stale = True, self._choices.stale
        versions = collections.Counter(self._index.version_of[row] for row in rows)
        causes = [name for number, _ in versions.most_common() for name in self._verdicts[number].changed or ()]
        seconds = sum(map(self._index.columns["seconds"].__getitem__, rows))
        is_one = len(rows) == 1
        text = printable(f"{how_many} {'is' if is_one else 'are'} out of date, as {listed(causes)} changed.")
        text += f" {'It' if is_one else 'They'} took {long_duration(seconds)}." * bool(seconds)
        if stale == "raise" or (stale == "auto" and seconds >= _WORTH_ASKING):
            raise StaleResults(
                f'{text} Nothing has been computed again. Pass stale="recompute" to do that, stale="keep" to accept the'
                f" old results, or ignore={causes[:1]!r} if that cannot change a result."
            )
        notify(text + ' They are used all the same, as stale="keep".' * (stale == "keep"))
        flush_notices()

    # Judging

    def judge(self, versions: Collection[int]) -> Mapping[int, Judgement]:
        if self._judged_with != (now := self._work.uses.id):  # more items have brought more code
            self._judged_with, self._verdicts = now, {}
            self._of_traces: dict[tuple[bytes, bytes], dict[str, bytes | None]] = {}
            self._counted: dict[object, tuple[set[str], dict[str, bytes | None]]] = {}
        if new := [number for number in versions if number not in self._verdicts]:
            own = [number for number in new if self.is_of_this_work(self._index.versions[number][0])]
            self._look_at_files(self._index.versions[number][1] for number in own)
            self._verdicts |= dict.fromkeys(new, Judgement(None)) | {number: self._verdict(number) for number in own}
        return {number: self._verdicts[number] for number in versions}

    def _judge_for_any_position(self, versions: Collection[int]) -> Mapping[int, Judgement]:
        return {number: Judgement(one.changed) for number, one in self.judge(versions).items()}

    def is_of_this_work(self, id: bytes) -> bool:
        if (then := self._index.catalogues.get(id)) is None:
            return False
        if then.former is not None:
            return self.former is not None and self.former.is_of_this_work(then.former)
        now = self._work.uses.catalogue
        bound = {label for one in (then, now) for label in one.roots if label.startswith(BOUND)}
        differing = (label for label in bound if then.digests.get(label) != now.digests.get(label))
        return then.function == now.function and all(map(self._is_ignored, differing))

    def _is_ignored(self, label: str) -> bool:
        return is_among(label, self._choices.ignore)

    def _verdict(self, number: int) -> Judgement:
        catalogue_id, trace_id = self._index.versions[number]
        catalogue, trace = self._index.catalogues[catalogue_id], self._index.traces.get(trace_id)
        changed: dict[str, bytes | None]
        if catalogue.former is not None:
            assert self.former is not None
            changed = dict.fromkeys(self.former.changes(catalogue.former))
        elif trace is None:
            changed = {_UNKNOWN: None}
        else:
            if (key := (catalogue_id, trace.ran)) not in self._counted:
                self._counted[key] = self._labels(catalogue, trace.ran, ()), self._changed_labels(catalogue, trace.ran)
            labels, changed = self._counted[key]
            of_facts = self._changed_facts(catalogue_id, trace_id).items()
            changed = changed | {
                shown(label): now for label, now in of_facts if not label.startswith(FILE) or label in labels
            }
        changed = {name: now for name, now in changed.items() if not self._is_ignored(f"{FILE}{name}")}
        if changed:
            self._tokens[number] = keys.digest_of((catalogue_id, trace_id, self._judged_with, changed))
        names = [] if self._tokens.get(number) in self._index.accepted else list(changed)
        return Judgement(names or (), any(fact.kind >= FactKind.DREW for fact in (trace or Trace()).facts))

    def _labels(self, catalogue: Catalogue, ran: Sequence[str] | None, also: Sequence[str]) -> set[str]:
        ignored = set(
            filter(self._is_ignored, {*catalogue.digests, *catalogue.leads_to} if self._choices.ignore else ())
        )
        return catalogue.counted(ran, [*self._work.uses.of_items, *also], ignored)

    def _changed_labels(
        self, catalogue: Catalogue, ran: Sequence[str] | None, also: Sequence[str] = ()
    ) -> dict[str, bytes | None]:
        """The labels whose digests have changed, by their shown names, with today's digests."""
        labels = sorted(self._labels(catalogue, ran, also) & catalogue.digests.keys())
        changed = {
            label: now for label in labels if (now := self._work.uses.digest_now(label)) != catalogue.digests[label]
        }
        if PYTHON in changed:  # and with it all compiled code
            return {PYTHON: changed[PYTHON]}
        # What is no longer used is gone because of another change.
        causes = {label: now for label, now in changed.items() if now is not None} or changed
        return {shown(label): now for label, now in causes.items()}

    def _chain(self, id: bytes, until: Callable[[bytes], bool]) -> Iterator[tuple[bytes, Trace | None]]:
        """A trace and the earlier ones that it builds on. None for one that is lost."""
        while id and not until(id):
            yield id, (trace := self._index.traces.get(id))
            id = trace.earlier if trace else b""

    def _look_at_files(self, ids: Iterable[bytes]) -> None:
        seen: set[bytes] = set()
        facts: dict[Fact, None] = {}
        for first in ids:
            for id, trace in self._chain(first, seen.__contains__):
                seen.add(id)
                facts.update((fact, None) for fact in (trace or Trace()).facts if fact.kind in _ABOUT_FILES)
        if new := [fact for fact in facts if fact not in self._file_changes]:
            sent, folders = self._work.uses.digests, [fact for fact in new if fact.kind == FactKind.LEFT]
            read = [fact for fact in new if fact.kind != FactKind.LEFT and _as_included(fact) not in sent]
            own = [fact for fact in new if fact.kind != FactKind.LEFT and _as_included(fact) in sent]
            self._file_changes.update(zip(own, files.changes(own), strict=True))
            self._file_changes.update(zip(read, self._check_files(read) if read else (), strict=True))
            for fact in folders:  # these are at the script's
                is_there = import_module("workers.files.inbox").is_as_left(fact.name, (fact.digest or b"").decode())
                self._file_changes[fact] = None if is_there else b"gone"

    def _changed_facts(self, catalogue: bytes, id: bytes) -> dict[str, bytes | None]:
        """The facts of a trace that have changed, by label. That of a file only mentioned begins with FILE."""
        for one, trace in reversed(list(self._chain(id, lambda one: (catalogue, one) in self._of_traces))):
            lost: dict[str, bytes | None] = {_UNKNOWN: None}
            earlier = self._of_traces.get((catalogue, trace.earlier), {}) if trace else lost
            own = dict(filter(None, (self._change(catalogue, fact) for fact in (trace or Trace()).facts)))
            # Past a few reasons, more would only take memory. One that was merely mentioned may not count.
            is_enough = sum(not label.startswith(FILE) for label in earlier) > 16 + len(self._choices.ignore)
            self._of_traces[catalogue, one] = earlier | own if own and not is_enough else earlier
        return self._of_traces[catalogue, id]

    def _change(self, catalogue: bytes, fact: Fact) -> tuple[str, bytes | None] | None:
        now: bytes | None
        if fact.kind == FactKind.IMPORTED:
            return (f"{fact.name}:*", now) if (now := digest_of_module(fact.name)) != fact.digest else None
        if fact.kind == FactKind.DREW_GLOBAL:
            is_seeded_so = fact.name in self._work.generators or self._work.naming.seed is not None
            return None if is_seeded_so else (f"{BOUND}the random seed", ascii(list(self._work.generators)).encode())
        if fact.kind not in _ABOUT_FILES or (fact.kind == FactKind.MENTIONED and fact.name in self._index.written):
            return None
        label = (FILE if fact.kind == FactKind.MENTIONED else INCLUDED) + fact.name
        included = _as_included(fact)
        # A worker may still have the copy that it was sent.
        if (then := self._index.catalogues[catalogue].digests.get(included)) and included in self._work.uses.digests:
            return (label, now) if (now := self._work.uses.digests[included]) != then else None
        return None if (now := self._file_changes[fact]) is None else (label, now)


def _as_included(fact: Fact) -> str:
    return INCLUDED + os.path.normpath(fact.name).replace(os.sep, "/")


def _parts(items: Sequence[Any]) -> list[range]:
    return [range(len(items))[at : at + _AT_ONCE] for at in range(0, len(items), _AT_ONCE)]


class Former:
    """How today's work compares with what an earlier release stored. See `workers.store.former`."""

    def keys_of(self, indices: Sequence[int], items: Sequence[Any]) -> list[bytes]:
        raise NotImplementedError

    def is_of_this_work(self, then: Mapping[str, Any]) -> bool:
        raise NotImplementedError

    def changes(self, then: Mapping[str, Any]) -> list[str]:
        raise NotImplementedError
