"""The project's modules come from the driver."""

import pytest

from tests.fixtures.far import write_files

PACKAGE = {
    "pkg/__init__.py": "from . import near",
    "pkg/near.py": """
        def total(x):
            from .deep.lazy import K
            import space.inner.leaf, alone
            return x + K + space.inner.leaf.K + alone.K

        def fail():
            raise ValueError("on purpose")  # the driver's line
    """,
    "pkg/deep/__init__.py": "",
    "pkg/deep/lazy.py": "from ..sibling import K",
    "pkg/sibling.py": "K = 100",
    "space/inner/leaf.py": "K = 20",
    "alone.py": "K = 3",
}


def test_lazy_relative_and_namespace_imports_follow_also_to_a_new_runner(project):
    project.write(PACKAGE)
    project.run("""
        import pkg
        group = add_workers(far())
        assert not fetch(os.path.exists, group, pkg.__file__)
        assert pmap(pkg.near.total, [0, 1000]) == [123, 1123]
        assert "space" not in sys.modules
        assert "the driver's line" in str(error_of(fetch, pkg.near.fail, group).__cause__)
        assert str(error_of(fetch, importlib.import_module, group, "pkg.nope")) == "No module named 'pkg.nope'"
        error_of(fetch, os._exit, group, 1)
        assert fetch(pkg.near.total, group, 0) == 123
    """)
    assert not list(project.far_folder.iterdir())


@pytest.mark.parametrize("place", ["far_folder", "far_packages"])
def test_the_workers_own_file_is_used_only_if_identical(project, place):
    project.write(PACKAGE)
    own = getattr(project, place)
    write_files(own, PACKAGE | {"pkg/sibling.py": "K = 900", "pkg/near.py": "# another line\n" * 20})
    project.run(f"""
        import pkg
        group = add_workers(far())
        assert fetch(pkg.near.total, group, 0) == 123
        assert fetch(lambda: sys.modules["alone"].__file__, group) == {str(own / "alone.py")!r}
        assert "the driver's line" in str(error_of(fetch, pkg.near.fail, group).__cause__)
    """)
    assert (own / "pkg/sibling.py").read_text() == "K = 900"


def test_editable_installs_and_later_paths_are_part_of_the_project(project):
    project.write({"src/mapped/__init__.py": "", "src/mapped/part.py": "K = 1", "later/added.py": "K = 2"})
    project.run("""
        import importlib.util

        class Editable:
            def find_spec(name, path=None, target=None):
                if name == "mapped":
                    return importlib.util.spec_from_file_location(name, os.path.abspath("src/mapped/__init__.py"))

        def total():
            import added, mapped.part
            return added.K + mapped.part.K

        groups = add_workers(far()), add_workers(1)
        sys.meta_path.append(Editable)
        sys.path.append("later")
        assert [fetch(total, group) for group in groups] == [3, 3]
    """)


def test_a_project_module_may_have_a_name_of_the_standard_library(project):
    project.write({"statistics.py": "def mine(): return 7"})
    project.run("""
        import statistics
        assert [fetch(statistics.mine, add_workers(manager)) for manager in (far(), 1)] == [7, 7]
    """)


def test_threads_and_a_driver_that_is_still_importing_do_not_block_each_other(project):
    project.write({f"m{n}.py": f"K = {n}" for n in range(8)})
    project.write({
        "sweep.py": """
            import importlib, workers
            from concurrent.futures import ThreadPoolExecutor

            def load(n):
                return importlib.import_module(f"m{n}").K

            def total():
                with ThreadPoolExecutor(8) as threads:
                    return sum(threads.map(load, range(8)))
        """,
        "outer.py": "import sweep, workers\nTOTAL = workers.remote_call_fetch(sweep.total, workers.ANY)",
    })  # fmt: skip
    project.run("""
        add_workers(far())
        import outer
        assert outer.TOTAL == 28
    """)


@pytest.mark.slow
def test_workers_started_by_hand_get_modules_and_included_files(project):
    project.write({"helper.py": "def read(): return open('table.csv').read()", "table.csv": "1,2"})
    project.run(f"""
        import helper, subprocess
        manager = ExternalManager(include="table.csv")
        group = workers.Cluster(listen="127.0.0.1").add_workers(manager)
        start = [sys.executable, "-c", "import sys, workers; workers.start_worker(sys.argv[1])", manager.address]
        with subprocess.Popen(start, stdin=subprocess.PIPE, cwd={str(project.far_folder)!r}, text=True) as worker:
            print(manager.cookie, file=worker.stdin, flush=True)
            with group:
                assert fetch(helper.read, group.wait(1, timeout=60)) == "1,2"
    """)


def installed(name, version, source):
    return {
        f"{name}/__init__.py": source,
        f"{name}_dist-{version}.dist-info/METADATA": f"Name: {name}-dist\nVersion: {version}\n",
        f"{name}_dist-{version}.dist-info/RECORD": f"{name}/__init__.py,,\n",
    }


@pytest.mark.slow
def test_errors_name_the_installed_packages_that_differ(project):
    shapes = "class Shape: pass"
    write_files(project.folder / "target", installed("older", "2.0", shapes) | installed("absent", "3.1", shapes))
    write_files(project.far_packages, installed("older", "1.4", ""))
    output = project.run(
        """
        import absent, older
        group = add_workers(far())

        def lazy(_):
            import absent

        print(error_of(fetch, id, group, older.Shape()), error_of(fetch, id, group, absent.Shape()), sep="\\0")
        print("", error_of(fetch, lazy, group, 0), error_of(pmap, lazy, [0]), sep="\\0")
        """,
        PYTHONPATH=str(project.folder / "target"),
    ).stdout
    differs, *missing = output.split("\0")
    python = project.bare_python
    assert f"older-dist differs: 2.0 on the driver, but 1.4 for the worker's interpreter, {python}" in differs
    assert len(missing) == 3
    for text in missing:
        assert "absent-dist differs: 3.1 on the driver, but it is not installed" in text
        assert str(python) in text
