"""Submitting, and all that can be asked of a job, with LocalManager."""

import concurrent.futures
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from managers import ExternalManager, LocalManager
from tests.jobs.support import PATIENCE, printed, until_file
from tests.support import alive, run_script, wait_until
from workers import LaunchError, Registry, WorkerLost, WorkersError, item_seed, pmap

ONE = LocalManager(1)


def mixed(item):
    print("working on", item)
    with open("ran", "a") as file:
        file.write(f"{item} ")
    if not Path("mended").exists():
        if item == 1:
            raise KeyError("no such thing")
        if item == 3:
            os.kill(os.getpid(), signal.SIGSEGV)
        if item == 4:
            return threading.Lock()
    return item * 10


@pytest.mark.slow
def test_a_job_outlives_its_script_and_is_collected_by_another(registry, tmp_path):
    classes = f"""
        import dataclasses, os, pathlib, signal, time
        from managers import LocalManager
        from workers import Registry
        registry = Registry({str(registry.folder)!r})

        @dataclasses.dataclass
        class Fit:
            slope: float

        class Diverged(Exception):
            def __init__(self, step, why):
                super().__init__(f"{{why}} at step {{step}}")

        def fit(slope, fail=False):
            while not pathlib.Path("go").exists():
                time.sleep(0.02)
            if fail:
                raise Diverged(7, "nan")
            return Fit(slope)

        good = registry.submit(LocalManager(), fit, 1.5, name="good")
        bad = registry.submit(LocalManager(), fit, 0, fail=True, name="bad")
    """
    done = run_script(tmp_path, classes + "    os.killpg(0, signal.SIGKILL)", check=False, start_new_session=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    (tmp_path / "go").touch()
    assert registry["good"].result(PATIENCE).slope == 1.5
    with pytest.raises(Exception, match="nan at step 7") as raised:
        registry["bad"].result(PATIENCE)
    assert type(raised.value).__name__ == "Diverged" and "in fit" in str(raised.value.__cause__)
    collect = """
        assert good.result() == Fit(1.5)
        try:
            bad.result()
        except Diverged:
            print("its own class")
    """
    assert run_script(tmp_path, classes + collect).stdout == "its own class\n"
    assert sorted(registry) == ["bad", "good"]


@pytest.mark.slow
def test_a_running_job_can_be_watched(registry, tmp_path):
    def work(size):
        held = b"x" * size
        return until_file("go"), len(held)

    job = registry.submit(ONE, work, 200 << 20)
    lines = job.follow()
    assert next(lines).startswith("begun")
    assert (job.state, job.counts(), job.results()) == ("running", {"running": 1}, {})
    with pytest.raises(TimeoutError, match="still running"):
        job.result(timeout=0.3)
    (tmp_path / "go").touch()
    assert list(lines) == [] and job.result() == ("", 200 << 20)
    assert job.run_time > 0.3 and 200 << 20 < job.peak_memory < 400 << 20 and job.id.startswith("local-")


@pytest.mark.slow
def test_each_item_of_a_map_has_its_own_fate(registry, tmp_path, capsys):
    job = registry.map(ONE, mixed, range(6), chunk_size=6)
    with pytest.raises(KeyError, match="no such thing") as raised:
        job.result(PATIENCE, progress=True)
    assert "6/6" in capsys.readouterr().err
    assert raised.value.partial == job.results() == {0: 0, 2: 20, 5: 50}
    assert (job.state, job.counts()) == ("failed", {"done": 3, "failed": 2, "lost": 1})
    errors = job.errors()
    assert errors[1] == "KeyError: 'no such thing'" and "SIGSEGV" in errors[3] and "could not be pickled" in errors[4]
    assert job.logs(2) == "working on 2\n" and "Traceback" in job.logs(1)
    assert job.search(r"on [35]$") == {3: ["working on 3"] * 2, 5: ["working on 5"]}
    with pytest.raises(IndexError, match="no item 6"):
        job.logs(6)
    with pytest.raises(KeyError) as raised:
        job.run_here(1)
    assert raised.traceback[-1].name == "mixed"

    (tmp_path / "mended").touch()
    (tmp_path / "ran").unlink()
    os.chdir("/")  # the job keeps its working folder
    assert Registry(registry.folder)[job.name].resubmit().result(PATIENCE) == [0, 10, 20, 30, 40, 50]
    assert (tmp_path / "ran").read_text() == "1 3 4 "
    assert job.logs(1).count("working on 1") == 2


@pytest.mark.slow
def test_a_map_keeps_to_its_cap_and_can_be_cancelled(registry, tmp_path):
    (tmp_path / "a").write_text("A")
    job = registry.map(LocalManager(3), until_file, "abc", max_running=1, name="capped")
    wait_until(lambda: 1 in job.search("begun"), PATIENCE)
    assert [item.state for item in job.status().items] == ["done", "running", "queued"]
    with pytest.raises(WorkersError, match="Cancel it first"):
        registry.remove("capped")
    with pytest.raises(ValueError, match="still running"):
        job.resubmit(items=[1])
    assert job.cancel() and not job.cancel()
    assert not alive(int(job.logs(1).split()[2]))
    with pytest.raises(concurrent.futures.CancelledError) as raised:
        job.result()
    assert raised.value.partial == {0: "A"} and job.counts() == {"done": 1, "cancelled": 2}
    registry.remove("capped")
    assert "capped" not in registry


@pytest.mark.slow
def test_maps_take_what_pmap_takes(registry, cluster):
    def draw(array, power):
        array += 1
        return item_seed(), random.random(), float(array.sum()) ** power

    def arrays():
        return np.ones(10_000), np.zeros(3)

    job = registry.map(ONE, draw, arrays(), [1, 2], seed=3, chunk_size=2)
    assert job.result(PATIENCE) == pmap(draw, arrays(), [1, 2], seed=3)
    assert registry.map(ONE, abs, []).result(0) == []


@pytest.mark.slow
def test_a_name_reattaches_to_the_same_work_only(registry):
    def scaled(factors):
        return lambda options: factors[0] * len(options)

    job = registry.submit(ONE, scaled([2]), {"a": 1, "b": 2}, name="fit")
    assert registry.submit(ONE, scaled([2]), {"a": 1, "b": 2}, name="fit").id == job.id and job.result(PATIENCE) == 4
    assert registry.submit(ONE, scaled([2]), {"a": 1}, name="fit").result(PATIENCE) == 2
    assert registry.submit(ONE, scaled([3]), {"a": 1}, name="fit").result(PATIENCE) == 3
    with pytest.raises(WorkersError, match="already has a job 'fit'"):
        registry.run(ONE, "true", name="fit")


def test_an_option_that_the_function_takes_too_is_refused(registry):
    with pytest.raises(TypeError, match="ignore= is the job's option"):
        registry.submit(ONE, lambda x, *, ignore=(): x, 1, ignore=["nan"])
    assert not registry


@pytest.mark.slow
def test_submitters_that_race_make_one_job(registry, tmp_path):
    def submit(_):
        return Registry(registry.folder).run(ONE, "echo ran >> runs", name="once").id

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(submit, range(3)))) == 1
    registry["once"].result(PATIENCE)
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.slow
def test_commands_and_dependencies(registry, tmp_path):
    script = tmp_path / "step.sh"
    script.write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\ncat made\r\nexit 99\r\n")
    first = registry.run(LocalManager(env={"WORD": "a $b"}), 'until [ -e go ]; do sleep 0.05; done; echo "$WORD" >made')
    second = registry.run(ONE, script, after=first)
    third = registry.run(ONE, ["touch", "never; really"], after=[second.name])
    script.write_text("echo edited")
    assert second.state == "queued" and first.name in second.reason
    (tmp_path / "go").touch()
    with pytest.raises(WorkersError, match=f"did not run, because the job '{second.name}' did not succeed"):
        third.result(PATIENCE)
    with pytest.raises(subprocess.CalledProcessError, match="exit status 99") as raised:
        second.result()
    assert (first.result(), second.logs()) == (0, "a $b\n") and "a $b" in raised.value.__notes__[0]
    assert not list(tmp_path.glob("never*"))


@pytest.mark.slow
def test_a_job_can_take_the_result_of_another(registry):
    parts = registry.map(ONE, abs, [-1, -2], name="parts", chunk_size=2)
    total = registry.submit(ONE, lambda job: sum(job.result() + registry["parts"].result()), parts, after=parts)
    assert total.result(PATIENCE) == 6


@pytest.mark.slow
def test_a_result_that_the_disk_refuses_fails_its_item_alone(registry):
    job = registry.map(LocalManager(1, setup="ulimit -f 2000"), bytes, [5 << 20, 1], chunk_size=2)
    assert job.wait(PATIENCE).counts == {"done": 1, "failed": 1}
    assert "could not be written" in job.errors()[0] and job.results() == {1: b"\0"}


@pytest.mark.slow
def test_a_job_runs_the_code_of_its_submission_on_a_python_without_the_library(project):
    project.write({"model.py": "def answer():\n    import lazy\n    return lazy.N, open('data.txt').read()"})
    project.write({"lazy.py": "N = 1", "data.txt": "then"})
    project.run("""
        import model
        registry = workers.Registry("../registry")
        gate = registry.run(LocalManager(), "until [ -e go ]; do sleep 0.05; done")
        job = registry.submit(far(include="data.txt"), model.answer, after=gate)
        near = registry.submit(LocalManager(env={"PYTHONPATH": os.getcwd()}), lambda: __import__("lazy").N, after=gate)
        for name, text in {"lazy.py": "N = 222", "model.py": "broken(", "data.txt": "now", "go": ""}.items():
            pathlib.Path(name).write_text(text)
        assert (job.result(80), near.result(80)) == ((1, "then"), 1)
    """)


@pytest.mark.slow
def test_included_modules_may_be_edited_and_hidden_files_arrive(project):
    project.write({"helper.py": "N = 1", ".settings": "hidden", "elsewhere/empty": ""})
    project.run("""
        import helper
        registry = workers.Registry("../registry")
        gate = registry.run(LocalManager(), "until [ -e go ]; do sleep 0.05; done")
        edited = registry.submit(LocalManager(include="helper.py"), lambda: helper.N, after=gate)
        hidden = registry.submit(LocalManager(include=".settings", cwd="elsewhere"), lambda: open(".settings").read())
        for name, text in {"helper.py": "N = 222", "go": ""}.items():
            pathlib.Path(name).write_text(text)
        assert (edited.result(80), hidden.result(80)) == (1, "hidden")
    """)


@pytest.mark.slow
def test_a_script_that_draws_random_numbers_reattaches(registry, tmp_path):
    source = """
        from random import gauss
        from managers import LocalManager
        from workers import Registry
        print(Registry("runs").submit(LocalManager(1), lambda: gauss(0, 1), name="draw").result(80))
    """
    assert run_script(tmp_path, source).stdout == run_script(tmp_path, source).stdout


@pytest.mark.slow
def test_a_result_whose_class_caches_is_read_by_another_process(registry, tmp_path):
    source = """
        import functools
        from managers import LocalManager
        from workers import Registry

        @functools.cache
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        class Fit:
            @functools.cached_property
            def score(self):
                return factorial(4)

        Registry("runs").submit(LocalManager(1), Fit, name="fit").wait(80)
    """
    run_script(tmp_path, source)
    assert Registry("runs")["fit"].result().score == 24


@pytest.mark.slow
def test_code_that_is_passed_as_an_argument_is_part_of_the_work(registry):
    def submit(rate):
        script = {"__name__": "a_script", "RATE": rate}
        exec("def model(): return RATE", script)
        return registry.submit(ONE, lambda model: model(), script["model"], name="fit")

    assert submit(1).result(PATIENCE) == submit(1).result(PATIENCE) == 1
    assert submit(2).result(PATIENCE) == 2


@pytest.mark.slow
def test_a_job_that_cannot_start_says_why(registry):
    job = registry.submit(LocalManager(setup=["true", "ls /no/such/module"]), abs, -1)
    with pytest.raises(LaunchError, match=r"(?s)setup line 2 failed.*No such file"):
        job.result(PATIENCE)
    assert job.state == "failed"
    assert job.resubmit(ONE).result(PATIENCE) == 1


def test_a_job_whose_processes_are_all_killed_is_lost(registry, tmp_path):
    job = registry.submit(ONE, until_file, "go")
    element = psutil.Process(int(printed(job, "begun")[-1]))
    keeper = element.parent()
    keeper.kill()
    wait_until(lambda: not alive(keeper.pid))
    assert job.state == "running"
    os.killpg(element.pid, signal.SIGKILL)
    with pytest.raises(WorkerLost, match=r"(?s)its processes are gone.*begun"):
        job.result(PATIENCE)


@pytest.mark.slow
def test_a_moved_registry_is_read_and_its_damage_named(registry, tmp_path):
    registry.map(ONE, str.upper, ["first", "second"], name="words", chunk_size=2).result(PATIENCE)
    moved = Path(shutil.copytree(registry.folder, tmp_path / "moved"))
    shutil.rmtree(registry.folder)
    job = Registry(moved)["words"]
    assert job.result() == ["FIRST", "SECOND"]
    (values,) = moved.rglob("*.values")
    values.write_bytes(values.read_bytes().replace(b"FIRST", b"WORST"))
    with pytest.raises(WorkersError, match=r"item 0 in .* is damaged. `resubmit\(items=\[0\]\)`"):
        job.result()
    assert job.resubmit(items=[0]).result(PATIENCE) == ["FIRST", "SECOND"]
    (moved / "jobs/words/job.json").write_text("{")
    assert "job.json is damaged" in Registry(moved).status()["words"].reason
    (moved / "registry.json").write_text('{"version": 3}')
    with pytest.raises(WorkersError, match=r"version 3.*Upgrade"):
        list(Registry(moved))


@pytest.mark.parametrize(
    ("attempt", "kind", "text"),
    [
        (lambda r: r.submit(abs, ONE), TypeError, "comes the function"),
        (lambda r: r.submit(ExternalManager(), abs), TypeError, "a scheduler's manager or a LocalManager"),
        (lambda r: r.submit(ONE, abs, threading.Lock()), pickle.PicklingError, "An argument could not be pickled"),
        (lambda r: r.submit(ONE, abs, name="../out"), ValueError, "cannot name a job"),
        (lambda r: r.submit(ONE, abs, name="line\n"), ValueError, "cannot name a job"),
        (lambda r: r.submit(ONE, abs, after="nobody"), ValueError, "It has no 'nobody'"),
        (lambda r: r.submit(ONE, abs, successors=101), ValueError, "at most 100"),
        (lambda r: r.map(ONE, abs), TypeError, "at least one iterable"),
        (lambda r: r.map(ONE, abs, [1], chunk_size=0), ValueError, "at least 1"),
        (lambda r: r.run(ONE, " "), ValueError, "empty"),
        (lambda r: r.run(ONE, abs), TypeError, "a shell line"),
        (lambda r: r["nobody"], KeyError, "There is no job 'nobody'"),
        (lambda r: Registry(sys.executable).submit(ONE, abs), WorkersError, "cannot be used.*Not a directory"),
        (lambda r: Registry("jobs", via="testhost").submit(ONE, abs), ValueError, "LocalManager cannot write"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(registry, attempt, kind, text):
    with pytest.raises(kind, match=text):
        attempt(registry)
    assert not list(registry)


@pytest.mark.slow
def test_cancelling_ends_a_job_that_is_still_in_its_setup(registry):
    job = registry.submit(LocalManager(setup="sh -c 'echo waiting in $$; exec sleep 60'"), abs, -1)
    pid = int(printed(job, "waiting")[-1])
    assert job.cancel() and not alive(pid)


@pytest.mark.slow
def test_a_relative_cwd_means_the_same_when_resubmitted_from_elsewhere(registry, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    job = registry.submit(LocalManager(cwd="run"), os.getcwd)
    assert job.result(PATIENCE) == str(tmp_path / "run")
    for elsewhere in tmp_path / "run", tmp_path.parent:
        monkeypatch.chdir(elsewhere)
        assert job.resubmit(items=[0]).result(PATIENCE) == str(tmp_path / "run")


@pytest.mark.slow
def test_max_calls_gives_an_element_a_fresh_process(registry):
    job = registry.map(LocalManager(1, max_calls=2), lambda _: os.getpid(), range(5), chunk_size=5)
    pids = job.result(PATIENCE)
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [2, 2, 1]
