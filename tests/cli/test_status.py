"""`workers status` and `workers cancel`, on a real Slurm."""

import json
import sys

import pytest

from managers import SlurmManager
from tests.cli.support import workers
from tests.managers.queues.support import slurm_file
from workers import Cluster, add_workers


def listed(*words, **options):
    return json.loads(workers("status", "--json", *words, **options).stdout)


def test_only_our_own_jobs_are_listed_and_cancelled(queue_file, slurm):
    queue_file(slurm_file("partition: main"))
    unrelated = slurm.submit("--hold", "--job-name=workers-comp")
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "sbatch", "--chdir=/", "--parsable"]
    foreign = slurm.run(*as_nobody, "--hold", "--job-name=workers-0123456789ab", "--wrap=true")
    detached = slurm.submit("--hold", "--job-name=workers-job-0123456789ab-1")
    with Cluster():
        add_workers(SlurmManager(3, "array", options="--hold"), min_workers=0)
        jobs = listed()["jobs"]
        array = jobs[1]["id"].partition("_")[0]
        assert [job["id"] for job in jobs] == [detached, f"{array}_0", f"{array}_1", f"{array}_2"]
        assert [jobs[1][key] for key in ("kind", "state", "scheduler")] == ["workers", "queued", "Slurm"]
        assert "JobHeld" in workers("status").stdout

        for stranger in (unrelated, foreign):
            assert "Nothing was cancelled" in workers("cancel", array, stranger, status=1).stderr
        assert len(slurm.queue()) == 6

        assert workers("cancel", f"{array}_1").stdout.startswith(f"cancelled {array}_1 ")
        assert len(slurm.queue()) == 5
        assert "Detached jobs left alone: 1" in workers("cancel", "--all").stdout
        assert set(slurm.queue()) == {unrelated, foreign, detached}
    workers("cancel", "workers-job-0123456789ab-1")
    assert workers("status").stdout == "You have no hpc-workers jobs.\n"


def test_a_cluster_that_cannot_be_asked_hides_no_other(queue_file, slurm):
    queue_file(slurm_file("prefix: 'false'"))
    job = slurm.submit("--hold", "--job-name=workers-0123456789ab")
    answer = listed(status=1)
    assert [found["id"] for found in answer["jobs"]] == [job]
    assert "prefix line 1 failed" in answer["problems"][0]
    queue_file("queues: [")
    assert [found["id"] for found in listed(status=1)["jobs"]] == [job]


def test_behind_ssh(queue_file, slurm, start_sshd):
    server = start_sshd(env=slurm.env)
    job = slurm.submit("--hold", "--array=0-1", "--job-name=workers-0123456789ab")
    far = ["--on", "slurm", "-o", f"via={server.host}", "-o", f"ssh_config={server.config}"]
    assert [found["via"] for found in listed(*far)["jobs"]] == [server.host] * 2
    workers("cancel", job, *far)
    assert not slurm.queue()


def test_without_a_scheduler(queue_file, monkeypatch):
    monkeypatch.setenv("PATH", sys.prefix)
    assert "No scheduler is on PATH" in workers("status", status=1).stderr
    assert "has no queue of jobs" in workers("status", "--on", "local", status=1).stderr


@pytest.mark.long
def test_two_clusters_with_equal_job_numbers(queue_file, slurm_pair):
    east, west = slurm_pair
    here = east.submit("--hold", "--job-name=workers-aaaaaaaaaaaa")
    there = west.submit("--hold", "--job-name=workers-bbbbbbbbbbbb")
    while int(here) != int(there):
        behind, name = (east, "a") if int(here) < int(there) else (west, "b")
        behind.run("scancel", min(here, there, key=int))
        job = behind.submit("--hold", f"--job-name=workers-{name * 12}")
        here, there = (job, there) if behind is east else (here, job)
    assert [job["id"] for job in listed()["jobs"]] == [here, f"{there}@west"]
    workers("cancel", f"{there}@west")
    assert (east.queue(), west.queue()) == ([here], [])


def test_jobs_of_a_split_or_repeated_submission_are_ours_too(queue_file, slurm):
    ours = [slurm.submit("--hold", f"--job-name=workers-0123456789ab{end}") for end in ("-0", "-try2", "-40-try3")]
    other = slurm.submit("--hold", "--job-name=workers-0123456789ab-notes")
    assert [job["id"] for job in listed()["jobs"]] == ours
    workers("cancel", "--all")
    assert slurm.queue() == [other]
    slurm.run("scancel", other)
