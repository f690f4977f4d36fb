"""Calls that go past the supervisor keep every guarantee."""

import concurrent.futures
import contextlib
import os
import random
import signal
import socket
import sys
import threading
import time

import pytest

from tests.api.support import supervisor_of
from tests.support import alive, run_script, wait_until
from workers import ANY, RemoteError, WorkerLost, add_workers, remote_call, remote_call_fetch, remote_keep, worker_info
from workers.net import unix

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="direct lines need Linux")


@contextlib.contextmanager
def frozen_supervisor(worker):
    supervisor = supervisor_of(worker)
    supervisor.suspend()
    try:
        yield
    finally:
        supervisor.resume()


def direct_link(cluster, worker):
    return wait_until(lambda: cluster._driver.coordinator.links[worker].direct.link)


def test_every_runner_gets_a_line_and_only_calls_without_a_timeout_take_it(cluster):
    add_workers(1)
    data = os.urandom(5 << 20)
    for _ in range(2):
        direct_link(cluster, 2)
        remote_call(bytes, 2, data).result()  # the snapshot comes by way of the supervisor
        with frozen_supervisor(2):
            assert remote_call(bytes, 2, data).result(30) == data
            watched = remote_call(int, 2, timeout=60)
            assert not concurrent.futures.wait([watched], timeout=0.2).done
        assert watched.result() == 0
        with pytest.raises(WorkerLost):
            remote_call_fetch(os._exit, 2, 1)


@pytest.mark.slow
def test_a_result_never_overtakes_its_output(cluster):
    add_workers(1)
    for number in range(1500):
        future = remote_call(os.write, 2, 1, b"%d\n" % number)
        future.result()
        assert future.logs == f"{number}\n"


def test_news_of_a_death_never_overtakes_a_result(cluster, tmp_path):
    add_workers(1)
    go = tmp_path / "go"

    def answer_then_die():
        while not go.exists():
            time.sleep(0.01)

        def die_once_idle():
            while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "_serve_directly":
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=die_once_idle).start()
        return bytes(150_000)

    link = direct_link(cluster, 2)
    pid, future = worker_info(2).pid, remote_call(answer_then_die, 2)
    wait_until(future.running)
    supervisor = supervisor_of(2)
    cluster._driver.io.soon(link.set_reading, False)  # so the supervisor's word is certain to come first
    go.touch()
    wait_until(lambda: not alive(pid) and supervisor.children())
    assert future.result(30) == bytes(150_000)


@pytest.mark.slow
def test_interrupted_large_calls_leave_later_ones_running_once_and_in_order(cluster):
    add_workers(1)

    def note(number, ballast=b""):
        vars(sys).setdefault("noted", []).append(number)
        return list(sys.noted)

    chance, certain, ballast = random.Random(1), [], bytes(12 << 20)
    for number in range(0, 120, 3):
        large = remote_call(note, 2, number, ballast, timeout=chance.choice([None, 60]))
        time.sleep(chance.random() / 200)
        large.interrupt()
        later = [remote_call(note, 2, number + step, timeout=chance.choice([None, 60])) for step in (1, 2)]
        with contextlib.suppress(RemoteError, concurrent.futures.CancelledError):
            large.result()
        certain += [future.result()[-1] for future in later]
    noted = remote_call_fetch(note, 2, 999)
    assert noted == sorted(set(noted))
    assert certain == [number for number in range(120) if number % 3]


def test_nothing_waits_behind_a_lone_call_that_turns_out_slow(pair, tmp_path):
    def hold_until(name, talk=False):
        while name and not (tmp_path / name).exists():
            if talk:
                print(flush=True)
            time.sleep(0.01)

    for worker in pair:
        remote_call_fetch(hold_until, worker, None)
    remote_call_fetch(hold_until, 2, None)
    slow, other = remote_call(hold_until, 2, "end", True), remote_call(hold_until, 3, "begin")
    quick = [remote_call(hold_until, ANY, None) for _ in range(20)]
    heard = len(slow.logs)
    wait_until(lambda: len(slow.logs) > heard + 3)
    (tmp_path / "begin").touch()
    assert not concurrent.futures.wait([other, *quick], timeout=20).not_done
    (tmp_path / "end").touch()
    slow.result()


def test_a_runners_death_does_not_kill_a_driver_that_dies_of_broken_pipes(tmp_path):
    run_script(
        tmp_path,
        """
        import os, signal, time
        from workers import Cluster, add_workers, remote_call, worker_info

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with Cluster() as cluster:
            add_workers(1)
            while not (link := cluster._driver.coordinator.links[2].direct.link):
                time.sleep(0.01)
            pid = worker_info(2).pid
            os.kill(pid, signal.SIGSTOP)
            future = remote_call(len, 2, bytes(50 << 20))
            while not link.congested:
                time.sleep(0.01)
            cluster._driver.io.soon(lambda: (link.set_reading(False), os.kill(pid, signal.SIGKILL)))
            assert future.result() == 50 << 20
        """,
    )


def test_a_line_that_fails_in_the_driver_fails_its_call(cluster):
    def fail(data):
        raise MemoryError

    add_workers(1)
    direct_link(cluster, 2).receive_with(fail)
    with pytest.raises(WorkerLost, match="could not use its link: MemoryError"):
        remote_call(time.sleep, 2, 0.01).result(30)


def test_each_end_refuses_any_process_but_the_one_it_expects():
    with unix.listen() as listener, socket.socket(socket.AF_UNIX) as stranger:
        name, me, another = listener.getsockname(), os.getpid(), os.getppid()
        assert unix.dial(name, another) is None
        stranger.connect(name)
        assert unix.accept(listener, another) is None
        assert stranger.recv(1) == b""
        with unix.dial(name, me) as near, unix.accept(listener, me) as far:
            near.send(b"x")
            assert far.recv(1) == b"x"


@pytest.mark.slow
def test_a_kept_value_is_read_whole_while_its_holder_answers_calls(pair):
    kept = remote_keep(lambda: b"k" * 2_000_000, 2)
    for _ in range(150):
        read = remote_call(lambda: kept.get().count(b"k"), 3)
        while not read.done():
            assert remote_call_fetch(lambda: b"7" * 300_000, 2).count(b"7") == 300_000
        assert read.result() == 2_000_000
