import concurrent.futures
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from managers import LocalManager
from tests.api.support import occupy, supervisor_of
from tests.support import alive, run_script, wait_until, write_script
from workers import Cluster, LaunchError, WorkerLost, add_workers, pmap, remote_call_fetch, worker_info


def test_a_killed_supervisor_takes_its_processes_along_and_is_explained(pair, tmp_path):
    child = remote_call_fetch(lambda: print("last words") or subprocess.Popen(["sleep", "1000"]).pid, 2)
    future, _ = occupy(2, tmp_path)
    info = worker_info(2)
    supervisor_of(2).kill()
    assert isinstance(future.exception(), WorkerLost)
    for word in ("Worker 2", info.host, info.job, "supervisor was killed", "last words"):
        assert word in str(future.exception())
    wait_until(lambda: not alive(info.pid) and not alive(child))
    assert (list(pair), worker_info(2).state) == ([3], "lost")


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["supervisor", "runner"])
def test_a_frozen_process_is_noticed(tmp_path, frozen):
    with Cluster(liveness=2):
        add_workers(1)
        future, _ = occupy(2, tmp_path)
        runner = psutil.Process(worker_info(2).pid)
        victim = runner if frozen == "runner" else runner.parent()
        victim.suspend()
        assert isinstance(future.exception(), WorkerLost) and "frozen" in str(future.exception())
    wait_until(lambda: not alive(runner.pid) and not alive(victim.pid))


@pytest.mark.slow
def test_neither_a_busy_worker_nor_a_stalled_driver_counts_as_death(tmp_path):
    run_script(
        tmp_path,
        """
        import ctypes, os, signal, subprocess
        from workers import *

        def hold_the_gil(): return ctypes.PyDLL(None).sleep(3)

        with Cluster(liveness=1.5):
            add_workers(1)
            future = remote_call(hold_the_gil, 2)
            subprocess.run(["sh", "-c", f"kill -STOP {os.getpid()}; sleep 3; kill -CONT {os.getpid()}"])
            hold_the_gil()
            assert future.result() == remote_call_fetch(hold_the_gil, 2) == 0
            assert worker_info(2).restarts == 0
        """,
    )


@pytest.mark.parametrize("ending", ["kill", "kill group", "exit", "exception"])
def test_nothing_outlives_the_driver(tmp_path, ending):
    script = write_script(
        tmp_path,
        """
        import ctypes, os, subprocess, sys, time
        from workers import *

        def dig_in(name):
            for apart in (False, True):
                subprocess.Popen(["sleep", "1000"], start_new_session=apart)
            open(name, "w").close()
            ctypes.PyDLL(None).sleep(1000)

        for worker in add_workers(2):
            remote_call(dig_in, worker, f"ready-{worker}")
        assert sys.stdin.readline() == "exit\\n"
        """,
    )
    driver = psutil.Popen([sys.executable, script], cwd=tmp_path, stdin=subprocess.PIPE, start_new_session=True)
    with driver:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2, timeout=60)
        family = driver.children(recursive=True)
        if ending.startswith("kill"):
            (os.killpg if "group" in ending else os.kill)(driver.pid, signal.SIGKILL)
        else:
            driver.communicate(f"{ending}\n".encode())
    assert len(family) >= 8
    wait_until(lambda: not any(alive(process.pid) for process in family), timeout=15)


def test_a_driver_that_forks_harms_nothing(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, sys
        from workers import *
        group = add_workers(1)
        if not (pid := os.fork()):
            assert worker_ids() == []
            try:
                remote_call(abs, group, 1)
            except WorkersError as error:
                sys.exit("forked" not in str(error))  # runs the atexit handlers
            sys.exit(1)
        assert os.waitpid(pid, 0)[1] == 0 and remote_call_fetch(abs, 2, -1) == 1
        if not os.fork():
            sys.stdin.read()  # outlives the driver
            os._exit(0)
        print(worker_info(2).pid, flush=True)
        os.kill(os.getpid(), 9)
        """,
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        runner = int(driver.stdout.readline())
        wait_until(lambda: not alive(runner))


def test_replace_keeps_the_group_at_its_size(cluster):
    group = add_workers(LocalManager(2, replace=True))
    supervisor_of(2).kill()
    wait_until(lambda: list(group) == [3, 4])


@pytest.mark.slow
def test_a_map_outlasts_the_time_limit(cluster):
    group = add_workers(LocalManager(2, time="4s", warn_before="2s", replace=True))
    assert pmap(lambda n: time.sleep(0.1) or n, range(80)) == list(range(80))
    assert min(group.wait(2)) > 3


@pytest.mark.slow
def test_replacement_gives_up_with_the_reason(cluster, tmp_path):
    flag = tmp_path / "broken"
    group = add_workers(LocalManager(1, replace=True, setup=f"if test -e '{flag}'; then echo no licence; false; fi"))
    flag.touch()
    supervisor_of(2).kill()
    wait_until(lambda: not group)
    with pytest.raises(WorkerLost, match=r"(?s)Gave up after 5 failed launches.*no licence"):
        pmap(abs, [1])
    with pytest.raises(LaunchError, match="Gave up"):
        group.wait(1)


def test_a_warned_job_that_is_killed_runner_first_is_not_taken_for_a_crash(cluster, tmp_path):
    add_workers(LocalManager(1, env={"WORKERS_GRACE": "inf"}))
    call, _ = occupy(2, tmp_path)
    runner, supervisor = worker_info(2).pid, supervisor_of(2)
    supervisor.terminate()
    wait_until(lambda: worker_info(2).state == "draining")
    os.kill(runner, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(runner))
    assert not concurrent.futures.wait([call], timeout=0.2).done
    supervisor.kill()
    with pytest.raises(WorkerLost, match=r"was lost: .*it was sent SIGTERM"):
        call.result()
