"""`workers map`."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import wait_until
from workers.cli import main, sheets

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
MAP = [sys.executable, "-m", "workers", "map"]


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)


def run(*words, code=0, stdin=b""):
    done = subprocess.run([*MAP, *words], input=stdin, capture_output=True, timeout=60)
    assert done.returncode == code, done.stderr.decode()
    return done.stdout.decode(errors="surrogateescape"), done.stderr.decode()


@pytest.mark.slow
def test_several_sources_give_their_product_in_order():
    said, _ = run("-n", "2", "sleep {1}; printf '%s %s\\377\\n' {0} {1}", ":::", "-n", "$(a b)", ":::", "0.2", "0")
    assert said == "-n 0.2\udcff\n-n 0\udcff\n$(a b) 0.2\udcff\n$(a b) 0\udcff\n"
    assert not [name for name in os.listdir("tmp") if "map" in name]


def test_lines_follow_a_command_with_no_field():
    assert run("echo", "got", stdin="\ufeffa  b\r\n\né\n".encode())[0] == "got a  b\ngot é\n"


@pytest.mark.slow
def test_a_sweep_from_a_sheet_into_folders(tmp_path):
    (tmp_path / "cases.csv").write_bytes("\ufeffWing study;;\r\n;;\r\nDeck;Wing Span;note\r\na.in;1,5;x\r\n".encode())
    (tmp_path / "a.in").write_text("deck ")
    (tmp_path / "solver").write_text('#!/bin/sh\ncat "$1" table > out; echo "$2"')
    (tmp_path / "solver").chmod(0o755)
    (tmp_path / "table").write_text("table")
    words = ["./solver {deck} {wing_span}", "--csv", "cases.csv", "--folder", "runs/{deck.stem}", "--file", "table"]
    assert "Line 4 of cases.csv has 1,5" in run(*words, code=1)[1]
    assert run(*words, "--decimal", ",")[0] == "1.5\n"
    assert sorted(os.listdir("runs/a")) == ["out", "stderr.txt", "stdout.txt"]
    assert (tmp_path / "runs/a/out").read_text() == "deck table"


@pytest.mark.slow
def test_failures_are_summed_up_and_a_journal_runs_only_those_again(tmp_path):
    words = [
        "echo {} >> ran; test -e mended || exit {}; echo ok",
        ":::",
        "0",
        "3",
        "3",
        "--journal",
        "j",
        "--retries=1",
    ]
    _, complaints = run(*words, code=1)
    assert "2 of 3 items failed.\n  2 items: exit status 3\n    item 1: 3\n" in complaints
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "3", "3", "3", "3"]
    (tmp_path / "mended").touch()
    assert run(*words)[0] == "ok\nok\n" and (tmp_path / "ran").read_text().count("0") == 1
    assert "past its timeout of 0.2 s" in run("--timeout", "0.2", "sleep", ":::", "30", code=1)[1]


@pytest.mark.slow
def test_it_goes_on_after_ctrl_c(tmp_path):
    words = ["-n", "1", "echo {} >> ran; test {} = a || test -e gate || sleep 60; echo {}", ":::", "a", "b"]
    with subprocess.Popen([*MAP, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "a\n"
        wait_until(lambda: "b" in (tmp_path / "ran").read_text())
        process.send_signal(signal.SIGINT)
        journal = re.search(r"1 of 2 items done\. To go on, run it again with --journal (.*)", process.stderr.read())[1]
    assert process.returncode == 130
    (tmp_path / "gate").touch()
    assert run("--journal", journal, *words)[0] == "a\nb\n" and (tmp_path / "ran").read_text() == "a\nb\nb\n"


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["echo {re}", ":::", "1"], 1, "no field {re}"),
        (["echo", ":::"], 1, "no values"),
        (["echo", "--file", "gone", ":::", "1"], 1, "File('gone') cannot be sent"),
        (["echo", "--folder", "r/{}", ":::", "a", "a"], 1, "same folder"),
        (["echo", "--on", "slrum", ":::", "a"], 1, "Did you mean the manager 'slurm'"),
        (["echo", *[":::", *"0123456789"] * 7], 1, "10,000,000 items"),
        (["echo", ":::", "a", "-n", "2"], 2, "may be an option or two values"),
        (["gzip", "-k", ":::", "a"], 2, "put the whole command in quotes"),
        (["echo", "--csv", "x", ":::", "a"], 2, "either"),
    ],
)
def test_refusals(capsys, words, code, text):
    try:
        status = main(["map", *words])
    except SystemExit as exit:
        status = exit.code
    assert status == code and text in capsys.readouterr().err and os.listdir() == ["tmp"]


@pytest.mark.parametrize("wanted", [[], ["Re"], ["re", "deck"]])
@pytest.mark.parametrize(
    "text",
    [
        'deck,re\n"a, b",1\nc,2\n',
        "\ufeffdeck;re\r\na, b;1\r\n\r\n;\r\nc;2",
        "Sweep of May, second try\n\nDeck\tRE\na, b\t1\nc\t2\n",
        'Sweep,,\n,,\n, deck, re\n, "a, b", 1\n, c, 2\n',
        "sep=;\ndeck;re;;\na, b;1;;\ndeck;re;;\nc;2;;\n",
    ],
)
def test_sheets_as_they_are_saved(tmp_path, text, wanted):
    (tmp_path / "x.csv").write_bytes(text.encode())
    assert sheets.read("x.csv", wanted, None) == (["deck", "re"], [["a, b", "1"], ["c", "2"]])


@pytest.mark.parametrize(
    ("data", "wanted", "text"),
    [
        (b"", [], "is empty"),
        ("re\né".encode("utf-16"), [], "CSV UTF-8"),
        (b"deck,ma\na,1\n", ["re"], "no column re. Line 1 has deck, ma"),
        (b"deck,re\na,1\nb,1,5\nc,2\n", [], "Line 3 of x.csv has 3 values"),
        (b"deck,re\na,1\nTotal\n", ["re"], "Line 3 of x.csv has 1 value"),
        (b're,deck\n1,"a\n', ["re"], "quote"),
        (b"re,Re\n1,2\n", ["re"], "two columns"),
        (b"re\n1,5\n", ["re"], "decimal"),
        (b"deck;re\na;1.200,5\n", ["re"], "run it as 1200.5"),
        (b"deck,re\n,m/s\na,1\nb,2\n", [], "units"),
        (b"deck,re,note\na,1,x\nb,2,y\nTotal,3,\n", ["re"], "a total"),
        (b"1,2\n3,4\n", [], "no header"),
        (b"Sweep\n\nre\n1\n", [], "a title or the header"),
        (b"a,b;c\nd,e;f\n", [], "may be parted by"),
    ],
)
def test_sheets_that_are_ambiguous(tmp_path, data, wanted, text):
    (tmp_path / "x.csv").write_bytes(data)
    with pytest.raises(ValueError, match=text):
        sheets.read("x.csv", wanted, None)
