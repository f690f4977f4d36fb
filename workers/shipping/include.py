"""What `include=` names, as files on the driver."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from workers.shipping import project
from workers.shipping.project import Location

MAX_BYTES = 100 << 20
MAX_FILES = 10_000


class Included(NamedTuple):
    """Each maps a relative path, with `/` between folders, to the file on the driver."""

    packages: dict[str, str]
    """For a folder on sys.path."""
    data: dict[str, str]
    """For the working folder."""
    roots: tuple[tuple[str, str], ...] = ()
    """The files and folders that those were found in, each after its relative path."""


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
    """Raises ValueError for an entry that names nothing or cannot be sent, and for too much."""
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
    """Many packages look up their own version as they are imported."""
    from workers.shipping.versions import distributions_of

    return {
        str(file): str(file.locate())
        for distribution in distributions_of(name)
        for file in distribution.files or ()
        if file.parent.name.endswith(".dist-info") and file.name in ("METADATA", "top_level.txt")
    }
