import os
import sys

import psutil
import pytest

from tests.support import require, run_script


@pytest.mark.slow
def test_fifty_rounds_leak_no_descriptor_thread_or_memory(tmp_path):
    run_script(
        tmp_path,
        """
        import gc, threading, psutil
        from workers import *

        def rounds(count):
            for _ in range(count):
                group = add_workers(1)
                assert pmap(len, [bytes(1 << 20)] * 2) == [1 << 20] * 2
                remove_workers(group)
            gc.collect()
            me = psutil.Process()
            assert not me.children()
            return me.num_fds(), threading.active_count(), len(gc.get_objects()), me.memory_info().rss

        before, after = rounds(5), rounds(50)
        growth = [new - old for old, new in zip(before, after)]
        # Each worker leaves a small record, for worker_info and worker_logs, and a few bars in the report's timeline.
        # Spare threads retire in their own time.
        assert growth[0] <= 0 and growth[1] <= 3 and growth[2] < 50 * 20 and growth[3] < 16 << 20, growth
        """,
    )


def test_a_low_descriptor_limit_is_raised_or_named(tmp_path):
    run_script(
        tmp_path,
        """
        import resource
        from workers import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 100))
        assert len(add_workers(16)) == 16
        try:
            add_workers(200)
        except LaunchError as error:
            assert "its limit is 100" in str(error) and "ulimit" in str(error), error
        else:
            raise SystemExit("not refused")
        """,
    )


@pytest.mark.slow
def test_an_idle_cluster_does_not_wake(tmp_path):
    run_script(
        tmp_path,
        """
        import pathlib, time, psutil
        from workers import *
        add_workers(2)
        pmap(abs, range(1000))
        me = psutil.Process()

        def wakings():
            threads = [t for p in (me, *me.children(True)) for t in pathlib.Path(f"/proc/{p.pid}/task").iterdir()]
            others = [thread for thread in threads if thread.name != str(me.pid)]
            reports = [(thread / "status").read_text() for thread in others]
            return sum(int(report.split("\\nvoluntary_ctxt_switches:")[1].split()[0]) for report in reports)

        for _ in range(10):  # until the last timers of the map have run out
            before = wakings()
            time.sleep(1)
            if wakings() == before:
                break
        else:
            raise SystemExit("something polls")
        """,
    )


@pytest.mark.long
@pytest.mark.timeout(600)
def test_five_gigabytes_each_way_while_small_calls_go_on(tmp_path):
    require(psutil.virtual_memory().available > 13 << 30, "needs 13 GiB of free memory")
    run_script(
        tmp_path,
        """
        import numpy as np
        from workers import *
        SIZE = 5 << 30

        def marked():
            array = np.zeros(SIZE, np.uint8)
            array[[0, 1 << 32, -1]] = 1, 2, 3
            return array

        def marks(array): return len(array), array[[0, 1 << 32, -1]].tolist()

        def alongside_small_calls(future):
            answered = 0
            while not future.done():
                answered += remote_call(abs, 3, -1).result()
            assert answered > 100, answered
            return future.result()

        with Cluster(liveness=10):
            add_workers(2)
            assert alongside_small_calls(remote_call(marks, 2, marked())) == (SIZE, [1, 2, 3])
            assert marks(alongside_small_calls(remote_call(marked, 2))) == (SIZE, [1, 2, 3])
        """,
        timeout=550,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only there does a value take descriptors")
@pytest.mark.parametrize(
    ("hard_limit", "send", "read"),
    [
        (256, "share(array)", "value.get()"),
        (4096, "share(array)", "value.get()"),
        (256, "remote_keep(np.copy, 2, array)", "value.get()"),
        (256, "array", "value"),  # an argument that comes again is held by the worker
    ],
)
def test_hundreds_of_large_values_leave_a_worker_its_descriptors(tmp_path, hard_limit, send, read):
    done = run_script(
        tmp_path,
        f"""
        import os, resource
        import numpy as np
        from workers import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard_limit}))
        add_workers(2)
        values = [{send} for array in (np.full(140_000, number) for number in range(300))]

        def hold(value):
            vars(os).setdefault("held", []).append(array := {read})
            files = [open(os.devnull) for _ in range(100)]
            return array[-1]

        for worker in (2, 3):
            assert pmap(hold, values, pool=[worker]) == list(range(300))
        """,
    )
    assert ("ulimit -Hn" in done.stderr) == (hard_limit == 256 and "share" in send), done.stderr


def run_as_ordinary_user(folder, source):
    """`ulimit -u` does not bind root. A user id that has no other process also makes the count exact."""
    require(sys.platform == "linux", "elsewhere the limit does not count threads")
    prefix = []
    if os.geteuid() == 0:  # it keeps root's access to files, as Python may be in root's home folder
        user = 1_000_000 + os.getpid()
        prefix = ["setpriv", f"--reuid={user}", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    start = """
        import os, resource, subprocess, threading, pytest
        from workers import *

        def allow(count):
            resource.setrlimit(resource.RLIMIT_NPROC, (count, resource.getrlimit(resource.RLIMIT_NPROC)[1]))

        def names_the_limit():
            return pytest.raises(Exception, match="ulimit -u")
        """
    return run_script(folder, start + source, prefix=prefix)


@pytest.mark.slow
@pytest.mark.parametrize("limit", range(1, 16))
def test_a_launch_names_the_limit_on_processes_wherever_it_meets_it(tmp_path, limit):
    require(sys.platform == "linux" and os.geteuid() == 0, "needs root, for a user who has no other process")
    source = f"""
        allow({limit})
        with names_the_limit():
            add_workers(3)
        """
    run_as_ordinary_user(tmp_path, source)


def test_a_call_that_cannot_fork_or_start_a_thread_names_the_limit(tmp_path):
    source = """
        add_workers(1)
        remote_call_fetch(allow, 2, 1)
        for start in (lambda _: os.fork(), lambda _: subprocess.run("true"), lambda _: threading.Thread().start()):
            with names_the_limit():
                remote_call_fetch(start, 2, 0)
            with names_the_limit():
                pmap(start, [0])

        def read_nothing():
            os.read(os.pipe2(os.O_NONBLOCK)[0], 1)

        error = remote_call(read_nothing, 2).exception()
        assert type(error) is BlockingIOError and not hasattr(error, "__notes__")
        """
    run_as_ordinary_user(tmp_path, source)


def test_a_worker_that_cannot_replace_its_runner_names_the_limit(tmp_path):
    source = """
        add_workers(1)
        resource.prlimit(remote_call_fetch(os.getppid, 2), resource.RLIMIT_NPROC, (1, 1))
        with names_the_limit():
            remote_call_fetch(os._exit, 2, 1)
        """
    run_as_ordinary_user(tmp_path, source)


@pytest.mark.slow
def test_a_script_that_can_start_no_more_threads_still_serves_its_workers(tmp_path):
    source = """
        add_workers(2)
        allow(1)
        assert pmap(lambda x: remote_call_fetch(abs, 1, -x), range(20)) == list(range(20))
        """
    run_as_ordinary_user(tmp_path, source)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere `ulimit -v` is not enforced")
@pytest.mark.parametrize(
    "value", ["bytes(SIZE)", "'x' * SIZE", "[bytes(SIZE // 600) for _ in range(600)]", "bytearray(SIZE)"]
)
def test_a_value_that_cannot_be_copied_under_a_memory_limit_is_named(tmp_path, value):
    (tmp_path / "store.py").write_text("TABLE = ()\ndef size(_):\n    return len(TABLE)\n")
    run_script(
        tmp_path,
        f"""
        import resource, numpy, psutil, pytest
        from workers import *
        import store

        add_workers(1)
        SIZE = 600_000_000
        value, array = {value}, numpy.zeros(SIZE, "u1")
        limit = (psutil.Process().memory_info().vms >> 20) + 400
        resource.setrlimit(resource.RLIMIT_AS, (limit << 20, limit << 20))
        store.TABLE = value
        for call in (lambda: remote_call_fetch(store.size, 2, 0), lambda: pmap(store.size, [0])):
            with pytest.raises(WorkersError, match=f"store.TABLE .* {{limit}} MiB .*ulimit -v"):
                call()
        assert remote_call_fetch(lambda: "it does not use that value", 2)
        for call in (lambda: remote_call(lambda: len(array), 2), lambda: remote_call(len, 2, array)):
            with pytest.raises(WorkersError, match=f"{{limit}} MiB .*ulimit -v"):
                call()
        """,
    )


@pytest.mark.slow
@pytest.mark.parametrize("wait", ["future.result()", "concurrent.futures.wait([future])"])
def test_helper_threads_that_wait_for_one_that_cannot_start_name_the_limit(tmp_path, wait):
    source = f"""
        import concurrent.futures

        def nest(depth):
            if depth:
                future = remote_call(nest, 1, depth - 1)
                {wait}
                future.result()

        add_workers(1)
        allow(1)
        with names_the_limit():
            nest(20)
        """
    run_as_ordinary_user(tmp_path, source)


@pytest.mark.slow
def test_a_worker_that_can_start_no_more_threads_still_gives_its_values(tmp_path):
    source = """
        add_workers(2)
        remote_call_fetch(allow, 2, 1)
        kept = remote_keep(bytes, 2, 5 << 20)
        assert len(kept.get()) == remote_call_fetch(lambda: len(kept.get()), 3) == 5 << 20
        """
    run_as_ordinary_user(tmp_path, source)
