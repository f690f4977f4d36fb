"""Storing one version of a job's code: the work, the project's modules and the script's state."""

from typing import Any

from managers.base import ClusterManager
from workers.jobs import layout, script, snapshot, state, transfers
from workers.jobs.advice import uses_of
from workers.jobs.evidence import Evidence
from workers.jobs.store import RegistryAccess
from workers.jobs.work import JobWork, jobs_pickled
from workers.serialize import travelling
from workers.serialize.streams import Streams
from workers.snapshot import project
from workers.snapshot.taking.watcher import watcher
from workers.store.uses import parameters_of
from workers.store.values import PYTHON


def store_code(
    store: RegistryAccess,
    name: str,
    manager: ClusterManager,
    work: JobWork,
    evidence: Evidence | None,
    chunk_size: int,
    *,
    state_in: str | None = None,
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the fields of `Spec` that describe the code, and the files that go beside its job.json.

    The script's state is that of this process, unless the folder `state_in` holds one.
    """
    watcher.start()
    with jobs_pickled(store.folder.root) as held:
        streams = Streams(work.f)
        streams.moment = watcher.current()
        stored = work.dumps(chunk_size, streams)
    store.create()
    code, origins = snapshot.take(store.folder, manager.include, work=stored if work.uses_project else None)
    folders = project.project_folders()
    fields = {
        "function_digest": "",
        "python": PYTHON,
        "code": code,
        "uses": uses_of(evidence.work.uses) if evidence else {},
        "has_folders": work.folders is not None,
        "parameters": parameters_of(work.f),
        "script": script.running_file(),
        "folders": folders,
        "reads": sorted(held),
    }
    files = {layout.WORK_FILE: stored}
    if evidence is not None:
        files[layout.EVIDENCE_FILE] = evidence.dumps()
        earlier = state_in and state.copied(store.folder, state_in, origins)
        if not earlier:
            now = streams.moment.snapshot(streams.code, ({}, []), waits=False, outlives_script=True)
        files |= earlier or state.dumps(now, watcher.launch(), origins, folders)
        if tickets := [*streams.files.values(), *travelling.outside_calls.values()]:
            transfers.deposit(store.folder, name, tickets)
    return fields, files
