"""A registry deletes only its own jobs, and none that another still needs."""

import pytest

from managers import LocalManager
from tests.cli.support import workers
from tests.jobs.support import PATIENCE, printed, until_file
from workers import Registry, WorkersError

ONE = LocalManager(1)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("own", ["analysis/results.csv", "analysis/job.json", "analysis/1/plan.json", "analysis", ""])
def test_what_is_no_job_is_neither_listed_nor_removed_nor_replaced(registry, own):
    jobs = registry.folder / "jobs"
    (jobs / own).parent.mkdir(parents=True, exist_ok=True)
    (jobs / own).write_text('{"kind": "mine"}') if own else (jobs / "analysis").mkdir(parents=True)
    before = contents(jobs)
    registry.map(ONE, abs, [], name="empty")
    assert list(registry) == list(registry.status()) == ["empty"] and "analysis" not in registry
    with pytest.raises(KeyError, match="no job 'analysis'"):
        registry.remove("analysis")
    with pytest.raises(WorkersError, match="analysis exists, and it is no job"):
        registry.submit(ONE, abs, -1, name="analysis")
    with pytest.raises(ValueError, match="It has no 'analysis'"):
        registry.submit(ONE, abs, -1, after="analysis")
    registry.remove("empty")
    assert contents(jobs) == before


def test_a_path_is_no_name(registry):
    registry.map(ONE, abs, [], name="empty")
    for path in ("", ".", "..", "empty/", "../jobs/empty", None):
        with pytest.raises(KeyError):
            registry.remove(path)


def test_a_registry_json_of_the_user_stays(tmp_path):
    (tmp_path / "registry.json").write_text('{"models": []}')
    with pytest.raises(WorkersError, match="is no file of hpc-workers"):
        Registry(tmp_path).submit(ONE, abs, -1)
    assert (tmp_path / "registry.json").read_text() == '{"models": []}'


@pytest.mark.parametrize("file", ["job.json", "work.records"])
def test_a_damaged_job_can_be_removed(registry, file):
    registry.map(ONE, abs, [], name="empty")
    (registry.folder / "jobs/empty" / file).write_text("{")
    registry.remove("empty")
    assert not contents(registry.folder / "jobs")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["after", "argument", "closure"])
def test_a_job_stays_while_another_needs_it(registry, tmp_path, how):
    fits = registry.submit(ONE, abs, -1, name="fits")
    gate = registry.submit(ONE, until_file, "go", name="gate")
    if how == "after":
        best = registry.submit(ONE, abs, -1, name="best", after=[gate, "fits"])
    elif how == "argument":
        best = registry.submit(ONE, lambda jobs: jobs["of"].result(), {"of": fits}, name="best", after=gate)
    else:
        printed(best := registry.submit(ONE, lambda: until_file("go") or fits.result(), name="best"), "begun")
    fits.wait(PATIENCE)
    with pytest.raises(WorkersError, match="'fits' is still needed by 'best'"):
        registry.remove("fits")
    assert "needed by 'best'" in workers("jobs", registry.folder, "remove", "fits", status=1).stderr
    (tmp_path / "go").touch()
    assert best.result(PATIENCE) == 1
    registry.remove("fits")
