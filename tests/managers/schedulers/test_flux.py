"""What is peculiar to Flux: jobs in place of arrays, instances in place of clusters, and no memory."""

import functools
import itertools
import json
import re
import subprocess
import sys

import pytest

from managers import Ending, FluxManager, ManagerError, State
from managers.batch import Job
from managers.shell import Completed
from tests.fixtures.schedulers import FOUND_HERE
from tests.managers.schedulers.support import sites, wait_for
from tests.support import wait_until, write_script
from workers import LaunchError, Registry, add_workers, remote_call_fetch, time_left
from workers.cli.targets import local_scheduler, resolve


def template(*lines):
    return lambda job, command: "\n".join(["#!/bin/bash", *lines, command])


def test_the_script_shows_the_request():
    script = FluxManager(3, cpus=4, gpus=2, time="90m", account="lab", partition="debug").script()
    assert {f"# flux: {flag}" for flag in ("-c 4", "-g 2", "-t 5400s", "-B lab", "-q debug")} <= set(script.split("\n"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "1G"}, "neither reserves nor limits memory"),
        ({"max_memory": "2G"}, "neither reserves nor limits memory"),
        ({"gpus": "a100:1"}, "cannot choose GPUs by type"),
        ({"gpus": 0.5}, "cannot share a GPU"),
        ({"options": "--job-name=mine"}, "cannot hold --job-name"),
        ({"options": "-n4"}, "cannot hold -n: each worker is one task"),
        ({"options": "--wait"}, "cannot pass on --wait"),
        ({"options": "--rlimit=core=0"}, "cannot pass on --rlimit"),
        ({"options": """--setattr='a={"b": 1}'"""}, "would replace the braces"),
        ({"account": "lab{}"}, "would replace the braces"),
        ({"template": template("#flux: --conf=a=1")}, "cannot pass on --conf"),
    ],
)
def test_what_flux_cannot_honour_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        FluxManager(**options).script()


@pytest.mark.parametrize(("cpus", "cores"), [(None, "4"), (2, "2")])
def test_a_templates_directives_are_passed_on_and_ours_win(cpus, cores):
    site = template(
        "# flux: --job-name=theirs --output=time.out", "#FLUX: -n 4 # don't change", "#flux: --env=A={{id}}"
    )
    words = FluxManager(cpus=cpus, template=site).submit_command(Job("ours", "", ""))
    assert "--env=A={{id}}" in words and not {"--job-name=theirs", "--output=time.out", "-n"} & set(words)
    assert [after for word, after in itertools.pairwise(words) if word == "-c"][-1] == cores


def test_ids_are_read_as_flux_prints_them_with_and_without_unicode():
    printed = Completed(("flux",), 0, "ƒ2K9W7WF\nf3VGV7XD\n", "")
    assert FluxManager().parse_submission(printed, Job("pair", "", "", array=2)) == ["49979326464", "94690607104"]


@pytest.mark.parametrize(
    ("job", "state", "ending", "code"),
    [
        ({"state": "INACTIVE", "returncode": 127, "type": "exec", "severity": 0}, State.ENDED, Ending.EXITED, 127),
        ({"state": "CLEANUP", "type": "cancel", "severity": 0}, State.RUNNING, Ending.CANCELLED, None),
        ({"state": "RUN", "type": "node-failure", "severity": 2}, State.RUNNING, None, None),
    ],
)
def test_only_a_fatal_exception_ends_a_job(job, state, ending, code):
    printed = json.dumps({"id": 7, "nodelist": "node1", **job, "exception": job})
    [info] = FluxManager().parse_status(Completed(("flux",), 0, printed, ""))
    assert (info.status.state, info.status.ending, info.exit_code) == (state, ending, code)


@sites("flux")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "nope"}, "not a valid queue.*flux queue list"),
        ({"cpus": 999}, "can never start.*unsatisfiable request.*flux resource list"),
        ({"options": "--urgency=hold"}, "can never start: held"),
    ],
)
def test_a_job_that_cannot_run_is_explained_and_removed(site, cluster, options, message):
    with pytest.raises(LaunchError, match=f"(?s){message}"):
        add_workers(FluxManager(2, **options), timeout=60)
    wait_until(lambda: not site.queue(), what="the queue to empty")


@sites("flux")
def test_each_id_is_that_of_its_element_and_the_script_is_not_left_behind(site, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    job = Job("many", 'echo "$WORKERS_JOB"', f"{tmp_path}/a", array=12)
    with FluxManager().connect() as scheduler:
        wait_for(scheduler, ids := scheduler.submit(job))
    assert [(tmp_path / job.log_path(index)).read_text().strip() for index in range(12)] == ids
    assert not list(scratch.iterdir())


@sites("flux")
def test_a_job_whose_dependency_fails_never_starts(site, tmp_path):
    with FluxManager().connect() as scheduler:
        body = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done; false"
        failing = scheduler.submit(Job("fails", body, f"{tmp_path}/a"))
        ids = scheduler.submit(Job("next", "true", f"{tmp_path}/b", after=tuple(failing)))
        wait_for(scheduler, ids, lambda info: info.status.reason.startswith("DEPEND: after"))
        (tmp_path / "go").touch()
        [info] = wait_for(scheduler, ids)
    assert info.status.ending is Ending.NEVER_STARTS and "dependency" in info.status.reason


@sites("flux")
def test_a_large_array_waits_for_another_through_one_job(site, tmp_path, monkeypatch):
    monkeypatch.setattr("managers.flux.MOST_DEPENDENCIES", 3)
    with FluxManager().connect() as scheduler:
        body = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done; false"
        first = tuple(scheduler.submit(Job("first", body, f"{tmp_path}/a", array=2)))
        kept, _ = (
            scheduler.submit(Job(name, f"[ -e {tmp_path}/go ]", f"{tmp_path}/b", array=2, after_any=first))
            for name in ("kept", "dropped")
        )
        assert len(site.queue()) == 8
        scheduler.cancel_named("dropped")
        wait_until(lambda: len(site.queue()) == 5)
        (tmp_path / "go").touch()
        assert [info.exit_code for info in wait_for(scheduler, kept)] == [0, 0]


@sites("flux")
def test_a_detached_job_that_cannot_run_says_why(site, tmp_path):
    job = Registry(tmp_path / "jobs").submit(FluxManager(cpus=999), abs, -1)
    assert "unsatisfiable request" in str(job.exception(timeout=60))


def test_more_jobs_are_listed_than_flux_shows_by_default(flux):
    flux.busy = True
    ids = [str(flux.add([None], lambda *_: {}, name="many", script="", flags={})) for _ in range(1001)]
    with FluxManager().connect() as scheduler:
        assert all(info.listed for info in scheduler.status(list(map(scheduler.qualified, ids))).values())


def test_without_an_instance_the_error_says_where_to_run(flux):
    flux.down = True
    with pytest.raises(ManagerError, match=r"(?s)No Flux instance answers.*flux alloc"):
        FluxManager().connect()


@pytest.mark.parametrize("elsewhere", ["local:///run/flux/local", "local:///tmp/flux-other/local-0"])
def test_another_instance_does_not_take_a_job_for_lost(flux, tmp_path, elsewhere):
    flux.busy = True
    registry = functools.partial(Registry, tmp_path / "jobs")
    registry().submit(FluxManager(), abs, -1, name="waits")
    flux.uri, flux.tasks = elsewhere, []
    assert re.search("(?s)queued.*Flux (did not answer|cannot be asked from here)", str(registry()["waits"].status()))


def test_a_worker_knows_when_the_allocation_ends(flux, cluster):
    flux.lifetime = 600
    with pytest.raises(LaunchError, match=r"(?s)exceeds remaining instance lifetime.*Drop time="):
        add_workers(FluxManager(time="1h"))
    assert 500 < remote_call_fetch(time_left, add_workers(FluxManager(), timeout=60)) <= 600


def test_inside_an_instance_flux_is_the_scheduler_even_under_slurm(flux, monkeypatch):
    (flux.bin / "sbatch").touch(0o755)
    monkeypatch.delenv("FLUX_URI", raising=False)
    monkeypatch.delenv("FLUX_JOB_ID", raising=False)
    assert local_scheduler() == "slurm" and not FluxManager().uses_own_job
    monkeypatch.setenv("FLUX_URI", flux.uri)
    assert resolve(None, None) is resolve("flux", None) is FluxManager and FluxManager().uses_own_job


if "real_flux" in FOUND_HERE:

    @pytest.mark.long
    def test_workers_and_detached_jobs_stay_inside_a_real_allocation(real_flux, home):
        source = f"""
            import os, managers, workers
            group = workers.add_workers(managers.FluxManager(2), timeout=60)
            assert set(workers.everywhere(os.getenv, "FLUX_URI").values()) == {{os.environ["FLUX_URI"]}}
            assert all(500 < left <= 600 for left in workers.everywhere(workers.time_left).values())
            group.close()
            print(workers.Registry({str(home / "jobs")!r}).submit(managers.FluxManager(), abs, -7).result(timeout=60))
        """
        allocate = [real_flux.bin / "flux", "alloc", "-N1", "-t10m", sys.executable, write_script(home, source)]
        done = subprocess.run(allocate, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=100)
        assert done.stdout.split()[-1:] == ["7"], done.stdout + done.stderr
        assert len(real_flux.run("flux", "jobs", "-a", "--no-header").splitlines()) == 1
