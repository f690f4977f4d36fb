"""The maps of the chaos run, and the check of every result."""

import functools
import itertools
import os
import random
import threading
import time
from collections import Counter
from typing import NamedTuple

from workers import WorkerLost, pimap


class Shape(NamedTuple):
    items: int
    seconds: float
    result_bytes: int
    ordered: bool


# One item at a time, many in a batch, and results that take several frames.
SHAPES = [Shape(60, 0.08, 16, True), Shape(1000, 0.001, 16, False), Shape(30, 0.05, 1_500_000, False)]


def expected(number, shape):
    return random.Random(number).randbytes(16) * (shape.result_bytes // 16)


def item(log, shape, number):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, b"%d\n" % number)
    os.close(descriptor)
    time.sleep(shape.seconds)
    return number, expected(number, shape)


class Workload:
    """For each shape, one map after another until `finish` is set. So workers stay busy while one map waits.

    An item that is running at two kills is given up with WorkerLost, by design. Such items are counted and mapped
    again, and `unexplained` lists any for which two kills cannot be shown.
    """

    def __init__(self, log):
        log.touch()
        self._log = log
        self._numbers = itertools.count()
        self._threads = [threading.Thread(target=self._keep_mapping, args=[shape], daemon=True) for shape in SHAPES]
        self.finish = threading.Event()
        self.error = None
        self.blind_faults = 0
        """Those after which the driver cannot know whether the item that it sent had begun."""
        self.maps, self.delivered, self.given_up, self.unexplained = [], [], [], []

    def start(self):
        for thread in self._threads:
            thread.start()

    def has_ended(self):
        return not any(thread.is_alive() for thread in self._threads)

    def runs(self):
        """How often each item has begun."""
        return Counter(map(int, self._log.read_text().split()))

    def _keep_mapping(self, shape):
        try:
            while not self.finish.is_set():
                missing = list(itertools.islice(self._numbers, shape.items))
                while missing:
                    missing = self._map(shape, missing)
        except BaseException as error:
            self.error = error

    def _map(self, shape, numbers):
        """Returns the items that were given up."""
        due, errors = dict.fromkeys(numbers), []
        blind_before = self.blind_faults
        work = functools.partial(item, str(self._log), shape)
        for position, result in enumerate(pimap(work, numbers, ordered=shape.ordered, on_error=errors.append)):
            if result is None:
                continue
            number, value = result
            assert number in due, f"item {number} was delivered twice"
            assert value == expected(number, shape), f"item {number} has a wrong result"
            assert not shape.ordered or number == numbers[position], f"item {number} came out of order"
            del due[number]
            self.delivered.append(number)
        assert len(due) == len(errors), f"items {list(due)} gave no result, with these errors: {errors}"
        assert all(isinstance(error, WorkerLost) for error in errors), errors
        self.maps.append(shape)
        if due:
            runs, blind = self.runs(), self.blind_faults - blind_before
            self.given_up += due
            self.unexplained += [number for number in due if runs[number] + blind < 2]
        return list(due)
