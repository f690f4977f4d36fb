"""The scheduler of LocalManager's jobs: one detached process for each submission."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from typing import Any

from managers import janitor
from managers.batch import JobInfo
from managers.launch import Ending, ManagerError, State, Status
from managers.local import LocalManager
from managers.script import NO_FOLDER, NO_INTERPRETER, script_command, worker_script
from managers.units import warning_time
from workers.errors import WorkersError
from workers.jobs import layout, processes
from workers.jobs.history import Submission
from workers.jobs.layout import Plan, Spec
from workers.journal.records import Writer
from workers.node.spawning import python_arguments
from workers.threads import in_background

_TICK = 0.03
_CANCEL_PATIENCE = 5.0
"""An element sees a cancellation and ends by itself, but not while it is still in its `setup` lines."""
_READY = b"ready\n"


def start(
    manager: LocalManager, root: str, submission: str, plan: Plan, spec: Spec, args: list[str], program: str
) -> list[str]:
    """Returns the ids once the keeper is on record. Raises ManagerError."""
    if sys.platform == "win32":
        argv, env, cwd = [manager.python, *args], manager.worker_environment(), manager.cwd or os.getcwd()
    else:
        (argv, env), cwd = script_command(worker_script(manager, args)), None
    order = {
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
            keeper.stdin.write(json.dumps(order).encode())
        printed = b""
        for line in keeper.stdout:
            if line == _READY:
                return plan.local_ids()
            printed += line
    raise ManagerError(f"The local job could not be started:\n{printed.decode(errors='replace')}")


def is_running(submission: Submission) -> bool | None:
    """Whether its keeper is. None if that is on another host."""
    return processes.is_alive(submission.keeper[0]["process"]) if submission.keeper else False


def listing(submission: Submission, *, remote: bool) -> list[JobInfo]:
    """What a scheduler would say of each element."""
    host = submission.keeper[0]["process"][0]
    alive = None if remote else is_running(submission)
    latest = {facts["element"]: facts for facts in submission.keeper if "element" in facts}
    infos = []
    for number, id in enumerate(submission.plan.local_ids()):
        code, run = latest.get(number, {}).get("code"), submission.elements[number].last_run
        if code is not None:
            status = Status(State.ENDED, "ended", Ending.EXITED)
        elif alive is None:
            status = Status(State.UNKNOWN, f"it is a local job of {host}, and only there can its process be seen")
        elif alive:
            status = Status(State.RUNNING) if number in latest else Status(State.QUEUED, "waiting for its turn")
        elif run and processes.is_alive(run["process"]):
            status = Status(State.RUNNING)
        else:
            status = Status(State.ENDED, "its processes are gone", Ending.NODE_FAILURE)
        infos.append(JobInfo(id, status, submission.plan.name, host, code))
    return infos


class _Keeper:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = order
        self._folder = f"{order['root']}/{order['submission']}"
        self._states = Writer(f"{self._folder}/keeper.states")
        self._note(process=processes.this_process())
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        """By rank, which says whose GPUs are whose."""

    def run(self) -> None:
        self._await_dependencies()
        waiting = deque(range(len(self._order["ids"])))
        kill_at = math.inf
        while waiting or self._running:
            if self._is_cancelled():
                waiting.clear()
                kill_at = min(kill_at, time.monotonic() + _CANCEL_PATIENCE)
            for rank in range(self._order["at_once"]):
                if waiting and rank not in self._running:
                    self._start(waiting.popleft(), rank)
            time.sleep(_TICK)
            for rank, (number, process) in list(self._running.items()):
                if time.monotonic() > kill_at:
                    _kill_group(process)
                if (code := process.poll()) is not None:
                    del self._running[rank]
                    _kill_group(process)  # whatever it left behind
                    if code == layout.RUN_AGAIN:
                        waiting.append(number)
                    else:
                        self._note(element=number, code=code)

    def _await_dependencies(self) -> None:
        """Until they have ended. Each element then sees for itself whether they succeeded."""
        if self._order["after"]:
            from workers.jobs.store import Store

            with contextlib.closing(Store(self._order["root"], None)) as store, contextlib.suppress(WorkersError):
                for name in self._order["after"]:
                    for _ in store.looks(name):
                        if self._is_cancelled():
                            return

    def _start(self, number: int, rank: int) -> None:
        order = self._order
        told = {"JOB": order["ids"][number], "ARRAY_INDEX": number, "LOCAL_RANK": rank}
        if order["limit"]:
            told |= {"DEADLINE": time.time() + order["limit"][0], "WARN_BEFORE": order["limit"][1]}
        env = os.environ | {f"WORKERS_{name}": str(value) for name, value in told.items()} | order["env"]
        self._note(element=number)
        try:
            with open(layout.log_file(self._folder, number), "ab") as log:
                streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                process = subprocess.Popen(order["argv"], env=env, cwd=order["cwd"], **(streams | janitor.DETACHED))
        except OSError:
            self._note(element=number, code=NO_INTERPRETER if os.path.isdir(order["cwd"] or ".") else NO_FOLDER)
            return
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(order["input"].encode())
        self._running[rank] = number, process

    def _note(self, **facts: object) -> None:
        self._states.append([(facts, b"")])

    def _is_cancelled(self) -> bool:
        return os.path.exists(f"{self._folder}/cancelled.json") or not os.path.exists(self._folder)


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def spawned(_: str) -> None:
    keeper = _Keeper(json.loads(sys.stdin.read()))
    with contextlib.suppress(OSError):  # the submitter may be gone already
        os.write(1, _READY)
    with open(os.devnull, "wb") as nothing:
        for descriptor in (1, 2):
            os.dup2(nothing.fileno(), descriptor)
    keeper.run()
