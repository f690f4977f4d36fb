"""Where files go, how often, and what is left of them afterwards."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.files.support import run_in
from tests.support import wait_until, write_script


def test_a_file_that_the_worker_sees_is_not_copied(project):
    run_in(project, "local", """
        Path("deck").write_text("x" * 9000)
        assert fetch(os.fspath, 2, File("deck")) == os.path.abspath("deck")
        assert fetch(lambda file: file, 2, File("deck")) == File("deck")
        inode = pmap(lambda _: Path("out").touch() or os.stat("out").st_ino, [0], folder="run")
        assert inode == [os.stat("run/out").st_ino] and not list(Path(os.environ["TMPDIR"]).glob("*/files/*"))
    """)  # fmt: skip


@pytest.mark.slow
def test_a_host_gets_the_same_contents_once(project):
    run_in(project, "far", """
        for name in "ab":
            Path(name).write_bytes(bytes(3_000_000))
        look = lambda file: (os.path.basename(file), os.stat(file).st_ino)
        found = pmap(look, [File("a"), File("b")] * 4, batch_size=1)
        assert [name for name, _ in found] == ["a", "b"] * 4 and len({inode for _, inode in found}) == 1
    """)  # fmt: skip


def test_files_go_from_call_to_call(project):
    run_in(project, "far", """
        def make(name):
            Path(name).write_text(name * 9000)
            return File(name)

        def outer(other):
            os.chdir(__import__("tempfile").mkdtemp())
            theirs = fetch(make, other, "n")
            return fetch(File.read_text, other, make("m"))[0], theirs.read_text()[0]

        first = remote_call(make, 2, "a")
        assert fetch(lambda file: (os.path.isabs(file), file.read_text()[0]), 3, first) == (True, "a")
        assert fetch(lambda shared: shared.get().read_text()[0], 3, share(File("a"))) == "a"
        assert fetch(outer, 2, 3) == ("m", "n") and not os.path.exists("n")
    """)  # fmt: skip


def test_the_cache_of_a_host_is_bounded(project):
    run_in(project, "far", """
        everywhere(lambda: setattr(importlib.import_module("workers.files.cache"), "_MOST_BYTES", 100_000))
        for number in range(12):
            Path("deck").write_text(f"{number:30000}")
            assert int(fetch(File.read_text, 2, File("deck"))) == number
        assert len(list(Path(os.environ["TMPDIR"]).glob("*/files/*"))) == 3
    """)  # fmt: skip


@pytest.mark.parametrize("victim", ["script", "supervisor", "everything"])
@pytest.mark.slow
def test_no_scratch_folder_is_left_after_a_kill(tmp_path, victim):
    # The workers of a named map use their host's temporary folder, and others one beside the script.
    source = f"""
        import os
        from workers import *
        add_workers(1)
        work = Command("echo $PWD $PPID > " + os.path.abspath("where") + "; exec sleep {{}}")
        pmap(work, [int(input())], folder="runs/{{}}", name={None if victim == "script" else "named"!r})
    """
    (tmp_path / "tmp").mkdir()
    argv, where = [sys.executable, write_script(tmp_path, source)], tmp_path / "where"
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path / "tmp")}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, **options) as script:
        try:
            script.stdin.write(b"60\n")
            script.stdin.flush()
            scratch, runner = wait_until(lambda: where.exists() and where.read_text().split())
            whole = psutil.Process(script.pid).children(recursive=True)
            victims = {"script": [script], "supervisor": [psutil.Process(int(runner)).parent()], "everything": whole}
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in victims[victim]:
                    process.send_signal(number)
            if victim == "everything":
                script.kill()
                wait_until(lambda: not any(one.is_running() for one in whole))
                assert os.path.exists(scratch)
                subprocess.run(argv, input=b"0", check=True, **options)
            wait_until(lambda: not os.path.exists(os.path.dirname(scratch)))
        finally:
            script.kill()


@pytest.mark.slow
def test_outputs_wait_in_a_named_cluster_and_inputs_outlast_their_script(desk):
    (desk.folder / "deck").write_text("x" * 9000)
    desk.work("""
        def count(deck, x):
            hold(os.path.join(HERE, "gate"))
            pathlib.Path("out").write_text(str(len(deck.read_text()) + x))

        def make():
            hold("gate")
            os.chdir(os.path.dirname(os.environ["XDG_STATE_HOME"]) + "/state")
            pathlib.Path("made").write_text(DECK.read_text()[:2])
            return File("made")

        HERE, DECK = os.getcwd(), File("deck")
        remote_map(count, [DECK] * 3, range(3), folder="runs/{1}", name="map")
        cluster.saved["call"] = remote_call(make, ANY)
    """)
    (desk.folder / "deck").unlink()
    desk.open()
    desk.wait_for(maps=[["map", 3, 3]])
    assert not (desk.folder / "runs").exists()
    desk.run("""
        cluster = attach("scan")
        cluster.saved["map"].wait()
        assert [pathlib.Path(f"runs/{x}/out").read_text() for x in range(3)] == ["9000", "9001", "9002"]
        assert cluster.saved["call"].result().read_text() == "xx"
    """)
    assert not list(desk.home.glob("outbox/*/*"))
    wait_until(lambda: not list(desk.home.glob("files/*")))


@pytest.mark.slow
def test_a_file_that_one_stage_makes_reaches_the_next(desk):
    source = """
        def make(x):
            pathlib.Path(f"made-{x}").write_text(str(x))
            return File(f"made-{x}")

        made = remote_map(make, [1, 2], name="made")
        print(remote_map(lambda file: file.read_text(), made, name="read").result())
    """
    assert desk.work(source).stdout == "['1', '2']\n"
