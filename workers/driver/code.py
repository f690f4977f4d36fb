"""What the driver tells workers about code: where they start from, modules, included files and parts of snapshots."""

import contextlib
import functools
import os
import pickle
import sys
import threading
from typing import Any, NamedTuple

from workers.client.base import Client
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.parcel import Payload, first_few
from workers.protocol.transfers import SharedParts
from workers.serialize import pickling
from workers.snapshot import cache, prefetch, project
from workers.snapshot.cache import read
from workers.snapshot.manifest import Part, part_numbered, part_of
from workers.snapshot.taking.moment import Files
from workers.snapshot.taking.sources import ModuleVersion, read_compiled, sources
from workers.snapshot.taking.watcher import watcher

# Much of workers.snapshot is imported inside the methods: that way it loads while the first workers are starting.


class Contents(NamedTuple):
    packages: Payload
    data: Payload
    """The pickled data files, with the names of the executable ones and of those the worker also has as modules."""
    digests: dict[str, str]
    """The digest of each data file."""


class Shipment:
    """The files that one launch's `include=` names. Its methods block.

    Raises:
        OSError, ValueError: they cannot be sent.
    """

    def __init__(self, entries: tuple[str, ...]) -> None:
        from workers.snapshot.taking.include import resolve

        self._lock = threading.Lock()
        self._files = resolve(entries)
        self._stamps, self._contents = self._stamp(), self._read()
        self._shared = SharedParts()
        self._parts: dict[str, tuple[object, Part, bool]] = {}

    def data_files(self) -> dict[str, tuple[Part, bool]]:
        """The data files as they are now, each with whether it is executable. Raises WorkersError if too many."""
        from workers.snapshot.entering.placing import stamp_of
        from workers.snapshot.taking.include import Allowance

        earlier, parts, allowance = self._parts, {}, Allowance("include=")
        modules = {origin for origin in self._files.packages.values() if origin.endswith(".py")}
        try:
            origins = allowance.take(
                file for relative, path in self._files.roots for file in project.walk(path, relative)
            )
        except ValueError as error:
            raise WorkersError(str(error)) from None
        for path, origin in origins.items():
            if (stamp := stamp_of(origin)) is not None and earlier.get(path, (None,))[0] == stamp:
                parts[path] = earlier[path]
            elif origin not in modules and (content := read(origin)) is not None:
                parts[path] = stamp, part_of(content), bool(os.stat(origin).st_mode & 0o100)
        self._parts = parts
        return {path: (part, is_executable) for path, (_, part, is_executable) in parts.items()}

    def package_data(self) -> dict[str, bytes]:
        """The files of the included packages that a snapshot does not have: all but the project's modules."""
        origins = self._files.packages.items()
        is_held = {path: one.endswith(".py") and project.Location("", one, None).in_project for path, one in origins}
        return project.read_files({path: one for path, one in origins if not is_held[path]})

    def contents(self) -> Contents:
        """The files as they are now.

        A worker in the driver's folder would otherwise take an edited one for a stranger's.
        """
        with self._lock, contextlib.suppress(OSError):  # if one is gone, the last reading stands
            if (stamps := self._stamp()) != self._stamps:
                self._stamps, self._contents = stamps, self._read()
        return self._contents

    def part(self, name: str, client: Client) -> Any:
        part = self.contents()._asdict()[name]
        with self._lock:
            return self._shared.if_large(name, part, lambda payload: client.ask(requests.Share(payload)))

    def _stamp(self) -> list[tuple[int, int]]:
        origins = [*self._files.packages.values(), *self._files.data.values()]
        return [(status.st_mtime_ns, status.st_size) for status in map(os.stat, origins)]

    def _read(self) -> Contents:

        packages, data, _ = self._files
        files = project.read_files(data)
        executable = {path for path, origin in data.items() if os.stat(origin).st_mode & 0o100}
        importable = set(packages.values())
        modules = {path for path, origin in data.items() if origin.endswith(".py") and origin in importable}
        return Contents(
            pickling.dumps(project.read_files(packages)),
            pickling.dumps((files, executable, modules)),
            {path: cache.digest({path: content}) for path, content in files.items()},
        )


class CodeServer:
    """Answers workers' requests for modules, included files and parts of snapshots. Its methods block."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.shipments: dict[str, Shipment] = {}
        """The included files of each group."""

    def files(self) -> Files:
        """Each group's included data files and their contents, for a snapshot."""
        listed = {group: shipment.data_files() for group, shipment in self.shipments.copy().items()}
        names = {
            group: {path: (part.number, runs) for path, (part, runs) in files.items()}
            for group, files in listed.items()
        }
        return names, [part for files in listed.values() for part, _ in files.values()]

    def answer(self, request: requests.Request) -> Any:
        match request:
            case requests.DescribeScript():
                sources.follow()
                return project.search_path(), sorted(project.shadowed_names()), *watcher.launch()[:2]
            case requests.StateParts(numbers):
                return first_few(getattr(part_numbered(number), "payload", None) for number in numbers)
            case requests.LargeValue(home):
                return (slot := watcher.large_value_now(pickle.loads(home))) and pickle.dumps(slot.entry)
            case requests.Variable(name):
                return (watcher.first_value_of(name),)
            case requests.CompiledFile(name):
                return (version := sources.peek(name)) and read_compiled(version)
            case requests.FindModule(name) | requests.TookModule(name):
                return _answer_for(sources.version(name))
            case requests.ModulesAhead(name, has):
                return self._look_ahead(name, set(has))
            case requests.ImportsFailed(names):
                sources.note_failures(names)
            case requests.InstalledVersions() | requests.EditableProjects():
                from workers.snapshot import installed

                if isinstance(request, requests.EditableProjects):
                    return installed.editable_projects()
                return installed.installed_versions(request.names)
            case requests.VersionsUnlike(versions):
                from workers.snapshot.installations import versions_unlike

                return versions_unlike(versions)
            case requests.IncludedPart(part, group):
                return self.shipments[group].part(part, self._client)
            case requests.CheckIncludes(group, entries):
                try:
                    self.shipments[group] = Shipment(entries)
                except (OSError, ValueError) as error:
                    return str(error)
        return None

    def _look_ahead(self, name: str, has: set[str]) -> Payload:

        held = dict.fromkeys(version.location.name for version in sources.held())
        others = [*held, *(one for one in sys.modules.copy() if "." not in one)]
        look_up = functools.cache(lambda one: _answer_for(sources.peek(one)))
        answers = prefetch.choose_modules(
            name, has, others, look_up, sys.stdlib_module_names - project.shadowed_names()
        )
        return prefetch.packed({one: answer for one, answer in answers.items() if one not in held})


def _answer_for(version: ModuleVersion | None) -> Any:
    return version and (tuple(version.location), version.location.in_project, version.source, version.digest)
