"""What a program waits for as it ends, and Ctrl-C then or while workers are starting."""

import signal
import subprocess
import sys

import psutil
import pytest

from managers import ExternalManager
from tests.support import alive, run_script, wait_until, write_script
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


SAVING = """
        import atexit, pathlib, queue, sys, time
        from workers import *

        def save(name, *_):
            time.sleep(0.6)
            pathlib.Path(name).touch()
"""
BACKGROUND = {
    "queued": "add_workers(1); remote_do(save, ANY, 'other'); remote_do(save, ANY, 'saved')",
    "after a future": "add_workers(1); remote_do(save, 2, 'saved', remote_call(save, 2, 'other')); sys.exit(0)",
    "nested": "add_workers(2); remote_call_fetch(lambda: remote_do(save, 3, 'saved'), 2)",
    "nested, later": "add_workers(2); remote_do(lambda: remote_do(save, 3, 'saved', remote_call(save, 3, 'o')), 2)",
    "in the script": "add_workers(1); remote_do(save, 1, 'saved')",
    "calling the script": "add_workers(1); remote_do(lambda: remote_call_fetch(save, 1, 'saved'), 2)",
    "with no worker": "remote_do(save, ANY, 'saved')",
    "in a group's block": "with add_workers(1) as group: remote_do(save, group, 'saved')",
    "in a cluster's block": "with Cluster(): add_workers(1); remote_do(save, ANY, 'saved')",
    "consumer": "add_workers(1); c = RemoteChannel(2); remote_do(lambda: [*map(save, c)], 2); c.put('saved')",
}
ONLY_WAITING = {
    "for a channel": "add_workers(1); remote_do(list, 2, RemoteChannel())",
    "behind such a call": "add_workers(1); c = RemoteChannel(); remote_do(abs, 2, remote_call(list, 2, c))",
    "for a channel in the script": "add_workers(1); remote_do(list, 1, RemoteChannel())",
    "for the script": "add_workers(1); remote_do(lambda: remote_call_fetch(lambda: queue.Queue().get(), 1), 2)",
    "beside a plain call": "add_workers(2); remote_call(time.sleep, 3, 1000); remote_do(abs, 2, 1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKGROUND)
def test_a_script_that_ends_well_waits_for_remote_do_and_says_so(tmp_path, name):
    done = run_script(tmp_path, f"{SAVING}        {BACKGROUND[name]}")
    assert (tmp_path / "saved").exists() and "waiting for the calls of remote_do" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLY_WAITING)
def test_it_does_not_wait_for_a_call_that_only_waits(tmp_path, name):
    assert run_script(tmp_path, f"{SAVING}        {ONLY_WAITING[name]}", timeout=30).returncode == 0


def test_a_script_that_raises_does_not_wait_for_remote_do(tmp_path):
    done = run_script(tmp_path, f"{SAVING}        add_workers(1); remote_do(time.sleep, 2, 1000); 1 / 0", check=False)
    assert "ZeroDivisionError" in done.stderr and "waiting for" not in done.stderr


@pytest.mark.slow
def test_a_slow_exit_handler_finishes(tmp_path):
    register = "lambda: atexit.register(lambda: time.sleep(4) or save('saved')) and None"
    done = run_script(tmp_path, f"{SAVING}        add_workers(1); everywhere({register})")
    assert (tmp_path / "saved").exists() and "waiting for the exit handlers of worker 2" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "last", ["remote_do(time.sleep, 3, 1000)", "", "print('waiting for', file=sys.stderr); time.sleep(1000)"]
)
def test_ctrl_c_skips_remote_do_and_exit_handlers(tmp_path, last):
    source = f"{SAVING}        add_workers(2); everywhere(lambda: atexit.register(time.sleep, 1000) and None); {last}"
    with psutil.Popen([sys.executable, write_script(tmp_path, source)], stderr=subprocess.PIPE, text=True) as driver:
        try:
            assert "waiting for" in driver.stderr.readline()
            family = driver.children(recursive=True)
            driver.send_signal(signal.SIGINT)
            driver.communicate(timeout=30)
        finally:
            if driver.poll() is None:
                driver.kill()
    assert driver.returncode == -signal.SIGINT
    wait_until(lambda: not any(alive(process.pid) for process in family))
