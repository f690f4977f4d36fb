"""Ctrl-C while workers are starting, and while the program is ending."""

import signal
import subprocess
import sys

import psutil
import pytest

from managers import ExternalManager
from tests.support import alive, wait_until, write_script
from workers import Cluster, add_workers

WAITS = {
    "an executor's calls": """
        add_workers(1)
        Executor().submit(time.sleep, 1000)
        concurrent.futures.wait = slowly(concurrent.futures.wait)
    """,
    "a manager that is slow to cancel": """
        class Slow(LocalManager):
            def launch(self, request):
                launches = super().launch(request)
                launches[0].cancel = slowly(lambda: time.sleep(1000))
                return launches

        add_workers(Slow(1))
    """,
}
PRELUDE = """
        import atexit, concurrent.futures, time
        atexit.register(print, "an earlier handler")
        from managers import LocalManager
        from workers import *

        def slowly(wait):
            return lambda *args: print("waiting", flush=True) or wait(*args)
"""


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_during_exit_is_quiet_and_is_no_success(tmp_path, wait):
    argv, pipe = [sys.executable, write_script(tmp_path, PRELUDE + WAITS[wait])], subprocess.PIPE
    with psutil.Popen(argv, cwd=tmp_path, stdout=pipe, stderr=pipe, text=True) as driver:
        try:
            assert driver.stdout.readline() == "waiting\n"
            family = driver.children(recursive=True)
            driver.send_signal(signal.SIGINT)
            assert driver.communicate(timeout=30) == ("an earlier handler\n", "")
        finally:
            if driver.poll() is None:
                driver.kill()
    assert driver.returncode == -signal.SIGINT
    wait_until(lambda: not any(alive(process.pid) for process in family))


@pytest.mark.parametrize("is_late", [True, False], ids=["late", "stranger"])
def test_a_worker_that_was_on_its_way_is_turned_away_without_alarm(capsys, is_late):
    with Cluster(listen="127.0.0.1"):
        add_workers(manager := ExternalManager()).close()
        argv = [sys.executable, "-m", "workers", "start", manager.address]
        worker = subprocess.run(argv, input=manager.cookie if is_late else "other", capture_output=True, text=True)
    assert worker.returncode and "its launch is over" in worker.stderr
    assert ("wrong cookie" in capsys.readouterr().err) != is_late
