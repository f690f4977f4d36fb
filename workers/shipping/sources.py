"""The driver's side of imports: the source of each project module as the driver imported it, not as it is on disk.

So all workers run one version however late they join, and it changes only when the driver's does.
"""

import contextlib
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import NamedTuple

from workers.cpython import imports_allowed
from workers.observe.notices import notify_once
from workers.protocol.parcel import Parcel
from workers.serialize import homes
from workers.shipping import compiled, hooks, project
from workers.shipping.cache import read
from workers.shipping.project import Location


class Version(NamedTuple):
    location: Location
    source: bytes | None
    """None for a namespace package or a compiled module."""
    imported: bool
    """False if only workers have asked for it."""
    seen_late: bool = False
    """It was imported before this process began to follow its imports, and may have been edited in between."""
    digest: str = ""
    """Of a compiled module's file."""


Listener = Callable[[list[str], bool], None]
"""Takes the names of the modules to run again, and whether in place, as by a reload, or as new modules."""


copies: dict[str, str] = {}
"""In a job that has workers of its own: for each of the project's files, the copy that the job runs."""


class Sources:
    """One for the process. It sits on sys.meta_path to see imports and reloads, and never finds anything."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.asked_for: set[str] = set()
        """By some worker."""
        self._versions: dict[str, Version] = {}
        self._failed: set[str] = set()
        self._watches_cells = False

    def follow(self) -> None:
        """Catch up with this process's imports, and follow them from now on."""
        if sys.meta_path[0] is not self:
            hooks.go_first()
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
        if location.name not in self._versions:
            self._versions[location.name] = _version(location, imported=True)._replace(seen_late=True)

    def is_source_of_project(self, name: str) -> bool:
        return name in self._versions and self._versions[name].source is not None

    def text(self, location: Location) -> bytes | None:
        """The module's source: as it was imported if this process holds it, and else as it is now."""
        version = self._versions.get(location.name)
        if version is not None and version.location == location == project.loaded(location.name):
            return version.source
        return _version(location, imported=False).source

    def held(self) -> list[Version]:
        """The project's source modules that this process has imported."""
        versions = self._versions.copy().items()
        return [one for name, one in versions if one.source is not None and project.loaded(name) == one.location]

    def version(self, name: str, *, is_new_try: bool = True) -> Version | None:
        """Has a source only for the project's modules and the library's."""
        self.asked_for.add(name)
        if is_new_try and name in self._failed:
            self._failed.discard(name)
            self._renew_unloaded()
        version = self.peek(name)
        is_ours = version is not None and version.location.in_project and name.partition(".")[0] not in project.LIBRARY
        return self._versions.setdefault(name, version) if version is not None and is_ours else version

    def peek(self, name: str) -> Version | None:
        """What `version` would give now. A module that nobody has imported is not thereby held to it."""
        if (known := self._versions.get(name)) is not None and name not in self._failed:
            return known
        if (location := project.locate(name)) is None:
            return None
        if name.partition(".")[0] in project.LIBRARY:
            return _version(location, imported=False)
        if not location.in_project:
            return Version(location, None, False)
        return known if known and name in sys.modules else _version(location, imported=name in sys.modules)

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


def read_source(file: str) -> bytes | None:
    return read(copies.get(file, file))


def read_compiled(version: Version) -> Parcel | str:
    file = version.location.file or ""
    return compiled.content(copies.get(file, file), version.digest)


def is_outdated(version: Version) -> bool:
    return version.source is not None and read_source(version.location.file or "") not in (version.source, None)


def report_edit(version: Version) -> None:
    """Tell the user, once, if the file is no longer what the driver runs."""
    if version.seen_late and _runs_other_code(version):
        effect = "before `workers` was, so workers run the edited version and the driver does not"
    elif is_outdated(version):
        effect = "workers go on with the earlier version"
    else:
        return
    notify_once(
        (version.location, version.source),
        f"{version.location.file} has changed since it was imported, and {effect}. For the new one, call"
        f" importlib.reload on {version.location.name} in the driver.",
    )


def _runs_other_code(version: Version) -> bool:
    """Whether a function of the loaded module is not among those that its source compiles to."""
    module, file = sys.modules.get(version.location.name), version.location.file or ""
    values = list(homes.members(module).values())
    if (
        type(homes.members(module).get("__loader__")) is not SourceFileLoader
        or project.loaded(version.location.name) != version.location
    ):
        return False
    values += [member for value in values if isinstance(value, type) for member in vars(value).values()]
    functions = (homes.members(value).get("__wrapped__", value) for value in values)
    running = [f.__code__ for f in functions if type(f) is FunctionType and f.__code__.co_filename == file]
    try:
        compiled = [compile(version.source or b"", file, "exec", dont_inherit=True)] if running else []
    except (SyntaxError, ValueError):
        return True
    for code in compiled:
        compiled += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return not set(map(_without_lines, running)) <= set(map(_without_lines, compiled))


def _without_lines(code: CodeType) -> object:
    """A comment that moves a function is no edit. Functions within it are compared only by their names."""
    constants = (each.co_name if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_code, code.co_names, tuple(constants)


def _version(location: Location, *, imported: bool) -> Version:
    file = location.file or ""
    if location.is_source:
        return Version(location, read_source(file), imported)
    return Version(location, None, imported, digest=compiled.digest(copies.get(file, file)))


sources = Sources()
