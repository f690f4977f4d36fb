"""Real Apptainer, and an image that has a Python and nothing else."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from managers import LocalManager, SlurmManager, SSHManager
from tests.support import alive, require, wait_until
from workers import LaunchError, Registry, WorkerLost, add_workers, pmap, remote_call_fetch

APPTAINER = Path("/var/lib/hpc-workers-tests/apptainer/bin/apptainer")


@pytest.fixture(scope="module")
def image(labs_wanted, tmp_path_factory):
    """Made of this machine's files, so that nothing is downloaded."""
    require(APPTAINER.exists(), "needs Apptainer: run tests/labs/install-apptainer")
    root, library = tmp_path_factory.mktemp("image") / "root", Path(sysconfig.get_path("stdlib"))
    unwanted = shutil.ignore_patterns("*-packages", "test", "config-*", "idlelib", "tkinter", "*.opt-?.pyc")
    shutil.copytree(library, root / "usr/lib" / library.name, ignore=unwanted, ignore_dangling_symlinks=True)
    programs = [python := os.path.realpath(sys.executable), "/bin/sh"]
    needed = subprocess.run(["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)
    places = {path: root / "lib" / Path(path).name for path in re.findall(r"=> (/\S+)", needed.stdout)}
    places |= {loader: root / loader[1:] for loader in re.findall(r"\t(/\S+) \(0x", needed.stdout)}
    for path, copy in (places | {python: root / "usr/bin/python", "/bin/sh": root / "bin/sh"}).items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (root / "in-the-image").touch()
    env = os.environ | {"PATH": f"{APPTAINER.parent}:{os.environ['PATH']}", "HOME": str(root.parent)}
    build = [APPTAINER, "--quiet", "build", "--mksquashfs-args=-noD -noF"]  # packing it would take most of the time
    subprocess.run([*build, made := root.with_name("an image.sif"), root], env=env, check=True)
    shutil.rmtree(root)
    return made


@pytest.fixture
def look():
    """Not a global, as it would bring this module along."""

    def look(_=None):
        import importlib.metadata
        import os

        installed = [one.name for one in importlib.metadata.distributions()]
        return os.path.exists("/in-the-image"), installed, os.getenv("NOTE"), os.getenv("CUDA_VISIBLE_DEVICES")

    return look


def in_container(image, *flags):
    """As root, Apptainer would otherwise insist on every capability, and a machine may withhold some."""
    return [APPTAINER, "exec", "--no-privs", "--no-home", *flags, image, "python"]


@pytest.mark.parametrize("flags", [[], ["--containall"]])
def test_workers_run_in_it_with_their_variables_and_get_new_runners(image, cluster, look, flags):
    env = {"NOTE": "a '$b' `c` $(d) \" \\", "CUDA_VISIBLE_DEVICES": "4,5"}
    group = add_workers(LocalManager(2, python=in_container(image, *flags), env=env, gpus=1), timeout=90)
    with pytest.raises(WorkerLost, match="exited with code 3"):
        remote_call_fetch(os._exit, group[0], 3)
    assert sorted(remote_call_fetch(look, id) for id in group) == [(True, [], env["NOTE"], gpu) for gpu in "45"]
    # Under --containall a worker's pid is the container's own, so its processes are found from outside.
    started = [one for one in psutil.Process().children() if "apptainer" in " ".join(one.cmdline()).lower()]
    pids = [one.pid for parent in started for one in (parent, *parent.children(recursive=True))]
    assert len(pids) >= 4
    group.close()
    wait_until(lambda: not any(map(alive, pids)))


def test_over_ssh(image, sshd, cluster, look):
    add_workers(SSHManager([f"2*{sshd.host}"], ssh_config=sshd.config, python=in_container(image)), timeout=90)
    assert pmap(look, range(2)) == [(True, [], None, None)] * 2


def test_on_slurm_live_and_detached(image, slurm, cluster, look, tmp_path):
    manager = SlurmManager(2, python=in_container(image, "--cleanenv", "--bind", tmp_path), env={"NOTE": "x"})
    job = Registry(tmp_path / "jobs").submit(manager, look)
    group = add_workers(manager, timeout=90)
    assert [*(remote_call_fetch(look, id) for id in group), job.result(timeout=90)] == [(True, [], "x", None)] * 3
    group.close()
    slurm.wait_until_empty()


def test_a_missing_image_is_named(image, cluster):
    with pytest.raises(LaunchError, match=r"could not open image .*nowhere\.sif"):
        add_workers(LocalManager(1, python=in_container(image.with_name("nowhere.sif"))))


@pytest.mark.parametrize("words", [[], ["env", 3], ["env", "a\0"]])
def test_a_command_is_made_of_words(words):
    with pytest.raises(ValueError, match="a command's words"):
        LocalManager(python=words)
