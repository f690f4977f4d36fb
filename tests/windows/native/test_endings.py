import atexit
import contextlib
import os
import subprocess
import sys
import time
import venv

import psutil
import pytest

from managers import ExternalManager, LocalManager
from managers.local_shell import LocalShell
from tests.support import alive, wait_until, write_script
from workers import Cluster, WorkerLost, add_workers, remote_call, remote_call_fetch, should_stop
from workers.coordinator import descriptors

pytestmark = pytest.mark.long

BUSY_DRIVER = """
    import os, subprocess, sys, time
    from workers import add_workers, remote_call, remote_call_fetch

    add_workers(1)
    sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]
    pids = remote_call_fetch(lambda: (os.getppid(), os.getpid(), subprocess.Popen(sleeper).pid), 2)
    remote_call(sum, 2, range(10**15))
    print(*pids, flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("ending", ["driver exits", "driver is killed", "supervisor is killed"])
def test_nothing_is_left_although_the_runner_holds_the_gil(tmp_path, ending):
    with running(write_script(tmp_path, BUSY_DRIVER)) as driver:
        pids = [int(pid) for pid in driver.stdout.readline().split()]
        assert len(pids) == 3 and all(map(alive, pids))
        if ending == "driver exits":
            driver.stdin.close()
            assert driver.wait() == 0
        else:
            psutil.Process(driver.pid if ending == "driver is killed" else pids[0]).kill()
        wait_until(lambda: not any(map(alive, pids)))


def test_a_virtual_environments_worker_stays_in_it_and_runs_its_exit_handlers(tmp_path):
    venv.create(tmp_path / "env", system_site_packages=True)
    python, farewell = str(tmp_path / "env/Scripts/python.exe"), str(tmp_path / "farewell")
    with Cluster():
        add_workers(LocalManager(1, python=python))
        assert remote_call_fetch(lambda: sys.executable, 2) == python
        remote_call_fetch(lambda: atexit.register(os.mkdir, farewell) and None, 2)
    assert os.path.isdir(farewell)


def test_ctrl_break_is_a_warning_and_a_worker_too_many_is_turned_away(tmp_path, monkeypatch):
    source = """
        import signal, sys, threading
        from workers import start_worker

        cookie = sys.stdin.readline()
        threading.Thread(target=lambda: (sys.stdin.readline(), signal.raise_signal(signal.SIGBREAK))).start()
        start_worker(sys.argv[1], cookie)
    """

    def work():
        print("begun")
        while not should_stop():
            time.sleep(0.01)
        return "saved"

    monkeypatch.setattr(descriptors, "WINDOWS_LINKS", 1)
    monkeypatch.setenv("WORKERS_GRACE", "2")
    with Cluster(listen="127.0.0.1"):
        group = add_workers(manager := ExternalManager())
        with running(write_script(tmp_path, source), manager.address) as worker:
            os.write(worker.stdin.fileno(), f"{manager.cookie}\n".encode())
            group.wait(1, timeout=60)
            argv = [sys.executable, "-m", "workers", "start", manager.address]
            assert subprocess.run(argv, input=manager.cookie.encode(), capture_output=True).returncode != 0
            call = remote_call(work, 2)
            wait_until(lambda: call.logs)
            worker.stdin.close()
            assert call.result(30) == "saved"
            assert worker.wait(30) == 0
        with pytest.raises(WorkerLost, match="SIGBREAK"):
            remote_call_fetch(abs, 2, 1)


def test_a_command_that_takes_too_long_leaves_its_output():
    done = LocalShell().run([sys.executable, "-S", "-uc", "import time; print('so far'); time.sleep(60)"], timeout=3)
    assert (done.code, done.stdout) == (None, "so far\n")
