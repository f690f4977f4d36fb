"""One group of settings: as the driver watches it, and as a worker follows it."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Collection
from typing import Any

from workers.observe import reports
from workers.observe.notices import notify_once
from workers.serialize import pickling
from workers.serialize.homes import Absent
from workers.state.description import Change, How, Part, Reference, Scope, fresh_number, part_of
from workers.state.settings import TOPICS, Values, working_folder

_SET_FOR_THE_WORKER = (
    *("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "PBS_", "SGE_", "LSB_", "LSF_", "_CONDOR_", "CCP_", "PMI", "OMPI_"),
    *("WORKERS_", "PYTHONHASHSEED", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    "ZE_AFFINITY_MASK",
)
_THREAD_COUNTS = ("_NUM_THREADS", "_MAXIMUM_THREADS")


class WatchedTopic:
    def __init__(self, name: str) -> None:
        self._name, self._topic = name, TOPICS[name]
        self._first_variables = dict(os.environ) if name == "environment" else None
        self._values: Values | None = None
        self._changes: dict[Any, tuple[Change, Part]] = {}
        self.part: Part | None = None

    def look(self, *, per_thread: bool) -> None:
        if (module := sys.modules.get(self._topic.module)) is None or (self._topic.per_thread and not per_thread):
            return
        try:
            values = self._topic.read(module)
            before = self._values or self._first_variables or self._topic.defaults(module)
        except (AttributeError, KeyError):  # it is still being imported, or is the user's own module of that name
            return
        keys = values.keys() | before.keys() if self._name in ("environment", "logging") else values.keys()
        if self._values and not values.keys() <= before.keys():  # a library has gained an option
            before = self._topic.defaults(module) | before
        changed = [key for key in keys if not _equal(values.get(key, Absent), before.get(key, Absent))]
        for key in changed:
            self._note(key, values.get(key, Absent))
        if changed:
            scope = Scope({(key,): change for key, (change, _) in self._changes.items()})
            private = self._first_variables is not None
            self.part = part_of(scope, [part for _, part in self._changes.values()], private=private)
        self._values = values

    def _note(self, key: Any, value: Any) -> None:
        if self._first_variables is not None:
            value = value, self._first_variables.get(key, Absent)
        try:
            payload = pickling.dumps(value)
        except Exception as error:
            notify_once(
                (self._name, key),
                f"the {self._name} setting {key} cannot be pickled ({error}), so workers keep their own. Set it with"
                " everywhere().",
            )
            return
        part = Part(payload, private=self._first_variables is not None and len(payload) > 1024)
        self._changes[key] = Change(fresh_number(), How.ASSIGNED, part.reference), part


class FollowedTopic:
    """Writes a setting only when the driver's has changed, so that what `everywhere` set stays until then."""

    def __init__(self, name: str, load: Callable[[Reference], Any]) -> None:
        self.name, self.topic, self._load = name, TOPICS[name], load
        self.scope_number = 0
        self._applied: dict[Any, int] = {}
        self._originals: Values = {}

    def follow(self, number: int, scope: Scope, *, quiet: bool) -> None:
        module = sys.modules[self.topic.module]
        for key in [key for key in self._applied if (key,) not in scope.changes]:
            if key in self._originals:
                with contextlib.suppress(Exception):
                    self._write(module, key, self._originals[key])
            del self._applied[key]
        for (key,), change in scope.changes.items():
            if self._applied.get(key) != change.number:
                try:
                    assert change.value is not None
                    self._set(module, key, self._load(change.value))
                except Exception as error:
                    if not quiet:
                        reports.notice(*self._failure(key, error))
                self._applied[key] = change.number
        self.scope_number = number

    @contextlib.contextmanager
    def kept(self) -> Any:
        """An import may set what the script, in the driver, set again afterwards."""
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

    def _set(self, module: Any, key: Any, value: Any) -> None:
        if key not in self._originals:
            self._originals[key] = self.topic.read(module).get(key, Absent)
        self._write(module, key, value)

    def _write(self, module: Any, key: Any, value: Any) -> None:
        self.topic.write(module, key, value)

    def _failure(self, key: Any, error: Exception) -> tuple[str, str]:
        return (
            f"{self.name} {key}",
            f"the {self.name} setting {key} cannot follow the script ({type(error).__name__}: {error}). Set it with"
            " everywhere().",
        )


class FollowedEnvironment(FollowedTopic):
    """A variable follows unless something gave the worker a value of its own: `env=`, `setup=`, its scheduler."""

    def __init__(self, load: Callable[[Reference], Any], fixed: Collection[str]) -> None:
        super().__init__("environment", load)
        self._at_start = dict(os.environ)
        self._fixed = set(fixed)
        self.at_launch = True
        """While it follows the state in which the worker was launched."""

    def _set(self, module: Any, key: str, value: Any) -> None:
        value, drivers_first = value
        if key not in self._originals:
            inherited = (Absent, drivers_first, value) if self.at_launch else (Absent, drivers_first)
            reserved = key.startswith(_SET_FOR_THE_WORKER) or key.endswith(_THREAD_COUNTS)
            if reserved or self._at_start.get(key, Absent) not in inherited:
                self._fixed.add(key)
            self._originals[key] = drivers_first
        self._write(module, key, value)

    def _write(self, module: Any, key: str, value: Any) -> None:
        if key not in self._fixed:
            super()._write(module, key, value)


class FollowedFolder(FollowedTopic):
    """The folder in which the worker started stands for the driver's at the launch, even if it is another."""

    def __init__(self, load: Callable[[Reference], Any], *, fixed: bool) -> None:
        super().__init__("folder", load)
        self._at_start, self._fixed = working_folder(), fixed
        self._at_launch: Any = Absent

    def _write(self, module: Any, key: str, value: Any) -> None:
        if self._at_launch is Absent:
            self._at_launch = value
        elif not self._fixed and value is not None:
            self._missing = value
            try:
                os.chdir(self._at_start or value if value == self._at_launch else value)
            except OSError:
                os.chdir(self._at_start or os.curdir)
                raise

    def _failure(self, key: Any, error: Exception) -> tuple[str, str]:
        return (
            "folder",
            f"the script is in the folder {self._missing}, which a worker cannot enter"
            f" ({getattr(error, 'strerror', error)}), so it stays in {self._at_start}. Use a folder that the workers"
            " share, or give them their own with cwd=.",
        )


def _equal(first: Any, second: Any) -> bool:
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except Exception:  # as an array's `==` does
        return pickle.dumps(first) == pickle.dumps(second)
