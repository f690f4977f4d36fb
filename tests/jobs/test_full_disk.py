"""A registry's disk fills up. The job's log is on it too, so only the exit code can tell."""

import os
import subprocess
import sys

import pytest

from managers import SlurmManager
from tests.jobs.support import PATIENCE
from tests.support import require
from tests.support.slurm_lab import slurm_lab
from workers import Registry, WorkersError


@pytest.fixture
def small_disk(tmp_path):
    require(sys.platform == "linux" and os.geteuid() == 0, "mounting a small disk needs root")
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def slurm(labs_wanted, small_disk, monkeypatch):
    """A lab of its own, since a lab's nodes see only what was mounted before they started."""
    with slurm_lab() as lab:
        monkeypatch.setenv("SLURM_CONF", str(lab.conf))
        yield lab


def fill(disk):
    subprocess.run(["sh", "-c", 'cat /dev/zero > "$0/ballast"', disk], stderr=subprocess.DEVNULL)


@pytest.mark.parametrize("when", ["before it starts", "while it runs"])
def test_the_job_says_so_and_can_be_resubmitted(slurm, small_disk, when):
    def work():
        if when == "while it runs" and not (small_disk / "made room").exists():
            fill(small_disk)
            print("x" * 10_000)
        return "x" * 100_000

    job = Registry(small_disk / "runs").submit(SlurmManager(options="--hold"), work)
    if when == "before it starts":
        fill(small_disk)
    slurm.run("scontrol", "release", job.id)
    with pytest.raises((WorkersError, OSError), match=r"is full|No space left"):
        job.result(PATIENCE)
    (small_disk / "ballast").rename(small_disk / "made room")
    os.truncate(small_disk / "made room", 0)
    assert len(job.resubmit(SlurmManager()).result(PATIENCE)) == 100_000
