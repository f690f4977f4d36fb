import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.api.support import Tracked, await_freed, restart
from tests.support import wait_until
from workers import (
    CallTimeout,
    ChannelClosed,
    Cluster,
    RemoteChannel,
    WorkersError,
    remote_call,
    remote_call_fetch,
    share,
    worker_info,
)
from workers.protocol import requests

pytestmark = pytest.mark.usefixtures("either_coordinator")


def fill(channel, items):
    for item in items:
        channel.put(item)
    channel.close()


def test_it_is_bounded_and_first_in_first_out(cluster):
    channel = RemoteChannel(2)
    for look in (channel.take, channel.peek):
        with pytest.raises(TimeoutError, match="empty"):
            look(timeout=0)
    channel.put(None)
    channel.put("b", timeout=0)
    with pytest.raises(TimeoutError, match="full"):
        channel.put("c", timeout=0.05)
    assert [channel.peek(), channel.peek(), channel.take(), channel.take()] == [None, None, None, "b"]


def test_closing_refuses_items_and_wakes_waiters_but_loses_nothing(pair):
    full, empty = RemoteChannel(), RemoteChannel()
    full.put("kept")
    waiters = [remote_call(full.put, 2, "refused"), remote_call(empty.take, 3)]
    for channel in (full, empty, full):
        channel.close()
    assert all(isinstance(waiter.exception(30), ChannelClosed) for waiter in waiters)
    assert list(full) == ["kept"]


@pytest.mark.parametrize("capacity", [0, 1, 10])
def test_iteration_drains_it_between_any_two_processes(pair, capacity):
    for giver, taker in [(1, 2), (2, 1), (2, 3)]:
        channel = remote_call_fetch(RemoteChannel, giver, capacity)
        remote_call(fill, giver, channel, range(30))
        assert remote_call_fetch(list, taker, channel) == list(range(30))


def test_without_capacity_it_waits_for_a_taker_and_copies_the_item(pair):
    channel = RemoteChannel(0)
    with pytest.raises(TimeoutError):
        channel.put("nobody takes", timeout=0.05)
    reused = np.zeros(100_000)
    remote_call(lambda: fill(channel, (reused.__iadd__(1) for _ in range(5))), 2)
    assert [set(array) for array in list(channel)] == [{1}, {2}, {3}, {4}, {5}]


def test_each_item_goes_to_one_of_many_threads(pair):
    channel = RemoteChannel(3)

    def take_in_threads():
        with ThreadPoolExecutor(4) as threads:
            return [item for share in threads.map(list, [channel] * 4) for item in share]

    takers = [remote_call(take_in_threads, id) for id in (1, 2, 3)]
    fill(channel, range(300))
    assert sorted(item for taker in takers for item in taker.result(30)) == list(range(300))


@pytest.mark.slow
def test_a_taker_that_is_stopped_swallows_nothing(pair):
    channel, started = RemoteChannel(2), RemoteChannel()

    def interrupted():
        taker = remote_call(lambda: (started.put(None), channel.take()), 2)
        started.take(30)
        taker.interrupt()
        assert taker.exception(30)

    def timed_out():
        assert isinstance(remote_call(channel.take, 2, timeout=0.2).exception(30), CallTimeout)

    def killed():
        remote_call_fetch(lambda: threading.Thread(target=channel.take).start(), 2)
        restart(2)

    for stop in [interrupted] * 10 + [timed_out, killed]:
        stop()
        channel.put(1)
        channel.put(2)
        assert [channel.take(10), channel.take(10)] == [1, 2]


class InterruptsItsFirstLoad:
    loads = 0

    def __reduce__(self):
        return InterruptsItsFirstLoad.load, ()

    @classmethod
    def load(cls):
        cls.loads += 1
        if cls.loads == 1:
            raise KeyboardInterrupt
        return "loaded"


def test_an_item_that_arrives_with_the_interrupt_goes_back_to_the_front(cluster):
    InterruptsItsFirstLoad.loads = 0
    channel = RemoteChannel(2)
    fill(channel, [InterruptsItsFirstLoad(), "next"])
    with pytest.raises(KeyboardInterrupt):
        channel.take()
    assert list(channel) == ["loaded", "next"]


def test_bad_input_is_refused_and_blocks_nothing(cluster):
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(ValueError, match="negative"):
        RemoteChannel(-1)
    channel = RemoteChannel(2)
    with pytest.raises(ValueError, match="timeout"):
        channel.take(timeout=float("nan"))
    with pytest.raises(pickle.PicklingError, match="The item"):
        channel.put(threading.Lock())
    fill(channel, [Unloadable(), "good"])
    with pytest.raises(WorkersError, match="could not be loaded"):
        channel.take()
    assert channel.take() == "good"


def test_its_items_are_freed_with_it(pair, tmp_path):
    channel = RemoteChannel()
    channel.put(share(Tracked(tmp_path)))
    remote_call_fetch(lambda channel: bool(channel.peek().get()), 2, channel)
    del channel
    await_freed(tmp_path, worker_info(2).pid)


def test_closing_the_cluster_wakes_a_taker():
    with ThreadPoolExecutor() as threads, Cluster():
        channel = RemoteChannel(0)
        taker = threads.submit(list, channel)
        channel.put("proves that it waits")
    assert isinstance(taker.exception(30), WorkersError)


@pytest.mark.slow
def test_the_coordinator_tells_calls_that_only_wait_from_those_that_can_go_on(pair, tmp_path):
    def can_progress(*futures):
        client = futures[0]._client
        return client.ask(requests.CanProgress([(client.key_of(one._call), None) for one in futures], None, False))

    inbox = RemoteChannel()
    through_the_script, queued = remote_call(remote_call_fetch, 2, inbox.take, 1), remote_call(abs, 2, -1)
    busy = remote_call(wait_until, 3, (tmp_path / "gate").exists)
    wait_until(lambda: not can_progress(through_the_script, queued))
    assert can_progress(queued, busy)
    inbox.put(5)
    (tmp_path / "gate").touch()
    assert (through_the_script.result(30), queued.result(30), busy.result(30)) == (5, 1, True)
