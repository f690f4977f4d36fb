"""A small scheduler in a thread of the test. A subclass adds commands, as methods named `do_COMMAND`."""

import contextlib
import itertools
import json
import os
import signal
import socketserver
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field

GRACE = 1.0
"""From the first signal to SIGKILL."""
_CLIENT = """\
#!{python} -ISE
import json, os, socket, sys
name = os.path.basename(sys.argv[0])
with socket.socket(socket.AF_UNIX) as engine:
    engine.connect({path!r})
    asked = [name, sys.argv[1:], sys.stdin.read() if "sub" in name else "", dict(os.environ)]
    engine.sendall(json.dumps(asked).encode() + b"\\n")
    code, out, err = json.load(engine.makefile())
sys.stdout.write(out), sys.stderr.write(err), sys.exit(code)
"""


class Refusal(Exception):
    """The exit code, and the text for standard error."""


@dataclass
class Task:
    """A job, or one element of an array."""

    number: int
    index: int | None
    name: str
    script: str
    env: dict
    flags: dict
    limit: float | None = None
    cap: int | None = None
    after: list = field(default_factory=list)
    """Pairs: a task, and whether it must succeed."""
    stuck: str | None = None
    """Why it does not start: "held", "too big", "busy" or "dependency failed"."""
    state: str = "queued"
    stopped: str | None = None
    """Why it was signalled: "deleted", "time" or "requeue"."""
    code: int | None = None
    runs: int = 0
    process: subprocess.Popen | None = None
    since: float = 0.0

    @property
    def id(self):
        return str(self.number) if self.index is None else f"{self.number}[{self.index}]"

    @property
    def blocked(self):
        return any(task.state != "ended" for task, _ in self.after)


class Engine:
    signals = (signal.SIGTERM,)
    """What a deleted job is sent."""
    time_signal = signal.SIGTERM
    node, cpus = "node1", 16
    away = None
    """The Refusal of every command while `down`."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.tasks, self.commands = [], []
        self.down = self.busy = self._closed = False
        self._numbers = itertools.count(101)
        self._lock = threading.RLock()
        self.bin.mkdir()
        for name in dir(self):
            if name.startswith("do_"):
                (self.bin / name[3:]).write_text(_CLIENT.format(python=sys.executable, path=str(folder / "socket")))
                (self.bin / name[3:]).chmod(0o755)
        self._server = socketserver.UnixStreamServer(str(folder / "socket"), self._answer)
        self._server.timeout = 0.05
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self._closed = True
        self._thread.join()
        self._server.server_close()
        for task in self.tasks:
            if task.state == "running":
                self._signal(task, signal.SIGKILL)
                task.process.wait()

    def queue(self):
        return [task.id for task in self.tasks if task.state != "ended"]

    def requeue(self, id):
        self.stop(self.named(id), "requeue")

    def delete(self, id):
        self.stop(self.named(id), "deleted")

    def named(self, id):
        """The tasks that `12`, `12[]`, `12[3]` or any of those with `.server` stands for."""
        id = id.partition(".")[0].removesuffix("[]")
        return [task for task in self.tasks if id in (task.id, str(task.number))]

    def add(self, indices, env, cpus=1, stuck=None, **fields):
        number = next(self._numbers)
        stuck = stuck or ("too big" if cpus > self.cpus else None)
        self.tasks += [Task(number, index, env=env(number, index), stuck=stuck, **fields) for index in indices]
        return number

    def stop(self, tasks, why):
        with self._lock:
            for task in tasks:
                if task.state == "queued":
                    task.state, task.stopped = "ended", why
                elif task.state == "running" and not task.stopped:
                    task.stopped, task.since = why, time.monotonic()
                    for number in [self.time_signal] if why == "time" else self.signals:
                        self._signal(task, number)

    def _serve(self):
        while not self._closed:
            self._server.handle_request()
            with self._lock:
                for task in self.tasks:
                    if task.state == "queued":
                        self._consider(task)
                    elif task.state == "running":
                        self._watch(task)

    def _answer(self, connection, *_):
        name, args, stdin, self.callers_env = json.loads(connection.makefile().readline())
        self.commands.append([name, *args])
        try:
            if self.down:
                raise self.away
            with self._lock:
                answer = getattr(self, f"do_{name}")(args, stdin)
        except Refusal as refusal:
            answer = refusal.args[0], "", refusal.args[1] + "\n"
        with contextlib.suppress(OSError):
            connection.sendall(json.dumps(answer).encode())

    def _consider(self, task):
        if any(must and other.state == "ended" and other.code != 0 for other, must in task.after):
            task.stuck = "dependency failed"
        running = sum(other.number == task.number and other.state == "running" for other in self.tasks)
        if self.busy or task.stuck or task.blocked or (task.cap and running >= task.cap):
            return
        path = self.folder / f"{task.id}.sh"
        path.write_text(task.script)
        env = {"HOME": os.environ["HOME"], "PATH": "/usr/bin:/bin", **task.env}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        task.process = subprocess.Popen(["bash", path], env=env, cwd=env["HOME"], start_new_session=True, **quiet)
        task.state, task.stopped, task.since, task.runs = "running", None, time.monotonic(), task.runs + 1

    def _watch(self, task):
        elapsed = time.monotonic() - task.since
        if (code := task.process.poll()) is not None:
            self._signal(task, signal.SIGKILL)
            task.state, task.code = ("queued", None) if task.stopped == "requeue" else ("ended", code)
        elif task.stopped and elapsed > GRACE:
            self._signal(task, signal.SIGKILL)
        elif task.limit and elapsed > task.limit:
            self.stop([task], "time")

    @staticmethod
    def _signal(task, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(task.process.pid, number)


def read_flags(args, with_value, bare, usage):
    """The values of each flag, and the words that follow the flags."""
    flags, args = {}, list(args)
    while args and args[0].startswith("-"):
        name = args.pop(0)
        if name not in (*with_value.split(), *bare.split()):
            raise Refusal(2, usage.format(name))
        flags.setdefault(name, []).append(args.pop(0) if name in with_value.split() else "")
    return flags, args
