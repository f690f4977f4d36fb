"""The driver's side of imports: the source of each project module as the driver imported it, not as it is on disk.

So all workers run one version however late they join, and it changes only when the driver's does.
"""

import contextlib
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from workers.protocol.parcel import Parcel
from workers.serialize import travelling
from workers.snapshot import compiled, import_hooks, project
from workers.snapshot.cache import read
from workers.snapshot.project import Location


class ModuleVersion(NamedTuple):
    location: Location
    source: bytes | None
    """The module's source. None for a namespace package or a compiled module."""
    imported: bool
    """Whether this process has imported it. False if only workers have asked for it."""
    is_by_path: bool = False
    """Whether it was loaded by its path, so that no import statement would find it."""
    digest: str = ""
    """The digest of a compiled module's file."""


copies: dict[str, str] = {}
"""In a job that has workers of its own: for each of the project's files, the copy that the job runs."""


class Sources:
    """The version of each project module, kept once for the process.

    It sits on sys.meta_path to see imports and reloads, and never finds anything.
    """

    def __init__(self) -> None:
        self.changes = 0
        """How often any module's version has changed."""
        self._versions: dict[str, ModuleVersion] = {}
        self._watches_cells = False

    def follow(self) -> None:
        """Catch up with this process's imports, and follow them from now on."""
        if sys.meta_path[0] is not self:
            import_hooks.go_first()
            # A new list, as an import in another thread may be walking the old one.
            sys.meta_path = [self, *(finder for finder in sys.meta_path if finder is not self)]
        for location in project.loaded_project():
            self.note_loaded(location)
        self._renew_unloaded()
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if shell is not None and not self._watches_cells:
            self._watches_cells = True
            shell.events.register("pre_run_cell", self._before_cell)

    def note_loaded(self, location: Location) -> None:
        if location.name not in self._versions or self._versions[location.name].location.file != location.file:
            is_by_path = project.search(location.name) != location
            self._put(location.name, _version(location, imported=True)._replace(is_by_path=is_by_path))

    def of_project(self) -> dict[str, ModuleVersion]:
        """The project's modules that this process or a worker has imported, and those of `hold`."""
        return self._versions.copy()

    def hold(self, names: Iterable[str]) -> None:
        """Take these modules as they are now, unless this process has imported them."""
        self._renew_unloaded()
        for name in names:
            self.version(name)

    def is_source_of_project(self, name: str) -> bool:
        return name in self._versions and self._versions[name].source is not None

    def text(self, location: Location) -> bytes | None:
        """The module's source: as it was imported if this process holds it, and else as it is now."""
        version = self._versions.get(location.name)
        if version is not None and version.location == location == project.loaded(location.name):
            return version.source
        return _version(location, imported=False).source

    def held(self) -> list[ModuleVersion]:
        """The project's source modules that this process has imported."""
        versions = self._versions.copy().items()
        return [one for name, one in versions if one.source is not None and project.loaded(name) == one.location]

    def version(self, name: str) -> ModuleVersion | None:
        """A module's version, held from now on if it is the project's. Only those and the library's have a source."""
        version = self.peek(name)
        is_ours = version is not None and version.location.in_project and name.partition(".")[0] not in project.LIBRARY
        if is_ours and name not in self._versions:
            self._put(name, version)
        return self._versions.get(name, version)

    def peek(self, name: str) -> ModuleVersion | None:
        """What `version` would give now. A module that nobody has imported is not thereby held to it."""
        if (known := self._versions.get(name)) is not None:
            return known
        if (location := project.locate(name)) is None:
            return None
        if name.partition(".")[0] in project.LIBRARY:
            return _version(location, imported=False)
        if not location.in_project:
            return ModuleVersion(location, None, False)
        return _version(location, imported=name in sys.modules)

    def note_failures(self, names: list[str]) -> None:
        """Forget modules that a worker could not import. The user may fix one and try again, with nothing to reload."""
        for name in set(names) - sys.modules.keys():
            self._put(name, None)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        parent = name.rpartition(".")[0]
        new = parent in self._versions if parent else name not in sys.stdlib_module_names
        if project.searching.active or name in project.LIBRARY or not (new or name in self._versions):
            return
        with contextlib.suppress(Exception):  # the import itself reports whatever is wrong
            if target is not None:
                self._reload(name)
                return
            if name in self._versions:
                self._renew_unloaded()
            if (location := project.search(name)) is not None and location.in_project:
                self._put(name, _version(location, imported=True))
            else:
                self._put(name, None)

    def _reload(self, name: str) -> None:
        if (location := project.search(name)) is not None and location.in_project:
            version = _version(location, imported=True)
            compile(version.source or b"", name, "exec", dont_inherit=True)  # if not, the driver keeps the old too
            self._put(name, version)

    def _renew_unloaded(self) -> None:
        """Reread the modules that the driver does not hold, because only workers use them or it dropped them."""
        for name, old in self._versions.copy().items():
            if name not in sys.modules:
                location = project.search(name)
                self._put(name, _version(location, imported=old.imported) if location and location.in_project else None)

    def _put(self, name: str, version: ModuleVersion | None) -> None:
        if version != self._versions.get(name):
            self._versions.pop(name, None) if version is None else self._versions.update({name: version})
            self.changes += 1

    def _before_cell(self, *_: object) -> None:
        """Look for edits before a cell runs: IPython's autoreload patches functions without importing anything."""
        if "IPython.extensions.autoreload" not in sys.modules:
            return
        self._renew_unloaded()
        for name, version in self._versions.copy().items():
            if is_outdated(version):
                with contextlib.suppress(Exception):  # autoreload reports it
                    self._reload(name)


def read_source(file: str) -> bytes | None:
    return read(copies.get(file, file))


def read_compiled(version: ModuleVersion) -> Parcel | str:
    file = version.location.file or ""
    return compiled.content(copies.get(file, file), version.digest)


def is_outdated(version: ModuleVersion) -> bool:
    return version.source is not None and read_source(version.location.file or "") not in (version.source, None)


def _version(location: Location, *, imported: bool) -> ModuleVersion:
    file = location.file or ""
    if location.is_source:
        return ModuleVersion(location, read_source(file), imported)
    return ModuleVersion(location, None, imported, digest=compiled.digest(copies.get(file, file)))


sources = Sources()


def may_pass_files() -> bool:
    """Whether the work that the script has sent so far may take or give a `File`."""
    words = re.compile(rf"\b({'|'.join(travelling.MADE_BY)})\b".encode())
    texts = (version.source or b"" for name, version in sources.of_project().items() if name in sys.modules)
    return travelling.is_in_use() and (travelling.was_met or any(map(words.search, texts)))
