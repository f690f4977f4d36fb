import importlib
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from managers import ExternalManager, LocalManager, SlurmManager, SSHManager
from tests.fixtures.far import make_venv
from tests.fixtures.index import metadata
from tests.support import alive, wait_until, write_script
from workers import LaunchError, Registry, add_workers, remote_call_fetch
from workers.observe.notices import flush_notices


@pytest.fixture
def installed():
    """Gives the packages of the process that it runs in. Not a global, as it would bring this module along."""

    def versions():
        import importlib.metadata

        return {one.name: one.version for one in importlib.metadata.distributions()}

    return versions


def said(capfd):
    flush_notices()
    return capfd.readouterr().err


@pytest.mark.slow
def test_a_list_is_built_once_and_then_reused(index, cluster, installed, capfd):
    group = add_workers(LocalManager(1, packages=["beta", "alpha<2"]))
    assert remote_call_fetch(installed, group) == {"alpha": "1.0", "beta": "1.0"}
    assert remote_call_fetch(shutil.which, group, "python").startswith(str(index.environments))
    assert "building an environment" in said(capfd)
    shutil.rmtree(index.folder)
    assert remote_call_fetch(installed, add_workers(LocalManager(1, packages=["alpha<2", "beta"])))["beta"] == "1.0"
    assert "building" not in said(capfd)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_is_read_when_the_manager_is_made(index, cluster, installed, tmp_path, encoding):
    (tmp_path / "limits.txt").write_text("alpha \\\n  <2\n")
    (tmp_path / "more.txt").write_text("beta  # why\n")
    (file := tmp_path / "requirements.txt").write_bytes("-r more.txt\r\n\r\n-e .\r\n-c limits.txt".encode(encoding))
    args, options = LocalManager(1, packages=file).made_with
    file.unlink()
    group = add_workers(LocalManager(*args, **options))
    assert remote_call_fetch(installed, group) == {"alpha": "1.0", "beta": "1.0"}


@pytest.mark.slow
def test_a_lock_gives_its_versions(index, cluster, installed, tmp_path):
    project = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["beta"]\n'
    (tmp_path / "pyproject.toml").write_text(project)
    subprocess.run(["uv", "lock", "--quiet", "--default-index", index.url], cwd=tmp_path, check=True)
    index.add("alpha", "3.0")
    group = add_workers(LocalManager(1, packages=tmp_path / "uv.lock"))
    assert remote_call_fetch(installed, group) == {"alpha": "2.0", "beta": "1.0"}


@pytest.mark.slow
def test_a_lock_gives_the_extras_and_groups_that_the_script_has(index, cluster, installed, tmp_path):
    index.add("msgpack", "1.0")
    index.add("tqdm", "1.0")
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\n'
        '[project.optional-dependencies]\nhad = ["msgpack"]\nlacked = ["beta", "tqdm"]\n'
        '[dependency-groups]\ndev = ["alpha"]\nbars = ["tqdm"]\n'
    )
    subprocess.run(["uv", "lock", "--quiet", "--default-index", index.url], cwd=tmp_path, check=True)
    group = add_workers(LocalManager(1, packages=tmp_path / "uv.lock"))
    assert remote_call_fetch(installed, group).keys() == {"msgpack", "tqdm"}


@pytest.mark.slow
def test_a_uv_that_is_too_old_is_replaced(index, cluster, installed, tmp_path, monkeypatch):
    told = '[ "$TOKIO_WORKER_THREADS" = 4 -o "$1" = --version ] || exit 9'  # a login node allows few threads
    index.add("uv", "1.0", files={"uv-1.0.data/scripts/uv": f'#!/bin/sh\n{told}\nexec {shutil.which("uv")} "$@"\n'})
    (old := tmp_path / "uv").write_text("#!/bin/sh\necho uv 0.7.22\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert remote_call_fetch(installed, add_workers(LocalManager(1, packages=["alpha"]))) == {"alpha": "2.0"}


@pytest.mark.slow
def test_same_gets_past_all_that_a_laptop_has(index, cluster, installed, tmp_path, monkeypatch, capfd):
    index.add("app", "1.0", "alpha>=2", "mine", "nodeonly; sys_platform == 'linux'")
    index.add("nodeonly", "1.0")
    index.add("mine", "9.0")  # a stranger's
    index.add("maconly", "1.0", tag="py3-none-macosx_11_0_arm64")
    laptop = {"app": "1.0", "alpha": "1.0+cpu", "mine": "0.1", "maconly": "1.0", "private": "0.3"}
    for name, version in laptop.items():
        (info := tmp_path / "site-packages" / f"{name}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(metadata(name, version))
        if name == "mine":
            (info / "direct_url.json").write_text(json.dumps({"url": "file:///mine", "dir_info": {"editable": True}}))
    with monkeypatch.context() as on_the_laptop:
        importlib.import_module("managers.packages.installed")
        on_the_laptop.setattr(sys, "path", [str(tmp_path / "site-packages")])
        manager = LocalManager(1, packages="same")
    assert remote_call_fetch(installed, add_workers(manager)) == {"app": "1.0", "alpha": "1.0", "nodeonly": "1.0"}
    notices = said(capfd)
    assert "private==0.3: Because private was not found" in notices
    assert "maconly==1.0: Because maconly==1.0 has no wheels" in notices


@pytest.mark.slow
def test_same_keeps_what_both_platforms_need_for_reasons_of_their_own(index, cluster, installed):
    index.add("app", "1.0", "alpha; sys_platform == 'linux'")
    manager = LocalManager(1, packages="same")
    from_a_mac = {"requirements.txt": "app==1.0\nalpha==1.0 ; (sys_platform == 'darwin')"}
    manager.packages = manager.packages._replace(files=from_a_mac)
    assert remote_call_fetch(installed, add_workers(manager)) == {"app": "1.0", "alpha": "1.0"}
    assert list(index.environments.glob("*/environment/lib/*/site-packages/__pycache__/app.*.pyc"))


@pytest.mark.slow
def test_pips_settings_are_found_under_xdg_config_home(index, cluster, installed, tmp_path, monkeypatch):
    (tmp_path / "settings" / "pip").mkdir(parents=True)
    (tmp_path / "pip.conf").rename(tmp_path / "settings" / "pip" / "pip.conf")
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    assert remote_call_fetch(installed, add_workers(LocalManager(1, packages=["alpha<2"]))) == {"alpha": "1.0"}


@pytest.mark.slow
def test_an_index_that_is_away_leaves_no_environment_with_gaps(index, cluster):
    env = {"UV_DEFAULT_INDEX": "http://127.0.0.1:1/simple", "UV_HTTP_RETRIES": 0}
    with pytest.raises(LaunchError, match=r"127\.0\.0\.1:1"):
        add_workers(LocalManager(1, packages="same", env=env))
    assert [path.suffix for path in index.environments.iterdir()] == [".lock"]


def test_a_package_that_cannot_be_had_is_named_before_anything_is_submitted(index, slurm, cluster):
    with pytest.raises(LaunchError, match=r"could not be built.*\s.*gamma was not found"):
        add_workers(SlurmManager(1, packages=["alpha", "gamma"]))
    assert not slurm.queue()


@pytest.mark.slow
def test_two_builders_make_one_environment(index, cluster, capfd):
    with ThreadPoolExecutor() as threads:
        list(threads.map(cluster.add_workers, [LocalManager(1, packages=["beta"]) for _ in range(2)]))
    assert said(capfd).count("building an environment") == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_build_ends_with_its_driver_and_the_next_one_works(index, cluster, installed, tmp_path, how):
    (slow := tmp_path / "slow").mkdir()
    stall = f'[ "$1" = pip ] && echo $$ >{slow}/new && mv {slow}/new {slow}/pid && exec sleep 600'
    write_script(slow, f'#!/bin/sh\n{stall}\nexec {shutil.which("uv")} "$@"\n', "uv").chmod(0o755)
    source = "import managers, workers; workers.add_workers(managers.LocalManager(1, packages=['beta']))"
    with subprocess.Popen([sys.executable, "-c", source], env=os.environ | {"PATH": f"{slow}:/usr/bin:/bin"}) as driver:
        try:
            wait_until((slow / "pid").exists)
        finally:
            driver.send_signal(how)
    wait_until(lambda: not alive(int((slow / "pid").read_text())))
    assert "beta" in remote_call_fetch(installed, add_workers(LocalManager(1, packages=["beta"])))
    assert len(list(index.environments.glob("*.draft*"))) == 1


def test_an_ssh_host_builds_its_own(index, start_sshd, cluster, installed):
    server = start_sshd(env=index.env)
    setup = f"PATH={os.path.dirname(sys.executable)}:$PATH"  # as a site's module would: a login resets PATH
    group = add_workers(SSHManager([f"2*{server.host}"], ssh_config=server.config, setup=setup, packages=["alpha"]))
    assert list(group.everywhere(installed).values()) == [{"alpha": "2.0"}] * 2


@pytest.mark.long
def test_a_host_without_uv_gets_it_from_its_index(index, start_sshd, cluster, installed, tmp_path):
    server, (python, _) = start_sshd(env=index.env), make_venv(tmp_path / "bare")
    options = {"setup": f"PATH={python.parent}:/usr/bin:/bin", "env": {"HOME": tmp_path}, "packages": ["alpha"]}
    manager = SSHManager([server.host], ssh_config=server.config, **options)
    with pytest.raises(LaunchError, match=r"There is no uv 0\.9 or later, and pip could not fetch it"):
        add_workers(manager)
    index.add("uv", "1.0", files={"uv-1.0.data/scripts/uv": f'#!/bin/sh\nexec {shutil.which("uv")} "$@"\n'})
    assert remote_call_fetch(installed, add_workers(manager)) == {"alpha": "2.0"}


def test_a_python_that_cannot_be_had_is_explained(index, cluster):
    with pytest.raises(LaunchError, match="neither found nor could download Python /nowhere/python"):
        add_workers(LocalManager(1, packages=[], python="/nowhere/python"))


def test_slurm_behind_ssh_takes_one_login_though_setup_fails_there(index, slurm, start_sshd, cluster, installed):
    server = start_sshd(env=index.env | slurm.env)
    only_on_nodes = 'test -n "$SLURM_JOB_ID"'
    manager = SlurmManager(1, via=server.host, ssh_config=server.config, packages=["alpha"], setup=only_on_nodes)
    assert remote_call_fetch(installed, add_workers(manager)) == {"alpha": "2.0"}
    assert server.logins() == 1


def test_a_detached_job_runs_in_it(index, slurm, installed, tmp_path):
    job = Registry(tmp_path / "jobs").submit(SlurmManager(packages=["alpha==1.0"]), installed)
    assert job.result(timeout=60) == {"alpha": "1.0"}


@pytest.mark.slow
def test_a_missing_package_suggests_it(index, cluster):
    with pytest.raises(ImportError, match="packages='same'"):
        remote_call_fetch(importlib.import_module, add_workers(LocalManager(1, packages=[])), "psutil")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"packages": "numpy"}, "There is no file .*numpy. For one package, write a list"),
        ({"packages": ["numpy=2"]}, "not a requirement"),
        ({"packages": ["a @ file:///a\n--no-index"]}, "line break"),
        ({"packages": ["requirements.txt"]}, "Write packages='requirements.txt'"),
        ({"packages": True}, "takes 'same'"),
        ({"packages": "environment.yml"}, "Export its packages"),
        ({"packages": "uv.lock"}, "cannot read .*pyproject.toml"),
        ({"packages": "loop.txt"}, "includes itself"),
        ({"packages": "same", "python": ["env", "python"]}, "cannot be a command"),
    ],
)
def test_nonsense_is_refused(options, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("environment.yml", "uv.lock", "loop.txt"):
        (tmp_path / name).write_text("-r loop.txt")
    with pytest.raises((TypeError, ValueError), match=complaint):
        SlurmManager(**options)


def test_workers_started_by_hand_cannot_have_it():
    with pytest.raises(TypeError, match="cannot apply packages"):
        ExternalManager(packages=[])


@pytest.mark.slow
def test_a_comment_ends_with_its_line(index, cluster, installed, tmp_path):
    index.add("gamma", "1.0")
    (file := tmp_path / "requirements.txt").write_text("# from C:\\lab\\\nbeta  # or D:\\\ngamma\n")
    assert remote_call_fetch(installed, add_workers(LocalManager(1, packages=file))).keys() == {
        "alpha",
        "beta",
        "gamma",
    }


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("-e git+https://host.invalid/lab/a.git@v1#egg=a", "git+https://host.invalid/lab/a.git@v1#egg=a"),
        ("-e git+git@host.invalid:lab/a.git@v1#egg=a", "git+ssh://git@host.invalid/lab/a.git@v1#egg=a"),
        ("--editable='git+file:///lab/a'", "git+file:///lab/a"),
        ("-e 'file:///lab/a'", ""),
        ("-e ../a", ""),
    ],
)
def test_an_editable_line_is_kept_unless_it_is_a_local_folder(tmp_path, line, kept):
    (file := tmp_path / "requirements.txt").write_text(line)
    assert LocalManager(1, packages=file).packages.files["requirements.txt"] == kept


@pytest.mark.slow
def test_same_takes_no_strangers_package_for_one_from_a_folder(index, cluster, installed, tmp_path, monkeypatch, capfd):
    index.add("app", "1.0", "mine")
    index.add("mine", "1.0")  # a stranger's
    for name, installer in {"app": None, "mine": "pip", "alpha": "conda"}.items():
        (info := tmp_path / "site-packages" / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(metadata(name, "1.0"))
        if installer:
            (info / "INSTALLER").write_text(f"{installer}\n")
            (info / "direct_url.json").write_text(json.dumps({"url": f"file:///src/{name}", "dir_info": {}}))
    importlib.import_module("managers.packages.installed")
    with monkeypatch.context() as on_the_laptop:
        on_the_laptop.setattr(sys, "path", [str(tmp_path / "site-packages")])
        manager = LocalManager(1, packages="same")
    assert remote_call_fetch(installed, add_workers(manager)) == {"app": "1.0", "alpha": "1.0"}
    assert "mine==1.0: it came from no index; the driver's cannot be used: its installer listed no files" in said(capfd)
