import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from importlib import resources
from pathlib import Path

import pytest

from managers import HPCPackManager
from tests.support import wait_until, write_script
from workers import Cluster, LaunchError, Registry, add_workers, remote_call_fetch, time_left, worker_info
from workers.testing import ManagerContract

TEXT = 'a b "c" %PATH% ^ & * ! é\nmore'


class Head:
    """The stand-in's programs in a folder on PATH, and what they have recorded there."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        source = shutil.copy(Path(__file__).with_name("standin.py"), folder)
        launcher = (resources.files("distlib") / "t64.exe").read_bytes()
        (folder / "job.exe").write_bytes(launcher + f'#!"{sys.executable}" -S\n'.encode())
        with zipfile.ZipFile(folder / "job.zip", "w") as members:
            members.write(source, "__main__.py")
        with open(folder / "job.exe", "ab") as program:
            program.write((folder / "job.zip").read_bytes())
        shutil.copy(folder / "job.exe", folder / "task.exe")

    def fact(self, name, job="1"):
        path = self.folder / job / name
        lines = path.read_text().splitlines() if path.exists() else []
        return json.loads(lines[-1]) if lines else None

    def commands(self):
        return [json.loads(text) for path in sorted(self.folder.glob("command-*")) if (text := path.read_text())]


@pytest.fixture(autouse=True)
def head(tmp_path, monkeypatch):
    head = Head(tmp_path / "HPC Pack")
    monkeypatch.setenv("PATH", f"{head.folder};{os.environ['PATH']}")
    (share := tmp_path / "my share & co").mkdir()
    monkeypatch.chdir(share)
    yield head
    wait_until(lambda: not os.listdir(share), 60, "the job's folder to go")
    wait_until(lambda: head.fact("state") in (None, "Canceled", "Finished"), 60, "the job to end")


def failure(manager):
    with Cluster(listen="127.0.0.1"), pytest.raises(LaunchError) as caught:
        add_workers(manager, timeout=60)
    return str(caught.value)


def test_a_worker_gets_its_options_and_the_secret_stays_in_one_private_file(head):
    manager = HPCPackManager(
        1, scheduler="head", time="1h", env={"TEXT": TEXT}, setup="set FROM_SETUP=yes", options="/priority:Highest"
    )
    with Cluster(listen="127.0.0.1"):
        (id,) = add_workers(manager, timeout=60)
        assert worker_info(id).job == "1.1@head"
        seen = remote_call_fetch(lambda: (os.getenv("TEXT"), os.getenv("FROM_SETUP"), os.getcwd()), id)
        assert seen == (TEXT, "yes", os.getcwd())
        assert 3400 < remote_call_fetch(time_left, id) <= 3600

        (folder,) = Path().iterdir()
        secret = json.loads((folder / "launch.json").read_text())["secret"].splitlines()[1]
        assert [path.name for path in folder.iterdir() if secret in path.read_text()] == ["launch.json"]
        assert secret not in str(head.commands())
        assert_owner_only(folder)
    assert not folder.exists()
    assert all("/scheduler:head" in command for command in head.commands())
    assert "/priority:Highest" in head.commands()[0]


def assert_owner_only(folder):
    descriptor, text, advapi = ctypes.create_string_buffer(4096), ctypes.c_wchar_p(), ctypes.windll.advapi32
    assert advapi.GetFileSecurityW(str(folder), 4, descriptor, 4096, ctypes.byref(ctypes.c_ulong()))
    assert advapi.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, 4, ctypes.byref(text), None)
    holders = {entry.rpartition(";")[2] for entry in text.value.split(")")[:-1]}
    assert len(holders - {"SY"}) == 1 and not holders & {"WD", "AU", "BU"}, text.value  # Wine adds the system


def test_a_password_prompt_is_not_waited_at(head):
    (head.folder / "password").touch()
    began = time.monotonic()
    error = failure(HPCPackManager(1))
    assert "Enter the password for" in error and "hpccred setcreds" in error
    assert time.monotonic() - began < 50
    assert not any(word.startswith("/scheduler") for command in head.commands() for word in command)


def test_what_cannot_work_is_refused(head, tmp_path):
    assert "would misread the %" in failure(HPCPackManager(1, shared_dir=tmp_path / "100%"))
    assert "client utilities" in failure(HPCPackManager(1, bin_dir=tmp_path))
    assert head.commands() == []
    with Registry(tmp_path / "100%") as registry:
        with pytest.raises(LaunchError, match="would misread the %"):
            registry.submit(HPCPackManager(), abs, -1)
        assert not registry


@pytest.mark.long
def test_detached_jobs(head, tmp_path):
    registry, manager, made = Registry(tmp_path / "my jobs"), HPCPackManager(2, scheduler="head"), tmp_path / "made"
    first = registry.run(manager, f'echo abc>"{made}" & echo written')
    letters = registry.map(manager, lambda index: made.read_text()[index], range(3), chunk_size=2, after=first)
    assert letters.result(100) == ["a", "b", "c"] and first.logs() == "written\n"
    assert head.fact("spec", job="2")["MaxCores"] == "2"
    wait_until(lambda: head.fact("state", job="2") == "Finished", 60)
    (head.folder / "full").touch()
    waiting = registry.submit(manager, abs, -1)
    assert "Not enough available cores" in waiting.reason
    assert waiting.cancel() and head.fact("state", job="3") == "Canceled"


@pytest.mark.long
def test_a_refusal_shows_what_job_exe_printed(head, tmp_path):
    (head.folder / "refuse").touch()
    assert "MinCores is out of range" in failure(HPCPackManager(1))
    assert "Invalid parameter: /priorty" in failure(HPCPackManager(1, options="/priorty:Low"))
    assert "Pass shared_dir=" in failure(HPCPackManager(1, shared_dir=tmp_path / "missing"))


@pytest.mark.long
def test_a_missing_folder_is_named():
    assert r"the working folder C:\no such does not exist" in failure(HPCPackManager(1, cwd=r"C:\no such"))


@pytest.mark.long
@pytest.mark.parametrize("queued", [True, False])
def test_the_janitor_cleans_up_after_a_killed_driver(head, tmp_path, queued):
    source = """
        import sys
        from managers import HPCPackManager
        from workers import Cluster, add_workers

        with Cluster(listen="127.0.0.1"):
            add_workers(HPCPackManager(1, setup=f'"{sys.executable}" -S -c "import time; time.sleep(300)"'))
    """
    if queued:
        (head.folder / "full").touch()
    with subprocess.Popen([sys.executable, write_script(tmp_path, source)], stderr=subprocess.PIPE) as driver:
        if queued:
            assert any(b"Not enough available cores" in line for line in driver.stderr)
        wait_until(lambda: head.fact("state") == ("Queued" if queued else "Running"), 60)
        assert os.listdir()
        driver.kill()
    wait_until(lambda: head.fact("state") == "Canceled", 60)


@pytest.mark.long
class TestContract(ManagerContract):
    patience = 60

    def make(self, n, **options):
        for_cmd = {
            "printf 'no %s left\\n' licence >&2": "set WHAT=licence\necho no %WHAT% left 1>&2",
            "false": "cmd /c exit 1",
            "sleep 600": f'"{sys.executable}" -S -c "import time; time.sleep(600)"',
        }
        return HPCPackManager(n, **options | {"setup": [for_cmd[line] for line in options.get("setup", ())]})
