import ctypes
import os
import socket
import time
from concurrent.futures import CancelledError

import pytest

from managers import LocalManager
from tests.support import wait_until
from workers import (
    ANY,
    CallTimeout,
    RemoteChannel,
    RemoteError,
    Requeue,
    WorkerLost,
    WorkersError,
    add_workers,
    load_checkpoint,
    my_id,
    pmap,
    remote_call,
    remote_call_fetch,
    remote_gang,
    remote_keep,
    remove_workers,
    report,
    save_checkpoint,
    share,
    should_stop,
)

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
both_ways = pytest.mark.usefixtures("either_coordinator")


def rank():
    return int(os.environ["RANK"])


def variables():
    return [os.environ.get(name) for name in VARIABLES]


def await_file(path):
    while not path.exists():
        time.sleep(0.01)


def meet(folder, name):
    """Ends only if all ranks run at the same time."""
    (folder / f"{name}-{rank()}").touch()
    for other in range(int(os.environ["WORLD_SIZE"])):
        await_file(folder / f"{name}-{other}")
    return name


@both_ways
def test_ranks_get_their_variables_for_that_call_only(cluster):
    group = add_workers(LocalManager(2, env={"MASTER_PORT": "1"}))

    def program(handle, *, times):
        if rank() == 0:
            socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))).close()
        return my_id(), variables(), bytearray(handle.get() * times)

    first, second = cluster.remote_gang(program, group, share(b"x"), times=1 << 20).result(60)
    port = first[1][-1]
    assert port != "1"
    assert first == (2, ["0", "2", "0", "2", "127.0.0.1", port], b"x" * (1 << 20))
    assert second[:2] == (3, ["1", "2", "1", "2", "127.0.0.1", port])
    assert list(group.everywhere(variables).values()) == [[None] * 5 + ["1"]] * 2


@pytest.mark.slow
def test_it_waits_for_earlier_calls_and_later_ones_wait_for_it(pair, tmp_path):
    earlier = remote_call(await_file, 2, tmp_path / "go")
    gang = remote_gang(meet, pair, tmp_path, "gang")
    later = [remote_call((tmp_path / "gang-0").exists, where) for where in (3, pair, ANY)]
    assert remote_call_fetch(my_id, add_workers(1)) == 4  # other workers are not held up
    assert not any(future.running() or future.done() for future in (gang, *later[:2]))
    (tmp_path / "go").touch()
    assert (earlier.result(60), gang.result(60)) == (None, ["gang"] * 2)
    assert [future.result(60) for future in later[:2]] == [True, True]


@pytest.mark.slow
def test_gangs_on_overlapping_pools_never_deadlock(cluster, tmp_path):
    add_workers(3)
    pools = [[2, 3], [3, 4], [4, 2], ANY] * 3
    gangs = [(remote_gang(meet, pool, tmp_path, n), remote_call(abs, ANY, -n)) for n, pool in enumerate(pools)]
    assert pmap(abs, range(-50, 0)) == list(range(50, 0, -1))
    for n, (gang, call) in enumerate(gangs):
        assert (gang.result(60), call.result(60)) == ([n] * (3 if pools[n] is ANY else 2), n)


def test_it_holds_back_no_call_that_a_busy_worker_needs(pair):
    channel = RemoteChannel()
    taker = remote_call(channel.take, 2)
    gang = remote_gang(rank, pair)
    remote_call(channel.put, 3, "late")
    assert (taker.result(60), gang.result(60)) == ("late", [0, 1])


@pytest.mark.slow
@both_ways
def test_the_first_error_stops_the_others_and_names_its_rank(pair, tmp_path):
    def program():
        meet(tmp_path, "all")
        if rank() == 1:
            raise KeyError("the cause")
        try:
            time.sleep(600)
        except KeyboardInterrupt:
            raise ValueError("a consequence") from None

    with pytest.raises(KeyError, match=r"the cause'\nThis was rank 1 of the gang, on worker 3") as caught:
        remote_gang(program, pair).result(60)
    assert caught.value.rank == 1
    assert "in program" in str(caught.value.__cause__)
    assert list(pair.everywhere(variables).values()) == [[None] * 6] * 2
    assert remote_gang(rank, pair).result(60) == [0, 1]


@pytest.mark.slow
def test_a_broken_connection_is_not_taken_for_the_cause(pair, tmp_path):
    def program():
        if rank() == 0:
            (tmp_path / "noticed").touch()
            raise ConnectionResetError
        await_file(tmp_path / "noticed")
        raise KeyError

    with pytest.raises(KeyError):
        remote_gang(program, pair).result(60)


@pytest.mark.slow
@both_ways
def test_a_death_stops_a_rank_that_is_deep_in_compiled_code(pair, tmp_path):
    def program():
        if rank() == 0:
            await_file(tmp_path / "stuck")
            os._exit(7)
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        (tmp_path / "stuck").touch()
        libc.pthread_mutex_lock(mutex)

    with pytest.raises(WorkerLost, match=r"Rank 0 of the gang: Worker 2 .* exited with code 7") as caught:
        remote_gang(program, pair).result(60)
    assert caught.value.rank == 0
    assert remote_gang(my_id, pair).result(60) == [2, 3]


@pytest.mark.slow
def test_a_timeout_names_its_rank(pair):
    with pytest.raises(CallTimeout, match="rank 1 of the gang"):
        remote_gang(lambda: time.sleep(600 * rank()), pair, timeout=2).result(60)
    assert remote_gang(rank, pair).result(60) == [0, 1]


@both_ways
def test_it_can_be_cancelled_while_it_waits_and_interrupted_while_it_runs(pair, tmp_path):
    running = remote_gang(lambda: (meet(tmp_path, "first"), time.sleep(600)), pair)
    waiting = remote_gang(meet, pair, tmp_path, "second")
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    assert waiting.cancel()
    assert not running.cancel()
    running.interrupt()
    with pytest.raises(RemoteError, match="KeyboardInterrupt"):
        running.result(60)
    with pytest.raises(CancelledError):
        waiting.result()
    assert remote_gang(rank, pair).result(60) == [0, 1]
    assert not list(tmp_path.glob("second*"))


@pytest.mark.slow
@both_ways
def test_a_preempted_gang_goes_on_from_the_last_round_that_all_saved(cluster, tmp_path):
    group = add_workers(LocalManager(2, replace=True))

    def program():
        if (state := load_checkpoint()) is not None:
            return my_id(), state
        save_checkpoint((rank(), "first"))
        if rank() == 0:
            save_checkpoint((0, "second"))
        meet(tmp_path, "saved")
        time.sleep(600)

    gang = remote_gang(program, group)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    group.preempt(3, grace=0.1)
    assert gang.result(60) == [(2, (0, "first")), (4, (1, "first"))]


@pytest.mark.slow
def test_one_rank_may_save_for_all_when_it_is_warned(cluster, tmp_path):
    group = add_workers(LocalManager(2, replace=True))

    def program():
        if (state := load_checkpoint()) is not None:
            return state
        meet(tmp_path, "begun")
        while not should_stop():
            time.sleep(0.01)
        if rank() == 0:
            save_checkpoint("of rank 0")
        raise Requeue

    gang = remote_gang(program, group)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    group.preempt(grace=60)
    assert gang.result(60) == ["of rank 0"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("saves", "complaint"), [(False, "was preempted"), (True, "none is coming in place of 3")])
def test_it_fails_without_a_checkpoint_or_a_successor(pair, tmp_path, saves, complaint):
    gang = remote_gang(lambda: (saves and save_checkpoint(1), meet(tmp_path, "begun"), time.sleep(600)), pair)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    pair.preempt(3, grace=0.1)
    with pytest.raises(WorkerLost, match=f"(?s)Rank 1 of the gang.*{complaint}") as caught:
        gang.result(60)
    assert caught.value.rank == 1


@pytest.mark.slow
def test_some_ranks_may_save_for_all_run_after_run(cluster, tmp_path):
    def program():
        step = load_checkpoint() or 0
        for saved in [1, 2] if step == 0 else [3]:
            if rank() < 2:
                save_checkpoint(saved)
        meet(tmp_path, f"step-{step}")
        if step == 3 or (step == 0 and (tmp_path / "step-2-0").exists()):  # finished, or thrown back
            return step
        raise Requeue

    assert remote_gang(program, add_workers(3)).result(60) == [3] * 3


def _crash_once_after(saves, folder):
    """`saves` has the states that each rank saves in the first run. Returns what the rank gets in the second."""
    if (folder / "crashed").exists():
        return load_checkpoint()
    for state in saves[rank()]:
        save_checkpoint(state)
    meet(folder, "saved")
    if rank() == 0:
        (folder / "crashed").touch()
        os._exit(1)
    time.sleep(600)


LARGE = bytes(1 << 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saves", "resumed"),
    [
        ([["of 0"], []], None),
        ([[], ["of 1"]], None),
        ([["of 0", "next of 0"], ["of 1", "next of 1"], []], None),
        ([[LARGE + b"0"] * 2, [LARGE + b"1"] * 2, []], None),
        ([["first", "second"], []], "second"),
        ([[LARGE] * 2, [LARGE] * 2, []], LARGE),
    ],
    ids=["first of 0", "first of 1", "shards", "large shards", "one for all", "some for all"],
)
def test_a_rank_gets_the_checkpoint_of_another_only_if_that_is_for_all(cluster, tmp_path, saves, resumed):
    gang = remote_gang(_crash_once_after, add_workers(len(saves)), saves, tmp_path)
    assert gang.result(60) == [resumed] * len(saves)


@pytest.mark.slow
def test_a_gang_that_always_crashes_in_its_first_round_is_given_up(pair):
    with pytest.raises(WorkerLost, match="Rank 0"):
        remote_gang(lambda: time.sleep(600) if rank() else (save_checkpoint(0), os._exit(1)), pair).result(60)


def test_a_gang_on_chosen_workers_fails_if_one_of_them_goes(pair, tmp_path):
    remote_call(await_file, 2, tmp_path / "go")
    gang = remote_gang(rank, [2, 3])
    remove_workers(3)
    (tmp_path / "go").touch()
    with pytest.raises(WorkerLost, match="needs all of its 2 workers, and worker 3"):
        gang.result(60)


@pytest.mark.slow
def test_its_error_is_in_the_report(pair, tmp_path):
    assert remote_gang(lambda: time.sleep(600) if rank() else 1 / 0, pair).exception(60).rank == 0
    report(tmp_path / "run.html")
    assert "ZeroDivisionError" in (tmp_path / "run.html").read_text()


@pytest.mark.slow
def test_a_group_that_adapts_grows_to_its_maximum_for_it(cluster):
    group = add_workers(1)
    group.adapt(0, 3, idle=60)
    assert remote_gang(rank, group).result(60) == [0, 1, 2]


def test_closing_the_cluster_ends_gangs(cluster, pair):
    gangs = [remote_gang(time.sleep, pair, 600) for _ in range(2)]
    wait_until(gangs[0].running)
    cluster.close()
    assert [type(gang.exception(60)) for gang in gangs] == [WorkerLost] * 2


def test_nonsense_is_refused(cluster):
    with pytest.raises(WorkersError, match="A gang needs workers"):
        remote_gang(rank, ANY)
    group = add_workers(1)
    with pytest.raises(TypeError, match="must be the function"):
        remote_gang(group, group)
    with pytest.raises(ValueError, match="cannot hold the driver"):
        remote_gang(rank, 1)
    with pytest.raises(WorkersError, match="cannot start a gang"):
        remote_call_fetch(lambda: remote_gang(int, ANY), group)
    group.close()
    with pytest.raises(WorkerLost, match="No worker is left"):
        remote_gang(rank, group).result(60)


@pytest.mark.slow
def test_its_arguments_may_be_futures_and_large_kept_values(pair):
    kept = remote_keep(bytes, 2, 64 << 20)
    gang = remote_gang(lambda number, kept: number + rank() + len(kept.get()), pair, remote_call(abs, 3, -5), kept)
    assert gang.result(60) == [5 + (64 << 20), 6 + (64 << 20)]
