import collections
import dataclasses
import functools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.support import run_script, wait_until, write_script
from workers import StaleResults, WorkersError, item_seed, pimap, pmap
from workers.store import keys

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("error::RuntimeWarning")]
SAMPLE = Path(__file__).with_name("version-1")
SAMPLE_ITEMS = [None, True, -7, 2**70, 0.1, 1j, "é", b"x" * 99, (1, [2]), {"a": 1, "b": {2, 3}}, Path("a/b")]
SAMPLE_ITEMS += [np.arange(6.0).reshape(2, 3), np.float32(1)]
ran = []


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def noted(*arguments):
    ran.append(arguments)
    return arguments


def draw(_):
    return random.random()


def test_a_longer_grid_runs_only_the_new_items(tmp_path):
    pmap(noted, [1, 3], "ac", journal=tmp_path)
    ran.clear()
    assert pmap(noted, [3, 2, 1], "cba", journal=tmp_path) == [(3, "c"), (2, "b"), (1, "a")]
    assert ran == [(2, "b")]


def test_failed_items_run_again(tmp_path):
    def needs_file(name):
        ran.append(name)
        return (tmp_path / name).read_text()

    (tmp_path / "a").write_text("A")
    assert pmap(needs_file, "ab", journal=tmp_path / "j", on_error=lambda _: None) == ["A", None]
    (tmp_path / "b").write_text("B")
    assert pmap(needs_file, "ab", journal=tmp_path / "j") == ["A", "B"]


@pytest.mark.slow
def test_equal_items_stay_separate_samples(pair, tmp_path):
    first = pmap(draw, [0] * 40, journal=tmp_path)
    longer = pmap(draw, [0] * 100, journal=tmp_path)
    assert longer[:40] == first and len(set(longer)) == 100
    assert pmap(draw, [0] * 100, journal=tmp_path) == longer


def test_a_result_is_reused_only_for_the_same_seed(tmp_path):
    def seeded(_):
        return item_seed()

    for items, seed in [("ab", 1), ("ba", 1), ("ab", 2), ("aab", 1)]:
        assert pmap(seeded, items, seed=seed, journal=tmp_path) == pmap(seeded, items, seed=seed)


@pytest.mark.slow
def test_items_that_differ_are_never_confused(tmp_path):
    def scaled(by):
        return lambda x: by * x

    big = np.zeros(5000)
    items = [1, 1.0, True, "1", b"1", (1,), [1], {1}, frozenset({1}), {1: 1}, 0.0, -0.0, ("a", "b"), ("ab",), scaled(1)]
    items += [scaled(2), big, big + np.eye(1, 5000, 2500)[0], big.reshape(50, 100), big.astype("i8"), np.ma.array([1])]
    items += [np.ma.array([1], mask=True), collections.OrderedDict(a=1, b=2), {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    for item in items:
        pmap(noted, [item], journal=tmp_path)
    assert len(ran) == len(items)


@pytest.mark.slow
def test_items_that_differ_outside_their_fields_are_not_confused(tmp_path):
    @dataclasses.dataclass
    class Grid:
        size: dataclasses.InitVar[int]

        def __post_init__(self, size):
            self.cells = size**2

        @functools.cached_property
        def area(self):
            return self.cells

    def model(given):
        class Model:
            rate = given

        return Model()

    used = Grid(2)
    assert used.area == 4
    for item in [Grid(1), Grid(2), model(1), model(2), used, model(2)]:
        pmap(noted, [item], journal=tmp_path)
    assert len(ran) == 4


@pytest.mark.slow
def test_keys_are_the_same_in_another_process(tmp_path):
    source = """
        import dataclasses, datetime, enum, sys, numpy as np
        from workers import pmap

        @dataclasses.dataclass(frozen=True)
        class Point:
            tags: frozenset

        class Plain:
            def __init__(self, **values):
                vars(self).update(values)

        Colour = enum.Enum("Colour", "RED")
        again = sys.flags.hash_randomization == 1
        text = "shared text"
        square = np.arange(6.0).reshape(2, 3)
        loop = []
        loop.append(loop)
        items = [
            set("abcdefgh"), Point(frozenset("abcdefgh")), Colour.RED, float("nan"), datetime.date(2020, 1, 1), loop,
            Plain(a=1, b=set("xyz")) if again else Plain(b=set("zyx"), a=1),
            [text, text if again else " ".join(text.split())],
            np.asfortranarray(square) if again else square,
            np.array([set("abcdefgh")]), np.ones(2, np.longdouble), lambda: "a" in {"a", "b", "c"},
        ]

        def work(item):
            print("ran")
            return Point(frozenset())

        assert pmap(work, items, journal="journal") == [Point(frozenset())] * len(items)
    """
    first, second = (run_script(tmp_path, source, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "01")
    assert first.stdout.count("ran") == 12
    assert (second.stdout, second.stderr) == ("", "")


def test_key_names_an_item_that_cannot_be_named(tmp_path):
    with pytest.raises(WorkersError, match=r"Item 0 cannot be named.*Pass key="):
        pmap(noted, [threading.Lock()], journal=tmp_path)
    pmap(noted, ["a"], [1], journal=tmp_path, key=lambda name, _: name)
    assert pmap(noted, ["a"], [2], journal=tmp_path, key=lambda name, _: name) == [("a", 1)]


def defined(source):
    values = {"__name__": "a_script", "partial": functools.partial}
    exec(source, values)
    return values["f"]


@pytest.mark.parametrize(
    "template",
    [
        "def f(x): return x + {}",
        "def f(x, n={}): return x + n",
        "N = {}\ndef f(x): return x + N",
        "def g(): return {}\ndef f(x): return x + g()",
        "class F:\n  def __call__(self, x): return x + {}\nf = F()",
        "import numpy\nN = numpy.float64({})\ndef f(x): return x + N",
        "P = dict(n=[{}])\ndef f(x): return x + P['n'][0]",
        "import argparse\nP = argparse.Namespace(n={})\ndef f(x): return x + P.n",
        "class P: n = {}\ndef f(x): return x + P.n",
        "class B:\n  @staticmethod\n  def g(): return {}\nclass C(B): pass\ndef f(x): return x + C.g()",
        "import functools\n@functools.cache\ndef g(): return {}\ndef f(x): return x + g()",
    ],
)
def test_a_changed_function_runs_again(tmp_path, template):
    pmap(defined(template.format(1)), [1], journal=tmp_path)
    pmap(defined("# a comment\n\n" + template.format(1)), [1], journal=tmp_path, stale="raise")
    assert pmap(defined(template.format(2)), [1], journal=tmp_path) == [3]


def test_a_torn_tail_is_dropped_and_damage_is_reported(tmp_path):
    words = ["first", "second", "third", "fourth"]
    pmap(noted, words, journal=tmp_path, batch_size=1)
    (file,) = tmp_path.glob("*.records")
    data = file.read_bytes()
    file.write_bytes(data[: data.index(b"fourth") + 3].replace(b"second", b"SECOND"))
    ran.clear()
    with pytest.warns(RuntimeWarning, match=f"{file} is damaged at byte") as warned:
        assert pmap(noted, words, journal=tmp_path) == [(word,) for word in words]
    assert ran == [("second",), ("fourth",)] and len(warned) == 1


def test_a_second_writer_is_refused_and_a_killed_one_loses_nothing(tmp_path):
    source = """
        import os, sys, time
        from workers import pimap
        for result in pimap(abs, range(100), journal="journal", batch_size=1):
            if result == 9:
                if os.fork() == 0:
                    sys.stdin.read()
                    os._exit(0)
                open("paused", "w").close()
                time.sleep(100)
    """
    argv = [sys.executable, write_script(tmp_path, source)]
    with subprocess.Popen(argv, cwd=tmp_path, stdin=subprocess.PIPE) as writer:
        try:
            wait_until((tmp_path / "paused").exists, 60)
            with pytest.raises(WorkersError, match=f"in use by another map, in process {writer.pid} on"):
                pmap(abs, [1], journal=tmp_path / "journal")
        finally:
            writer.kill()
        assert writer.wait() == -signal.SIGKILL
        assert pmap(abs, range(10), journal=tmp_path / "journal") == list(range(10))  # while its forked child lives
        assert len(list(tmp_path.glob("journal/*.records"))) == 1


def test_a_second_writer_in_the_same_process_is_refused(tmp_path):
    unfinished = pimap(noted, range(5), journal=tmp_path)
    next(unfinished)
    with pytest.raises(WorkersError, match="this same process"):
        pmap(noted, [1], journal=tmp_path)
    unfinished.close()
    assert pmap(noted, [1], journal=tmp_path) == [(1,)]


def test_a_disk_that_fills_is_named_and_the_rest_is_kept(tmp_path):
    source = """
        import os, resource
        from workers import pmap
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        pmap(os.urandom, range(5000, 5020), journal="journal", batch_size=1)
    """
    assert "journal cannot be written: File too large" in run_script(tmp_path, source, check=False).stderr
    kept = (tmp_path / "journal/000001.v2.records").read_bytes()
    results = pmap(os.urandom, range(5000, 5020), journal=tmp_path / "journal")
    assert all(result in kept for result in results[:7]) and not any(result in kept for result in results[10:])


def test_a_file_is_no_journal(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(WorkersError, match="it is a file, not a folder"):
        pmap(abs, [1], journal=tmp_path / "file")


@pytest.mark.slow
def test_recording_keeps_nothing_in_memory(tmp_path):
    results = pimap(abs, range(20_000), journal=tmp_path, batch_size=100)
    next(results)
    tracemalloc.start()
    try:
        collections.deque(results, maxlen=0)
        assert tracemalloc.get_traced_memory()[1] < 600_000
    finally:
        tracemalloc.stop()


def test_a_journal_of_version_1_still_opens(tmp_path):
    """Never write the sample anew: it stands for the journals that users have."""
    folder = shutil.copytree(SAMPLE, tmp_path / "journal")
    number, mul = defined("def number(x): 1 / 0\nf = number"), defined("f = lambda *_: 1 / 0")
    with pytest.raises(StaleResults, match="13 of 13 results"):
        pmap(number, SAMPLE_ITEMS, journal=folder, stale="raise")
    assert pmap(number, SAMPLE_ITEMS, journal=folder, stale="keep") == [{"item": n} for n in range(len(SAMPLE_ITEMS))]
    assert pmap(mul, "ab", [1, 2], journal=folder, seed=5, stale="keep") == ["a", "bb"]
    assert not any(b"values" in path.read_bytes() for path in folder.glob("*.v2.records"))


def test_options_of_the_wrong_kind_are_named(cluster, tmp_path):
    with pytest.raises(TypeError, match="journal takes the path of a folder, not True"):
        pmap(abs, [1], journal=True)
    with pytest.raises(TypeError, match="key takes a function"):
        pmap(abs, [1], journal=tmp_path / "unmade", key="name")
    assert not (tmp_path / "unmade").exists()


@pytest.mark.parametrize("item", [7, -1.5, "a", "long" * 40, b"b", None, True])
def test_the_quick_key_of_a_scalar_is_the_stored_one(item):
    assert keys.of_plain_tuples([(item,), (item,)]) == [keys.digest_of((item,))] * 2


@pytest.mark.slow
def test_many_small_results_resume_around_damage_and_gaps(pair, tmp_path):
    def run(items):
        return pmap(lambda n: (n, os.urandom(4)), items, journal=tmp_path / "many")

    items = [*range(20_000), 5, 5]
    first = run(items)
    assert run(items) == first
    (path,) = (tmp_path / "many").glob("*.records")
    data = bytearray(path.read_bytes())
    data[data.index(first[10_000][1])] ^= 1
    path.write_bytes(data)
    with pytest.warns(RuntimeWarning, match="damaged"):
        again = run([*items, -1])
    assert sum(old != new for old, new in zip(first, again, strict=False)) == 1 and again[-1][0] == -1


def test_a_summary_stands_for_many_runs_and_only_while_their_files_are_there(tmp_path):
    def run(items):
        return pmap(draw, items, journal=tmp_path)

    first, summary = [run([number])[0] for number in range(20)], tmp_path / "summary"
    assert summary.exists() and run(range(20)) == first
    summary.write_bytes(summary.read_bytes()[:-9] + b"something")
    assert run(range(20)) == run(range(20)) == first
    for path in sorted(tmp_path.glob("*.records"))[10:]:
        path.unlink()
    again = [run([number])[0] for number in range(20)]
    assert run(range(20)) == again and again[:10] == first[:10] and not set(again[10:]) & set(first)
