"""What the cluster does to running jobs. Each loss has a cause, and the work goes on."""

import contextlib
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.faults import Faults
from managers import SlurmManager
from tests.managers.slurm.support import MODES, modes
from tests.support import wait_until
from workers import (
    WorkerLost,
    add_workers,
    load_checkpoint,
    pmap,
    remote_call,
    remote_call_fetch,
    save_checkpoint,
    should_stop,
    worker_ids,
    worker_info,
)


def busy(worker, tmp_path):
    """A call that has started, and will not end by itself."""
    mark = tmp_path / f"busy-{worker}"
    future = remote_call(lambda: (mark.touch(), time.sleep(600)), worker)
    wait_until(mark.exists)
    return future


def node_of(worker):
    return remote_call_fetch(os.getenv, worker, "SLURMD_NODENAME")


def preempt(slurm):
    slurm.submit("--partition=high", "--nodes=3", "--exclusive", command="true")


def test_scancel_is_named_and_respected(slurm, cluster, tmp_path):
    workers = [add_workers(SlurmManager(2 if mode == "sbatch" else 1, mode, replace=True))[0] for mode in MODES]
    calls = {worker_info(worker).job: busy(worker, tmp_path) for worker in workers}
    slurm.run("scancel", *calls)
    for job, call in calls.items():
        with pytest.raises(WorkerLost, match="cancelled") as caught:
            call.result(30)
        assert job in str(caught.value)
    slurm.wait_until_empty()
    with pytest.raises(WorkerLost):
        pmap(abs, [1])
    assert not slurm.queue()


@pytest.mark.parametrize("mode", ["srun", "sbatch"])
def test_a_node_failure_costs_only_that_nodes_workers(slurm, cluster, tmp_path, mode):
    on = {node_of(id): id for id in add_workers(SlurmManager(2, mode, options="--nodelist=n1,n2"))}
    call = busy(on["n2"], tmp_path)
    slurm.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    with pytest.raises(WorkerLost, match="node failure on n2"):
        call.result(30)
    assert pmap(abs, [-1, -2]) == [1, 2]
    assert list(worker_ids()) == [on["n1"]]


def test_a_runner_that_is_killed_just_before_its_supervisor_did_not_crash(slurm, cluster, tmp_path):
    (worker,) = add_workers(SlurmManager(1))
    call, runner = busy(worker, tmp_path), psutil.Process(worker_info(worker).pid)
    supervisor = runner.parent()
    runner.kill()
    time.sleep(0.05)  # as when Slurm, which kills them one by one, loses the processor in between
    supervisor.kill()
    with pytest.raises(WorkerLost, match="was lost"):
        call.result(30)


@modes("srun", "sbatch", "array")
def test_the_memory_limit_is_named_and_the_worker_goes_on(slurm_cgroup, cluster, mode):
    worker = add_workers(SlurmManager(2, mode, memory="150M"))[0]
    with pytest.raises(WorkerLost, match=r"(?s)out of memory.*150"):
        remote_call_fetch(lambda: len(b"x" * 2**30), worker)
    assert remote_call_fetch(abs, worker, -1) == 1


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
def test_a_lone_worker_hears_the_grace_time_begin(slurm, cluster, tmp_path, mode):
    def work():
        (tmp_path / "working").touch()
        while not should_stop():
            time.sleep(0.02)
        return subprocess.check_output(["squeue", "--noheader", "--partition=main", "--format=%T"], text=True)

    call = remote_call(work, add_workers(SlurmManager(1, mode))[0])
    wait_until((tmp_path / "working").exists)
    wait_until(lambda: mode == "srun" or "warnings" in slurm.run("squeue", "--steps"))
    preempt(slurm)
    assert call.result(60).strip() in ("RUNNING", "SIGNALING"), "once the grace time is over, it is COMPLETING"


@pytest.mark.long
@pytest.mark.parametrize("mode", ["sbatch", "array"])
def test_a_requeue_by_hand_is_not_called_a_preemption(slurm, cluster, tmp_path, mode):
    worker = add_workers(SlurmManager(2 if mode == "sbatch" else 1, mode))[0]
    call = busy(worker, tmp_path)
    slurm.run("scontrol", "requeue", worker_info(worker).job)
    with pytest.raises(WorkerLost, match="was requeued") as caught:
        call.result(30)
    assert "preempted" not in str(caught.value)


@pytest.mark.long
@pytest.mark.parametrize("controller", ["answers", "is away"])
def test_a_requeue_that_went_unseen_is_not_blamed_for_a_later_loss(slurm, cluster, tmp_path, controller):
    runs_seen, gate = [], tmp_path / "gate"

    class Watched(SlurmManager):
        def interpret(self, scheduler, info, before, output):
            runs_seen.append(info.restarts)
            return super().interpret(scheduler, info, before, output)

    hold = f'[ -z "$SLURM_RESTART_COUNT" ] || {{ touch {gate}; while [ -e {gate} ]; do sleep 0.1; done; }}'
    group = add_workers(Watched(1, "array", setup=hold))
    first = worker_info(group[0])
    wait_until(lambda: runs_seen)
    with Faults(slurm, 1) as faults:
        faults.silence_link(group, first)
        slurm.run("scontrol", "requeue", first.job)
        wait_until(gate.exists, 60, "the job to run again")
        with slurm.controller_away() if controller == "is away" else contextlib.nullcontext():
            runs_seen.clear()
            gate.unlink()
            (second,) = wait_until(lambda: set(group) - {first.id}, 60, "the requeued job's worker")
            wait_until(lambda: runs_seen, what="the driver's first look")
    wait_until(lambda: 1 in runs_seen, 60, "the driver to look at the second run")
    call = busy(second, tmp_path)
    slurm.run("scancel", first.job)
    with pytest.raises(WorkerLost, match="was cancelled"):
        call.result(30)


def test_a_wait_for_a_requeue_that_does_not_come_is_seen_to_end(slurm, cluster, capfd):
    group, printed = add_workers(SlurmManager(2, "sbatch")), []
    stopped = worker_info(group[0])
    supervisor = psutil.Process(stopped.pid).parent()
    supervisor.terminate()
    wait_until(lambda: worker_info(stopped.id).state == "draining")
    supervisor.kill()
    wait_until(lambda: printed.append(capfd.readouterr().err) or "will not come back" in "".join(printed), 60)
    assert f"1 worker of job {stopped.job} will not come back" in "".join(printed)


@pytest.mark.long
@pytest.mark.parametrize(
    ("cause", "mode", "count"), [("preempted", "sbatch", 2), ("preempted", "array", 1), ("lost its node", "array", 1)]
)
def test_a_requeued_job_rejoins_and_is_not_doubled(slurm, cluster, tmp_path, cause, mode, count):
    group = add_workers(SlurmManager(count, mode, partition="spot", replace=True))
    old, node, (job,) = set(group), node_of(group[0]), slurm.queue()
    call = busy(group[0], tmp_path)
    time.sleep(1)  # in its first instant the driver may not yet know the job's node, and so not the cause
    if cause == "preempted":
        preempt(slurm)
    else:
        slurm.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    with pytest.raises(WorkerLost, match=cause):
        call.result(30)
    wait_until(lambda: len(set(group) - old) == count, 60, "the requeued job's workers")
    assert {worker_info(id).job for id in group} == {job}
    wait_until(lambda: slurm.queue() == [job], what="no second job")
    assert len(group) == count


@pytest.mark.long
@pytest.mark.parametrize("mode", ["srun", "array"])
def test_a_preempted_call_continues_from_its_checkpoint(slurm, cluster, tmp_path, mode):
    def work(_):
        if state := load_checkpoint():
            return state
        (tmp_path / "working").touch()
        while not should_stop():
            time.sleep(0.05)
        save_checkpoint("warned in time")
        time.sleep(600)

    add_workers(SlurmManager(1, mode, partition="spot", replace=True))
    with ThreadPoolExecutor() as threads:
        results = threads.submit(pmap, work, [0])
        wait_until((tmp_path / "working").exists)
        preempt(slurm)
        assert results.result(90) == ["warned in time"]
    wait_until(lambda: len(slurm.queue()) == 1)


@pytest.mark.long
@pytest.mark.timeout(200)
def test_a_map_outlasts_the_time_limit_and_a_long_call_is_told_why_it_ended(slurm, cluster, tmp_path):
    doomed = [busy(add_workers(SlurmManager(1, mode, time="1m"))[0], tmp_path) for mode in ("srun", "array")]
    group = add_workers(SlurmManager(2, "sbatch", time="1m", warn_before="15s", replace=True))
    started = tmp_path / "started"

    def item(number):
        with started.open("a") as file:
            file.write(f"{number}\n")
        time.sleep(2)
        return os.environ["SLURM_JOB_ID"]

    assert len(set(pmap(item, range(66), pool=group, batch_size=1))) >= 2
    assert len(started.read_text().split()) == 66, "no item was cut short and run again"
    for call in doomed:
        with pytest.raises(WorkerLost, match="time limit"):
            call.result(60)


@pytest.mark.long
def test_a_controller_that_is_away_costs_no_worker_and_leaves_no_job(slurm, cluster):
    running = [add_workers(SlurmManager(1, mode))[0] for mode in ("srun", "array")]
    waiting = add_workers(SlurmManager(2, "sbatch", options="--hold"), min_workers=0)
    unwanted = add_workers(SlurmManager(1, "array", options="--begin=now+600"), min_workers=0)
    wait_until(lambda: len(slurm.queue()) == 4)
    with ThreadPoolExecutor() as threads, slurm.controller_away():
        late = [threads.submit(add_workers, SlurmManager(1, mode, time="5m")) for mode in ("srun", "sbatch")]
        threads.submit(unwanted.close)
        assert not slurm.run("squeue", "--noheader", check=False), "long enough for a query to fail"
        assert [remote_call_fetch(os.system, worker, "sleep 1") for worker in running] == [0, 0]
    slurm.run("scontrol", "release", *[line.split()[0] for line in slurm.queue("%i %r") if "Held" in line])
    waiting.wait(2, timeout=60)
    assert [len(group.result()) for group in late] == [1, 1]
    assert len(worker_ids()) == 6
    wait_until(lambda: len(slurm.queue()) == 5, 40)
