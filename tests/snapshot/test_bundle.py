"""The far side needs only a Python of the driver's minor version."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import ifaddr
import msgpack
import pytest

import workers
from managers import LocalManager
from tests.fixtures.far import write_files
from tests.support import require
from workers import LaunchError, add_workers, remote_call_fetch
from workers.coordinator import bootstrap

WHERE_IS_THE_LIBRARY = """
    print(fetch(lambda: sys.modules["workers"].__file__, add_workers(far({options}))))
"""


def library_folder(project, options=""):
    return Path(project.run(WHERE_IS_THE_LIBRARY.format(options=options)).stdout.strip()).parents[1]


def install(package, site_packages):
    shutil.copytree(Path(package.__file__).parent, site_packages / package.__name__)


def test_a_python_with_nothing_installed_works_and_sees_none_of_the_drivers_packages(project):
    project.run("""
        import importlib.util, sysconfig
        group = add_workers(far())
        assert pmap(len, [bytes(3 << 20), "ab"]) == [3 << 20, 2]
        assert fetch(lambda: sys.modules["msgpack"].Packer.__module__, group) == "msgpack.fallback"
        assert fetch(importlib.util.find_spec, group, "pytest") is None
        assert sysconfig.get_path("purelib") not in fetch(lambda: sys.path, group)
    """)
    assert (project.far_home / ".cache/hpc-workers/code").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_a_module_on_such_a_worker_can_import_every_public_name(project):
    project.write({"job.py": "from managers import *\nfrom workers import *\ndef name(): return SlurmManager.__name__"})
    project.run("""
        import job
        assert fetch(job.name, add_workers(far())) == "SlurmManager"
    """)


@pytest.mark.slow
def test_installed_copies_are_used_unless_they_differ(project):
    for package in (workers, cloudpickle, msgpack, ifaddr):
        install(package, project.far_packages)
    assert library_folder(project) == project.far_packages
    assert not (project.far_home / ".cache").exists()

    (project.far_packages / "workers/version.py").write_text('VERSION = "0.0.1"')
    assert project.far_home in library_folder(project).parents
    assert [path.name.partition("-")[0] for path in project.far_home.glob(".cache/*/code/*")] == ["workers"]


@pytest.mark.slow
def test_many_unpack_at_once_and_a_damaged_cache_is_mended(project):
    project.run("""
        def library(group):
            return pathlib.Path(fetch(lambda: sys.modules["workers"].__file__, group)).parent

        groups = [add_workers(far(), min_workers=0) for _ in range(4)]
        (folder,) = {library(group.wait(1)) for group in groups}
        (folder / "threads.py").unlink()
        (folder / "errors.py").write_text("raise SystemExit")
        assert library(add_workers(far())) == folder
    """)
    assert len(list(project.far_home.glob(".cache/*/code/*"))) == 4


@pytest.mark.slow
def test_the_cache_loses_only_what_is_old_and_that_no_worker_holds(project):
    project.write({f"{name}/__init__.py": "" for name in ("held", "unused", "recent", "unstamped", "new")})
    project.run(f"""
        import time
        cache = pathlib.Path({str(project.far_home)!r}, ".cache/hpc-workers/code")
        groups = {{name: add_workers(far(include=name)) for name in ("held", "unused", "recent", "unstamped")}}
        for name in "unused", "recent", "unstamped":
            groups[name].close()
        (cache / ".draft-of-a-killed-process").mkdir()
        next(cache.glob("included-*/unstamped")).with_name(".in-use").unlink()
        for path in cache.rglob("*"):
            os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
        os.utime(next(cache.glob("included-*/recent")).with_name(".in-use"), (time.time() - 29 * 24 * 3600,) * 2)

        add_workers(far(include="new"))
        assert sorted(path.name for path in cache.glob("included-*/[!.]*")) == ["held", "new", "recent", "unstamped"]
        assert not list(cache.glob(".draft-*"))
        assert fetch(lambda: __import__("held").__name__, groups["held"]) == "held"
    """)


@pytest.mark.parametrize("flaw", ["no home", "open to others", "a link", "another owner"])
def test_a_cache_that_is_not_private_is_passed_over(project, tmp_path, flaw):
    cache = project.far_home / ".cache/hpc-workers/code"
    cache.mkdir(0o700, parents=True)
    if flaw == "no home":
        shutil.rmtree(project.far_home)
    elif flaw == "open to others":
        cache.chmod(0o777)
    elif flaw == "a link":
        cache.symlink_to(cache.rename(tmp_path / "elsewhere"))
    else:
        require(os.geteuid() == 0, "giving a folder away needs root")
        os.chown(cache, 12345, 12345)
    variables = {"HOME": str(project.far_home), "TMPDIR": str(tmp_path)}
    used = library_folder(project, f"env={variables}, python={str(project.bare_python)!r}")
    assert used.parent == tmp_path / f"hpc-workers-{os.geteuid()}"
    assert not list(project.far_home.glob(".cache/*/code/*"))


@pytest.mark.slow
def test_files_in_the_working_folder_stand_in_for_nothing(project):
    names = ["workers", "managers", "random", "asyncio", "msgpack", "cloudpickle", "hashlib", "colorsys", "platform"]
    write_files(project.far_folder, {f"{name}.py": "raise SystemExit('the wrong module')" for name in names})
    project.run("""
        def use_them(_):
            import colorsys, random
            from managers import SlurmManager
            return colorsys.ONE_THIRD

        for manager in far(), far(python=sys.executable, env={"PYTHONPATH": ":"}):
            group = add_workers(manager)
            assert pmap(use_them, [0], pool=group, seed=1) == [1 / 3]
            assert isinstance(error_of(fetch, os._exit, group, 1), workers.WorkerLost)
            assert pmap(use_them, [0], pool=group, seed=1) == [1 / 3]
    """)


def other_python():
    folders = [*os.get_exec_path(), *glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin"))]
    for minor in range(6, 20):
        for path in filter(None, (shutil.which(f"python3.{minor}", path=folder) for folder in folders)):
            if minor != sys.version_info.minor and not subprocess.run([path, "-V"], capture_output=True).returncode:
                return path, f"3.{minor}"
    pytest.skip("needs a second minor version of Python on PATH")


def test_a_wrong_python_is_named_along_with_the_right_one(cluster):
    python, version = other_python()
    with pytest.raises(LaunchError, match=rf"the driver runs 3\.{sys.version_info.minor} and the worker {version}\."):
        add_workers(LocalManager(1, python=python))


def test_local_workers_are_sent_no_library(cluster):
    assert len(bootstrap.secret(LocalManager(1), "cookie", 1)) < 2000
    assert remote_call_fetch(lambda: sys.modules["workers"].__file__, add_workers(1)) == workers.__file__


def test_the_secret_fits_in_a_batch_script():
    secret = bootstrap.secret(LocalManager(1, python="/another/python"), "cookie", 1)
    assert secret.isascii()
    assert len(secret) < (4 << 20) / 8  # Slurm's max_script_size, unless a site has lowered it
    assert max(map(len, secret.splitlines())) <= 1000
