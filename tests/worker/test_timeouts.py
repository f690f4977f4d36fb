import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.api.support import count_run, hold_the_gil, occupy, runs
from tests.support import alive, wait_until
from workers import CallTimeout, WorkerLost, remote_call, remote_call_fetch, worker_info


def start_children(folder):
    children = [subprocess.Popen(["sleep", "1000"], start_new_session=apart) for apart in (False, True)]
    (folder / "pids").write_text(" ".join(str(child.pid) for child in children))


def children_gone(folder):
    return not any(alive(int(pid)) for pid in (folder / "pids").read_text().split())


@pytest.mark.slow
def test_a_timeout_stops_python_code_and_its_children_and_keeps_the_runner(pair, tmp_path):
    older = remote_call_fetch(lambda: subprocess.Popen(["sleep", "1000"]).pid, 2)
    remote_call_fetch(time.sleep, 2, 0.05 if sys.platform == "linux" else 1.1)  # start times are known only so well

    def stuck():
        start_children(tmp_path)
        time.sleep(1000)

    with pytest.raises(CallTimeout, match="1 s") as caught:
        remote_call_fetch(stuck, 2, timeout=1)
    assert not isinstance(caught.value, TimeoutError) and "time.sleep(1000)" in str(caught.value.__cause__)
    wait_until(lambda: children_gone(tmp_path))
    assert worker_info(2).restarts == 0 and alive(older)


@pytest.mark.slow
def test_a_timeout_stops_c_code_that_holds_the_gil(pair, tmp_path):
    def stuck():
        start_children(tmp_path)
        hold_the_gil()

    before = worker_info(2)
    future, following = remote_call(stuck, 2, timeout=1), remote_call(os.getpid, 2)
    assert isinstance(future.exception(), CallTimeout)
    assert following.result() == worker_info(2).pid != before.pid
    assert (worker_info(2).restarts, worker_info(2).job) == (1, before.job)
    wait_until(lambda: children_gone(tmp_path) and not alive(before.pid))


def test_a_swallowed_interrupt_is_still_a_timeout(pair):
    def stubborn():
        try:
            time.sleep(1000)
        except BaseException:
            return "finished anyway"

    assert isinstance(remote_call(stubborn, 2, timeout=0.1).exception(), CallTimeout)


def test_a_call_that_replaces_the_handler_does_not_spoil_the_next(pair):
    remote_call_fetch(lambda: signal.signal(signal.SIGINT, signal.SIG_IGN) and None, 2)
    assert isinstance(remote_call(time.sleep, 2, 1000, timeout=0.1).exception(), CallTimeout)
    assert worker_info(2).restarts == 0


def test_an_interrupt_waits_for_the_end_of_an_import(pair, tmp_path):
    (tmp_path / "slow_module.py").write_text("import time\ntime.sleep(0.4)\nWHOLE = True\n")

    def importing():
        sys.path.insert(0, str(tmp_path))
        __import__("slow_module")
        time.sleep(1000)

    assert isinstance(remote_call(importing, 2, timeout=0.2).exception(), CallTimeout)
    assert worker_info(2).restarts or remote_call_fetch(lambda: sys.modules["slow_module"].WHOLE, 2)


@pytest.mark.slow
def test_waiting_does_not_count(pair):
    blocker = remote_call(time.sleep, 2, 1.5)
    assert remote_call(abs, 2, -1, timeout=1).result() == 1 and blocker.done()


@pytest.mark.slow
def test_timeouts_at_the_edge_never_hit_another_call(pair):
    edgy = [(remote_call(time.sleep, 2, 0.02, timeout=0.02), remote_call(abs, 2, -n)) for n in range(30)]
    for n, (racing, innocent) in enumerate(edgy):
        assert racing.exception() is None or isinstance(racing.exception(), CallTimeout)
        assert innocent.result() == n


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        (lambda: ctypes.string_at(0), ["SIGSEGV", "Fatal Python error", "string_at"]),
        (lambda: os._exit(7), ["exited with code 7"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["SIGKILL"]),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), ["SIGTERM"]),
    ],
)
def test_a_crash_is_explained_and_the_worker_goes_on(pair, tmp_path, crash, words):
    def doomed():
        count_run(tmp_path, "doomed")
        print("last words")
        crash()

    future, following = remote_call(doomed, 2), remote_call(abs, 2, -1)
    assert isinstance(future.exception(), WorkerLost)
    for word in (*words, "last words", "Worker 2", worker_info(2).host, worker_info(2).job):
        assert word in str(future.exception())
    assert following.result() == 1 and runs(tmp_path, "doomed") == 1


@pytest.mark.slow
def test_a_crash_among_quick_calls_fails_only_its_own(pair, tmp_path):
    def quick(n):
        count_run(tmp_path, n)
        return os._exit(1) if n == 200 else n

    futures = [remote_call(quick, 2, n) for n in range(400)]
    assert [n for n, future in enumerate(futures) if future.exception()] == [200]
    assert {runs(tmp_path, n) for n in range(400)} == {1}


def test_a_runner_killed_while_idle_costs_no_call(pair):
    os.kill(worker_info(2).pid, signal.SIGKILL)
    wait_until(lambda: worker_info(2).restarts == 1)
    assert remote_call_fetch(abs, 2, -1) == 1


@pytest.mark.slow
def test_an_ignored_interrupt_ends_in_a_kill(pair, tmp_path):
    future = remote_call(lambda: (tmp_path / "started").touch() or hold_the_gil(), 2)
    wait_until((tmp_path / "started").exists)
    future.interrupt()
    assert "ignored the interrupt" in str(future.exception())
    _, release = occupy(2, tmp_path)
    release.touch()
