"""Requests that an HTCondor pool cannot meet, cannot meet yet, or finds too small."""

import json

import pytest

from managers import Ending, HTCondorManager, State
from managers.batch import Job
from managers.shell import Completed
from tests.managers.schedulers.support import wait_for
from tests.support import wait_until
from workers import LaunchError, Registry, WorkersError, add_workers

# The lab has no control groups to limit memory with, so the job kills itself and a rule holds it.
GREEDY = {
    "setup": "kill -KILL $$",
    "options": ["on_exit_hold = true", 'on_exit_hold_reason = "memory usage exceeded request_memory"'],
}


def first_look(tmp_path, **options):
    with HTCondorManager(**options).connect() as scheduler:
        [id] = scheduler.submit(Job("asks", "true", f"{tmp_path}/a"))
        return scheduler.status([id])[id].status


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 99}, "you asked for 99 CPUs; the most that any suitable slot has is 16 CPUs"),
        ({"memory": "99T"}, r"103809024 MB of memory; the most that any suitable slot has is \d+ MB"),
        ({"options": "request_gpus = 2"}, "you asked for 2 GPUs; the most that any suitable slot has is 0 GPUs"),
        ({"options": 'requirements = Memory > 1 && OpSys == "a && (b"'}, 'no slot meets .*OpSys == "a && .b"'),
        ({"options": "requirements = HasTeleport"}, "no slot meets the requirements .HasTeleport"),
    ],
)
def test_a_request_that_no_slot_can_match_fails(htcondor, cluster, options, message):
    with pytest.raises(LaunchError, match=f"(?s)can never start.*{message}.*WorkersWaitForSlots"):
        add_workers(HTCondorManager(2, **options), timeout=60)
    wait_until(lambda: not htcondor.queue(), what="the queue to empty")


@pytest.mark.parametrize(
    "options",
    [
        {"cpus": 99, "options": "+WorkersWaitForSlots = true"},
        {"options": "requirements = LoadAvg < -1"},
        {"options": "requirements = HasTeleport && HasWings || LoadAvg < -1"},
    ],
)
def test_a_request_that_may_yet_match_waits(htcondor, tmp_path, options):
    status = first_look(tmp_path, **options)
    assert (status.state, status.ending) == (State.QUEUED, None)


def test_a_busy_pool_is_waited_for(htcondor, tmp_path):
    # One CPU, as the lab may never have all 16 free: a job that is removed while the schedd asks for its slot leaves
    # that slot claimed and idle, and the tests before this one remove many.
    with HTCondorManager().connect() as scheduler:
        ids = scheduler.submit(Job("occupies", "exec sleep 100", f"{tmp_path}/b"))
        wait_for(scheduler, ids, lambda info: info.status.state is State.RUNNING)
    wait_until(lambda: "16" not in htcondor.run("condor_status", "-af", "Cpus").split())
    status = first_look(tmp_path, cpus=16)
    assert (status.state, status.ending) == (State.QUEUED, None) and "better-analyze" in status.reason


def test_a_pool_with_no_slots_now_is_waited_for(htcondor, tmp_path):
    htcondor.run("condor_off", "-fast", "-daemon", "startd")
    try:
        wait_until(lambda: not htcondor.run("condor_status", "-af", "Name"), 30)
        status = first_look(tmp_path, cpus=99)
    finally:
        htcondor.run("condor_on", "-daemon", "startd")
        wait_until(lambda: htcondor.run("condor_status", "-af", "Name"), 60)
    assert (status.ending, status.reason) == (None, "idle: the pool has no slots now")


@pytest.fixture
def advertise(htcondor, tmp_path):
    """Lists one more slot in the pool, which takes no jobs."""

    def send(command, *lines):
        (tmp_path / "ad").write_text("\n".join(['Name = "extra"', 'MyAddress = "<127.0.0.1:1>"', *lines, ""]))
        htcondor.run("condor_advertise", command, tmp_path / "ad")

    def is_listed():
        return "extra" in htcondor.run("condor_status", "-af", "Name")

    def add(*lines):
        system = htcondor.run("condor_status", "-limit", "1", "-af:lrn", "Arch", "OpSys").strip().splitlines()
        send("UPDATE_STARTD_AD", 'MyType = "Machine"', "Requirements = false", *system, *lines)
        wait_until(is_listed)

    yield add
    send("INVALIDATE_STARTD_ADS", 'MyType = "Query"', 'TargetType = "Machine"', 'Requirements = Name == "extra"')
    wait_until(lambda: not is_listed())


def test_one_slot_must_have_it_all(advertise, tmp_path):
    advertise("Cpus = 64", "Memory = 10")
    status = first_look(tmp_path, cpus=64, memory="100M")
    assert status.ending is Ending.NEVER_STARTS and "but not all in one" in status.reason


def test_glide_ins_may_yet_bring_a_larger_slot(advertise, tmp_path):
    advertise("Cpus = 1", 'GLIDEIN_Site = "elsewhere"')
    status = first_look(tmp_path, cpus=99)
    assert status.ending is None and "until other slots come: you asked for 99 CPUs" in status.reason


def test_so_may_another_pool(htcondor, tmp_path, monkeypatch):
    monkeypatch.setenv("_CONDOR_FLOCK_TO", "localhost")  # only the commands see this, not the lab's schedd
    status = first_look(tmp_path, cpus=99)
    assert status.ending is None and "until other slots come" in status.reason


def test_a_worker_that_is_held_for_memory_ran_out_of_it(htcondor, cluster):
    with pytest.raises(LaunchError, match=r"(?s)ended \(ran out of memory\).*exceeded request_memory.*memory="):
        add_workers(HTCondorManager(memory="1G", **GREEDY), timeout=60)
    wait_until(lambda: not htcondor.queue(), what="the queue to empty")


def test_so_did_a_detached_job(htcondor, tmp_path):
    job = Registry(tmp_path / "jobs").run(HTCondorManager(**GREEDY), "true")
    with pytest.raises(WorkersError, match=r"ran out of memory, and is held.*memory="):
        job.result(timeout=60)


@pytest.mark.parametrize(
    ("code", "reason", "ending"),
    [
        (34, "Job has gone over cgroup memory limit of 2048 megabytes.", Ending.OUT_OF_MEMORY),
        (34, "Job has exceeded request_disk (1.00 GB).", Ending.NEVER_STARTS),
        (13, "Transfer input files failure: /data/memory.txt", Ending.NEVER_STARTS),
        (26, "The expression 'MemoryUsage > 9 || NumJobStarts > 0' evaluated to TRUE", Ending.NEVER_STARTS),
    ],
)
def test_which_holds_are_for_memory(code, reason, ending):
    job = {"ClusterId": 1, "ProcId": 0, "JobStatus": 5, "NumJobStarts": 1, "HoldReasonCode": code, "HoldReason": reason}
    [info] = HTCondorManager().parse_status(Completed(("condor_q",), 0, json.dumps([job]), ""))
    assert info.status.ending is ending
