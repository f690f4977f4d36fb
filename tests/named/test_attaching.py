"""A cluster that outlives its scripts."""

import signal
import textwrap

import pytest

from tests.fixtures.named import PRELUDE, START
from tests.integrations.test_jupyter import Notebook
from tests.support import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_same_script_joins_the_same_workers_and_the_running_map(desk, how):
    source = """
        import dataclasses

        @dataclasses.dataclass
        class Point:
            value: int

        print([worker_info(worker).pid for worker in group])
        assert pmap(lambda x: Point(gated(x)), range(12), name="map") == [Point(x * x) for x in range(12)]
    """
    first = desk.begin(source)
    runners = first.stdout.readline()
    desk.await_runs(4)
    first.send_signal(how)
    assert first.wait(30) and (how == signal.SIGKILL or "the same call joins it again" in first.stderr.read())
    second = desk.begin(source)
    assert second.stdout.readline() == runners
    desk.open()
    assert not desk.finish(second).stderr
    assert desk.work(source).stdout == runners
    assert [desk.runs(x) for x in range(12)] == [1] * 12


@pytest.mark.slow
def test_a_restarted_kernel_joins_them_too(desk, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(desk.state))
    pids, work = "[worker_info(worker).pid for worker in group]", "pmap(gated, range(9), name='map')"
    notebook = Notebook(desk.folder)
    try:
        runners = notebook.value(PRELUDE + START + pids)
        notebook.start(work)
        desk.await_runs(4)
        notebook.kernel.restart_kernel()
        notebook.client.wait_for_ready(60)
        for _ in range(2):  # a cell may also run twice
            assert notebook.value(PRELUDE + START + pids) == runners
        desk.open()
        assert notebook.value(work) == [x * x for x in range(9)]
        assert notebook.printed(notebook.run("remote_call_fetch(print, 2, 'once')")) == "[worker 2] once\n"
    finally:
        notebook.close()
    assert [desk.runs(x) for x in range(9)] == [1] * 9


@pytest.mark.slow
def test_a_map_runs_to_its_end_with_no_client(desk):
    (desk.folder / "late.py").write_text("def double(x): return 2 * x")
    source = """
        attach("scan")
        add_workers(LocalManager(2, replace=True), name="cpu")
        everywhere(lambda: globals().update(offset=100))

        def troubled(x):
            run = note(x)
            hold("gate")
            if run == 1 and x == 0:
                raise ValueError
            if run == 1 and x == 1:
                time.sleep(600)
            if run == 1 and x == 2:
                save_checkpoint("half")
                os.kill(os.getppid(), 9)
                time.sleep(600)
            import late
            return late.double(x) + offset, load_checkpoint()

        print(pmap(troubled, range(6), name="map", retries=1, timeout=8, batch_size=1))
    """
    first = desk.start(source)
    desk.await_runs(0, 1)
    desk.kill_client(first)
    (desk.folder / "late.py").unlink()
    desk.open()
    desk.wait_for(maps=[["map", 6, 6]], workers=2)
    expected = [(2 * x + 100, "half" if x == 2 else None) for x in range(6)]
    assert desk.run("print(attach('scan').saved['map'].result())").stdout == f"{expected}\n"
    assert [desk.runs(x) for x in range(6)] == [2, 2, 2, 1, 1, 1]


@pytest.mark.slow
def test_what_needs_a_client_waits_for_one(desk):
    source = """
        def work(x):
            note(x)
            hold("gate")
            return 1 / x if x < 2 else remote_call_fetch(os.getpid, 1) if x == 2 else x

        results = pmap(work, range(6), name="map", batch_size=1, on_error=lambda error: error.item - 1)
        assert results == [-1, 1, os.getpid(), 3, 4, 5], results
    """
    first = desk.begin(source)
    desk.await_runs(0, 1)
    desk.kill_client(first)
    desk.open()
    desk.wait_for(maps=[["map", 4, 6]])
    desk.work(source)
    assert [desk.runs(x) for x in range(6)] == [1] * 6


def test_a_failed_item_fails_the_map_each_time_until_it_gets_retries(desk):
    source = """
        def work(x):
            if note(x) == 1 and x == 3:
                raise KeyError("bad")
            return x

        for _ in range(2):
            error = error_of(pmap, work, range(6), name="map")
            assert (type(error), error.item, error.inputs) == (KeyError, 3, (3,))
        assert pmap(work, range(6), name="map", retries=1) == list(range(6))
    """
    desk.work(source)
    assert [desk.runs(x) for x in range(6)] == [1, 1, 1, 2, 1, 1]


@pytest.mark.slow
def test_each_of_two_clients_has_its_own_state_output_and_calls(desk):
    source = """
        me = sys.argv[1]
        note(me), hold("gate")
        for _ in range(10):
            got = pmap(lambda _: (sys.argv[1], remote_call_fetch(os.getpid, 1)), range(3))
            assert got == [(me, os.getpid())] * 3, got
        remote_call_fetch(print, 2, "from", me)
        assert list(group) == [2, 3]
    """
    clients = {name: desk.begin(source, name) for name in ("ann", "bob")}
    desk.await_runs(*clients)
    desk.open()
    for name, client in clients.items():
        assert desk.finish(client).stdout == f"[worker 2] from {name}\n"


@pytest.mark.slow
def test_saving_waits_for_the_futures_that_a_kept_value_needs(desk):
    desk.work("""
        cluster.saved["value"] = remote_keep(abs, 2, remote_call(lambda: time.sleep(0.5) or -7, 2))
        cluster.saved["failed"] = remote_keep(abs, 2, remote_call(lambda: time.sleep(0.5) or 1 / 0, 2))
    """)
    desk.work("""
        assert cluster.saved["value"].get() == 7
        assert type(error_of(cluster.saved["failed"].get)) is ZeroDivisionError
    """)


def test_a_call_that_a_worker_held_back_has_its_scripts_state(desk):
    desk.work("""
        seen, gate = RemoteChannel(), RemoteChannel()
        os.environ["STAGE"] = "first"
        remote_call_fetch(lambda: remote_do(lambda _: seen.put(os.getenv("STAGE")), 3, remote_call(gate.take, 1)), 2)
        os.environ["STAGE"] = "second"
        assert [remote_call_fetch(os.getenv, worker, "STAGE") for worker in group] == ["second"] * 2
        gate.put(None)
        assert seen.take(20) == "first"
    """)


@pytest.mark.slow
def test_only_what_is_saved_outlives_its_client(desk):
    first = desk.begin(
        """
        def stoppable():
            try:
                note("unsaved"), hold("never")
            except KeyboardInterrupt:
                note("stopped")

        cluster.saved["kept"] = remote_keep(list, 2, "ab")
        cluster.saved["done"] = done = remote_call(abs, 2, -1)
        done.result()
        cluster.saved["failed"] = failed = remote_call(divmod, 2, 1, 0)
        cluster.saved["shared"], cluster.saved["channel"] = share({"a": 1}), RemoteChannel()
        cluster.saved["channel"].put("word")
        cluster.saved["future"] = remote_call(gated, 2, 7)
        futures = [remote_call(stoppable, 3), remote_call(note, 3, "queued")]
        hold("never")
        """,
    )
    desk.await_runs(7, "unsaved")
    first.kill()
    desk.await_runs("stopped")
    source = """
        saved = cluster.saved
        assert sorted(saved) == ["channel", "done", "failed", "future", "kept", "shared"]
        future = saved["future"]
        assert not future.done()
        pathlib.Path("gate").touch()
        assert (future.result(), saved["done"].result(), saved["channel"].take()) == (49, 1, "word")
        assert isinstance(saved["failed"].exception(), ZeroDivisionError)
        kept, shared = saved["kept"], saved["shared"]
        assert remote_call_fetch(lambda: (kept.get(), shared.get()), 3) == (["a", "b"], {"a": 1})
        del saved["future"]
        assert pmap(abs, range(999), name="map") == saved.pop("map").result() and saved.pop("map", 0) == 0
        assert isinstance(error_of(saved.__getitem__, "future"), KeyError)
        assert "such as share(value)" in str(error_of(saved.__setitem__, "plain", 5))
    """
    desk.work(source)
    assert (desk.runs(7), desk.runs("queued")) == (1, 0)


@pytest.mark.slow
def test_deleting_a_map_stops_it_and_frees_its_name_and_results(desk):
    first = desk.begin("print(error_of(pmap, gated, range(99), name='map'))")
    desk.await_runs(4)
    desk.work("del cluster.saved['map']; assert pmap(abs, [-1], name='map') == [1]; del cluster.saved['map']")
    assert "was deleted" in desk.finish(first).stdout
    assert not list((desk.home / "results").iterdir()) and not desk.runs(98)


@pytest.mark.slow
def test_what_does_not_fit_a_named_cluster_is_refused(desk):
    source = """
        from managers import ExternalManager
        assert pmap(abs, [-1, 2], name="map") == [1, 2]
        assert pmap(str, [-1, 2], name="map") == ["-1", "2"]
        job = remote_map(gated, [98], name="map")
        assert "still running gated" in str(error_of(pmap, abs, [-1, 2], name="map")) and job.cancel()
        assert "no journal=" in str(error_of(pmap, abs, [1], name="other", journal="folder"))
        assert "printable" in str(error_of(pmap, abs, [1], name=""))
        assert "LocalManager(2), not by LocalManager(3)" in str(error_of(add_workers, 3, name="cpu"))
        refusal = str(error_of(add_workers, LocalManager(2, cpus=1, env={"TOKEN": "hidden"}), name="cpu"))
        assert "other options. These differ: cpus, env." in refusal and "hidden" not in refusal
        assert "named cluster cannot use it" in str(error_of(add_workers, ExternalManager()))
        assert "only a script" in str(error_of(remote_call_fetch, attach, 2, "scan")).lower()
        assert worker_ids() == [2, 3] and pmap(abs, [], name="empty") == []
        group.close()
        assert list(add_workers(1, name="cpu")) == [4]
    """
    desk.work(source)


@pytest.mark.parametrize("opening", ["attach('scan')", "Cluster()"])
def test_an_assignment_does_not_replace_a_map(desk, opening):
    source = f"""
        with {opening} as cluster:
            add_workers(1), pmap(abs, [-1], name="map")
            (done := remote_call(abs, ANY, -2)).result()
            for value in (share(2), done, remote_call(hold, ANY, "never")):
                assert "would delete its results" in str(error_of(cluster.saved.update, map=value))
            assert cluster.saved.pop("map").result() == [1]
            cluster.saved["map"] = done
    """
    desk.run(source)


@pytest.mark.slow
def test_warm_workers_follow_an_edited_module_and_running_work_keeps_its_own(desk):
    (desk.folder / "model.py").write_text("from settings import SCALE\ndef scaled(x): return SCALE * x")
    (settings := desk.folder / "settings.py").write_text("SCALE = 2")
    call = "import model; print(remote_call_fetch(model.scaled, 2, 1))"
    assert desk.work(call).stdout == "2\n"
    settings.write_text("SCALE = 30")
    assert desk.work(call).stdout == "30\n"
    named = "import model; print(pmap(lambda x: model.scaled(gated(x)), [4], name='map'))"
    first = desk.begin(named)
    desk.await_runs(4)
    first.kill()
    settings.write_text("SCALE = 400")
    assert desk.work("import model; print(remote_call_fetch(model.scaled, add_workers(1), 1))").stdout == "400\n"
    desk.open()
    assert desk.work("print(cluster.saved['map'].result())").stdout == "[480]\n"
    joined = desk.work(named)
    assert joined.stdout == "[6400]\n" and "SCALE changed" in joined.stderr
    assert desk.work(call).stdout == "400\n"


@pytest.mark.slow
def test_a_reload_and_a_mended_module_reach_the_workers(desk):
    source = """
        import importlib
        def write(name, text):
            pathlib.Path(name).write_text(text)
            importlib.invalidate_caches()

        write("model.py", "def f(): return 1")
        import model
        assert remote_call_fetch(model.f, 2) == 1
        write("model.py", "def f(): return 22")
        importlib.reload(model)
        assert remote_call_fetch(model.f, 2) == 22
        write("broken.py", "1 / 0")
        assert isinstance(error_of(remote_call_fetch, lambda: __import__("broken").x, 2), ZeroDivisionError)
        write("broken.py", "x = 333")
        assert remote_call_fetch(lambda: __import__("broken").x, 2) == 333
    """
    desk.work(source)


@pytest.mark.slow
def test_each_script_has_its_own_arguments_folder_and_variables(desk):
    (desk.folder / "config.py").write_text("import sys\nSIZE = sys.argv[1]")
    source = """
        import config
        print(remote_call_fetch(lambda: (config.SIZE, os.getcwd() == sys.argv[2], os.environ["SEED"]), 2))
    """
    first = desk.work(source, "small", desk.folder, env={"SEED": "1"})
    assert (first.stdout, first.stderr) == ("('small', True, '1')\n", "")
    (other := desk.folder / "other").mkdir()
    second = desk.run(f"os.chdir({str(other)!r})" + START + textwrap.dedent(source), "large", other, env={"SEED": "2"})
    assert (second.stdout, second.stderr) == ("('large', True, '2')\n", "")


@pytest.mark.slow
def test_workers_go_when_the_lease_ends_and_results_stay(desk):
    first = desk.start("attach('scan', lease=1); add_workers(1); pmap(gated, [4], name='map')")
    desk.await_runs(4)
    desk.kill_client(first)
    idle_since = desk.claim["pulse"]
    wait_until(lambda: desk.claim["pulse"] > idle_since + 2)
    assert desk.claim["state"] == "serving"  # named work keeps it
    desk.open()
    wait_until(lambda: not desk.processes())
    assert "which is its lease" in desk.log
    assert desk.command("clusters").split()[-2:] == ["map", "1/1"]
    desk.run("attach('scan'); assert pmap(gated, [4], name='map') == [16] and not worker_ids()")
    assert desk.runs(4) == 1


@pytest.mark.slow
def test_close_ends_it_for_all_and_a_block_only_detaches(desk):
    other = desk.begin("note('here'); print(error_of(pmap, gated, [4], name='map'))")
    desk.await_runs("here", 4)
    source = """
        with attach("scan") as cluster:
            assert worker_ids() == [2, 3]
        assert worker_ids() == [] and "detached" in str(error_of(cluster.worker_ids))
        with attach("scan") as again:
            assert worker_ids() == [2, 3]
        again.close()
    """
    desk.run(source)
    assert "closed" in (told := desk.finish(other).stdout) or "is lost" in told
    wait_until(lambda: not desk.processes())
    desk.open()
    desk.work("assert list(group) == [4, 5] and pmap(gated, [4], name='map') == [16]")


@pytest.mark.slow
def test_the_command_line_lists_watches_and_stops_it(desk):
    assert desk.command("clusters").startswith("You have no named clusters here.")
    assert "There is no cluster 'scan'" in desk.command("stop", "scan", code=1)
    desk.begin("pmap(gated, range(9), name='map', batch_size=1)")
    desk.wait_for(maps=[["map", 4, 9]])
    assert '"workers": 2' in desk.command("clusters", "--json") and desk.claim["secret"] not in desk.command("clusters")
    assert "4/9" in desk.command("top", "scan", "--once")
    assert "hold" in desk.command("stacks", "scan")
    assert desk.claim["clients"] == 1
    desk.command("stop", "scan", "--remove")
    assert not desk.home.exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_names_work_in_an_ordinary_cluster_and_leave_no_file(desk, ending):
    (temporary := desk.folder / "tmp").mkdir()
    source = f"""
        with Cluster() as cluster:
            assert add_workers(2, name="cpu") == add_workers(2, name="cpu") == [2, 3]
            for _ in range(2):
                assert pmap(gated, range(4), name="map") == [0, 1, 4, 9]
            cluster.saved["value"] = share(5)
            assert cluster.saved["value"].get() == 5 and cluster.saved["map"].result() == [0, 1, 4, 9]
            print(len(os.listdir("tmp")))
            {ending}
    """
    assert desk.start(source, env={"TMPDIR": str(temporary)}).communicate(timeout=60)[0] == "1\n"
    wait_until(lambda: not list(temporary.iterdir()))
    assert [desk.runs(x) for x in range(4)] == [1] * 4


@pytest.mark.slow
def test_a_map_that_goes_on_with_other_code_says_so(desk):
    (helper := desk.folder / "helper.py").write_text("def word(): return 'old'")
    source = "import helper; print(pmap(lambda x: (gated(x), helper.word())[1], range(3, 5), name='map', batch_size=1))"
    desk.begin(source)
    desk.wait_for(maps=[["map", 1, 2]])
    desk.command("stop", "scan")
    helper.write_text("def word(): return 'newer'")
    desk.open()
    assert "Call the pmap that made it" in desk.work("print(cluster.saved['map'].exception())").stdout
    again = desk.work(source)
    assert again.stdout == "['newer', 'newer']\n" and "1 of 2 results is out of date, as helper.word" in again.stderr


@pytest.mark.slow
def test_work_that_waits_for_a_script_is_explained_and_does_not_hold_the_lease(desk):
    source = """
        attach("scan", lease=1), add_workers(1)
        pmap(lambda x: (gated(x), 1 / (x - 4), remote_call_fetch(abs, 1, x)), [4, 5], name="map", on_error=repr)
    """
    first = desk.start(source)
    desk.await_runs(4)
    desk.kill_client(first)
    desk.open()
    wait_until(lambda: not desk.processes())
    assert "which is its lease" in desk.log and desk.runs(5)
    second = desk.begin("pmap(lambda x: (note('other'), hold('later'), 1 / x), [0], name='other', on_error=repr)")
    desk.await_runs("other")
    desk.kill_client(second)
    desk.open("later")
    assert "wait for on_error" in desk.begin("cluster.saved['other'].result()").stderr.readline()


@pytest.mark.slow
def test_blocks_nest_and_a_script_that_runs_again_sets_new_workers_up_once(desk):
    source = """
        everywhere(os.system, "printf . >> runs-set-up")
        with Cluster():
            with attach("scan"):
                assert worker_ids() == [2, 3]
            assert worker_ids() == []
    """
    desk.work(source)
    desk.work(source + "    group.scale(3).wait(3)")
    assert desk.runs("set-up") == 5


@pytest.mark.slow
def test_a_small_call_that_is_waited_for_overtakes_no_earlier_one(desk):
    desk.work("""
        for number, size in enumerate([0, 8 << 20] * 10):
            remote_do(lambda _: note("earlier"), 2, bytes(size))
            assert remote_call_fetch(os.path.getsize, 2, "runs-earlier") == number + 1
    """)
