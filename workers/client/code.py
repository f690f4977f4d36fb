"""What the driver tells workers about code: where they start from, the project's modules, and every reload."""

import contextlib
import functools
import os
import sys
import threading
import zlib
from typing import Any, NamedTuple

from workers.client.base import NO_STATE, Client, Reply
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import CallSpec
from workers.protocol.parcel import Payload, function_named
from workers.protocol.transfers import SharedParts
from workers.serialize import functions, pickling
from workers.shipping import compiled, project
from workers.shipping.sources import Version, read_compiled, report_edit, sources
from workers.state.description import Part
from workers.state.watcher import watcher

# Much of workers.shipping is imported inside the methods: that way it loads while the first workers are starting.

_PUSH_SECONDS = 30
_STATE_BYTES_AHEAD = 4 << 20


class Contents(NamedTuple):
    packages: Payload
    data: Payload
    """With the names of those that are executable, and of those that the worker also has as modules."""
    digests: dict[str, str]
    """Of each data file."""


class Shipment:
    """The files that one launch's `include=` names. Its methods block.

    Raises:
        OSError, ValueError: they cannot be sent.
    """

    def __init__(self, entries: tuple[str, ...]) -> None:
        from workers.shipping.include import resolve

        self._lock = threading.Lock()
        self._files = resolve(entries)
        self._stamps, self._contents = self._stamp(), self._read()
        self._shared = SharedParts()

    def contents(self) -> Contents:
        """As they are now, or a worker that shares the driver's folder would take an edited file for a stranger's."""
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
        from workers.shipping import cache

        packages, data = self._files
        files = project.read_files(data)
        executable = {path for path, origin in data.items() if os.stat(origin).st_mode & 0o100}
        importable = set(packages.values())
        modules = {path for path, origin in data.items() if origin.endswith(".py") and origin in importable}
        return Contents(
            pickling.dumps(project.read_files(packages)),
            pickling.dumps((files, executable, modules)),
            {path: cache.digest({path: content}) for path, content in files.items()},
        )


class Code:
    """Its methods block."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._served: set[str] = set()
        self.shipments: dict[str, Shipment] = {}
        """By group."""

    def follow(self) -> tuple[list[str], list[str]]:
        """For each launch, before any of its workers is admitted. Gives sys.path, and the standard names it shadows."""
        if self._changed not in sources.listeners:
            sources.listeners.append(self._changed)
        sources.follow()
        return project.search_path(), sorted(project.shadowed_names())

    def close(self) -> None:
        sources.listeners[:] = [listener for listener in sources.listeners if listener != self._changed]

    def answer(self, request: requests.Request) -> Any:
        match request:
            case requests.FindModule(name) if name.endswith(compiled.CONTENT):
                version = sources.peek(name.removesuffix(compiled.CONTENT))
                return version and read_compiled(version)
            case requests.FindModule(name):
                return self._find_module(name)
            case requests.ModulesAhead(name, has):
                return self._look_ahead(name, set(has))
            case requests.TookModule(name, checksum):
                answer = self._find_module(name, is_new_try=False)  # the word that it failed may have overtaken this
                if answer is not None and zlib.crc32(answer[2] or b"") != checksum:
                    self._changed([name], False)  # it was edited while the worker's call ran
            case requests.ImportsFailed(names):
                sources.note_failures(names)
            case requests.InstalledVersions(names):
                from workers.shipping.versions import installed_versions

                return installed_versions(names)
            case requests.Included(part, group):
                return self.shipments[group].part(part, self._client)
            case requests.CheckIncludes(group, entries):
                try:
                    self.shipments[group] = Shipment(entries)
                except (OSError, ValueError) as error:
                    return str(error)
        return None

    def _find_module(self, name: str, *, is_new_try: bool = True) -> tuple[Any, ...] | None:
        """Its location, whether it is the project's, its source, the state in which it was imported, and its digest."""
        self._served.add(name)
        if (version := sources.version(name, is_new_try=is_new_try)) is None:
            return None
        report_edit(version)
        return _answer_for(version)

    def _look_ahead(self, name: str, has: set[str]) -> Payload:
        from workers.shipping import foresight

        others = [version.location.name for version in sources.held()]
        others += [one for one in sys.modules.copy() if "." not in one]
        look_up = functools.cache(lambda one: (version := sources.peek(one)) and _answer_for(version))
        answers = foresight.choose(name, has, others, look_up, sys.stdlib_module_names - project.shadowed_names())
        self._served.update(answers)  # a reload may come before the word that it took one
        return foresight.packed(answers, _small_parts([*filter(None, map(watcher.at_import.get, answers))]))

    def _changed(self, names: list[str], in_place: bool) -> None:
        """In the thread that reloads. It waits, so that its next call cannot overtake the change."""
        functions.forget_all()
        if not self._served.isdisjoint(names):
            spec = CallSpec(
                function_named("workers.shipping.reloading", "run_again"), pickling.dumps(((names, in_place), {}))
            )
            with contextlib.suppress(WorkersError):  # it is closed
                self._client.send(pushed := Reply(), requests.RunFirst(spec))
                pushed.wait(_PUSH_SECONDS)


def _answer_for(version: Version) -> tuple[Any, bool, bytes | None, int, str]:
    state = watcher.at_import.get(version.location.name, NO_STATE)
    return tuple(version.location), version.location.in_project, version.source, state.number, version.digest


def _small_parts(states: list[Part]) -> dict[int, bytes]:
    """Those of these states that a worker would otherwise ask for, one by one, as it imports."""
    found: dict[int, bytes] = {}
    room, seen = _STATE_BYTES_AHEAD, set(states)
    for part in (waiting := list(seen)):
        if isinstance(payload := part.payload, bytes) and len(payload) <= room:
            found[part.number], room = payload, room - len(payload)
        waiting += (more := [one for one in part.refers_to if one not in seen])
        seen.update(more)
    return found
