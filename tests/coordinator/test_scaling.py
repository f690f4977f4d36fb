import threading
import time

import numpy as np
import pytest

from managers import SlurmManager
from tests.api.support import keep_busy
from tests.support import alive, wait_until
from workers import (
    ANY,
    RemoteChannel,
    WorkerLost,
    WorkerPool,
    WorkersError,
    add_workers,
    my_id,
    pmap,
    remote_call,
    remote_call_fetch,
    remote_keep,
    remove_workers,
    worker_info,
)


def meet(folder, count):
    """Returns once `count` workers have been here."""
    (folder / str(my_id())).touch()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.02)
    return my_id()


def test_a_pool_is_a_live_sequence_of_its_workers(pair):
    pool = WorkerPool([3, 2])
    assert (pool, pool[-1], len(pool), 2 in pool, remote_call_fetch(list, 2, pool)) == ([2, 3], 3, 2, True, [2, 3])
    remove_workers(2)
    assert pmap(lambda _: my_id(), range(3), pool=pool) == [3, 3, 3]
    remove_workers(3)
    with pytest.raises(WorkerLost, match="No worker is left"):
        remote_call_fetch(my_id, pool)
    for ids in ([], [1], [9]):
        with pytest.raises(ValueError, match="worker"):
            WorkerPool(ids)


def test_scale_grows_and_shrinks_and_never_reuses_an_id(pair):
    assert pair.scale(3).wait() == [2, 3, 4]
    pid = worker_info(4).pid
    release = keep_busy(3)
    assert pair.scale(1) == [3]
    wait_until(lambda: not alive(pid))
    assert pair.scale(0) == []
    release()
    assert pair.scale(1).wait() == [5]


@pytest.mark.slow
def test_adapt_follows_the_backlog_between_its_bounds(pair, tmp_path):
    pair.everywhere(time.sleep, 0)
    pair.adapt(1, 3, idle=0.3)
    wait_until(lambda: len(pair) == 1)
    assert len(set(pmap(lambda _: meet(tmp_path, 3), range(12)))) == 3
    wait_until(lambda: len(pair) == 1)


def test_adapt_comes_back_from_none_and_spares_busy_workers(pair):
    release = keep_busy(2)
    pair.adapt(0, 2, idle=0.1)
    wait_until(lambda: pair == [2])
    release()
    wait_until(lambda: not pair)
    assert remote_call_fetch(my_id, ANY) == 4


def test_cancelled_calls_do_not_hide_the_backlog(cluster):
    group, gate = add_workers(1), RemoteChannel()
    keep_busy(2)
    for future in [remote_call(gate.take, ANY) for _ in range(5)]:
        assert future.cancel()
    waiting = remote_call(my_id, ANY)
    group.adapt(0, 2)
    assert waiting.result(30) == 3


def test_sizes_that_make_no_sense_are_refused(pair):
    for resize in (lambda: pair.scale(-1), lambda: pair.adapt(3, 2), lambda: pair.adapt(0, 2, idle=-1)):
        with pytest.raises(ValueError, match="must be"):
            resize()
    pair.close()
    with pytest.raises(WorkersError, match="closed"):
        pair.scale(1)


def test_idle_allocations_go_back_to_slurm(slurm, cluster, tmp_path):
    group = add_workers(SlurmManager(1, time="5m")).adapt(0, 3, idle=1)
    slurm.wait_until_empty()
    used = set(pmap(lambda _: meet(tmp_path, 3), range(6)))
    assert len({worker_info(id).job for id in used}) == 3
    release = keep_busy(group[0])
    wait_until(lambda: len(slurm.queue()) == 1, what="the two idle jobs to end")
    release()
    slurm.wait_until_empty()


@pytest.mark.slow
@pytest.mark.parametrize("shrink", [lambda group: group.adapt(0, 2, idle=0.1), lambda group: group.scale(0)])
def test_kept_values_move_before_their_worker_is_given_back(pair, shrink):
    array = remote_keep(np.zeros, 2, 1 << 18)
    (channel := RemoteChannel()).put(remote_keep(lambda: [remote_keep(my_id, 3)], 3))
    release = keep_busy(2)
    assert channel.peek().get()[0].get() == 3
    shrink(pair)
    release()
    wait_until(lambda: {worker_info(worker).state for worker in (2, 3)} == {"removed"})
    array.get()[:] = 1
    assert not array.get().any() and channel.take().get()[0].get() == 3
    pair.scale(1)
    assert remote_call_fetch(lambda: array.get().size, ANY) == 1 << 18


def test_a_value_moves_as_its_workers_last_call_left_it(pair):
    kept, started, gate = remote_keep(list, 2), RemoteChannel(), RemoteChannel()
    last = [remote_call(lambda: (started.put(None), kept.get().append(gate.take())), 2), keep_busy(3)]
    started.take(30)
    pair.adapt(0, 1, idle=0.1)
    wait_until(lambda: len(pair) == 1)
    gate.put("late"), last[1]()
    wait_until(lambda: worker_info(2).state == "removed")
    assert kept.get() == ["late"]


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(0, 2), (1, 1)])
def test_a_value_that_cannot_be_pickled_keeps_its_worker_while_it_has_a_handle(pair, bounds):
    lock, number = remote_keep(threading.Lock, 3), remote_keep(my_id, 2)
    assert (remote_call_fetch(lambda lock: lock.get().locked(), 3, lock), number.get()) == (False, 2)
    pair.adapt(*bounds, idle=0.1)
    wait_until(lambda: worker_info(2).state == "removed")
    assert (remote_call_fetch(lambda lock: lock.get().locked(), 3, lock), number.get()) == (False, 2)
    del lock
    pair.adapt(0, 1, idle=0.1)
    wait_until(lambda: not pair)
