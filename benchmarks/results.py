"""The figures of a comparison, and their tables."""

import contextlib
import copy
import importlib.metadata
import statistics
from collections import defaultdict

from benchmarks.goals import GOALS
from benchmarks.page import machine, number, paragraph, table, verdict
from benchmarks.rows import PEERS, ROWS

_DISTRIBUTIONS = {
    "loky": ["loky"],
    "dask": ["distributed", "dask-jobqueue"],
    "ray": ["ray"],
    "hyperqueue": ["hyperqueue"],
}


class Results:
    def __init__(self, rows, peers, rounds, quick):
        self.rows, self.peers, self.rounds, self.quick = rows, peers, rounds, quick
        self.samples = defaultdict(list)
        """By the names of row and peer."""
        self.absent = defaultdict(list)
        """The names of the cases that gave no figure, by peer and reason."""
        self.julia_version = ""

    def of_rows(self, rows):
        part = copy.copy(self)
        part.rows, part.peers = rows, [peer for peer in self.peers if any(peer in row.case.peers for row in rows)]
        return part

    def targets_markdown(self):
        def beside(row, peer, other):
            ratios = self._ratios(row, other, own=peer)
            return f"{number(statistics.median(ratios))}x {PEERS[other]}" if ratios else ""

        rows = [
            [*self._against_target(row), beside(row, "pipes", row.target.peer), beside(row, "attached", "workers")]
            for row in self.rows
            if self._ratio(row, row.target.peer)
        ]
        heads = ["case", "hpc-workers", "ratio", "target", "", "floor", "attached"]
        return f"{table(heads, rows)}\n\n{paragraph(next(self._notes()))}"

    def median(self, row, peer):
        samples = self.samples.get((row.name, peer))
        return statistics.median(samples) if samples else None

    def markdown(self):
        targets = [self._against_target(row) for row in self.rows if row.target and self._ratio(row, row.target.peer)]
        figures = [[f"{row.title} ({row.unit})", *(self._cell(row, peer) for peer in self.peers)] for row in self.rows]
        parts = [table(["case", "hpc-workers", "ratio", "target", ""], targets)] if targets else []
        if goals := [line for goal in GOALS if (line := self._against_goal(goal))]:
            parts.append(table(["as on a cluster", "hpc-workers", "ratio", "target", ""], goals))
        parts.append(table(["case", *(PEERS[peer] for peer in self.peers)], figures))
        return "\n\n".join([*parts, *map(paragraph, self._notes())])

    def _ratios(self, row, peer, own="workers"):
        """One for each round in which both took their turn."""
        ours = self.samples.get((row.name, own), ())
        theirs = self.samples.get((row.name, peer), ()) if peer else [1] * len(ours)
        return [own / other for own, other in zip(ours, theirs, strict=False) if other]

    def _ratio(self, row, peer):
        return statistics.median(ratios) if (ratios := self._ratios(row, peer)) else None

    def _with_spread(self, row, peer):
        ratios = self._ratios(row, peer)
        spread = f" ({number(min(ratios))} to {number(max(ratios))})" if len(ratios) > 1 else ""
        return f"{number(statistics.median(ratios))}x {PEERS[peer]}{spread}"

    def _against_target(self, row):
        limit, peer = row.target.limit, row.target.peer
        ratio = self._ratio(row, peer)
        ratios = [self._with_spread(row, other) for other in (peer, row.rival) if other and self._ratios(row, other)]
        return [
            row.title,
            f"{number(self.median(row, 'workers'))} {row.unit}",
            ", ".join(ratios),
            f"at {'least' if row.more_is_better else 'most'} {limit:g}" + (f"x {PEERS[peer]}" if peer else ""),
            verdict(ratio >= limit if row.more_is_better else ratio <= limit),
        ]

    def _against_goal(self, goal):
        def figure(row, peer):
            return statistics.median(self.samples.get((row, peer), ()))

        try:
            ratio = (ours := figure(*goal.figure)) / goal.base(figure)
        except statistics.StatisticsError:  # one of them was not measured
            return None
        return [
            goal.title,
            f"{number(ours)} {next(row.unit for row in ROWS if row.name == goal.figure[0])}",
            f"{number(ratio)}x" if goal.of else "",
            f"at {'least' if goal.at_least else 'most'} {goal.limit:g}" + (f"x {goal.of}" if goal.of else ""),
            verdict(ratio >= goal.limit if goal.at_least else ratio <= goal.limit),
        ]

    def _cell(self, row, peer):
        if (value := self.median(row, peer)) is None:
            return "not run" if peer in row.case.peers else ""
        smaller = f" (of {row.case.smaller[peer]:,})" if peer in row.case.smaller and not self.quick else ""
        return number(value) + "†" * (len(self.samples[row.name, peer]) < self.rounds) + smaller

    def _notes(self):
        if self.quick:
            yield "A quick run, with tiny sizes: it checks the instruments, and its figures mean nothing."
        rounds = f"Medians of {self.rounds} rounds." if self.rounds > 1 else "One round."
        if any(len(samples) < self.rounds for samples in self.samples.values()):
            rounds += " † marks fewer rounds, for lack of time."
        yield f"{rounds} Measured on {machine()}{self._versions()}."
        for (peer, why), cases in self.absent.items():
            yield f"{PEERS[peer]} was left out of {', '.join(dict.fromkeys(cases))}: {why}."

    def _versions(self):
        text = ""
        for name in [name for peer in self.peers for name in _DISTRIBUTIONS.get(peer, ())]:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                text += f", {name} {importlib.metadata.version(name)}"
        return text + (f", Julia {self.julia_version}" if self.julia_version else "")
