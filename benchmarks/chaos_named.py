"""Chaos for named maps, whose script and coordinator are killed too. Its main is that script."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.chaos_values import Traffic
from benchmarks.faults import Faults
from benchmarks.processes import ROOT
from benchmarks.workload import SHAPES, expected, item
from managers import SlurmManager
from workers import WorkerLost, WorkersError, add_workers, attach, cluster_folder, pmap
from workers.protocol.codec import unpack
from workers.store import records, results

NAME, GROUP_SIZE = "chaos", 2
_MODES = ("sbatch", "array")
_NUMBERS_PER_MAP = max(shape.items for shape in SHAPES)


def join():
    cluster = attach(NAME, lease="10m")
    managers = {mode: SlurmManager(GROUP_SIZE, mode, replace=True, time="2h") for mode in _MODES}
    return cluster, [add_workers(manager, name=mode, min_workers=0) for mode, manager in managers.items()]


def work_of(folder, number):
    shape = SHAPES[number % len(SHAPES)]
    first = number * _NUMBERS_PER_MAP
    return functools.partial(item, str(folder / "runs"), shape), range(first, first + shape.items), shape


def keep_mapping(folder):
    """One map after another. Each gets a line in `checked` once all its results have been found right."""
    cluster, _ = join()
    traffic = Traffic(loss=WorkersError)  # its handles and channels go with their coordinator
    traffic.start()
    while not (folder / "finish").exists() and not traffic.error:
        number = len((folder / "checked").read_text().splitlines())
        for name in set(cluster.saved) - {str(number)}:
            del cluster.saved[name]
        work, numbers, shape = work_of(folder, number)
        found = pmap(work, numbers, name=str(number), on_error=lambda error: type(error) is WorkerLost and "lost")
        assert all(result in ((one, expected(one, shape)), "lost") for one, result in zip(numbers, found, strict=True))
        with open(folder / "checked", "a") as checked:
            print(len(found), found.count("lost"), file=checked)
    while not traffic.stop():
        time.sleep(0.05)
    if traffic.error:
        raise traffic.error


class NamedFaults(Faults):
    """It keeps a script running, and is a second client itself."""

    def __init__(self, lab):
        super().__init__(lab, GROUP_SIZE)
        self._folder, self._script = lab.scratch, None
        for name in ("runs", "checked"):
            (self._folder / name).touch()
        os.environ["XDG_STATE_HOME"] = str(self._folder / "state")
        self._runs_when_recorded = {}
        self.cluster, self.groups = join()
        self.callback(lambda: self._script and self._script.kill())

    def kill_client(self, group, worker):
        self._script.kill()
        self._script.wait()

    def kill_coordinator(self, group, worker):
        claim = cluster_folder.look(NAME)
        (coordinator := psutil.Process(claim["pid"])).kill()
        coordinator.wait(30)
        with contextlib.suppress(
            FileNotFoundError
        ):  # a script that was just starting has made a successor, and tidies up
            recorded, runs = list(self._recorded(Path(claim["folder"]))), self._runs()
            self._runs_when_recorded = {number: runs[number] for number in recorded} | self._runs_when_recorded
        self.cluster.__exit__()
        self.keep_script_running()
        self.cluster, self.groups = join()

    def keep_script_running(self):
        if self._script is not None and self._script.poll() not in (None, 0, -signal.SIGKILL, _CUT_OFF):
            raise SystemExit("FAILED: the script found a wrong result, or met an error")
        if self._script is None or self._script.poll() not in (None, 0):
            self._script = subprocess.Popen([sys.executable, "-m", __name__, self._folder], cwd=ROOT)

    def progress(self):
        self.keep_script_running()
        return (self._folder / "runs").stat().st_size

    def has_finished(self):
        (self._folder / "finish").touch()
        self.keep_script_running()
        return self._script.poll() == 0

    def outcome(self):
        """Counts of maps, items, items given up and items begun again, and those begun again once recorded."""
        runs, maps = self._runs(), [line.split() for line in (self._folder / "checked").read_text().splitlines()]
        again = [number for number, count in self._runs_when_recorded.items() if runs[number] > count]
        totals = [sum(map(int, column)) for column in zip(*maps, strict=True)]
        return len(maps), *totals, sum(count > 1 for count in runs.values()), again

    def _runs(self):
        return Counter(map(int, (self._folder / "runs").read_text().split()))

    def _recorded(self, home):
        numbers = {}
        for path in home.glob("maps/" + "?" * 32):
            with open(path, "rb") as file:
                reader = records.Reader(file, str(path))
                (name, map_id, *_), _ = unpack(reader.body(record := next(iter(reader)))[: record.label[0][0]])
            numbers[map_id] = work_of(self._folder, int(name))[1]
        for path in home.glob("results/*/*.v2.records"):
            with open(path, "rb") as file:
                blocks = [results.Block(*body) for kind, body in results.Scan(file, str(path)) if kind == results.BLOCK]
            for block in blocks if path.parent.name in numbers else ():
                yield from (numbers[path.parent.name][index] for index in results.column(block, "indices"))


_CUT_OFF = 75
KINDS = [
    *[NamedFaults.kill_client] * 3,
    *[NamedFaults.kill_coordinator] * 3,
    Faults.kill_runner,
    Faults.kill_supervisor,
    Faults.reset_link,
    Faults.requeue_job,
]

if __name__ == "__main__":
    try:
        keep_mapping(Path(sys.argv[1]))
    except WorkersError as error:
        if "attach again" not in str(error):
            raise
        sys.exit(_CUT_OFF)
