"""Bad input is refused with its cause, and no file of the user's is lost."""

import os
from pathlib import Path

import pytest

from tests.files.support import run_in, ways
from workers import Command, File, pimap, pmap, remote_call, remote_map


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mark(*_):
    raise AssertionError("it ran")


@pytest.mark.parametrize("start", [pmap, pimap, remote_map])
@pytest.mark.parametrize(
    ("folder", "items", "text"),
    [
        ("runs/{}", [1, 2, 1], "Items 0 and 2 have the same folder"),
        ("runs/{}", ["a", "a/b"], "lies within that of item 0"),
        ("runs/{}", ["a", "../b"], "climb out"),
        ("runs/{}", ["a", "/b"], "climb out"),
        ("runs/{}", ["a", ""], "name none"),
        (lambda x: f"runs/{x}", ["a", "../../b"], "climbs out"),
        (lambda x: ".", [1], "one of its own"),
        ("runs/{re}", [{"re": 1}, {"ma": 1}], "no field"),
        ("runs/{cpus}", [1], "only on a worker"),
    ],
)
def test_folders_that_cannot_be(cluster, start, folder, items, text):
    with pytest.raises(ValueError, match=text):
        start(mark, items, folder=folder)
    assert not os.listdir()


def test_a_folder_option_that_makes_no_sense(cluster):
    for folder in (3, lambda x: x):
        with pytest.raises(TypeError, match="folder"):
            pmap(mark, [1], folder=folder)


def test_a_missing_file_and_a_link_that_leaves_its_folder(cluster):
    Path("case").mkdir()
    for attempt in (
        lambda: pmap(mark, [File("case"), {"deck": File("gone")}], batch_size=1),
        lambda: pmap(Command("true", files=["gone"]), [1]),
        lambda: remote_call(mark, 1, File("gone")),
    ):
        with pytest.raises(FileNotFoundError, match=r"File\('gone'\) cannot be sent"):
            attempt()
    Path("case/link").symlink_to("..")
    with pytest.raises(ValueError, match="the link link in it points outside"):
        pmap(mark, [File("case")])


def test_an_endless_map_finds_a_repeated_folder_when_it_comes(pair):
    with pytest.raises(ValueError, match="same folder"):
        list(pimap(Command("echo {}"), iter([1, 1]), folder="runs/{}"))
    assert len(os.listdir("runs")) == 2


@ways("local", "far")
@pytest.mark.slow
def test_a_file_of_the_users_is_never_overwritten(project, way):
    run_in(project, way, """
        write = lambda text, name="out": run(Command("echo {} > " + name), [text], folder="runs/a")
        write("first", "old"), write("second")
        assert tree() == {"a/out": "second\\n", "a/stdout.txt": "", "a/stderr.txt": ""}
        Path("runs/a/notes").write_text("mine")
        write("third")
        assert (tree()["a/notes"], tree()["a/out"]) == ("mine", "third\\n")
        Path("runs/a/out").write_text("edited")
        error = raised(write, "fourth")
        assert isinstance(error, FileExistsError) and "runs/a/out would be overwritten" in str(error), error
        (kept,) = Path("runs").glob("a.*.new")
        assert tree()["a/out"] == "edited" and (kept / "out").read_text() == "fourth\\n" and kept.name in str(error)
        Path("runs/a/stdout.txt").write_text("edited")
        assert "Nothing has been run." in raised(write, "fifth").__notes__
    """)  # fmt: skip


@pytest.mark.slow
def test_returned_files_that_cannot_arrive(project):
    run_in(project, "far", """
        def make(name, text="theirs"):
            Path(name).write_text(text)
            return File(name)

        assert fetch(make, 2, "out", "old") == fetch(make, 2, "out") and Path("out").read_text() == "theirs"
        Path("mine").write_text("mine")
        assert isinstance(raised(fetch, make, 2, "mine"), FileExistsError) and Path("mine").read_text() == "mine"
        assert isinstance(raised(fetch, File, 2, "never"), FileNotFoundError)
        for name in ("../project/up", os.path.abspath("absolute")):
            assert "outside the working folder" in str(raised(fetch, make, 2, name))
        assert not os.path.exists("absolute")
        outcomes = pmap(make, ["good", "mine"], batch_size=2, on_error=type)
        assert outcomes[0] == File("good") and issubclass(outcomes[1], FileExistsError)
        error = raised(pmap, Command("ln -s /etc/hostname link; echo {} > out"), [1], folder="runs/{}")
        assert "the link link in it points outside" in str(error)
        assert set(tree()) == {"1/out", "1/stdout.txt", "1/stderr.txt"}
    """)  # fmt: skip


@ways("local", "far")
@pytest.mark.slow
def test_an_input_that_changes(project, way):
    run_in(project, way, """
        def spoil(file):
            with open(file, "a") as opened:
                opened.write("more")

        Path("deck").write_text("a" * 9000)
        assert "was changed while a call was using it" in str(raised(fetch, spoil, 2, File("deck")))
        Path("deck").write_text("a" * 9000)
        assert fetch(File.read_text, 2, File("deck")) == "a" * 9000

        def versions():
            for letter in "abc":
                Path("deck").write_text(letter * 9000)
                yield File("deck")

        assert [text[0] for text in pmap(File.read_text, versions(), batch_size=3)] == ["a", "b", "c"]
        gate = RemoteChannel()
        Path("large").write_bytes(bytes(2_000_000))
        first_byte = lambda file: gate.take() and file.read_bytes()[:1]
        calls = [remote_call(first_byte, 2, File(name)) for name in ("deck", "large")]
        Path("deck").write_text("later"), Path("large").write_text("later")
        gate.put(1), gate.put(1)
        assert calls[0].result() == b"c" and "was changed before it had been sent" in str(calls[1].exception())
    """)  # fmt: skip


SMALL_DISK = """
    if "SMALL" not in os.environ:  # again, in a mount namespace of its own
        os.environ["SMALL"] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv])
    os.mkdir(small := os.path.abspath("../small"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", small], check=True)
"""


@pytest.mark.slow
def test_a_full_disk_at_either_end(project):
    run_in(project, "", SMALL_DISK + """
    big = Command("head -c {} /dev/zero > out")
    with Cluster():
        add_workers(far(1, env={"TMPDIR": small}))
        Path("large").write_bytes(bytes(3_000_000))
        error = raised(fetch, File.read_bytes, 2, File("large"))
        assert error.errno == 28 and "Set TMPDIR" in str(error), error
        assert "where it ran, is full" in str(raised(pmap, big, [3_000_000], folder="runs/{}").__notes__)
        pmap(big, [1_500_000], folder="runs/{}")
    add_workers(far(1))
    error = raised(pmap, lambda n: Path("out").write_bytes(bytes(n)), [3_000_000], folder=lambda _: small + "/run")
    assert error.errno == 28 and "cannot be written at the caller's" in str(error), error
    assert not [name for name in os.listdir(small) if "run" in name or "draft" in name]
    """)  # fmt: skip


def test_a_vast_map_is_not_looked_through(cluster):
    with pytest.raises(ZeroDivisionError):
        pmap(divmod, range(10**12), range(10**12))
