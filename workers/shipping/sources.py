"""The driver's side of imports: the source of each project module as the driver imported it, not as it is on disk.

So all workers run one version however late they join, and it changes only when the driver's does.
"""

import _imp
import contextlib
import os
import struct
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from typing import NamedTuple

from workers.shipping import project
from workers.shipping.cache import read
from workers.shipping.project import Location


class Version(NamedTuple):
    location: Location
    source: bytes | None
    """None for a namespace package or a compiled module."""
    imported: bool
    """False if only workers have asked for it."""
    edited_early: bool = False
    """It was edited before this process began to follow its imports, so the source that it runs is gone."""


Listener = Callable[[list[str], bool], None]
"""Takes the names of the modules to run again, and whether in place, as by a reload, or as new modules."""


@contextlib.contextmanager
def imports_allowed() -> Iterator[None]:
    """Finders run under the global import lock. One that waits for another thread must let that thread import."""
    try:
        _imp.release_lock()
    except RuntimeError:  # not called for an import
        yield
        return
    try:
        yield
    finally:
        _imp.acquire_lock()


class Sources:
    """One for the process. It sits on sys.meta_path to see imports and reloads, and never finds anything."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._versions: dict[str, Version] = {}
        self._failed: set[str] = set()
        self._watches_cells = False

    def follow(self) -> None:
        """Catch up with this process's imports, and follow them from now on."""
        if sys.meta_path[0] is not self:
            # A new list, as an import in another thread may be walking the old one.
            sys.meta_path = [self, *(finder for finder in sys.meta_path if finder is not self)]
        for location in project.loaded_project():
            if location.name not in self._versions:
                version = _version(location, imported=True)
                self._versions[location.name] = version._replace(edited_early=_edited_since_import(location.name))
        self._renew_unloaded()
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if shell is not None and not self._watches_cells:
            self._watches_cells = True
            shell.events.register("pre_run_cell", self._before_cell)

    def version(self, name: str) -> Version | None:
        """Has a source only for the project's modules and the library's."""
        if name in self._failed:
            self._failed.discard(name)
            self._renew_unloaded()
        if (known := self._versions.get(name)) is not None:
            return known
        if (location := project.locate(name)) is None:
            return None
        if name.partition(".")[0] in project.LIBRARY:
            return _version(location, imported=False)
        if not location.in_project:
            return Version(location, None, False)
        return self._versions.setdefault(name, _version(location, imported=name in sys.modules))

    def note_failures(self, names: list[str]) -> None:
        """A worker could not import these. The user may mend one and try again, with nothing to reload."""
        self._failed.update(names)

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
                self._versions[name] = _version(location, imported=True)
            else:
                self._versions.pop(name, None)

    def _reload(self, name: str) -> None:
        if (location := project.search(name)) is not None and location.in_project:
            version = _version(location, imported=True)
            compile(version.source or b"", name, "exec", dont_inherit=True)  # if not, the driver keeps the old too
            self._versions[name] = version
            self._announce([name], in_place=True)

    def _renew_unloaded(self) -> None:
        """Modules that the driver does not hold, because only workers use them or it dropped them, follow the disk."""
        unloaded = {name: version for name, version in self._versions.copy().items() if name not in sys.modules}
        changed = set()
        for name, old in unloaded.items():
            location = project.search(name)
            new = _version(location, imported=old.imported) if location is not None and location.in_project else None
            if new != old:
                changed.add(name)
                self._versions.pop(name, None) if new is None else self._versions.update({name: new})
        if changed:  # those dropped along with them may hold their values
            self._announce([name for name, old in unloaded.items() if old.imported or name in changed], in_place=False)

    def _before_cell(self, *_: object) -> None:
        """IPython's autoreload patches functions without importing anything, so edits have to be looked for."""
        if "IPython.extensions.autoreload" not in sys.modules:
            return
        self._renew_unloaded()
        for name, version in self._versions.copy().items():
            if is_outdated(version):
                with contextlib.suppress(Exception):  # autoreload reports it
                    self._reload(name)

    def _announce(self, names: list[str], *, in_place: bool) -> None:
        with imports_allowed():
            for listener in list(self.listeners):
                listener(names, in_place)


def is_outdated(version: Version) -> bool:
    return version.source is not None and read(version.location.file or "") not in (version.source, None)


def _edited_since_import(name: str) -> bool:
    """The import left the source's time and size in its bytecode file, if it could write one."""
    with contextlib.suppress(AttributeError, KeyError, OSError, TypeError):
        spec = object.__getattribute__(sys.modules[name], "__spec__")  # plain access would wake a lazy module
        writes = not sys.dont_write_bytecode and os.access(os.path.dirname(spec.cached), os.W_OK)
        if writes and type(spec.loader) is SourceFileLoader:
            with open(spec.cached, "rb") as file:
                kind, stamp = file.read(8), file.read(8)
            source = os.stat(spec.origin)
            now = struct.pack("<II", int(source.st_mtime) & 0xFFFFFFFF, source.st_size & 0xFFFFFFFF)
            return kind == MAGIC_NUMBER + bytes(4) and stamp != now
    return False


def _version(location: Location, *, imported: bool) -> Version:
    return Version(location, read(location.file or "") if location.is_source else None, imported)


sources = Sources()
