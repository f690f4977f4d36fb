"""One driver, two real clusters."""

import os
import time
from pathlib import Path

import pytest

from managers import SlurmManager
from tests.managers.slurm.support import driver, every_mode
from tests.support import require, wait_until
from workers import LaunchError, add_workers, pmap, remote_call_fetch, worker_info

LMOD = Path("/usr/share/lmod/lmod/libexec/lmod")
pytestmark = pytest.mark.long


@pytest.fixture
def modules(slurm_pair, tmp_path, monkeypatch):
    """The modules cluster/east, which is loaded, and cluster/west. As in Python, there is no `module` function."""
    require(LMOD.exists(), "needs `apt install lmod`")
    (tmp_path / "cluster").mkdir()
    for name, lab in zip(["east", "west"], slurm_pair, strict=True):
        (tmp_path / "cluster" / f"{name}.lua").write_text(f'setenv("SLURM_CONF", "{lab.conf}")\n')
    for name in [name for name in os.environ if name.startswith(("BASH_FUNC_", "BASH_ENV"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LMOD_CMD", str(LMOD))
    monkeypatch.setenv("MODULEPATH", str(tmp_path))
    loaded = slurm_pair[0].run("sh", "-c", 'eval "$($LMOD_CMD sh load cluster/east)"; env -0')
    for name, _, value in (entry.partition("=") for entry in loaded.split("\0")):
        if name.startswith(("_ModuleTable", "LOADEDMODULES", "_LMFILES_")):
            monkeypatch.setenv(name, value)


def check_both(labs, mode, **west_options):
    east, west = add_workers(SlurmManager(2, mode)), add_workers(SlurmManager(2, mode, **west_options))
    places = pmap(lambda _: time.sleep(0.1) or os.environ["SLURM_CLUSTER_NAME"], range(12), batch_size=1)
    assert set(places) == {"east", "west"}
    assert {worker_info(id).job for id in east} == set(labs[0].queue())
    assert {worker_info(id).job for id in west} == {f"{job}@west" for job in labs[1].queue()}
    add_workers(SlurmManager(1, mode, options="--begin=now+600", **west_options), min_workers=0).close()
    west.close()
    labs[1].wait_until_empty()
    assert remote_call_fetch(abs, east[0], -1) == 1


@every_mode
def test_one_map_across_two_clusters(slurm_pair, cluster, mode):
    check_both(slurm_pair, mode, cluster="west")


@pytest.mark.parametrize("mode", ["srun", "sbatch"])
def test_a_module_chooses_the_cluster(slurm_pair, modules, cluster, mode):
    check_both(slurm_pair, mode, prefix="module swap cluster/east cluster/west")


def test_the_module_also_applies_after_the_drivers_death(slurm_pair, modules, tmp_path):
    source = """
        from managers import SlurmManager
        from workers import add_workers
        add_workers(SlurmManager(1, "sbatch", prefix="module swap cluster/west", options="--hold"))
    """
    with driver(tmp_path, source):
        wait_until(slurm_pair[1].queue)
    slurm_pair[1].wait_until_empty()


def test_an_unknown_cluster_or_module_is_named(slurm_pair, modules, cluster):
    with pytest.raises(LaunchError, match=r"(?s)north.*sacctmgr show clusters"):
        add_workers(SlurmManager(1, cluster="north"))
    with pytest.raises(LaunchError, match=r"(?s)prefix line 1 failed.*cluster/north"):
        add_workers(SlurmManager(1, prefix="module swap cluster/east cluster/north"))
    with pytest.raises(LaunchError, match=r"(?s)setup line 1 failed.*module load nothing"):
        add_workers(SlurmManager(1, setup="module load nothing"))
