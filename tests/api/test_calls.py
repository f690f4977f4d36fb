import concurrent.futures
import datetime
import functools
import operator
import os
import pickle
import random
import sys
import threading
import time

import numpy as np
import pytest

from tests.api.support import count_run, occupy, runs
from tests.support import run_script, wait_until
from workers import (
    ANY,
    Cluster,
    RemoteError,
    WorkerLost,
    WorkerPool,
    WorkersError,
    add_workers,
    interrupt,
    my_id,
    remote_call,
    remote_call_fetch,
    remote_do,
    remove_workers,
    worker_ids,
    worker_info,
)

pytestmark = pytest.mark.usefixtures("either_coordinator")


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.second = second


class FailsToLoad:
    def __reduce__(self):
        return operator.truediv, (1, 0)


def throw(error):
    raise error


def test_ids_and_targets(pair):
    assert (my_id(), list(pair), worker_ids(), pair[-1], len(pair)) == (1, [2, 3], [2, 3], 3, 2)
    future = remote_call(my_id, 3)
    assert isinstance(future, concurrent.futures.Future)
    assert (future.result(), future.worker) == (3, 3)
    assert {remote_call_fetch(my_id, ANY) for _ in range(6)} == {2, 3}
    assert {remote_call_fetch(my_id, WorkerPool([3])) for _ in range(4)} == {3}
    assert remote_call_fetch(os.getpid, 2) == worker_info(2).pid != os.getpid()
    assert remote_call_fetch(dict, pair, f=1, where=2) == {"f": 1, "where": 2}
    assert remote_call_fetch(functools.partial(dict, timeout=7), 2, timeout=30) == {"timeout": 7}


def test_bad_calls_are_refused(pair):
    with pytest.raises(WorkersError, match="no worker 9"):
        remote_call_fetch(abs, 9, 1)
    with pytest.raises(TypeError, match="goes after the function"):
        remote_call(abs, -1.5)
    with pytest.raises(TypeError, match="function to call"):
        remote_call(2, ANY)
    with pytest.raises(ValueError, match="timeout"):
        remote_call(abs, 2, 1, timeout=0)
    with pytest.raises(ValueError, match="no worker 9"):
        WorkerPool([2, 9])
    with pytest.raises(ValueError, match="driver"):
        remove_workers(1)
    with pytest.raises(WorkersError, match="Only the driver can add"):
        remote_call_fetch(add_workers, 2, 1)


@pytest.mark.slow
def test_arguments_are_snapshotted(pair, tmp_path):
    _, release = occupy(2, tmp_path)
    items, array = [1], np.zeros(1 << 20)
    future = remote_call(lambda items, array: (items, array.sum()), 2, items, array)
    items.append(2)
    array += 1
    release.touch()
    assert future.result() == ([1], 0)


@pytest.mark.slow
def test_arrays_arrive_whole_and_writable(pair):
    def doubled(array):
        array *= 2
        return array

    for array in (np.arange(10), np.arange(3_000_000.0), np.arange(90_000).reshape(300, 300).T, np.arange(10**5)[::3]):
        result = remote_call(doubled, 2, array).result()
        assert np.array_equal(result, 2 * array) and result.flags.writeable


def test_exceptions_keep_type_attributes_and_traceback(pair):
    def fail():
        raise NeedsTwo("this", "that")

    with pytest.raises(NeedsTwo, match=r"^this and that$") as caught:
        remote_call_fetch(fail, 2)
    assert caught.value.second == "that"
    assert 'raise NeedsTwo("this", "that")' in str(caught.value.__cause__)
    assert "worker 2" in str(caught.value.__cause__)
    with pytest.raises(FileNotFoundError) as missing:
        remote_call_fetch(open, 2, "/no/such/file")
    assert missing.value.filename == "/no/such/file"


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), StopIteration("done")])
def test_exceptions_that_would_be_misread_are_wrapped(pair, error):
    with pytest.raises(RemoteError) as caught:
        remote_call_fetch(throw, 2, error)
    assert (caught.value.type_name, caught.value.text) == (type(error).__name__, str(error))
    assert worker_info(2).restarts == 0


def test_an_exception_that_cannot_travel_keeps_its_name(pair):
    with pytest.raises(RemoteError, match="ValueError") as caught:
        remote_call_fetch(lambda: throw(ValueError(threading.Lock())), 2)
    assert "in throw" in caught.value.traceback


@pytest.mark.slow
def test_errors_say_whether_an_argument_or_the_result_was_at_fault(pair):
    with pytest.raises(pickle.PicklingError, match=r"argument 2 \(lock\) of print could not be pickled"):
        remote_call(print, 2, "fine", threading.Lock())
    with pytest.raises(WorkersError, match="An argument could not be loaded on worker 2"):
        remote_call_fetch(print, 2, FailsToLoad())
    with pytest.raises(WorkersError, match="The result could not be pickled on worker 2"):
        remote_call_fetch(threading.Lock, 2)
    with pytest.raises(WorkersError, match="The result from worker 2 could not be loaded"):
        remote_call_fetch(FailsToLoad, 2)
    assert remote_call_fetch(abs, 2, -1) == 1 and worker_info(2).restarts == 0


def test_main_needs_no_guard_and_travels_as_it_is_at_each_call(tmp_path):
    done = run_script(
        tmp_path,
        """
        import dataclasses, functools, multiprocessing, asyncio
        from workers import *
        print("top level")
        add_workers(1)
        SCALE, TABLE = 2, {"a": 1}

        def helper(x): return x * SCALE
        def f(x): return helper(x)
        def g(): return TABLE["a"]
        assert remote_call_fetch(f, 2, 1) == 2 and remote_call_fetch(g, 2) == 1
        SCALE, TABLE["a"] = 3, 5
        assert remote_call_fetch(f, 2, 1) == 3 and remote_call_fetch(g, 2) == 5
        def helper(x): return -x
        assert remote_call_fetch(f, 2, 1) == -1

        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return self.x * SCALE
        point = remote_call_fetch(lambda p: Point(p.x + 1), 2, Point(1))
        SCALE = 10
        assert type(point) is Point and point.scaled() == 20

        @functools.lru_cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        assert remote_call_fetch(fib, 2, 60) == 1548008755920

        def as_in_a_script():
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(helper, [1, 2]), asyncio.run(asyncio.sleep(0, "slept"))
        assert remote_call_fetch(as_in_a_script, 2) == ([-1, -2], "slept")
        """,
    )
    assert done.stdout == "top level\n" and done.stderr == ""


@pytest.mark.slow
def test_many_threads_at_once(pair):
    def work(base):
        futures = [remote_call(operator.add, ANY if n % 2 else 2, base, n) for n in range(300)]
        return [future.result() for future in futures] == [base + n for n in range(300)]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(0, 8000, 1000)))


@pytest.mark.slow
def test_calls_to_one_worker_run_once_each_and_in_order(pair, tmp_path):
    def note(n, pause):
        time.sleep(pause)
        return count_run(tmp_path, "all")

    futures = [remote_call(note, 2, n, 0.06 if n % 150 == 149 else 0) for n in range(600)]
    assert [future.result() for future in futures] == list(range(1, 601))


@pytest.mark.slow
def test_no_work_is_stranded_behind_a_slow_call(pair, tmp_path):
    def maybe_hold(hold):
        while hold and not (tmp_path / "release").exists():
            time.sleep(0.01)

    futures = [remote_call(maybe_hold, ANY, n == 300) for n in range(1000)]
    slow = futures.pop(300)
    assert not concurrent.futures.wait(futures, timeout=30).not_done
    assert not slow.done()
    (tmp_path / "release").touch()
    slow.result()


@pytest.mark.slow
def test_a_burst_of_calls_that_were_quick_before_still_reaches_every_worker(cluster, tmp_path):
    def meet(others):
        if others:
            (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < others:
            time.sleep(0.01)

    for worker in add_workers(4):
        for _ in range(20):
            remote_call_fetch(meet, worker, 0)
    assert not concurrent.futures.wait([remote_call(meet, ANY, 4) for _ in range(60)], timeout=30).not_done


@pytest.mark.slow
def test_a_signal_handlers_error_reaches_a_caller_in_the_middle_of_a_burst(tmp_path):
    run_script(
        tmp_path,
        """
        import signal, sys
        from workers import ANY, add_workers, remote_call

        def ring(number, frame):
            if frame.f_code.co_name == "_make_way" and not rung:
                rung.append(True)
                raise TimeoutError

        add_workers(1)
        rung, futures = [], []
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        try:
            while not rung:
                futures.append(remote_call(abs, ANY, -1))
            sys.exit("it was swallowed")
        except TimeoutError:
            assert {future.result() for future in futures} == {1}
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        """,
    )


def test_a_waiting_call_can_be_cancelled(pair, tmp_path):
    running, release = occupy(2, tmp_path)
    waiting = remote_call(count_run, 2, tmp_path, "cancelled")
    assert not running.cancel() and waiting.cancel()
    assert concurrent.futures.wait([waiting], timeout=5).done == {waiting}
    release.touch()
    assert remote_call_fetch(runs, 2, tmp_path, "cancelled") == 0


@pytest.mark.slow
def test_interrupts_stop_the_call_and_keep_the_runner(pair, tmp_path):
    first, _ = occupy(2, tmp_path, "first")
    second, release = occupy(3, tmp_path, "second")
    first.interrupt()
    assert first.exception().type_name == "KeyboardInterrupt" and not second.done()
    interrupt()
    assert second.exception().type_name == "KeyboardInterrupt"
    interrupt(2)  # idle
    assert remote_call_fetch(abs, 2, -1) == 1
    assert [worker_info(worker).restarts for worker in pair] == [0, 0] and not release.exists()


@pytest.mark.slow
def test_a_callback_may_wait_for_another_call(pair, tmp_path):
    seen = concurrent.futures.Future()
    future, release = occupy(2, tmp_path)
    future.add_done_callback(lambda _: seen.set_result(remote_call(abs, 3, -4).result()))
    release.touch()
    assert seen.result(timeout=30) == 4


def test_remote_do_runs_and_reports_only_failures(pair, tmp_path, capsys):
    assert remote_do(lambda: count_run(tmp_path, "do") and threading.Lock(), 2) is None
    remote_do(operator.truediv, 2, 1, 0)
    printed = []
    wait_until(lambda: printed.append(capsys.readouterr().err) or "ZeroDivisionError" in "".join(printed))
    assert runs(tmp_path, "do") == 1 and "pickle" not in "".join(printed)


def test_removed_workers_fail_their_calls_and_ids_are_not_reused(pair, tmp_path):
    running, _ = occupy(2, tmp_path)
    waiting = remote_call(abs, 2, 1)
    remove_workers(2)
    for future in (running, waiting, remote_call(abs, 2, 1)):
        with pytest.raises(WorkerLost, match="remove_workers"):
            future.result()
    assert (list(pair), worker_info(2).state, list(add_workers(1))) == ([3], "removed", [4])


def test_clusters_are_separate(pair):
    with Cluster() as inner:
        group = add_workers(1)
        assert worker_ids() == inner.worker_ids() == [2]
        assert remote_call_fetch(os.getpid, group) != remote_call_fetch(os.getpid, pair)
    assert worker_ids() == [2, 3]
    with pytest.raises(WorkersError, match="closed"):
        remote_call(abs, group, 1)


@pytest.mark.linux
def test_peak_memory_is_reported(pair):
    remote_call_fetch(lambda: len(b"x" * (200 << 20)), 2)
    assert worker_info(2).peak_memory > 200 << 20 > worker_info(3).peak_memory


def test_a_worker_imports_no_driver(pair):
    loaded = remote_call_fetch(lambda: list(sys.modules), 2)
    assert not [
        name for name in loaded if name.startswith(("workers.coordinator", "managers", "cryptography", "asyncssh"))
    ]


@pytest.mark.parametrize("draw", [random.random, functools.partial(random.gauss, 0, 1), np.random.normal])
def test_a_function_of_a_global_generator_draws_from_the_workers_own(pair, draw):
    assert len({remote_call_fetch(lambda: draw(), worker) for worker in (2, 2, 3, 3)}) == 4
    own = random.Random(1)
    assert remote_call_fetch(own.random, 2) == random.Random(1).random() != own.random()


@pytest.mark.slow
def test_quick_calls_work_in_pythons_development_mode(tmp_path):
    source = """
        from workers import add_workers, remote_call_fetch, worker_ids
        add_workers(1)
        for n in range(500):
            remote_call_fetch(lambda n: n % 25 or worker_ids(), 2, n)
    """
    run_script(tmp_path, source, env=os.environ | {"PYTHONASYNCIODEBUG": "1"})


def test_remote_do_names_what_it_cannot_send(cluster):
    with pytest.raises(pickle.PicklingError, match=r"argument 1 \(lock\) of print"):
        remote_do(print, ANY, threading.Lock())
    with pytest.raises(TypeError, match="function to call"):
        remote_do("print", ANY)


@pytest.mark.parametrize("timeout", ["soon", [60], datetime.timedelta(minutes=-1)])
def test_a_timeout_that_is_no_time_is_refused_by_name(cluster, timeout):
    with pytest.raises(ValueError, match="timeout"):
        remote_call(abs, ANY, 1, timeout=timeout)


def test_a_class_with_a_cached_property_travels(pair):
    class Grid:
        @functools.cached_property
        def points(self):
            return [1, 2]

    assert remote_call_fetch(lambda grid: grid.points is grid.points and grid, 2, Grid()).points == [1, 2]


def test_a_worker_can_pickle_an_argument_whose_class_is_the_scripts(tmp_path):
    source = """
        import pickle
        from workers import add_workers, remote_call_fetch
        class Model: pass
        add_workers(1)
        assert type(pickle.loads(remote_call_fetch(pickle.dumps, 2, Model()))) is Model
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_quick_calls_one_at_a_time_reach_every_worker_soon_and_keep_doing_so(cluster):
    ids = set(add_workers(3))
    seen = [remote_call_fetch(my_id, ANY) for _ in range(1000)]
    assert set(seen[:3]) == set(seen[-200:]) == ids
