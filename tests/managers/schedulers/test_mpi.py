import os
import subprocess
import sys

import pytest

from managers import MPIManager
from tests.managers.schedulers.support import AWKWARD
from tests.support import alive, wait_until, write_script
from workers import LaunchError, add_workers, everywhere


def test_ranks_share_out_gpus_and_text_stays_text(mpi, cluster, tmp_path, monkeypatch):
    folder = tmp_path / f"{AWKWARD}\nx"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    env = {"CUDA_VISIBLE_DEVICES": "4,5"}
    note = "-genv NOTE 'a $b *'" if mpi == "mpich" else "-x 'NOTE=a $b *'"
    add_workers(MPIManager(2, gpus=1, cwd=folder, env=env, options=note))
    seen = everywhere(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], os.getcwd(), os.environ["NOTE"]))
    assert sorted(seen.values()) == [(gpu, str(folder), "a $b *") for gpu in "45"]
    assert [path.stat().st_mode & 0o077 for path in folder.rglob("workers-*.sh")] == [0]


def test_one_failed_rank_is_named_at_once(mpi, cluster):
    with pytest.raises(LaunchError, match=r"rank 1 on .*setup line 1 failed"):
        add_workers(MPIManager(2, setup='[ "${PMI_RANK:-$PMIX_RANK}" = 0 ]'), timeout=50)


def test_ranks_are_not_bound_to_one_core(mpi, cluster):
    add_workers(MPIManager(cpus=2)).scale(2).wait(timeout=50)
    assert list(everywhere(os.sched_getaffinity, 0).values()) == [os.sched_getaffinity(0)] * 2


@pytest.mark.parametrize("mpi", ["openmpi"], indirect=True)
@pytest.mark.parametrize("how", ["--bind-to core", "--map-by slot:PE=1", "PRTE_MCA_hwloc_default_binding_policy"])
def test_the_users_own_binding_holds(mpi, cluster, monkeypatch, how):
    if by_variable := not how.startswith("-"):
        monkeypatch.setenv(how, "hwthread")
    add_workers(MPIManager(options=None if by_variable else how))
    [cpus] = everywhere(os.sched_getaffinity, 0).values()
    assert cpus < os.sched_getaffinity(0)


@pytest.mark.parametrize("mpi", ["openmpi"], indirect=True)
def test_too_many_ranks_are_refused_in_open_mpis_words(mpi, cluster):
    with pytest.raises(LaunchError, match=r"(?s)not enough slots.*OVERSUBSCRIBE"):
        add_workers(MPIManager(os.cpu_count() + 1), timeout=50)


def test_a_missing_launcher_is_explained(cluster, home):
    with pytest.raises(LaunchError, match=r"(?s)no-mpiexec.*pass mpiexec="):
        add_workers(MPIManager(mpiexec="no-mpiexec"))
    assert not list(home.rglob("workers-*"))


def test_a_killed_driver_leaves_no_rank(mpi, home):
    source = f"""
        import managers, workers
        workers.add_workers(managers.MPIManager(setup="echo $$ >{home}/new; mv {home}/new {home}/pid; sleep 600"))
    """
    with subprocess.Popen([sys.executable, write_script(home, source)]) as driver:
        try:
            wait_until((home / "pid").exists)
        finally:
            driver.kill()
    wait_until(lambda: not alive(int((home / "pid").read_text())) and not list(home.rglob("workers-*")))
