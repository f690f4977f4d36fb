"""A project's imports cost a few round trips in all, and give the same code as if each were asked for."""

import pytest

COUNTING = """
        from workers.driver.driver import Driver
        asked, answer = [], Driver.answer
        Driver.answer = lambda self, request: asked.append(type(request).__name__) or answer(self, request)
        group = add_workers(far())
        asked.clear()
"""
NUMBERS = range(100)
FLAT = {f"m{n}.py": f"try: import absent{n}\nexcept ImportError: K = {n}" for n in NUMBERS}
PLUG_INS = {"pkg/__init__.py": "", **{f"pkg/m{n}.py": f"K = {n}" for n in NUMBERS}}
REGISTERING = {f"pkg/m{n}.py": f"import pkg\npkg.FOUND['{'x' * 40}{n}'] = K = {n}" for n in NUMBERS}
BY_NAME = "lambda: sum(importlib.import_module(f'{}m{{n}}').K for n in range(100))"


@pytest.mark.parametrize(
    ("files", "in_the_script", "function"),
    [
        (FLAT, "[importlib.import_module(f'm{n}') for n in range(100)]", BY_NAME.format("")),
        (PLUG_INS, "", BY_NAME.format("pkg.")),
        (
            {f"deep/d{n}/__init__.py": f"K = {n}" for n in NUMBERS}
            | {"top.py": "import middle", "middle.py": "\n".join(f"import deep.d{n}" for n in NUMBERS)},
            "",
            "lambda: sum(getattr(__import__('top').middle.deep, f'd{n}').K for n in range(100))",
        ),
        (REGISTERING | {"pkg/__init__.py": "FOUND = {}"}, f"({BY_NAME.format('pkg.')})()", BY_NAME.format("pkg.")),
    ],
    ids=["imported by the script", "plug-ins", "imported by workers alone", "each import changes the state"],
)
def test_a_hundred_modules_cost_a_few_round_trips(project, files, in_the_script, function):
    project.write(files)
    project.run(f"""
        {in_the_script}{COUNTING}
        assert fetch({function}, group) == 4950
        waited_for = [name for name in asked if name != "TookModule"]
        assert len(waited_for) <= 8, waited_for
    """)


@pytest.mark.slow
def test_so_do_the_parts_of_the_library_that_a_worker_was_not_launched_with(project):
    project.write({"job.py": "from workers import pmap, add_workers\ndef run(): return pmap(abs, [-1])"})
    project.run(f"""
        import job{COUNTING}
        assert fetch(job.run, group) == [1] and len(asked) <= 12, asked
    """)


@pytest.mark.slow
def test_a_module_that_was_sent_ahead_but_not_imported_can_still_be_edited(project):
    project.write(
        {"a.py": "import b", "b.py": "import c\ndef never():\n    import d", "c.py": "K = 1", "d.py": "K = 1"}
    )
    done = project.run("""
        group = add_workers(far())
        assert fetch(lambda: __import__("a").b.c.K, group) == 1
        pathlib.Path("d.py").write_text("K = 22")
        assert fetch(lambda: __import__("d").K, group) == 22
        import c
        pathlib.Path("c.py").write_text("K = 33")
        importlib.reload(c)
        assert fetch(lambda: __import__("a").b.c.K, group) == 33
    """)
    assert done.stderr == ""


def test_a_module_that_is_edited_between_being_sent_and_imported_is_run_again(project):
    project.write({"a.py": "import b", "b.py": "def later():\n    import c", "c.py": "K = 1"})
    project.run("""
        def import_around_an_edit():
            import a
            fetch(pathlib.Path("c.py").write_text, 1, "K = 22")
            a.b.later()

        fetch(import_around_an_edit, group := add_workers(far()))
        while fetch(lambda: importlib.import_module("c").K, group) != 22:
            pass
    """)


@pytest.mark.parametrize(
    ("edit", "check"),
    [
        ("write_text('K = 22')", "fetch(edit_and_import, 2) == 22"),
        ("unlink()", "type(error_of(fetch, edit_and_import, 2)) is ModuleNotFoundError"),
    ],
)
def test_a_call_that_changes_a_module_and_then_imports_it_sees_the_change(project, edit, check):
    project.write({"a.py": "import b", "b.py": "def later():\n    import c\n    return c.K", "c.py": "K = 1"})
    project.run(f"""
        def edit_and_import():
            import a
            pathlib.Path("c.py").{edit}
            return a.b.later()

        add_workers(1)
        assert {check}
    """)
