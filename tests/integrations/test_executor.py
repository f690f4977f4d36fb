import concurrent.futures
import gc
import os
import pickle
import shutil
import subprocess
import threading
import time
import weakref

import pytest

from tests.api.support import die, keep_busy
from tests.support import require, run_script, wait_until
from workers import (
    Cluster,
    Executor,
    RemoteChannel,
    WorkerLost,
    WorkerPool,
    WorkersError,
    add_workers,
    my_id,
    worker_ids,
)
from workers.worker.board import BEGAN_AT
from workers.worker.running import current_call


class Thing:
    def method(self):
        return Thing()


def test_every_keyword_goes_to_the_function(pair):
    keywords = dict.fromkeys(["fn", "self", "f", "where", "timeout"], 0)
    with Executor() as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        assert executor.submit(dict, **keywords).result() == keywords
    assert worker_ids() == [2, 3]


def test_it_keeps_to_its_pool_and_cluster(pair):
    executor = Executor(WorkerPool([3]))
    with Cluster():
        assert set(executor.map(lambda _: my_id(), range(20))) == {3}
        assert Executor().submit(my_id).result() == 1
    with pytest.raises(TypeError, match=r"Executor\(add_workers\(4\)\)"):
        Executor(4)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ((divmod, 1, 0), ZeroDivisionError),
        ((repr, threading.Lock()), pickle.PicklingError),
        ((threading.Lock,), pickle.PicklingError),
        ((None,), TypeError),
        ((die,), WorkerLost),
    ],
)
def test_any_failure_goes_into_its_own_future(pair, call, error):
    with Executor() as executor:
        assert isinstance(executor.submit(*call).exception(), error)
        assert executor.submit(abs, -1).result() == 1


def test_map_is_eager_ordered_and_chunked(pair):
    executor = Executor()
    for chunksize in (1, 3, 100):
        items = iter(range(10))
        results = executor.map(pow, items, range(20), chunksize=chunksize)
        assert not list(items)
        assert list(results) == [n**n for n in range(10)]
    assert len(set(executor.map(lambda _: my_id(), range(10), chunksize=10))) == 1
    results = executor.map(divmod, [1, 1], [1, 0])
    assert next(results) == (1, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(ValueError, match="chunksize"):
        executor.map(abs, [], chunksize=0)


@pytest.mark.parametrize("chunksize", [1, 2])
def test_a_map_that_times_out_cancels_the_rest(pair, chunksize):
    ran, releases = RemoteChannel(9), [keep_busy(id) for id in pair]
    with Executor() as executor:
        with pytest.raises(TimeoutError):
            next(executor.map(ran.put, range(5), timeout=0.05, chunksize=chunksize))
        for release in releases:
            release()
    ran.close()
    assert not list(ran)


def test_wait_and_as_completed(pair):
    gate, executor = RemoteChannel(), Executor()
    slow, failing = executor.submit(gate.take), executor.submit(divmod, 1, 0)
    assert concurrent.futures.wait([slow, failing], return_when="FIRST_EXCEPTION") == ({failing}, {slow})
    assert slow.running()
    assert not slow.cancel()
    completed = concurrent.futures.as_completed([slow, failing])
    assert next(completed) is failing
    gate.put(None)
    assert list(completed) == [slow]


def test_shutdown_waits_for_calls_and_their_callbacks(pair):
    seen = []
    with Executor() as executor:
        for n in range(6):
            executor.submit(abs, n).add_done_callback(lambda done: (time.sleep(0.05), seen.append(done.result())))
    assert sorted(seen) == list(range(6))
    for refused in (lambda: executor.submit(abs, 1), lambda: executor.map(abs, [])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            refused()


def test_shutdown_can_cancel_what_waits_and_be_called_from_a_callback(pair):
    gate, executor, called_back = RemoteChannel(), Executor(WorkerPool([2])), threading.Event()
    running, *waiting = (executor.submit(gate.take) for _ in range(5))
    running.add_done_callback(lambda _: (executor.shutdown(), called_back.set()))
    wait_until(running.running)
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in waiting)
    gate.put("ran")
    assert running.result() == "ran"
    assert called_back.wait(30)


@pytest.mark.slow
def test_no_stale_references(pair):
    executor, argument = Executor(), Thing()
    future = executor.submit(argument.method)
    references = [weakref.ref(value) for value in (argument, future, future.result())]
    del argument, future
    for chunksize in (1, 3):
        results = executor.map(Thing.method, [Thing()] * 3, chunksize=chunksize)
        references.append(weakref.ref(next(results)))
        gc.disable()
        try:
            wait_until(lambda: not any(reference() for reference in references))
        finally:
            gc.enable()


def test_its_width_counts_workers_that_a_backlog_would_bring(cluster):
    assert Executor()._max_workers == 1
    group = add_workers(2)
    assert (Executor()._max_workers, Executor([2])._max_workers) == (2, 1)
    assert Executor(group.adapt(0, 5))._max_workers == 5


@pytest.mark.parametrize(("ending", "seconds", "finished"), [("pass", 0.5, True), ("1 / 0", 600, False)])
def test_a_program_finishes_its_calls_unless_it_fails(tmp_path, ending, seconds, finished):
    script = f"""
        import pathlib, time
        from workers import Executor, add_workers

        executor = Executor(add_workers(1))
        executor.submit(lambda: (time.sleep({seconds}), pathlib.Path("finished").touch()))
        executor.shutdown(wait=False)
        {ending}
    """
    run_script(tmp_path, script, check=finished)
    assert (tmp_path / "finished").exists() == finished


@pytest.mark.slow
def test_dask_computes_on_all_workers(tmp_path):
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    usable = shutil.which("unshare") and subprocess.run([*isolated, "true"]).returncode == 0
    require(usable, "needs network namespaces and `apt install iproute2`")
    script = """
        import dask, dask.array
        from workers import Executor, RemoteChannel, add_workers, my_id

        add_workers(2)
        meeting = RemoteChannel(0)
        sides = [dask.delayed(lambda f=f: (f(), my_id())[1])() for f in (lambda: meeting.put(0), meeting.take)]
        with Executor() as executor:
            assert sorted(dask.compute(*sides, scheduler=executor)) == [2, 3]
            assert dask.array.arange(1000, chunks=100).sum().compute(scheduler=executor) == 499500
    """
    run_script(tmp_path, script, prefix=isolated)


def test_a_call_that_a_closed_cluster_refuses_is_not_waited_for():
    with Cluster():
        executor = Executor()
    with pytest.raises(WorkersError, match="closed"), executor:
        executor.submit(abs, -1)


@pytest.mark.slow
def test_callbacks_may_shut_down_on_a_cancellation_and_submit_at_exit(tmp_path):
    script = """
        import os, time
        from workers import *

        add_workers(1)
        first, second = Executor(), Executor()
        running = remote_call(time.sleep, 2, 1)
        (waiting := first.submit(abs, 1)).add_done_callback(lambda _: first.shutdown())
        print(waiting.cancel(), flush=True)
        if not os.fork():
            try:
                running.result()
            except WorkersError as error:
                print("forked" in str(error), flush=True)
            os._exit(0)
        os.wait()
        again = lambda _: second.submit(lambda: time.sleep(0.3) or 7).add_done_callback(lambda f: print(f.result()))
        second.submit(time.sleep, 0.3).add_done_callback(again)
    """
    assert run_script(tmp_path, script).stdout.split() == ["True", "True", "7"]


def test_map_runs_all_items_as_they_were_without_being_iterated(pair, tmp_path):
    def touch(name):
        (tmp_path / str(name[0])).touch()
        return 1 / name[0]

    items = [[number] for number in range(-300, 300)]
    with Executor() as executor:
        results = executor.map(touch, items)
        for item in items:
            item[0] = "changed"
    assert len(list(tmp_path.iterdir())) == 600
    assert [next(results) for _ in range(300)] == [1 / number for number in range(-300, 0)]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_batches_quick_items_and_runs_none_twice(pair, tmp_path):
    def work(number):
        with open(tmp_path / "runs", "a") as runs:
            runs.write(f"{number}\n")
        return die() if number == 1500 else number

    seen = []
    with pytest.raises(WorkerLost), Executor() as executor:
        seen.extend(executor.map(work, range(2000)))
    runs = (tmp_path / "runs").read_text().split()
    assert seen == list(range(len(seen))) and "1500" in runs and len(runs) == len(set(runs))
    tickets = Executor().map(lambda _: (os.getpid(), current_call().cells[BEGAN_AT]), range(2000))
    assert len(set(tickets)) < 200


def test_shutdown_cancels_the_unsent_items_of_a_map(pair, tmp_path):
    def wait(number):
        (tmp_path / f"began-{number}").touch()
        wait_until((tmp_path / "go").exists)

    results = (executor := Executor()).map(wait, range(50))
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    executor.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    executor.shutdown()
    assert [next(results), next(results)] == [None, None] and len(list(tmp_path.iterdir())) == 3
    with pytest.raises(concurrent.futures.CancelledError):
        next(results)
