"""PBS, LSF and Grid Engine with a site's own requests, variables and settings."""

import os

import pytest

from managers import Ending, GridEngineManager, LSFManager, PBSManager, State
from managers.batch import Job
from managers.shell import Completed
from tests.managers.schedulers.support import sites, wait_for
from tests.support import wait_until
from workers import LaunchError, add_workers, remote_call_fetch


def template(*lines):
    return lambda job, command: "\n".join(["#!/bin/bash", *lines, command])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "options", "resources"),
    [
        ("pbs", {"options": "-l mem=8gb"}, "mem=8gb"),
        ("pbs", {"options": "-l ncpus=4", "memory": "1G"}, "ncpus=4 mem=1024mb"),
        ("pbs", {"options": "-l jobfs=9gb", "cpus": 2, "gpus": 1}, "jobfs=9gb ncpus=2 ngpus=1"),
        ("pbs", {"options": "-l place=excl"}, "place=excl select=1:ncpus=1"),
        ("pbs", {"template": template("#PBS -l place=excl")}, "place=excl select=1:ncpus=1"),
        ("pbs", {"template": template("#PBS -l ncpus=2"), "cpus": 2}, "ncpus=2"),
        ("pbs", {"template": template("#PBS -l nodes=1:ppn=1"), "cpus": 2, "memory": "1G"}, "nodes=1:ppn=2 mem=1024mb"),
        ("pbs", {"template": template("#PBS -l select=2:ncpus=1:model=a"), "cpus": 2}, "select=1:ncpus=2:model=a"),
        ("pbs", {"template": template("#PBS -l select=ncpus=8"), "memory": "1G"}, "select=1:ncpus=8:mem=1024mb"),
        ("torque", {"template": template("#PBS -l nodes=1:ppn=1:fast"), "cpus": 2}, "nodes=1:ppn=2:fast"),
        ("torque", {"template": template("#PBS -l nodes=node1"), "cpus": 2}, "nodes=node1:ppn=2"),
    ],
)
def test_pbs_is_asked_in_the_form_that_the_site_uses(request, tmp_path, system, options, resources):
    lab = request.getfixturevalue(system)
    with PBSManager(**options).connect() as scheduler:
        scheduler.submit(Job("sized", "true", f"{tmp_path}/a"))
    assert {f"{name}={value}" for name, value in lab.resources.items()} == set(resources.split())
    assert len(lab.tasks) == 1


@sites("pbs")
def test_a_subjob_is_not_given_its_arrays_exit_code(site, tmp_path):
    site.history = False
    body = '[ "$WORKERS_ARRAY_INDEX" = 1 ] || exit 97; exec sleep 100'
    with PBSManager().connect() as scheduler:
        first, second = scheduler.submit(Job("pair", body, f"{tmp_path}/a", array=2))
        [info] = wait_for(scheduler, [first], lambda info: not info.listed)
        assert info.exit_code is None
        assert scheduler.status([second])[second].status.state is not State.ENDED


@pytest.mark.parametrize(
    "listed",
    [
        "job_state = X\n    comment = Subjob terminated",
        "job_state = F\n    comment = Subjob finished",
        "job_state = X\n    substate = 91\n    comment = Subjob finished",
    ],
)
def test_a_deleted_subjob_without_a_record_counts_as_cancelled(listed):
    printed = f"Job Id: 7[0].head\n    {listed}\n    Exit_status = 1\n"
    [info] = PBSManager().parse_status(Completed(("qstat",), 0, printed, ""))
    assert (info.status.ending, info.exit_code) == (Ending.CANCELLED, None)


@sites("pbs")
def test_pbs_cancels_a_mix_of_arrays_jobs_and_finished_subjobs(site, tmp_path):
    body = '[ "$WORKERS_ARRAY_INDEX" = 1 ] || exec sleep 100'
    with PBSManager().connect() as scheduler:
        first, second, plain = (scheduler.submit(Job("mix", body, f"{tmp_path}/a", array=n)) for n in (2, 2, None))
        wait_for(scheduler, first[1:])
        scheduler.cancel(first[1:])
        scheduler.cancel(first + second + plain)
        wait_until(lambda: not site.queue(), 30, "the queue to empty")
        for size in (2, 2, None):
            scheduler.submit(Job("mix", body, f"{tmp_path}/a", array=size))
        scheduler.cancel_named("mix")
        wait_until(lambda: not site.queue(), 30, "the queue to empty")


@pytest.mark.parametrize(
    ("listed", "state", "ending"),
    [
        ("job_state = E|substate = 63|Exit_status = -11", State.RUNNING, Ending.REQUEUED),
        ("job_state = R|substate = 42|comment = {ran} and terminated by ada@head", State.RUNNING, Ending.CANCELLED),
        ("job_state = E|comment = {ran} and terminated by ada@head|Exit_status = 0", State.ENDED, Ending.CANCELLED),
        ("job_state = F|substate = 93|comment = {ran} and failed|Exit_status = 137", State.ENDED, Ending.EXITED),
        ("job_state = F|substate = 93|Exit_status = -29", State.ENDED, Ending.TIME_LIMIT),
        ("job_state = H|substate = 22|Hold_Types = s|depend = afterany:4.head@head", State.QUEUED, None),
    ],
)
def test_what_openpbs_listed_is_understood(listed, state, ending):
    lines = listed.format(ran="Job run at Mon Jan 04 at 10:17 on (node1:ncpus=1)").split("|")
    printed = "\n    ".join(["Job Id: 7.head", *lines])
    [info] = PBSManager(flavor="pro").parse_status(Completed(("qstat",), 0, printed, ""))
    assert (info.status.state, info.status.ending) == (state, ending)


@sites("pbs")
def test_pbs_takes_and_then_deletes_a_job_that_waits_for_an_unknown_one(site, tmp_path):
    with PBSManager().connect() as scheduler:
        [info] = wait_for(scheduler, scheduler.submit(Job("orphan", "true", f"{tmp_path}/a", after_any=("99999",))))
    assert info.status.ending is Ending.CANCELLED


def test_a_site_without_ngpus_is_not_blamed_on_options(pbs):
    with PBSManager(gpus=1).connect() as scheduler:
        assert "Drop gpus=" in str(scheduler.refusal(Completed(("qsub",), 187, "", "qsub: Unknown resource: ngpus")))


def test_lsf_waits_for_a_suitable_host(lsf, cluster):
    group = add_workers(LSFManager(cpus=999), min_workers=0)

    def why_it_waits():
        with pytest.raises(TimeoutError) as caught:
            group.wait(timeout=0.2)
        return "no suitable hosts" in str(caught.value) and str(caught.value)

    assert "lshosts" in wait_until(why_it_waits)
    lsf.tasks[0].stuck = None
    assert len(group.wait(timeout=60)) == 1


@pytest.mark.parametrize("name", ["BSUB_QUIET", "BSUB_STDERR"])
@pytest.mark.parametrize("by_prefix", [False, True])
def test_no_variable_hides_lsfs_job_id(lsf, tmp_path, monkeypatch, name, by_prefix):
    if not by_prefix:
        monkeypatch.setenv(name, "1")
    with LSFManager(prefix=f"export {name}=1" if by_prefix else None).connect() as scheduler:
        [id] = scheduler.submit(Job("told", "true", f"{tmp_path}/a"))
    assert id.partition("@")[0] == lsf.tasks[0].id


def test_grid_engine_keeps_the_sites_parallel_environment(gridengine, cluster, tmp_path):
    (tmp_path / "pe").write_text(gridengine.run("qconf", "-sp", "smp").replace("smp", "site"))
    gridengine.run("qconf", "-Ap", tmp_path / "pe")
    gridengine.run("qconf", "-aattr", "queue", "pe_list", "site", "all.q")
    sites = template("#$ -pe site 1")
    [worker] = add_workers(GridEngineManager(cpus=2, template=sites, setup="export GIVEN=$PE:$NSLOTS"), timeout=60)
    assert remote_call_fetch(os.getenv, worker, "GIVEN") == "site:2"
    with pytest.raises(LaunchError, match=r"nope.* does not exist"):
        add_workers(GridEngineManager(cpus=2, template=sites, pe="nope"))
    assert "smp" not in GridEngineManager(cpus=2, options="-pe site 2").script()
