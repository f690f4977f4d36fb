import os
from collections import Counter

import pytest

from managers import LocalManager, PBSManager, SlurmManager, SSHManager
from workers import LaunchError, Registry, add_workers

TWO = {"CUDA_VISIBLE_DEVICES": "4,5"}


def devices(group):
    return Counter(group.everywhere(os.getenv, "CUDA_VISIBLE_DEVICES").values())


def test_local_workers_fill_one_gpu_after_another(cluster):
    assert devices(add_workers(LocalManager(4, gpus=0.3, env=TWO))) == {"4": 3, "5": 1}


def test_ssh_workers_do_too(sshd, cluster):
    group = add_workers(SSHManager([f"5*{sshd.host}"], ssh_config=sshd.config, gpus=0.25, env=TWO))
    assert devices(group) == {"4": 4, "5": 1}


@pytest.mark.parametrize("mode", ["srun", "sbatch", "array"])
def test_slurm_is_asked_for_whole_gpus(slurm, cluster, mode):
    group = add_workers(SlurmManager(6, mode, gpus=0.25, memory="100M"), timeout=60)
    assert sorted(devices(group).values()) == [2, 4]
    assert set(group.everywhere(os.getenv, "OMP_NUM_THREADS").values()) == {"1"}
    assert sum(map(int, slurm.queue("%C"))) == 8
    group.close()
    slurm.wait_until_empty()


def test_too_few_gpus_are_named(cluster):
    with pytest.raises(LaunchError, match=r"too few GPUs for 0\.5 per worker"):
        add_workers(LocalManager(3, gpus=0.5, env={"CUDA_VISIBLE_DEVICES": "0"}))


@pytest.mark.parametrize("gpus", [1.5, -0.5, float("nan"), 1e-9])
def test_a_share_is_a_part_of_one_gpu(gpus):
    with pytest.raises(ValueError, match="a part of one GPU"):
        LocalManager(gpus=gpus)


def test_what_cannot_share_says_so(tmp_path):
    with pytest.raises(ValueError, match="PBSManager cannot share a GPU"):
        PBSManager(gpus=0.3)
    with pytest.raises(ValueError, match="cannot share a GPU"):
        Registry(tmp_path).submit(SlurmManager(gpus=0.5), int)


@pytest.mark.parametrize(
    ("given", "shares"),
    [
        ({"HIP": "4,5"}, [(None, "4"), (None, "5")]),
        ({"ROCR": "4,5"}, [("4", None), ("5", None)]),
        ({"ROCR": "4,5", "HIP": "0,1"}, [("4", "0"), ("5", "0")]),
    ],
)
def test_amds_lists_are_divided(cluster, given, shares):
    group = add_workers(LocalManager(2, gpus=1, env={f"{name}_VISIBLE_DEVICES": one for name, one in given.items()}))
    seen = group.everywhere(lambda: (os.getenv("ROCR_VISIBLE_DEVICES"), os.getenv("HIP_VISIBLE_DEVICES")))
    assert sorted(seen.values(), key=str) == shares
