"""The layer below workers: any script as a job, seen from any process."""

import shlex

import pytest

from managers import Ending, ManagerError, SlurmManager, State
from managers.batch import Job
from tests.support import wait_until


def finished(scheduler, ids, timeout=30):
    def look():
        infos = scheduler.status(ids).values()
        return all(info.status.state is State.ENDED for info in infos) and list(infos)

    return wait_until(look, timeout)


def test_elements_know_who_they_are_and_dependents_wait(slurm, tmp_path):
    folder = tmp_path / "a b %j $x 'q'"
    folder.mkdir()
    body = 'echo "$WORKERS_JOB $WORKERS_ARRAY_INDEX $WORKERS_RESTARTS"'
    array = Job("fit", body, f"{folder}/fit", array=2, max_running=1)
    with SlurmManager().connect() as scheduler:
        ids = scheduler.submit(array)
        total = Job("sum", f"cat {shlex.quote(str(folder))}/fit.*; exit 3", f"{folder}/sum", after=tuple(ids))
        last = scheduler.submit(total)
    with SlurmManager().connect() as later:
        assert [info.exit_code for info in finished(later, ids + last)] == [0, 0, 3]
        assert {info.id for info in later.find("fit")} >= set(ids)
    assert (folder / "sum.0.log").read_text() == f"{ids[0]} 0 0\n{ids[1]} 1 0\n"


def test_cancel_by_id_and_by_name(slurm, tmp_path):
    with SlurmManager(options=["--begin=now+600"]).connect() as scheduler:
        first, second, other = (scheduler.submit(Job(name, ":", f"{tmp_path}/x"))[0] for name in ("a", "b", "other"))
        assert "BeginTime" in wait_until(lambda: scheduler.status([first])[first].status.reason.replace("PENDING", ""))
        scheduler.cancel([first, "999999"])
        scheduler.cancel_named("b")
        assert [info.status.ending for info in finished(scheduler, [first, second])] == [Ending.CANCELLED] * 2
        assert slurm.queue() == [other]
        assert not scheduler.status(["999999"])["999999"].listed


@pytest.mark.long
def test_a_job_requeues_itself_with_no_path_and_appends_to_its_log(slurm, tmp_path):
    with SlurmManager().connect() as scheduler:
        requeue = f'PATH= {shlex.join(scheduler.requeue_command())} "${{WORKERS_JOB%@*}}"; exec sleep 60'
        body = f"echo run $WORKERS_RESTARTS; [ $WORKERS_RESTARTS = 1 ] || {{ {requeue}; }}"
        (info,) = finished(scheduler, scheduler.submit(Job("again", body, f"{tmp_path}/x", requeue=True)), 60)
    assert info.restarts == 1
    assert (tmp_path / "x.0.log").read_text() == "run 0\nrun 1\n"


def test_a_template_surrounds_the_body_but_cannot_rename_the_job(slurm, tmp_path):
    def template(job, command):
        return f"\ufeff#!/bin/bash\r\n#SBATCH -J site -p short\r\n\r\necho before\r\n{command}\r\necho after\r\n"

    with SlurmManager(template=template).connect() as scheduler:
        (info,) = finished(scheduler, scheduler.submit(Job("mine", "echo $SLURM_JOB_PARTITION", f"{tmp_path}/x")))
    assert info.name == "mine"
    assert (tmp_path / "x.0.log").read_text() == "before\nshort\nafter\n"


def test_equal_numbers_on_two_clusters_are_not_confused(slurm_pair, tmp_path):
    east, west = slurm_pair
    with SlurmManager(cluster="west").connect() as scheduler:
        (id,) = scheduler.submit(Job("far", "exec sleep 60", f"{tmp_path}/x"))
        assert id.endswith("@west")
        assert (east.queue(), west.queue()) == ([], [id.removesuffix("@west")])
        with pytest.raises(ManagerError, match="not on cluster west"):
            scheduler.cancel([id.replace("west", "east")])
        scheduler.cancel([id])
        assert finished(scheduler, [id])[0].status.ending is Ending.CANCELLED
