"""Packages' metadata: which are not as on the driver, when an import or a payload fails, and the editable ones."""

import functools
import importlib.metadata
import json
import os
import pathlib
import sys
from collections.abc import Iterable, Mapping

from workers.protocol import requests
from workers.snapshot import project

_UNKNOWN = "a version of unknown number"
_MOST_NAMED = 5


def distributions_of(name: str) -> list[importlib.metadata.Distribution]:
    names = dict.fromkeys(providers().get(name) or [name])
    return [found for each in names for found in list(importlib.metadata.distributions(name=each))[:1]]


def installed_versions(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """On the driver: the name to install and the version of each of these top-level modules that is installed."""
    found = {name: project.locate(name) for name in names}
    return {name: _version(name) for name, module in found.items() if module is not None and not module.in_project}


def editable_projects() -> dict[str, dict[str, str]]:
    """On the driver: the metadata files of each editable project, for `SentDistribution`."""
    found = {}
    for one in importlib.metadata.distributions():
        origin = json.loads(one.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and one.name != "hpc-workers":
            found[one.name] = {name: one.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}
    return found


class SentDistribution(importlib.metadata.Distribution):
    """The metadata of an editable project, whose modules a worker gets from the driver too."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> pathlib.Path:
        return pathlib.Path(path)


class Differences:
    """Explains, on a worker, which packages differ from the driver's.

    It remembers, since every item of a map may fail in the same way.
    """

    def __init__(self, client: requests.Asker) -> None:
        self._client = client
        self._notes: dict[str, str] = {}

    def explain_load_failure(self, error: BaseException) -> str:
        """A note of the loaded packages that differ: a pickle can fail anywhere inside one of another version."""
        suspects = {name.partition(".")[0] for name in list(sys.modules)} | {_missing(error)}
        return self._explain(sorted(suspects, key=lambda name: (name not in str(error), name)))

    def amend(self, error: ImportError) -> None:
        if isinstance(error.msg, str) and (note := self._explain([_missing(error)])) not in error.msg:
            error.msg += note
            error.args = (error.msg,)

    def _explain(self, names: list[str]) -> str:
        ignored = sys.stdlib_module_names | {"", "__main__", "cloudpickle", "msgpack", *project.LIBRARY}
        names = [name for name in names if name.isidentifier() and name not in ignored]
        try:
            if new := [name for name in names if name not in self._notes]:
                at_driver = self._client.ask(requests.InstalledVersions(new))
                self._notes |= {name: _compare(name, *at_driver[name]) if name in at_driver else "" for name in new}
        except Exception:  # a hint must not hide the error that it is about
            return ""
        notes = dict.fromkeys(self._notes[name] for name in names if self._notes[name])
        return "".join(list(notes)[:_MOST_NAMED])


def _missing(error: BaseException) -> str:
    return (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""


def _compare(name: str, package: str, at_driver: str) -> str:
    here = None if project.locate(name) is None else _version(name)[1]
    if here == at_driver:
        return ""
    wanted = package if at_driver == _UNKNOWN else f"{package}=={at_driver}"
    state = "it is not installed for" if here is None else f"{here} for"
    return (
        f"\nThe package {package} differs: {at_driver} on the driver, but {state} the worker's interpreter,"
        f" {sys.executable}. Install {wanted} there or, if it is pure Python, pass include=[{name!r}]."
        " A manager with packages='same' installs all of the driver's packages for its workers."
    )


def _version(name: str) -> tuple[str, str]:
    if len(distributions := distributions_of(name)) == 1:
        return distributions[0].name, distributions[0].version
    return name, str(getattr(sys.modules.get(name), "__version__", _UNKNOWN))


@functools.cache
def providers() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()
