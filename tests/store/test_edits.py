"""Every kind of edit, on every kind of store: the script's answer, and only the items that it touched run again."""

import sys

import pytest

from tests.fixtures.far import write_files

SEES_FUNCTIONS = sys.version_info >= (3, 12)
ALL, NONE = set(range(6)), set()
FILES = {
    "model.py": """
        import functools, os
        import settings

        STARTED = 0
        SHAPES = {"round": 1}
        _TABLE = None

        def plot(): return "a"
        def log_progress(x): return None
        def solve_stiff(x): return x * 1000 + int(open("stiff.txt").read())
        def solve_easy(x): return x * 10

        @functools.cache
        def calibration(): return int(open("calibration.txt").read()) + bias()
        def bias(): return 1

        def table():
            global _TABLE
            if _TABLE is None:
                _TABLE = build()
            return _TABLE
        def build(): return 100

        class Case:
            def __init__(self, number): self.number = number
            def size(self): return self.number + 0

        def solve(case):
            "The docstring."
            x = case.size()
            log_progress((x, STARTED))
            value = solve_stiff(x) if x == 4 else solve_easy(x)  # a comment
            value += int(open(f"input-{case.number}.txt").read()) + calibration() + table()
            return value * settings.RATE * int(os.environ.get("SCALE", "1")) + SHAPES["round"]
    """,
    "settings.py": "RATE = 2\nUNUSED = 1",
    "late.py": "def extra(): return 5",
    "stiff.txt": "1",
    "calibration.txt": "1",
    **{f"input-{number}.txt": "1" for number in range(9)},
}
SCRIPT = """
    import model
    OFFSET, GRID, COUNTS = 7, range(6), True
    exec(os.environ.get("CHANGE", ""))

    def work(case):
        import late
        if COUNTS:
            note(case.number)
        return model.solve(case) + OFFSET + late.extra()

    cases, options = [model.Case(number) for number in GRID], {{"ignore": ["STARTED", "log_progress"]}}
    {store}
    COUNTS = False
    assert got == list(map(work, cases)), got
"""
STORES = {
    "journal": "add_workers(2); got = pmap(work, cases, journal='journal', **options)",
    "named": "attach('scan'); add_workers(2, name='cpu'); got = pmap(work, cases, name='map', **options)",
    "job": "got = Registry('runs').map(LocalManager(1), work, cases, name='map', chunk_size=9, **options).result()",
}
EDITS = [
    # The file, or None for a line of the script; the old text; the new; the items that run; the cause that is named
    ("model.py", "# a comment", "\n\n            # another", NONE, ""),
    ("model.py", "The docstring.", "Another.", NONE, ""),
    ("model.py", 'return "a"', 'return "b"', NONE, ""),
    ("model.py", "return None", "return x", NONE, ""),
    ("model.py", "STARTED = 0", "STARTED = 1", NONE, ""),
    ("settings.py", "UNUSED = 1", "UNUSED = 22", NONE, ""),
    ("input-2.txt", "1", "1", NONE, ""),
    (None, "", "GRID = [5, 0, 3]", NONE, ""),
    (None, "", "GRID = range(8, -1, -1)", {6, 7, 8}, ""),
    ("input-2.txt", "1", "2", {2}, "input-2.txt"),
    ("stiff.txt", "1", "2", {4} if SEES_FUNCTIONS else ALL, "stiff.txt"),
    ("model.py", "x * 1000", "x * 999", {4} if SEES_FUNCTIONS else ALL, "model.solve_stiff"),
    ("calibration.txt", "1", "2", ALL, "calibration.txt"),
    ("model.py", "bias(): return 1", "bias(): return 22", ALL, "model.bias"),
    ("model.py", "build(): return 100", "build(): return 3", ALL, "model.build"),
    ("model.py", "number + 0", "number + 10", ALL, "model.Case.size"),
    ("settings.py", "RATE = 2", "RATE = 30", ALL, "settings.RATE"),
    ("late.py", "5", "66", ALL, "late"),
    (None, "", "OFFSET = 8", ALL, "OFFSET"),
    (None, "", "model.SHAPES['round'] = 2", ALL, "model.SHAPES"),
    (None, "", "os.environ['SCALE'] = '3'", ALL, "SCALE"),
    (None, "", "", NONE, ""),
]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("store", STORES)
def test_an_edit_runs_again_what_depended_on_it(desk, store):
    def run(change=""):
        for counter in desk.folder.glob("runs-*"):
            counter.unlink()
        env = {"CHANGE": change, "PYTHONDONTWRITEBYTECODE": "1", "XDG_CACHE_HOME": str(desk.folder.parent / "cache")}
        told = desk.run(SCRIPT.format(store=STORES[store]), env=env).stderr
        return {number for number in range(9) if desk.runs(number)}, told

    write_files(desk.folder, FILES)
    assert run() == (ALL, "")
    for file, old, new, expected, cause in EDITS:
        if file:
            assert old in FILES[file]
            write_files(desk.folder, {file: FILES[file].replace(old, new)})
        ran, told = run("" if file else new)
        assert ran == expected, (file, new, told)
        if cause:
            assert f"{len(expected)} of 6 results" in told and told.count("\n") == 1, told
            assert cause in told.partition(", as ")[2].partition(" changed.")[0].split(", "), told
        else:
            assert not told
        write_files(desk.folder, {file: FILES[file]} if file else {})


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES)
def test_the_user_chooses_what_becomes_of_old_results(desk, store):
    source = f"""
        import workers.store.reuse
        def work(x):
            note(x)
            return x * RATE

        def attempt(rate, **options):
            global RATE
            RATE, cases = rate, [1, 2]
            {STORES[store]}
            return got

        assert attempt(1) == [1, 2]
        error = error_of(attempt, 10, stale="raise")
        assert isinstance(error, StaleResults) and isinstance(error, WorkersError)
        assert "2 of 2 results are out of date, as RATE changed" in str(error) and "ignore=['RATE']" in str(error)
        assert attempt(10, stale="keep") == attempt(10, stale="raise") == [1, 2]
        workers.store.reuse._WORTH_ASKING = 0
        assert 'stale="recompute"' in str(error_of(attempt, 100))
        assert attempt(100, stale="recompute") == [100, 200] and attempt(1, stale="raise") == [1, 2]
        assert '"auto", "recompute"' in str(error_of(attempt, 1, stale="old"))
        assert "ignore takes names" in str(error_of(attempt, 1, ignore=[work]))
    """
    desk.run(source.replace("add_workers(2)", "add_workers(2, name='cpu')"))
    assert [desk.runs(1), desk.runs(2)] == [2, 2]


@pytest.mark.parametrize("store", ["named", "job"])
def test_an_edit_drops_a_checkpoint_only_when_asked_to(desk, store):
    source = f"""
        def work(x):
            save_checkpoint([*load_checkpoint([]), STEP])
            raise ValueError(load_checkpoint())

        def attempt(step, **options):
            global STEP
            STEP, cases = step, [1]
            {STORES[store]}

        assert error_of(attempt, 1).args == ([1],)
        assert "1 unfinished item saved a checkpoint" in str(error_of(attempt, 2))
        assert error_of(attempt, 2, stale="keep").args == ([1, 2],)
        assert error_of(attempt, 3, stale="recompute").args == ([3],)
    """
    desk.run(source)
