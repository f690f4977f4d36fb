import pickle
import threading
import time
import types

import pytest

from tests.api.support import Tracked, await_freed, die, keep_busy, restart
from workers import (
    ANY,
    CallTimeout,
    RemoteChannel,
    Requeue,
    WorkerLost,
    WorkerPool,
    WorkersError,
    load_checkpoint,
    my_id,
    pmap,
    remote_call,
    remote_call_fetch,
    remote_keep,
    remove_workers,
    save_checkpoint,
    worker_info,
)

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("either_coordinator")]


def test_its_worker_has_the_object_and_others_get_copies(pair):
    handle = remote_keep(dict, 2, a=1)
    remote_call_fetch(lambda: handle.get().update(b=2), 2)
    handle.get().clear()
    assert handle.get() == remote_call_fetch(handle.get, 3) == {"a": 1, "b": 2}
    assert remote_keep(lambda: None, ANY).get() is None


def test_it_returns_at_once_and_can_be_read_while_its_worker_is_busy(pair):
    release = keep_busy(2)
    handle = remote_keep(my_id, 2)
    readers = [remote_call(handle.get, id) for id in (1, 1, 3)]
    release()
    keep_busy(2)
    assert [handle.get(), *(reader.result(30) for reader in readers)] == [2] * 4


def test_the_value_need_not_be_picklable_but_the_arguments_must(pair):
    handle = remote_keep(threading.Lock, 2)
    assert remote_call_fetch(lambda: handle.get().locked(), 2) is False
    with pytest.raises(pickle.PicklingError, match="kept value"):
        handle.get()
    with pytest.raises(pickle.PicklingError, match=r"argument 1 \(lock\) of repr"):
        remote_keep(repr, 2, threading.Lock())
    with pytest.raises(TypeError, match="must be the function"):
        remote_keep(2, 2)


@pytest.mark.parametrize(
    ("f", "where", "error"),
    [
        (lambda: 1 / 0, 2, ZeroDivisionError),
        (lambda: time.sleep(60), 2, CallTimeout),
        (die, 2, WorkerLost),
        (int, 9, WorkersError),
    ],
)
def test_every_reader_gets_the_calls_error(pair, f, where, error):
    handle = remote_keep(f, where, timeout=1)
    for read in (handle.get, lambda: remote_call_fetch(handle.get, 2), lambda: remote_call_fetch(handle.get, 3)):
        with pytest.raises(error):
            read()


def test_the_value_goes_with_its_runner_or_worker(pair):
    first, second = remote_keep(my_id, 2), remote_keep(my_id, 3)
    assert (first.get(), second.get()) == (2, 3)
    restart(2)
    for reader in (1, 2, 3):
        with pytest.raises(WorkerLost, match="runner was replaced"):
            remote_call_fetch(first.get, reader)
    keep_busy(3)
    never_made = remote_keep(my_id, 3)
    remove_workers(3)
    for handle in (second, never_made):
        with pytest.raises(WorkerLost, match="remove_workers was called"):
            handle.get()


@pytest.mark.slow
def test_a_checkpointed_call_carries_on_and_keeps_its_result(pair):
    def stumble():
        step = load_checkpoint(0)
        save_checkpoint(step + 1)
        if step == 0:
            die()
        if step == 1:
            raise Requeue
        return step

    assert remote_keep(stumble, ANY).get() == 2


def test_a_checkpoint_method_moves_the_call_to_another_worker(pair):
    started = RemoteChannel()

    class Training:
        def __call__(self):
            started.put(None)
            time.sleep(60)

        def checkpoint(self):
            return types.SimpleNamespace(function=my_id, args=(), kwargs={})

    handle = remote_keep(Training(), 2)
    started.take(30)
    pair.preempt(2)
    assert handle.get() == 3


def test_it_outlives_the_worker_that_asked_for_it(pair):
    gate = RemoteChannel()
    handle = remote_call_fetch(remote_keep, 2, gate.take, 3)
    restart(2)
    gate.put("made")
    assert handle.get() == "made"


def test_it_can_be_kept_by_the_caller_itself_or_the_driver(pair):
    assert remote_call_fetch(remote_keep, 2, my_id, 2).get() == 2
    assert remote_call_fetch(lambda: remote_keep(my_id, 1).get(), 2) == 1


def test_with_no_workers_it_is_kept_in_the_driver(cluster):
    handle = remote_keep(list, ANY, "ab")
    assert handle.get() is handle.get() == ["a", "b"]


@pytest.mark.parametrize(("f", "error"), [(my_id, types.NoneType), (die, WorkerLost)])
def test_a_reader_that_overtakes_the_call_runs_it(pair, f, error):
    release = keep_busy(2)
    handle = remote_keep(f, WorkerPool([2]))
    reader = remote_call(handle.get, 2)
    release()
    assert isinstance(reader.exception(30), error)
    assert isinstance(remote_call(handle.get, 3).exception(30), error)


def test_a_chain_of_kept_values_completes(pair):
    handles = [remote_keep(int, ANY)]
    for _ in range(40):
        handles.append(remote_keep(lambda before: before.get() + 1, ANY, handles[-1]))
    assert pmap(lambda handle: handle.get(), handles[::-1]) == list(range(41))[::-1]


@pytest.mark.slow
def test_a_cycle_through_a_kept_value_is_named(pair):
    with pytest.raises(WorkersError, match="cycle of waits"):
        remote_call_fetch(remote_call_fetch, 2, lambda: remote_keep(my_id, 2).get(), 3)
    with pytest.raises(WorkersError, match="cycle of waits"):
        remote_call_fetch(remote_call_fetch, 2, lambda: remote_keep(my_id, 2).get(), 1)


@pytest.mark.slow
@pytest.mark.parametrize("read", [True, False])
def test_the_value_is_freed_with_its_handle(pair, tmp_path, read):
    handle = remote_keep(Tracked, 2, tmp_path)
    if read:
        remote_call_fetch(lambda handle: bool(handle.get()), 3, handle)
    del handle
    await_freed(tmp_path, worker_info(2).pid)
