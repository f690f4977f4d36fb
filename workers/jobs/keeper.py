"""The scheduler of LocalManager's jobs: one detached process for each submission."""

import contextlib
import json
import math
import os
import subprocess
import sys
import time
from collections import deque
from typing import Any

from managers import janitor
from managers.launch import ManagerError
from managers.local import LocalManager
from managers.local_shell import signal_group
from managers.script import NO_FOLDER, NO_INTERPRETER, script_command, worker_script
from managers.units import warning_time
from workers.errors import WorkersError
from workers.jobs import layout, processes
from workers.jobs.layout import Plan, Spec
from workers.store.records import Writer
from workers.threads import in_background
from workers.worker.environment import python_arguments

_TICK = 0.03
_CANCEL_PATIENCE = 5.0
"""How long a cancelled element has before it is killed. It ends by itself, but not while in its `setup` lines."""
_READY = b"ready\n"


def start(
    manager: LocalManager, root: str, submission: str, plan: Plan, spec: Spec, args: list[str], program: str
) -> list[str]:
    """Start a submission's keeper, and return the elements' ids once it is on record. Raises ManagerError."""
    if sys.platform == "win32":
        argv = [manager.python, *manager.python_arguments, *args]
        env, cwd = manager.worker_environment(), manager.cwd or os.getcwd()
    else:
        (argv, env), cwd = script_command(worker_script(manager, args)), None
    settings = {
        "root": root,
        "submission": submission,
        "ids": plan.local_ids(),
        "after": spec.after,
        "argv": argv,
        "env": env,
        "cwd": cwd,
        "input": program,
        "at_once": min(manager.n or 1, spec.max_running or manager.n or 1),
        "limit": manager.time and [manager.time, warning_time(manager.time, manager.warn_before)],
    }
    command, pipe = [sys.executable, *python_arguments(__name__, submission)], subprocess.PIPE
    keeper = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, **janitor.DETACHED)
    in_background(keeper.wait)
    assert keeper.stdin and keeper.stdout
    with keeper.stdout:
        with contextlib.suppress(OSError), keeper.stdin:
            keeper.stdin.write(json.dumps(settings).encode())
        printed = b""
        for line in keeper.stdout:
            if line == _READY:
                return plan.local_ids()
            printed += line
    raise ManagerError(f"The local job could not be started:\n{printed.decode(errors='replace')}")


class _Keeper:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._folder = f"{settings['root']}/{settings['submission']}"
        self._states = Writer(f"{self._folder}/keeper.states", private=False)
        self._note(process=processes.this_process())
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        """The number and process of each running element, by rank. The rank decides which GPUs it gets."""

    def run(self) -> None:
        self._await_dependencies()
        waiting = deque(range(len(self._settings["ids"])))
        kill_at = math.inf
        while waiting or self._running:
            if layout.is_cancelled(self._folder):
                waiting.clear()
                kill_at = min(kill_at, time.monotonic() + _CANCEL_PATIENCE)
            for rank in range(self._settings["at_once"]):
                if waiting and rank not in self._running:
                    self._start(waiting.popleft(), rank)
            time.sleep(_TICK)
            for rank, (number, process) in list(self._running.items()):
                if time.monotonic() > kill_at:
                    signal_group(process, force=True)
                if (code := process.poll()) is not None:
                    del self._running[rank]
                    signal_group(process, force=True)  # whatever it left behind
                    if code == layout.RUN_AGAIN:
                        waiting.append(number)
                    else:
                        self._note(element=number, code=code)

    def _await_dependencies(self) -> None:
        """Wait until the jobs in `after` have ended. Each element then sees for itself whether they succeeded."""
        if self._settings["after"]:
            from workers.jobs.store import RegistryAccess  # only now, so that other jobs start sooner

            with (
                contextlib.closing(RegistryAccess(self._settings["root"], None)) as store,
                contextlib.suppress(WorkersError),
            ):
                for name in self._settings["after"]:
                    for _ in store.looks(name):
                        if layout.is_cancelled(self._folder):
                            return

    def _start(self, number: int, rank: int) -> None:
        settings = self._settings
        told = {"JOB": settings["ids"][number], "ARRAY_INDEX": number, "LOCAL_RANK": rank}
        if settings["limit"]:
            told |= {"DEADLINE": time.time() + settings["limit"][0], "WARN_BEFORE": settings["limit"][1]}
        env = os.environ | {f"WORKERS_{name}": str(value) for name, value in told.items()} | settings["env"]
        self._note(element=number)
        try:
            with open(layout.log_file(self._folder, number), "ab") as log:
                options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, **janitor.DETACHED}
                process = subprocess.Popen(settings["argv"], env=env, cwd=settings["cwd"], **options)
        except OSError:
            self._note(element=number, code=NO_INTERPRETER if os.path.isdir(settings["cwd"] or ".") else NO_FOLDER)
            return
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(settings["input"].encode())
        self._running[rank] = number, process

    def _note(self, **facts: object) -> None:
        self._states.append([(facts, b"")])


def spawned(_: str) -> None:
    keeper = _Keeper(json.loads(sys.stdin.read()))
    with contextlib.suppress(OSError):  # the submitter may be gone already
        os.write(1, _READY)
    with open(os.devnull, "wb") as nothing:
        for descriptor in (1, 2):
            os.dup2(nothing.fileno(), descriptor)
    keeper.run()
