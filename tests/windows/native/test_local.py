"""One pair of workers serves all of these, since each Python is slow to start under Wine."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from managers import LocalManager
from tests.support import alive, wait_until
from workers import (
    CallTimeout,
    Cluster,
    LaunchError,
    RemoteChannel,
    RemoteError,
    WorkerLost,
    add_workers,
    pmap,
    remote_call,
    remote_call_fetch,
    report,
    share,
    worker_info,
    worker_stacks,
)

SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]


@pytest.fixture(scope="module", autouse=True)
def pair():
    with Cluster(echo=False):
        ids = list(add_workers(2))
        yield ids
        pids = [pid for id in ids for pid in remote_call_fetch(lambda: (os.getpid(), os.getppid()), id)]
    wait_until(lambda: not any(map(alive, pids)), what="the workers' processes to end")


def test_calls_maps_and_large_values():
    assert remote_call_fetch(os.getpid, 2) == worker_info(2).pid
    assert pmap(lambda x: x * x, range(200)) == [x * x for x in range(200)]
    data = os.urandom(8 << 20)
    assert remote_call_fetch(bytes, 3, data) == data
    shared = share(data)
    assert [remote_call_fetch(lambda: len(shared.get()), id) for id in (2, 3)] == [len(data)] * 2
    assert remote_call_fetch(lambda: remote_call_fetch(abs, 3, -4), 2) == 4
    assert worker_info(3).peak_memory > len(data)


def test_stacks_and_the_report():
    gate = RemoteChannel()
    waiting = remote_call(lambda: gate.take(), 2)
    wait_until(lambda: "1 worker at test_local.py" in worker_stacks())
    gate.put(None)
    waiting.result()
    assert "Next time: " in report() and "Peak memory of a worker 0M" not in report()
    with pytest.raises(ZeroDivisionError):
        remote_call_fetch(divmod, 2, 1, 0)


def test_each_call_gets_its_own_output():
    calls = [remote_call(print, 2, f"é {number}") for number in range(40)]
    flood = remote_call(print, 2, "x" * 200_000)
    raw = remote_call(os.write, 2, 2, b"raw\n")
    child = remote_call(os.system, 2, "echo child")
    child.result()
    assert [call.logs for call in calls] == [f"é {number}\n" for number in range(40)]
    assert (flood.logs, raw.logs, child.logs) == ("x" * 200_000 + "\n", "raw\n", "child\r\n")


def test_a_timeout_interrupts_sleeps_loops_and_waits_and_spares_the_runner():
    def spin():
        while True:
            pass

    channel, before = RemoteChannel(), worker_info(2).pid
    for stuck in (lambda: time.sleep(60), spin, lambda: channel.take()):
        with pytest.raises(CallTimeout):
            remote_call_fetch(stuck, 2, timeout=0.2)
    assert remote_call_fetch(os.getpid, 2) == before


def test_interrupting_a_call():
    call = remote_call(lambda: (print("begun"), time.sleep(60)), 2)
    wait_until(lambda: call.logs)
    call.interrupt()
    with pytest.raises(RemoteError, match="KeyboardInterrupt"):
        call.result()


def test_ctrl_c_ends_the_drivers_wait():
    call = remote_call(time.sleep, 2, 60)
    with pytest.raises(TimeoutError):
        call.result(0.15)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        call.result()
    assert not call.done()
    call.interrupt()


def test_a_timeout_ends_that_calls_children_and_a_kill_ends_all():
    def start_and_sleep():
        print(subprocess.Popen(SLEEPER).pid)
        time.sleep(60)

    earlier = remote_call_fetch(lambda: subprocess.Popen(SLEEPER).pid, 3)
    remote_call_fetch(time.sleep, 3, 0.1)  # more than a tick of the clock
    call = remote_call(start_and_sleep, 3, timeout=2)
    assert isinstance(call.exception(), CallTimeout)
    wait_until(lambda: not alive(int(call.logs)))
    assert alive(earlier)

    with pytest.raises(CallTimeout, match="was killed"):
        remote_call_fetch(sum, 3, range(10**15), timeout=0.1)
    wait_until(lambda: not alive(earlier))


def test_a_crash_is_named_and_the_worker_carries_on():
    def crash():
        print("last words")
        faulthandler._raise_exception(faulthandler._EXCEPTION_ACCESS_VIOLATION)

    with pytest.raises(WorkerLost, match=r"(?s)0xC0000005 \(access violation\).*last words"):
        remote_call_fetch(crash, 2)
    assert remote_call_fetch(abs, 2, -1) == 1
    assert worker_info(2).restarts == 1


def test_what_windows_cannot_do_is_refused():
    with pytest.raises(LaunchError, match="at most 500 workers"):
        add_workers(501)
    with pytest.raises(ValueError, match="POSIX shell"):
        LocalManager(1, setup="module load x")
    with pytest.raises(LaunchError, match="was not found"):
        add_workers(LocalManager(1, python=r"C:\no such\python.exe"))
