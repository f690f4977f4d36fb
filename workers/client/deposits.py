"""Leaving the project's code and the script's states with a named cluster, for when the script has gone."""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from workers.client.base import Client
from workers.client.code import Code
from workers.errors import WorkersError
from workers.observe.notices import notify
from workers.protocol import requests
from workers.protocol.deposits import Greeting, Module
from workers.serialize import functions
from workers.shipping import project
from workers.shipping.cache import read
from workers.shipping.sources import Version, sources
from workers.state.description import Part
from workers.state.watcher import watcher

_QUOTED_NAME = re.compile(rb"""["']([A-Za-z_]\w*)["']""")


class Deposits(Code):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._deposited: dict[str, Version | None] = {}
        """With None, a module that the cluster may have in another version."""
        self._parts: set[int] = set()
        self._modules_loaded = 0

    def greeted(self, greeting: Greeting) -> None:
        self.follow()
        self.outdated(greeting.served)
        texts = [read(_script()) or b"", *(version.source or b"" for version in sources.held())]
        names, differing = sorted({name for text in texts for name in _variables_in(text)}), set[str]()
        for _, variables in greeting.launched_in:
            differing |= {
                name for name in names if variables is not None and variables.get(name) != os.environ.get(name)
            }
        if differing:
            notify(
                f"the cluster's workers were started with other values of {', '.join(sorted(differing))} than this"
                " script has. Pass such values as arguments, or add new workers."
            )

    def outdated(self, names: Iterable[str]) -> None:
        self._deposited |= dict.fromkeys(names)
        self._modules_loaded = 0

    def before_call(self) -> None:
        """Raises WorkersError if the cluster runs other work with other code."""
        if self._modules_loaded != (loaded := len(sys.modules)):
            self._deposit(self._known_names())
            self._modules_loaded = loaded

    def leave(self, state: Part, *, with_project: bool) -> None:
        """`with_project` adds the modules that nobody has imported yet, which a worker may ask for at night."""
        self._deposit([*self._known_names(), *_project_names()] if with_project else (), [state])

    def answer(self, request: requests.Request) -> Any:
        answer = super().answer(request)
        if isinstance(request, requests.FindModule):
            self._deposited.pop(request.name, None)
            self._deposit([request.name])
        return answer

    def _known_names(self) -> list[str]:
        return [*(version.location.name for version in sources.held()), *list(self._deposited)]

    def _deposit(self, names: Iterable[str], states: Iterable[Part] = (), *, in_place: bool = False) -> None:
        versions = {name: sources.version(name) for name in names if name.partition(".")[0] not in project.LIBRARY}
        new = {
            name: one
            for name, one in versions.items()
            if one and one.location.in_project and one != self._deposited.get(name)
        }
        modules = [
            Module(name, self._find_module(name) or (), _stamp(one), name in sys.modules) for name, one in new.items()
        ]
        parts = self._with_all_they_need([*states, *filter(None, map(watcher.at_import.get, new))])
        if modules or parts:
            passed_over = self._client.ask(
                requests.Deposit(modules, [(one.number, one.payload) for one in parts], in_place)
            )
            self._parts.update(one.number for one in parts)
            self._deposited |= new | dict.fromkeys(passed_over)

    def _with_all_they_need(self, waiting: list[Part]) -> list[Part]:
        """Without those that the cluster has."""
        found: dict[int, Part] = {}
        while waiting:
            if (part := waiting.pop()).number not in self._parts and part.number not in found:
                found[part.number] = part
                waiting += part.refers_to
        return list(found.values())

    def _changed(self, names: list[str], in_place: bool) -> None:
        functions.forget_all()
        self._modules_loaded = 0
        with contextlib.suppress(WorkersError):  # the next call raises it
            self._deposit([name for name in names if name in self._deposited], in_place=in_place)


def _stamp(version: Version) -> bytes:
    """A module that reads the command line or a variable may come out differently in each script."""
    source = version.source or b""
    arguments = sys.argv[1:] if re.search(rb"\bargv\b|\bparse_(known_)?args\b", source) else None
    values = [os.environ.get(name) for name in _variables_in(source)]
    return hashlib.sha256(
        source
        + version.digest.encode()
        + ascii((version.source is None and version.location, arguments, values)).encode()
    ).digest()


def _variables_in(source: bytes) -> list[str]:
    """The environment variables that it reads by name."""
    lines = [line for line in source.splitlines() if b"environ" in line or b"getenv" in line]
    return sorted({name.decode() for line in lines for name in _QUOTED_NAME.findall(line)})


def _script() -> str:
    return os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or "")


def _project_names() -> Iterator[str]:
    from workers.shipping.snapshot import project_files

    try:
        files = project_files().packages
    except ValueError:  # too much to send. The script's own imports have been, and any other fails by name
        return
    for path in (path for path, origin in files.items() if origin != _script()):
        *packages, file = path.split("/")
        steps = packages if file == "__init__.py" else [*packages, file.partition(".")[0]]
        yield from (".".join(steps[: count + 1]) for count in range(len(steps)))
