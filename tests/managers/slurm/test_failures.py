"""A launch that cannot work says why within seconds, and leaves nothing queued."""

import time

import pytest

from managers import SlurmManager
from tests.managers.slurm.support import modes
from workers import LaunchError, add_workers, worker_ids

SECOND_FAILS = '[ "${SLURM_ARRAY_TASK_ID:-$SLURM_PROCID}" != 1 ] || no-such-command'
FAILURES = {
    "partition": ({"partition": "nope"}, ["--partition=nope", "Invalid partition", "sinfo"]),
    "never starts": ({"partition": "short", "time": "1h"}, ["--time=60", "reason Partition", "less time"]),
    "too big": ({"cpus": 9}, ["--cpus-per-task=9", "sinfo"]),
    "flag": ({"options": ["--bogus"]}, ["unrecognized option '--bogus'", "options="]),
    "setup": ({"setup": "true\nls /nope\ntrue"}, ["setup line 2", "ls /nope", "No such file", "|| true"]),
    "interpreter": ({"python": "/nope/python"}, ["/nope/python was not found", "python="]),
    "folder": ({"cwd": "/nope"}, ["/nope does not exist", "cwd="]),
    "ends early": ({"python": "/bin/true"}, ["COMPLETED", "exit code 0", "on n"]),
    "some fail": ({"setup": SECOND_FAILS}, ["no-such-command: command not found"]),
}


@pytest.mark.parametrize("mode", ["srun", "array", pytest.param("sbatch", marks=pytest.mark.long)])
@pytest.mark.parametrize("failure", FAILURES)
def test_the_cause_is_named(slurm, cluster, mode, failure):
    options, expected = FAILURES[failure]
    began = time.monotonic()
    with pytest.raises(LaunchError) as caught:
        add_workers(SlurmManager(2, mode, **options))
    assert time.monotonic() - began < 10
    for text in [*expected, "srun" if mode == "srun" else "sbatch"]:
        assert text in str(caught.value)
    assert not worker_ids()
    slurm.wait_until_empty()


def test_min_workers_accepts_that_some_fail(slurm, cluster):
    assert len(add_workers(SlurmManager(3, setup=SECOND_FAILS), min_workers=2)) == 2


@modes("srun", "array")
def test_a_timeout_cancels_what_is_queued(slurm, cluster, mode):
    with pytest.raises((LaunchError, TimeoutError), match="BeginTime"):
        add_workers(SlurmManager(2, mode, options="--begin=now+600"), timeout=3)
    slurm.wait_until_empty()


def test_missing_commands_say_where_they_were_looked_for(cluster, tmp_path):
    with pytest.raises(LaunchError, match=f"(?s)`sbatch` was not found. Looked in {tmp_path}.*via="):
        add_workers(SlurmManager(1, bin_dir=tmp_path))
