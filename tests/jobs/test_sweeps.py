"""A map's inputs, its table, its limits for each item, and the advice that it gives."""

import csv
import ctypes
import io
import json
import os
import pickle
import shutil
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from managers import LocalManager
from tests.cli.support import workers
from tests.jobs.support import PATIENCE, until_file
from tests.support import run_script
from workers import CallTimeout, Registry, Requeue, item_seed

ONE = LocalManager(1)


def attempts(name):
    with open(name, "a") as file:
        file.write("x")
        return file.tell()


@pytest.mark.slow
def test_inputs_stand_beside_results_and_in_the_error(registry):
    def summarize(path, time, *rest):
        return len(path) / time

    job = registry.map(ONE, summarize, ["a.csv", "data/s07.csv"], [5, 0], "xy")
    with pytest.raises(ZeroDivisionError) as raised:
        job.result("2m")
    assert (raised.value.item, raised.value.inputs) == (1, ("data/s07.csv", 0, "y"))
    assert raised.value.__notes__ == ["This was item 1 of the map. The call was summarize('data/s07.csv', 0, 'y')"]
    assert job.inputs() == [("a.csv", 5, "x"), ("data/s07.csv", 0, "y")]
    done, failed = job.table()
    assert done.pop("time") > 0 and done.pop("memory") > 1 << 20
    assert done == {"path": "a.csv", "arg_time": 5, "arg3": "x", "state": "done", "result": 1, "error": None, "code": 1}
    assert (failed["result"], failed["error"]) == (None, "ZeroDivisionError: division by zero")
    assert "summarize('a.csv', 5, 'x')" in workers("jobs", registry.folder, "list", job.name).stdout


def test_the_tables_of_other_jobs(registry, tmp_path):
    assert registry.map(ONE, abs, []).table() == []
    [row] = registry.submit(ONE, round, 1.25, ndigits=1).table()
    assert (row["number"], row["ndigits"]) == (1.25, 1)
    assert registry.run(ONE, "true").table()[0]["command"] == "true"
    old = Registry(shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "sample"))
    assert old["map"].inputs() == [(1,), (0,), (2,)]
    assert [row["result"] for row in old["map"].table()] == [1.0, None, 0.5]
    assert all(len(job.table()) == len(job.inputs()) for job in old.values())


@pytest.mark.slow
def test_inputs_that_cannot_be_loaded_hide_neither_the_error_nor_the_list(registry, tmp_path):
    (tmp_path / "shapes.py").write_text("class Box: pass")
    submit = f"""
        import managers, shapes, workers
        class Own:
            def method(self): pass
        registry = workers.Registry({str(registry.folder)!r})
        for name, item in [("module", shapes.Box()), ("script", Own())]:
            registry.map(managers.LocalManager(1), abs, [item], name=name).wait()
    """
    run_script(tmp_path, submit)
    assert "abs(<shapes.Box" in workers("jobs", registry.folder, "list", "module", cwd="/").stdout
    (tmp_path / "shapes.py").unlink()
    with pytest.raises(TypeError) as raised:
        registry["module"].result()
    assert (raised.value.item, raised.value.inputs) == (0, None)
    assert "cannot be loaded" in workers("jobs", registry.folder, "list", "module").stdout
    with pytest.raises(pickle.PicklingError, match="input of item 0"):
        registry["module"].inputs()
    spec = registry.folder / "jobs/script/job.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"python": "3.9"}))
    with pytest.raises(pickle.PicklingError, match=r"under Python 3\.9"):
        registry["script"].inputs()


@pytest.mark.slow
def test_results_as_csv_and_json(registry):
    texts = ["=1+1", " @x", "-2", "007", "1-2", "TRUE", 'a,"b"\nc', "é"]
    values = [*texts, -2, float("nan"), np.arange(2), {"loss": np.float32(0.5)}]
    registry.map(ONE, lambda item: item, values, name="echo", chunk_size=99)
    assert workers("jobs", registry.folder, "wait", "echo").stdout == "echo is done: 12 done\n"
    rows = list(csv.DictReader(io.StringIO(workers("jobs", registry.folder, "results", "echo").stdout)))
    assert ",".join(rows[0]) == "item,arg_item,state,result,error,time,memory,code,loss,result_loss"
    cells = [*(f"'{text}" for text in texts[:6]), *texts[6:], "-2", "nan", "[0, 1]", '{"loss": 0.5}']
    assert [row["result"] for row in rows] == [row["arg_item"] for row in rows] == cells
    rows = json.loads(workers("jobs", registry.folder, "results", "echo", "--json").stdout)
    assert [row["result"] for row in rows] == [*texts, -2, "nan", [0, 1], {"loss": 0.5}]


@pytest.mark.slow
def test_a_huge_number_is_shown_whole(registry):
    registry.map(ONE, lambda x: x * 10, [10**5000], name="huge").wait(PATIENCE)
    for words in (["results", "huge"], ["results", "huge", "--json"], ["debug", "huge"]):
        assert "1" + "0" * 5001 in workers("jobs", registry.folder, *words, input="continue\n").stdout


@pytest.mark.slow
def test_wait_remove_and_new_resources(registry, tmp_path):
    def command(*words, **options):
        return workers("jobs", registry.folder, *words, **options)

    job = registry.submit(LocalManager(1, env={"A": "a"}), lambda: until_file("go") + os.environ["A"] + os.environ["B"])
    assert "is still" in command("wait", job.name, "--timeout", "10ms", status=1).stderr
    assert "Cancel it first" in command("remove", job.name, status=1).stderr
    (tmp_path / "go").touch()
    assert "is failed: KeyError" in command("wait", job.name, status=1).stdout
    assert "needs a unit" in command("wait", job.name, "--timeout", "soon", status=2).stderr
    assert "--code goes with resubmit" in command("wait", job.name, "--code", "current", status=2).stderr
    assert "has no option 'memory'" in command("resubmit", job.name, "-o", "memory=1G", status=1).stderr
    assert "on a scheduler or locally" in command("resubmit", job.name, "--on", "external", status=1).stderr
    command("resubmit", job.name, "-o", "env=B=$b", "-o", "n=1", cwd="/")
    assert job.result(PATIENCE) == "a$b"
    assert command("remove", job.name).stdout == f"Removed {job.name}.\n" and not registry


def hang(how):
    attempts(how)
    if how == "waits":
        threading.Event().wait()
    elif how == "holds the GIL":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        ctypes.PyDLL(None).sleep(1000)
    return how


@pytest.mark.slow
def test_a_hung_item_times_out_and_the_rest_of_its_chunk_goes_on(registry, tmp_path):
    items = ["waits", "first", "holds the GIL", "last"]
    job = registry.map(ONE, hang, items, chunk_size=4, timeout="1s", retries=1)
    with pytest.raises(CallTimeout, match="timeout of 1 s") as raised:
        job.result(PATIENCE)
    assert raised.value.partial == {1: "first", 3: "last"} and "in hang" in str(raised.value.__cause__)
    assert [(tmp_path / name).read_text() for name in items] == ["xx", "x", "xx", "x"]
    assert [message.partition(":")[0] for message in job.errors().values()] == ["workers.errors.CallTimeout"] * 2
    assert "ignored the interrupt for 1 s, and was killed at" in job.logs(2) and "in hang" in job.logs(2)


@pytest.mark.slow
def test_a_retry_is_not_killed_for_the_timeout_of_the_attempt_before_it(registry):
    def second_try_is_in_time(name):
        time.sleep(1000 if attempts(name) == 1 else 1.5)
        return attempts(name)

    assert registry.map(ONE, second_try_is_in_time, ["tries"], timeout="3s", retries=1).result(PATIENCE) == [3]


@pytest.mark.slow
def test_retries_get_fresh_arguments_and_are_counted_across_requeues(registry, tmp_path):
    def flaky(names, good):
        if (attempt := attempts(names.pop())) == 2:
            raise Requeue
        return attempt if attempt >= good else 1 / 0

    job = registry.map(ONE, flaky, [["a"], ["b"]], [4, 5], chunk_size=2, retries=2)
    job.wait(timedelta(seconds=PATIENCE))
    assert job.results() == {0: 4} and list(job.errors()) == [1] and (tmp_path / "b").read_text() == "xxxx"


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": "5"}, {"timeout": []}, {"retries": -1}, {"retries": 0.5}, {"seed": "1"}]
)
def test_a_bad_option_submits_nothing(registry, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        registry.map(ONE, abs, [1], **options)
    assert not registry


@pytest.mark.slow
def test_a_seed_sequence_is_a_seed(registry):
    seeds = [np.random.SeedSequence(1), np.random.SeedSequence(1), *np.random.SeedSequence(1).spawn(1)]
    jobs = [registry.map(ONE, lambda _: item_seed(), [0], seed=seed) for seed in seeds]
    first, same, child = (job.result(PATIENCE) for job in jobs)
    assert first == same != child


@pytest.mark.slow
def test_advice_is_given_once_and_only_where_it_applies(registry, tmp_path):
    source = f"""
        import sys
        from managers import LocalManager
        from workers import Registry
        registry = Registry({str(registry.folder)!r})
        registry.run(LocalManager(), "true").wait()
        registry.map(LocalManager(1), abs, range(10), name="chunks").wait()
        print("so far nothing", file=sys.stderr, flush=True)
        for _ in range(2):
            registry.run(LocalManager(3), "true").wait()
            registry.map(LocalManager(2), abs, range(10), chunk_size=1, name="tiny").result()
        registry.map(LocalManager(1), abs, ["x"], name="limits").wait()
        registry.map(LocalManager(1), abs, ["x"], name="limits", retries=1)
    """
    nothing, count, tiny, limits = run_script(tmp_path, source).stderr.splitlines()
    assert nothing == "so far nothing" and "the 3 in LocalManager(3) is not used" in count
    assert "chunk_size=5" in tiny and "keeps timeout=None and retries=0" in limits
