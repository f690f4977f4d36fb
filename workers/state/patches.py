"""Values that a worker puts in place for a while: the script's patches of libraries, and what an import once saw."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from workers.errors import PayloadError
from workers.serialize import homes
from workers.serialize.homes import Absent, Home
from workers.state import contents
from workers.state.manifest import AtImport, Reference


class _Patch(NamedTuple):
    content: object
    original: Any


class FollowedPatches:
    def __init__(self, load: Callable[[Reference], Any]) -> None:
        self._load = load
        self._made: dict[Home, _Patch] = {}

    def follow(self, patches: Mapping[Home, Reference | str]) -> None:
        for home in [home for home, patch in self._made.items() if patches.get(home) != patch.content]:
            contents.store(homes.at(sys.modules[home[0]], home[1][:-1]), home[1][-1], self._made.pop(home).original)
        for (module, path), content in patches.items():
            if isinstance(content, str):
                raise PayloadError(
                    f"The script has replaced {contents.describe(module, path)}, and {content}. Patch it inside the"
                    " function that you call."
                )
            if (module, path) not in self._made:
                holder, value = homes.find((module, path[:-1])), self._load(content)
                self._made[module, path] = _Patch(content, contents.member(holder, path[-1]))
                contents.store(holder, path[-1], value)


def lend_values(state: AtImport, afterwards: contextlib.ExitStack, modules: Collection[str]) -> None:
    for (module, path), payload in state.values.items():
        if module in modules and (holder := contents.at(sys.modules.get(module), path[:-1])) is not Absent:
            with contextlib.suppress(Exception):
                lent, earlier = pickle.loads(payload), contents.member(holder, path[-1])
                if type(earlier) not in (list, set, dict) or earlier != lent:  # the import may add to it
                    lend(holder, path[-1], lent, afterwards)


def lend(holder: Any, key: object, lent: object, afterwards: contextlib.ExitStack) -> None:
    def take_back(earlier: object) -> None:
        if contents.member(holder, key) is lent:
            contents.store(holder, key, earlier)

    afterwards.callback(take_back, contents.member(holder, key))
    contents.store(holder, key, lent)
