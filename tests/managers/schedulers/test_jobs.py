"""What detached jobs need of each scheduler: arrays, caps, dependencies, requeueing and names."""

import pytest

from managers import Ending, LSFManager, ManagerError, State
from managers.batch import Job
from tests.managers.schedulers.support import AWKWARD, sites, wait_for


@sites()
def test_a_capped_array_runs_in_turn_and_before_the_job_that_waits_for_it(site, tmp_path):
    record = tmp_path / "record"
    body = f'echo "$WORKERS_ARRAY_INDEX $WORKERS_JOB" >>{record}; sleep 0.5; echo end >>{record}'
    with site.Manager().connect() as scheduler:
        ids = scheduler.submit(Job("array", body, f"{tmp_path}/a", array=2, max_running=1, requeue=False))
        last = scheduler.submit(Job("last", body, f"{tmp_path}/b", array=1, after=tuple(ids)))
        infos = wait_for(scheduler, last, lambda info: info.status.ending is not None)
    assert infos[0].status.ending is Ending.EXITED
    assert record.read_text().splitlines() == [f"0 {ids[0]}", "end", f"1 {ids[1]}", "end", f"0 {last[0]}", "end"]


@sites("htcondor", "pbs", "torque", "lsf", "flux")
def test_exit_code_and_node_are_told_and_a_successor_runs_all_the_same(site, tmp_path):
    with site.Manager().connect() as scheduler:
        failing = scheduler.submit(Job("fails", "sleep 1; exit 7", f"{tmp_path}/a"))
        after = scheduler.submit(Job("next", "true", f"{tmp_path}/b", after_any=tuple(failing)))
        infos = wait_for(scheduler, failing + after, lambda info: info.exit_code is not None)
    assert [(info.exit_code, info.node) for info in infos] == [(7, site.node), (0, site.node)]


@sites("gridengine", "htcondor", "pbs", "torque", "lsf")
def test_a_requeued_job_counts_its_runs_and_appends_to_its_log(site, tmp_path):
    with site.Manager().connect() as scheduler:
        argv = scheduler.requeue_command()
        body = 'echo "run $WORKERS_RESTARTS"; [ $WORKERS_RESTARTS = 1 ] && exit; exec sleep 100'
        job = Job("again", body, f"{tmp_path}/{AWKWARD}", requeue=True)
        ids = scheduler.submit(job)
        log = tmp_path / job.log_path()
        wait_for(scheduler, ids, lambda _: log.exists() and log.read_text())
        if argv:
            assert scheduler.run([*argv, *ids]).code == 0
        else:
            site.requeue(*ids)
        wait_for(scheduler, ids)
    assert log.read_text() == "run 0\nrun 1\n"


@sites()
def test_jobs_are_found_and_cancelled_by_their_exact_name(site, tmp_path):
    with site.Manager().connect() as scheduler:
        assert not scheduler.find("fit")
        mine = scheduler.submit(Job("fit", "exec sleep 100", f"{tmp_path}/a", array=2, max_running=1))
        other = scheduler.submit(Job("fit-1", "exec sleep 100", f"{tmp_path}/b"))
        assert sorted(info.id for info in scheduler.find("fit")) == sorted(mine)
        scheduler.cancel_named("fit")
        wait_for(scheduler, mine)
        assert scheduler.status(other)[other[0]].status.ending is None
        scheduler.cancel(mine + other)
        wait_for(scheduler, other)
        scheduler.cancel_named("fit")
        unknown = scheduler.qualified("99999.0" if site.system == "htcondor" else "99999")
        assert not scheduler.status([unknown])[unknown].listed
    assert not site.queue()


@sites("pbs", "torque", "lsf", "flux", real=False)
def test_a_silent_scheduler_is_not_an_empty_queue(site, tmp_path):
    with site.Manager().connect() as scheduler:
        ids = scheduler.submit(Job("waits", "exec sleep 100", f"{tmp_path}/a"))
        site.down = True
        assert scheduler.status(ids)[ids[0]].status.state is State.UNKNOWN
        with pytest.raises(ManagerError, match="did not cancel"):
            scheduler.cancel(ids)
        with pytest.raises(ManagerError, match="did not answer"):
            scheduler.find()


def test_lsf_tells_when_a_dependency_has_failed(lsf, tmp_path):
    with LSFManager().connect() as scheduler:
        failing = scheduler.submit(Job("fails", "false", f"{tmp_path}/a"))
        ids = scheduler.submit(Job("next", "true", f"{tmp_path}/b", after=tuple(failing)))
        [info] = wait_for(scheduler, ids, lambda info: info.status.ending)
    assert info.status.ending is Ending.NEVER_STARTS and "never satisfied" in info.status.reason
