import math
import os
import signal
import time
import types

import pytest

from managers import LocalManager
from tests.api.support import count_run, occupy, runs, supervisor_of
from tests.support import wait_until
from workers import (
    Requeue,
    WorkerLost,
    WorkersError,
    add_workers,
    load_checkpoint,
    my_id,
    pmap,
    remote_call,
    remote_call_fetch,
    save_checkpoint,
    should_stop,
    time_left,
    worker_info,
)


def train(folder):
    """Waits for a warning in its first run, and reports where each run was."""
    places = [*load_checkpoint([]), my_id()]
    while len(places) == 1:
        (folder / "started").touch()
        if should_stop():
            save_checkpoint(places)
            raise Requeue
        time.sleep(0.01)
    return places


def test_outside_a_call_nothing_is_due():
    save_checkpoint("ignored")
    assert (should_stop(), time_left(), load_checkpoint("fresh")) == (False, math.inf, "fresh")


@pytest.mark.parametrize("how", ["rehearsal", "signal"])
def test_a_warned_call_continues_on_another_worker(pair, tmp_path, how):
    future = remote_call(train, 2, tmp_path)
    wait_until((tmp_path / "started").exists)
    if how == "rehearsal":
        pair.preempt(2, grace=60)
    else:  # as a scheduler does: to every process of the job
        for pid in (worker_info(2).pid, supervisor_of(2).pid):
            os.kill(pid, signal.SIGTERM)
    assert (future.result(), future.worker) == ([2, 3], 3)
    wait_until(lambda: worker_info(2).state == "lost")


@pytest.mark.slow
def test_a_map_item_continues_past_the_deadline(cluster, tmp_path):
    add_workers(LocalManager(1, time="60s", warn_before="56s", replace=True))
    assert 50 < remote_call_fetch(time_left, 2) <= 60
    [[first, second]] = pmap(train, [tmp_path])
    assert first < second


def test_a_warned_worker_finishes_its_call_and_takes_no_other(pair, tmp_path):
    future, release = occupy(2, tmp_path)
    pair.preempt(2, grace=60)
    with pytest.raises(WorkerLost, match="takes no new work"):
        remote_call_fetch(abs, 2, 1)
    release.touch()
    assert future.result() == "released" and list(pair) == [3]


def test_without_a_checkpoint_a_preempted_call_fails(pair, tmp_path):
    future, _ = occupy(2, tmp_path)
    pair.preempt(2, grace=0.2)
    assert isinstance(future.exception(), WorkerLost) and "preempted" in str(future.exception())
    with pytest.raises(ValueError, match="Not in this group"):
        pair.preempt(9)


@pytest.mark.parametrize("victim", [os.getpid, os.getppid])
def test_a_call_whose_worker_vanishes_resumes_from_its_checkpoint(pair, victim):
    def fragile():
        if (state := load_checkpoint()) is None:
            save_checkpoint("half done")
            os.kill(victim(), signal.SIGKILL)
            time.sleep(1000)
        return state

    assert remote_call_fetch(fragile, 2) == "half done"


def test_checkpoints_belong_to_their_own_item(pair):
    def item(n):
        if (state := load_checkpoint()) is None:
            save_checkpoint(n)
            if n % 10 == 5:
                raise Requeue
            if n == 18:
                os._exit(1)
        return state

    results = pmap(item, range(30), batch_size=4)
    assert all(state in (n, None) for n, state in enumerate(results))
    assert [results[n] for n in (5, 15, 18, 25)] == [5, 15, 18, 25]


def test_a_crash_that_a_checkpoint_does_not_get_past_is_not_repeated_for_ever(pair, tmp_path):
    def stuck():
        if count_run(tmp_path, "stuck") == 1:
            save_checkpoint("no help")
        os._exit(1)

    assert isinstance(remote_call(stuck, 2).exception(), WorkerLost) and runs(tmp_path, "stuck") == 2


def test_requeues_are_bounded(pair, tmp_path):
    def for_ever(name):
        count_run(tmp_path, name)
        raise Requeue

    with pytest.raises(WorkersError, match="requeued 100 times"):
        remote_call_fetch(for_ever, 2, "call")
    with pytest.raises(WorkersError, match="requeued 100 times"):
        pmap(for_ever, ["item"])
    assert runs(tmp_path, "call") == runs(tmp_path, "item") == 101


def test_a_submitit_style_checkpoint_method_is_honoured(pair, tmp_path):
    class Training:
        epoch = 0

        def __call__(self, rate):
            if self.epoch:
                return self.epoch, rate, my_id()
            self.epoch = 7
            (tmp_path / "started").touch()
            time.sleep(1000)

        def checkpoint(self, rate):
            return types.SimpleNamespace(function=self, args=(rate / 2,), kwargs={})

    future = remote_call(Training(), 2, 1.0)
    wait_until((tmp_path / "started").exists)
    pair.preempt(2, grace=60)
    assert future.result() == (7, 0.5, 3)
