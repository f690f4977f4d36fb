"""Workers run the version that the driver has imported."""

import textwrap

import pytest

from tests.fixtures.far import write_files
from tests.support import run_script

HELPER = """
    import functools

    def value():
        return 1

    @functools.cache
    def cached():
        return 1

    class Base:
        def value(self):
            return 1
"""
USER = """
    from helper import Base, cached, value
    STATE = None

    class Derived(Base):
        pass

    def values():
        return value(), cached(), Derived().value()
"""
EDIT = """
def edit(name, old, new):
    path = pathlib.Path(name)
    path.write_text(path.read_text().replace(old, new))

def on_all(function):
    return {fetch(function, id) for id in workers.worker_ids()}

sys.dont_write_bytecode = True  # or the driver itself could miss so quick an edit
"""


def run(project, source):
    project.write({"helper.py": HELPER, "user.py": USER})
    return project.run(EDIT + textwrap.dedent(source))


@pytest.mark.slow
def test_a_reload_reaches_every_worker_before_the_next_call(project):
    source = """
        import helper, user
        add_workers(far()), add_workers(1)
        everywhere(lambda: setattr(user, "STATE", "kept"))
        for n in range(1, 6):
            assert on_all(user.values) == {user.values()}
            edit("helper.py", f"return {n}", f"return {n + 1}")
            importlib.reload(helper)
            calls = [remote_call(helper.value, id) for id in workers.worker_ids() * 20]
            assert {call.result() for call in calls} == {n + 1}
        assert on_all(lambda: user.STATE) == {"kept"}
        assert fetch(helper.value, add_workers(far())) == 6
    """
    assert run(project, source).stderr == ""


@pytest.mark.slow
def test_an_edit_without_a_reload_reaches_no_worker(project):
    source = """
        import helper
        early = add_workers(1)
        import user
        edit("helper.py", "return 1", "return 2")
        edit("user.py", "return value()", "return 5")
        add_workers(far()), add_workers(1)
        error_of(fetch, os._exit, early, 1)
        assert on_all(user.values) == {(1, 1, 1)}
    """
    assert run(project, source).stderr == ""


def test_modules_that_are_dropped_and_imported_again_follow(project):
    project.write({"pkg/__init__.py": "from .part import K\ndef value(): return K", "pkg/part.py": "K = 1"})
    source = """
        import pkg
        add_workers(far())
        assert on_all(pkg.value) == {1}
        edit("pkg/part.py", "1", "2")
        del sys.modules["pkg"], sys.modules["pkg.part"]
        import pkg
        assert on_all(pkg.value) == {2}
    """
    run(project, source)


def test_a_module_that_only_workers_import_follows_the_disk_after_a_failure_or_at_add_workers(project):
    project.write({"lazy.py": "K = 1 / 0"})
    source = """
        def value():
            import lazy
            return lazy.K

        group = add_workers(far())
        assert isinstance(error_of(fetch, value, group), ZeroDivisionError)
        edit("lazy.py", "1 / 0", "1")
        assert on_all(value) == {1}
        edit("lazy.py", "1", "2")
        add_workers(1)
        assert on_all(value) == {2}
    """
    run(project, source)


def test_a_reload_that_fails_costs_no_worker_and_never_leaves_the_old_code(project):
    source = """
        import helper
        group = add_workers(far())
        assert on_all(helper.value) == {1}
        edit("helper.py", "import functools", "import functools (")
        assert isinstance(error_of(importlib.reload, helper), SyntaxError)
        assert on_all(helper.value) == {1}
        edit("helper.py", "import functools (", "import functools; open('user.py').close()")
        importlib.reload(helper)
        assert "FileNotFoundError" in str(error_of(fetch, helper.value, group))
        edit("helper.py", "; open('user.py').close()", "")
        importlib.reload(helper)
        assert on_all(helper.value) == {1}
    """
    run(project, source)


@pytest.mark.slow
def test_ipythons_autoreload_is_followed(project, tmp_path):
    source = f"""
        os.environ["IPYTHONDIR"] = {str(tmp_path / "ipython")!r}
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance(user_ns=dict(globals()))
        for cell in [
            "add_workers(far())",
            "%load_ext autoreload",
            "%autoreload 2",
            "import helper, user",
            "assert on_all(helper.value) == {{1}} and on_all(user.values) == {{(1, 1, 1)}}",
            "edit('helper.py', 'return 1', 'return 2'); os.utime('helper.py', (0, os.stat('helper.py').st_mtime + 5))",
            "assert helper.value() == 2",
            "assert on_all(helper.value) == {{2}} and on_all(user.values) == {{(2, 2, 2)}}",
        ]:
            shell.run_cell(cell).raise_error()
    """
    run(project, source)


@pytest.mark.slow
def test_a_function_from_before_a_new_import_stays_as_it_is_in_the_script(project):
    source = """
        import helper, user
        add_workers(far())
        assert on_all(user.values) == {(1, 1, 1)}
        for old, new in ("return 1", "return K"), ("K = 2", "K = 3"):
            edit("helper.py", "import functools\\n", "import functools; K = 2\\n")
            edit("helper.py", old, new)
            del sys.modules["helper"]
            import helper
            assert on_all(user.values) == {user.values()} and on_all(helper.value) == {helper.K}
    """
    run(project, source)


@pytest.mark.slow
def test_a_reload_gives_no_function_the_code_of_another(project):
    project.write({
        "ways.py": "K = 1\ndef slow(): return 'slow'\ndef fast(): return 'fast'\ndef moved(): return K\nbest = slow\n",
        "other.py": "OWN = 1\ndef moved(): return OWN",
        "caller.py": "from ways import moved, slow\ndef both(): return slow(), moved()",
    })  # fmt: skip
    source = """
        import caller, ways
        add_workers(far())
        assert on_all(caller.both) == {("slow", 1)}
        edit("ways.py", "best = slow", "best = fast")
        edit("ways.py", "def moved(): return K", "from other import moved")
        importlib.reload(ways)
        assert on_all(caller.both) == {("slow", 1)}
        assert on_all(lambda: ways.best()) == {"fast"}
    """
    run(project, source)


@pytest.mark.slow
def test_an_edit_before_the_first_workers_does_not_reach_them(project):
    source = """
        import helper, user
        edit("helper.py", "return 1", "return 22")
        add_workers(far()), add_workers(1)
        assert on_all(user.values) == {(1, 1, 1)}
        importlib.reload(helper)
        add_workers(1)
        assert on_all(helper.value) == {helper.value()} == {22}
    """
    assert run(project, source).stderr == ""


@pytest.mark.parametrize(("old", "new"), [("return 1", "return 22"), ("import", "# moved\nimport")])
def test_an_edit_before_the_library_was_imported_changes_no_answer(tmp_path, old, new):
    write_files(tmp_path, {"helper.py": HELPER})
    source = f"""
        import helper, pathlib
        pathlib.Path("helper.py").write_text(pathlib.Path("helper.py").read_text().replace({old!r}, {new!r}))
        from workers import WorkersError, add_workers, everywhere
        add_workers(2)
        got = everywhere(lambda: (helper.value(), helper.Base().value()))
        assert set(got.values()) == {{(1, 1)}}
        try:
            assert set(everywhere(lambda: helper.cached()).values()) == {{1}}
        except WorkersError as error:
            assert "helper.cached cannot be used" in str(error) and {new!r} == "return 22"
    """
    assert run_script(tmp_path, source).stderr == ""
