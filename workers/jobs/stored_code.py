"""On the node: running from the copy of the project that `storing` took at submission.

A job's modules believe that they lie where the script has them. So `Path(__file__).parent` leads to the project's data
files, and nothing is written into the registry.
"""

import glob
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from workers.snapshot import cache, import_hooks, project
from workers.snapshot.entering.finder import from_text
from workers.snapshot.entering.follower import Follower
from workers.snapshot.manifest import digest_of
from workers.snapshot.project import Location, read_files, walk


class CopyFinder:
    def __init__(self, copy: str, files: Mapping[str, str], follower: Follower) -> None:
        """`files` says where the script has each file, by the file's path within the folder `copy`."""
        self._copy, self._files, self._follower = copy, files, follower

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if (source := self._follower.code.get(name)) is not None and source.is_by_path and not project.searching.active:
            location = Location(*source.location)
            self._follower.from_project[name] = location.file
            return import_hooks.hooked(from_text(location, location.file or "", self._follower.source_of(name) or b""))
        return import_hooks.hooked(self._find(name))

    def _find(self, name: str) -> ModuleSpec | None:
        parent = os.path.join(self._copy, *name.split(".")[:-1])
        if name.partition(".")[0] in project.LIBRARY or not os.path.isdir(parent):
            return None
        spec = PathFinder.find_spec(last := name.rpartition(".")[2], [parent])
        if spec is None:
            if any(file.endswith((".so", ".pyd")) for file in glob.glob(f"{last}.*", root_dir=parent)):
                raise ImportError(f"{name} was compiled for another platform or Python than this job's.", name=name)
            return None
        if spec.origin is None:
            return self._namespace(name)
        if not spec.origin.endswith(".py"):
            return PathFinder.find_spec(name, [parent])
        file = self._files.get(os.path.relpath(spec.origin, self._copy).replace(os.sep, "/"), spec.origin)
        self._follower.from_project[name] = file
        location = Location(name, file, None if spec.submodule_search_locations is None else ())
        return from_text(location, file, cache.read(spec.origin) or b"")

    def _namespace(self, name: str) -> ModuleSpec | None:
        """A namespace package's spec. None if a part is installed: the ordinary search then joins it to the copy."""
        within = name.replace(".", "/") + "/"
        folders = {
            file[: len(file) - len(path) + len(within) - 1]
            for path, file in self._files.items()
            if path.startswith(within)
        }
        ordinary = PathFinder.find_spec(name) if "." not in name else None
        if ordinary is not None and not all(
            Location(name, None, (one,)).in_project for one in ordinary.submodule_search_locations or [""]
        ):
            return None
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [*sorted(folders), os.path.join(self._copy, *name.split("."))]
        return spec


def install(
    root: str, code: Mapping[str, Any], *, for_children: bool
) -> tuple[Any, dict[str, tuple[int, bool]]] | None:
    """Put the project's copy on sys.path, and its data files in place.

    The copy goes first, since PYTHONPATH or an editable install may lead to today's files.

    Returns the `IncludedFiles`, and what they are to be for each item.
    """
    if "project" in code:
        sys.path.insert(0, copy := f"{root}/{code['project']}")
        if for_children:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [copy, os.environ.get("PYTHONPATH")]))
    if "data" not in code:
        return None
    from workers.snapshot.entering.placing import IncludedFiles, place, was_placed

    files = read_files(origins := dict(walk(f"{root}/{code['data']}", ".")))
    # The job imports its own copy of a module, so the user's may have been edited since.
    copies = dict(walk(f"{root}/{code['project']}", ".")) if "project" in code else {}
    place(files, executable=code["executable"], optional=files)
    wanted = {
        path: (digest_of(content), path in code["executable"])
        for path, content in files.items()
        if not (path.endswith(".py") and path in copies) or was_placed(path)
    }
    return IncludedFiles(os.getcwd(), lambda path, _: cache.read(origins[path]) or b"", digest_of), wanted
