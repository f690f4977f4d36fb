"""New code for the inputs of a stored job."""

import contextlib
import dataclasses
import importlib
import io
import os
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from managers.base import ClusterManager
from workers.errors import WorkersError
from workers.evidence.catalogue import shown
from workers.jobs import layout, processes, script, storing
from workers.jobs.advice import project_folders, script_file, stored_script
from workers.jobs.evidence import Evidence
from workers.jobs.history import JobHistory
from workers.jobs.reading import StoredWork
from workers.jobs.script import ScriptSource
from workers.jobs.store import RegistryAccess
from workers.jobs.work import JobWork
from workers.observe.notices import notify
from workers.observe.text import listed
from workers.serialize.buffers import window_of
from workers.serialize.by_value import closure_of, importable
from workers.snapshot import project
from workers.snapshot.taking.sources import sources
from workers.store import keys
from workers.store.uses import ItemSurroundings, Uses, unbound
from workers.store.values import PYTHON


def revise(
    store: RegistryAccess, history: JobHistory, manager: ClusterManager, items: Sequence[int]
) -> tuple[layout.Spec, dict[str, bytes]]:
    """The description and the files of a submission that runs today's code. Raises WorkersError."""
    place, spec = history.code()
    if spec.kind == "command":
        raise WorkersError(f"The job {history.name!r} is a command. Submit a changed one under a new name.")
    if spec.python != PYTHON:
        raise WorkersError(f"The job {history.name!r} can get new code only under Python {spec.python}, not {PYTHON}.")
    with project_on_path(history):
        with contextlib.closing(StoredWork(store.folder, history)) as stored:
            f, arguments = stored.function(), list(map(stored.item, range(spec.count)))
            folders = stored.folders() if spec.has_folders else None
        (in_items := keys.Digester(is_tolerant=True)).digest(arguments)
        (used := Uses(f, ItemSurroundings())).add_items(in_items)
        functions = [one for one in used.functions if one.__globals__.get("__name__") == "__main__"]
        file = spec.script or next((one.__globals__.get("__file__") for one in functions), None)
        file = script_file(history, file)
        values = {name: value for one in functions for name, value in one.__globals__.items()}
        today = ScriptSource(file, values, stored_script(store.folder, history))
        today.kept.update(unbound(f)[1])
        if any(map(_came_by_value, [*used.functions, *used.classes])):
            f, arguments = _Renewal(today).of((f, arguments))
        is_the_script = (
            today.is_running
            or (file is not None and file == script.running_file())
            or history.submissions[0].plan.submitter == processes.this_process()
        )
        work = JobWork(spec.kind, f, arguments, spec.title, spec.seed, folders=folders)
        state_in = None if is_the_script else place
        evidence = Evidence(store, manager, work, spec.after)
        if not today.is_running:
            _refuse_rebuilt_data(used, evidence.work.uses, file)
        if state_in is not None:  # the digests are of this process's values, and the job will have the stored ones
            evidence.work.uses.depend_on("the script's state", os.urandom(8))
        fields, files = storing.store_code(
            store, history.name, manager, work, evidence, spec.chunk_size, state_in=state_in
        )
    if not today.is_running:
        fields["script"] = file
    revised = dataclasses.replace(spec, revision=history.latest_revision + 1, taken=[], accepted=[], **fields)
    _tell_what_is_old(store, history, today, items)
    return revised, files | {"job.json": layout.dumps_json(revised)}


@contextlib.contextmanager
def project_on_path(history: JobHistory) -> Iterator[None]:
    """Lets this process import the job's modules from where its script did, as they are today."""
    known = [*map(os.path.abspath, sys.path)]
    added = [folder for folder in project_folders(history) if folder not in known]
    sys.path += added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _refuse_rebuilt_data(stored: Uses, rebuilt: Uses, file: str | None) -> None:
    """Raise if a class rebuilt from the script has other data. Its `class` statement omits later assignments."""
    for label, digest in stored.digests.items():
        is_data = label.startswith("__main__:") and not label.endswith(("()", "{}"))
        if is_data and label.rpartition(".")[0] + "{}" in rebuilt.digests and rebuilt.digests.get(label) != digest:
            raise script.only_by_running(shown(label), file)


def _tell_what_is_old(store: RegistryAccess, history: JobHistory, today: ScriptSource, items: Sequence[int]) -> None:
    if today.kept:
        notify(
            f"the job {history.name!r} keeps {listed(sorted(today.kept))} as first submitted. Arguments and"
            ' closures always do. A computed global is renewed only if the script calls `resubmit(code="current")`.'
        )
    job, saved = history.home, history.items_with_checkpoints(store.folder)
    if resumed := [str(item) for item in items if item in saved]:
        notify(
            f"item {listed(resumed)} of {history.name!r} will go on from a checkpoint of the earlier code, which"
            f" holds the earlier version of any of the script's classes. It is in {store.folder.path(job)}/checkpoints."
        )


def _came_by_value(code: Any) -> bool:
    """Whether a function or class is the user's, and no import has brought today's version."""
    return project.is_users(getattr(code, "__module__", None)) and not importable(code)


def _inner_of_module(old: types.FunctionType, name: str) -> tuple[types.CodeType, dict[str, Any]]:
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise WorkersError(f"The job's module {name} cannot be imported: {error!r}") from error
    location = project.loaded(name)
    if location is None or not location.in_project or (source := sources.text(location)) is None:
        return old.__code__, old.__globals__
    return script.inner_code(old.__code__, source, location.file or ""), vars(module)


class _Renewal:
    """Copies a value, with today's functions and classes in place of those that were stored with it."""

    def __init__(self, today: ScriptSource) -> None:
        self._today = today
        self._replacements: dict[int, tuple[object, Any]] = {}
        """Each old object and its replacement, by the old one's id. Holding it keeps that id from being reused."""

    def of(self, value: object) -> Any:
        file = io.BytesIO()
        writer = type("Writer", (cloudpickle.Pickler,), {"persistent_id": staticmethod(self._replace)})
        writer(file).dump(value)
        file.seek(0)
        reader = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(self._replacement)})
        return reader(file).load()

    def _replacement(self, key: int) -> Any:
        return self._replacements[key][1]

    def _replace(self, old: Any) -> int | None:
        if id(old) not in self._replacements:
            name = getattr(old, "__qualname__", None) if callable(old) else None
            if type(old) is object or window_of(old) is not None:  # a sentinel or a memory map must not be copied
                self._replacements[id(old)] = old, old
            elif name is None or type(old) is types.MethodType or not _came_by_value(old):
                return None
            elif "<" not in name and old.__module__ == "__main__":
                self._replacements[id(old)] = old, self._today.find(name)
            elif type(old) is types.FunctionType:
                self._replace_inner(old)
            else:
                self._today.kept.add(name)
                return None
        return id(old)

    def _replace_inner(self, old: types.FunctionType) -> None:
        home = old.__globals__.get("__name__", "__main__")
        code, names = self._today.find_inner(old) if home == "__main__" else _inner_of_module(old, home)
        cells = tuple(types.CellType() for _ in code.co_freevars)
        new = types.FunctionType(code, names, old.__name__, None, cells)
        self._replacements[id(old)] = old, new  # first, as it may be in its own closure
        values, new.__defaults__, new.__kwdefaults__ = self.of((closure_of(old), old.__defaults__, old.__kwdefaults__))
        for cell, value in zip(cells, values, strict=True):
            cell.cell_contents = value
        self._today.kept.update(
            name for name, value in zip(code.co_freevars, values, strict=True) if not callable(value)
        )
