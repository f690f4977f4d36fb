"""The large values of the chaos run: kept, shared, in channels and as results, all at once and with checked bytes."""

import contextlib
import hashlib
import itertools
import random
import threading
from collections import Counter

import numpy as np

from workers import (
    ANY,
    RemoteChannel,
    WorkerLost,
    WorkersError,
    my_id,
    remote_call,
    remote_call_fetch,
    remote_keep,
    share,
)

_SIZES = (40_000, 700_000, 3_000_000, 12_000_000)
"""From one frame to many, and on both sides of the size from which a value goes from worker to worker."""
_ITEMS_PER_CHANNEL = 3


def value_of(number):
    """Random throughout, so that a piece in the wrong place shows. Bytes travel inside a pickle, arrays beside it."""
    generator = random.Random(number)
    data = generator.randbytes(generator.choice(_SIZES))
    return data if number % 2 else np.frombuffer(data, np.uint8)


def digest(value):
    return hashlib.sha256(value).digest()


def digest_behind(handle):
    return digest(handle.get())


def pass_on(source, sink):
    for item in source:
        sink.put(item)


def results(number):
    yield digest(remote_call_fetch(value_of, ANY, number))


def shared(number):
    handle = share(value_of(number))
    for future in [remote_call(digest_behind, ANY, handle) for _ in range(3)]:
        yield future.result()


def kept(number):
    """It is read here and on other workers, while its holder answers calls."""
    holder = remote_call_fetch(my_id, ANY)
    handle = remote_keep(value_of, holder, number)
    readers = [remote_call(digest_behind, where, handle) for where in (ANY, ANY, *[holder] * 4)]
    yield digest_behind(handle)
    for future in readers:
        yield future.result()


def channels(number):
    """Both have room for all items, so that a worker whose script is killed does not wait for ever."""
    there, back = RemoteChannel(_ITEMS_PER_CHANNEL), RemoteChannel(_ITEMS_PER_CHANNEL)
    for _ in range(_ITEMS_PER_CHANNEL):
        there.put(value_of(number))
    there.close()
    relay = remote_call(pass_on, ANY, there, back)

    def close(_):
        with contextlib.suppress(WorkersError):  # its coordinator is gone, which also ends the reading
            back.close()

    relay.add_done_callback(close)
    digests = list(map(digest, back))
    relay.result()
    assert len(digests) == _ITEMS_PER_CHANNEL, f"{len(digests)} items of value {number} came through the channels"
    yield from digests


WAYS = (kept, shared, channels, results)
"""Each sends one value, and yields the digest of every copy that arrives."""


class Traffic:
    """For each way, one value after another until `stop`. A call that meets a fault fails with `loss`, by design."""

    def __init__(self, loss=WorkerLost):
        self._loss, self._numbers, self._stopping = loss, itertools.count(), threading.Event()
        self._threads = [threading.Thread(target=self._keep_sending, args=[way], daemon=True) for way in WAYS]
        self.checked = Counter({way.__name__: 0 for way in WAYS})
        self.losses, self.error = [], None

    def start(self):
        for thread in self._threads:
            thread.start()

    def stop(self):
        """Whether the last value has arrived."""
        self._stopping.set()
        return not any(thread.is_alive() for thread in self._threads)

    def _keep_sending(self, way):
        while not self._stopping.wait(0.02):
            right = digest(value_of(number := next(self._numbers)))
            try:
                assert set(way(number)) == {right}, f"{way.__name__}: value {number} arrived with wrong bytes"
                self.checked[way.__name__] += 1
            except self._loss as error:
                self.losses.append(str(error))
            except BaseException as error:
                self.error = error
                return
