"""What LocalManager adds to the workers that the core tests use."""

import os
import sys

import pytest

from managers import LocalManager
from tests.support import run_script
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


WHILE_THE_DRIVER_LOADS = """
    import sys, psutil
    from workers import add_workers, pmap, worker_ids

    children = psutil.Process().children
    assert not children()

    def watch(event, details):
        if event == "import" and details[0] == "workers.coordinator.coordinator" and not launched:
            launched.extend(children())
            meanwhile()

    launched = []
    sys.addaudithook(watch)
"""


def test_the_first_workers_start_while_the_driver_loads(tmp_path):
    source = """
    def meanwhile(): pass
    assert list(add_workers(2)) == [2, 3] and len(launched) == 1 and children() == launched
    assert list(add_workers(1)) == [4] and pmap(abs, [-1, -2]) == [1, 2]
    """
    assert not run_script(tmp_path, WHILE_THE_DRIVER_LOADS + source).stderr


def test_ctrl_c_while_the_driver_loads_ends_those_workers(tmp_path):
    source = """
    def meanwhile(): raise KeyboardInterrupt
    try:
        add_workers(2)
    except KeyboardInterrupt:
        assert launched and not children() and not worker_ids()
    assert list(add_workers(1)) == [2]
    """
    assert not run_script(tmp_path, WHILE_THE_DRIVER_LOADS + source).stderr


def test_workers_that_die_while_the_driver_loads_are_reported(tmp_path):
    source = """
    def meanwhile(): launched[0].kill()
    add_workers(1)
    """
    failure = run_script(tmp_path, WHILE_THE_DRIVER_LOADS + source, check=False).stderr
    assert "LaunchError: Could not start 1 worker of LocalManager(1)" in failure
