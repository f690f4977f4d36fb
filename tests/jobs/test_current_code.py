"""Mending a bug, and running only what failed."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from managers import LocalManager
from tests.cli.support import workers
from tests.jobs.support import PATIENCE
from tests.support import run_script
from workers import WorkersError

SUBMIT = "job = registry.map(LocalManager(2), {}, {}, name='fits'); job.wait()"


@pytest.fixture
def script(registry, tmp_path):
    """Writes the user's script, and runs it unless told not to."""

    def write(*parts, run=True, **options):
        head = "from managers import LocalManager\nfrom workers import Registry"
        source = "\n".join([head, f"registry = Registry({str(registry.folder)!r})", *map(textwrap.dedent, parts)])
        return run_script(tmp_path, source, **options) if run else (tmp_path / "script.py").write_text(source)

    return write


def resubmit(registry, *words, **options):
    return workers("jobs", registry.folder, "resubmit", "fits", *words, cwd="/", **options)


@pytest.mark.slow
def test_a_mended_module_runs_only_the_failures_in_the_scripts_state(registry, script, tmp_path):
    model = tmp_path / "model.py"
    model.write_text("SCALE = 1\nSHIFT = 0\ndef fit(x): return SHIFT + SCALE / x\ndef unused(): pass")
    script("import model; model.SCALE = 10", SUBMIT.format("model.fit", [1, 0, 2]))
    job = registry["fits"]
    model.write_text("# notes\nSCALE = 1\nSHIFT = 0\ndef fit(x): return SHIFT + SCALE / x\ndef unused(): return 1")
    assert resubmit(registry).stderr == "" and job.wait(PATIENCE).state == "failed"

    model.write_text("SCALE = 1\nSHIFT = 100\ndef fit(x): return SHIFT + SCALE / (x or 1)")
    told = resubmit(registry).stderr
    assert "has changed" in told and "(model.SHIFT, model.fit)" in told and "--code current" in told
    assert job.wait(PATIENCE).state == "failed"
    assert resubmit(registry, "--code", "current").stderr == ""
    assert job.result(PATIENCE) == [10, 110, 5]
    assert [row["code"] for row in job.table()] == [1, 2, 1]

    assert resubmit(registry, 0).stderr == ""  # the stored code is now the mended one
    assert job.result(PATIENCE) == [110, 110, 5]


SWEEP = """
    import dataclasses, functools, math
    open("ran", "a").write("x")
    FLOOR = {floor}
    GRID = {{"floor": FLOOR}}
    DATA = list(range(3))

    @dataclasses.dataclass
    class Point:
        x: int
        def size(self): return {size}

    def helper(x): return 1 / max(x, GRID["floor"])

    def fit(point, power):
        assert isinstance(point, Point)
        return math.pow(helper(point.size()), power) + len(DATA)
"""


@pytest.mark.slow
@pytest.mark.parametrize("f", ["functools.partial(fit, power=2)", "lambda point: fit(point, 2)"])
def test_the_command_takes_definitions_from_the_script_without_running_it(registry, script, tmp_path, f):
    submit = SUBMIT.format(f, "[Point(1), Point(0), Point(None)]")
    script(SWEEP.format(floor=0, size="self.x"), submit)
    script(SWEEP.format(floor=0.5, size="self.x"), submit, run=False)
    assert "only running" in resubmit(registry, "--code", "current", status=1).stderr
    script(SWEEP.format(floor=0, size="4 if self.x is None else self.x or 0.5"), submit, run=False)
    assert "keeps DATA, GRID" in resubmit(registry, "--code", "current").stderr
    assert registry["fits"].result(PATIENCE) == [4, 7, 3.0625]
    assert (tmp_path / "ran").read_text() == "x"


@pytest.mark.slow
def test_a_value_that_the_script_changes_is_never_rebuilt(registry, script):
    source = """
        CFG = {{"rate": 1}}
        class Options: rate = 1
        def tune(cfg, options): cfg["rate"] = options.rate = 10
        tune(cfg=CFG, options=Options)
        def fit(x): return {body}
    """
    submit = SUBMIT.format("fit", [0])
    script(source.format(body="CFG['rate'] / x"), submit)
    script(source.format(body="CFG['rate'] / (x or 1)"), submit, run=False)
    resubmit(registry, "--code", "current")
    assert registry["fits"].result(PATIENCE) == [10]
    script(source.format(body="Options.rate / x"), submit)
    script(source.format(body="Options.rate / (x or 1)"), submit, run=False)
    assert "uses Options.rate" in resubmit(registry, "--code", "current", status=1).stderr


@pytest.mark.slow
def test_closures_and_decorated_functions_get_their_new_code(registry, script, tmp_path):
    model = "def scaled(f, by):\n    def wrapper(x): return {}\n    return wrapper"
    sweep = "import model\n@(lambda f: model.scaled(f, 10))\ndef fit(x): return {}"
    (tmp_path / "model.py").write_text(model.format("f(x) / by"))
    script(sweep.format("1 / x"), SUBMIT.format("fit", [0]))
    script(sweep.format("x + 3"), run=False)
    (tmp_path / "model.py").write_text("def scaled(f, by): return f")
    assert "now has none" in resubmit(registry, "--code", "current", status=1).stderr
    (tmp_path / "model.py").write_text(model.format("f(x) * by + 1"))
    assert "keeps by as first submitted" in resubmit(registry, "--code", "current").stderr
    assert registry["fits"].result(PATIENCE) == [31]


@pytest.mark.slow
def test_the_script_itself_resubmits_its_new_function(registry, script):
    script("def fit(x): return 1 / x", SUBMIT.format("fit", [1, 0]))
    mended = "OTHER = int('7')\ndef fit(x): return OTHER"
    script(mended, run=False)
    assert "only running" in resubmit(registry, "--code", "current", status=1).stderr
    assert "was submitted (fit)" in script(mended, "registry['fits'].resubmit().wait()").stderr
    assert script(mended, "registry['fits'].resubmit(code='current')").stderr == ""
    assert registry["fits"].result(PATIENCE) == [1, 7] and registry["fits"].run_here(0) == 7


@pytest.mark.slow
def test_code_that_cannot_be_had_submits_nothing(registry, script):
    script("def fit(x): return 1 / x", SUBMIT.format("fit", [0]))
    before = registry["fits"].id
    for source, complaint in [
        ("def renamed(x): pass", "today's version is neither in this process nor in"),
        ("def fit(x:", "cannot be read"),
        ("import not_installed\ndef fit(x): return not_installed.f(x)", "ModuleNotFoundError"),
    ]:
        script(source, run=False)
        assert complaint in resubmit(registry, "--code", "current", status=1).stderr
    with pytest.raises(ValueError, match='"stored" or "current"'):
        registry["fits"].resubmit(code="new")
    spec = registry.folder / "jobs/fits/job.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"python": "3.9"}))
    assert "only under Python 3.9" in resubmit(registry, "--code", "current", status=1).stderr
    assert registry["fits"].id == before
    (command := registry.run(LocalManager(), "false")).wait(PATIENCE)
    with pytest.raises(WorkersError, match="is a command"):
        command.resubmit(code="current")


@pytest.mark.slow
def test_new_code_goes_on_from_a_checkpoint_and_says_so(registry, script):
    fit = "from workers import *\ndef fit(x): save_checkpoint(n := load_checkpoint(0) + 1); return n / {}"
    script(fit.format("x"), SUBMIT.format("fit", [0]))
    assert "checkpoint of the earlier code" in script(fit.format(1), "registry['fits'].resubmit(code='current')").stderr
    assert registry["fits"].result(PATIENCE) == [2]


@pytest.mark.slow
def test_a_script_that_runs_again_with_another_manager_is_told_that_nothing_was_submitted(script):
    submit = "import os; registry.submit(LocalManager({}), os._exit, 9, name='fits').wait()"
    assert script(submit.format("")).stderr == script(submit.format("")).stderr == ""
    told = script(submit.format("time='1h'")).stderr
    assert "nothing was submitted" in told and "is lost" in told and "registry['fits'].resubmit(manager)" in told


def test_the_sample_of_version_1_takes_new_code(registry, tmp_path):
    shutil.copytree(Path(__file__).with_name("version-1"), registry.folder)
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the sample's functions are for Python 3.11")
    (tmp_path / "model.py").write_text("def divide(by): return 'mended'")
    workers("jobs", registry.folder, "resubmit", "map", "--code", "current", "--on", "local")
    assert registry["map"].result(PATIENCE) == [1.0, "mended", 0.5]
