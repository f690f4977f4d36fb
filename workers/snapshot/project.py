"""Where this process finds a module, and whether that is in the user's project or was installed."""

import errno
import functools
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import NamedTuple

from workers.snapshot.cache import read

LIBRARY = ("workers", "managers")
_STANDARD = (os.path.join(os.path.dirname(os.__file__), ""), os.path.join(sys.base_exec_prefix, "DLLs", ""))
_SITE_FOLDERS = {"site-packages", "dist-packages"}


class Location(NamedTuple):
    name: str
    file: str | None
    """The module's file. None for a namespace package."""
    folders: tuple[str, ...] | None
    """Where its submodules are. None unless it is a package."""

    @property
    def is_source(self) -> bool:
        return self.file is not None and self.file.endswith(".py")

    @property
    def places(self) -> tuple[str, ...]:
        """The file of a module, or the folders of a package."""
        return self.folders if self.folders is not None else (self.file or "",)

    @property
    def in_project(self) -> bool:
        return not all(_installed(place, self.name) for place in self.places)


class _Searching(threading.local):
    active = False


searching = _Searching()
"""A flag that tells a finder that it is being called for `search`, and not for an import."""


def is_of_library(name: str) -> bool:
    return name.partition(".")[0] in LIBRARY


def locate(name: str) -> Location | None:
    """Where the module came from, or where it would come from. Imports nothing."""
    return loaded(name) if name in sys.modules else search(name)


def loaded(name: str) -> Location | None:
    try:
        values = object.__getattribute__(sys.modules[name], "__dict__")  # plain access would wake a lazy module
        spec = values["__spec__"]
        return _location(name, spec, values.get("__path__")) if spec.name == name else None
    except (AttributeError, KeyError, TypeError):  # anything may be put in sys.modules
        return None


def is_users(name: object) -> bool:
    """Whether the module of this name is the script, one of the project's, or one that was run without an import."""
    if not isinstance(name, str) or name.partition(".")[0] in LIBRARY:
        return False
    if name == "__main__" or name.partition(".")[0] not in sys.modules:
        return True
    return (location := loaded(name)) is not None and location.in_project


def search(name: str) -> Location | None:
    """Where an import or a reload would find the module now."""
    parent_name, _, last = name.rpartition(".")
    path = None
    if parent_name:
        if (parent := locate(parent_name)) is None or parent.folders is None:
            return None
        path = list(parent.folders)
    outer, searching.active = searching.active, True
    try:
        for finder in list(sys.meta_path):
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)) is not None:
                return _location(name, spec)
    except (KeyError, ModuleNotFoundError):  # a namespace package looks for its parent, unless it seems to have none
        if (spec := PathFinder.find_spec(last, path)) is not None:
            return _location(name, spec)
    except Exception:  # another library's finder refuses the name, so it cannot be imported here
        return None
    finally:
        searching.active = outer
    return None


def loaded_project() -> Iterator[Location]:
    """The project's modules that this process has imported."""
    names = list(sys.modules)
    tops = {name.partition(".")[0] for name in names} - {"__main__", *LIBRARY}
    tops -= sys.stdlib_module_names - shadowed_names()
    ours = {top for top in tops if (found := loaded(top)) is None or found.in_project}
    for name in names:
        if name.partition(".")[0] in ours and (found := loaded(name)) is not None and found.in_project:
            yield found


def project_folders() -> list[str]:
    """The entries of sys.path that may hold the user's own modules."""
    return [folder for folder in search_path() if not _holds_installed(folder)]


def search_path() -> list[str]:
    """sys.path, in a form that means the same in another working folder."""
    folders = [folder for folder in sys.path if isinstance(folder, str)]  # imports ignore the rest
    try:
        return [os.path.abspath(folder) for folder in folders]
    except FileNotFoundError:  # the working folder was deleted
        return [folder for folder in folders if os.path.isabs(folder)]


def shadowed_names() -> set[str]:
    """Names of the standard library that the project may use for modules of its own."""
    names = {entry.removesuffix(".py") for folder in project_folders() for entry in listing(folder)}
    return names & sys.stdlib_module_names


def is_standard(path: str) -> bool:
    return (path + os.sep).startswith(_STANDARD) and _SITE_FOLDERS.isdisjoint(path.split(os.sep))


def listing(folder: str, *, strict: bool = False) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        if strict and error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):  # a dead link, a socket, a pipe
            raise
        return []


def walk(place: str, relative: str, *, strict: bool = False, _above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """(relative path, real path) for a file, or for each file in a folder. Leaves out caches and version control.

    What cannot be looked into is left out too, or if `strict` raises OSError.
    """
    if os.path.isfile(place):
        yield relative, place
    elif (real := os.path.realpath(place)) not in _above:  # links are followed, but not in circles
        for entry in listing(place, strict=strict):
            if entry not in ("__pycache__", ".git", ".hg", ".ipynb_checkpoints"):
                path = f"{relative}/{entry}".removeprefix("./")
                yield from walk(os.path.join(place, entry), path, strict=strict, _above=(*_above, real))


def files_of(module: Location, *, strict: bool = False) -> Iterator[tuple[str, str]]:
    """All files of a top-level module or package, as from `walk`."""
    suffix = "" if module.folders is not None else "." + os.path.basename(module.places[0]).partition(".")[2]
    for place in reversed(module.places):  # so that in a dict the first portion of a namespace wins
        yield from walk(place, module.name + suffix, strict=strict)


def read_files(origins: Mapping[str, str]) -> dict[str, bytes]:
    contents = {}
    for path, origin in origins.items():
        with open(origin, "rb") as file:
            contents[path] = file.read()
    return contents


def _location(name: str, spec: ModuleSpec, path: list[str] | None = None) -> Location | None:
    folders = spec.submodule_search_locations if path is None else path
    file = os.path.abspath(spec.origin) if spec.has_location and spec.origin else None
    if file is None and (folders is None or spec.origin is not None):
        return None  # built in, frozen, or made up by a finder
    return Location(name, file, None if folders is None else tuple(map(os.path.abspath, folders)))


def _holds_installed(path: str) -> bool:
    return is_standard(path) or not _SITE_FOLDERS.isdisjoint(path.split(os.sep))


def _installed(place: str, name: str) -> bool:
    if _holds_installed(place):
        return True
    for _ in name.split("."):
        place = os.path.dirname(place)
    top = name.partition(".")[0]
    is_sent_with_the_library = top in ("msgpack", "cloudpickle") and os.path.basename(place).startswith(f"{top}-")
    return is_sent_with_the_library or top.lower() in _installed_into(place)


@functools.lru_cache(256)
def _installed_into(folder: str) -> set[str]:
    """The top-level names that an installer put in an ordinary folder, as `pip install --target` does."""
    names = set()
    for entry in listing(folder):
        if entry.endswith(".dist-info"):
            record = (read(os.path.join(folder, entry, "RECORD")) or b"").decode(errors="replace")
            names |= {entry.partition("-")[0]}
            names |= {line.partition("/")[0].partition(".")[0] for line in record.splitlines()}
    return {name.lower() for name in names}
