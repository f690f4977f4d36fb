"""Under a stand-in that takes from Python on Linux what it lacks on a Mac. No real Mac is involved."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import alive, run_script, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is for Linux")
AS_MACOS = {"PYTHONPATH": str(Path(__file__).parents[1] / "labs" / "as_macos")}


def test_a_worker_outlives_a_crash_and_a_timeout(tmp_path):
    source = """
        import os, sys, time
        from workers import add_workers, pmap, remote_call_fetch

        def item(x):
            return os._exit(1) if x == 1 else time.sleep(60) if x == 2 else sys.platform

        (worker,) = add_workers(1)
        print(pmap(item, range(4), batch_size=1, timeout=2, on_error=lambda error: "failed"))
        print(remote_call_fetch(abs, worker, -1))
    """
    assert (
        run_script(tmp_path, source, env=os.environ | AS_MACOS).stdout
        == "['darwin', 'failed', 'failed', 'darwin']\n1\n"
    )


def test_a_busy_runner_ends_with_its_killed_supervisor(tmp_path):
    source = """
        import os, signal
        from workers import WorkerLost, add_workers, remote_call_fetch

        def spin():
            with open("runner", "w") as file:
                file.write(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGKILL)
            while True:
                pass

        try:
            remote_call_fetch(spin, add_workers(1))
        except WorkerLost:
            print("lost", flush=True)
            os._exit(0)
    """
    assert run_script(tmp_path, source, env=os.environ | AS_MACOS).stdout == "lost\n"
    runner = int((tmp_path / "runner").read_text())
    try:
        wait_until(lambda: not alive(runner))
    finally:
        if alive(runner):
            psutil.Process(runner).send_signal(signal.SIGKILL)


def test_a_script_that_multiprocessing_runs_again_adds_no_workers(tmp_path):
    source = """
        import multiprocessing
        from workers import add_workers

        add_workers(1)
        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=int)).start()
            child.join()
            print(child.exitcode)
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "1\n" and "Put the script's work under `if __name__" in done.stderr
