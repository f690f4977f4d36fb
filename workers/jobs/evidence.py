"""A job's results as a store: the evidence that is kept beside its code, and an index of all that it has computed."""

import collections
import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from managers.base import ClusterManager
from workers.jobs import layout
from workers.jobs.folder import RegistryFolder
from workers.jobs.history import JobHistory
from workers.jobs.store import RegistryAccess
from workers.jobs.work import JobWork, jobs_pickled
from workers.protocol.codec import pack
from workers.snapshot.cache import read
from workers.snapshot.manifest import digest_of
from workers.snapshot.taking.include import resolve
from workers.store import keys, records, results, reuse
from workers.store.former import layouts
from workers.store.index import Index
from workers.store.results import Done
from workers.store.uses import ItemSurroundings


class Origin(NamedTuple):
    """Where an item comes from: a submission, and the item's number in that."""

    submission: int
    item: int


class Evidence:
    """The catalogue and the item keys of work that is about to be stored."""

    def __init__(self, store: RegistryAccess, manager: ClusterManager, work: JobWork, after: Iterable[str]) -> None:
        """Raises ValueError if the manager's `include` cannot be resolved."""
        included = {path: digest_of(read(origin) or b"") for path, origin in resolve(manager.include).data.items()}
        self.items = [(*args, dict(sorted(kwargs.items()))) if kwargs else args for args, kwargs in work.items]
        with jobs_pickled(store.folder.root) as held:
            self.work = reuse.CurrentWork(
                work.f, ItemSurroundings((), [manager.env], included), star=True, seed=work.seed, folders=work.folders
            )
            self.keys = b"".join(self.work.keys_in_parts(self.items, is_tolerant=True))
        for name in sorted({*after, *held}):
            with contextlib.suppress(KeyError):
                self.work.uses.depend_on(f"the job {name}", _version_of(store.archive.read(name)))

    @property
    def grid(self) -> str:
        return keys.hashed(self.keys).hex()

    def dumps(self) -> bytes:
        uses = self.work.uses
        stored = [(uses.id, uses.stored[1]), ("keys", self.keys)]
        return records.file_of([*stored, *stored, (layout.WATCH, pack(uses.watch()))])


class StoredResults:
    """What all the submissions of a job have computed. Each `.values` file is known by its submission's number."""

    def __init__(self, folder: RegistryFolder, history: JobHistory) -> None:
        self.index, self.origins = Index(), list[Origin]()
        """The index of the results, and the origin of each of its rows."""
        self._catalogues: dict[int, bytes] = {}
        self._keys: dict[int, bytes | None] = {}
        for code_of, spec in ({0: history.first} | history.revised).items():
            self._read_code(folder, layout.code_folder(layout.job_folder(history.name), code_of), code_of, spec)
        self._code_of = {submission.number: submission.plan.code_of for submission in history.submissions}
        for submission in history.submissions:
            traces = [(bytes.fromhex(id), data) for id, data in submission.facts_named(layout.TRACE)]
            outcomes = (one for element in submission.elements for one, _ in element.outcomes.values())
            done = [one for one in outcomes if one.state == "done" and self.key_of(Origin(submission.number, one.item))]
            self.origins += (origins := [Origin(submission.number, one.item) for one in done])
            columns = [one.item for one in done], [one.seconds for one in done], [one.trace for one in done]
            places = [[submission.number] * len(done), *[[0] * len(done)] * 3]
            block = results.block_of(
                b"", self.catalogue_of(submission.number), Done(list(map(self.key_of, origins)), *columns), places
            )
            self.index.add([(results.TRACES, traces), (results.BLOCK, block)])

    @property
    def has_former(self) -> bool:
        return None in self._keys.values()

    def catalogue_of(self, submission: int) -> bytes:
        return self._catalogues.get(self._code_of.get(submission, 0), b"")

    def key_of(self, origin: Origin) -> bytes:
        """The key of an item. Empty if the stored keys are damaged."""
        if (known := self._keys.get(self._code_of[origin.submission], b"")) is None:
            return layouts.key_of_position(origin.item)
        return known[origin.item * results.KEY_SIZE : (origin.item + 1) * results.KEY_SIZE]

    def _read_code(self, folder: RegistryFolder, place: str, code_of: int, spec: layout.Spec) -> None:
        if spec.function_digest:  # of an earlier release
            digests = spec.function_digest, spec.arguments_digest, spec.python, spec.count, spec.uses
            catalogue = layouts.catalogue_of_grid(spec.title, *digests)
            self._catalogues[code_of], self._keys[code_of] = catalogue[0], None
            self.index.add([(results.CATALOGUE, catalogue)])
            return
        path, found = f"{place}/{layout.EVIDENCE_FILE}", collections.defaultdict[object, bytes](bytes)
        for record in (reader := layout.reader_of(folder.read(path) or b"", folder.path(path))):
            with contextlib.suppress(records.Damaged):
                found[record.label] = reader.body(record)
        self._keys[code_of] = found["keys"]
        for id in [label for label in found if isinstance(label, bytes)]:
            self._catalogues[code_of] = id
            self.index.add([(results.CATALOGUE, (id, found[id]))])


def _version_of(history: JobHistory) -> bytes:
    """A digest that changes whenever a job's results may have changed."""
    anew = [submission.number for submission in history.submissions if submission.plan.anew]
    return keys.digest_of((history.first.created, history.spec.generation, history.code().spec.revision, anew))
