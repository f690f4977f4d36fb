import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.support import die, keep_busy, restart
from tests.support import run_script, wait_until
from workers import (
    LaunchError,
    RemoteChannel,
    WorkerLost,
    WorkerPool,
    WorkersError,
    add_workers,
    everywhere,
    my_id,
    pmap,
    remote_call,
    remote_call_fetch,
    remove_workers,
    share,
    worker_ids,
    worker_info,
)

SETTING = "the driver's"

pytestmark = pytest.mark.usefixtures("either_coordinator")


def note(text):
    os.environ["NOTES"] = notes() + text


def notes():
    return os.environ.get("NOTES", "")


def assign(value):
    global SETTING
    SETTING = value


@pytest.mark.slow
def test_results_come_by_id_and_arguments_are_passed(pair):
    assert everywhere(lambda a, *, timeout: (my_id(), a, timeout), 1, timeout=2) == {2: (2, 1, 2), 3: (3, 1, 2)}
    assert everywhere(notes) == {2: "", 3: ""}


@pytest.mark.slow
def test_it_is_replayed_in_order_on_late_and_restarted_workers(pair):
    for letter in "abc":
        everywhere(note, letter)
    restart(2)
    add_workers(1)
    assert [remote_call_fetch(notes, id) for id in (2, 3, 4)] == ["abc"] * 3
    assert notes() == ""


@pytest.mark.slow
def test_it_keeps_its_place_after_earlier_calls(pair):
    for _ in range(20):
        remote_call(note, 2, "a")
        everywhere(note, "b")
    assert remote_call_fetch(notes, 2) == "ab" * 20


@pytest.mark.slow
def test_a_pool_or_group_covers_only_its_own(pair):
    other = add_workers(1)
    assert WorkerPool([2, 2]).everywhere(note, "p") == {2: None}
    assert other.everywhere(note, "g") == {4: None}
    restart(2)
    restart(3)
    other.scale(2).wait()
    assert everywhere(notes) == {2: "p", 3: "", 4: "g", 5: "g"}


@pytest.mark.slow
def test_a_failure_names_each_worker_and_is_not_replayed(pair):
    with pytest.raises(ZeroDivisionError) as caught:
        everywhere(lambda: (note("x"), 1 / 0))
    assert [text.split(":")[0] for text in caught.value.__notes__] == [
        f"everywhere failed on worker {id}" for id in pair
    ]
    with pytest.raises(WorkerLost):
        everywhere(die)
    assert everywhere(notes) == {2: "", 3: ""}


@pytest.mark.slow
def test_a_worker_that_cannot_replay_is_retired_with_the_reason(pair, tmp_path):
    needed = tmp_path / "weights"
    needed.touch()
    everywhere(needed.read_text)
    needed.unlink()
    release = keep_busy(2)
    doomed, waiting = remote_call(die, 2), remote_call(my_id, 2)
    release()
    assert isinstance(doomed.exception(30), WorkerLost)
    with pytest.raises(WorkerLost, match=r"(?s)could not replay.*FileNotFoundError"):
        waiting.result(30)
    assert worker_ids() == [3]
    with pytest.raises(LaunchError, match=r"(?s)could not replay.*weights"):
        add_workers(1)
    assert pmap(abs, [-1]) == [1]


@pytest.mark.slow
def test_a_replay_that_kills_its_runner_does_not_loop(pair):
    everywhere(lambda: my_id() > 3 and die())
    with pytest.raises(LaunchError, match="everywhere"):
        add_workers(1)


@pytest.mark.slow
def test_a_worker_that_joins_or_is_removed_meanwhile_does_not_spoil_it(pair):
    started = RemoteChannel(9)
    keep_busy(3)
    with ThreadPoolExecutor() as threads:
        results = threads.submit(everywhere, lambda: (started.put(None), note("x"), notes())[-1])
        started.take(30)
        add_workers(1)
        remove_workers(3)
        assert results.result(30) == {2: "x"}
    assert remote_call_fetch(notes, 4) == "x"


@pytest.mark.slow
def test_a_replay_can_open_a_handle_that_the_driver_dropped(pair):
    everywhere(lambda handle: note(handle.get()), share("kept alive"))
    assert remote_call_fetch(notes, add_workers(1)[0]) == "kept alive"


def test_it_is_refused_where_it_would_wait_for_itself(pair):
    with pytest.raises(WorkersError, match="Only the driver"):
        remote_call_fetch(everywhere, 2, my_id)
    with pytest.raises(WorkersError, match="Only the driver"):
        remote_call_fetch(remote_call_fetch, 2, everywhere, 1, my_id)


def test_bad_input_is_named(pair):
    with pytest.raises(TypeError, match="must be the function"):
        everywhere("import numpy")
    with pytest.raises(pickle.PicklingError, match=r"argument 1 \(lock\) of note"):
        everywhere(note, threading.Lock())


def test_closing_the_group_ends_the_wait(pair):
    started = RemoteChannel(2)
    with ThreadPoolExecutor() as threads:
        results = threads.submit(everywhere, lambda: (started.put(None), threading.Event().wait()))
        started.take(30)
        pair.close()
        wait_until(results.done)
    assert results.result() == {}


@pytest.mark.slow
def test_a_modules_global_is_seen_by_its_lambdas_too(pair):
    def read():
        return SETTING

    def assign_in_closure():
        global SETTING
        SETTING = threading.Lock()

    assert remote_call_fetch(read, 2) == "the driver's"
    everywhere(assign, "the worker's")
    assert remote_call_fetch(read, 2) == "the worker's"
    everywhere(assign_in_closure)
    restart(3)
    assert pmap(lambda _: type(SETTING).__name__, range(9)) == ["lock"] * 9
    assert SETTING == "the driver's"
    assert worker_info(3).restarts == 1


@pytest.mark.slow
def test_a_scripts_globals(tmp_path):
    script = """
        import functools, os, threading
        from workers import *

        MODEL, SCALE, CALLS = None, 1, 0

        def build(name):
            global MODEL
            MODEL = name, threading.Lock()

        def load(name):
            global CALLS, json
            import json
            CALLS = 0
            build(name)

        def predict(x):
            global CALLS
            CALLS += 1
            return json.dumps([MODEL[0], x * SCALE])

        assert everywhere(functools.partial(load, "early")) == {1: None}
        assert pmap(predict, [1]) == ['["early", 1]']
        CALLS = 0
        add_workers(2)
        assert pmap(predict, [1, 2]) == ['["early", 1]', '["early", 2]']

        MODEL = None
        everywhere(load, "late")
        SCALE = 10
        assert [remote_call_fetch(predict, 2, 1) for _ in range(3)] == ['["late", 10]'] * 3
        assert everywhere(lambda: CALLS) == {2: 3, 3: 0} and MODEL is None
        assert isinstance(remote_call(os._exit, 2, 1).exception(), WorkerLost)
        assert remote_call_fetch(predict, 2, 2) == '["late", 20]'
    """
    run_script(tmp_path, script)


def test_replays_keep_the_order_of_asking_not_of_ending(pair):
    def mark(letter):
        os.environ["MARKS"] = os.environ.get("MARKS", "") + letter

    release = keep_busy(3)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(everywhere, mark, "a")
        wait_until(lambda: remote_call_fetch(os.getenv, 2, "MARKS") == "a")
        WorkerPool([2]).everywhere(mark, "b")
        release()
        slow.result()
    restart(2)
    assert remote_call_fetch(os.getenv, 2, "MARKS") == "ab"
