"""Programs that need none of the driver's state stay right, and quiet."""

import pytest

PROGRAMS = {
    "a registry that imports fill": (
        {
            "units.py": "class Unit:\n by_name = {}\n def __init__(s, n): s.n = 1; s.by_name[n] = s\nHOOKS = {}",
            "si.py": """
                import os, units
                METER, TABLE = units.Unit("m"), []
                units.HOOKS["size"] = lambda: len(TABLE)
                units.PID = os.getpid()
                def look():
                    TABLE[:] = [1, 2]
                    return units.Unit.by_name["m"] is METER, units.HOOKS["size"](), units.PID == os.getpid()
            """,
        },
        "import si, units\nstart()\nassert one(lambda: units.HOOKS['size']()) == 0 and one(si.look) == (1, 2, 1)",
    ),
    "set up on first use": (
        {
            "db.py": """
                import os
                _rows, _owner = [], None
                def owner(_):
                    global _owner
                    if _owner is None:
                        _owner = os.getpid()
                    return _owner == os.getpid()
            """
        },
        "import db\ndb.owner(0)\nstart()\nassert all(run(db.owner, range(4)))",
    ),
    "a handler that the module reads": (
        {
            "fit.py": """
                import logging
                class Seen(logging.Handler):
                    records = []
                    def emit(self, record): self.records.append(record.getMessage())
                log = logging.getLogger("fit")
                log.addHandler(Seen())
                log.addFilter(lambda record: setattr(record, "msg", f"[fit] {record.msg}") or True)
                def fit(): return log.warning("slow") or Seen.records
            """
        },
        "import fit\nstart()\nassert one(fit.fit) == ['[fit] slow'] == fit.Seen.records",
    ),
    "a cache that the script clears": (
        {},
        """
        import functools
        read = functools.cache(lambda: open("value").read())
        start(1)
        for text in "12":
            pathlib.Path("value").write_text(text)
            read.cache_clear()
            assert one(read) == text
        """,
    ),
    "streams of its own making": (
        {},
        """
        import numpy as np, random
        root, own = np.random.PCG64(42), {"rng": random.Random()}
        def draw(n):
            own["rng"].seed(n)
            return np.random.Generator(root.jumped(n)).random(), own["rng"].random()
        start()
        assert run(draw, range(8)) == list(map(draw, range(8)))
        """,
    ),
    "an import in the middle of a call": (
        {"config.py": "STEPS = []", "helper.py": ""},
        """
        import helper, config
        config.STEPS.append("load")
        def fit():
            config.STEPS.append("fit")
            import helper
            return config.STEPS
        start()
        assert one(fit) == ["load", "fit"]
        """,
    ),
    "two names for one object": (
        {"modes.py": "FAST, EXACT = {'n': 1}, {'n': 2}\ncurrent = FAST"},
        "import modes\nmodes.current = modes.EXACT\nstart()\nassert one(lambda: modes.current is modes.EXACT)",
    ),
    "a word that happens to be a global": (
        {},
        """
        class Loud:
            def __reduce__(self):
                print("pickled", file=sys.stderr)
                return int, ()
        data, evaluate = Loud(), abs
        def simulate():
            "Simulate data with noise ~ N(0, 1), see @data."
            return {"data": evaluate(1)}
        start()
        assert one(simulate) == {"data": 1}
        """,
    ),
    "levels after dictConfig": (
        {},
        """
        import logging.config
        start()
        for level in (10, 20, 30):
            logging.config.dictConfig({"version": 1}) if level == 10 else None
            logging.getLogger("fit").setLevel(level)
            assert one(lambda: logging.getLogger("fit").level) == level
        """,
    ),
    "a job's own workers": (
        {"config.py": "OUT = 'default'"},
        """
        import config
        config.OUT = "b"
        job = lambda: add_workers(1) and pmap(lambda _: config.OUT, [0])
        assert Registry("runs").submit(LocalManager(1), job).result() == ["b"]
        """,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_the_scripts_answer(local, name):
    files, source = PROGRAMS[name]
    local.write(files)
    local.run_quietly(source)


def test_a_module_that_imports_the_library_is_watched_from_its_own_end(local):
    local.write({"sim.py": "import time, workers\nBEGAN, CLOCK = time.time(), {'at': time.time()}"})
    source = "start()\nassert one(lambda: (sim.BEGAN, sim.CLOCK['at']))[1] == 5"
    local.run_quietly(source, before="import sim\nsim.CLOCK['at'] = 5")


def test_a_value_that_an_early_module_computes_in_a_function_is_the_workers(local):
    local.write({"gpu.py": "import os\nPID = None\ndef find():\n global PID\n PID = os.getpid()\nfind()"})
    local.run_quietly("start()\nassert one(lambda: gpu.PID == os.getpid())", before="import gpu")


@pytest.mark.parametrize(
    ("module", "work", "different"),
    [
        ("N = None\ndef init():\n global N\n if N is None: N = 1\ndef get(_): return N + 1", "model.init()", 1),
        ("import random\nrandom.seed(0)\ndef get(_): return random.random()", "", 8),
        ("def get(_): return NOISE[0].random()", "model.NOISE = [__import__('random').Random(1)]", 8),
    ],
)
def test_what_the_script_has_set_up_or_seeded(local, module, work, different):
    local.write({"model.py": module})
    local.run_quietly(f"import model\n{work}\nstart()\nassert len(set(run(model.get, range(8)))) == {different}")


def test_an_object_that_an_iterator_changes_late_is_sent_as_it_was_yielded(local):
    local.run_quietly("""
        class Mesh:
            level = 0

        def items(mesh):
            for n in range(300):
                mesh.level = n // 290
                yield mesh, n

        start()
        assert pmap(lambda item: item[0].level, items(Mesh())) == [0] * 290 + [1] * 10
    """)
