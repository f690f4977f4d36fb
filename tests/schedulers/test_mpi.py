import os
import shutil
import subprocess
import sys

import pytest

from managers import MPIManager
from tests.schedulers.support import AWKWARD
from tests.support import alive, require, wait_until, write_script
from workers import LaunchError, add_workers, everywhere


@pytest.fixture(autouse=True)
def _mpich():
    require(shutil.which("mpiexec"), "needs `apt install mpich`")


def test_ranks_share_out_gpus_and_text_stays_text(cluster, tmp_path, monkeypatch):
    folder = tmp_path / f"{AWKWARD}\nx"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    env = {"CUDA_VISIBLE_DEVICES": "4,5"}
    add_workers(MPIManager(2, gpus=1, cwd=folder, env=env, options=["-genv NOTE 'a $b *'"]))
    seen = everywhere(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], os.getcwd(), os.environ["NOTE"]))
    assert sorted(seen.values()) == [(gpu, str(folder), "a $b *") for gpu in "45"]
    assert [path.stat().st_mode & 0o077 for path in folder.rglob("workers-*.sh")] == [0]


def test_one_failed_rank_is_named_at_once(cluster):
    with pytest.raises(LaunchError, match=r"rank 1 on .*setup line 1 failed"):
        add_workers(MPIManager(2, setup='[ "$PMI_RANK" = 0 ]'), timeout=50)


def test_a_missing_launcher_is_explained(cluster, home):
    with pytest.raises(LaunchError, match=r"(?s)no-mpiexec.*pass mpiexec="):
        add_workers(MPIManager(mpiexec="no-mpiexec"))
    assert not list(home.rglob("workers-*"))


def test_a_killed_driver_leaves_no_rank(home):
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
