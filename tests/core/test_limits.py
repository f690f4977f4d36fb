import sys

import psutil
import pytest

from tests.support import require, run_script

pytestmark = pytest.mark.heavy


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


@pytest.mark.slow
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
