"""All of the project's code at once, for work that will have no driver to ask."""

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import all_suffixes

from workers.shipping import project
from workers.shipping.cache import read
from workers.shipping.include import Allowance, Included, resolve
from workers.shipping.sources import sources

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
    """By file. A job, like a worker, runs the version that the driver has."""
    return {version.location.file or "": version.source or b"" for version in sources.held()}


def _is_named_in(texts: Sequence[bytes], folder: str, entry: str) -> bool:
    """Whether a text holds `entry.part` for a module or folder in that folder, as Hydra's `_target_` does."""
    if not os.path.isdir(place := os.path.join(folder, entry)):
        return False
    dotted = re.compile(re.escape(os.fsencode(entry)) + rb"\.([A-Za-z_]\w*)")
    parts = {os.path.join(place, part.decode()) for text in texts for part in dotted.findall(text)}
    return any(os.path.isfile(f"{part}.py") or os.path.isdir(part) for part in parts)


def _imported_by(file: str) -> set[str]:
    """Top-level names. A few too many do no harm, so this does not parse."""
    statements = _IMPORT.findall(read(file) or b"")
    return {name.decode() for one, several in statements for name in re.findall(rb"(?:^|,)\s*(\w+)", one or several)}
