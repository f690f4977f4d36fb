"""What a job's files say, without asking a scheduler and without unpickling anything."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workers.jobs import files, layout, processes
from workers.jobs.folder import RegistryFolder
from workers.jobs.layout import Outcome, Plan, Spec

Facts = dict[str, Any]
_RUN_FILE = re.compile(r"(\d+)/(\d+)\.(\d+)\.states")


class States(NamedTuple):
    """The contents of one .states file."""

    facts: list[Facts]
    outcomes: list[Outcome]
    damaged: bool


class CodeVersion(NamedTuple):
    """One version of a job's code."""

    folder: str
    spec: Spec


@dataclass
class Element:
    """One job at the scheduler, which runs its items in order."""

    items: list[int]
    runs: dict[int, Facts] = field(default_factory=dict)
    outcomes: dict[int, tuple[Outcome, str]] = field(default_factory=dict)
    """Each item's outcome, with the file that holds it."""
    damaged: str | None = None
    own_numbers: dict[int, int] | None = None
    """The element's own number for each item, if it is of an earlier generation.

    Items that the job no longer has are negative.
    """

    def own_number(self, item: int) -> int:
        return item if self.own_numbers is None else self.own_numbers[item]

    def renumber(self, numbers: dict[int, int]) -> None:
        self.own_numbers = {numbers.get(own, -1 - own): own for own in self.items}
        self.outcomes = {item: self.outcomes[own] for item, own in self.own_numbers.items() if own in self.outcomes}
        self.items = list(self.own_numbers)

    @property
    def pending(self) -> list[int]:
        return [item for item in self.items if item not in self.outcomes]

    @property
    def last_run(self) -> Facts:
        return self.runs[max(self.runs)] if self.runs else {}

    def failures(self, item: int) -> int:
        """How many of its retries an item has used."""
        return sum(name.startswith(f"{layout.RETRY}{item} ") for run in self.runs.values() for name in run)

    def add(self, run: int, path: str, states: States) -> None:
        for facts in states.facts:
            self.runs.setdefault(run, {}).update(facts)
        self.outcomes.update({outcome.item: (outcome, path) for outcome in states.outcomes})
        self.damaged = path if states.damaged else self.damaged


@dataclass
class Submission:
    """One time that a job was given to a scheduler: the first, or a `resubmit`."""

    number: int
    folder: str
    plan: Plan
    elements: list[Element]
    ids: list[list[str]] | None = None
    """Each element's id, for the submission and for each successor. None while the files do not tell."""
    cancelled: bool = False
    endings: dict[str, Facts] = field(default_factory=dict)
    """What earlier readers heard from the scheduler, by id."""
    keeper: list[Facts] = field(default_factory=list)

    @property
    def settled(self) -> bool:
        """Whether the files tell every item's state, so that the scheduler need not be asked."""
        return self.cancelled or all(len(element.outcomes) >= len(element.items) for element in self.elements)

    def facts_named(self, prefix: str) -> Iterator[tuple[str, Any]]:
        """The facts of all its runs whose names begin with `prefix`, each with the rest of its name."""
        for run in (run for element in self.elements for run in element.runs.values()):
            yield from ((name.removeprefix(prefix), fact) for name, fact in run.items() if name.startswith(prefix))

    def keeper_is_alive(self) -> bool | None:
        """Whether the keeper process still runs. None if it is on another host."""
        return processes.is_alive(self.keeper[0]["process"]) if self.keeper else False


@dataclass
class JobHistory:
    name: str
    first: Spec
    submissions: list[Submission]
    revised: dict[int, Spec] = field(default_factory=dict)
    """The spec of each submission that brought new code, by the submission's number."""

    @functools.cached_property
    def spec(self) -> Spec:
        """The spec of the job's present generation."""
        generation = max((spec.generation for spec in self.revised.values()), default=0)
        return self.revised[generation] if generation else self.first

    @property
    def home(self) -> str:
        """The folder of the job's present generation."""
        return layout.code_folder(layout.job_folder(self.name), self.spec.generation)

    @property
    def latest_revision(self) -> int:
        return max(spec.revision for spec in (self.first, *self.revised.values()))

    def items_with_checkpoints(self, folder: RegistryFolder) -> set[int]:
        names = (name.removesuffix(".records") for name in folder.names(f"{self.home}/checkpoints"))
        return {int(name) for name in names if name.isdecimal()}

    def code(self, submission: Submission | None = None) -> CodeVersion:
        """The code that a submission runs, by default the last submission."""
        code_of = (submission or self.submissions[-1]).plan.code_of if self.submissions else 0
        folder = layout.code_folder(layout.job_folder(self.name), code_of)
        return CodeVersion(folder, self.revised[code_of] if code_of else self.first)

    @functools.cached_property
    def places(self) -> list[tuple[Submission, int]]:
        """For each item, the submission and element that ran it last, unless an earlier one succeeded."""
        places: list[Any] = [None] * self.spec.count
        done: set[int] = set()
        for submission in self.submissions:
            for number, element in enumerate(submission.elements):
                place = submission, number
                if submission.plan.anew:
                    done.difference_update(element.items)
                for item in element.items:
                    if item >= 0 and item not in done:
                        places[item] = place
                done.update(item for item, (outcome, _) in element.outcomes.items() if outcome.state == "done")
        return places


class Archive:
    """Reads histories. It keeps what it parsed, so that looking again costs only what has changed."""

    def __init__(self, folder: RegistryFolder) -> None:
        self.folder = folder
        self._parsed: defaultdict[str, dict[str, tuple[bytes, States]]] = defaultdict(dict)

    def read(self, name: str) -> JobHistory:
        """Read a job's history. Raises KeyError for a job that is not there, and WorkersError."""
        return self.assemble(name, self.fetch([name])[name])

    def fetch(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """The files of each job by their path within it, with one look at the folder."""
        parsed = {name: self._parsed[name].copy() for name in names}
        known = {path: stamp for name in names for path, (stamp, _) in parsed[name].items()}
        found: dict[str, dict[str, Any]] = {name: {} for name in names}
        for path, data in self.folder.gather(list(map(layout.job_folder, names)), (".json", ".states"), known).items():
            _, name, within = path.split("/", 2)
            if data is not None and path.endswith(".states"):
                parsed[name][path] = files.stamp(data, len(data)), parse_states(data, self.folder.path(path))
            found[name][within] = parsed[name][path][1] if path.endswith(".states") else data
        self._parsed.update(parsed)
        return found

    def assemble(self, name: str, found: dict[str, Any]) -> JobHistory:
        if not found:
            raise KeyError(name)
        job = layout.job_folder(name)
        spec = layout.parse(Spec, found.get("job.json"), self.folder.path(f"{job}/job.json"))
        by_number: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for path, content in found.items():
            number, _, within = path.partition("/")
            if number.isdecimal():
                by_number[int(number)][within] = content
        numbers = sorted(by_number.keys() | ({1} if spec.count else set()))
        submissions = [self._submission(n, f"{job}/{n}", by_number[n]) for n in numbers]
        revised = {
            n: layout.parse(Spec, by_number[n].get("job.json"), self.folder.path(f"{job}/{n}/job.json"))
            for n in {submission.plan.code_of for submission in submissions} - {0}
        }
        history = JobHistory(name, spec, submissions, revised)
        numbers_in = defaultdict[int, dict[int, int]](dict)
        for first, earlier, first_there, count in history.spec.taken:
            numbers_in[earlier].update(zip(range(first_there, first_there + count), itertools.count(first)))
        for submission in submissions:
            for element in submission.elements if submission.number < history.spec.generation else ():
                element.renumber(numbers_in[submission.number])
        return history

    def _submission(self, number: int, folder: str, found: dict[str, Any]) -> Submission:
        plan = layout.parse(Plan, found.get("plan.json"), self.folder.path(f"{folder}/plan.json"))
        submission = Submission(number, folder, plan, [Element(plan.items(n)) for n in range(len(plan.elements))])
        for path, content in sorted(found.items()):
            if run_file := _RUN_FILE.fullmatch(path):
                submission.elements[int(run_file[1])].add(int(run_file[2]), f"{folder}/{path}", content)
            elif path == "ids.json":
                submission.ids = layout.loads_json(content, self.folder.path(f"{folder}/{path}"))["ids"]
            elif path == "cancelled.json":
                submission.cancelled = True
            elif path == "keeper.states":
                submission.keeper = content.facts
            elif path.startswith("ended."):
                submission.endings |= layout.loads_json(content, self.folder.path(f"{folder}/{path}"))
        if submission.ids is None and submission.keeper:
            submission.ids = [plan.local_ids()]
        elif submission.ids is None and not plan.successors and all(one.runs for one in submission.elements):
            submission.ids = [[element.last_run.get("job", "") for element in submission.elements]]
        return submission


def parse_states(data: bytes, path: str) -> States:
    reader = layout.reader_of(data, path)
    labels = [record.label for record in reader]
    width = len(Outcome._fields)
    return States(
        [label for label in labels if isinstance(label, dict)],
        [Outcome(*label[:width]) for label in labels if isinstance(label, tuple)],
        bool(reader.damage),
    )


def read_element(folder: RegistryFolder, submission: str, number: int, items: list[int]) -> Element:
    """Read the records of one element only, for the process that runs that element."""
    element = Element(items)
    for path, data in sorted(folder.gather([f"{submission}/{number}"], (".states",), {}).items()):
        if run_file := _RUN_FILE.search(path):
            element.add(int(run_file[2]), path, parse_states(data or b"", path))
    return element
