"""What each release stored opens whole, and nothing in it is computed again. make.py made the samples."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from workers import Registry

SAMPLES = sorted(project.parent for project in Path(__file__).parent.glob("*/project"))
ITS_PYTHON = sys.version_info[:2] == (3, 11)
KEEP = """
workers.pmap = functools.partial(workers.pmap, stale="keep")
submitted = lambda: map(workers.Registry("runs").get, ["fits", "training", "command"])  # or what failed would run
"""
"""Under another Python, nothing can show that the code is the same."""


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, desk):
    """A copy, as its owner has it after moving to another machine."""
    shutil.copytree(request.param / "project", desk.folder, dirs_exist_ok=True)
    for name in ("journals", "runs"):
        shutil.copytree(request.param / name, desk.folder / name)
    shutil.copytree(request.param / "scan", desk.home)
    for folder in (desk.home, desk.home.parent):
        folder.chmod(0o700)
    return desk


def run(sample, source):
    """After the script that stored the sample. Returns what was computed."""
    script = (sample.folder / "work.py").read_text() + ("" if ITS_PYTHON else KEEP) + textwrap.dedent(source)
    done = sample.run(script, env={"XDG_CACHE_HOME": str(sample.folder / "cache")})
    if ITS_PYTHON:  # where today's digests of the code must equal the stored ones
        assert "Warning" not in done.stderr and "changed" not in done.stderr, done.stderr
    return sorted((sample.folder / "ran").read_text().split()) if (sample.folder / "ran").exists() else []


def test_a_longer_map_computes_only_what_the_journals_lack(sample):
    source = """
        workers.add_workers(1)
        assert journaled(4) == [[model.Fit(10 * x + offset) for x in range(4)] for offset in (100, 1, 2)]
    """
    assert run(sample, source) == ["fit-3"] * 3


def test_the_script_gets_its_jobs_back(sample):
    source = """
        fits, training, command = submitted()
        assert fits.result(0) == [model.Fit(100), model.Fit(110), model.Fit(120)]
        assert fits.inputs() == [(0,), (1,), (2,)] and [row["x"] for row in fits.table()] == [0, 1, 2]
        assert (command.result(0), command.logs()) == (0, "after\\n")
        assert training.errors() == {1: "RuntimeError: not mended"} and training.logs(0) == "trained 1\\n"
        assert error_of(training.result, 0).partial == {0: ([10, 11], "exact")}
    """
    assert run(sample, source) == []
    assert list(Registry(sample.folder / "runs")) == ["command", "fits", "training"]


@pytest.mark.slow
@pytest.mark.skipif(not ITS_PYTHON, reason="the stored functions are for Python 3.11")
@pytest.mark.parametrize("code", ["stored", "current"])
def test_an_unfinished_job_goes_on_with_its_stored_state_and_checkpoint(sample, code, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sample.folder / "cache"))
    monkeypatch.chdir(sample.folder)
    Path("mended").touch()
    if code == "stored":
        Path("model.py").unlink()
    sample.command("jobs", "runs", "resubmit", "training", "--code", code)
    assert Registry("runs")["training"].result(90) == [([10, 11], "exact"), ([20, 21], "exact")]
    assert Path("ran").read_text().split() == ["train-2-1"]


@pytest.mark.slow
def test_a_named_cluster_has_all_that_was_saved(sample):
    source = """
        saved = workers.attach("scan").saved
        assert sorted(saved) == ["call", "fits", "shared", "training"]
        assert saved["fits"].result() == [model.Fit(100), model.Fit(110), model.Fit(120)]
        assert saved["call"].result() == model.Fit(50) and saved["shared"].get() == {"best": model.Fit(7)}
        assert error_of(saved["training"].result).partial == {0: ([10, 11], "exact")}
    """
    assert run(sample, source) == []


@pytest.mark.slow
def test_the_script_joins_its_named_maps(sample):
    (sample.folder / "mended").touch()
    source = """
        workers.attach("scan")
        workers.add_workers(1)
        assert named_fits() == [model.Fit(100), model.Fit(110), model.Fit(120)]
        assert named_training(retries=1) == [([10, 11], "exact"), ([20, 21], "exact")]
    """
    assert run(sample, source) == ["train-2-1"]
