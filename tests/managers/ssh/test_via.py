"""A laptop with no Slurm and no open port, using real Slurm through one login."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from managers import SlurmManager
from tests.managers.ssh.test_manager import listening
from tests.support import alive, wait_until, write_script
from tests.watching.support import stacks_with, top
from workers import Cluster, LaunchError, WorkerLost, pmap, remote_call, remote_call_fetch, worker_logs

both_modes = pytest.mark.parametrize("mode", ["srun", "sbatch"])


@pytest.fixture
def laptop(start_sshd, monkeypatch, tmp_path):
    """Given a lab, starts sshd on its login node and hides Slurm from this process. Returns it, and `via` options."""

    def reach(lab, *, own_network=False):
        sshd = start_sshd(env=lab.env, prefix=lab.prefix)
        options = {"via": sshd.host, "ssh_config": str(sshd.config)}
        if own_network:
            options["ssh_command"] = [*lab.prefix, "ssh"]
        # Any of Slurm's commands that ran here would fail at once. The lab's own tools bring their configuration.
        (tmp_path / "no.conf").touch()
        monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no.conf"))
        return sshd, options

    return reach


def work(group):
    assert pmap(lambda x: x + 1, range(20)) == list(range(1, 21))
    remote_call_fetch(print, group[0], "from a node")
    wait_until(lambda: "from a node" in worker_logs(group[0]))
    return remote_call_fetch(os.getenv, group[0], "SLURM_JOB_ID")


@both_modes
def test_everything_goes_through_one_login(slurm, laptop, monkeypatch, mode):
    sshd, options = laptop(slurm)
    before = listening(psutil.Process())
    with monkeypatch.context() as patch, Cluster() as cluster:
        patch.setenv("PATH", "/nonexistent")
        job = work(cluster.add_workers(SlurmManager(3, mode=mode, **options)))
        assert listening(psutil.Process()) == before
    assert job in slurm.queue("%i", "--states=all")
    assert sshd.logins() == 1
    slurm.wait_until_empty()
    wait_until(lambda: not sshd.sessions())


@pytest.mark.parametrize(
    ("network", "mode"),
    [pytest.param("--netns", "sbatch", marks=pytest.mark.long), ("--firewall", "srun"), ("--firewall", "sbatch")],
)
def test_nodes_on_their_own_network(use_slurm, laptop, network, mode):
    lab = use_slurm(network)
    sshd, options = laptop(lab, own_network=True)
    with Cluster() as cluster:
        assert work(cluster.add_workers(SlurmManager(2, mode=mode, **options), timeout=60))
    assert sshd.logins() == 1
    lab.wait_until_empty()


def test_workers_behind_the_login_can_be_watched(slurm, laptop):
    def hold_the_gil():
        sum(range(10**13))

    with Cluster() as cluster:
        (worker,) = cluster.add_workers(SlurmManager(1, time="10m", **laptop(slurm)[1]))
        remote_call(hold_the_gil, worker)
        assert "holding the GIL" in stacks_with("in hold_the_gil\n")
        view = top()
        assert view["jobs"][0]["time_left"] > 0 and view["workers"][0]["memory"] > 0
    assert re.search(r'Next time: 1 worker, with time="\d+m", memory="\d+M"', cluster.report())


def test_a_refusal_names_the_login_node(slurm, laptop):
    _, options = laptop(slurm)
    with Cluster() as cluster, pytest.raises(LaunchError, match=r"(?s)testhost.*nvalid partition"):
        cluster.add_workers(SlurmManager(1, partition="nope", **options))


@both_modes
def test_a_lost_login_is_named_and_its_jobs_are_cancelled_from_the_far_side(slurm, laptop, mode):
    sshd, options = laptop(slurm)
    other = slurm.submit("--hold")
    with Cluster(lease=3) as cluster:
        (worker,) = cluster.add_workers(SlurmManager(1, mode=mode, **options))
        cluster.add_workers(SlurmManager(1, mode=mode, options=["--begin=now+3600"], **options), min_workers=0)
        call = remote_call(signal.pause, worker)
        wait_until(lambda: len(slurm.queue()) == 3)
        sshd.key.unlink()  # The driver cannot come back to cancel them.
        sshd.drop_logins()
        with pytest.raises(WorkerLost, match="SSH login"):
            call.result(30)
        wait_until(lambda: slurm.queue() == [other], 15)


@pytest.mark.long
def test_a_killed_driver_leaves_nothing(slurm, laptop, tmp_path):
    sshd, options = laptop(slurm)
    source = f"""
        import os, time
        from managers import SlurmManager
        from workers import add_workers, everywhere

        for mode in ("srun", "sbatch"):
            add_workers(SlurmManager(1, mode=mode, options=["--begin=now+3600"], **{options!r}), min_workers=0)
            add_workers(SlurmManager(1, mode=mode, **{options!r}))
        print(*everywhere(os.getpid).values(), flush=True)
        time.sleep(60)
    """
    argv = [sys.executable, write_script(tmp_path, source)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as driver:
        try:
            runners = [int(pid) for pid in driver.stdout.readline().split()]
            wait_until(lambda: len(slurm.queue()) == 4)
            far_side = [*runners, *(process.pid for process in sshd.descendants())]
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
    slurm.wait_until_empty(15)
    wait_until(lambda: not any(map(alive, far_side)), 15)
