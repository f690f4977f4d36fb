"""One interface for a `remote_map`, a named map and a detached map; and maps that are given new work while they run."""

import csv
import io
import json

import pytest

from tests.fixtures.far import write_files

STARTS = {
    "plain": "add_workers(2); start = remote_map",
    "journal": "add_workers(2); start = functools.partial(remote_map, journal='journal')",
    "named": "attach('scan'); add_workers(2, name='cpu'); start = functools.partial(remote_map, name='map')",
    "job": "start = functools.partial(Registry('runs').map, LocalManager(2), name='map', chunk_size=1)",
}
HEAD = """
    import asyncio, concurrent.futures, dataclasses, functools
    {}
    def until(condition):
        while not condition():
            time.sleep(0.02)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", STARTS)
def test_a_job_shows_its_items_and_goes_on_after_a_cancel(desk, kind):
    source = """
    @dataclasses.dataclass
    class Fit:
        loss: float
        size: int

    def fit(case):
        print("fitting", case["size"])
        gated(case["size"])
        return Fit(1 / case["size"], case["size"]) if not os.path.exists("mended") else Fit(0, case["size"])

    job = start(fit, [{"size": size} for size in (1, 0, 2, 4)])
    until(lambda: job.counts() == {"running": 1, "done": 2, "failed": 1} and os.path.exists("runs-4"))
    assert job.state == "running" and not job.done() and isinstance(error_of(job.result, 0.01), TimeoutError)
    assert job.results() == {0: Fit(1, 1), 2: Fit(0.5, 2)} and job.errors()[1].startswith("ZeroDivisionError")
    assert job.logs(2) == "fitting 2\\n" and job.search("fitting 1") == {0: ["fitting 1"]}
    assert isinstance(error_of(job.logs, 4), IndexError) and isinstance(error_of(job.resubmit, items=[3]), ValueError)
    row = job.table()[2]
    assert (row["size"], row["loss"], row["result_size"], row["state"]) == (2, 0.5, 2, "done") and row["time"] >= 0
    assert job.inputs()[3] == ({"size": 4},)

    assert job.cancel() and job.wait().counts == {"done": 2, "failed": 1, "cancelled": 1} and not job.cancel()
    error = error_of(job.result)
    assert (type(error), error.item, sorted(error.partial)) == (ZeroDivisionError, 1, [0, 2])
    pathlib.Path("gate").touch(), pathlib.Path("mended").touch()
    expected = [Fit(1, 1), Fit(0, 0), Fit(0.5, 2), Fit(0, 4)]
    assert job.resubmit().result() == expected and job.done() and job.exception() is None

    async def awaited():
        return await job
    assert asyncio.run(awaited()) == expected and concurrent.futures.wait([job]).done == {job}
    assert remote_call(len, ANY, job).result() == 4 and pmap(lambda one: one.size, job) == [1, 0, 2, 4]

    def fit(case):
        return "new"
    assert job.resubmit(items=[2], code="current").result() == [*expected[:2], "new", expected[3]]
    assert [row["code"] for row in job.table()] == [1, 1, 2, 1]
    """
    desk.run(HEAD.format(STARTS[kind]) + source)
    assert [desk.runs(size) for size in (1, 0, 2, 4)] == [1, 2, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", STARTS)
def test_the_table_of_a_map_of_commands_has_the_exit_codes(desk, kind):
    source = """
    from workers import Command
    job = start(Command("eval {}"), ["exit 0", "exit 3", "sleep 100"], timeout=3)
    job.wait()
    assert [row["exit_code"] for row in job.table()] == [0, 3, None]
    """
    desk.run(HEAD.format(STARTS[kind]) + source)


def test_a_remote_map_takes_its_items_and_values_as_they_are_and_waits_for_futures(desk):
    source = """
    RATE, items = 1, [[1], [2]]
    def scaled(item): return hold("gate") or item[0] * RATE
    first = remote_map(scaled, items, batch_size=1)
    second = remote_map(lambda x, y: x + y, first, [10, remote_call(abs, ANY, -20)])
    failing = remote_map(abs, remote_map(lambda x: 1 / x, [0]))
    RATE, items[1][0] = 100, 5
    assert second.state == "queued" and "futures" in second.reason
    pathlib.Path("gate").touch()
    assert second.result() == [11, 22] and isinstance(failing.exception(), ZeroDivisionError)
    assert remote_map(abs, []).result() == []
    assert "need journal= or name=" in str(error_of(remote_map, abs, [], stale="keep"))
    """
    desk.run(HEAD.format(STARTS["plain"]) + source)


@pytest.mark.slow
def test_quick_items_in_one_batch_each_have_their_own_log(desk):
    source = """
    job = start(lambda x: print(x) if x % 50 == 7 else None, range(300), batch_size=100)
    job.wait()
    assert job.search(".") == {x: [str(x)] for x in range(7, 300, 50)}
    assert start(lambda x: print(x) if x % 50 == 7 else None, range(300)[::-1]).wait().state == "done"
    """
    desk.run(HEAD.format(STARTS["journal"]) + source)
    assert desk.command("jobs", desk.folder / "journal", "logs", "<lambda>", "57") == "57\n"
    assert "<lambda>(57)" in desk.command("jobs", desk.folder / "journal", "list", "<lambda>")
    rows = list(csv.DictReader(io.StringIO(desk.command("jobs", desk.folder / "journal", "results", "<lambda>"))))
    assert [row["x"] for row in rows] == list(map(str, range(300)))
    assert "deleting its folder" in desk.command("jobs", desk.folder / "journal", "remove", "<lambda>", code=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["named", "job"])
def test_a_running_map_gets_a_longer_grid_and_then_new_code(desk, kind):
    source = """
    import model
    job = start(lambda x: (gated(x), model.word())[1], eval(sys.argv[1]))
    until(lambda: job.counts().get("done") == int(sys.argv[2]) and os.path.exists("runs-4"))
    print(job.results())
    """

    def run(*words):
        return desk.run(HEAD.format(STARTS[kind]) + source, *words, env={"PYTHONDONTWRITEBYTECODE": "1"})

    write_files(desk.folder, {"model.py": "def word(): return 'old'"})
    assert run("[0, 4]", "1").stdout == "{0: 'old'}\n"
    assert run("[4, 1, 0]", "2").stdout == "{1: 'old', 2: 'old'}\n"
    assert [desk.runs(x) for x in (0, 1, 4)] == [1, 1, 1]
    assert "is still running" in desk.run(HEAD.format(STARTS[kind]) + "    print(error_of(start, abs, [1]))").stdout
    write_files(desk.folder, {"model.py": "def word(): return 'mended'"})
    assert "2 of 3 results are out of date, as model.word changed" in run("[0, 1, 4]", "2").stderr
    desk.open()
    assert run("[0, 1, 4]", "3").stdout == "{0: 'mended', 1: 'mended', 2: 'mended'}\n"
    assert [desk.runs(x) for x in (0, 1)] == [2, 2]


@pytest.mark.slow
def test_a_running_map_that_reads_an_included_file_is_joined_while_its_worker_is_busy(desk):
    source = f"""
    def work(x):
        rate = open("rate.txt").read()
        note(x)
        x and hold({str(desk.folder / "gate")!r})
        return rate

    attach("scan")
    add_workers(LocalManager(1, cwd="far", include="rate.txt"), name="cpu")
    job = remote_map(work, range(2), name="map", batch_size=1)
    while not (job.results() and os.path.exists("far/runs-1")):
        time.sleep(0.02)
    print(job.results())
    """
    write_files(desk.folder, {"rate.txt": "3", "far/other": ""})
    assert [desk.run(source).stdout for _ in range(2)] == ["{0: '3'}\n"] * 2
    assert [(desk.folder / "far" / f"runs-{x}").read_text() for x in (0, 1)] == [".", "."]


@pytest.mark.slow
def test_a_detached_job_runs_again_when_one_that_it_reads_has_new_results(desk):
    source = """
    registry = Registry("runs")
    sizes = start(abs, eval(sys.argv[1]))
    total = lambda job: note("sum") and sum(job.result())
    print(registry.submit(LocalManager(1), total, sizes, name="sum", after=sizes).result())
    """
    printed = [desk.run(HEAD.format(STARTS["job"]) + source, grid).stdout for grid in ("[1]", "[1]", "[1, -2]")]
    assert printed == ["1\n", "1\n", "3\n"] and desk.runs("sum") == 2


@pytest.mark.slow
def test_stages_run_with_no_script_and_outlive_their_coordinator(desk):
    source = """
        def double(x): return note(f"double-{x}") and 2 * x
        squares = remote_map(gated, eval(sys.argv[1]), name="squares")
        doubles = remote_map(double, squares, name="doubles")
        offset = remote_call(abs, ANY, remote_call(gated, ANY, 10))
        cluster.saved["total"] = remote_call(lambda values, more: sum(values) + more, ANY, doubles, offset)
        cluster.saved["failed"] = remote_call(len, ANY, remote_map(lambda x: hold("gate") or 1 / x, [0], name="bad"))
    """
    desk.work(source, "[1, 4]")
    assert "doubles waiting" in desk.command("clusters") or desk.claim
    desk.kill_coordinator()
    desk.work("assert sorted(cluster.saved) == ['bad', 'doubles', 'failed', 'squares', 'total']")
    desk.open()
    desk.await_runs("double-1", "double-16")
    check = "print(cluster.saved['total'].result(), type(cluster.saved['failed'].exception()).__name__)"
    assert desk.work(check).stdout == "134 ZeroDivisionError\n"
    (desk.folder / "gate").unlink()
    desk.work(source, "[1, 4, 5]")
    desk.open()
    assert desk.work(check).stdout == "184 ZeroDivisionError\n"
    assert [desk.runs(f"double-{x}") for x in (1, 16, 25)] == [1, 1, 1]
    assert desk.work("print(cluster.saved['doubles'].inputs())").stdout == "[(1,), (16,), (25,)]\n"


@pytest.mark.slow
def test_a_stage_fails_when_what_it_waits_for_is_deleted(desk):
    source = """
        cluster.saved["total"] = total = remote_call(sum, ANY, job := remote_map(gated, [4], name="map"))
        del cluster.saved["map"]
        assert "waited for 'map', which was deleted" in str(total.exception())
    """
    desk.work(source)


@pytest.mark.slow
def test_the_command_line_shows_every_named_map(desk):
    desk.work(
        "[remote_map(lambda x: print('on', x) or 1 / x, [1, number], name=f'm{number}').wait() for number in range(5)]"
    )
    desk.command("stop", "scan")
    assert "m0 1/2 (1 failed), m1 2/2, m2 2/2, m3 2/2, m4 2/2" in desk.command("clusters")
    assert json.loads(desk.command("clusters", "--json"))["clusters"][0]["maps"][0]["failed"] == 1
    errors = desk.command("jobs", "--cluster", "scan", "errors")
    assert "m0 1: ZeroDivisionError" in errors and "<lambda>(0)" in errors
    rows = json.loads(desk.command("jobs", "--cluster", "scan", "results", "m4", "--json"))
    assert [(row["x"], row["result"]) for row in rows] == [(1, 1.0), (4, 0.25)] and desk.claim["state"] != "serving"
    assert desk.command("jobs", "--cluster", "scan", "logs", "m2", "1") == "on 2\n"
    assert "There is no cluster 'other'" in desk.command("jobs", "--cluster", "other", code=1)


@pytest.mark.slow
def test_a_finished_future_is_held_once_however_many_calls_get_it(desk):
    source = """
        import psutil
        add_workers(1)
        (data := remote_call(os.urandom, ANY, 5 << 20)).result()
        remote_call(hold, ANY, "gate")
        before = psutil.Process().memory_info().rss
        calls = [remote_call(len, ANY, data) for _ in range(200)]
        assert psutil.Process().memory_info().rss - before < 50 << 20
        pathlib.Path("gate").touch()
        assert {call.result() for call in calls} == {5 << 20}
    """
    desk.run(source)


@pytest.mark.slow
def test_a_journal_keeps_the_class_of_its_items_once_and_an_odd_item_costs_no_other(desk):
    source = """
    @dataclasses.dataclass
    class Case:
        size: object

    def work(case):
        return 1

    cases = list(map(Case, range(500)))
    assert start(work, cases, batch_size=250).result() == [1] * 500
    assert sum(one.stat().st_size for one in pathlib.Path("journal").rglob("*")) < 200_000
    start(work, [*cases, Case([0] * 9000), Case(-1)]).result()
    """
    desk.run(HEAD.format(STARTS["journal"]) + source)
    *same, large, last = json.loads(desk.command("jobs", desk.folder / "journal", "results", "work", "--json"))
    assert [row["size"] for row in (*same, last)] == [*range(500), -1] and "Case(size=[0, 0" in str(large)
