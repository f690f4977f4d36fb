"""`max_calls=`, and who is blamed when a runner that leaks runs out of memory."""

import atexit
import collections
import concurrent.futures
import operator
import os
import sys
import threading
from pathlib import Path

import pytest

from managers import ExternalManager, LocalManager
from tests.api.support import count_run, runs
from tests.support import require, wait_until
from workers import (
    ANY,
    WorkerLost,
    add_workers,
    everywhere,
    load_checkpoint,
    pmap,
    preduce,
    remote_call,
    remote_call_fetch,
    remote_keep,
    save_checkpoint,
    share,
    worker_ids,
    worker_info,
)

MIB = 1 << 20


def shares(pids):
    return list(collections.Counter(pids).values())


@pytest.mark.slow
@pytest.mark.parametrize("timeout", [None, 60], ids=["direct line", "supervised"])
def test_calls_run_once_and_in_order_across_runners(either_coordinator, cluster, tmp_path, capsys, timeout):
    add_workers(LocalManager(1, max_calls=3))
    assert shares(remote_call_fetch(os.getpid, 2, timeout=timeout) for _ in range(6)) == [3, 3]
    futures = [remote_call(lambda: (count_run(tmp_path, "all"), os.getpid()), 2, timeout=timeout) for _ in range(10)]
    order, pids = zip(*(future.result() for future in futures), strict=True)
    assert order == tuple(range(1, 11)) and shares(pids) == [3, 3, 3, 1]
    assert (worker_ids(), worker_info(2).restarts, capsys.readouterr().err) == ([2], 5, "")


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", ["auto", 1, 30])
def test_each_item_counts_and_runs_once(cluster, tmp_path, batch_size):
    add_workers(LocalManager(2, max_calls=20))
    pids = pmap(lambda n: count_run(tmp_path, n) and os.getpid(), range(100), batch_size=batch_size)
    assert max(shares(pids)) == 20 and len(set(pids)) <= 6
    assert [runs(tmp_path, n) for n in range(100)] == [1] * 100
    assert preduce(abs, operator.add, range(100), batch_size=batch_size) == 4950


def test_a_fresh_runner_is_set_up_again_which_does_not_count(cluster):
    add_workers(LocalManager(1, max_calls=2))
    for _ in range(3):
        everywhere(setattr, sys, "marker", "set")
    handle = share("shared")
    answers = [remote_call_fetch(lambda: (sys.marker, handle.get(), os.getpid()), 2) for _ in range(4)]
    assert {answer[:2] for answer in answers} == {("set", "shared")} and shares(answers) == [2, 2]


def test_a_runner_stays_while_it_keeps_a_value(cluster):
    add_workers(LocalManager(1, max_calls=1))
    kept = remote_keep(os.getpid, 2)
    first = kept.get()
    assert pmap(lambda _: os.getpid(), range(5)) == [first] * 5 and kept.get() == first
    del kept
    wait_until(lambda: remote_call_fetch(os.getpid, 2) != first)


@pytest.mark.slow
def test_slow_exit_handlers_finish_before_the_next_runner_starts(cluster, tmp_path, capsys):
    def register():
        atexit.register((tmp_path / "ran").touch)
        atexit.register(threading.Event().wait, 3.5)

    add_workers(LocalManager(1, max_calls=1))
    remote_call_fetch(register, 2)
    assert remote_call_fetch(abs, 2, -1) == 1
    assert (tmp_path / "ran").exists() and "waiting for the exit handlers of worker 2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["ProcessPoolExecutor", "ThreadPoolExecutor"])
def test_a_pool_that_a_call_leaves_open_does_not_hold_up_its_runners_exit(cluster, capsys, pool):
    def leave_open():
        sys.left_open = executor = getattr(concurrent.futures, pool)(1)
        executor.submit(abs, 1).result()
        if pool == "ThreadPoolExecutor":
            executor.submit(threading.Event().wait)

    add_workers(LocalManager(1, max_calls=1))
    remote_call_fetch(leave_open, 2)
    assert remote_call_fetch(abs, 2, -1) == 1 and "exit handlers" not in capsys.readouterr().err


@pytest.mark.parametrize("manager", [LocalManager, ExternalManager])
@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_limit_that_makes_no_sense_is_refused(manager, value, error):
    assert manager(max_calls=1).max_calls == 1
    with pytest.raises(error, match="max_calls"):
        manager(max_calls=value)


@pytest.fixture
def confined():
    """Makes managers of one worker that has 200 MiB. Ask for this before `cluster`, so that the workers end first."""
    made = []

    def make():
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        if own := next((group for _, controllers, group in lines if controllers == "memory"), None):
            parent, limits = Path(f"/sys/fs/cgroup/memory{own}"), {"limit_in_bytes": 200 * MIB, "swappiness": 0}
        else:
            parent, limits = Path("/sys/fs/cgroup"), {"max": 200 * MIB, "swap.max": 0}
        require(os.access(parent, os.W_OK), "limiting memory needs root, and control groups")
        (folder := parent / f"workers-test-{os.getpid()}-{len(made)}").mkdir()
        made.append(folder)
        for name, value in limits.items():
            if (file := folder / f"memory.{name}").exists():
                file.write_text(str(value))
        return LocalManager(1, setup=f"echo $$ > {folder}/cgroup.procs")

    require(sys.platform == "linux", "limiting memory needs Linux")
    yield make
    for folder in made:
        wait_until(lambda folder=folder: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def leaker():
    """By value, so that the workers need not import this module and its dependencies."""

    def leak(mebibytes):
        vars(sys).setdefault("leaked", []).append(b"x" * (mebibytes * MIB))
        return mebibytes

    return leak


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_no_item_is_blamed_for_what_others_leaked(confined, cluster, nested):
    leak, workers = leaker(), [add_workers(confined())[0] for _ in range(3)]
    for worker in workers:
        remote_call_fetch(leak, worker, 100)
    work = (lambda size: pmap(leak, [size])[0]) if nested else leak
    assert pmap(work, [100]) == [100]
    assert pmap(work, [100] * 6) == [100] * 6


@pytest.mark.slow
def test_an_item_that_is_too_large_for_a_fresh_runner_is_blamed(confined, cluster, tmp_path):
    leak, runs_file = leaker(), tmp_path / "runs"

    def item(size):
        with open(runs_file, "a") as file:
            print(size, file=file)
        return leak(size)

    add_workers(confined())
    small, large, after = pmap(item, [1, 300, 2], on_error=lambda error: error)
    assert (small, after) == (1, 2) and isinstance(large, WorkerLost) and "out of memory" in str(large)
    assert runs_file.read_text().split().count("300") == 2


@pytest.mark.slow
def test_a_call_runs_again_only_if_it_has_a_checkpoint(confined, cluster):
    leak, workers = leaker(), [add_workers(confined())[0] for _ in range(2)]

    def resumable():
        if load_checkpoint(default=None) is None:
            save_checkpoint("begun")
        return leak(100)

    for worker in workers:
        remote_call_fetch(leak, worker, 100)
    assert remote_call_fetch(resumable, ANY) == 100
    with pytest.raises(WorkerLost, match="out of memory"):
        remote_call_fetch(leak, ANY, 100)
