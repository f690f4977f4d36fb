"""What HPCPackManager decides without Windows."""

import sys
from xml.etree import ElementTree

import pytest

from managers import Ending, HPCPackManager, State
from managers.hpcpack import scheduler
from workers import LaunchError, add_workers


def test_the_job_file_has_a_plain_task_for_each_worker_and_keeps_text_as_text():
    manager = HPCPackManager(
        3, cpus=4, memory="2G", time="1:30", partition="big <nodes>", account='R&D "*"', python=r"C:\100% a\python.exe"
    )
    xml, end, batch_file = manager.script().partition("</Job>")
    job = ElementTree.fromstring(xml + end)
    assert (job.get("NodeGroups"), job.get("Project")) == ("big <nodes>", 'R&D "*"')
    assert job.get("EstimatedProcessMemory") == "2048"
    tasks = job.findall("{*}Tasks/{*}Task")
    assert [(task.get("MinCores"), task.get("RuntimeSeconds")) for task in tasks] == [("4", "5400")] * 3
    assert not any(task.get("IsParametric") or "*" in task.get("CommandLine") for task in tasks)
    assert r"C:\100%% a\python.exe" in batch_file


@pytest.mark.parametrize("scheduler", [None, "", " "])
def test_an_empty_scheduler_is_left_out(scheduler):
    assert HPCPackManager(scheduler=scheduler).command("job", "view", "1") == ["job.exe", "view", "1"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"via": "login"}, "cannot apply via"),
        ({"prefix": "module load x"}, "cannot apply prefix"),
        ({"gpus": 1}, "cannot apply gpus"),
        ({"template": max}, "cannot apply template"),
        ({"options": "/Password:x"}, "hpccred"),
        ({"options": "/jobname:x"}, "by its name"),
        ({"options": "--priority=1"}, "one flag of `job new`"),
        ({"scheduler": "a b"}, "head node's name"),
        ({"python": '"python"'}, "without quotes"),
        ({"account": "a\nb"}, "line break"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        HPCPackManager(1, **options)


@pytest.mark.skipif(sys.platform == "win32", reason="the refusal is for other systems")
def test_a_driver_elsewhere_is_refused(cluster):
    with pytest.raises(LaunchError, match="needs a driver on Windows"):
        add_workers(HPCPackManager(1))


@pytest.mark.parametrize(
    ("job", "task", "state", "ending", "code"),
    [
        ("Running", "Dispatching", State.QUEUED, None, None),
        ("Running", "Running\nExit Code : 0", State.RUNNING, None, None),
        ("Queued", "Running", State.QUEUED, None, None),
        ("Canceled", "Queued", State.ENDED, Ending.CANCELLED, None),
        ("Running", "Failed\nExit Code : -1073741819", State.ENDED, Ending.EXITED, 0xC0000005),
        ("Running", "Failed\nError Message : Task exceeded its run time.", State.ENDED, Ending.TIME_LIMIT, None),
        ("Canceled\nError Message : The job was preempted.", "Failed", State.ENDED, Ending.PREEMPTED, None),
    ],
)
def test_a_tasks_status_takes_its_jobs_into_account(job, task, state, ending, code):
    (job,), (task,) = scheduler.records(f"Id : 7\nState : {job}"), scheduler.records(f"Task Id : 7.1\nState : {task}")
    info = scheduler.task_info("7.1", job, task)
    assert (info.status.state, info.status.ending, info.exit_code) == (state, ending, code)
