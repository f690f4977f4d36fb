import asyncio
import concurrent.futures
import os
import signal
import threading
import time

import pytest

from tests.api.support import die, keep_busy
from tests.support import run_script, wait_until
from workers import (
    ANY,
    CallTimeout,
    Executor,
    RemoteChannel,
    WorkerLost,
    WorkerPool,
    WorkersError,
    add_workers,
    my_id,
    pmap,
    remote_call,
    remote_call_fetch,
    remote_do,
    remote_keep,
    remove_workers,
    save_checkpoint,
    worker_ids,
    worker_info,
)

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("either_coordinator")]


def hop(*route):
    return [my_id(), *(remote_call_fetch(hop, *route) if route else [])]


def fibonacci(n):
    return n if n < 2 else sum(pmap(fibonacci, [n - 1, n - 2]))


@pytest.mark.slow
def test_any_process_calls_any_other(pair):
    add_workers(1)
    assert hop(2, 3, 4) == [1, 2, 3, 4]
    assert hop(2, 1, 3, 1, 1) == [1, 2, 1, 3, 1, 1]
    assert remote_call_fetch(remote_call_fetch, 2, os.getpid, 1) == os.getpid()
    assert remote_call_fetch(worker_ids, 3) == [2, 3, 4]


@pytest.mark.parametrize("where", [1, 2, 3, ANY])
def test_nested_calls_have_keywords_errors_and_timeouts(pair, where):
    def nested():
        channel = RemoteChannel()
        remote_do(channel.put, where, item="done")
        with pytest.raises(ZeroDivisionError):
            remote_call_fetch(divmod, where, 1, 0)
        if where != 1:
            with pytest.raises(CallTimeout):
                remote_call_fetch(time.sleep, where, 60, timeout=0.1)
        return remote_call(dict, where, a=1).result(), channel.take()

    assert remote_call_fetch(nested, 2) == ({"a": 1}, "done")


def test_a_nested_future_knows_its_worker_and_output(pair):
    def nested():
        future = remote_call(print, 3, "from three")
        future.result()
        return future.worker, future.logs

    assert remote_call_fetch(nested, 2) == (3, "from three\n")


def test_a_call_runs_inline_only_when_no_worker_of_its_pool_is_free(pair):
    assert hop(2, 2, 2) == [1, 2, 2, 2]
    assert hop(2, ANY) == [1, 2, 3]
    keep_busy(3)
    assert hop(2, ANY) == hop(2, pair) == [1, 2, 2]


def _with_joblib(f, pool, *args, **options):
    import joblib

    with joblib.parallel_config("workers", pool=pool):
        (result,) = joblib.Parallel(**options)([joblib.delayed(f)(*args)])
    return result


SPELLINGS = {
    "fetch": remote_call_fetch,
    "future": lambda f, pool, x: remote_call(f, pool, x).result(),
    "future as argument": lambda f, pool, x: remote_call(f, pool, remote_call(lambda: x, 1)).result(),
    "keep": lambda f, pool, x: remote_keep(f, pool, x).get(),
    "pmap": lambda f, pool, x: pmap(f, [x], pool=pool)[0],
    "executor": lambda f, pool, x: next(Executor(pool).map(f, [x])),
    "joblib": lambda *call: remote_call_fetch(_with_joblib, 1, *call),  # only the script has this backend
    "joblib's generator": lambda *call: remote_call_fetch(_with_joblib, 1, *call, return_as="generator"),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", SPELLINGS)
def test_a_call_for_a_busy_pool_waits_if_its_caller_is_not_in_that_pool(cluster, how):
    add_workers(1)
    other = add_workers(1)
    release = keep_busy(3)
    waiting = remote_call(SPELLINGS[how], 2, lambda _: my_id(), other, 0)
    with pytest.raises(TimeoutError):
        waiting.result(1)
    release()
    assert waiting.result(30) == 3


@pytest.mark.slow
@pytest.mark.parametrize("how", SPELLINGS)
def test_pools_that_wait_for_each_other_are_a_cycle(cluster, how):
    first, second, call = add_workers(1), add_workers(1), SPELLINGS[how]
    with pytest.raises(WorkersError, match="cycle of waits"):
        remote_call(call, first, lambda x: call(abs, first, x), second, 0).result(30)


def test_a_waiting_runner_starts_no_unrelated_call(pair):
    gate = RemoteChannel(0)
    outer = remote_call(remote_call_fetch, 2, lambda: (gate.take(), gate.take()), 3)
    gate.put("it waits")
    unrelated = remote_call(my_id, 2)
    with pytest.raises(TimeoutError):
        unrelated.result(0.5)
    gate.put("go on")
    assert (outer.result(30), unrelated.result(30)) == (("it waits", "go on"), 2)


@pytest.mark.slow
def test_maps_and_executors_nest_to_any_depth(pair):
    assert pmap(fibonacci, range(9)) == [0, 1, 1, 2, 3, 5, 8, 13, 21]
    assert pmap(lambda n: sum(Executor().map(abs, range(n))), range(6)) == [0, 0, 1, 3, 6, 10]


@pytest.mark.slow
def test_a_map_on_a_worker_uses_all_of_its_pool_and_no_others(pair):
    others = add_workers(2)
    used = remote_call_fetch(lambda: pmap(lambda _: time.sleep(0.01) or my_id(), range(30), pool=others), 2)
    assert set(used) == {4, 5}


@pytest.mark.slow
@pytest.mark.parametrize(("route", "members"), [((2, 3, 2), "23"), ((2, 1, 2), "12"), ((2, 3, 1, 2), "123")])
def test_a_cycle_is_named_and_the_workers_go_on(pair, route, members):
    with pytest.raises(WorkersError, match=f"cycle of waits, ([{members}] -> ){{{len(members)}}}[{members}]"):
        hop(*route)
    assert hop(3, 2) == [1, 3, 2]


@pytest.mark.slow
def test_cycles_through_maps_pools_and_crossing_calls_are_seen(pair):
    with pytest.raises(WorkersError, match="cycle of waits"):
        remote_call_fetch(lambda: pmap(hop, [2], pool=WorkerPool([3])), 2)
    with pytest.raises(WorkersError, match="cycle of waits"):
        hop(2, 1, WorkerPool([2]))
    meeting = RemoteChannel(0)
    crossing = [remote_call(lambda: (meeting.put(0), hop(3)), 2), remote_call(lambda: (meeting.take(), hop(2)), 3)]
    assert sorted("cycle" in str(future.exception(30)) for future in crossing) == [False, True]


async def _awaiting(future):
    return await future


WAITS = {
    "exception": lambda future: future.exception(),
    "wait": lambda future: concurrent.futures.wait([future]),
    "as_completed": lambda future: list(concurrent.futures.as_completed([future])),
    "await": lambda future: asyncio.run(_awaiting(future)),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", WAITS)
def test_a_cycle_is_seen_however_it_waits(pair, how):
    def wait_for(function, where, *args):
        future = remote_call(function, where, *args)
        WAITS[how](future)
        return future.result()

    with pytest.raises(WorkersError, match="cycle of waits"):
        remote_call(wait_for, 2, wait_for, 3, my_id, 2).result(30)


@pytest.mark.slow
def test_a_wait_that_has_another_way_out_is_no_cycle(pair):
    def first_of_two():
        futures = [remote_call(hop, 3, 2), remote_call(time.sleep, 1, 1)]
        return len(concurrent.futures.wait(futures, return_when="FIRST_COMPLETED").done), futures[0].done()

    assert remote_call_fetch(first_of_two, 2) == (1, False)


def _fail_later():
    time.sleep(1.5)
    raise ValueError


def _first_exception(stuck):
    concurrent.futures.wait([stuck, remote_call(_fail_later, 1)], return_when="FIRST_EXCEPTION")


def _first_with_a_thread(stuck):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        concurrent.futures.wait([stuck, threads.submit(time.sleep, 1.5)], return_when="FIRST_COMPLETED")


def _await_beside_a_thread(stuck):
    async def race():
        tasks = map(asyncio.create_task, [_awaiting(stuck), asyncio.to_thread(time.sleep, 1.5)])
        await asyncio.wait(list(tasks), return_when="FIRST_COMPLETED")

    asyncio.run(race())


@pytest.mark.slow
@pytest.mark.parametrize("wait", [_first_exception, _first_with_a_thread, _await_beside_a_thread])
def test_a_wait_that_something_else_ends_is_no_cycle(pair, wait):
    def outer():
        wait(stuck := remote_call(hop, 3, 2))
        return stuck.done()

    assert remote_call_fetch(outer, 2) is False


@pytest.mark.slow
def test_a_cycle_through_channels_is_seen(tmp_path):
    script = """
        from workers import *

        add_workers(2)
        there, back = RemoteChannel(), RemoteChannel()

        def relay(source, sink):
            try:
                source.take()
            finally:
                sink.put(None)

        futures = [remote_call(relay, 2, there, back), remote_call(relay, 3, back, there)]
        print([future.exception() for future in futures])
        consumer = remote_call(RemoteChannel.take, 2, third := RemoteChannel())
        remote_call(third.put, 2, "queued behind its taker")
        print(consumer.exception())
    """
    assert run_script(tmp_path, script, timeout=40).stdout.count("cycle of waits") == 2


def test_an_inline_call_may_fill_a_channel_that_its_caller_empties(cluster):
    def consume():
        channel = RemoteChannel(1)
        remote_do(lambda: [*map(channel.put, range(5)), channel.close()], ANY)
        return list(channel)

    add_workers(1)
    assert remote_call(consume, 2).result(30) == [0, 1, 2, 3, 4]


def _inner_map(outer):
    return pmap(lambda x: die() if x in (outer, 5) else x, range(7), on_error=lambda error: type(error).__name__)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_crash_in_a_nested_map_fails_only_its_own_item(cluster, size):
    add_workers(size)
    assert pmap(_inner_map, range(3)) == [["WorkerLost" if x in (n, 5) else x for x in range(7)] for n in range(3)]


@pytest.mark.slow
def test_a_nested_item_that_has_crashed_is_not_tried_in_its_caller(pair):
    assert remote_call_fetch(_inner_map, 2, 0) == ["WorkerLost", 1, 2, 3, 4, "WorkerLost", 6]


def test_an_outer_item_that_crashes_after_its_map_is_blamed_itself(cluster):
    add_workers(1)
    with pytest.raises(WorkerLost):
        pmap(lambda _: die(pmap(abs, range(3))), [0])
    assert worker_info(2).restarts == 2


@pytest.mark.slow
def test_a_long_wait_that_can_end_is_no_cycle(pair):
    release = keep_busy(3)
    waiting = remote_call(remote_call_fetch, 2, hop, 1, ANY)
    with pytest.raises(TimeoutError):
        waiting.result(0.8)
    release()
    assert waiting.result(30) == [1, 3]


def test_a_loss_at_either_end_is_noticed_at_the_other(pair):
    with pytest.raises(WorkerLost, match="Worker 3"):
        remote_call_fetch(remote_call_fetch, 2, die, 3)
    started = RemoteChannel()
    remote_call(remote_call_fetch, 2, lambda: (started.put(None), time.sleep(600)), 3)
    started.take(30)
    remove_workers(2)
    assert remote_call(my_id, 3).result(30) == 3
    wait_until(lambda: worker_info(2).state == "removed")


def read_turn():
    return os.environ["NESTING_TURN"]


def take_step(step):
    if step == "ask":
        return remote_call_fetch(read_turn, 3)
    if step == "hold up":  # its large result and the next call's request then wait side by side
        threading.Timer(0.3, os.kill, (os.getppid(), signal.SIGCONT)).start()
        os.kill(os.getppid(), signal.SIGSTOP)
        return bytes(1 << 20)


@pytest.mark.slow
def test_a_request_that_overtakes_an_earlier_result_has_its_own_calls_state(pair, monkeypatch):
    def call(step, turn):
        monkeypatch.setenv("NESTING_TURN", turn)
        return remote_call(take_step, 2, step)

    release = keep_busy(2)
    first = call("ask", "own")
    for step in [*["be quick"] * 60, "hold up"]:  # after quick calls, the next ones are sent ahead
        call(step, "other")
    last = call("ask", "own")
    release()
    assert first.result(30) == last.result(30) == "own"


def test_a_thread_that_outlives_its_call_can_make_calls_but_no_checkpoint(pair):
    def linger(gate, outcomes):
        gate.take()
        outcomes.put(remote_call_fetch(my_id, 3))
        try:
            save_checkpoint("late")
        except WorkersError as error:
            outcomes.put(str(error))

    gate, outcomes = RemoteChannel(), RemoteChannel()
    remote_call_fetch(lambda: threading.Thread(target=linger, args=(gate, outcomes), daemon=True).start(), 2)
    gate.put(None)
    assert outcomes.take(30) == 3
    assert "after its call had ended" in outcomes.take(30)


def test_a_worker_cannot_add_or_remove_workers(pair):
    for change in (add_workers, remove_workers):
        with pytest.raises(WorkersError, match="Only the driver"):
            remote_call_fetch(change, 2, 3)


def test_a_call_to_the_driver_sees_its_live_globals(tmp_path):
    script = """
        from workers import *

        seen = []

        def report(x):
            seen.append(x)

        add_workers(2)
        pmap(lambda x: remote_call_fetch(report, 1, x), range(10))
        assert sorted(seen) == list(range(10)), seen
    """
    run_script(tmp_path, script)
