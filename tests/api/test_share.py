import copy
import functools
import os
import pickle
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.api.support import Tracked, await_freed, noted, restart
from tests.support import require, run_script, wait_until
from workers import (
    RemoteChannel,
    WorkersError,
    add_workers,
    my_id,
    per_worker,
    pmap,
    remote_call,
    remote_call_fetch,
    share,
    worker_info,
)

linux = pytest.mark.skipif(sys.platform != "linux", reason="one copy per host needs Linux")
MIB = 1 << 20

pytestmark = pytest.mark.usefixtures("either_coordinator")


def stash(handle):
    sys.stashed = handle


def total(handle):
    return handle.get().sum()


def on_each(workers, f, *args):
    """Unlike `everywhere`, it does not hold its arguments for a replay."""
    return [future.result(60) for future in [remote_call(f, id, *args) for id in workers]]


def proportional_memory(workers):
    runners = [psutil.Process(worker_info(id).pid) for id in workers]
    return sum(process.memory_full_info().pss for runner in runners for process in (runner, runner.parent()))


@pytest.mark.slow
def test_a_value_is_loaded_once_per_worker_and_only_when_opened(pair, tmp_path):
    handle = share(Tracked(tmp_path))
    on_each(pair, repr, handle)
    assert not noted(tmp_path, "loaded")
    pmap(lambda _: bool(handle.get()), range(50), batch_size=1)
    on_each(pair, lambda: bool(handle.get()))
    assert sorted(noted(tmp_path, "loaded")) == sorted(worker_info(id).pid for id in pair)


def test_it_is_a_snapshot_that_any_process_can_open_or_make(pair):
    value = [1, None]
    handle = share(value)
    value.clear()
    assert handle.get() == remote_call_fetch(handle.get, 2) == [1, None]
    made_there = remote_call_fetch(share, 2, {"inner": handle})
    restart(2)
    assert remote_call_fetch(lambda: made_there.get()["inner"].get(), 3) == [1, None]
    assert {made_there.get()["inner"], copy.deepcopy(handle), copy.copy(handle)} == {handle}


@pytest.mark.slow
@linux
def test_a_hosts_workers_map_one_read_only_copy_and_give_it_back(cluster):
    workers = add_workers(4)
    on_each(workers, total, share(np.ones(1)))  # they import this module, which takes memory too
    before = proportional_memory(workers)
    handle = share(np.ones(200 * MIB, np.uint8))
    assert on_each(workers, total, handle) == [200 * MIB] * 4
    assert 150 * MIB < proportional_memory(workers) - before < 260 * MIB
    with pytest.raises(ValueError, match="read-only"):
        remote_call_fetch(lambda handle: handle.get().fill(0), 2, handle)
    for id in workers[:2]:
        restart(id)
        assert remote_call_fetch(total, id, handle) == 200 * MIB
    assert proportional_memory(workers) - before < 330 * MIB
    del handle
    wait_until(lambda: proportional_memory(workers) - before < 130 * MIB, what="the copy to be freed")


def test_arrays_of_all_shapes_arrive_whole(pair):
    grid = np.arange(600_000.0).reshape(600, 1000)
    arrays = [grid, grid.T, grid[::2, ::3], np.arange(20_001, dtype=np.int8), np.empty(0), grid.astype(complex)]
    handle = share(arrays)
    for arrived in on_each(pair, handle.get):
        assert all(map(np.array_equal, arrived, arrays))
    assert on_each(pair, lambda: handle.get()[-1].flags.aligned) == [True, True]


@pytest.mark.slow
@linux
@pytest.mark.parametrize("lacking", ["Python", "the C library"])
def test_one_copy_needs_no_memfd_create_in(pair, capsys, lacking):
    def take_away():
        import ctypes

        vars(os).pop("memfd_create", None)
        if lacking == "the C library":
            ctypes.CDLL.memfd_create = property(lambda _: os.memfd_create)

    def mapped_file(handle):
        assert total(handle) == 4 * MIB
        with open("/proc/self/maps") as maps:
            return [line.split()[4] for line in maps if "memfd:workers-" in line and "board" not in line]

    on_each(pair, take_away)
    first, second = on_each(pair, mapped_file, share(np.ones(4 * MIB, np.uint8)))
    assert first == second != [] and capsys.readouterr().err == ""


@pytest.mark.slow
@linux
@pytest.mark.parametrize("obstacle", ["`ulimit -f`", "separate containers"])
def test_where_one_copy_cannot_be_had_each_has_its_own_and_that_is_told_once(tmp_path, obstacle):
    contain = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    prefix = ["prlimit", f"--fsize={12 * MIB}"] if "ulimit" in obstacle else contain
    require(not subprocess.call([*prefix, "true"]), f"needs `{prefix[0]}`")
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {shlex.join([*prefix, sys.executable])} "$@"\n')
    python.chmod(0o755)
    script = """
        import numpy as np
        from managers import LocalManager
        from workers import *
        workers = [add_workers(LocalManager(1, python="./python")) for _ in range(2)]
        for handle in (share(np.ones(30 << 20, np.uint8)) for _ in range(2)):
            assert [remote_call_fetch(lambda: handle.get().sum(), worker) for worker in workers] == [30 << 20] * 2
    """
    told = run_script(tmp_path, script).stderr
    assert told.count("cannot map one copy") == 1 and obstacle in told


@pytest.mark.slow
@pytest.mark.parametrize("how", ["drops", "dies"])
def test_it_is_freed_when_the_last_holder_goes(pair, tmp_path, how):
    remote_call_fetch(stash, 3, share(Tracked(tmp_path)))
    user = remote_call_fetch(lambda: remote_call_fetch(lambda h: h.get() and os.getpid(), 2, sys.stashed), 3)
    assert remote_call_fetch(lambda: bool(sys.stashed.get()), 3)
    assert user not in noted(tmp_path, "freed")
    restart(3) if how == "dies" else remote_call_fetch(stash, 3, None)
    await_freed(tmp_path, user)


@pytest.mark.slow
def test_a_handle_that_is_a_scripts_global_is_freed_too(tmp_path):
    script = """
        import pathlib
        from tests.api.support import Tracked, await_freed
        from workers import *

        def use(_):
            return bool(data.get())

        add_workers(1)
        data = share(Tracked(pathlib.Path()))
        pmap(use, range(5))
        queued = [remote_call(use, ANY, None) for _ in range(50)]
        del data
        assert all(future.result() for future in queued)
        await_freed(pathlib.Path(), worker_info(2).pid)
    """
    run_script(tmp_path, script, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})


def test_a_handle_in_a_channel_stays_alive(pair):
    channel = RemoteChannel()
    remote_call_fetch(lambda: channel.put(share("inside")), 2)
    restart(2)
    assert remote_call_fetch(lambda: channel.take().get(), 3) == "inside"


def test_handles_refuse_what_cannot_work(cluster):
    with pytest.raises(pickle.PicklingError, match="The shared value"):
        share(threading.Lock())
    with pytest.raises(TypeError, match="must be the function"):
        per_worker("model")
    with type(cluster)():
        handle = share(1)
        with pytest.raises(TypeError, match="do not store it"):
            pickle.dumps(handle)
        with pytest.raises(WorkersError, match="another"):
            cluster.remote_call(repr, 1, handle)
    with pytest.raises(WorkersError, match="closed"):
        handle.get()


@pytest.mark.slow
def test_per_worker_builds_once_in_each_runner(pair):
    model = per_worker(lambda name, *, size: (threading.Lock(), name, size, my_id(), os.urandom(8)), "m", size=3)

    def describe(_=None):
        with ThreadPoolExecutor(4) as threads:
            (only,) = set(threads.map(lambda _: model.get()[1:], range(4)))
        return only

    first = on_each(pair, describe)
    assert [built[:3] for built in first] == [("m", 3, 2), ("m", 3, 3)]
    assert set(pmap(describe, range(20))) <= set(first)
    restart(2)
    assert remote_call_fetch(describe, 2) != first[0]
    assert model.get()[3] == 1


def test_a_factory_that_raised_is_tried_again_and_its_result_is_freed(pair, tmp_path):
    model = per_worker(lambda: ((tmp_path / "weights").read_text(), Tracked(tmp_path)))
    with pytest.raises(FileNotFoundError):
        remote_call_fetch(model.get, 2)
    (tmp_path / "weights").write_text("w")
    assert remote_call_fetch(lambda model: model.get()[0], 2, model) == "w"
    del model
    await_freed(tmp_path, worker_info(2).pid)


def test_a_value_is_freed_though_the_last_function_held_it(pair, tmp_path):
    model = per_worker(Tracked, tmp_path)
    remote_call_fetch(functools.partial(lambda model: bool(model.get()), model), 2)
    del model
    await_freed(tmp_path, worker_info(2).pid)


def test_a_factory_in_the_driver_does_not_change_the_workers_arguments(pair):
    handle = per_worker(lambda array: array.__iadd__(1), np.zeros(100_000))
    assert total(handle) == remote_call_fetch(total, 2, handle) == 100_000


def test_opening_an_older_value_leaves_the_calls_globals_alone(tmp_path):
    script = """
        from workers import *

        SCALE, PATH = 1, "old"

        class Model:
            def scale(self):
                return SCALE

        def use(handle):
            return handle.get(), SCALE

        add_workers(1)
        remote_call_fetch(lambda: PATH, 2)
        PATH = "new"
        shared, built = share(Model()), per_worker(lambda: (SCALE, PATH))
        SCALE = 2
        assert remote_call_fetch(use, 2, shared)[1] == 2
        assert pmap(use, [built] * 3, batch_size=3) == [((2, "new"), 2)] * 3
    """
    run_script(tmp_path, script)
