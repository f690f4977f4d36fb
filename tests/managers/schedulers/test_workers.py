"""Workers on each scheduler: what they are given, and how their ends are told."""

import os
import signal
import subprocess
import sys
import time

import pytest

from managers import GridEngineManager, HTCondorManager, LSFManager, PBSManager
from tests.fixtures.schedulers import with_real
from tests.managers.schedulers.support import AWKWARD, sites
from tests.support import wait_until, write_script
from workers import (
    Cluster,
    LaunchError,
    Registry,
    WorkerLost,
    add_workers,
    remote_call,
    remote_call_fetch,
    should_stop,
    time_left,
    worker_info,
)


@sites()
def test_paths_stay_text_and_resources_reach_the_worker(site, tmp_path):
    folder = tmp_path / (AWKWARD + ("" if site.system == "htcondor" else "\n#$ -x"))
    folder.mkdir()
    cwd = tmp_path / f"{AWKWARD}\n#$ -x\n#BSUB -x"
    cwd.mkdir()
    with Cluster(log_dir=folder):
        memory = None if site.system == "flux" else "2G"
        manager = site.Manager(cwd=cwd, cpus=2, memory=memory, time="10m", setup="echo from setup")
        [worker] = add_workers(manager, timeout=60)
        seen = remote_call_fetch(lambda: (os.getcwd(), os.environ["OMP_NUM_THREADS"], time_left()), worker)
        assert seen[:2] == (str(cwd), "2") and 500 < seen[2] <= 600
        with manager.connect() as scheduler:
            assert worker_info(worker).job in [job.id for job in scheduler.find()]
        assert all(path.stat().st_mode & 0o077 == 0 for path in folder.glob("*.private"))
    assert [path.read_text() for path in folder.glob("workers-*")] == ["from setup\n"]


@sites("gridengine", "lsf")
def test_env_and_setup_stay_out_of_a_script_that_others_can_read(site, cluster, tmp_path):
    def template(job, command):
        return f'cat "$0" >>{tmp_path}/scripts\n{command}'

    def values():
        return os.environ["GIVEN"], os.environ["SET_UP"]

    manager = site.Manager(env={"GIVEN": "5ecret"}, setup="export SET_UP=5ecret", template=template)
    assert remote_call_fetch(values, add_workers(manager, timeout=60)) == ("5ecret", "5ecret")
    assert Registry(tmp_path / "jobs").submit(manager, values).result(timeout=60) == ("5ecret", "5ecret")
    scripts = (tmp_path / "scripts").read_text()
    assert scripts.count("#!/bin/bash") == 2 and "5ecret" not in scripts + manager.script()
    files = [path for path in (tmp_path / "jobs/jobs").rglob("*") if path.is_file()]
    holders = [path for path in files if b"export GIVEN=5ecret" in path.read_bytes()]
    assert holders and not any(path.stat().st_mode & 0o077 for path in holders)


@sites()
def test_a_deleted_job_loses_only_its_worker(site, cluster, tmp_path):
    first, second = add_workers(site.Manager(2), timeout=60)
    call = remote_call(lambda: ((tmp_path / "started").touch(), time.sleep(60)), first)
    wait_until((tmp_path / "started").exists)
    site.delete(worker_info(first).job)
    error = call.exception(60)
    assert isinstance(error, WorkerLost) and "was cancelled" in str(error)
    assert remote_call_fetch(abs, second, -1) == 1


@sites("gridengine", "htcondor", "pbs")
def test_a_requeued_job_warns_its_worker_and_joins_again(site, cluster, tmp_path):
    def await_the_warning():
        (tmp_path / "started").touch()
        while not should_stop():
            time.sleep(0.01)
        return "warned"

    group = add_workers(site.Manager(), timeout=60)
    [first] = group
    call = remote_call(await_the_warning, first)
    wait_until((tmp_path / "started").exists)
    site.requeue(worker_info(first).job)
    assert call.result(60) == "warned"
    [second] = wait_until(lambda: set(group) - {first}, 90)
    assert remote_call_fetch(abs, second, -1) == 1


@sites()
def test_the_time_limit_is_named(site, cluster):
    site.minute = 3
    manager = site.Manager(time="3s", setup="trap '' USR2 TERM; sleep 100")
    # Grid Engine forgets a job as it ends.
    with pytest.raises(LaunchError, match="ended" if site.system == "gridengine" else "reached its time limit"):
        add_workers(manager, timeout=60)


ON_PBS = [
    (PBSManager(partition="nope"), "Unknown queue.*qstat -Q"),
    (PBSManager(2, cpus=999), r"can never start.*Can Never Run.*T: 16\)"),
    (PBSManager(options="-h"), "can never start: held"),
    (PBSManager(2, options="-h"), "can never start: held"),
    (PBSManager(options="-l nope=1"), "Unknown resource.*Correct options="),
    (PBSManager(options="-l mem=1gb,place=excl"), "cannot be used with.*Put all that a host must have"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "manager", "message"),
    [
        ("gridengine", GridEngineManager(partition="nope"), "unknown queue.*qconf -sql"),
        ("gridengine", GridEngineManager(cpus=999), "no suitable queues.*Ask for less"),
        ("gridengine", GridEngineManager(cpus=2, pe="nope"), "does not exist.*qconf -spl"),
        ("gridengine", GridEngineManager(2, options="-h"), "can never start: held"),
        ("gridengine", GridEngineManager(options="-wd '/no where'"), "can never start.*Eqw.*chdir to /no where"),
        ("gridengine", PBSManager(), "neither PBS nor Torque.*GridEngineManager"),
        ("htcondor", HTCondorManager(options="hold = true"), "can never start: held: submitted on hold"),
        ("htcondor", HTCondorManager(options="requirements = (("), "Parse error.*Correct options="),
        *((system, *case) for system in with_real("pbs") for case in ON_PBS),
        ("torque", PBSManager(cpus=999), "exceeds queue resource limits.*qstat -Qf"),
        ("torque", PBSManager(2, options="-h"), "can never start: held"),
        ("lsf", LSFManager(partition="nope"), "No such queue.*bqueues"),
        ("lsf", LSFManager(options="-H"), "can never start: held"),
    ],
)
def test_a_job_that_cannot_run_is_explained_and_removed(request, cluster, system, manager, message):
    lab = request.getfixturevalue(system)
    with pytest.raises(LaunchError, match=f"(?s){message}"):
        add_workers(manager, timeout=60)
    wait_until(lambda: not lab.queue(), what="the queue to empty")


@sites()
def test_a_killed_driver_leaves_no_job_and_no_secret(site, home):
    source = f"""
        import time, managers, workers
        workers.add_workers(managers.{site.Manager.__name__}(2, setup="sleep 600"), min_workers=0)
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, write_script(home, source)]) as driver:
        try:
            wait_until(site.queue, 60)
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_until(lambda: not site.queue() and not list(home.rglob("workers-*")), 60)


@sites("gridengine", "htcondor", "lsf", "flux")
def test_a_template_and_a_login_node(site, sshd, cluster):
    def template(job, command):
        return f"#!/bin/bash\nexport FROM_SITE=yes\n{command}\n"

    manager = site.Manager(via=sshd.host, ssh_config=sshd.config, bin_dir=site.bin, template=template)
    [worker] = add_workers(manager, timeout=60)
    assert remote_call_fetch(os.getenv, worker, "FROM_SITE") == "yes"


@pytest.mark.parametrize("manager", [GridEngineManager, LSFManager])
def test_the_secret_stays_out_of_a_script_that_others_can_read(manager):
    assert "SECRET" not in manager().script()


def test_a_prefix_with_a_relative_path_still_works_after_the_drivers_death(pbs, home):
    (home / "site.env").touch()
    source = """
        import time, managers, workers
        workers.add_workers(managers.PBSManager(prefix=". ./site.env", setup="sleep 600"), min_workers=0)
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, write_script(home, source)], cwd=home) as driver:
        try:
            wait_until(pbs.queue, 60)
        finally:
            driver.kill()
    wait_until(lambda: not pbs.queue(), what="the queue to empty")


def test_the_reason_for_a_wait_is_told(pbs, cluster):
    pbs.busy = True
    with pytest.raises(LaunchError, match="Not Running: Insufficient amount"):
        add_workers(PBSManager(2), timeout=5)


@sites("pbs")
def test_pbs_without_history_still_shows_the_output(site, cluster):
    site.history = False
    # The driver may happen to look while the job is exiting.
    with pytest.raises(LaunchError, match=r"(?s)(no longer lists it|exit code 201).*workers: setup line 1 failed"):
        add_workers(PBSManager(setup="false"), timeout=60)
