"""Submitting work under a name that a job has already: only the items that have no good result run.

Other items or other code begin a *generation* of the job. That is a submission with a description of its own, which
says which items of earlier submissions it takes over.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from managers.base import ClusterManager
from workers.errors import WorkersError
from workers.jobs import layout, submitting, transfers
from workers.jobs.evidence import Evidence, Origin, StoredResults
from workers.jobs.history import JobHistory
from workers.jobs.store import Look, RegistryAccess
from workers.jobs.work import JobWork
from workers.maps.job import UNFINISHED
from workers.store import results
from workers.store.former.comparing import FormerGrid
from workers.store.index import NONE
from workers.store.reuse import Choices, Reuse

Described = tuple[layout.Spec, dict[str, bytes]]


def renew(
    store: RegistryAccess,
    look: Look,
    manager: ClusterManager,
    work: JobWork,
    evidence: Evidence,
    choices: Choices,
    describe: Callable[[int], Described],
) -> bool | None:
    """Submit what an existing job lacks of this work, and return whether it was given new work.

    None if another process has just done so. Raises StaleResults.

    `describe` stores the code, for so many items to run.
    """
    transfers.collect(store.folder, look.history.name)
    history, stored = look.history, StoredResults(store.folder, look.history)
    reuse = Reuse(stored.index, evidence.work, choices, lambda facts: store.folder.changes(facts, manager.cwd or ""))
    reuse.former = (
        FormerGrid(work.f, work.kind, work.seed, lambda count: list(work.items[:count])) if stored.has_former else None
    )
    stored.index.accepted.update(bytes.fromhex(token) for spec in history.revised.values() for token in spec.accepted)
    found = reuse.survey(evidence.items, evidence.keys)[1]
    present = stored.catalogue_of(history.submissions[-1].number if history.submissions else 0)
    is_same_code, states = reuse.is_current(present), [item.state for item in look.status.items]
    is_same_grid = history.spec.count == len(found.rows) and (
        bool(history.spec.function_digest) or history.spec.arguments_digest == evidence.grid
    )
    if is_same_code and is_same_grid and not any(choices.stale == "keep" or states[n] == "done" for n in found.stale):
        return False
    if look.status.state in UNFINISHED and not reuse.is_of_this_work(present):
        raise WorkersError(
            f"The job {history.name!r} is still running {history.spec.title}, with another function or other bound"
            f" arguments than these. Choose another name, or first call `registry[{history.name!r}].cancel()`."
        )
    saved = history.items_with_checkpoints(store.folder)
    carries_over = reuse.carries_over(present, found, len(saved))
    taken = {n: stored.origins[row] for n, row in enumerate(reuse.settle(found)) if row != NONE}
    begun = _begun(look, stored, results.split_keys(evidence.keys), taken) if carries_over else {}
    taken |= {n: _origin(history, old) for n, old in begun.items() if states[old] in UNFINISHED}
    missing = [n for n in range(len(work.items)) if n not in taken]
    spec, files = describe(len(missing))
    number = history.submissions[-1].number + 1 if history.submissions else 1
    spec = dataclasses.replace(
        spec,
        generation=number,
        taken=_as_runs(taken),
        revision=history.latest_revision + (not is_same_code),
        accepted=[token.hex() for token in reuse.take_accepted()],
    )
    files["job.json"] = layout.dumps_json(spec)
    files |= _checkpoints(store, history, {n: begun[n] for n in missing if begun.get(n) in saved})
    store.allow_generations()
    if not submitting.submit(store, manager, history.name, spec, missing, number=number, code_files=files):
        return None
    wanted = {origin.submission for n, origin in taken.items() if n in begun}
    unwanted = look.active_submissions() - wanted
    for submission in history.submissions:
        if submission.number in unwanted:
            submitting.cancel(store, submission, mark=True)
    return True


def _begun(look: Look, stored: StoredResults, keys: Sequence[bytes], taken: dict[int, Origin]) -> dict[int, int]:
    """For the new items that have no result, the number of an equal item that the job has not finished."""
    unfinished = collections.defaultdict(list)
    for old, item in reversed(list(enumerate(look.status.items))):
        if item.state != "done":
            unfinished[stored.key_of(_origin(look.history, old))].append(old)
    return {n: unfinished[key].pop() for n, key in enumerate(keys) if n not in taken and unfinished.get(key)}


def _origin(history: JobHistory, item: int) -> Origin:
    submission, number = history.places[item]
    return Origin(submission.number, submission.elements[number].own_number(item))


def _checkpoints(store: RegistryAccess, history: JobHistory, moved: dict[int, int]) -> dict[str, bytes]:
    """The checkpoints of the `moved` items, by their paths in the new submission."""
    paths = {n: layout.checkpoint_file(history.home, old) for n, old in moved.items()}
    return {layout.checkpoint_file("", n)[1:]: data for n, path in paths.items() if (data := store.folder.read(path))}


def _as_runs(taken: dict[int, Origin]) -> list[list[int]]:
    ordered = enumerate(sorted(taken.items()))
    runs = itertools.groupby(ordered, lambda one: (one[1][0] - one[0], one[1][1].submission, one[1][1].item - one[0]))
    return [[run[0][1][0], *run[0][1][1], len(run)] for run in (list(run) for _, run in runs)]
