"""The base of all managers, and the options that they all take."""

import copy
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack, cast

from managers.group_limits import GroupLimits
from managers.launch import Launch, ManagerError, Request
from managers.packages.wanted import Packages, Wanted, gather
from managers.units import mebibytes

PathLike = str | os.PathLike[str]
HASH_SEED = seed if (seed := os.environ.get("PYTHONHASHSEED", "")).isdecimal() else "0"
"""The PYTHONHASHSEED of all workers, so that they agree on the hash of a string, and on the order of a set."""
ROUTE_OPTIONS = ("via", "ssh_config", "ssh_command")
"""The options that say which SSH login a manager uses."""


class Options(TypedDict, total=False):
    python: PathLike | Sequence[PathLike] | None
    packages: Wanted | None
    cwd: PathLike | None
    env: Mapping[str, str | int | float | PathLike] | None
    setup: str | Sequence[str] | None
    include: PathLike | Sequence[PathLike] | None
    cpus: int | None
    gpus: int | float | str | None
    max_calls: int | None


class ClusterManager(ABC):
    """Starts a command somewhere. A subclass writes `launch`.

    Args:
        n: how many workers.
        python: the workers' interpreter, or the words of a command that starts one, such as a container's.
        packages: what to install in an environment that is built for them: `"same"` as the driver has, a list of
            requirements, a requirements file, or a uv.lock.
        cwd: their working folder.
        env: variables to set for them.
        setup: shell lines to run first. Any line that fails stops the launch.
        include: files, folders or package names to send along.
        cpus: CPUs for each worker. BLAS, OpenMP and Polars use as many threads, unless `env` or `setup` sets theirs.
        gpus: GPUs for each worker. On Slurm and LSF also with their type, as in `"a100:1"`. With 0.25, four
            workers share each GPU.
        max_calls: calls and map items after which a worker gets a fresh runner, under the same id.

    Raises:
        TypeError: an unknown option, with the nearest known one.
        ValueError: a value that cannot work.

    `include`:
        - A path outside the driver's working folder keeps only its last part. `__pycache__`, `.git`, `.hg` and
          `.ipynb_checkpoints` are left out.
        - A file that an earlier run sent is replaced. The launch fails if any other file there differs, or if one
          cannot be read here.
        - If other work in the worker's folder needs another version of a file, the call runs in a temporary mirror of
          the folder. What it writes is moved over.
        - Installed packages with compiled parts are refused.

    `packages`:
        - An environment is reused while the requirements, your own packages, `python`, the minor version and the kind
          of processor are the same. It appears only when it is whole, and a second build waits for the first.
        - Files are read when the manager is made. `-r` and `-c` lines are followed. An `-e` line is left out if it
          names a local folder, and installed as an ordinary package if it names a repository.
        - The index comes from uv's settings on that machine, or else from pip's. Over SSH the login profile is read.
          uv is taken from PATH or `~/.local/bin`, or else fetched by pip.
        - `setup` also runs before the build. If it fails on the login node, the build goes on without it.

    `packages="same"`:
        - Editable packages travel as your project's code. A hardware label is dropped, so `torch 2.9.0+cpu` gives the
          index's `2.9.0`. An index that cannot be reached is an error.
        - A package from a wheel file, a folder or a local repository, or with a label such as `1.0+lab`, is sent from
          the driver.
        - A package from a URL or a remote repository is sent if it is pure Python. Otherwise that URL or commit is
          installed.
        - No installer records which index it used. So an index's wheel is compared with the driver's files before any
          of its code runs. Builds for different platforms match if their Python files or their one-line summaries are
          equal.
        - A package that must be sent is left out, with a notice, if it is over 100 MiB or compiled for another
          platform. A process that lacks the package, such as a named cluster's coordinator behind SSH, refuses the
          launch.

    `packages` as a list, a requirements file or a uv.lock:
        - A wheel or source archive on the driver is sent. A folder is not. A change to either gives a new environment.
        - A git branch or tag is looked up at the manager's first launch, and a new commit gives a new environment.
          Name a full commit if the repository may be out of reach.
        - A URL without `#sha256=` gives a new environment if its ETag or content has changed, or if it cannot be read.
        - The site's index serves a uv.lock only if the lock's hashes match. Otherwise the lock's own addresses are
          used.

    `max_calls`:
        - Replays of `everywhere` and nested inline calls do not count. In a detached job it is the number of items
          that one process runs.
        - The old runner's exit handlers get a minute, and the processes that it started end with it.
        - A runner stays past the limit while it holds a kept value, or a call of its own that waits for futures.

    No shell splits or expands the words of `python`. Under Apptainer and Singularity, a value in `env` that holds `$`,
    a quote or a backslash implies `--no-eval`. `env` is set before `setup` runs. In `setup`, a block such as `if` or
    `for` counts as one line.
    """

    option_types: type = Options
    """A TypedDict of the keyword options. A subclass that adds options names its own here."""
    loopback = False
    """Whether workers run on the driver's machine, where links need no TLS."""
    open_ended = False
    """Whether workers come and go by themselves, so that none is waited for."""
    replace = False
    """Whether the driver submits successors for workers that are lost or about to be."""
    via: str | None = None
    """The SSH host from which the manager launches, if that is not this machine."""
    ssh_config: str | None = None
    ssh_command: str | Sequence[str] | None = None
    max_calls: int | None = None
    memory: int | None = None
    """The bytes of memory for each worker, where they can be asked for."""
    max_memory: int | None = None
    reserves_memory = True
    """Whether the scheduler can be asked for memory. If it cannot, no advice suggests that."""
    knows_gpu_types = False
    shares_gpus = True
    """Whether the workers on one host are told their ranks there, by which several can take the same GPU."""
    workers_per_gpu = 1
    has_ranks = False
    """Whether a launch's slots are ranks already, which a gang then keeps."""
    python_arguments: tuple[str, ...] = ()
    """The words of `python` after the first, where it is a command."""
    packages: Packages | None = None
    builds_on_each_host = False
    """Whether `launch` sees to `packages` itself. Otherwise it finds them built, and `python` set to theirs."""
    group_limits = GroupLimits()
    """What `scale` and `adapt` may ask for. A queue file sets them."""
    made_with: tuple[tuple[Any, ...], dict[str, Any]]
    """The constructor's arguments. A registry stores these, since they mean the same to every release."""

    def __new__(cls, *args: Any, **options: Any) -> Self:
        manager = super().__new__(cls)
        manager.made_with = args, options
        return manager

    def __init__(self, n: int | None = None, **options: Unpack[Options]) -> None:
        self._refuse_unknown(options)
        self.n = whole_number("the number of workers", n, least=1)
        self.python, self.python_arguments = _command(options.get("python"))
        if (wanted := options.get("packages")) is not None:
            if self.python_arguments:
                raise ValueError("packages= builds an environment of its own, so python= cannot be a command too.")
            self.packages = gather(wanted)
            if "packages" in self.made_with[1]:  # another process has other packages, and may not have the file
                self.made_with[1]["packages"] = self.packages
        self.cwd = _optional_path(options.get("cwd"))
        self.env = _environment(options.get("env") or {})
        setup = options.get("setup") or ()
        self.setup = (setup,) if isinstance(setup, str) else tuple(setup)
        if not all(isinstance(line, str) for line in self.setup):
            raise TypeError(f"setup takes shell lines as text, not {setup!r}")
        include = options.get("include") or ()
        included: Sequence[PathLike] = [include] if isinstance(include, str | os.PathLike) else include
        self.include: tuple[str, ...] = tuple(os.fspath(path) for path in included)
        self.cpus = whole_number("cpus", options.get("cpus"), least=1)
        self.gpu_type, self.gpus, self.workers_per_gpu = _gpus(options.get("gpus"))
        if self.workers_per_gpu > 1 and not self.shares_gpus:
            raise ValueError(
                f"{type(self).__name__} cannot share a GPU among workers, so gpus must be a whole number, not"
                f" {options['gpus']!r}. Sharing works on Slurm, over SSH, under MPI and locally."
            )
        if self.gpu_type and not self.knows_gpu_types:
            raise ValueError(
                f"{type(self).__name__} cannot choose GPUs by type. Pass gpus={self.gpus}; a scheduler may take the"
                " type in options=."
            )
        self.max_calls = whole_number("max_calls", options.get("max_calls"), least=1)

    @abstractmethod
    def launch(self, request: Request) -> Sequence[Launch]:
        """Start `request.count` workers, or this manager's own number, without waiting for them.

        Raises:
            ManagerError: it could not be done. Nothing is left running or queued.
        """

    def rejoin(self, request: Request, memos: Sequence[Any]) -> Sequence[Launch]:
        """A launch for each `Launch.memo` that a dead process has left. Only a manager that gives memos needs this.

        Raises:
            ManagerError: they cannot be followed from here.
        """
        raise ManagerError(f"{self!r} cannot take over another process's launches.")

    @property
    def uses_own_job(self) -> bool:
        """Whether the manager's workers run inside the job that the driver is in."""
        return False

    def worker_environment(self) -> dict[str, str]:
        """The user's variables, and the ones that tell a worker what it was granted."""
        granted = {"WORKERS_CPUS": self.cpus, "WORKERS_GPUS": self.gpus, "PYTHONHASHSEED": HASH_SEED}
        granted["WORKERS_PER_GPU"] = self.workers_per_gpu if self.workers_per_gpu > 1 else None
        if self.cpus and "OMP_NUM_THREADS" not in self.env:
            # What the driver was given, as by the usual line of a job script, is meant for the driver's CPUs.
            threads = int(self.env.get("WORKERS_CPUS", self.cpus))
            inherited = {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")}
            too_many = [name for name, value in inherited.items() if value.isdecimal() and int(value) > threads]
            granted |= dict.fromkeys(["OMP_NUM_THREADS", *too_many], threads)
        return {name: str(value) for name, value in granted.items() if value is not None} | self.env

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.n is None else self.n})"

    def _refuse_unknown(self, options: Mapping[str, object]) -> None:
        known = sorted(self.option_types.__annotations__)
        for name in options:
            if name not in known:
                from managers.synonyms import unknown_option

                raise unknown_option(type(self).__name__, name, known, f"{type(self).__name__}(8)")


def remade(kind: type[ClusterManager], args: Any, options: Any, limits: GroupLimits) -> ClusterManager:
    """A manager from another machine, as its arguments make it on this one."""
    if "config" in options and "config" not in kind.option_types.__annotations__ and kind.builds_on_each_host:
        options["ssh_config"] = options.pop("config") or options.get("ssh_config")  # as older named clusters stored it
    manager = kind(*args, **options)
    manager.group_limits = limits
    return manager


def differing_options(one: ClusterManager, other: ClusterManager) -> list[str]:
    """The names of the options that the two managers were given with different values, or that only one was given."""

    def comparable(manager: ClusterManager, name: str) -> object:
        value = manager.made_with[1].get(name, ...)
        if callable(value):  # a copy from another process never equals its original
            return getattr(value, "__qualname__", type(value))
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    names = sorted({*one.made_with[1], *other.made_with[1]})
    return [name for name in names if comparable(one, name) != comparable(other, name)]


def with_more_memory(manager: ClusterManager) -> ClusterManager | None:
    """A manager for the items that ran out of this one's memory. None if they may have no more."""
    if manager.memory is None or manager.max_memory is None or manager.memory >= manager.max_memory:
        return None
    larger = copy.copy(manager)
    larger.n, larger.memory, larger.replace = 1, min(2 * manager.memory, manager.max_memory), False
    options = {name: value for name, value in manager.made_with[1].items() if name != "n"}
    larger.made_with = (), options | {"memory": f"{mebibytes(larger.memory)}M"}  # which reports show
    return larger


def with_resources(manager: ClusterManager, cpus: int, gpus: int, memory: int) -> ClusterManager:
    """A manager of one worker with at least these resources. Unless `memory` is given, it grows with the CPUs."""
    larger, own_cpus = copy.copy(manager), manager.cpus or 1
    larger.n, larger.replace, larger.max_memory, larger.cpus = 1, False, None, max(cpus, own_cpus)
    larger.memory = max(memory or (manager.memory or 0) * larger.cpus // own_cpus, manager.memory or 0) or None
    if gpus:
        larger.gpus, larger.workers_per_gpu = max(gpus, manager.gpus or 0), 1
    changed = {"cpus": larger.cpus, "gpus": larger.gpus, "memory": larger.memory and f"{mebibytes(larger.memory)}M"}
    options = {name: value for name, value in manager.made_with[1].items() if name not in ("n", "max_memory")}
    larger.made_with = (), options | {name: value for name, value in changed.items() if value}
    return larger


def option_words(item: str) -> list[str]:
    """One item of `options`, split as a shell would but with nothing expanded. Raises ValueError."""
    try:
        return shlex.split(item)
    except ValueError as error:
        raise ValueError(f"options: cannot read {item!r}: {error}") from None


def whole_number(name: str, value: int | None, *, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _gpus(value: int | float | str | None) -> tuple[str | None, int | None, int]:
    """The GPUs' type, how many a worker sees, and how many workers share each."""
    kind, number = None, value
    if isinstance(number, str):
        if not (found := re.fullmatch(r"(?:gpu:)?(?:([\w.-]+):)?(\d{1,6}|0?\.\d+)", number.strip(), re.ASCII)):
            raise ValueError(f"gpus takes a whole number, or a type and a number such as 'a100:1', not {value!r}")
        kind, number = found[1], float(found[2])
    if not isinstance(number, float):
        return kind, whole_number("gpus", number, least=0), 1
    if 0.001 <= number < 1:
        return kind, 1, int(1 / number + 1e-6)
    if not number.is_integer():
        raise ValueError(f"gpus must be a whole number, or a part of one GPU such as 0.25, not {value!r}")
    return kind, whole_number("gpus", int(number), least=0), 1


def _command(python: PathLike | Sequence[PathLike] | None) -> tuple[str | None, tuple[str, ...]]:
    if not isinstance(python, list | tuple):
        return _optional_path(cast(PathLike | None, python)), ()
    if not python or not all(isinstance(word, str | os.PathLike) and "\0" not in str(word) for word in python):
        raise ValueError(f"python takes a path, or a command's words such as ['env', 'python3'], not {python!r}")
    return os.fspath(python[0]), tuple(map(os.fspath, python[1:]))


def _optional_path(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


def _environment(given: Mapping[str, object]) -> dict[str, str]:
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"env: {name!r} is not a variable name (letters, digits and _, not starting with a digit)")
        if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
            raise ValueError(f"env: the value of {name} must be a number, a path or text without NUL")
    return {name: str(value) for name, value in given.items()}
