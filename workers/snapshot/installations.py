"""A worker whose Python is not the driver's: the packages that differ, and the driver's editable projects.

Every such runner compares, often on a slow shared disk. So it goes by the names of folders, and opens no file.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from workers.observe import reports
from workers.protocol import requests


def versions_unlike(theirs: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """On the driver: for each module whose package has another version in `theirs`, the package and our version."""
    own = {name: version for name, version in _versions().items() if theirs.get(name, version) != version}
    if not own:
        return {}
    from workers.snapshot.installed import providers

    packages = {module: _normalized(names[0]) for module, names in providers().items() if len(set(names)) == 1}
    return {module: (package, own[package]) for module, package in packages.items() if package in own}


class OtherInstallation:
    """Compares a worker's packages with the driver's. `ask` gives None where the driver cannot be asked."""

    def __init__(self, ask: Callable[[requests.Request], Any]) -> None:
        self._ask = ask
        self._own: dict[str, str] = {}
        self._unlike: dict[str, tuple[str, str]] | None = None
        self._projects: dict[str, dict[str, str]] | None = None

    def note_import(self, module: str) -> None:
        if self._unlike is None:
            self._unlike, self._own = {}, _versions()
            self._unlike = self._ask(requests.VersionsUnlike(self._own)) or {}
        if module in self._unlike:
            package, at_driver = self._unlike.pop(module)
            reports.notice(
                f"version of {package}",
                f"a call uses {package} {self._own[package]} on a worker, and your script has {at_driver}, so results"
                " may differ. A manager with packages='same' installs the script's.",
            )

    def distributions(self, wanted: str | None) -> Iterator[Any]:
        from workers.snapshot.installed import SentDistribution

        if self._projects is None:
            self._projects = self._ask(requests.EditableProjects())
        for name, files in (self._projects or {}).items():
            if wanted is None or _normalized(wanted) == _normalized(name):
                yield SentDistribution(files)


def _versions() -> dict[str, str]:
    """The version of each installed package, without labels such as `+cpu`, which name a build."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for name, version in re.findall(r"(?m)^([^-\n]+)-([^-+\n]+).*\.dist-info$", "\n".join(os.listdir(folder))):
                found.setdefault(_normalized(name), version)
    return found


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
