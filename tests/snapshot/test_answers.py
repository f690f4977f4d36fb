"""Programs whose workers could easily be out of date. `same(f)` asserts that a worker's answer is the script's."""

import importlib.util
import textwrap

import pytest

from tests.support import require
from workers.serialize.lookups import lookups_in

SAME = """
def same(f):
    got, wanted = run(lambda _: f(), range(3)), f()
    assert got == [wanted] * 3, (got, wanted)
"""
PROGRAMS = {
    "a large array that changes at each step": (
        "import numpy as np\nGRID = np.zeros(400_000)\ndef cell(n): return GRID[n]",
        """
        for step in range(1, 60):
            lab.GRID[step * 997] = step
            assert fetch(lab.cell, step * 997) == step
        """,
    ),
    "a large table that changes deep inside": (
        "ROWS = {n: [n, ([],)] for n in range(20_000)}\ndef row(n): return ROWS[n]",
        """
        for change in (int, lambda: lab.ROWS[3][1][0].append(1), int, lambda: lab.ROWS[3].append(lab.ROWS[4].pop())):
            change()
            assert fetch(lab.row, 3) == lab.row(3)
        """,
    ),
    "a large value that is reached by a computed name": (
        "import numpy as np\nGRID = np.zeros(50_000)",
        """
        import operator
        lab.GRID[3] = 8
        assert fetch(lambda read: read(lab)[3], operator.attrgetter("GR" + "ID")) == 8
        """,
    ),
    "what two imports make differently": (
        """
        import random, time
        CODES = {name: n for n, name in enumerate({"oak", "ash", "elm", "fir", "yew", "box", "bay"})}
        SALT, BEGAN = [random.random()], time.time()
        """,
        "same(lambda: (lab.CODES, lab.SALT, lab.BEGAN))",
    ),
    "a cache and a table that the script resets": (
        """
        import functools
        ORDER, _powers = 1, None
        doubled = functools.cache(lambda: 2 * ORDER)
        def powers():
            global _powers
            if _powers is None:
                _powers = [2**n for n in range(ORDER)]
            return _powers
        """,
        """
        for lab.ORDER in (2, 5, 2):
            lab._powers = None
            lab.doubled.cache_clear()
            same(lambda: (lab.doubled(), lab.powers()))
        """,
    ),
    "subclasses, wherever they are defined": (
        """
        class Shape:
            @classmethod
            def kinds(cls): return [one.__name__ for one in cls.__subclasses__()]
        class Disc(Shape): pass
        """,
        """
        class Plain: pass
        class First(Plain): size = 1
        class Second(Plain): size = 2
        class Below(First): size = 3
        class Ring(lab.Shape): pass
        same(lambda: Second.size)
        same(lambda: [(one.size, len(one.__subclasses__())) for one in Plain.__subclasses__()])
        same(lab.Shape.kinds)
        class Ring(lab.Shape): pass
        __import__("gc").collect()
        same(lab.Shape.kinds)
        """,
    ),
    "classes that enter themselves in a registry": (
        """
        NAMES = []
        class Plugin:
            def __init_subclass__(cls): NAMES.append(cls.__name__)
        class Named:
            def __init_subclass__(cls, label): cls.label = label
        class Counting(type):
            count = 0
            def __init__(cls, *parts): Counting.count += 1
        """,
        """
        class Own:
            names = []
            def __init_subclass__(cls): Own.names.append(cls.__name__), super().__init_subclass__()
        class A(Own): pass
        class B(Own, lab.Plugin, metaclass=lab.Counting): pass
        class C(lab.Named, label="c"): pass
        same(lambda: (A.__name__, list(Own.names), C.label))
        same(lambda: (B.__name__, list(Own.names), list(lab.NAMES), lab.Counting.count))
        assert type(fetch(B)) is B and (Own.names, lab.NAMES, lab.Counting.count) == (["A", "B"], ["B"], 1)
        """,
    ),
    "all that a class of the script has": (
        "",
        """
        import dataclasses, enum, typing
        class Pair(typing.NamedTuple): left: int; right: int = 2
        class Planet(enum.Enum):
            EARTH = 6, 5
            def __init__(self, mass, size): self.mass = mass
        same(lambda: (Pair(1), Planet.EARTH.mass))
        class Defaults: z = 1
        class Config(Defaults): z = 1; a = 2; m = 3
        class Access(enum.Flag): READ = 1; WRITE = 2; BOTH = 3; LOOK = 1
        @dataclasses.dataclass(slots=True)
        class Point: x: int
        same(lambda: [name for name in vars(Config) if name[0] != "_"])
        same(lambda: (list(Access.__members__), Access.LOOK is Access.READ, Access.BOTH))
        same(lambda: (Point(1), hasattr(Point(1), "__dict__")))
        """,
    ),
    "classes that are registered with an abstract one": (
        "import abc\nclass Sized(abc.ABC): pass",
        """
        class Box: pass
        for kind in (object, int, Box):
            kind is object or lab.Sized.register(kind)
            same(lambda: (isinstance(1, lab.Sized), isinstance(Box(), lab.Sized)))
        """,
    ),
    "a class that is registered with a library's abstract one": (
        "",
        """
        import collections.abc, numbers
        class Box: pass
        def kinds(_=None): return isinstance(Box(), numbers.Number), issubclass(Box, collections.abc.Sequence)
        for abstract in (None, numbers.Real, collections.abc.Sequence):
            abstract and abstract.register(Box)
            assert fetch(kinds) == kinds()
            same(kinds)
        """,
    ),
    "globals that are found through the script's module": (
        "",
        """
        import __main__, inspect
        for RATE in (1, 2):
            same(lambda: getattr(sys.modules["__main__"], "RA" + "te".upper(), 0))
            same(lambda: getattr(sys.modules[__name__], "RA" + "te".upper(), 0))
            same(lambda: getattr(__main__, "RA" + "te".upper(), 0))
            same(lambda: inspect.currentframe().f_globals.get("RA" + "te".upper()))
        """,
    ),
    "settings of the standard library and of Pillow": (
        "",
        """
        import calendar, csv
        from PIL import Image, ImageFile
        def look():
            limits = csv.field_size_limit(), sys.get_int_max_str_digits(), Image.MAX_IMAGE_PIXELS
            return calendar.monthcalendar(2024, 2), ImageFile.LOAD_TRUNCATED_IMAGES, limits
        same(look)
        calendar.setfirstweekday(6), csv.field_size_limit(1 << 30), sys.set_int_max_str_digits(0)
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, True
        same(look)
        """,
    ),
    "an argument that the function holds too": (
        "",
        """
        import collections, datetime
        class Body:
            def __init__(self, x): self.x = x
        class System:
            def __init__(self): self.bodies, self.began = list(map(Body, range(40))), datetime.datetime.now()
            def nearest(self, body, by=1): return by * min(abs(one.x - body.x) for one in self.bodies if one != body)
        ROWS, system = [{"x": x} for x in range(40)], System()
        def nearest(row, by=1): return by * min(abs(one["x"] - row["x"]) for one in ROWS if one is not row)
        for f, items in ((nearest, ROWS), (system.nearest, system.bodies)) * 2:
            assert pmap(f, items, batch_size=20) == [1] * 40 and pmap(f, items, [2] * 40) == [2] * 40
            assert fetch(f, items[3]) == 1 and remote_call(f, ANY, items[4], by=2).result() == 2
        assert list(pimap(nearest, ROWS)) == [1] * 40
        Point = collections.namedtuple("Point", "x")
        POINTS = list(map(Point, range(5)))
        assert pmap(lambda point: sum(one is not point for one in POINTS), POINTS) == [4] * 5
        twins = []
        for _ in range(2):
            def note(seen=[]): return seen.append(1) or len(seen)
            twins.append(note)
        assert fetch(lambda both: [one() for one in both], twins) == [1, 1]
        """,
    ),
    "values of a context or a thread": (
        """
        import contextvars, sqlite3, threading
        UNIT, local = contextvars.ContextVar("unit", default="m"), threading.local()
        def query():
            if not hasattr(local, "connection"):
                local.connection = sqlite3.connect(":memory:")
            return local.connection.execute("select 1").fetchone(), UNIT.get(), getattr(local, "depth", None)
        """,
        """
        same(lab.query)
        token, lab.local.depth = lab.UNIT.set(["km"]), 2
        same(lab.query)
        lab.UNIT.get().append("h")
        same(lab.query)
        lab.UNIT.reset(token)
        del lab.local.depth
        same(lab.query)
        """,
    ),
    "objects that are held weakly": (
        "import weakref\nBY_NAME, ALL = weakref.WeakValueDictionary(), weakref.WeakSet()\nclass Cell: pass",
        """
        lab.BY_NAME["a"] = cell = lab.Cell()
        lab.ALL.add(cell)
        cell.size = 4
        same(lambda: [one.size for one in (*lab.BY_NAME.values(), *lab.ALL)])
        """,
    ),
    "globals that are gone through": (
        "",
        """
        def case_b(): return RATE
        def case_a(): return 2
        RATE = Out = 1
        same(lambda: [name in globals() for name in ("Out", "os")])
        same(lambda: case_a())
        same(lambda: [(name, f()) for name, f in list(globals().items()) if name.startswith("case_")])
        for RATE in (5, 6):
            same(lambda: globals().get("rate".upper(), 0))
        """,
    ),
    "a patched method of a library's class": (
        "import fractions\ndef near(): return fractions.Fraction(1, 3).limit_denominator(2)",
        """
        from unittest import mock
        with mock.patch.object(lab.fractions.Fraction, "limit_denominator", lambda self, most: "patched"):
            same(lab.near)
        same(lab.near)
        """,
    ),
    "patched constants of libraries": (
        "import colorsys\ndef tune(module, **values): [setattr(module, *pair) for pair in values.items()]",
        """
        import colorsys, csv, math, string
        from unittest import mock
        def look(): return math.pi, string.digits, colorsys.ONE_THIRD, csv.excel.delimiter
        same(look)
        math.pi, csv.excel.delimiter = 3, ";"
        lab.tune(colorsys, ONE_THIRD=0.3)
        with mock.patch("string.digits", "01"):
            same(look)
            same(lambda: colorsys.hls_to_rgb(0.3, 0.5, 1))
        same(look)
        """,
    ),
    "a patch of math, for a call that only computes": (
        "",
        """
        import math
        from unittest import mock
        def area(r): return math.pi * r * r
        assert [remote_call_fetch(area, n, 1) for n in (2, 3, 2)] == [math.pi] * 3
        with mock.patch("math.pi", 3):
            assert [remote_call_fetch(area, n, 1) for n in (2, 3, 2)] == [3] * 3
        assert [remote_call_fetch(area, n, 1) for n in (2, 3, 2)] == [math.pi] * 3
        """,
    ),
    "patched special methods of a library's class": (
        "",
        """
        from fractions import Fraction
        from unittest import mock
        def look(): return str(Fraction(1, 2)), repr(Fraction(1, 2)), hasattr(Fraction(1), "__l" + "en__".lower())
        same(look)
        with mock.patch.object(Fraction, "__str__", lambda self: "half"):
            same(look)
            assert fetch(str, Fraction(1, 2)) == "half"
        same(look)
        Fraction.__repr__, Fraction.__len__ = Fraction.__str__, lambda self: 2
        same(look)
        """,
    ),
    "what a library or everywhere sets in each process": (
        "import colorsys, os\ncolorsys.ONE_SIXTH = os.getpid()",
        """
        import colorsys, tempfile
        class Run:
            def __init__(self): self.tempdir = tempfile.gettempdir()
        Run()
        os.mkdir(scratch := os.path.abspath("scratch"))
        group = add_workers(LocalManager(1, env={"TMPDIR": scratch}))
        assert remote_call_fetch(lambda: Run().tempdir, group) == scratch
        def prepare(): colorsys.ONE_THIRD = os.getpid()
        everywhere(prepare)
        assert fetch(lambda: lab and colorsys.ONE_THIRD == colorsys.ONE_SIXTH == os.getpid())
        """,
    ),
    "a model that is loaded on first use stays warm": (
        """
        _model = None
        def predict(n):
            global _model
            if _model is None:
                _model = open("loads", "a", buffering=1)
                _model.write("load\\n")
            return n
        """,
        """
        for scale in range(4):
            assert run(lambda n: scale * lab.predict(n), range(8)) and fetch(lab.predict, 1)
        assert open("loads").read().count("load") <= 2
        """,
    ),
    "a patch that wraps what it replaces": (
        "",
        """
        import functools, math
        math.pow = functools.partial(math.pow, 2)
        same(lambda: math.pow(3))
        """,
    ),
    "an import finder that asks all the others": (
        "",
        """
        class Asking:
            def find_spec(self, *args):
                found = (one.find_spec(*args) for one in sys.meta_path if one is not self)
                return next(filter(None, found), None)
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), Asking())
        import wave
        same(lambda: wave.__name__)
        """,
    ),
    "what calls add to a class of the script": (
        "BASE = 0",
        """
        class Table:
            @classmethod
            def get(cls):
                if not hasattr(cls, "rows"):
                    cls.rows = [RATE, lab.BASE]
                return cls.rows
        class Holder: pass
        def held():
            if "rows" not in vars(Holder):
                Holder.rows = [RATE, lab.BASE]
            return Holder.rows
        def direct(_):
            Holder.twice = getattr(Holder, "twice", 2 * RATE)
            return Holder.twice
        for RATE, lab.BASE in ((1, 0), (2, 0), (2, 5), (1, 5)):
            assert run(lambda _: Table.get(), range(4)) == run(lambda _: held(), range(4)) == [[RATE, lab.BASE]] * 4
            assert run(direct, range(4)) == [2 * RATE] * 4
        RATE = 9
        same(lambda: (RATE, hasattr(Holder, "twice")))
        def set_up(): Holder.table = [os.sep]
        remote_call_fetch(set_up, 2)
        assert remote_call_fetch(lambda: Holder.table, 2) == [os.sep]
        made = per_worker(lambda: setattr(Holder, "model", 7))
        for os.environ["RUN"] in "12":
            assert fetch(lambda: made.get() or Holder.model) == 7
        """,
    ),
    "what a class loads on first use, or is given for good, stays": (
        "",
        """
        class Model:
            def predict(self, n):
                if not hasattr(Model, "file"):
                    Model.file = open(LOG, "a", buffering=1)
                    Model.file.write("load\\n")
                return n
        LOG = "loads"
        for scale in range(6):
            assert run(lambda n: scale * Model().predict(n), range(8)) and fetch(Model().predict, 1)
        assert open("loads").read().count("load") <= 2
        class Kept:
            def __init__(self): Kept.unit = "m"
            def look(self): return Kept.unit, Kept.home, RATE
        RATE = 1
        everywhere(lambda: setattr(Kept, "home", 7))
        kept = remote_keep(Kept, 2)
        for RATE in (2, 3):
            assert remote_call_fetch(lambda kept: Kept.look(kept.get()), 2, kept) == ("m", 7, RATE)
        """,
    ),
    "an alias into a table": (
        """
        import types
        class Row:
            def __init__(self, n): self.n = n
        LARGE, SMALL = [{"n": n, "tags": []} for n in range(20_000)], {n: [n] for n in range(5)}
        GRID = [types.SimpleNamespace(rows=(Row(n),)) for n in range(9)]
        CURRENT, PAIR, ROW = LARGE[3], SMALL[3], GRID[3].rows[0]
        AGAIN = CURRENT
        def look(n):
            CURRENT["tags"].append(1)
            seen = len(LARGE[n]["tags"]), AGAIN is LARGE[n], PAIR is SMALL[n], ROW is GRID[n].rows[0], CURRENT["n"]
            return CURRENT["tags"].pop(), seen
        """,
        """
        same(lambda: lab.look(3))
        lab.LARGE[0]["n"] = lab.SMALL[0][0] = lab.GRID[0].size = -1
        same(lambda: lab.look(3))
        lab.AGAIN = lab.CURRENT = lab.LARGE[4]
        lab.PAIR, lab.ROW = lab.SMALL[4], lab.GRID[4].rows[0]
        for n in (3, 4):
            lab.CURRENT["n"] += 1
            same(lambda: lab.CURRENT)
            same(lambda: lab.look(n))
        lab.LARGE[4] = {"n": 0, "tags": []}
        same(lambda: lab.look(4))
        lab.LARGE.insert(0, lab.CURRENT)
        same(lambda: lab.look(0))
        lab.AGAIN = lab.CURRENT = {"n": 6, "tags": []}
        same(lambda: (lab.look(0), lab.LARGE[0]))
        assert run(lambda _: lab.look(0) and None, range(3)) == [None] * 3
        """,
    ),
    "an alias into a table that calls have sorted": (
        "ROWS = [[n] for n in range(5)]\nBEST = None",
        """
        lab.BEST = lab.ROWS[1]
        remote_call_fetch(lambda: lab.ROWS.reverse(), 2)
        assert remote_call_fetch(lambda: (lab.BEST, lab.BEST is lab.ROWS[1]), 2) == ([1], True)
        """,
    ),
    "a counter that the script resets to the value that it has": (
        """
        N, _model = 0, None
        def count(_=None):
            global N, _model
            _model = _model or open("loads", "a").write("load")
            N += 1
            return N
        """,
        """
        import cloudpickle
        for _ in range(3):
            lab.N = 0
            assert [remote_call_fetch(lab.count, 2) for _ in range(3)] == [1, 2, 3]
        lab.N = 0
        same(lambda: lab.N)
        assert open("loads").read() == "load" and cloudpickle.loads(cloudpickle.dumps(lab)) is lab
        """,
    ),
    "defaults and patches": (
        "import time\nLIMIT = 1\ndef look(by=1): return by, LIMIT, time.strftime('%Y')",
        """
        from unittest import mock
        same(lab.look)
        lab.look.__defaults__ = (3,)
        with mock.patch("lab.LIMIT", 9), mock.patch("time.strftime", lambda _: "1999"):
            same(lab.look)
        same(lab.look)
        """,
    ),
    "the script assigns what everywhere has": (
        "",
        """
        def prepare():
            global SIZES
            SIZES = [1]
        everywhere(prepare)
        assert fetch(lambda: SIZES) == [1]
        SIZES = [2]
        same(lambda: SIZES)
        """,
    ),
    "the globals of code that has stayed on a worker": (
        "",
        """
        RATE, STEPS, GRID = 1, [1], bytearray(1 << 20)
        class Model:
            def look(self):
                return RATE, STEPS
            def size(self):
                return len(GRID)
        kept = remote_keep(Model, 2)
        everywhere(lambda: RATE)
        for RATE in (2, 1, 3):
            STEPS.append(RATE)
            assert remote_call_fetch(lambda kept: kept.get().look(), 2, kept) == (RATE, STEPS)
            assert run(lambda text: eval(text), ["RATE"] * 4) == [RATE] * 4
        assert remote_call_fetch(lambda kept: kept.get().size(), 2, kept) == 1 << 20
        GRID.append(0)
        assert "GRID" in str(error_of(remote_call_fetch, lambda kept: kept.get().size(), 2, kept))
        GRID = bytes(2 << 20)
        assert "GRID" in str(error_of(remote_call_fetch, lambda kept: kept.get().size(), 2, kept))
        assert remote_call_fetch(lambda kept: GRID and kept.get().size(), 2, kept) == 2 << 20
        """,
    ),
    "a call that is queued at a reload": (
        "def version(): return 'old'",
        """
        def hold():
            while not os.path.exists("go"):
                __import__("time").sleep(0.01)
        held, queued = remote_call(hold, 2), remote_call(lab.version, 2)
        pathlib.Path("lab.py").write_text("def version(): return 'edited'")
        later = remote_call(importlib.reload(lab).version, 2)
        pathlib.Path("go").touch()
        assert (queued.result(), later.result()) == ("old", "edited")
        """,
    ),
    "the umask and the locale": (
        "",
        """
        import locale
        os.umask(0o027)
        locale.setlocale(locale.LC_NUMERIC, "C.UTF-8")
        same(lambda: (os.umask(0o027), locale.setlocale(locale.LC_NUMERIC)))
        """,
    ),
    "items that hold one dict": (
        "",
        """
        tagged = run(lambda shared, n: shared.setdefault("first", n), [{}] * 200, range(200), batch_size=50)
        assert tagged == list(range(200))
        """,
    ),
    "a map that only fills a copy": (
        "",
        """
        squares = [0] * 4
        def store(n):
            squares[n] = n * n
        def save(n):
            squares[n] = pathlib.Path(f"{n}.txt").write_text("kept")
        assert "only changes squares" in str(error_of(run, store, range(4)))
        assert run(save, range(4)) == [None] * 4
        """,
    ),
    "a memory map that changes while calls wait": (
        "",
        """
        import numpy as np
        frame, sums = np.memmap("frame.dat", "i8", "w+", shape=3), []
        for frame[:] in range(30):
            sums.append(remote_call(np.sum, 2, frame))
        assert [one.result() for one in sums] == list(range(0, 90, 3))
        """,
    ),
    "an included file that changes": (
        "",
        """
        os.mkdir("far")
        (note := pathlib.Path("note.txt")).write_text("")
        group = add_workers(LocalManager(1, cwd="far", include=["note.txt"]))
        read = [note.write_text(text) and remote_call(note.read_text, group) for text in "aba"]
        assert [one.result() for one in read] == list("aba")
        """,
    ),
    "a global generator that the script seeds": (
        "",
        """
        import random
        def draws():
            random.seed(5)
            return [*run(lambda _: random.random(), range(9)), random.random()]
        assert (first := draws()) == draws() and len(set(first)) == 10
        class Dice:
            def roll(self):
                return random.random()
        def roll(dice):
            return dice.roll()
        assert len({random.seed(5) or tuple(run(roll, [Dice()] * 9)) for _ in range(2)}) == 1
        """,
    ),
}
LIBRARIES = {
    "mpmath": "mpmath.mp.dps = 40\nsame(lambda: str(mpmath.mpf(1) / 3))",
    "xarray": """
        xarray.set_options(keep_attrs=False)
        lab.DATA = xarray.DataArray([1, 2], attrs={"unit": "m"})
        same(lambda: (int(lab.DATA.sum()), (lab.DATA * 2).attrs))
    """,
    "scipy": "import scipy.constants\nscipy.constants.g = 1.62\nsame(lambda: scipy.constants.g)",
    "polars": "polars.Config.set_tbl_rows(2)\nsame(lambda: str(polars.DataFrame({'n': range(9)})))",
    "pint": """
        pint.set_application_registry(units := pint.UnitRegistry())
        units.default_system = "cgs"
        length = units.Quantity(8, "meter")
        same(lambda: length.to_base_units().magnitude)
    """,
    "jax": "jax.config.update('jax_enable_x64', True)\nsame(lambda: str(jax.numpy.ones(1).dtype))",
    "loguru": """
        loguru.logger.remove()
        loguru.logger.add(seen := __import__("io").StringIO(), format="{message}")
        fetch(lambda: loguru.logger.info("from afar"))
        assert seen.getvalue() == "from afar\\n"
    """,
    "pandas": """
        @pandas.api.extensions.register_series_accessor("spread")
        class Spread:
            def __init__(self, series):
                self.width = int(series.max() - series.min())
        same(lambda: pandas.Series([1, 5]).spread.width)
    """,
    "torch": "lab.NET = torch.nn.Linear(2, 1)\nsame(lambda: lab.NET(torch.ones(2)).item())",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(local, name):
    module, source = PROGRAMS[name]
    local.write({"lab.py": module})
    local.run_quietly(f"{SAME}\nimport lab\nstart()\n{textwrap.dedent(source)}")


def test_patches_from_before_there_are_workers(local):
    source = """
        def prepare(): string.octdigits = os.getpid()
        everywhere(prepare)
        start()
        assert fetch(lambda: (string.digits, string.octdigits == os.getpid())) == ("01", True)
    """
    local.run_quietly(source, before="import string\nstring.digits = '01'")


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library(local, library):
    require(importlib.util.find_spec(library), f"needs {library}")
    local.write({"lab.py": ""})
    local.run_quietly(f"{SAME}\nimport lab, {library}\nstart(1)\n{textwrap.dedent(LIBRARIES[library])}")


@pytest.mark.slow
def test_coverage_sees_what_ran_on_local_workers(local):
    local.write({
        "lab.py": "def only_on_workers(n):\n    return n + 1\n",
        "main.py": "import lab, workers\nworkers.add_workers(1)\nworkers.pmap(lab.only_on_workers, [1])\n",
        ".coveragerc": "[run]\npatch = subprocess\ninclude = lab.py\n",
    })  # fmt: skip
    local.run_quietly("""
        import subprocess
        for words in ("run main.py", "combine --quiet", "report --fail-under=100"):
            subprocess.run([sys.executable, "-m", "coverage", *words.split()], check=True)
    """)


@pytest.mark.parametrize(
    ("use", "needs_all"),
    [
        ("globals()[name]", False),
        ("globals().update(name)", False),
        ("globals().get('x', 0)", False),
        ("'x' not in globals()", False),
        ("globals().get('x' + name)", True),
        ("name in globals()", True),
        ("globals()[f'a{name[0]}']", False),
        ("print(globals(), name[0])", True),
        ("[one for one in globals()]", True),
        ("[sys.modules.get('__main__') for _ in name]", True),
        ("(logging.getLogger(__name__), 'torch' in sys.modules)", False),
    ],
)
def test_all_globals_are_sent_only_where_a_missing_one_would_not_raise(use, needs_all):
    assert lookups_in(eval(f"lambda name: {use}").__code__).goes_through_all is needs_all
