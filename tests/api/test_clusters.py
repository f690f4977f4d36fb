"""Several clusters and threads in one process, and what a cluster must survive."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from managers import LocalManager
from tests.support import run_script, wait_until
from workers import (
    ANY,
    Cluster,
    LaunchError,
    WorkerLost,
    WorkersError,
    add_workers,
    everywhere,
    remote_call,
    remote_call_fetch,
    worker_ids,
    worker_info,
)
from workers.snapshot.taking.sources import sources


def test_each_thread_has_the_cluster_of_its_own_block(cluster):
    both_inside = threading.Barrier(2, timeout=30)

    def own_workers(count):
        with Cluster():
            both_inside.wait()
            add_workers(count)
            both_inside.wait()
            return worker_ids()

    add_workers(3)
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(own_workers, [1, 2])) == [[2], [2, 3]]
        assert threads.submit(worker_ids).result() == [2, 3, 4]


def test_a_global_that_everywhere_assigned_in_the_driver_reaches_the_next_cluster(tmp_path):
    script = """
        from workers import *

        def set_up():
            global SCALE
            SCALE = 3

        def scaled(x):
            return x * SCALE

        with Cluster():
            everywhere(set_up)
            assert remote_call_fetch(scaled, ANY, 1) == 3
        with Cluster():
            add_workers(1)
            assert remote_call_fetch(scaled, 2, 2) == 6 and pmap(scaled, [3]) == [9]
    """
    run_script(tmp_path, script)


@pytest.mark.slow
def test_many_calls_with_no_workers_share_a_few_threads(cluster):
    before = threading.active_count()
    futures = [remote_call(lambda: time.sleep(0.01) or threading.active_count(), ANY) for _ in range(400)]
    assert max(future.result(30) for future in futures) - before < 50


@pytest.mark.slow
def test_everywhere_does_not_hold_its_payloads_in_memory(cluster):
    def held():
        return psutil.Process().memory_info().rss

    add_workers(1)
    before = held()
    for number in range(20):
        everywhere(len, bytearray([number]) * (10 << 20))
    wait_until(lambda: held() - before < 100 << 20)
    assert remote_call_fetch(abs, add_workers(1), -1) == 1


class _Touchy(LocalManager):
    def launch(self, request):
        launches = super().launch(request)
        for launch in launches:
            launch.expect_change = lambda: 1 / 0
        return launches


def test_a_manager_that_raises_when_a_worker_is_lost_holds_nothing_up(cluster):
    add_workers(_Touchy(1, replace=False))
    future = remote_call(time.sleep, 2, 600)
    psutil.Process(worker_info(2).pid).parent().kill()
    with pytest.raises(WorkerLost, match="ZeroDivisionError"):
        future.result(30)


def test_a_job_is_cancelled_even_if_the_code_cannot_be_followed(cluster, monkeypatch):
    before = set(psutil.Process().children())
    monkeypatch.setattr(sources, "follow", lambda: 1 / 0)
    with pytest.raises(LaunchError, match="ZeroDivisionError"):
        add_workers(1)
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
@pytest.mark.usefixtures("either_coordinator")
def test_whatever_races_the_closing_ends():
    def keep_going(work):
        with pytest.raises(WorkersError):
            while True:
                work()
                going.release()

    for _ in range(5):
        going = threading.Semaphore(0)
        with ThreadPoolExecutor() as threads, Cluster() as cluster:
            cluster.add_workers(1)
            works = [cluster.worker_ids, lambda: cluster.remote_call(int, 2).result(30)] * 2
            racing = [threads.submit(keep_going, work) for work in works]
            for _ in range(20):
                assert going.acquire(timeout=30)
        assert [one.result(30) for one in racing] == [None] * 4


def test_a_named_group_with_other_options_is_refused_and_they_are_named(cluster, tmp_path):
    add_workers(LocalManager(1, cpus=1, cwd=tmp_path, max_calls=5), name="own")
    with pytest.raises(WorkersError, match=r"These differ: max_calls\. Choose another name"):
        add_workers(LocalManager(1, cpus=1, cwd=str(tmp_path), max_calls=6), name="own")
