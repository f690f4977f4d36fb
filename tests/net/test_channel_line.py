"""A local worker that keeps using channels goes past its supervisor, and keeps every guarantee."""

import os
import random
import signal
import sys
import threading
import time
import traceback

import pytest

from tests.net.test_direct_line import frozen_supervisor
from tests.support import wait_until
from workers import (
    CallTimeout,
    ChannelClosed,
    RemoteChannel,
    WorkerLost,
    WorkersError,
    remote_call,
    remote_call_fetch,
    share,
)

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="direct lines need Linux"),
    pytest.mark.usefixtures("either_coordinator"),
]


def open_the_line():
    own = RemoteChannel()
    for _ in range(20):
        own.put(None)
        own.take()
    return own


def test_items_pass_while_the_supervisor_is_stopped(pair):
    inbox, outbox = RemoteChannel(), RemoteChannel()
    echo = remote_call(lambda: [outbox.put(item) for item in inbox], 2)

    def send(items):
        for item in items:
            inbox.put(item)
            assert outbox.take(30) == item

    send(range(100))
    time.sleep(0.1)
    send(range(2))  # after whatever else the worker had to say
    with frozen_supervisor(2):
        send(range(100))
    inbox.close()
    assert len(echo.result(30)) == 202


def test_small_items_large_ones_and_handles_keep_their_order(pair):
    channel = RemoteChannel(3)

    def produce():
        for number in range(60):
            channel.put([number, bytes([number]) * (3 << 20), share(number)][number % 3])
        channel.close()

    def consume():
        return [item if type(item) is int else item[-1] if type(item) is bytes else item.get() for item in channel]

    remote_call(produce, 2)
    assert remote_call_fetch(consume, 3) == list(range(60))


def test_timeouts_and_closing_raise_as_ever(pair):
    def meet_each():
        own = open_the_line()
        with pytest.raises(TimeoutError, match="empty"):
            own.take(timeout=0)
        own.put(1)
        with pytest.raises(TimeoutError, match="full"):
            own.put(2, timeout=0.02)
        own.close()
        with pytest.raises(ChannelClosed):
            own.put(3)
        return list(own)

    assert remote_call_fetch(meet_each, 2) == [1]


def test_two_workers_that_wait_for_each_other_are_a_deadlock(pair):
    def take(channel):
        kept = open_the_line()
        try:
            return channel.take(), kept
        except WorkersError as error:
            channel.close()
            return str(error)

    def take_in_both():
        other = remote_call(take, 3, channel := RemoteChannel())
        return take(channel) + other.result()

    assert "Deadlock" in remote_call(take_in_both, 2).result(30)


@pytest.mark.slow
def test_a_taker_that_times_out_or_dies_swallows_nothing(pair):
    channel = RemoteChannel(2)

    def take(*, dies):
        kept = open_the_line()
        if dies:
            threading.Timer(0.1, os._exit, [1]).start()
        return channel.take(), kept

    for dies, timeout, error in [(False, 0.5, CallTimeout), (True, None, WorkerLost)] * 2:
        with pytest.raises(error):
            remote_call(lambda dies: take(dies=dies), 2, dies, timeout=timeout).result(30)
        channel.put(1)
        channel.put(2)
        assert [channel.take(10), channel.take(10)] == [1, 2]


@pytest.mark.slow
def test_a_taker_that_signals_keep_stopping_gets_each_item_once_and_in_order(pair):
    channel = RemoteChannel(2)

    class Stop(BaseException):
        pass

    def take_all():
        taken, chance = [], random.Random(1)

        def stop(*_):
            # Only in what `take` calls. Once that has returned, the item is the caller's to lose.
            callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))][1:]
            if may_stop and RemoteChannel.take.__code__ in callers:
                may_stop.clear()
                raise Stop

        may_stop, stops, _ = [], 0, open_the_line()
        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.0007)
        try:
            while True:
                may_stop[:] = [True] if chance.random() < 0.3 else []
                try:
                    taken.append(channel.take())
                except Stop:
                    stops += 1
        except ChannelClosed:
            return taken, stops
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    taker = remote_call(take_all, 2)
    wait_until(taker.running)
    for number in range(600):
        channel.put(number, 30)
        time.sleep(number % 3 / 2000)
    channel.close()
    taken, stops = taker.result(30)
    assert taken == list(range(600)) and stops
