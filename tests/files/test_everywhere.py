"""File, folder= and Command give the same on local workers, far ones, in named maps and in detached jobs."""

import pytest

from tests.files.support import STORED, run_in, ways


@ways()
def test_a_program_and_its_decks_go_out_and_its_folders_come_back(project, way):
    run_in(project, way, r"""
        Path("solver").write_text(
            '#!/bin/sh\ncat "$1" mesh/big | wc -c > "size é.txt"; chmod 750 size*; echo "$2"; mkdir mesh/new'
        )
        os.chmod("solver", 0o755)
        Path("mesh").mkdir(), Path("mesh/big").write_bytes(os.urandom(3_000_000))
        Path("a b.in").write_text("x" * 5), Path("c.in").write_text("x" * 50_000)
        solve = Command("./solver {deck} {re:.1f}-{index}", files=["solver", "mesh"])
        cases = [{"deck": File("a b.in"), "re": 1}, {"deck": File("c.in"), "re": 2}]
        done = run(solve, cases, folder="runs/{deck.stem}")
        assert [(one.returncode, one.stdout) for one in done] == [(0, "1.0-0\n"), (0, "2.0-1\n")]
        assert tree("runs/a b") == {"size é.txt": "3000005\n", "stdout.txt": "1.0-0\n", "stderr.txt": ""}
        assert tree("runs/c")["size é.txt"] == "3050000\n" and sorted(os.listdir("runs")) == ["a b", "c"]
        assert os.stat("runs/c/size é.txt").st_mode & 0o777 == 0o750 and os.listdir("runs/c/mesh") == ["new"]
    """)  # fmt: skip


@ways()
def test_a_function_runs_in_an_empty_folder_with_all_its_output(project, way):
    run_in(project, way, """
        Path("table.txt").write_text("7" + " " * 9000)
        TABLE = File("table.txt")

        def simulate(x):
            assert sorted(os.listdir()) == ["stderr.txt", "stdout.txt"] and os.path.basename(TABLE) == "table.txt"
            print("python", flush=True), os.system("echo child; echo oops >&2")
            Path("out").write_text(str(x * int(TABLE.read_text())))
            os.symlink(os.path.abspath("out"), "link")
            return File("out")

        assert run(simulate, [1, 2], folder=lambda x: f"runs/x{x}") == [File("runs/x1/out"), File("runs/x2/out")]
        printed = {"stdout.txt": "python\\nchild\\n", "stderr.txt": "oops\\n"}
        assert tree("runs/x2") == {"out": "14", "link": "14"} | printed
    """)  # fmt: skip


@ways()
@pytest.mark.slow
def test_an_item_that_fails_or_times_out_leaves_its_folder(project, way):
    run_in(project, way, """
        error = raised(run, Command("echo so far > out; echo why >&2; exit {}"), [3], folder="runs/{}")
        assert isinstance(error, subprocess.CalledProcessError) and error.returncode == 3 and "  why" in str(error)
        error = raised(run, Command("echo so far > out; sleep {}; true"), [60], folder="runs/{}", timeout=1)
        assert isinstance(error, CallTimeout), error
        assert tree()["3/out"] == tree()["60/out"] == "so far\\n" and tree()["3/stderr.txt"] == "why\\n"
    """)  # fmt: skip


@ways()
def test_a_returned_file_arrives_under_the_same_path(project, way):
    run_in(project, way, """
        def make(name):
            os.makedirs(f"made/{name}/empty")
            Path(f"made/{name}/data").write_bytes(name.encode() * 700_000)
            return {"all": File(f"made/{name}")}

        assert run(make, ["a", "bb"]) == [{"all": File("made/a")}, {"all": File("made/bb")}]
        assert tree("made") == {"a/data": "a" * 700_000, "bb/data": "bb" * 700_000} and os.path.isdir("made/a/empty")
    """)  # fmt: skip


@ways(*STORED)
@pytest.mark.slow
def test_only_what_an_edit_affects_runs_again(project, way):
    run_in(project, way, r"""
        def build(text):
            Path("solver").write_text(f'#!/bin/sh\necho {text} $(cat "$1"); date +%N > when')
            os.chmod("solver", 0o755)

        def reruns(line="./solver {}"):
            before = tree() if os.path.exists("runs") else {}
            run(Command(line, files=["solver"]), [File("a"), File("b"), File("c")], folder="runs/{}")
            return "".join(name for name in "abc" if before.get(f"{name}/when") != tree()[f"{name}/when"])

        build("one"), [Path(name).write_text(name * 5000) for name in "abc"]
        assert (reruns(), reruns()) == ("abc", "")
        Path("b").write_text("edited")
        assert reruns() == "b" and tree()["b/stdout.txt"] == "one edited\n"
        Path("b").write_text("b" * 5000)  # its result is still stored, but its folder is the edited one's
        assert reruns() == "b" and tree()["b/stdout.txt"].startswith("one bbb")
        __import__("shutil").rmtree("runs/c")
        assert reruns() == "c"
        build("two")
        assert reruns() == "abc" and tree()["a/stdout.txt"].startswith("two")
        assert (reruns("./solver {} more"), reruns("./solver {} more")) == ("abc", "")
    """)  # fmt: skip


@ways(*STORED)
@pytest.mark.slow
def test_an_installed_program_and_a_modules_file_are_evidence(project, way):
    project.write(
        {"model.py": "from workers import File\nRATES = File('rates')\ndef rate(x): return RATES.read_text()"}
    )
    run_in(project, way, r"""
        Path("rates").write_text("slow" * 2000)
        import model
        assert run(model.rate, [0]) == ["slow" * 2000]
        Path("rates").write_text("fast" * 2000)
        assert run(model.rate, [0]) == ["fast" * 2000]
        program = Path(os.environ["TMPDIR"], "installed")
        for version in ("1", "2"):
            program.write_text(f"#!/bin/sh\necho {version}"), program.chmod(0o755)
            assert run(Command(f"env {program} {{}}"), [0])[0].stdout == f"{version}\n"
    """)  # fmt: skip


@ways("local", "far", "named")
@pytest.mark.slow
def test_a_runner_that_dies_leaves_its_folder(project, way):
    run_in(project, way, """
        def crash(x):
            Path("core").write_text("so far")
            os.kill(os.getpid(), 11)

        assert isinstance(raised(run, crash, [0], folder="runs/{}"), WorkerLost)
        assert tree()["0/core"] == "so far"
    """)  # fmt: skip
