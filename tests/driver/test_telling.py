"""What the user is told about a map, and about a slip."""

import functools
import re
import signal
from datetime import timedelta

import numpy
import pytest

from managers import LocalManager, LSFManager, PBSManager, SlurmManager
from tests.support import run_script
from workers import (
    ANY,
    CallTimeout,
    Cluster,
    Executor,
    Registry,
    RemoteChannel,
    add_workers,
    pimap,
    pmap,
    remote_call,
    remote_call_fetch,
)


def summarize(path, scale=1):
    return scale / ("s07" not in path)


@pytest.mark.slow
def test_an_error_names_its_input(pair):
    paths = [f"data/s{number:02}.csv" for number in range(10)]
    with pytest.raises(ZeroDivisionError, match=re.escape("summarize('data/s07.csv')")) as caught:
        pmap(summarize, paths)
    assert (caught.value.item, caught.value.inputs) == (7, ("data/s07.csv",))
    seen = pmap(summarize, paths, range(10), on_error=lambda error: (error.item, error.inputs))
    assert seen[7] == (7, ("data/s07.csv", 7))


@pytest.mark.slow
def test_an_errors_own_item_stays_and_an_inner_maps_does_not(pair):
    def refuse(_):
        error = KeyError()
        error.item = "its own"
        raise error

    assert pmap(refuse, [0], on_error=lambda error: error.item) == ["its own"]
    assert pmap(lambda paths: pmap(summarize, paths), [["a", "s07"]], on_error=lambda error: error.item) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("journal", [None, "kept"])
def test_ctrl_c_says_how_far_the_map_got(tmp_path, journal):
    script = f"""
        import os, signal, time
        from workers import *

        def work(n):
            if n == 3:
                time.sleep(0.5)
                os.kill(DRIVER, signal.SIGINT)
                time.sleep(60)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        DRIVER = os.getpid()
        add_workers(1)
        pmap(work, range(4), batch_size=1, journal={journal!r})
    """
    done = run_script(tmp_path, script, check=False)
    assert done.returncode == -signal.SIGINT
    assert "3 of 4 items of work are done. The workers had items 3." in done.stderr
    assert ("`.partial`" in done.stderr) == (journal is None) != ("The journal has" in done.stderr)


@pytest.mark.slow
def test_so_does_the_time_limit(tmp_path):
    script = """
        import time
        from managers import LocalManager
        from workers import *

        add_workers(LocalManager(1, time="4s", warn_before="0s"))
        pmap(time.sleep, [0, 0, 600, 0], batch_size=1)
    """
    printed = run_script(tmp_path, script, check=False).stderr
    assert "2 of 4 items of sleep are done. The workers had items 2" in printed and "replace=True" in printed


@pytest.mark.slow
def test_work_in_the_driver_is_pointed_out_once(tmp_path):
    script = "from workers import *; pmap(abs, [1, 2]); remote_call_fetch(abs, ANY, 1); add_workers(1); pmap(abs, [1])"
    assert run_script(tmp_path, script).stderr.count("no worker was added") == 1
    assert not run_script(tmp_path, "from workers import *; remote_call_fetch(abs, 1, 1)").stderr


@pytest.mark.slow
def test_a_bar_in_a_log_is_a_few_plain_lines_with_the_true_rate(tmp_path):
    script = "import time, workers; workers.add_workers(1); workers.pmap(time.sleep, [0.5] * 4, progress='naps')"
    printed = run_script(tmp_path, script).stderr
    first, last = printed.splitlines()
    assert "0/4" in first and "4/4" in last
    rate, unit = re.search(r"([\d.]+)(it/s|s/it)", last).groups()
    assert (float(rate) if unit == "it/s" else 1 / float(rate)) <= 2


BARS = """
    import io, sys, time
    from workers import *

    class Screen(io.StringIO):
        isatty = lambda self: WATCHED

    def work(_):
        from tqdm import tqdm
        for _ in tqdm(range(20), mininterval=0):
            time.sleep(0.01)
        print("done\\r\\n", end="", file=sys.stderr)

    sys.stderr = Screen(newline="")
    with Cluster():
        add_workers(2)
        everywhere(work, 0)
    print(repr(sys.stderr.getvalue()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("watched", [True, False])
def test_bars_inside_calls_take_one_line_each(tmp_path, watched):
    shown = eval(run_script(tmp_path, BARS.replace("WATCHED", str(watched))).stdout)
    lines = [line.rpartition("\r")[2] for line in shown.split("\n")[:-1]]
    assert ("\r" in shown) == watched and len(lines) == (4 if watched else 6)
    assert sorted(line[:10] for line in lines if "20/20" in line) == ["[worker 2]", "[worker 3]"]
    assert sorted(line for line in lines if "done" in line) == ["[worker 2] done", "[worker 3] done"]


SLIPS = [
    (lambda: SlurmManager(cpus_per_task=4), "Did you mean 'cpus'? It is for each worker."),
    (lambda: SlurmManager(nodes=2), "SlurmManager(8). To fix the number of nodes too, add options='--nodes=2'"),
    (lambda: SlurmManager(slurm_partition="a"), "Did you mean 'partition'"),
    (lambda: SlurmManager(timeout_min=5), "time='30m'"),
    (lambda: SlurmManager(mem_gb=5), "memory='4G'"),
    (lambda: SlurmManager(constraint="a"), "options=['--constraint=...']"),
    (lambda: PBSManager(walltime="1h"), "Did you mean 'time'"),
    (lambda: LocalManager(processes=2), "LocalManager(8)"),
    (lambda: LocalManager(maxtasksperchild=2), "'max_calls'"),
    (lambda: add_workers(SlurmManager), "add_workers(SlurmManager(4))"),
    (lambda: add_workers(2, memory="1G"), "Resources go to the manager"),
    (lambda: Executor(max_workers=2), "add_workers(4)"),
    (lambda: Cluster(n_workers=2), "add_workers(4)"),
    (lambda: Registry("unused").submit(abs), "The manager goes first"),
    (lambda: Registry("unused").map(LocalManager(), abs, [1], chunksize=2), "called 'chunk_size'"),
    (lambda: remote_call(abs), "remote_call(f, ANY, x)"),
    (lambda: remote_call_fetch(abs, "text"), "It goes after the function"),
    (lambda: pmap(abs, [1], chunksize=2), "Here it is called 'batch_size'"),
    (lambda: pimap(abs, [1], max_workers=2), "add_workers(4)"),
    (lambda: pmap(summarize, ["a"], scale=2), "functools.partial(f, scale=...)"),
    (lambda: pmap(abs, [1], retires=2), "Did you mean 'retries'"),
]


@pytest.mark.parametrize(("slip", "hint"), SLIPS, ids=[hint for _, hint in SLIPS])
def test_a_slip_gets_its_hint(cluster, slip, hint):
    with pytest.raises(TypeError, match=re.escape(hint)):
        slip()


def test_the_functions_own_type_error_gets_none(cluster):
    with pytest.raises(TypeError) as caught:
        pmap(functools.partial(summarize, chunksize=2), ["a"])
    assert "batch_size" not in str(caught.value)


def test_every_duration_takes_text():
    with Cluster(liveness="2m"):
        group = add_workers(1, timeout="1m", connect_timeout="1m").wait(1, "1m")
        assert remote_call(abs, ANY, -1, timeout="1m").result("1m") == 1
        assert group.map(abs, [-1], timeout=timedelta(minutes=1), retry_delay="1s") == [1]
        assert list(Executor().map(abs, [-1], timeout="1m")) == [1]
        with pytest.raises(TimeoutError):
            remote_call_fetch(RemoteChannel().take, ANY, "10ms")
        with pytest.raises(CallTimeout, match=r"0\.05 s"):
            remote_call_fetch(signal.pause, ANY, timeout="50ms")
        with pytest.raises(ValueError, match="timeout needs a unit"):
            pmap(abs, [1], timeout="soon")


def test_gpus_may_have_a_type():
    assert "--gres=gpu:a100:1\n" in SlurmManager(1, "sbatch", gpus="a100:1").script()
    assert "--gpus-per-task=a100:2 " in SlurmManager(2, gpus="gpu:a100:2").script()
    assert "num=1:gmodel=a100" in LSFManager(gpus="a100:1").script()
    for make, text in [(LocalManager, "a100:1"), (SlurmManager, "a100"), (SlurmManager, "a b:1")]:
        with pytest.raises(ValueError, match="type"):
            make(gpus=text)


def test_a_seed_may_be_a_seed_sequence(pair):
    def draws(seed):
        return pmap(lambda _: numpy.random.random(), range(3), seed=seed)

    first, second = numpy.random.SeedSequence(1).spawn(2)
    assert draws(first) == draws(first) != draws(second)
