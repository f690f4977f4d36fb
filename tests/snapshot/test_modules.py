"""Data in the project's modules follows the driver."""

import pytest

SETTINGS = """
    import argparse, configparser, dataclasses, os, threading
    import numpy as np

    RATE, GONE, PID = 1, "here", os.getpid()
    OPTIONS = {"offset": 0, "deep": {"levels": [1]}, "old": 1}
    SIZES, WEIGHTS, SEEN = [1, 2], np.zeros(3), {1}
    TABLE, FIELD = list(range(500)), np.zeros(5000)
    ARGS, INI, LOCK = argparse.Namespace(n=1), configparser.ConfigParser(), threading.Lock()

    @dataclasses.dataclass
    class Config:
        size: int = 1
        scale, spare = 2, 3

    CONFIG = Config()

    def step(x):
        return x

    def look(sizes=SIZES):
        return repr((
            RATE, globals().get("GONE"), globals().get("NEW"), OPTIONS, sizes, WEIGHTS, SEEN, TABLE[7], FIELD.sum(),
            ARGS, INI.sections(), CONFIG, Config.scale, hasattr(Config, "spare"), step(1),
        ))
"""
CHANGES = [
    "settings.RATE = 1.0",
    "settings.RATE = True",
    "del settings.GONE",
    "settings.NEW = pathlib.Path('a')",
    "settings.OPTIONS['offset'] = 5",
    "settings.OPTIONS['deep']['levels'].append(2)",
    "settings.OPTIONS['new'] = settings.OPTIONS.pop('old')",
    "settings.OPTIONS['offset'] = settings.OPTIONS.pop('offset')",
    "settings.SIZES[0] = 1.0",
    "settings.WEIGHTS[1] = 4",
    "settings.SEEN.add(2)",
    "settings.TABLE[7] = -1",
    "settings.FIELD[99] = 2",
    "settings.ARGS.n = 2",
    "settings.INI.add_section('run')",
    "settings.CONFIG.size = 9",
    "settings.Config.scale = 5",
    "del settings.Config.spare",
    "settings.step = lambda x: x * FACTOR",
    "FACTOR = 4",
    "settings.OPTIONS = {'fresh': []}",
    "settings.OPTIONS['fresh'].append(1)",
    "settings.RATE = 1",
]


@pytest.mark.slow
@pytest.mark.parametrize("imported", ["before", "after"])
def test_data_that_is_set_changed_in_place_or_deleted_follows(local, imported):
    local.write({"settings.py": SETTINGS})
    local.run_quietly(
        f"""
        import settings
        FACTOR = 3
        start()
        made = []
        for change in {CHANGES}:
            exec(change)
            assert run(lambda _: settings.look(), [0]) == [settings.look()], change
            made += [(remote_call(settings.look, ANY), settings.look(), change) for _ in range(12)]
        for future, expected, change in made:
            assert future.result() == expected, (change, future.result(), expected)
        start(1)
        assert set(everywhere(settings.look).values()) == {{settings.look()}}
        assert all(everywhere(lambda: settings.PID == os.getpid()).values())
        """,
        before="import settings" if imported == "before" else "",
    )


@pytest.mark.slow
def test_a_job_gets_the_data_of_its_submission(detached):
    detached.write({"settings.py": SETTINGS})
    detached.run_quietly(f"""
        import settings
        FACTOR = 3
        start()
        for change in {CHANGES}:
            exec(change)
        job, expected = registry.submit(LocalManager(1), settings.look), settings.look()
        settings.RATE = 99
        assert job.result() == expected == job.resubmit(items=[0]).result()
    """)


@pytest.mark.slow
def test_changes_before_the_library_was_imported_follow(both):
    both.write(
        {"settings.py": SETTINGS, "host.py": "import os\nLEVEL = os.getenv('LEVEL', 1)\ndef level(): return LEVEL"}
    )
    before = """
        import host, settings
        settings.RATE, settings.OPTIONS["offset"], settings.CONFIG.size, settings.NEW = 2, 3, 4, [5]
        settings.SIZES.append(6)
        del settings.GONE
        host.LEVEL = 2
    """
    source = """
        start()
        assert one(settings.look) == settings.look()
        assert run(lambda _: host.level(), range(8)) == [2] * 8
    """
    both.run_quietly(source, before=before)


CONNECTION = """
    import sqlite3
    READY, HANDLE, RATE = False, None, 1

    def query(path=":memory:"):
        global READY, HANDLE
        if not READY:
            READY, HANDLE = True, sqlite3.connect(path)
        return HANDLE.execute("select 1").fetchone()[0]

    def rate():
        return RATE
"""


def test_a_flag_does_not_arrive_without_its_handle(both):
    both.write({"db.py": CONNECTION})
    both.run_quietly("""
        import db
        db.query()
        start()
        assert one(db.rate) == 1 and run(lambda _: db.query(), range(4)) == [1] * 4
    """)


def test_a_value_that_cannot_be_sent_raises_when_it_is_used_and_blocks_no_other(both):
    both.write({"db.py": CONNECTION})
    both.run_quietly("""
        import db, sqlite3
        db.RATE, db.OTHER = 2, sqlite3.connect(":memory:")
        start()
        assert run(lambda _: db.rate(), range(8)) == [2] * 8
        error = str(error_of(one, lambda: db.OTHER.execute("select 1")))
        assert "db.OTHER" in error and "cannot be pickled" in error and "everywhere()" in error
    """)


@pytest.mark.slow
def test_size_is_no_reason_not_to_send(local):
    local.write({"store.py": "DATA = b''"})
    local.run_quietly("""
        import store
        store.DATA = bytes(101 << 20)
        start(1)
        assert fetch(lambda: len(store.DATA)) == 101 << 20
    """)


@pytest.mark.slow
def test_a_value_that_a_worker_cannot_load_raises_when_it_is_used(project):
    project.write({"store.py": "RATE, DATA = 1, None"})
    project.run("""
        import numpy, store
        store.RATE, store.DATA = 2, numpy.ones(3)
        assert fetch(lambda: store.RATE, group := add_workers(far())) == 2
        error = str(error_of(fetch, lambda: len(store.DATA), group))
        assert "store.DATA" in error and "No module named 'numpy'" in error
    """)


def test_between_everywhere_and_the_script_the_later_write_wins(local):
    local.write({
        "node.py": """
            RANK, RATE, STATE = None, 1, {"rate": 1}
            def set_up(rank):
                global RANK
                RANK = STATE["rank"] = rank
        """
    })  # fmt: skip
    local.run_quietly("""
        import node
        start()
        everywhere(lambda: node.set_up(my_id()))
        node.RATE = node.STATE["rate"] = 2
        got = everywhere(lambda: (node.RANK, node.RATE, node.STATE))
        assert got == {n: (n, 2, {"rate": 2, "rank": n}) for n in (2, 3)}, got
        node.set_up(1)
        assert set(everywhere(lambda: (node.RANK, node.STATE["rank"])).values()) == {(1, 1)}
    """)


def test_a_module_that_sets_anothers_data_does_not_undo_the_script(local):
    local.write({"settings.py": "RATE = 1", "site_settings.py": "import settings\nsettings.RATE = 5"})
    local.run_quietly("""
        import settings, site_settings
        start(1)
        settings.RATE = 7
        assert fetch(lambda: settings.RATE) == 7
        assert fetch(lambda: site_settings and settings.RATE) == 7
        settings.RATE = 1
        assert fetch(lambda: settings.RATE) == 1
    """)


def test_a_reload_resets_what_the_module_assigns_and_keeps_the_rest(local):
    local.write({"settings.py": "RATE = 1"})
    local.run_quietly("""
        import settings
        start(1)
        settings.RATE, settings.NEW = 2, 3
        assert fetch(lambda: settings.RATE) == 2
        importlib.reload(settings)
        start(1)
        assert set(everywhere(lambda: (settings.RATE, settings.NEW)).values()) == {(1, 3)}
    """)


def test_a_librarys_own_objects_and_handles_in_a_module(local):
    local.write({"tools.py": "from os import environ\nfrom sys import path\nGRID = None"})
    local.run_quietly("""
        import tools
        start(1)
        tools.environ["STEP"], tools.GRID = "1", share([1, 2])
        tools.path.append("nowhere")
        got = fetch(lambda: (tools.environ is os.environ, tools.path is sys.path, tools.GRID.get()))
        assert got == (True, True, [1, 2])
    """)


@pytest.mark.slow
def test_each_call_of_a_burst_sees_a_large_value_as_it_was(local):
    local.write({"big.py": "TABLE = [[n] for n in range(30_000)]\ndef first(): return TABLE[0][0]"})
    local.run_quietly("""
        import big
        start(1)
        burst = []
        for level in (0, 5, 0):
            big.TABLE[0][0] = level
            burst += [remote_call(big.first, ANY) for _ in range(20)]
        assert [future.result() for future in burst] == [0] * 20 + [5] * 20 + [0] * 20
    """)


def test_two_files_that_are_loaded_by_path_under_one_name(both):
    both.run_quietly("""
        import importlib.util
        start(1)
        made = []
        for factor in (2, 3, 4):
            path = pathlib.Path(f"case{factor}/model.py").resolve()
            path.parent.mkdir()
            path.write_text(f"import _thread\\nLOCK = _thread.RLock()\\ndef run(x):\\n with LOCK: return x * {factor}")
            spec = importlib.util.spec_from_file_location("model", path)
            module = sys.modules["model"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            submit = (lambda *call: registry.submit(LocalManager(1), *call)) if "registry" in globals() else None
            made += [submit(module.run, 1) if submit else remote_call(module.run, ANY, 1) for _ in range(2)]
        assert [one.result() for one in made] == [2, 2, 3, 3, 4, 4]
    """)


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_module_that_is_imported_for_what_it_registers(both, imported):
    both.write({
        "catalog.py": """
            import functools
            KINDS = {}
            class Shape: pass
            @functools.singledispatch
            def describe(value): return "thing"
            def look(): return KINDS["wide"](), describe(1), [kind.__name__ for kind in Shape.__subclasses__()]
        """,
        "by_item.py": "import catalog\ndef wide(): return 'wide'\ncatalog.KINDS['wide'] = wide",
        "by_decorator.py": "from catalog import describe\n@describe.register\ndef _(value: int): return 'number'",
        "by_subclass.py": "import catalog\nclass Ring(catalog.Shape): pass",
        "in_library.py": "import codecs\ncodecs.register_error('dots', lambda error: ('.', error.end))",
        "plots.py": "import catalog\nopen('imports', 'a').write('x')",
    })  # fmt: skip
    imports = "import catalog, by_item, by_decorator, by_subclass, in_library, plots"
    source = f"""
        {imports}
        start()
        assert one(catalog.look) == ("wide", "number", ["Ring"])
        assert one(lambda: "é".encode("ascii", "dots")) == b"."
        assert open("imports").read() == "x"
    """
    both.run_quietly(source, before=imports if imported == "before" else "")


def test_a_module_keeps_what_it_imported_before_the_script_replaced_that(local):
    local.write({
        "units.py": "def scale(): return 1\nclass Base:\n    size = 1",
        "mesh.py": "from units import Base, scale\nclass Cell(Base): pass",
    })  # fmt: skip
    local.run_quietly("""
        import units, mesh
        units.scale, units.Base = lambda: 2, dict
        start(1)
        assert fetch(lambda: units.scale()) == 2
        assert fetch(lambda: (mesh.scale(), mesh.Cell.size, units.scale(), units.Base)) == (1, 1, 2, dict)
    """)
