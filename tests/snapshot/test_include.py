"""`include=` sends packages and data files."""

import os
import re

import pytest

from managers import LocalManager
from tests.fixtures.far import write_files
from tests.support import run_script
from workers import LaunchError, add_workers, worker_ids


@pytest.mark.slow
def test_files_and_folders_are_opened_by_their_relative_paths(project, tmp_path):
    project.write({"in put/a $b.txt": "a", "in put/deep/c.txt": "c", "bin/tool": "#!/bin/sh\necho ran", "unsent": ""})
    (project.folder / "bin/tool").chmod(0o755)
    (project.folder / "in put/deep/circle").symlink_to("..")
    (tmp_path / "outside.txt").write_text("outside")
    project.run("""
        import subprocess
        group = add_workers(far(2, include=["in put/", pathlib.Path("bin/tool").absolute(), "../outside.txt"]))
        texts = pmap(lambda name: open(name).read(), ["in put/a $b.txt", "in put/deep/c.txt", "outside.txt"])
        assert texts == ["a", "c", "outside"]
        assert fetch(subprocess.check_output, group, "bin/tool") == b"ran\\n"
    """)
    assert sorted(os.listdir(project.far_folder)) == ["bin", "in put", "outside.txt"]


def test_a_file_sent_earlier_is_replaced_but_never_one_of_the_users(project):
    project.run(f"""
        for text in "first", "second":
            pathlib.Path("data.txt").write_text(text)
            assert fetch(lambda: open("data.txt").read(), add_workers(far(include="data.txt"))) == text
        pathlib.Path({str(project.far_folder / "data.txt")!r}).write_text("the user's")
        error = error_of(add_workers, far(include="data.txt"))
        assert isinstance(error, LaunchError) and "does not overwrite" in str(error), error
    """)
    assert (project.far_folder / "data.txt").read_text() == "the user's"


@pytest.mark.slow
def test_a_copy_that_earlier_work_left_is_not_taken_for_the_scripts_file(project):
    project.run("""
        pathlib.Path("data.txt").write_text("old")
        assert fetch(lambda: open("data.txt").read(), add_workers(far(include="data.txt"))) == "old"
        pathlib.Path("data.txt").write_text("new")
        group = add_workers(far())
        assert "Add include=['data.txt']" in str(error_of(fetch, lambda: open("data.txt").read(), group))
        assert "include=" in error_of(fetch, lambda: open("other.txt"), group).__notes__[0]
    """)


@pytest.mark.slow
def test_a_copy_that_earlier_work_left_is_refused_to_compiled_readers_programs_and_jobs(project):
    project.write({"tool/__init__.py": "", "tool/main.py": "print(1)"})
    project.run("""
        import sqlite3, subprocess, tool.main
        from managers import LocalManager
        from workers import Registry
        def compiled(): return sqlite3.connect("data.csv").close()
        def program(): return subprocess.check_output(["cat", "data.csv"], text=True)
        def plain(): return open("data.csv").read()
        def job(f=plain, **options):
            manager = LocalManager(1, cwd=far().cwd, env=far().env, **options)
            return Registry("runs").submit(manager, f).result()

        pathlib.Path("data.csv").write_text("old")
        assert fetch(plain, add_workers(far(include="data.csv"))) == "old"
        pathlib.Path("data.csv").write_text("new")
        group = add_workers(far())
        for error in error_of(fetch, compiled, group), error_of(fetch, program, group), error_of(job):
            assert "Add include=['data.csv']" in str(error), error
        assert job(include="data.csv") == "new"

        def module(): return tool.main and subprocess.check_output([sys.executable, "tool/main.py"])
        assert fetch(module, add_workers(far(include="tool"))) == job(module, include="tool") == b"1\\n"
    """)


@pytest.mark.slow
def test_packages_come_with_their_data_and_their_version(project):
    project.write({
        "mine/__init__.py": "import pathlib\ndef read(): return (pathlib.Path(__file__).parent / 'k.txt').read_text()",
        "mine/k.txt": "k",
    })  # fmt: skip
    write_files(project.far_folder, {"mine/__init__.py": "# an older checkout"})
    project.run("""
        import importlib.metadata, mine, tqdm
        group = add_workers(far(include=["mine", "tqdm"]))
        for _ in range(2):
            assert fetch(mine.read, group) == "k"
            assert fetch(lambda: list(tqdm.tqdm([1], disable=True)), group) == [1]
            assert fetch(importlib.metadata.version, group, "tqdm") == tqdm.__version__
            error_of(fetch, os._exit, group, 1)
    """)
    assert (project.far_folder / "mine/__init__.py").read_text() == "# an older checkout"


@pytest.mark.parametrize(
    ("include", "complaint"),
    [
        ("nope.csv", "neither a file or folder .* nor a package"),
        ("tqdm.csv", "neither a file or folder"),
        ([""], "neither a file or folder"),
        ("psutil", "not pure Python"),
        ("huge", "over the limit of 100 MiB"),
        (["../a/same", "../b/same"], "would send both"),
    ],
)
def test_what_cannot_be_sent_is_refused_before_the_launch(cluster, tmp_path, monkeypatch, include, complaint):
    write_files(tmp_path, {"here/huge": "", "a/same": "a", "b/same": "b"})
    monkeypatch.chdir(tmp_path / "here")
    os.truncate("huge", 101 << 20)
    with pytest.raises(LaunchError, match=complaint):
        add_workers(LocalManager(1, include=include))
    assert not worker_ids()


@pytest.mark.parametrize(
    ("include", "mode"), [("data", 0o000), ("data", 0o600), ("data/closed", 0o300), ("mine", 0o000)]
)
@pytest.mark.slow
def test_a_folder_that_cannot_be_read_is_refused(tmp_path, include, mode):
    write_files(tmp_path, {"data/closed/a": "", "lib/mine/__init__.py": "", "lib/mine/closed/a": ""})
    (tmp_path / "data/dead link").symlink_to("nowhere")
    script = f"""
        import sys
        from managers import LocalManager
        from workers import *
        sys.path.append("lib")
        add_workers(LocalManager(1, include={include!r}))
    """
    run_script(tmp_path, script)
    for folder in tmp_path.glob("**/closed"):
        folder.chmod(mode)
    no_privilege = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    told = run_script(tmp_path, script, prefix=no_privilege, check=False).stderr
    assert re.search(r"LaunchError: .*include= cannot send .*closed.*, which cannot be read: Permission denied", told)
