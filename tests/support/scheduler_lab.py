"""A private Grid Engine, HTCondor, OpenPBS or Flux. Scripts in tests/labs make the first three."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import require, wait_until

SCRIPT = Path(__file__).parents[1] / "labs" / "scheduler-lab"
_INSTALLED = {"gridengine": "/usr/sbin/sge_execd", "htcondor": "/var/lib/hpc-workers-tests/htcondor/.complete"}
PBS_SERVER = shutil.which("pbs_server", path=f"{os.environ.get('PATH', '')}:/opt/pbs/sbin")
FLUX = shutil.which("flux-python") and shutil.which("flux")


class SchedulerLab:
    node = "node1"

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


class OpenPBSLab(SchedulerLab):
    def queue(self):
        return self.run("qselect").split()

    def delete(self, id):
        self.run("qdel", id)

    def delete_all(self):
        for id in self.queue():
            self.run("qdel", id, check=False)

    def requeue(self, id):
        self.run("qrerun", id)

    history = property(fset=lambda self, kept: self.run("qmgr", "-c", f"set server job_history_enable = {kept}"))

    def reset(self):
        super().reset()
        self.history = False  # forgets the jobs of this test
        self.history = True


class FluxLab(SchedulerLab):
    node = os.uname().nodename

    def queue(self):
        return self.run("flux", "jobs", "--no-header", "--format={id.dec}").split()

    def delete(self, id):
        self.run("flux", "cancel", id.partition("@")[0])

    def delete_all(self):
        self.run("flux", "cancel", "--all")

    def reset(self):
        super().reset()
        self.run("flux", "job", "purge", "--force", "--num-limit=0")


def scheduler_lab(system):
    require(os.path.exists(_INSTALLED[system]), f"needs {system}: run tests/labs/install-schedulers")
    require(os.geteuid() == 0, f"a private {system} needs root")
    return _lab(system, [SCRIPT, system], {"gridengine": GridEngineLab, "htcondor": HTCondorLab}[system])


def openpbs_lab():
    return _lab("openpbs", [SCRIPT.with_name("pbs-lab"), Path(PBS_SERVER).parents[1]], OpenPBSLab)


def flux_lab():
    """Four brokers, each of which takes this machine for a node of its own. Its `flux` needs no FLUX_URI."""
    wrapper = f'#!/bin/sh\\nFLUX_URI=%s exec {shlex.quote(FLUX)} "$@"\\n'
    serve = 'mkdir "$1/bin" && printf "$0" "$FLUX_URI" >"$1/bin/flux" && chmod +x "$1/bin/flux" && echo ready && cat'
    return _lab("flux", [FLUX, "start", "--test-size=4", "sh", "-c", serve, wrapper], FluxLab)


@contextlib.contextmanager
def _lab(system, command, kind):
    """The lab ends when its input closes, and so even if the tests are killed."""
    # Not under pytest's folder: HTCondor's sockets need a short path.
    folder = Path(tempfile.mkdtemp(prefix=f"{system}-", dir="/tmp"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    try:
        with open(folder / "out", "w") as log, subprocess.Popen([*command, folder], stderr=log, **pipes) as lab:
            assert lab.stdout.readline() == b"ready\n", (folder / "out").read_text()
            yield kind(folder)
    finally:
        shutil.rmtree(folder)
