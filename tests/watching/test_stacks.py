"""Where the workers are."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest

from tests.cli.support import workers
from tests.watching.support import stacks_with
from workers import (
    ANY,
    CallTimeout,
    WorkerLost,
    add_workers,
    pmap,
    remote_call,
    remote_call_fetch,
    remove_workers,
    worker_info,
    worker_stacks,
)


def rest(seconds=600):
    time.sleep(seconds)


def hold_the_gil():
    sum(range(10**13))


def line_of(function):
    return f"test_stacks.py:{function.__code__.co_firstlineno + 1}"


@pytest.mark.slow
def test_equal_stacks_are_merged_also_while_a_call_holds_the_gil(either_coordinator, cluster):
    assert worker_stacks() == "There are no workers."
    add_workers(4)
    for worker, function in ((2, rest), (3, rest), (4, hold_the_gil)):
        remote_call(function, worker)
    text = stacks_with(f"2 workers at {line_of(rest)}; 1 at {line_of(hold_the_gil)}; 1 idle")
    assert text.count("time.sleep(seconds)") == 1
    assert "hold_the_gil on worker 4" in text and "holding the GIL" in text
    assert "runner.py" not in text
    assert "worker 4" not in worker_stacks(2, [3])
    assert repr(text) == text


@pytest.mark.linux
def test_an_item_is_named_within_its_batch(pair, tmp_path):
    def item(index):
        while index == 137 and not (tmp_path / "go").exists():
            time.sleep(0.05)

    mapping = threading.Thread(target=pmap, args=(item, range(400)), kwargs={"batch_size": 100})
    mapping.start()
    try:
        stacks_with("item item 137 on worker")
        assert "item 137" in workers("stacks", os.getpid()).stdout
    finally:
        (tmp_path / "go").touch()
        mapping.join()


@pytest.mark.slow
def test_looking_does_not_cut_a_sleep_in_c_code_short(pair):
    def sleep_in_c():
        return ctypes.PyDLL(None).sleep(3)

    seconds_left = remote_call(sleep_in_c, 2)
    stacks_with("in sleep_in_c")
    assert seconds_left.result() == 0


def test_workers_that_are_frozen_or_gone_are_listed_as_such(pair):
    remove_workers(3)
    supervisor = psutil.Process(worker_info(2).pid).parent()
    supervisor.send_signal(signal.SIGSTOP)
    try:
        text = worker_stacks(2, 3)
    finally:
        supervisor.send_signal(signal.SIGCONT)
    assert "not answering: worker 2" in text and "removed: worker 3" in text


@pytest.mark.parametrize("id", [1, 99])
def test_an_id_that_is_no_workers_is_refused(cluster, id):
    with pytest.raises(ValueError, match="no worker"):
        worker_stacks(id)


@pytest.mark.slow
def test_a_call_that_is_killed_or_crashes_shows_where_it_was(pair):
    def crash():
        ctypes.string_at(0)

    with pytest.raises(CallTimeout, match=f"was killed at .*{line_of(hold_the_gil)} in hold_the_gil"):
        remote_call_fetch(hold_the_gil, ANY, timeout=0.5)
    with pytest.raises(WorkerLost, match=r'test_stacks.py", line \d+ in crash'):
        remote_call_fetch(crash, ANY)
