"""One group of settings: as the script watches it, and as a worker follows it."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from workers.errors import PayloadError
from workers.serialize import pickling
from workers.serialize.homes import Absent
from workers.state.manifest import Part, Settings, described
from workers.state.settings import TOPICS, Values


class WatchedTopic:
    def __init__(self, name: str) -> None:
        self._name, self._topic = name, TOPICS[name]
        self._values: Values | None = None
        self._changes: Settings = {}
        self.part: Part | None = None

    def look(self, *, per_thread: bool) -> None:
        if (module := sys.modules.get(self._topic.module)) is None or (self._topic.per_thread and not per_thread):
            return
        try:
            values = self._topic.read(module)
            is_known = self._values is not None and values.keys() <= self._values.keys()
            before = (self._values or {}) if is_known else self._topic.defaults(module) | (self._values or {})
        except (AttributeError, KeyError):  # it is still being imported, or is the user's own module of that name
            return
        keys = [*values, *(before.keys() - values.keys() if self._name == "logging" else ())]
        changed = [key for key in keys if not _equal(values.get(key, Absent), before.get(key, Absent))]
        for key in changed:
            self._changes[key] = self._changes.get(key, (0,))[0] + 1, _pickled(values.get(key, Absent))
        if changed:
            self.part = described(self._changes)
        self._values = values


class FollowedTopic:
    """Writes a setting only when the script's has changed, so that what `everywhere` set stays until then."""

    def __init__(self, name: str) -> None:
        self.name, self.topic = name, TOPICS[name]
        self.followed: object = None
        self._applied: Settings = {}
        self._originals: Values = {}

    def follow(self, settings: Settings) -> list[Any]:
        """Returns the keys that it has written. Raises PayloadError."""
        module = sys.modules[self.topic.module]
        due = {key: change for key, change in settings.items() if self._applied.get(key) != change}
        undone = [key for key in self._applied if key not in settings]
        present = self.topic.read(module) if not due.keys() <= self._originals.keys() else {}
        for key in undone:
            with contextlib.suppress(Exception):
                self.write(module, key, self._originals[key])
            del self._applied[key]
        for key, change in due.items():
            self._originals.setdefault(key, present.get(key, Absent))
            try:
                if isinstance(change[1], str):
                    raise pickle.PicklingError(change[1])
                self.write(module, key, pickling.loads(change[1]))
            except Exception as error:
                raise PayloadError(
                    f"The script's {self.name} setting {key} cannot be made on a worker ({error!r}). Set it only after"
                    " the workers' calls, or with everywhere() in place of the script."
                ) from error
            self._applied[key] = change
        return [*undone, *due]

    def write(self, module: Any, key: Any, value: Any) -> None:
        self.topic.write(module, key, value)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """An import may set what the script set again afterwards."""
        module = sys.modules[self.topic.module]
        before = {key: value for key, value in self.topic.read(module).items() if key in self._applied}
        try:
            yield
        finally:
            after = self.topic.read(module)
            for key, value in before.items():
                if not _equal(after.get(key, Absent), value):
                    with contextlib.suppress(Exception):
                        self.topic.write(module, key, value)


def _pickled(value: object) -> bytes | str:
    try:
        return pickling.dumps_whole(value)
    except Exception as error:
        return f"it cannot be pickled: {error}"


def _equal(first: Any, second: Any) -> bool:
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except Exception:  # as an array's `==` does
        return _pickled(first) == _pickled(second)
