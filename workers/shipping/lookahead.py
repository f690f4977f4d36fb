"""A worker's questions about modules. Once a call imports several of the project's, it asks for many at once."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from workers.protocol import requests
from workers.shipping.cache import read
from workers.shipping.project import Location, is_of_library

_FIRST_LOOK = 2
"""At this one of the project's modules, counted in each call. Many calls need only one."""


class Lookahead:
    def __init__(self, client: requests.Asker, call_number: Callable[[], float]) -> None:
        self._client, self._call_number = client, call_number
        self._call, self._asked = 0.0, 0
        self._answers: dict[str, Any] = {}
        self._found: set[str] = set()
        """The names that the driver has a module for."""
        self._sees_files = False
        """Whether the driver's files are in sight, so that one which cannot be read has been removed."""

    def module(self, name: str) -> Any:
        """The answer to `FindModule`."""
        self._note_call()
        if (answer := self._answers.pop(name, self)) is self:
            answer = self._client.ask(requests.FindModule(name))
            if _has_source(answer) and self.note_import(name) and not is_of_library(name):
                self._sees_files = _on_disk(answer) == answer[2]
        elif _has_source(answer) and not is_of_library(name):
            if (source := _on_disk(answer)) == answer[2] or (source is None and not self._sees_files):
                self._client.tell(requests.TookModule(name))
            else:  # this very call may have changed it
                answer = self._client.ask(requests.FindModule(name))
        if answer is not None:
            self._found.add(name)
        return answer

    def note_import(self, name: str, *, is_known: bool = False) -> bool:
        """Of a module that has a source. Returns whether it has asked what may follow."""
        self._note_call()
        self._asked += 1
        if is_due := self._asked == _FIRST_LOOK or (self._asked > _FIRST_LOOK and not is_known):
            with contextlib.suppress(Exception):  # a guess that fails must not fail the import
                self._look_ahead(name)
        return is_due

    def _note_call(self) -> None:
        if self._call != (call := self._call_number()):  # a file may have been edited since
            self._call, self._asked, self._answers = call, 0, {}

    def _look_ahead(self, name: str) -> None:
        from workers.shipping.foresight import unpacked

        has = [name, *self._answers, *(one for one in self._found.copy() if one in sys.modules)]
        has += filter(is_of_library, list(sys.modules))
        self._answers |= unpacked(self._client.ask(requests.ModulesAhead(name, has)))


def _on_disk(answer: Any) -> bytes | None:
    return read(Location(*answer[0]).file or "")


def _has_source(answer: Any) -> bool:
    return answer is not None and answer[2] is not None
