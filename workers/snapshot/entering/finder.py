"""The worker's side of imports: the driver has the last word on every module of the user's project."""

import contextlib
import importlib.util
import linecache
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any, Protocol

from workers.cpython import imports_allowed
from workers.errors import WorkersError
from workers.protocol import requests
from workers.snapshot import compiled, import_hooks, project
from workers.snapshot.cache import read
from workers.snapshot.installations import OtherInstallation
from workers.snapshot.prefetch import Prefetcher
from workers.snapshot.project import Location

_LIBRARY_FOLDER = os.path.abspath(os.path.join(os.path.dirname(__file__), *[os.pardir] * 3))


class CodeOfCall(Protocol):
    """The code of the running call. See `workers.snapshot`."""

    from_project: dict[str, str | None]

    @property
    def code(self) -> Mapping[str, Any]: ...
    def source_of(self, name: str) -> bytes | None: ...


class DriverFinder:
    """Takes modules from the call's snapshot. It asks for other names outside the standard library and its packages."""

    def __init__(
        self,
        client: requests.Asker,
        prefetcher: Prefetcher,
        shadowed: Sequence[str],
        snapshot: CodeOfCall,
        *,
        same_installation: bool,
    ) -> None:
        self._client, self._prefetcher, self._snapshot = client, prefetcher, snapshot
        self._standard = sys.stdlib_module_names - set(shadowed)
        self._other = None if same_installation else OtherInstallation(self._ask_if_able)
        self._pid = os.getpid()
        self._packages: set[str] = set()
        self._unconfirmed: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return import_hooks.hooked(self._find(name, path, target))

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        """The driver's editable projects, for `importlib.metadata`. Empty for a query that names its own folders."""
        if self._other is None or getattr(context, "path", sys.path) is not sys.path:
            return ()
        return self._other.distributions(getattr(context, "name", None))

    def _find(self, name: str, path: Sequence[str] | None, target: object) -> ModuleSpec | None:
        if name.partition(".")[0] in project.LIBRARY:
            return self._find_in_library(name, path)
        parent = name.rpartition(".")[0]
        if name not in self._snapshot.code and not (parent in self._packages if parent else name not in self._standard):
            return None
        if (answer := self._ask(name)) is None:
            return None
        location, in_project, source, digest = answer
        if not in_project and self._other is not None:
            self._other.note_import(name)
            return None
        if in_project and location.folders is not None:
            self._packages.add(name)
        if source is not None:
            self._unconfirmed.append(name)
            is_by_path = name in self._snapshot.code and self._snapshot.code[name].is_by_path
            own = None if is_by_path else PathFinder.find_spec(name, path)
            return _from_source(location, source, own, reloading=target is not None)
        own = self._own(name, path)
        if digest:
            files = [own.origin] if own is not None and own.origin else []
            return compiled.find(location, digest, files, lambda: self._compiled_file(name))
        if own is not None:
            return None
        if location.file is None:
            return _namespace(location)
        # On a part of the driver's path that is newer than this worker. It may be in sight all the same.
        return PathFinder.find_spec(name, [os.path.dirname(location.places[0])])

    def report_failed_imports(self) -> None:
        names, self._unconfirmed = self._unconfirmed, []
        if failed := [name for name in names if name not in sys.modules]:
            self._ask_if_able(requests.ImportsFailed(failed))  # asked, so that the script knows before its next call

    def _find_in_library(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        own = PathFinder.find_spec(name, [_LIBRARY_FOLDER] if path is None else path)
        if own is not None or (answer := self._ask(name)) is None or answer[2] is None:
            return own
        spec = from_text(answer[0], answer[0].file or "", answer[2])
        spec.submodule_search_locations = None if answer[0].folders is None else []
        return spec

    def _own(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        outer, project.searching.active = project.searching.active, True
        try:
            return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        finally:
            project.searching.active = outer

    def _compiled_file(self, name: str) -> Any:
        with imports_allowed():
            return self._client.ask(requests.CompiledFile(name))

    def _can_ask(self) -> bool:
        carries_answers = threading.current_thread().name == "workers-service"
        return not carries_answers and os.getpid() == self._pid

    def _ask_if_able(self, request: requests.Request) -> Any:
        with imports_allowed(), contextlib.suppress(WorkersError):
            return self._client.ask(request) if self._can_ask() else None
        return None

    def _ask(self, name: str) -> tuple[Location, bool, bytes | None, str] | None:
        if project.searching.active or not self._can_ask():
            return None
        with imports_allowed():
            if (known := self._snapshot.code.get(name)) is not None:
                answer = known.location, True, self._snapshot.source_of(name), known.compiled
                self._prefetcher.note_import(name, is_known=True)
            elif (answer := self._prefetcher.module(name)) is None:
                return None
        if answer[2] is not None and name.partition(".")[0] not in project.LIBRARY:
            self._snapshot.from_project[name] = answer[0][1]
        return Location(*answer[0]), *answer[1:]


class _SentLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        # An entry without a time is never checked against the disk, where another version may lie.
        text = importlib.util.decode_source(self._source)
        linecache.cache[self.path] = (len(text), None, [line + "\n" for line in text.split("\n")], self.path)
        return compile(self._source, self.path, "exec", dont_inherit=True)


def _from_source(location: Location, source: bytes, own: ModuleSpec | None, *, reloading: bool) -> ModuleSpec | None:
    """A module's spec, placed where its neighbours, such as data files and compiled modules, are most likely to be."""
    files = [location.file or ""]
    if own is not None and own.origin and os.path.basename(own.origin) == os.path.basename(files[0]):
        files.insert(0, own.origin)
    identical = next((file for file in files if read(file) == source), None)
    if identical is None or reloading or _bytecode_may_be_stale(identical):
        return from_text(location, identical or files[0], source)
    return importlib.util.spec_from_file_location(location.name, identical)


def from_text(location: Location, file: str, source: bytes) -> ModuleSpec:
    spec = ModuleSpec(location.name, _SentLoader(location.name, file, source), origin=file)
    spec.has_location = True
    spec.submodule_search_locations = None if location.folders is None else [os.path.dirname(file)]
    return spec


def _namespace(location: Location) -> ModuleSpec:
    spec = ModuleSpec(location.name, None)
    spec.submodule_search_locations = [
        folder for folder in location.places if location._replace(folders=(folder,)).in_project
    ]
    return spec


def _bytecode_may_be_stale(file: str) -> bool:
    """Whether a file's cached bytecode may be stale.

    Python compares whole seconds and sizes, and so misses a quick, small edit.
    """
    try:
        return os.stat(importlib.util.cache_from_source(file)).st_mtime_ns <= os.stat(file).st_mtime_ns
    except OSError:
        return False
