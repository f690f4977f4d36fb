"""What counts as an item's input, and which items are the same."""

import os
import sys

import numpy as np
import pandas as pd
import pytest

from tests.fixtures.far import write_files
from tests.support import require
from workers.store.keys import digest_of

ATTEMPT = """
    add_workers(1)
    def attempt(f, items=(0,), **options):
        for counter in pathlib.Path().glob("runs-*"):
            counter.unlink()
        got = pmap(f, items, journal="journal", **options)
        return got, len(list(pathlib.Path().glob("runs-*")))

    def write(name, text):
        pathlib.Path(name).parent.mkdir(exist_ok=True)
        pathlib.Path(name).write_text(text)
"""


def test_files_count_however_an_item_comes_by_them(desk):
    source = """
    import ctypes, glob, sqlite3, subprocess
    libc, NAMED = ctypes.CDLL(None), "data/named.txt"

    def unseen(name):
        descriptor = ctypes.CDLL(None).open(name.encode(), 0)
        with open(descriptor) as file:
            return file.read()
    del libc

    def by_argument(case): return note(0) and unseen(case["deck"])
    def by_value(_): return note(0) and unseen(NAMED)
    def declared(x): return note(0) and (uses_file(f"data/{x}.txt"), unseen(f"data/{x}.txt"))[1]
    def by_command(x): return note(0) and subprocess.check_output(f"cat data/c{x}.txt", shell=True, text=True)
    def by_pattern(_): return note(0) and str(len(glob.glob("data/*.csv")) + 1)
    def by_path_pattern(_): return note(0) and str(len(list(pathlib.Path("data").glob("*.tsv"))) + 1)
    def by_listing(_): return note(0) and str(len(os.listdir("listed")))
    def if_there(x):
        note(0)
        try:
            return open(f"data/override{x}").read()
        except FileNotFoundError:
            return "1"

    write("listed/a", "")
    for f, item, name, is_there in [
        (by_argument, {"deck": "data/deck"}, "data/deck", True), (by_value, 0, NAMED, True),
        (declared, 0, "data/0.txt", True), (by_command, 0, "data/c0.txt", True), (by_pattern, 0, "data/new.csv", False),
        (by_path_pattern, 0, "data/new.tsv", False), (by_listing, 0, "listed/b", False),
        (if_there, 0, "data/override0", False),
    ]:
        is_there and write(name, "1")
        assert attempt(f, [item]) == (["1"], 1), f
        write(f"data/{f.__name__}.other", "")
        assert attempt(f, [item]) == (["1"], 0), f
        write(name, "2")
        assert attempt(f, [item]) == (["2"], 1), f
    """
    desk.run(ATTEMPT + source)


ELSEWHERE = {
    "a nested call": "return remote_call_fetch(load, 3, x)",
    "a nested call that fails": "return 1 + len(str(remote_call(fail, 3, x).exception()))",
    "a nested map": "return pmap(load, [x], pool=[3])[0]",
    "a nested call with a warm cache": "return remote_call_fetch(cached, 3, x)",
    "a call that a nested call makes": "return remote_call_fetch(lambda: pmap(load, [x], pool=[4])[0], 3)",
    "a nested call of a library's function": "return int(remote_call_fetch(Path(f'{x}.txt').read_text, 3))",
    "a call to id 1": "return remote_call_fetch(load, 1, x)",
    "a call to id 1 that fails": "return 1 + len(str(remote_call(fail, 1, x).exception()))",
    "a thread of a call to id 1": "return remote_call_fetch(in_thread, 1, x)",
    "a map that a call to id 1 makes": "return remote_call_fetch(lambda: pmap(load, [x], pool=[3])[0], 1)",
    "the maker of a kept value": "return remote_keep(load, 3, x).get()",
    "the maker of a kept value, inline": "return remote_keep(load, 2, x).get()",
    "the maker of a kept value, at id 1": "return remote_keep(load, 1, x).get()",
    "a library's maker of a kept value": "return int(remote_keep(Path(f'{x}.txt').read_text, 3).get())",
    "the maker of a value used at home": "return remote_call_fetch(lambda h: h.get(), 3, remote_keep(load, 3, x))",
    "the maker of a handle that a call returns": "return remote_call_fetch(remote_keep, 3, load, 4, x).get()",
    "a forked child": "return in_child(x)",
    "the run before a checkpoint": "return load_checkpoint() or resumed(x)",
}
SELDOM = ("library", "id 1 that", "a thread", "a map that", "inline", "at id 1", "at home", "a call returns")


@pytest.mark.parametrize(
    "place", [pytest.param(one, marks=[pytest.mark.slow] * any(word in one for word in SELDOM)) for one in ELSEWHERE]
)
def test_files_count_wherever_they_are_read_for_an_item(desk, place):
    source = f"""
    import concurrent.futures, functools, multiprocessing
    from pathlib import Path
    add_workers(2)

    def load(x): return int(open(f"{{x}}.txt").read())
    def fail(x): raise ValueError("!" * (load(x) - 1))
    cached = functools.cache(lambda x: load(x))

    def in_child(x):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(load, [x])

    def in_thread(x):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(load, x).result()

    def resumed(x):
        save_checkpoint(load(x))
        raise Requeue

    def work(x):
        note(x)
        {ELSEWHERE[place]}

    write("0.txt", "1"), write("1.txt", "1")
    if "cache" in {place!r}:
        remote_call_fetch(cached, 3, 1)
    assert attempt(work, [0, 1], pool=[2]) == ([1, 1], 2)
    assert attempt(work, [0, 1], pool=[2]) == ([1, 1], 0)
    write("1.txt", "2")
    results, ran = attempt(work, [0, 1], pool=[2])
    assert results == [1, 2] and (ran == 1 or "cache" in {place!r})
    """
    desk.run(ATTEMPT + source)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["remote_call_fetch(check, 3, x)", "remote_keep(check, 3, x).get()"])
def test_a_result_is_not_reused_if_a_crash_hides_what_was_read(desk, call):
    source = f"""
    add_workers(1)
    def check(x): return open(f"{{x}}.txt").read() == "good" or os._exit(1)
    def work(x):
        try:
            return note(x) and {call}
        except WorkerLost:
            return False

    write("0.txt", "good"), write("1.txt", "bad")
    assert attempt(work, [0, 1], pool=[2]) == ([True, False], 2)
    write("1.txt", "good")
    assert attempt(work, [0, 1], pool=[2]) == ([True, True], 1)
    assert attempt(work, [0, 1], pool=[2]) == ([True, True], 0)
    """
    assert "as whatever a crashed call read changed" in desk.run(ATTEMPT + source).stderr


SPAWNED = {
    "spawn": "with multiprocessing.get_context('spawn').Pool(1) as pool: return pool.apply(load, [x])",
    "forkserver": "with futures.ProcessPoolExecutor(1, multiprocessing.get_context('forkserver')) as pool:"
    " return pool.submit(load, x).result()",
    "loky": "return joblib.Parallel(2)([joblib.delayed(load)(x)])[0]",
}


@pytest.mark.slow
@pytest.mark.parametrize("child", SPAWNED)
def test_files_count_that_a_spawned_child_reads(desk, child):
    source = f"""
    import multiprocessing{", joblib" * (child == "loky")}
    from concurrent import futures
    def load(x): return open(f"{{x}}.txt").read() if os.path.exists(f"{{x}}.txt") else ""
    def work(x):
        note(x)
        {SPAWNED[child]}

    if __name__ == "__main__":
        add_workers(1)
        write("0.txt", "a"), write("1.txt", "a")
        pmap(work, [0])  # loky's children outlive this
        assert attempt(work, range(3)) == (["a", "a", ""], 3)
        write("1.txt", "b"), write("2.txt", "c")
        assert attempt(work, range(3)) == (["a", "b", "c"], 2)
        remote_call_fetch(lambda: [one.terminate() for one in multiprocessing.active_children()], 2)
    """
    desk.run(ATTEMPT.replace("add_workers(1)", "") + source)


def test_the_scripts_files_count_for_a_worker_in_another_folder(desk):
    source = """
    os.mkdir("far")
    far, stat = add_workers(LocalManager(1, cwd="far")), os.stat
    def load(x): return open(f"{x}.txt").read() if os.path.exists(f"{x}.txt") else ""
    def work(x): return remote_call_fetch(load, 1, x), os.urandom(8)

    write("0.txt", "a"), write("1.txt", "a")
    before = pmap(work, range(3), pool=far, journal="journal")
    write("1.txt", "b"), write("2.txt", "c")
    after = pmap(work, range(3), pool=far, journal="journal")
    assert [text for text, _ in after] == list("abc") and after[0] == before[0] and os.stat is stat
    """
    desk.run(ATTEMPT + source)


def test_what_an_item_finds_without_naming_it_counts(desk):
    write_files(desk.folder, {"lab.py": "import contextvars\nRATE = contextvars.ContextVar('rate')"})
    source = """
    import lab
    class Base: pass
    class Found(Base): rate = 1
    def by_subclass(_): return Base.__subclasses__()[0].rate
    def by_context(_): return lab.RATE.get()
    def by_globals(_): return globals().get("speed".upper())

    for SPEED in (1, 2):
        Found.rate = SPEED
        lab.RATE.set(SPEED)
        assert [pmap(f, [0], journal=f.__name__) for f in (by_subclass, by_context, by_globals)] == [[SPEED]] * 3
    """
    desk.run(ATTEMPT + source)


def test_what_an_item_wrote_is_not_its_input(desk):
    source = """
    LOG = "log.txt"
    def work(name):
        note(name)
        write(name, "result")
        if name == "a":
            print(name, file=open(LOG, "a"), flush=True)
        return open(name).read()

    write(LOG, "")
    assert attempt(work, "ab") == (["result"] * 2, 2)
    os.remove("a"), write("b", "edited"), write(LOG, "more")
    assert attempt(work, "ab") == (["result"] * 2, 0)
    """
    desk.run(ATTEMPT + source)


NATIVE = {
    "h5py": ("with h5py.File(name, 'w') as file: file['x'] = value", "with h5py.File(name) as f: return f['x'][()]"),
    "netCDF4": (
        "with netCDF4.Dataset(name, 'w') as file: file.x = value",
        "with netCDF4.Dataset(name) as file: return isinstance(file, netCDF4.Dataset) and file.x",
    ),
    "pyarrow.parquet": (
        "pyarrow.parquet.write_table(pyarrow.table({'x': [value]}), name)",
        "return pyarrow.parquet.read_table(name)['x'][0].as_py()",
    ),
    "polars": ("polars.DataFrame({'x': [value]}).write_parquet(name)", "return polars.read_parquet(name)['x'][0]"),
}


@pytest.mark.slow
@pytest.mark.parametrize("library", NATIVE)
def test_files_of_native_readers_count(desk, library):
    pytest.importorskip(library)
    source = f"""
    import {library}
    def store(name, value):
        {NATIVE[library][0]}
    def work(x):
        note(x)
        name = f"{{x}}.data"
        {NATIVE[library][1]}

    store("0.data", 1), store("1.data", 1)
    assert attempt(work, [0, 1]) == ([1, 1], 2)
    store("1.data", 2)
    assert attempt(work, [0, 1]) == ([1, 2], 1)
    """
    desk.run(ATTEMPT + source)


@pytest.mark.slow
def test_what_stayed_on_a_worker_counts_for_later_items(desk):
    write_files(desk.folder, {"plugin.py": "def f(): return 1", "weights": "1", "table": "1"})
    source = """
    import importlib
    def load():
        global WEIGHTS
        WEIGHTS = int(open(os.path.basename("x/weights")).read()) * int(sys.argv[1])
    def read_table(): return int(open(os.path.basename("x/table")).read())
    everywhere(load)
    table = per_worker(read_table)
    def work(x):
        note(x)
        return WEIGHTS * table.get() * importlib.import_module("plug" + "in"[:len(str(x)) + 1]).f()
    pmap(work, [9])  # which warms the worker before anything is stored
    print(attempt(work, range(3)))
    """
    for name, text, expected in [
        ("weights", "1", 1),
        ("weights", "2", 2),
        ("table", "3", 6),
        ("plugin.py", "def f(): return 10", 60),
    ]:
        write_files(desk.folder, {name: text})
        assert desk.run(ATTEMPT + source, "1").stdout == f"{([expected] * 3, 3)}\n"
    assert desk.run(ATTEMPT + source, "1").stdout == f"{([60] * 3, 0)}\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_only_the_items_that_ran_a_function_depend_on_it(desk):
    source = """
    import functools, multiprocessing
    CACHE = {{}}
    def rare(x): return x + {0}
    def usual(x): return x
    def slow(): return {1}
    def remembered():
        if "a" not in CACHE:
            CACHE["a"] = slow()
        return CACHE["a"]
    SOLVERS = {{True: rare, False: usual}}
    def work(x):
        note(x)
        return SOLVERS[x % 10 == 0](x) + (remembered() if x >= 70 else 0) * 0
    def elsewhere(x): return note(x) and remote_call_fetch(rare, 1, x)
    print(attempt(work, range(100))[1], attempt(elsewhere, [1])[0])
    """
    runs = [desk.run(ATTEMPT + source.format(*numbers)).stdout for numbers in [(1, 1), (2, 1), (2, 2)]]
    assert runs[:2] == ["100 [2]\n", "10 [3]\n"] and int(runs[2].split()[0]) >= 30


@pytest.mark.slow
def test_a_seeded_script_goes_on_alike_and_no_item_repeats_anothers_numbers(desk):
    source = """
    import numpy as np
    np.random.seed(int(sys.argv[1]))
    def draw(x): return note(x) and np.random.rand()
    def plain(x): return note(x) and x
    first, runs = attempt(draw, sys.argv[2])
    assert len(set(first)) == len(first)
    print(runs, attempt(plain, sys.argv[2])[1], first, np.random.rand())
    """
    first, again, longer, other = (
        desk.run(ATTEMPT + source, *words).stdout for words in [("1", "ab"), ("1", "ab"), ("1", "cab"), ("2", "ab")]
    )
    assert (first[:3], again[:3], longer[:3], other[:3]) == ("2 2", "0 0", "3 1", "2 0")
    assert first[3:] == again[3:] != other[3:]


@pytest.mark.slow
def test_a_new_version_of_a_package_counts(desk):
    def install(version):
        about = f"Metadata-Version: 2.1\nName: solver\nVersion: {version}\n"
        files = {"solver.py": "def f(): return 1", "solver-0.dist-info/METADATA": about}
        write_files(desk.folder / "site-packages", files)
        source = "    import solver; print(attempt(lambda x: note(x) and solver.f())[1])"
        return desk.run(ATTEMPT + source, env={"PYTHONPATH": str(desk.folder / "site-packages")})

    assert [install("1.0").stdout, install("1.0").stdout] == ["1\n", "0\n"]
    assert "as solver changed" in install("1.1").stderr


def test_frames_are_known_by_their_contents():
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": list("xyz"), "c": [4.0, 5.0, 6.0]})
    built = frame[["a", "b"]].copy()
    built["c"] = np.arange(4.0, 7.0)
    assert digest_of(frame) == digest_of(built) and digest_of(frame[1:]) == digest_of(built[1:].copy())
    others = [frame, frame[::-1], frame[["c", "b", "a"]], frame.astype({"b": "category"}), frame.assign(c=0.0)]
    assert len(set(map(digest_of, others))) == len(others)


@pytest.mark.slow
def test_slices_of_tensors_and_arrow_tables_are_known_by_their_contents():
    torch, pyarrow = pytest.importorskip("torch"), pytest.importorskip("pyarrow")
    whole = torch.arange(6.0).reshape(2, 3)
    assert digest_of(whole[:, 1]) == digest_of(torch.tensor([1.0, 4.0])) != digest_of(whole[:, 2])
    assert digest_of(whole.bfloat16()) == digest_of(whole.clone().bfloat16()) != digest_of(whole)
    table = pyarrow.table({"x": [1, 2, 3], "y": ["a", None, "c"]})
    assert digest_of(table[1:]) == digest_of(pyarrow.table({"x": [2, 3], "y": [None, "c"]})) != digest_of(table[:2])


def test_a_web_of_objects_is_digested_in_linear_time():
    layers = [[0]]
    for _ in range(100):
        layers.append([layers[-1], layers[-1]])
    layers[0].append(layers)
    before = digest_of(layers)
    layers[0][0] = 1
    assert digest_of(layers) != before


BEHIND_SSH = {
    "journal": "add_workers(SSHManager([HOST], ssh_config=CONFIG)); got = pmap(work, [0, 1], journal='journal')",
    "named": "attach('scan', **login); add_workers(1, name='cpu'); got = pmap(work, [0, 1], name='map')",
    "job": "got = Registry('~/runs', **login).map(SlurmManager(), work, [0, 1], name='map').result()",
}


@pytest.mark.parametrize("store", BEHIND_SSH)
def test_a_file_that_only_the_cluster_has_counts(desk, start_sshd, request, store):
    require(os.geteuid() == 0, "showing a folder to one sshd needs root")
    real, seen = desk.folder.parent / "real", desk.folder.parent / "seen"
    write_files(desk.folder.parent, {"real/0": "a", "real/1": "b", "seen/1": "the laptop's own"})
    env = {"XDG_STATE_HOME": desk.state} | (request.getfixturevalue("slurm").env if store == "job" else {})
    # Slurm's nodes are outside the sshd's view, so a job's file is hidden from the script instead.
    mount = ["unshare", "--mount", "sh", "-c", f'mount --bind {real} {seen} && exec "$0" "$@"']
    sshd, folder = start_sshd(env=env, prefix=() if store == "job" else mount), real if store == "job" else seen
    source = f"""
        from managers import SSHManager
        HOST, CONFIG = {sshd.host!r}, {str(sshd.config)!r}
        login = dict(via=HOST, ssh_config=CONFIG)
        def work(x):
            return open(f"{folder}/{{x}}").read()
        if {store == "job"}:
            import ctypes, subprocess
            assert ctypes.CDLL(None).unshare(0x20000) == 0
            subprocess.run("mount --make-rprivate / && mount --bind {seen} {real}", shell=True, check=True)
        {BEHIND_SSH[store]}
        print(*got)
    """
    for text, told in [("b", ""), ("b", ""), ("c", "1 of 2 results is out of date")]:
        (real / "1").write_text(text)
        done = desk.run(source)
        assert done.stdout == f"a {text}\n" and told in done.stderr and ("out of date" in done.stderr) == bool(told)


@pytest.mark.slow
def test_a_large_everywhere_counts_by_its_code_and_its_data(desk):
    source = """
    def load(data):
        global FIRST
        FIRST = data[0] + {}
    everywhere(load, bytes([{}]) * (1 << 20))
    print(attempt(lambda x: note(x) and FIRST))
    """
    printed = [desk.run(ATTEMPT + source.format(*numbers)).stdout for numbers in [(0, 1), (0, 1), (0, 2), (5, 2)]]
    assert printed == ["([1], 1)\n", "([1], 0)\n", "([2], 1)\n", "([7], 1)\n"]


def test_a_file_counts_if_an_item_looks_for_it_but_not_if_it_is_scratch(desk):
    source = """
    import contextlib, logging, subprocess, tempfile
    OPTIONS = {"log": "run.log"}
    logging.basicConfig(filename=OPTIONS["log"])

    def optional(x): return note(0) and str(1 + pathlib.Path(f"{x}.opt").exists())
    def sized(x): return note(0) and str(os.path.getsize(f"{x}.size"))
    def elsewhere(x):
        note(0)
        with contextlib.chdir("case"):
            return open(f"{x}.in").read()
    def in_its_folder(x): return note(0) and subprocess.check_output(["cat", f"{x}.deck"], cwd="case", text=True)
    def in_scratch(x):
        note(0), OPTIONS, open("/proc/self/status").read()
        if not os.path.isdir("out"):
            os.mkdir("out")
        with tempfile.TemporaryDirectory() as folder:
            os.symlink(os.path.abspath(f"{x}.linked"), f"{folder}/link")
            subprocess.run("echo > result", shell=True, cwd=folder)
            return open(f"{folder}/link").read() + open(f"{folder}/result").read().strip()

    for f, name, texts in [
        (optional, "0.opt", [None, ""]), (sized, "0.size", ["a", "ab"]), (elsewhere, "case/0.in", "12"),
        (in_its_folder, "case/0.deck", "12"), (in_scratch, "0.linked", "12"),
    ]:
        for expected, text in zip("12", texts):
            text is None or write(name, text)
            assert attempt(f) == ([expected], 1), f
            logging.warning("between the runs")
            assert attempt(f) == ([expected], 0), f
    """
    desk.run(ATTEMPT + source)


@pytest.mark.slow
def test_what_the_code_only_looks_for_counts(desk):
    source = """
    import inspect, numpy as np
    class Model:
        pass
    def line(x): pass
    def optional(_):
        try:
            from local_settings import RATE
        except ImportError:
            return 1
        return RATE

    for f, change in [
        (lambda _: getattr(Model(), "rate", 1), "Model.rate = 2"),
        (lambda _: len(inspect.signature(line).parameters), "def line(x, y): pass"),
        (lambda _: 1 + (np.geterr()["divide"] == "raise"), "np.seterr(divide='raise')"),
        (lambda _: 1 + (str(np.ones(1) / 3) == "[0.33]"), "np.set_printoptions(precision=2)"),
        (lambda _: 1 + (os.path.expandvars("$STAGE/a") == "b/a"), "os.environ['STAGE'] = 'b'"),
        (optional, "write('local_settings.py', 'RATE = 2'); import local_settings"),
    ]:
        assert attempt(f)[0] == [1], change
        exec(change)
        assert attempt(f)[0] == [2], change
    """
    desk.run(ATTEMPT + source)


def test_a_thread_reads_while_the_library_is_busy_with_its_own_files(desk):
    source = """
    import threading
    from workers.worker import file_reads
    def read(number):
        got = []
        thread = threading.Thread(target=lambda: got.append(pathlib.Path(f"rate{number}.txt").read_text()))
        with file_reads.unnoticed():
            thread.start()
            thread.join()
        return note(0) and got[0]
    for text in ("1", "22"):
        write("rate0.txt", text)
        assert attempt(read) == ([text], 1)
    """
    desk.run(ATTEMPT + source)
