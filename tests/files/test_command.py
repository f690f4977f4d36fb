"""A Command's line: what its fields stand for, and that values stay text."""

import dataclasses
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from managers import LocalManager
from tests.support import alive, wait_until
from workers import CallTimeout, Command, File, add_workers, pmap, remote_call_fetch

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
ODD = [
    "a b",
    "it's",
    '"',
    "$(touch hacked)",
    "`touch hacked`",
    "-n",
    "; touch hacked",
    "*",
    "",
    "a\nb",
    "é\\",
    "{0}",
    "~",
]


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "printf %s {}",
        ["printf", "%s", "{}"],
        "printf %s {} | cat",
        "printf '%s' {}",
        "printf %s '{}'",
        'printf %s "{}"',
        'printf %s "$(printf %s {})"',
        """printf %s "$(printf %s "{0}")" # it's""",
        "cat <<END | head -c -1\n{}\nEND",
    ],
)
def test_values_stay_text(line):
    said = [Command(line)(value).stdout for value in ODD]
    assert not os.listdir()
    assert said == ODD or "<<" in line  # a here-document shows the quotes, but runs nothing


@dataclasses.dataclass
class Case:
    re: float


class Point(NamedTuple):
    x: int


@pytest.mark.parametrize(
    ("line", "args", "said"),
    [
        ("echo {} {}", (1, 2), "1 2"),
        ("echo {1} {0}", ((1, 2),), "2 1"),
        ("echo {} {}.out", ("a",), "a a.out"),
        ("echo {re:.2f} {x:03d}", (Case(0.5), Point(7)), "0.50 007"),
        ("echo {span} {index}", ({"span": 3, "index": "own"},), "3 own"),
        ("printf '%s,' {}", (["a b", "c"],), "a b,c,"),
        (["printf", "%s,", "{}"], (["a b", "c"],), "a b,c,"),
        ("X=1; echo ${X} {1..2} {{x}} {{{}}} | awk '{print $0}'", ("v",), "1 1 2 {x} {v}"),
        ("echo {0.stem} {ranks}", (File("decks/a.in"),), "a 1"),
    ],
)
def test_fields(line, args, said):
    assert Command(line)(*args).stdout.strip() == said


@pytest.mark.parametrize(
    ("line", "item", "text"),
    [
        ("echo {rey}", {"re": 1}, "no field {rey}. There are re, index"),
        ("echo {1}", 5, "argument 2, but the item has 1 argument"),
        ("echo {}", {"re": 1}, "a whole dict"),
        ("echo {:d}", "a", "cannot be filled in with 'a'"),
        ("echo {0.stem}", 5, "has no 'stem'"),
        ("echo {}", "a\0", "NUL"),
    ],
)
def test_a_field_with_no_value_is_refused_before_anything_runs(cluster, line, item, text):
    good = {"rey": 1} if "rey" in line else (1, 2) if "1" in line else File(".") if "stem" in line else 1
    with pytest.raises(ValueError, match=text.replace("{rey}", r"\{rey\}")) as caught:
        pmap(Command(f"touch ran; {line}"), [good, item])
    assert caught.value.item == 1 and not os.path.exists("ran")


@pytest.mark.parametrize(
    ("arguments", "kind"), [((" ",), ValueError), ((None,), TypeError), (("x", ["/a/deck", "/b/deck"]), ValueError)]
)
def test_a_command_that_makes_no_sense(arguments, kind):
    with pytest.raises(kind):
        Command(*arguments)


@pytest.mark.parametrize("line", ["no-such-program", ["no-such-program"]])
def test_a_missing_program(line):
    with pytest.raises(subprocess.CalledProcessError, match="no-such-program: ") as caught:
        Command(line)()
    assert caught.value.returncode == 127


def test_index_and_cpus_on_a_worker(cluster):
    add_workers(LocalManager(1, cpus=2))
    assert [one.stdout for one in pmap(Command("echo {index} {cpus}"), "abc", batch_size=3)] == [
        "0 2\n",
        "1 2\n",
        "2 2\n",
    ]


@pytest.mark.slow
def test_a_timeout_ends_the_program_and_its_children(pair):
    with pytest.raises(CallTimeout):
        pmap(Command("sleep {} & echo $! > pid; wait"), [60], folder="run", timeout=1)
    with open("run/pid") as file:
        pid = int(file.read())
    wait_until(lambda: not alive(pid))


def test_files_from_elsewhere_join_the_working_folder_for_the_time(pair, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "table").write_text("a")
    (tmp_path / "own").write_text("b")
    remote_call_fetch(Command("cat table own > both", files=[tmp_path / "lib" / "table"]), pair[0])
    assert sorted(os.listdir()) == ["both", "lib", "own"] and (tmp_path / "both").read_text() == "ab"


def test_a_program_that_rewrites_its_deck_changes_only_its_own_copy(pair, tmp_path):
    (tmp_path / "deck").write_text("old")
    pmap(Command("printf {} > deck", files=["deck"]), ["new"], folder="run")
    assert [(tmp_path / name).read_text() for name in ("deck", "run/deck")] == ["old", "new"]


def test_a_large_output_stays_in_its_file(pair):
    (done,) = pmap(Command("head -c {} /dev/zero"), [3_000_000], folder="run")
    assert done.stdout is None and os.path.getsize("run/stdout.txt") == 3_000_000
