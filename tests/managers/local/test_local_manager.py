"""What LocalManager adds to the workers that the core tests use."""

import os
import sys

import pytest

from managers import LocalManager
from workers import LaunchError, add_workers, remote_call_fetch


@pytest.mark.parametrize("setup", [None, "true"])
def test_a_missing_interpreter_or_folder_is_named(cluster, setup):
    with pytest.raises(LaunchError, match=r"(?s)interpreter /nope was not found.*python="):
        add_workers(LocalManager(1, python="/nope", setup=setup))
    with pytest.raises(LaunchError, match=r"(?s)folder /nope does not exist.*cwd="):
        add_workers(LocalManager(1, cwd="/nope", setup=setup))


def test_relative_paths_are_from_the_users_folder(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    (worker,) = add_workers(LocalManager(1, cwd="work", python=os.path.relpath(sys.executable)))
    assert remote_call_fetch(os.getcwd, worker) == str(tmp_path / "work")


@pytest.mark.linux
def test_the_default_number_fits_the_cpus():
    cpus = len(os.sched_getaffinity(0))
    assert [LocalManager().n, LocalManager(cpus=cpus).n, LocalManager(cpus=cpus + 1).n] == [cpus, 1, 1]


def test_a_new_worker_gets_the_gpu_that_was_given_back(cluster):
    group = add_workers(LocalManager(2, gpus=1, env={"CUDA_VISIBLE_DEVICES": "4,5"}))

    def devices():
        return {remote_call_fetch(os.getenv, worker, "CUDA_VISIBLE_DEVICES"): worker for worker in group}

    cluster.remove_workers(devices()["4"])
    group.scale(2)
    group.wait(2, timeout=20)
    assert set(devices()) == {"4", "5"}
