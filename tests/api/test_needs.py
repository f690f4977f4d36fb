"""Needs, with real processes. tests/managers/slurm/test_needs.py has srun, mpiexec and control groups."""

import os
import sys
import time

import pytest

from managers import LocalManager
from tests.support import wait_until
from tests.watching.support import workers
from workers import (
    ANY,
    Command,
    Needs,
    Registry,
    RemoteChannel,
    WorkersError,
    add_workers,
    my_id,
    pimap,
    pmap,
    remote_call,
    remote_call_fetch,
    remote_keep,
    remote_map,
    report,
)


def span(cpus, seconds=0.1):
    began = time.time()
    time.sleep(seconds)
    return began, time.time(), int(os.environ["OMP_NUM_THREADS"])


@pytest.mark.parametrize("name", [None, "map"])
@pytest.mark.slow
def test_items_take_as_many_workers_as_they_need(cluster, name):
    add_workers(4)
    sizes = [1, 4, 2, 3, 1, 2, 1, 1]
    spans = pmap(span, sizes, needs=lambda cpus: Needs(cpus=cpus), name=name)
    assert [threads for *_, threads in spans] == sizes
    at_once = [sum(cpus for start, end, cpus in spans if start <= moment < end) for moment, *_ in spans]
    assert max(at_once) == 4 and {threads for *_, threads in pmap(span, [1] * 4)} == {1}


def test_calls_of_every_kind(pair):
    threads = Command("echo $OMP_NUM_THREADS {cpus} {ranks}")
    assert remote_call_fetch(threads, Needs(cpus=2)).stdout == "2 2 1\n"
    assert remote_call(threads, Needs(ranks=2), remote_call(abs, ANY, 1)).result().stdout == "1 1 2\n"
    assert remote_keep(threads, Needs(cpus=2)).get().stdout == "2 2 1\n"
    assert [one.stdout for one in pimap(threads, iter([1]), needs=Needs(cpus=2))] == ["2 2 1\n"]


def test_with_no_workers_it_runs_in_the_script(cluster):
    assert pmap(Command("echo {cpus} {ranks}"), [0], needs=Needs(cpus=3, ranks=2))[0].stdout == "3 2\n"


def test_loaded_libraries_follow(pair):
    def threads():
        import numpy  # noqa: F401
        import threadpoolctl

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    before = pair.everywhere(threads)
    assert remote_call_fetch(threads, Needs(cpus=2)) == {2} and pair.everywhere(threads) == before == {2: {1}, 3: {1}}


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores")
def test_the_binding_is_that_of_all_its_workers(cluster, tmp_path):
    cores = sorted(os.sched_getaffinity(0))[:2]
    for core in cores:
        (python := tmp_path / f"on-{core}").write_text(f'#!/bin/sh\nexec taskset -c {core} {sys.executable} "$@"\n')
        python.chmod(0o755)
        add_workers(LocalManager(1, python=python))
    assert remote_call_fetch(os.sched_getaffinity, Needs(cpus=2), 0) == set(cores)
    assert [remote_call_fetch(os.sched_getaffinity, worker, 0) for worker in (2, 3)] == [{core} for core in cores]


@pytest.mark.slow
def test_gpus_are_joined_in_a_process_that_has_used_none_and_then_goes(cluster):
    look = lambda: (os.environ.get("CUDA_VISIBLE_DEVICES"), os.getpid())  # noqa: E731
    plain, group = add_workers(1), add_workers(LocalManager(2, gpus=1, env={"CUDA_VISIBLE_DEVICES": "4,5"}))
    before = {remote_call_fetch(look, worker) for worker in group}
    devices, pid = remote_call_fetch(look, Needs(gpus=2))
    after = {remote_call_fetch(look, worker) for worker in group}
    assert devices == "4,5" and pid not in dict(before).values() and pid not in dict(after).values()
    assert set(dict(after)) == {"4", "5"} and remote_call_fetch(my_id, Needs(cpus=1)) == plain[0]


@pytest.mark.parametrize("options", [{}, {"name": "map"}, {"journal": "journal"}])
def test_a_need_that_no_worker_can_meet_raises_before_anything_runs(pair, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        WorkersError, match=r"item 1, so nothing has been run\. It needs 3 CPUs, but one host"
    ) as caught:
        pmap(Command("touch ran {}"), [1, 3], needs=lambda cpus: Needs(cpus=cpus), **options)
    assert caught.value.inputs == (3,) and not os.path.exists("ran")


def test_other_needs_that_cannot_be_met(pair, tmp_path):
    assert "needs 1 GPU" in str(remote_call(abs, Needs(gpus=1), 1).exception(5))
    assert "needs 1073741824 MiB" in str(remote_call(abs, Needs(memory="1024T"), 1).exception(5))
    outcomes = pimap(abs, iter([3, 1]), needs=lambda cpus: Needs(cpus=cpus), on_error=lambda error: error.item)
    assert list(outcomes) == [0, 1]
    with pytest.raises(WorkersError, match="cannot ask for Needs"):
        remote_call_fetch(lambda: pmap(abs, [1], needs=Needs(cpus=2)), ANY)
    with pytest.raises(ValueError, match="takes no needs="):
        Registry(tmp_path).map(LocalManager(), abs, [1], needs=Needs(cpus=2))


def test_needs_that_make_no_sense(cluster):
    for options in ({"cpus": 0}, {"ranks": 1.5}, {"memory": "lots"}, {"memory": 8}, {"time": -1}, {"gpus": True}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            Needs(**options)
    for needs in (4, Needs, lambda x: 4):
        with pytest.raises(TypeError, match="needs"):
            pmap(abs, [1], needs=needs)


@pytest.mark.parametrize("options", [{}, {"name": "map"}])
def test_the_longest_start_first(cluster, options):
    add_workers(1)
    began = pmap(lambda _: time.monotonic(), [1, 5, 3], needs=lambda seconds: Needs(time=seconds), **options)
    assert began[1] < began[2] < began[0]


@pytest.mark.parametrize("options", [{"journal": "journal"}, {"name": "map"}])
def test_an_earlier_run_tells_which_those_are(cluster, tmp_path, monkeypatch, options):
    def work(seconds):
        (tmp_path / "deck").read_text()
        return time.monotonic(), time.sleep(seconds)

    monkeypatch.chdir(tmp_path)
    add_workers(1)
    for text in ("old", "newer"):
        (tmp_path / "deck").write_text(text)
        began = pmap(work, [0.02, 0.2, 0.1], **options)
    assert began[1] < began[2] < began[0]


@pytest.mark.slow
def test_no_work_is_lost_at_a_time_limit(cluster, tmp_path):
    def work(x):
        with open(tmp_path / "runs", "a") as file:
            file.write(f"{x}\n")
        time.sleep(2)

    add_workers(LocalManager(2, time="6s", warn_before="0.1s", replace=True))
    pmap(work, range(8))
    assert sorted((tmp_path / "runs").read_text().split()) == list("01234567")


@pytest.mark.linux
def test_top_and_the_report_show_who_holds_whom(cluster, tmp_path):
    add_workers(3)
    gate = RemoteChannel()
    job = remote_map(lambda _: gate.take(), range(2), needs=Needs(cpus=2))
    text = wait_until(lambda: "held by" in (shown := workers("top", os.getpid(), "--once").stdout) and shown)
    assert "item 1 needs 2 CPUs, and waits for busy workers; 1 of 3 are free" in " ".join(text.split())
    gate.put(1), gate.put(1), job.result()
    report(tmp_path / "report.html")
    assert "held by worker" in (tmp_path / "report.html").read_text()
