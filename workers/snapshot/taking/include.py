"""Files to send along: what `include=` names, and the whole project for work that will have no driver to ask."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import all_suffixes
from typing import NamedTuple

from workers.snapshot import project
from workers.snapshot.cache import read
from workers.snapshot.project import Location
from workers.snapshot.taking.sources import sources

# What `include=` names, as files on the driver.

MAX_BYTES = 100 << 20
MAX_FILES = 10_000


class Included(NamedTuple):
    """The files that `include=` names. Each dict maps a relative path, with `/`, to the file on the driver."""

    packages: dict[str, str]
    """The files that go in a folder on sys.path."""
    data: dict[str, str]
    """The files that go in the working folder."""
    roots: tuple[tuple[str, str], ...] = ()
    """The files and folders that the data files were found in, each after its relative path."""


class Allowance:
    """Counts files while they are listed, so that a huge folder is refused before all of it has been seen."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._seen: set[str] = set()
        self._bytes = 0

    def take(self, files: Iterable[tuple[str, str]]) -> dict[str, str]:
        taken = {}
        for path, origin in files:
            taken[path] = origin
            if origin not in self._seen:
                self._seen.add(origin)
                self._bytes += os.path.getsize(origin)
            if self._bytes > MAX_BYTES or len(self._seen) > MAX_FILES:
                raise ValueError(
                    f"{self._what} is over the limit of {MAX_BYTES >> 20} MiB and {MAX_FILES:,} files, which it"
                    f" passed at {origin}. Put large data where the workers can read it, or send it with share()."
                )
        return taken


def resolve(entries: Sequence[str]) -> Included:
    """Find the files that `include=` names.

    Raises ValueError for an entry that names nothing or cannot be sent, and for too much.
    """
    try:
        return _resolve(entries)
    except OSError as error:
        raise ValueError(f"include= cannot send {error.filename}, which cannot be read: {error.strerror}.") from None


def _resolve(entries: Sequence[str]) -> Included:
    included, allowance = Included({}, {}), Allowance("include=")
    for entry in entries:
        path = os.path.abspath(os.path.expanduser(entry))
        if entry and os.path.exists(path):
            included = included._replace(roots=(*included.roots, *_add_path(path, included, allowance)))
        elif (module := _top_level(entry)) is not None and project.locate(entry) is not None:
            included.packages.update(_package_files(module, allowance))
        else:
            raise ValueError(
                f"include= names {entry!r}, which is neither a file or folder ({path}) nor a package that the driver"
                " can import."
            )
    for path, origin in (included.packages | included.data).items():
        if not os.access(origin, os.R_OK):
            raise ValueError(f"include= cannot send {path}: {origin} cannot be read.")
    return included


def _add_path(path: str, included: Included, allowance: Allowance) -> list[tuple[str, str]]:
    here = os.getcwd()
    inside = (path + os.sep).startswith(os.path.join(here, ""))
    relative = os.path.relpath(path, here).replace(os.sep, "/") if inside else os.path.basename(path)
    files = allowance.take(project.walk(path, relative, strict=True))
    module = _top_level(os.path.basename(path).removesuffix(".py"))
    if module is not None and path in module.places and any(name.endswith(".py") for name in files):
        included.packages.update(_package_files(module, allowance))
        if not inside:
            return []
    for name, origin in files.items():
        if included.data.setdefault(name, origin) != origin:
            raise ValueError(f"include= would send both {included.data[name]} and {origin} as {name}.")
    return [(relative, path)]


def _top_level(name: str) -> Location | None:
    return project.locate(name.partition(".")[0]) if all(map(str.isidentifier, name.split("."))) else None


def _package_files(module: Location, allowance: Allowance) -> dict[str, str]:
    if module.name in project.LIBRARY or any(map(project.is_standard, module.places)):
        return {}  # every worker has these
    files = allowance.take(project.files_of(module, strict=True))
    if module.in_project:
        return files
    if compiled := [path for path in files if path.endswith((".so", ".pyd"))]:
        raise ValueError(
            f"include= cannot send {module.name}, which is not pure Python ({compiled[0]}). Install it for the"
            " workers' interpreter."
        )
    return files | _metadata(module.name)


def _metadata(name: str) -> dict[str, str]:
    """A package's metadata files, since many packages look up their own version as they are imported."""
    from workers.snapshot.installed import distributions_of

    return {
        str(file): str(file.locate())
        for distribution in distributions_of(name)
        for file in distribution.files or ()
        if file.parent.name.endswith(".dist-info") and file.name in ("METADATA", "top_level.txt")
    }


# All of the project's code at once, for work that will have no driver to ask.

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)
_CONFIGURATION = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_CODE = tuple(all_suffixes())


def project_files(include: Sequence[str] = (), work: bytes = b"") -> Included:
    """The project's modules and packages, and what `include` names.

    That is whatever has been imported, lies in one of the project's folders on sys.path, or is named by an import
    statement in any of those. A folder without `__init__.py` also counts if a dotted name leads into it, in `work`, the
    script or an included configuration file.

    Raises:
        ValueError: `include` names nothing or something that cannot be sent, or there is too much.
    """
    included, allowance = resolve(include), Allowance("The project's code")
    wanted = {module.name.partition(".")[0] for module in project.loaded_project()}
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    wanted |= _imported_by(script)
    configurations = (origin for origin in included.data.values() if origin.endswith(_CONFIGURATION))
    texts = [work, *(read(file) or b"" for file in (script, *configurations))]
    for folder in project.project_folders():
        for entry in project.listing(folder):
            if entry.endswith(_CODE) or os.path.isfile(os.path.join(folder, entry, "__init__.py")):
                wanted.add(entry.partition(".")[0])
            elif entry.isidentifier() and _is_named_in(texts, folder, entry):
                wanted.add(entry)
    files: dict[str, str] = {}
    seen = {"__main__", "__init__", *project.LIBRARY}
    while names := wanted - seen:
        seen |= names
        for module in map(project.locate, filter(str.isidentifier, sorted(names))):
            if module is not None and module.in_project:
                found = allowance.take(file for file in project.files_of(module) if file[0].endswith(_CODE))
                wanted.update(*(_imported_by(origin) for origin in found.values() if origin.endswith(".py")))
                files |= found
    return Included(files | included.packages, included.data)


def sources_as_imported() -> dict[str, bytes]:
    """Each project module's source, by file. A job, like a worker, runs the version that the driver has."""
    return {version.location.file or "": version.source or b"" for version in sources.held()}


def _is_named_in(texts: Sequence[bytes], folder: str, entry: str) -> bool:
    """Whether a text holds `entry.part` for a module or folder in that folder, as Hydra's `_target_` does."""
    if not os.path.isdir(place := os.path.join(folder, entry)):
        return False
    dotted = re.compile(re.escape(os.fsencode(entry)) + rb"\.([A-Za-z_]\w*)")
    parts = {os.path.join(place, part.decode()) for text in texts for part in dotted.findall(text)}
    return any(os.path.isfile(f"{part}.py") or os.path.isdir(part) for part in parts)


def _imported_by(file: str) -> set[str]:
    """The top-level names that a file imports. A few too many do no harm, so this does not parse."""
    statements = _IMPORT.findall(read(file) or b"")
    return {name.decode() for one, several in statements for name in re.findall(rb"(?:^|,)\s*(\w+)", one or several)}
