"""Storing one version of a job's code: the work, the library, the project's modules and the script's state."""

import io
import os
import zipfile
from collections.abc import Callable, Sequence
from importlib.machinery import all_suffixes
from typing import Any

from managers.base import ClusterManager
from workers.coordinator.bootstrap import library_files
from workers.jobs import layout, script, state, transfers
from workers.jobs.advice import uses_of
from workers.jobs.evidence import Evidence
from workers.jobs.folder import RegistryFolder
from workers.jobs.store import RegistryAccess
from workers.jobs.work import JobWork, jobs_pickled
from workers.serialize import travelling
from workers.serialize.streams import Streams
from workers.snapshot import cache, project
from workers.snapshot.taking.include import project_files, resolve, sources_as_imported
from workers.snapshot.taking.watcher import watcher
from workers.store.uses import parameters_of
from workers.store.values import PYTHON


def streams_now(f: Callable[..., Any]) -> Streams:
    watcher.start()
    (streams := Streams(f)).moment = watcher.current()
    return streams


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
    """Store a job's code. Returns the fields of `Spec` that describe it, and the files that go beside its job.json.

    The script's state is that of this process, unless the folder `state_in` holds one.
    """
    with jobs_pickled(store.folder.root) as held:
        stored = work.dumps(chunk_size, streams := streams_now(work.f))
    store.create()
    code, origins = _copy_code(store.folder, manager.include, work=stored if work.uses_project else None)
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


def _copy_code(
    folder: RegistryFolder, include: Sequence[str], *, work: bytes | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Store the code, unless an earlier job stored the same. Raises ValueError for `include`.

    Returns `Spec.code`, and for each module's file where the script has it. `work` is the pickled work, if that may
    import the project.
    """
    included = resolve(include) if work is None else project_files(include, work)
    texts = {} if work is None else sources_as_imported()
    present = set(folder.names("code"))
    sources = {path: text for files in library_files(whole=True).values() for path, text in files.items()}
    name = f"library-{cache.digest(sources)}.zip"
    if name not in present:
        folder.create("code")
        folder.write(f"code/{name}", _zipped(sources))
    code: dict[str, Any] = {"library": f"code/{name}"}
    for kind, origins in (("project", included.packages), ("data", included.data)):
        if files := project.read_files(origins):
            if kind == "project":
                files |= {path: texts[origin] for path, origin in origins.items() if origin in texts}
            name = f"{kind}-{cache.digest(files)}.{folder.user}"  # another user's copy cannot be read
            if name not in present:
                folder.publish(f"code/{name}", files)
            code[kind] = f"code/{name}"
    code["executable"] = [path for path, origin in included.data.items() if os.access(origin, os.X_OK)]
    # A package that is included whole has its data files beside its copy.
    whole = {path.partition("/")[0] for path in included.packages if not path.endswith(tuple(all_suffixes()))}
    return code, {path: origin for path, origin in included.packages.items() if path.partition("/")[0] not in whole}


def _zipped(files: cache.Files) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return buffer.getvalue()
