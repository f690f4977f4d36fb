"""Detached jobs on real Slurm, without accounting."""

import concurrent.futures
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from managers import LocalManager, SlurmManager
from tests.cli.support import workers
from tests.jobs.support import PATIENCE, count_runs, printed, requeue_twice, until_file
from tests.support import run_script, wait_until, write_script
from workers import LaunchError, Registry, WorkerLost

HELD = {"options": "--hold"}


@pytest.fixture
def registry(use_slurm, registry):
    """Depends on the lab, so that its jobs are cancelled first."""
    return registry


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """Puts shell lines in place of one of Slurm's commands. `$real` is the command itself."""
    folder = tmp_path / "bin"
    folder.mkdir()
    real = {name: shutil.which(name) for name in ("sbatch", "squeue", "scontrol")}
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def put(name, lines):
        (folder / name).write_text(f"#!/bin/sh\nreal={real[name]}\n{lines}\n")
        (folder / name).chmod(0o755)

    return put


def test_a_map_is_one_capped_array_and_others_wait_for_it(slurm, registry, tmp_path):
    fits = registry.map(SlurmManager(), until_file, ["go"] * 3, chunk_size=2, max_running=1)
    report = registry.run(SlurmManager(time="5m"), "echo in $SLURM_JOB_ID", after=fits)
    local = registry.run(LocalManager(), "true", after=fits)
    with pytest.raises(ValueError, match="not on the same cluster"):
        registry.run(SlurmManager(), "true", after=local)
    printed(fits, "begun")
    wait_until(lambda: "JobArrayTaskLimit" in fits.status().items[2].reason and "Dependency" in report.reason)
    assert sorted(slurm.queue()) == sorted([f"{fits.id}_0", f"{fits.id}_1", report.id])
    assert fits.counts() == {"queued": 2, "running": 1} and fits.reason.startswith("on n")
    (tmp_path / "go").touch()
    assert (report.result(PATIENCE), local.result(PATIENCE), fits.result(0)) == (0, 0, ["", "", ""])
    assert report.logs() == f"in {report.id}\n"


def test_all_jobs_cost_one_query_and_finished_ones_none(slurm, registry, tmp_path, wrap):
    jobs = [registry.map(SlurmManager(**HELD), abs, range(2000 * n + 1)) for n in range(3)]
    after = registry.run(SlurmManager(), "true", after=jobs)
    wrap("squeue", f'echo >>{tmp_path}/queries; exec $real "$@"')
    statuses = Registry(registry.folder).status()
    assert statuses[jobs[2].name].counts == {"queued": 4001} and "JobHeld" in statuses[jobs[0].name].reason
    assert (tmp_path / "queries").read_text() == "\n"
    for job in (after, *jobs):
        job.cancel()
    slurm.wait_until_empty()
    (tmp_path / "queries").unlink()
    assert {status.state for status in Registry(registry.folder).status().values()} == {"cancelled"}
    assert not (tmp_path / "queries").exists()


def test_refused_and_hopeless_jobs_are_explained(slurm, registry):
    with pytest.raises(LaunchError, match=r"(?s)'fit' was not submitted.*nvalid partition"):
        registry.submit(SlurmManager(partition="nope"), abs, 1, name="fit")
    assert not list(registry)
    job = registry.submit(SlurmManager(partition="short", time="1h"), abs, 1, name="fit")
    with pytest.raises(LaunchError, match=r"can never start.*Partition.*less time"):
        job.result(PATIENCE)
    assert job.state == "queued"


@pytest.mark.long
def test_scancel_is_respected_and_remembered(slurm, registry, wrap):
    job = registry.submit(SlurmManager(), count_runs, "go")
    printed(job, "run 1")
    slurm.run("scancel", job.id)
    with pytest.raises(concurrent.futures.CancelledError, match="cancelled in Slurm"):
        job.result(PATIENCE)
    assert not slurm.queue()
    wrap("squeue", "exit 0")
    assert Registry(registry.folder)[job.name].state == "cancelled"


@pytest.mark.long
def test_nodes_that_cannot_requeue_go_on_in_successors_and_then_by_resubmit(slurm, registry, wrap):
    wrap("sbatch", 'exec $real "$@"')
    job = registry.submit(SlurmManager(env={"PATH": "/nowhere"}), requeue_twice, successors=1)
    with pytest.raises(WorkerLost, match=r"could not be requeued: .*scontrol could not be run.*`resubmit` goes on"):
        job.result(PATIENCE)
    assert job.logs().count("starts") == 2
    assert job.resubmit().result(PATIENCE) == 3


def test_a_command_is_not_started_again_after_the_signal_of_its_time_limit(slurm, registry):
    nearly_over = "export WORKERS_DEADLINE=$(date +%s)"
    job = registry.run(SlurmManager(time="5m", setup=nearly_over), "echo begun; exec sleep 99")
    printed(job, "begun")
    slurm.run("scancel", "--batch", "--signal=TERM", job.id)
    with pytest.raises(WorkerLost, match="reached its time limit"):
        job.result(PATIENCE)
    slurm.wait_until_empty()


@pytest.mark.long
def test_an_item_that_runs_out_of_memory_can_be_given_more(slurm_cgroup, registry):
    job = registry.map(SlurmManager(memory="150M"), lambda size: len(b"x" * size), [300 << 20, 1], chunk_size=2)
    with pytest.raises(WorkerLost, match=r"ran out of memory \(the limit is 150 MiB\)"):
        job.result(PATIENCE)
    assert job.resubmit(SlurmManager(memory="600M")).result(PATIENCE) == [300 << 20, 1]


def test_nodes_that_cannot_see_the_folder_say_so(slurm_netns, tmp_path):
    folder = slurm_netns.scratch / "registry"
    source = f"""
        from managers import SlurmManager
        from workers import Registry
        job = Registry({str(folder)!r}).submit(SlurmManager(), abs, 1)
        print(job.wait(80).state, job.reason)
    """
    told = run_script(tmp_path, source, prefix=slurm_netns.prefix).stdout
    assert told.startswith("failed Job ") and all(part in told for part in (" on n", "exit code 95", str(folder)))


def test_late_files_and_a_silent_scheduler_lose_no_job(slurm, registry, tmp_path, wrap, monkeypatch):
    job = registry.submit(SlurmManager(), abs, -5)
    job.wait(PATIENCE)
    slurm.wait_until_empty()
    files = registry.folder / "jobs" / job.name / "1" / "0"
    files.rename(tmp_path / "late")
    wrap("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert "Slurm did not answer" in Registry(registry.folder)[job.name].reason
    wrap("squeue", 'exec $real "$@"')
    wait_until(lambda: "waiting for its files" in job.reason)
    assert job.resubmit().state == "running" and not slurm.queue()
    with monkeypatch.context() as later:
        later.setattr("workers.jobs.layout.FILE_DELAY", 0)
        assert job.state == "lost"
    (tmp_path / "late").rename(files)
    assert job.result(0) == 5


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_submitter_killed_around_sbatch_submits_nothing_twice(slurm, registry, tmp_path, wrap, monkeypatch, moment):
    sbatch = f'echo >>{tmp_path}/submitted; $real "$@"'
    trial = 'case "$*" in *--test-only*) exec $real "$@";; esac'  # asks for the site's limits, and submits nothing
    wrap("sbatch", f"{trial}; {sbatch if moment == 'after' else ':'}; kill -9 $PPID")
    source = f"""
        from managers import SlurmManager
        from workers import Registry
        Registry({str(registry.folder)!r}).map(SlurmManager(), abs, [-1, -2], name="once")
    """
    assert run_script(tmp_path, source, check=False).returncode == -signal.SIGKILL
    wrap("sbatch", f"{trial}; {sbatch}")
    monkeypatch.setattr("workers.jobs.status.ORPHAN_TIME", 0)
    assert registry.map(SlurmManager(), abs, [-1, -2], name="once").result(PATIENCE) == [1, 2]
    assert (tmp_path / "submitted").read_text() == "\n"


def test_a_registry_behind_ssh(slurm, start_sshd, tmp_path, monkeypatch):
    sshd = start_sshd(env=slurm.env)
    login = {"via": sshd.host, "ssh_config": sshd.config}
    (tmp_path / "no.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no.conf"))  # Slurm's commands would fail here
    monkeypatch.chdir(tmp_path)

    def work(size):
        print("making", size)
        return bytes(max(size, 0) if Path("mended").exists() else size)

    with Registry("~/runs") as registry:
        registry.map(SlurmManager(**login), work, [5 << 20, -1], name="sizes", chunk_size=2)
        assert list(registry) == ["sizes"]
    assert (sshd.home / "runs/jobs/sizes").is_dir()
    with Registry("~/runs", **login) as registry:
        job = registry["sizes"]
        with pytest.raises(ValueError, match="negative count"):
            job.result(PATIENCE)
        assert job.logs(0) == f"making {5 << 20}\n" and sshd.logins() == 2
        (tmp_path / "mended").touch()
        sshd.drop_logins()
        assert job.resubmit().result(PATIENCE) == [bytes(5 << 20), b""]
        held = registry.run(SlurmManager(**HELD), "true")
        assert held.state == "queued" and held.cancel()
    slurm.wait_until_empty()


@pytest.mark.long
@pytest.mark.timeout(400)
def test_the_training_example_survives_preemption_and_its_time_limit(slurm, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("date", "grep", "id", "mkdir", "sh", "tr", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    # The job inherits this PATH, so Slurm's folder must be on it only as far as sbatch.
    (tmp_path / "login").mkdir()
    for name in ("scancel", "scontrol", "squeue", "srun"):
        (tmp_path / "login" / name).symlink_to(shutil.which(name))
    (tmp_path / "login/sbatch").write_text(f'#!/bin/sh\nPATH={tools} exec {shutil.which("sbatch")} "$@"\n')
    (tmp_path / "login/sbatch").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path / 'login'}:{os.environ['PATH']}"}

    def example(*words):
        argv = [sys.executable, Path(__file__).parents[2] / "examples/training.py", *words, "--epochs=330"]
        return subprocess.run(argv, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    example("submit", "--slurm=main", "--time=1m")
    job = Registry(tmp_path / "training-runs")["train"]
    wait_until(lambda: "warnings" in slurm.run("squeue", "--steps") and "starting" in job.logs(), PATIENCE)
    urgent = slurm.submit("--partition=high", "--nodes=3", "--exclusive", command="true")
    printed(job, "stopping")
    assert "PENDING" in slurm.run("squeue", "--jobs", urgent, "--format=%T")  # it stopped within the grace time
    collected = example("collect")
    assert collected.splitlines()[-1] == example("direct").splitlines()[-1]
    assert collected.count("starting at epoch") >= 3 and collected.count("starting at epoch 0\n") == 1
    assert "asking to be requeued" in collected


def test_the_queue_shows_a_jobs_own_name_and_namesakes_stay_apart(slurm, registry, tmp_path):
    ours = registry.run(SlurmManager(**HELD), "true", name="fits, é=1")
    other = Registry(tmp_path / "other").run(SlurmManager(**HELD), "true", name="fits, é=1")
    digits = registry.run(SlurmManager(**HELD), "true", name="2nd")
    names = slurm.run("squeue", "--noheader", "--sort=i", "--format=%j").split()
    assert [name.partition(".")[0] for name in names] == ["fits____1", "fits____1", "job_2nd"]
    assert names[0] in workers("status", "--on", "slurm").stdout
    assert "whole name" in workers("cancel", "fits____1", "--on", "slurm", status=1).stderr
    ours.cancel()
    workers("cancel", names[2], "--on", "slurm")
    wait_until(lambda: slurm.queue() == [other.id])
    assert digits.state == "cancelled"


def test_a_sweep_is_mended_from_the_command_line_with_more_memory(slurm, registry, tmp_path):
    source = f"""
        import os, threading, managers, workers
        def fit(x):
            return os.environ["SLURM_MEM_PER_NODE"] if x else threading.Event().wait()
        manager = managers.SlurmManager(2, memory="200M")
        workers.Registry({str(registry.folder)!r}).map(manager, fit, [0, 1], name="fits", timeout=1).wait()
    """
    run_script(tmp_path, source)
    assert "CallTimeout" in registry["fits"].errors()[0]
    write_script(tmp_path, source.replace("if x else", "if True else"))
    workers("jobs", registry.folder, "resubmit", "fits", "--code", "current", "-o", "memory=300M")
    assert registry["fits"].result(PATIENCE) == ["300", "200"]


def test_inputs_and_new_code_behind_ssh(slurm, start_sshd, tmp_path):
    sshd = start_sshd(env=slurm.env)
    with Registry(tmp_path / "far", via=sshd.host, ssh_config=sshd.config) as registry:
        job = registry.map(SlurmManager(python=sys.executable), abs, [-1])
        assert job.result(PATIENCE) == [1] and job.inputs() == [(-1,)]
        assert job.resubmit(items=[0], code="current").result(PATIENCE) == [1] and job.table()[0]["code"] == 2
