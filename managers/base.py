"""The base of all managers, and the options that they all take."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from managers.group_limits import GroupLimits
from managers.launch import Launch, ManagerError, Request

PathLike = str | os.PathLike[str]
HASH_SEED = seed if (seed := os.environ.get("PYTHONHASHSEED", "")).isdecimal() else "0"
"""For all workers, so that they agree on the hash of a string, and on the order of a set."""


class Options(TypedDict, total=False):
    python: PathLike | None
    cwd: PathLike | None
    env: Mapping[str, str | int | float | PathLike] | None
    setup: str | Sequence[str] | None
    include: PathLike | Sequence[PathLike] | None
    cpus: int | None
    gpus: int | str | None
    max_calls: int | None


class ClusterManager(ABC):
    """Starts a command somewhere. A subclass writes `launch`.

    Args:
        n: how many workers.
        python: the workers' interpreter.
        cwd: their working folder.
        env: variables to set for them.
        setup: shell lines to run first. Any line that fails stops the launch.
        include: files, folders or package names to send along.
        cpus: CPUs for each worker. BLAS and OpenMP threads are capped at this, unless already set.
        gpus: GPUs for each worker. On Slurm and LSF also with their type, as in `"a100:1"`.
        max_calls: calls and map items after which a worker gets a fresh runner, under the same id.

    Raises:
        TypeError: an unknown option, with the nearest known one.
        ValueError: a value that cannot work.
    """

    option_types: type = Options
    """A TypedDict of the keyword options. A subclass that adds options names its own here."""
    loopback = False
    """Whether workers run on the driver's machine, where links need no TLS."""
    open_ended = False
    """Whether workers come and go by themselves, so that none is waited for."""
    replace = False
    """Whether the driver submits successors for workers that are lost or about to be."""
    max_calls: int | None = None
    knows_gpu_types = False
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
        self.python = _optional_path(options.get("python"))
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
        self.gpu_type, self.gpus = _gpus(options.get("gpus"))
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

    def worker_environment(self) -> dict[str, str]:
        """The user's variables, and the ones that tell a worker what it was granted."""
        granted = {"WORKERS_CPUS": self.cpus, "WORKERS_GPUS": self.gpus, "PYTHONHASHSEED": HASH_SEED}
        return {name: str(value) for name, value in granted.items() if value is not None} | self.env

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.n is None else self.n})"

    def _refuse_unknown(self, options: Mapping[str, object]) -> None:
        known = sorted(self.option_types.__annotations__)
        for name in options:
            if name not in known:
                import difflib

                from managers.synonyms import advice

                near = difflib.get_close_matches(name.removeprefix("slurm_"), known, n=1, cutoff=0.7)
                hint = advice(type(self).__name__, name, known) or "".join(f"Did you mean {one!r}?" for one in near)
                guess = f" {hint}" if hint else ""
                raise TypeError(f"{type(self).__name__} has no option {name!r}.{guess} It takes {', '.join(known)}.")


def remade(kind: type[ClusterManager], args: Any, options: Any, limits: GroupLimits) -> ClusterManager:
    """A manager from another machine, as its arguments make it on this one."""
    manager = kind(*args, **options)
    manager.group_limits = limits
    return manager


def whole_number(name: str, value: int | None, *, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _gpus(value: int | str | None) -> tuple[str | None, int | None]:
    """Their type and their number."""
    if not isinstance(value, str):
        return None, whole_number("gpus", value, least=0)
    if not (found := re.fullmatch(r"(?:gpu:)?(?:([\w.-]+):)?(\d{1,6})", value.strip(), re.ASCII)):
        raise ValueError(f"gpus takes a whole number, or a type and a number such as 'a100:1', not {value!r}")
    return found[1], int(found[2])


def _optional_path(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


def _environment(given: Mapping[str, object]) -> dict[str, str]:
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"env: {name!r} is not a variable name (letters, digits and _, not starting with a digit)")
        if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
            raise ValueError(f"env: the value of {name} must be a number, a path or text without NUL")
    return {name: str(value) for name, value in given.items()}
