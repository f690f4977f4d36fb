import dataclasses
import itertools
import operator
import os
import signal
import threading
import time

import numpy as np
import pytest
from tqdm import tqdm

from tests.api.support import count_run, hold_the_gil, runs, supervisor_of, until_exists
from tests.api.test_calls import FailsToLoad
from tests.support import run_script, wait_until
from workers import (
    CallTimeout,
    WorkerLost,
    WorkerPool,
    add_workers,
    my_id,
    pimap,
    pmap,
    remote_call_fetch,
    remove_workers,
    worker_ids,
    worker_info,
)

batch_sizes = pytest.mark.parametrize("batch_size", ["auto", 1, 7])

pytestmark = pytest.mark.usefixtures("either_coordinator")


def name_of(error):
    return type(error).__name__


@pytest.mark.slow
def test_pmap_equals_map(pair):
    assert pmap(str, range(50_000)) == list(map(str, range(50_000)))
    assert pmap(operator.mul, "abc", itertools.count(1)) == ["a", "bb", "ccc"]
    assert pmap(len, ((n,) * n for n in range(100))) == list(range(100))
    assert pmap(abs, []) == pmap(abs, range(0)) == []
    assert set(pmap(lambda _: my_id(), range(50), pool=WorkerPool([3]))) == {3}


def test_with_no_workers_maps_run_in_the_driver(cluster):
    assert pmap(lambda n: (n, os.getpid()), range(3)) == [(n, os.getpid()) for n in range(3)]
    assert pmap(time.sleep, [0, 1000], timeout=0.2, on_error=name_of) == [None, "CallTimeout"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 0}, ValueError),
        ({"batch_size": "big"}, ValueError),
        ({"retries": -1}, ValueError),
        ({"timeout": -1}, ValueError),
        ({"retry_if": OSError}, TypeError),
        ({"on_error": 0}, TypeError),
        ({"key": str}, ValueError),
    ],
)
def test_bad_options_are_refused(cluster, options, error):
    with pytest.raises(error, match=next(iter(options))):
        pimap(abs, [1], **options)


@batch_sizes
def test_retries_come_first_then_on_error_on_the_driver(pair, tmp_path, batch_size):
    def flaky(n):
        if count_run(tmp_path, n) <= n % 4:
            raise (KeyError if n == 2 else OSError)(n)
        return n

    results = pmap(
        flaky,
        range(40),
        batch_size=batch_size,
        retries=2,
        retry_delay=0.01,
        retry_if=lambda error: isinstance(error, OSError),
        on_error=lambda error: (name_of(error), my_id()),
    )
    assert results == [("KeyError", 1) if n == 2 else ("OSError", 1) if n % 4 == 3 else n for n in range(40)]
    assert [runs(tmp_path, n) for n in range(40)] == [1 if n == 2 else min(n % 4 + 1, 3) for n in range(40)]


@batch_sizes
def test_a_failed_map_carries_what_had_finished(cluster, batch_size):
    add_workers(1)
    with pytest.raises(ZeroDivisionError, match="item 30") as caught:
        pmap(lambda n: 1 / (n - 30), range(10**9), batch_size=batch_size)
    assert caught.value.partial.items() >= {(n, 1 / (n - 30)) for n in range(30)} and 30 not in caught.value.partial
    assert pmap(abs, [-1]) == [1]


@pytest.mark.slow
@batch_sizes
def test_a_timeout_is_per_item_and_spares_its_neighbours(pair, tmp_path, batch_size):
    def item(n):
        count_run(tmp_path, n)
        time.sleep(1000 if n == 20 else 0)
        return n

    results = pmap(item, range(40), timeout=0.5, batch_size=batch_size, on_error=type)
    assert results == [CallTimeout if n == 20 else n for n in range(40)]
    assert {runs(tmp_path, n) for n in range(40)} == {1}


@pytest.mark.slow
def test_an_item_stuck_in_c_times_out_too(pair):
    results = pmap(lambda n: hold_the_gil() if n == 20 else n, range(40), timeout=0.5, batch_size=7, on_error=type)
    assert results == [CallTimeout if n == 20 else n for n in range(40)]


@pytest.mark.slow
@batch_sizes
def test_only_the_item_that_cannot_travel_fails(pair, batch_size):
    special = {"unpicklable result": threading.Lock, "unloadable result": FailsToLoad}
    items = [*range(20), threading.Lock(), FailsToLoad(), *special, *range(20)]
    results = pmap(lambda item: special.get(item, lambda: item)(), items, batch_size=batch_size, on_error=str)
    assert results[:20] == results[24:] == list(range(20))
    beginnings = [
        "An argument could not be pickled",
        "An argument could not be loaded",
        "The result could",
        "The result from",
    ]
    assert all(map(str.startswith, results[20:24], beginnings)), results[20:24]


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["constructor", "state", "class", "cycle"])
def test_a_result_that_cannot_be_loaded_costs_its_neighbours_no_second_run(pair, tmp_path, flaw):
    driver = os.getpid()

    class Result:
        def __init__(self, n, is_bad=False):
            self.n, self.is_bad, self.parts = n, is_bad, {"array": np.full(5000, n), "set": {frozenset([n])}}

        def __setstate__(self, state):
            if state["is_bad"] and os.getpid() == driver:
                raise KeyError("bad state")
            vars(self).update(state)

    def item(n):
        count_run(tmp_path, n)
        if n == 7:
            raise ZeroDivisionError
        if n % 10 != 3:
            return Result(n)
        if flaw == "class":
            return type("Local", (), {"attribute": FailsToLoad()})()
        bad = FailsToLoad() if flaw == "constructor" else Result(n, is_bad=True)
        if flaw == "cycle":
            bad.parts["self"] = [bad]
        return {"deep": [(bad, n)]}

    results = pmap(item, range(20), batch_size=20, on_error=lambda error: error)
    assert [runs(tmp_path, n) for n in range(20)] == [1] * 20
    for n, result in enumerate(results):
        if n % 10 == 3:
            assert "The result from worker" in str(result) and f"item {n} " in result.__notes__[-1]
        elif n == 7:
            assert isinstance(result, ZeroDivisionError)
        else:
            assert result.n == result.parts["array"][-1] == n and result.parts["set"] == {frozenset([n])}


@pytest.mark.slow
@batch_sizes
def test_an_item_that_kills_its_runner_twice_fails_alone(pair, tmp_path, batch_size):
    def item(n):
        count = count_run(tmp_path, n)
        return os._exit(1) if n == 50 or (n == 70 and count == 1) else n

    results = pmap(item, range(100), batch_size=batch_size, retries=5, on_error=type)
    assert results == [WorkerLost if n == 50 else n for n in range(100)]
    assert runs(tmp_path, 50) == 2 and worker_ids() == [2, 3]


def test_an_item_that_kills_whole_workers_does_not_take_the_pool(cluster):
    add_workers(4)

    def item(n):
        if n == 300:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)
        return n

    assert pmap(item, range(600), on_error=type) == [WorkerLost if n == 300 else n for n in range(600)]
    assert worker_ids()


def test_items_of_a_lost_worker_run_on_one_that_joins_later(pair, tmp_path):
    def item(n):
        if my_id() < 4:
            (tmp_path / f"held-{my_id()}").touch()
            time.sleep(1000)
        return n

    def replace_both():
        wait_until(lambda: (tmp_path / "held-2").exists() and (tmp_path / "held-3").exists())
        supervisor_of(2).kill()
        add_workers(1)
        remove_workers(3)

    thread = threading.Thread(target=replace_both)
    thread.start()
    assert pmap(item, range(30)) == list(range(30))
    thread.join()


def test_a_map_raises_when_all_are_lost_and_waits_when_some_are_coming(cluster):
    group = add_workers(1, min_workers=0)
    assert pmap(lambda _: my_id(), range(3)) == [2, 2, 2]
    with pytest.raises(WorkerLost, match="none is coming") as caught:
        pmap(lambda n: n or os.kill(os.getppid(), signal.SIGKILL) or time.sleep(1000), [1, 0])
    assert "Worker 2" in str(caught.value) and list(group) == []


def test_slow_items_in_a_batch_are_shared_out(pair, tmp_path):
    def item(n):
        if n >= 5000:  # these two finish only if they run side by side
            (tmp_path / str(n)).touch()
            until_exists(tmp_path / str(10001 - n))
        return n

    assert pmap(item, range(5002), batch_size=5002) == list(range(5002))


def test_the_function_is_loaded_once_per_worker(pair, tmp_path):
    class Counted:
        def __reduce__(self):
            return (lambda: count_run(tmp_path, "loads") and abs), ()

        def __call__(self, n):
            raise AssertionError("only its copies run")

    assert pmap(Counted(), range(500), batch_size=5) == list(range(500))
    assert runs(tmp_path, "loads") <= 2


def test_pimap_reads_an_endless_iterator_only_a_little_ahead(pair, tmp_path):
    source = itertools.count()
    lazy = pimap(lambda n: time.sleep(0.5 * (n == 0)) or n, source, batch_size=10)
    assert next(source) == 0  # nothing is read before the first result is asked for
    assert list(itertools.islice(lazy, 2000)) == list(range(1, 2001))
    lazy.close()
    assert next(source) < 4000


def test_pimap_can_yield_out_of_order(pair, tmp_path):
    lazy = pimap(lambda n: n or until_exists(tmp_path / "go"), range(10), ordered=False)
    assert sorted(itertools.islice(lazy, 9)) == list(range(1, 10))
    (tmp_path / "go").touch()
    assert list(lazy) == [None]


def test_pimap_raises_in_turn(pair):
    def source():
        yield from range(1, 6)
        raise OSError("the source broke")

    for items, error in (([1, 2, 3, 4, 5, 0, 7], ZeroDivisionError), (source(), OSError)):
        seen = []
        with pytest.raises(error):
            for value in pimap(lambda n: 60 // n, items):
                seen.append(value)
        assert seen == [60, 30, 20, 15, 12]


def test_a_frozen_exception_arrives_as_itself(pair):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail(code):
        raise Frozen(code)

    assert pmap(fail, [7], on_error=lambda error: (type(error), error.code)) == [(Frozen, 7)]


def test_the_progress_bar_counts_items(pair, capsys):
    pmap(abs, range(123), progress="counting")
    shown = capsys.readouterr().err
    assert "counting" in shown and "123/123" in shown


@pytest.mark.slow
def test_ctrl_c_stops_the_map_and_keeps_the_workers(tmp_path):
    run_script(
        tmp_path,
        """
        import os, signal, time
        from workers import *
        signal.signal(signal.SIGINT, signal.default_int_handler)
        driver = os.getpid()
        add_workers(2)

        def item(n):
            if n == 1:
                time.sleep(1)
                os.killpg(driver, signal.SIGINT)  # as a terminal does
            return n and time.sleep(1000)

        try:
            pmap(item, range(100))
        except KeyboardInterrupt as stop:
            assert stop.partial == {0: 0}, stop.partial
        else:
            raise SystemExit("not interrupted")
        assert [remote_call(abs, w, -1).result(timeout=20) for w in (2, 3)] == [1, 1]
        assert [worker_info(w).restarts for w in worker_ids()] == [0, 0]
        """,
        start_new_session=True,
    )


def test_closing_pimap_frees_its_workers(pair):
    lazy = pimap(lambda n: n and time.sleep(1000), itertools.count())
    assert next(lazy) == 0
    del lazy
    assert [remote_call_fetch(abs, worker, -1) for worker in pair] == [1, 1]
    assert worker_info(2).restarts == 0


def test_an_iterable_whose_length_cannot_be_told_is_mapped(cluster):
    assert pmap(abs, tqdm((-n for n in range(3)), disable=True)) == [0, 1, 2]
    assert list(itertools.islice(pimap(abs, range(10**20)), 3)) == [0, 1, 2]


@pytest.mark.slow
def test_large_results_do_not_pile_up_behind_a_slow_item(pair, tmp_path):
    def work(number):
        (tmp_path / str(number)).touch()
        if number == 0:  # until the others have stopped coming
            count = 0
            while count < (count := len(list(tmp_path.iterdir()))):
                time.sleep(1)
            return count
        return bytes(8 << 20)

    results = pimap(work, range(200))
    assert next(results) < 20
    assert sum(map(len, results)) == 199 * (8 << 20)


def test_a_map_that_was_quick_last_time_still_spreads_slow_items(pair, tmp_path):
    def work(wait):
        if wait:
            (tmp_path / str(os.getpid())).touch()
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)

    pmap(work, [False] * 5000)
    assert pmap(work, [True] * 2) == [None] * 2


def test_a_maps_changes_to_its_function_do_not_reach_the_next_map(pair):
    seen = []
    assert [pmap(lambda x: seen.append(x) or len(seen), [0], pool=[2]) for _ in range(3)] == [[1]] * 3
