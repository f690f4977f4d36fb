"""All of the project's code at once, for work that will have no driver to ask."""

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import all_suffixes

from workers.shipping import project
from workers.shipping.cache import read
from workers.shipping.include import Allowance, Included, resolve

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)
_CODE = tuple(all_suffixes())


def project_files(include: Sequence[str] = ()) -> Included:
    """The project's modules and packages, and what `include` names.

    That is whatever has been imported, lies in one of the project's folders on sys.path, or is named by an import
    statement in any of those.

    Raises:
        ValueError: `include` names nothing or something that cannot be sent, or there is too much.
    """
    included, allowance = resolve(include), Allowance("The project's code")
    wanted = {module.name.partition(".")[0] for module in project.loaded_project()}
    wanted |= _imported_by(getattr(sys.modules["__main__"], "__file__", None) or "")
    for folder in project.project_folders():
        for entry in project.listing(folder):
            if entry.endswith(_CODE) or os.path.isfile(os.path.join(folder, entry, "__init__.py")):
                wanted.add(entry.partition(".")[0])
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


def _imported_by(file: str) -> set[str]:
    """Top-level names. A few too many do no harm, so this does not parse."""
    statements = _IMPORT.findall(read(file) or b"")
    return {name.decode() for one, several in statements for name in re.findall(rb"(?:^|,)\s*(\w+)", one or several)}
