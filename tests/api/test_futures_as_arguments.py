import asyncio
import gc
import os
import pickle
import threading
import time
import weakref
from collections import OrderedDict
from concurrent.futures import CancelledError, as_completed, wait

import numpy as np
import pytest

from managers import LocalManager
from tests.api.support import die, keep_busy, restart
from tests.support import wait_until
from workers import (
    ANY,
    CallTimeout,
    Executor,
    RemoteChannel,
    WorkerLost,
    WorkersError,
    add_workers,
    everywhere,
    my_id,
    pmap,
    remote_call,
    remote_call_fetch,
    remote_do,
    remote_gang,
    remote_keep,
    share,
)

pytestmark = [pytest.mark.timeout(90), pytest.mark.usefixtures("either_coordinator")]


def echo(*args, **kwargs):
    return args, kwargs


def divide(a, b):
    return a / b


@pytest.mark.slow
def test_every_kind_of_call_waits_on_no_worker_and_gets_the_values(pair):
    release, seen = keep_busy(2), RemoteChannel()
    number, array = remote_call(abs, 2, -3), remote_call(np.arange, 2, 100_000)
    handles = [remote_call(share, 2, word) for word in ("first", "second")]
    own = [1]
    nested = remote_call(echo, 3, number, [own, (number, {"k": number})], key=number)
    own.clear()
    opened = remote_call(lambda *handles: [one.get() for one in handles], 3, share("own"), *handles)
    changed = remote_call(lambda array: array.__iadd__(1)[-1], 3, array)
    submitted, kept = Executor().submit(divide, 6, b=number), remote_keep(np.sum, 3, array)
    remote_do(seen.put, 3, number)
    reader = remote_call(kept.get, 1)
    assert remote_call_fetch(my_id, 3) == 3 and nested.worker is None and not nested.done()
    release()
    array.result().fill(0)
    assert nested.result() == ((3, [[1], (3, {"k": 3})]), {"key": 3})
    assert opened.result() == ["own", "first", "second"]
    assert (changed.result(), submitted.result(), seen.take(30)) == (100_000, 2, 3)
    assert kept.get() == reader.result() == sum(range(100_000))
    assert remote_call_fetch(divide, ANY, remote_call(abs, ANY, -9), number) == 3


@pytest.mark.slow
def test_a_long_chain_runs_and_holds_no_earlier_value(pair):
    release = keep_busy(2)
    last = remote_call(np.zeros, 2, 1)
    first = weakref.ref(last)
    for _ in range(1200):
        last = remote_call(np.add, ANY, last, 1)
    release()
    assert last.result() == 1200
    wait_until(lambda: gc.collect() >= 0 and first() is None, what="the first value to be freed")


@pytest.mark.slow
def test_a_failure_becomes_the_dependents_with_its_cause(pair):
    release, never = keep_busy(2), remote_call(RemoteChannel().take, 3)
    failing = remote_call(divide, 2, 1, 0)
    chain = [remote_call(echo, ANY, never, failing)]
    for _ in range(1100):
        chain.append(remote_call(abs, ANY, chain[-1]))
    kept = remote_keep(abs, ANY, failing)
    release()
    for read in (chain[0].result, chain[-1].result, kept.get, lambda: remote_call_fetch(echo, 2, failing)):
        with pytest.raises(ZeroDivisionError) as caught:
            read()
        assert "in divide" in str(caught.value.__cause__) and len(caught.value.__notes__) == 1
    assert "argument of echo" in chain[-1].exception().__notes__[0]
    assert not hasattr(failing.exception(), "__notes__") and chain[0].worker is None
    assert isinstance(remote_call(abs, ANY, remote_call(die, 2)).exception(), WorkerLost)


def test_cancelling_passes_down_and_not_up(pair):
    release, seen = keep_busy(2), RemoteChannel()
    wanted, unwanted = remote_call(abs, 2, -1), remote_call(abs, 2, -2)
    dropped, follower = remote_call(seen.put, 3, wanted), remote_call(abs, 3, unwanted)
    kept = remote_keep(abs, 3, follower)
    assert dropped.cancel() and unwanted.cancel()
    for read in (follower.result, kept.get):
        with pytest.raises(CancelledError):
            read()
    release()
    assert remote_call_fetch(abs, 3, wanted) == 1 and follower.cancelled()
    with pytest.raises(TimeoutError):
        seen.take(timeout=0)


def test_a_future_anywhere_else_is_refused(pair):
    future = remote_call(abs, ANY, -1)
    for send in (
        lambda: remote_call(lambda: future, ANY),
        lambda: remote_keep(lambda: future, ANY),
        lambda: remote_call(abs, ANY, {future}),
        lambda: remote_call(abs, ANY, OrderedDict(key=future)),
        lambda: pmap(abs, [{future}]),
        lambda: everywhere(abs, future),
    ):
        with pytest.raises(pickle.PicklingError, match=r"argument of a single call.*\(not subclasses\)"):
            send()
    with pytest.raises(pickle.PicklingError, match=r"argument 2 \(lock\)"):
        remote_call(echo, ANY, future, threading.Lock())


def test_it_needs_no_workers_and_ends_with_its_cluster(cluster):
    assert remote_call_fetch(abs, ANY, remote_call(divide, ANY, -4, remote_call(abs, ANY, 2))) == 2
    with type(cluster)():
        add_workers(1)
        keep_busy(2)
        waiting = remote_call(abs, ANY, remote_call(abs, 2, -1))
    assert isinstance(waiting.exception(30), WorkersError)


@pytest.mark.slow
def test_workers_make_pipelines_and_a_cycle_through_one_is_a_deadlock(pair):
    def pipeline(first):
        return remote_call(abs, ANY, remote_call(divide, ANY, first(), -1)).result()

    assert remote_call_fetch(pipeline, 2, lambda: remote_call(my_id, 3)) == 3
    with pytest.raises(WorkersError, match="Deadlock"):
        remote_call_fetch(pipeline, 2, lambda: remote_call(remote_call_fetch, 3, my_id, 2))


@pytest.mark.slow
def test_a_kept_value_that_cannot_come_is_not_waited_for(pair):
    release = keep_busy(2)
    kept = remote_keep(abs, 3, remote_call(my_id, [2]))
    reader = remote_call(kept.get, 2)  # which goes before the call for the pool
    release()
    with pytest.raises(WorkersError, match="Deadlock"):
        reader.result()
    keep_busy(3)
    orphan = remote_call_fetch(lambda: remote_keep(abs, 2, remote_call(my_id, 3)), 2)
    restart(2)
    with pytest.raises(WorkerLost, match="waited for its futures"):
        orphan.get()


@pytest.mark.slow
def test_workers_that_wait_for_a_held_back_call_are_no_deadlock(cluster):
    add_workers(3)
    channel = RemoteChannel(2)
    takers = [remote_call(channel.take, worker) for worker in (2, 3)]
    remote_do(lambda channel, item: [channel.put(item) for _ in range(2)], 4, channel, remote_call(time.sleep, 4, 1))
    del channel
    assert [taker.result() for taker in takers] == [None, None]


def test_a_gang_that_has_not_ended_is_an_argument_like_any_other(pair):
    from workers import File  # noqa: F401  (values are then searched for files)

    release = keep_busy(2)
    gang = remote_gang(my_id, pair)
    total, kept = remote_call(sum, ANY, gang), remote_keep(sum, ANY, gang)
    release()
    gang.result().clear()
    assert total.result() == kept.get() == 5


WAYS_TO_WAIT = {
    "result": lambda future: future.result(),
    "wait": lambda future: wait([future]).done.pop().result(),
    "as_completed": lambda future: next(as_completed([future])).result(),
    "await": lambda future: asyncio.run(awaiting(future)),
}
WAYS_WITH_A_LIMIT = [
    lambda future: future.result(30),
    lambda future: wait([future], 30).done.pop().result(),
]


async def awaiting(future):
    return await future


def pending(value, worker=3):
    """A future, and what lets it end."""
    gate = RemoteChannel()
    return remote_call(lambda: gate.take() or value, worker), lambda: gate.put(None)


def where_it_runs(_):
    return my_id(), threading.current_thread() is threading.main_thread()


@pytest.mark.slow
def test_a_workers_own_call_runs_inline_on_the_thread_that_waits_for_it(pair):
    def outer(way):
        first, release = pending(1)
        inner = remote_call(where_it_runs, 2, remote_call(abs, 2, first))
        last = remote_call(tuple, 3, inner)
        release()
        return way(last), way(remote_call(where_it_runs, 2, remote_call(time.sleep, 3, 0.05)))

    for way in (*WAYS_TO_WAIT.values(), *WAYS_WITH_A_LIMIT, lambda future: remote_keep(tuple, 2, future).get()):
        assert remote_call(outer, 2, way).result(30) == ((2, True), (2, True))


def fibonacci(n):
    if n < 2:
        return n
    halves = [remote_call(fibonacci, ANY, remote_call(abs, ANY, n - back)) for back in (1, 2)]
    return remote_call(sum, ANY, halves).result()


@pytest.mark.slow
def test_pipelines_nest_deeper_than_there_are_workers(pair):
    assert remote_call(fibonacci, ANY, 7).result(60) == 13


@pytest.mark.slow
def test_an_inline_one_is_stopped_by_its_timeout_and_may_make_a_kept_value(pair):
    def outer():
        first, release = pending(600)
        slow, kept = remote_call(time.sleep, 2, first, timeout=0.1), remote_keep(where_it_runs, 2, first)
        release()
        return type(slow.exception()), kept.get()

    assert remote_call(outer, 2).result(30) == (CallTimeout, (2, True))


def test_one_that_nobody_waits_for_takes_its_turn_on_the_worker(pair):
    seen, gate = RemoteChannel(), RemoteChannel()

    def outer():
        remote_do(lambda value: seen.put(where_it_runs(value)), 2, remote_call(gate.take, 3))

    remote_call_fetch(outer, 2)
    gate.put(None)
    assert seen.take(30) == (2, True)


def test_one_that_is_given_a_channel_runs_beside_its_caller(pair):
    def outer():
        (first, release), channel = pending(7), RemoteChannel()
        remote_do(channel.put, 2, first)
        release()
        return channel.take()

    assert remote_call_fetch(outer, 2) == 7


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wait", "as_completed", "await"])
def test_a_deadlock_through_a_held_back_call_is_told_however_it_is_waited_for(pair, way):
    def outer(way):
        first, release = pending(2)
        cycle = remote_call(remote_call_fetch, 3, my_id, first)
        last = remote_call(abs, 3, cycle)
        release()
        return way(last)

    with pytest.raises(WorkersError, match="Deadlock"):
        remote_call(outer, 2, WAYS_TO_WAIT[way]).result(20)


def test_a_runner_stays_past_max_calls_while_it_holds_a_call_back(cluster):
    add_workers(LocalManager(1, max_calls=1))
    add_workers(1)
    seen, gate = RemoteChannel(), RemoteChannel()
    first = remote_call_fetch(lambda: remote_do(seen.put, 3, remote_call(gate.take, 3)) or os.getpid(), 2)
    gate.put("word")
    assert seen.take(20) == "word"
    wait_until(lambda: remote_call_fetch(os.getpid, 2) != first, what="a fresh runner")


def test_a_call_can_be_stopped_while_its_values_are_pickled(pair):
    pickling, go_on, seen = threading.Event(), threading.Event(), RemoteChannel()

    class Slow:
        def __reduce__(self):
            pickling.set()
            go_on.wait(30)
            return int, ()

    by_hand = type(remote_call(int, 2))()
    dependent = remote_call(seen.put, 2, by_hand)
    by_hand.set_result(Slow())
    assert pickling.wait(30)
    dependent.interrupt()
    go_on.set()
    with pytest.raises(CancelledError):
        dependent.result(30)
    remote_call_fetch(seen.put, 2, "later")
    assert seen.take(30) == "later"
