"""Watching and following settings, and the script's variables and working folder on a worker."""

import contextlib
import os
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from workers.errors import PayloadError
from workers.serialize import pickling
from workers.serialize.homes import Absent
from workers.snapshot import import_hooks, project
from workers.snapshot.manifest import Part, Settings, described
from workers.snapshot.settings import TOPICS, Values, working_folder

# One group of settings: as the script watches it, and as a worker follows it.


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
    """One group of settings on a worker.

    Writes a setting only when the script's has changed, so that what `everywhere` set stays until then.
    """

    def __init__(self, name: str) -> None:
        self.name, self.topic = name, TOPICS[name]
        self.followed: object = None
        self._applied: Settings = {}
        self._originals: Values = {}

    def follow(self, settings: Settings) -> list[Any]:
        """Apply the script's settings, and return the keys that were written. Raises PayloadError."""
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
        """Keep the script's settings across an import, which may set what the script set again afterwards."""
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


# The script's variables and working folder on a worker, whose host and manager may have given it its own.

_SET_FOR_THE_WORKER = (
    *("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "PBS_", "SGE_", "LSB_", "LSF_", "_CONDOR_", "CCP_", "PMI", "OMPI_"),
    *("WORKERS_", "PYTHONHASHSEED", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("ZE_AFFINITY_MASK", "FLUX_URI", "FLUX_JOB_", "FLUX_TASK_", "FLUX_KVS_"),
)
_THREAD_COUNTS = ("_NUM_THREADS", "_MAXIMUM_THREADS", "_MAX_THREADS")
_OF_A_LOGIN = frozenset(
    ["DISPLAY", "HOME", "HOSTNAME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "TEMP", "TERM", "TMP", "TMPDIR", "USER"]
)
_OF_AN_INSTALLATION = ("LD_", "DYLD_", "CONDA", "VIRTUAL_ENV", "SSH_", "XDG_", "PYTHON")
_RUN_CALLS = ("workers.worker.running", "workers.worker.batches")
_USE_A_PATH = frozenset({"open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename"})


class LaunchSurroundings(NamedTuple):
    """What a worker needs to tell the surroundings that it inherited from those that are its own."""

    folder: str | None
    """The script's working folder. The folder in which the worker starts stands for it."""
    inherited: Collection[int]
    """The `checksums` of the script's variables, so that the variables themselves are not sent."""
    fixed_variables: Collection[str] = ()
    fixed_folder: bool = False


def checksums(*environments: Mapping[str, str]) -> list[int]:
    return sorted({_checksum(*pair) for variables in environments for pair in variables.items()})


def _checksum(name: str, value: str) -> int:
    return zlib.crc32(ascii((name, value)).encode())


def describes_a_machine(name: str) -> bool:
    """Whether a variable describes a login or an installation. It then follows only if the script has changed it."""
    return name in _OF_A_LOGIN or name.startswith(_OF_AN_INSTALLATION)


def is_left_to_workers(name: str) -> bool:
    """Whether the variable tells of a host or of resources, which no result is taken to depend on."""
    return name.startswith(_SET_FOR_THE_WORKER) or name.endswith(_THREAD_COUNTS) or describes_a_machine(name)


class FollowedVariables:
    """The script's environment variables on a worker.

    It writes one only when the script's has changed, so that what `everywhere` set stays until then.
    """

    def __init__(self, launch: LaunchSurroundings, ask: Callable[[str], tuple[str | None] | None]) -> None:
        self._at_start, self._ask, inherited = dict(os.environ), ask, set(launch.inherited)
        self._fixed = {*launch.fixed_variables}
        self._fixed |= {name for name, value in self._at_start.items() if _checksum(name, value) not in inherited}
        self._applied: dict[str, str | None] = {}
        self._asked: dict[str, str | None] = {}
        self._script = 0
        self._watch_for_other_names()

    def is_the_workers(self, name: str) -> bool:
        reserved = name.startswith(_SET_FOR_THE_WORKER) or name.endswith(_THREAD_COUNTS)
        return reserved or name in self._fixed or (describes_a_machine(name) and name not in self._applied)

    def follow(self, variables: Mapping[str, str | None], script: int) -> set[str]:
        """Apply the script's variables. Returns the names of those that the script has changed."""
        if script != self._script:
            self._script, self._asked = script, {}
        earlier, self._applied = self._applied, {**self._asked, **variables}
        now = {name: self._at_start.get(name) for name in earlier} | self._applied
        due = {name: value for name, value in now.items() if name not in earlier or earlier[name] != value}
        for name, value in due.items():
            # One that the worker's own code has set stays, if the script has merely begun to read it.
            if name in earlier or os.environ.get(name) == self._at_start.get(name) or value != self._at_start.get(name):
                self._write(name, value)
        return due.keys() & earlier.keys() & variables.keys() | {
            name for name in due if name not in earlier and due[name] != self._at_start.get(name)
        }

    @contextlib.contextmanager
    def as_at(self, variables: Mapping[str, str | None]) -> Iterator[None]:
        """Set these variables during an import. What that sets itself stays, unless the script has set it since."""
        for name, value in variables.items():
            self._write(name, value)
        try:
            yield
        finally:
            for name, value in self._applied.items():
                self._write(name, value)

    def _write(self, name: str, value: str | None) -> None:
        if name in self._fixed or name.startswith(_SET_FOR_THE_WORKER) or name.endswith(_THREAD_COUNTS):
            return
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        if name == "TZ" and sys.platform != "win32":
            time.tzset()

    def _watch_for_other_names(self) -> None:
        """Ask the script for a variable whose name is computed. A snapshot has only those that the code spells out."""
        base: Any = type(os.environ)

        def read(environment: Any, name: str) -> str:
            if (
                name not in self._applied
                and type(name) is str
                and not self.is_the_workers(name)
                and _is_read_by_the_user()
            ):
                own = os.environ.get(name)
                if own == self._at_start.get(name) and (answer := self._ask(name)) is not None:
                    self._applied[name] = self._asked[name] = answer[0]
                    self._write(name, answer[0])
            return base.__getitem__(environment, name)  # type: ignore[no-any-return]

        os.environ.__class__ = type(base.__name__, (base,), {"__getitem__": read, "__module__": "os"})


def _is_read_by_the_user() -> bool:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    module = frame and frame.f_globals.get("__name__")
    return module in _RUN_CALLS or project.is_users(module)


class FollowedFolder(FollowedTopic):
    """The script's working folder on a worker. If the worker lacks that folder, any use of a relative path raises."""

    def __init__(self, launch: LaunchSurroundings) -> None:
        super().__init__("folder")
        self._launch, self._at_start = launch, working_folder()
        self._complaint = ""
        self._is_guarded = False

    def write(self, module: Any, key: Any, value: Any) -> None:
        if self._launch.fixed_folder or value is None:
            return
        self._complaint = ""
        try:
            os.chdir(self._at_start or value if value == self._launch.folder else value)
        except OSError as error:
            self._go_nowhere()
            self._complaint = (
                f"The script is in the folder {value}, which this worker cannot enter ({error.strerror}). Use a folder"
                " that the workers share, or give them their own with cwd=."
            )

    def _go_nowhere(self) -> None:
        """Enter a folder and remove it, so that compiled code finds no other file by a relative path either."""
        import tempfile

        os.chdir(nowhere := tempfile.mkdtemp())
        with contextlib.suppress(OSError):  # Windows keeps a folder that is in use
            os.rmdir(nowhere)
        if not self._is_guarded:
            self._is_guarded, stat, getcwd = True, os.stat, os.getcwd
            sys.addaudithook(lambda event, arguments: event in _USE_A_PATH and self._check(arguments[0]))
            os.stat = lambda path, **options: self._check(path, **options) or stat(path, **options)
            os.getcwd = lambda: self._check(os.curdir) or getcwd()

    def _check(self, path: Any, dir_fd: int | None = None, **_: object) -> Any:
        if self._complaint and type(path) is not int and dir_fd is None and not os.path.isabs(path or os.curdir):
            frame: Any = sys._getframe(2)
            # Python and this library look here and there, and take an OSError for an answer.
            while (
                frame is not None
                and not project.is_users(name := frame.f_globals.get("__name__"))
                and name not in _RUN_CALLS
            ):
                if (
                    project.is_of_library(name)
                    or name in ("linecache", "shutil", "tempfile")
                    or import_hooks.is_importing(frame)
                ):
                    return
                frame = frame.f_back
            raise PayloadError(f"The path {os.fspath(path or os.curdir)!r} is relative. {self._complaint}")
