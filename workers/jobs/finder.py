"""A job's modules run from the copy that was taken at submission, but believe that they lie where the script has them.

So `Path(__file__).parent` leads to the project's data files, and nothing is written into the registry.
"""

import glob
import os
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder

from workers.shipping import hooks, project
from workers.shipping.cache import read
from workers.shipping.finder import from_text
from workers.shipping.project import Location
from workers.state.follower import Follower


class CopyFinder:
    def __init__(self, copy: str, files: Mapping[str, str], follower: Follower) -> None:
        """`files` says, by its path within the folder `copy`, where the script has each."""
        self._copy, self._files, self._follower = copy, files, follower

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if (source := self._follower.code.get(name)) is not None and source.is_by_path and not project.searching.active:
            location = Location(*source.location)
            self._follower.from_project[name] = location.file
            return hooks.hooked(from_text(location, location.file or "", self._follower.source_of(name) or b""))
        return hooks.hooked(self._find(name))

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
        return from_text(location, file, read(spec.origin) or b"")

    def _namespace(self, name: str) -> ModuleSpec | None:
        """None if a part of it is installed, which the ordinary search then joins to the copy."""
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
