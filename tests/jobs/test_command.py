"""`workers jobs`, and the stored sample of version 1."""

import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from managers import LocalManager
from tests.cli.support import COMMAND, workers
from tests.jobs.support import PATIENCE, printed, until_file
from tests.support import run_script
from workers import Registry, WorkerLost, WorkersError

SAMPLE = Path(__file__).with_name("version-1")
"""Written under Python 3.11, less its copy of the library. Never write it anew: it stands for users' registries."""


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "sample")


def test_a_registry_of_version_1_still_opens_on_any_python(sample):
    registry = Registry(sample)
    states = {name: status.state for name, status in registry.status().items()}
    assert states == {"call": "done", "crash": "lost", "map": "failed", "slurm": "done", "stopped": "cancelled"}
    assert registry["call"].result() == {"answer": [42, "é", 0.5]} and registry["call"].peak_memory > 1 << 20
    assert (registry["slurm"].result(), registry["slurm"].logs()) == (0, "on a node\n")
    items = registry["map"]
    with pytest.raises(ZeroDivisionError) as raised:
        items.result()
    assert raised.value.partial == {0: 1.0, 2: 0.5} and items.logs(2) == "dividing by 2\n"
    with pytest.raises(WorkerLost, match="exited with code 9"):
        registry["crash"].result()


def test_a_stored_function_runs_only_on_its_own_python(sample):
    job = Registry(sample)["map"]
    if sys.version_info[:2] == (3, 11):
        assert job.run_here(2) == 0.5
        spec = sample / "jobs/map/job.json"
        spec.write_text(spec.read_text().replace('"3.11"', '"3.10"'))
    with pytest.raises(WorkersError, match=r"only under Python 3\.1"):
        job.run_here(2)
    with pytest.raises(WorkersError, match="can run under no other"):
        job.resubmit(LocalManager())


@pytest.mark.slow
def test_listing_errors_and_logs(sample):
    rows = [line.split() for line in workers("jobs", sample).stdout.splitlines()]
    assert rows[0] == ["NAME", "JOB", "STATE", "ITEMS", "TIME", "MEMORY", "REASON"]
    assert rows[3][2:7] == ["failed", "2", "done,", "1", "failed"]
    assert [line.split()[2] for line in workers("jobs", sample, "list", "map").stdout.splitlines()[1:]] == [
        *("done", "failed", "done")
    ]
    assert "map 1: ZeroDivisionError: division by zero\n    in divide(0)\n" in workers("jobs", sample, "errors").stdout
    assert workers("jobs", sample, "logs", "map", 0).stdout == "dividing by 1\n"
    assert workers("jobs", sample, "logs", "map", "--search", "by 2").stdout == "2: dividing by 2\n"


@pytest.mark.slow
def test_cancel_debug_resubmit_and_follow(registry, tmp_path):
    printed(job := registry.submit(LocalManager(), until_file, "go", name="waits"), "begun")
    assert workers("jobs", registry.folder, "cancel", "waits").stdout == "Cancelled waits.\n"
    (tmp_path / "go").write_text("gone")
    session = workers("jobs", registry.folder, "debug", "waits", input="p name\ncontinue\n", cwd=tmp_path).stdout
    assert "(Pdb) 'go'" in session and session.endswith("'gone'\n")
    assert workers("jobs", registry.folder, "resubmit", "waits").stdout.startswith("Resubmitted waits as local-")
    assert workers("jobs", registry.folder, "logs", "waits", "-f").stdout.count("begun") == 2
    assert job.result(PATIENCE) == "gone"


@pytest.mark.slow
def test_mistakes(sample, tmp_path):
    assert "There are no jobs in" in workers("jobs", tmp_path / "typo", status=1).stderr
    assert "It has call, crash" in workers("jobs", sample, "logs", "cal", status=1).stderr
    assert "has no item 3" in workers("jobs", sample, "logs", "map", 3, status=1).stderr
    assert "takes a whole job" in workers("jobs", sample, "cancel", "map", 1, status=2).stderr
    assert "regular expression" in workers("jobs", sample, "logs", "map", "--search", "(", status=2).stderr
    assert "goes with --via" in workers("jobs", sample, "--ssh-config", "file").stderr
    assert not (tmp_path / "typo").exists()


@pytest.mark.slow
def test_flags_may_stand_anywhere(sample):
    assert workers("jobs", sample, "--search", "by 2", "logs", "map").stdout == "2: dividing by 2\n"
    assert "on a node" in workers("jobs", sample, "logs", "-f", "slurm").stdout
    assert "unrecognized arguments: --folow" in workers("jobs", sample, "logs", "map", "--folow", status=2).stderr


def test_a_log_is_shown_on_a_terminal_that_lacks_its_letters(sample):
    (sample / "jobs/call/1/output.0.log").write_text("5 µs\n", encoding="utf-8")
    assert (
        workers("jobs", sample, "logs", "call", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout == "5 \\xb5s\n"
    )


@pytest.mark.slow
def test_debug_names_the_error_before_it_stops_there_and_takes_a_mended_module(registry, tmp_path):
    (tmp_path / "model.py").write_text("def divide(by): return 1 / by")
    source = f"""
        import managers, model, workers
        workers.Registry({str(registry.folder)!r}).submit(managers.LocalManager(), model.divide, 0, name="bad").wait()
    """
    run_script(tmp_path, source)
    # Like the installed command, this Python does not put the working folder on its path.
    options = {"input": "continue\nquit\n", "env": os.environ | {"PYTHONSAFEPATH": "1"}}
    done = workers("jobs", registry.folder, "debug", "bad", status=1, **options)
    assert "ZeroDivisionError: division by zero" in done.stdout.split("(Pdb)")[1]
    assert done.stderr == "workers jobs: ZeroDivisionError: division by zero\n"
    (tmp_path / "model.py").write_text("def divide(by): return 'mended'")
    assert workers("jobs", registry.folder, "debug", "bad", **options).stdout.endswith("'mended'\n")


@pytest.mark.slow
def test_following_a_job_that_waits_says_why(registry):
    first = registry.submit(LocalManager(), until_file, "never", name="first")
    registry.submit(LocalManager(), abs, -1, name="second", after=first)
    argv = [*COMMAND, "jobs", registry.folder, "logs", "second", "-f"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([process.stderr], [], [], 20)[0]
            assert process.stderr.readline() == "The job 'second' is queued: waiting for its turn (after first)\n"
        finally:
            process.kill()
