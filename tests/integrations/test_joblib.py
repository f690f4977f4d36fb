import multiprocessing
import os
import pickle
import runpy
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

from tests.support import run_script
from workers import WorkerPool, add_workers, my_id, remote_call

EXAMPLE = Path(__file__).parents[2] / "examples" / "sklearn_search.py"


@pytest.fixture
def backend(pair):
    with parallel_config(backend="workers"):
        yield


@pytest.mark.slow
def test_tasks_run_on_the_workers_in_order(backend):
    assert effective_n_jobs(-1) == 2
    assert Parallel()(delayed(pow)(n, exp=2) for n in range(500)) == [n * n for n in range(500)]
    with Parallel(n_jobs=-1, return_as="generator_unordered") as parallel:
        for _ in range(2):
            assert set(parallel(delayed(lambda: time.sleep(0.02) or my_id())() for _ in range(20))) == {2, 3}
    assert Parallel(n_jobs=1)([delayed(my_id)()]) == [1]
    with parallel_config(backend="workers", pool=WorkerPool([3])):
        assert set(Parallel()(delayed(my_id)() for _ in range(9))) == {3}


def test_a_lone_worker_still_gets_the_work(cluster):
    add_workers(1)
    assert Parallel(backend="workers", n_jobs=-1)([delayed(my_id)()]) == [2]


@pytest.mark.slow
def test_a_failure_is_raised_and_stops_the_other_tasks(backend):
    with pytest.raises(ZeroDivisionError):
        Parallel()([delayed(time.sleep)(600), delayed(divmod)(1, 0), *[delayed(time.sleep)(600)] * 9])
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.2)([delayed(time.sleep)(600)] * 2)
    with pytest.raises(pickle.PicklingError):
        Parallel()(delayed(repr)(threading.Lock() if n == 30 else n) for n in range(40))
    assert [remote_call(my_id, id).result(30) for id in (2, 3)] == [2, 3]


@pytest.mark.slow
def test_a_large_array_is_sent_once_per_call(backend):
    array = np.zeros(500_000)

    def look(array):
        sys.seen = [*getattr(sys, "seen", []), array]  # so that no address is used twice
        return my_id(), array.ctypes.data, array.flags.writeable, array[0]

    for first in (1, 2):
        array[0] = first
        seen = set(Parallel()(delayed(look)(array=array) for _ in range(10)))
        assert len(seen) <= 2
        assert {facts[2:] for facts in seen} == {(False, first)}
    assert Parallel(max_nbytes=None)([delayed(look)(array)])[0][2]
    assert Parallel()(delayed(np.max)(np.full(200_000, n)) for n in range(20)) == list(range(20))


def test_nested_calls_stay_on_their_worker(backend):
    def nested():
        return set(Parallel(n_jobs=2)(delayed(os.getpid)() for _ in range(4))) == {os.getpid()}

    assert Parallel()(delayed(nested)() for _ in range(4)) == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("early", ["import joblib", "pass"])
def test_the_order_of_imports_does_not_matter(tmp_path, early):
    script = f"""
        import importlib.util, sys
        {early}
        loaded = {{"joblib", "numpy"}} & sys.modules.keys()
        from workers import add_workers, my_id

        add_workers(1)
        assert importlib.util.find_spec("joblib")
        assert {{"joblib", "numpy"}} & sys.modules.keys() == loaded
        import joblib

        with joblib.parallel_config(backend="workers"):
            assert joblib.Parallel()([joblib.delayed(my_id)()]) == [2]
    """
    run_script(tmp_path, script)


def test_neither_joblib_nor_numpy_is_needed(tmp_path):
    script = """
        import sys

        def without():
            sys.modules.update(joblib=None, numpy=None)

        without()
        from workers import *

        add_workers(1)
        everywhere(without)
        data = share(bytearray(2_000_000))
        assert pmap(lambda _: item_seed() > 0 and len(data.get()), [0], seed=1) == [2_000_000]
    """
    run_script(tmp_path, script)


def test_the_example_gives_the_serial_scores_on_slurm(slurm, cluster, monkeypatch):
    from sklearn.base import clone
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--slurm"])
    example = runpy.run_path(str(EXAMPLE))
    images, digits, search = example["images"], example["digits"], example["search"]
    assert list(example["scores"]) == list(cross_val_score(SVC(), images, digits, cv=3))
    serial = clone(search).fit(images, digits)
    assert list(search.cv_results_["mean_test_score"]) == list(serial.cv_results_["mean_test_score"])
    with parallel_config(backend="workers"):
        jobs = cross_val_score(SVC(), images, digits, cv=2, scoring=lambda *_: int(os.environ["SLURM_JOB_ID"]))
    assert {str(int(job)) for job in jobs} == set(slurm.queue())
