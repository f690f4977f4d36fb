"""A private Grid Engine or HTCondor, made by tests/labs/scheduler-lab."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import require, wait_until

SCRIPT = Path(__file__).parents[1] / "labs" / "scheduler-lab"
_INSTALLED = {"gridengine": "/usr/sbin/sge_execd", "htcondor": "/var/lib/hpc-workers-tests/htcondor/.complete"}


class SchedulerLab:
    def __init__(self, folder):
        self.bin = folder / "bin"

    def run(self, command, *args, check=True):
        done = subprocess.run([self.bin / command, *args], capture_output=True, text=True, timeout=60)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def reset(self):
        self.delete_all()
        wait_until(lambda: not self.queue(), 60, "the queue to empty")


class GridEngineLab(SchedulerLab):
    def queue(self):
        return [line.split()[0] for line in self.run("qstat").splitlines()[2:]]

    def delete(self, id):
        self.run("qdel", id)

    def delete_all(self):
        self.run("qdel", "-u", "root", check=False)

    def requeue(self, id):
        self.run("qmod", "-f", "-rj", id)


class HTCondorLab(SchedulerLab):
    def queue(self):
        return self.run("condor_q", "-af", "ClusterId").split()

    def delete(self, id):
        self.run("condor_rm", id)

    def delete_all(self):
        self.run("condor_rm", "-all", check=False)

    def requeue(self, id):
        self.run("condor_vacate_job", id)


@contextlib.contextmanager
def scheduler_lab(system):
    """The lab ends when its input closes, and so even if the tests are killed."""
    require(os.path.exists(_INSTALLED[system]), f"needs {system}: run tests/labs/install-schedulers")
    require(os.geteuid() == 0, f"a private {system} needs root")
    # Not under pytest's folder: HTCondor's sockets need a short path.
    folder = Path(tempfile.mkdtemp(prefix=f"{system}-", dir="/tmp"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    try:
        with open(folder / "out", "w") as log, subprocess.Popen([SCRIPT, system, folder], stderr=log, **pipes) as lab:
            assert lab.stdout.readline() == b"ready\n", (folder / "out").read_text()
            yield {"gridengine": GridEngineLab, "htcondor": HTCondorLab}[system](folder)
    finally:
        shutil.rmtree(folder)
