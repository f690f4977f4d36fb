"""Which of a job's processes end with it, and which hear its signals."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from managers import LocalManager
from tests.jobs.support import PATIENCE, printed, until_file
from tests.support import alive, wait_until
from workers import WorkerLost

ONE = LocalManager(1)


@pytest.mark.linux
@pytest.mark.parametrize("leads_its_group", [True, False])
def test_the_item_dies_with_its_element_and_stays_in_its_group(registry, tmp_path, leads_its_group):
    def work():
        child = subprocess.Popen(["sleep", "1000"])
        print("begun", os.getppid(), os.getpid(), child.pid)
        ctypes.PyDLL(None).sleep(1000)

    (wrapper := tmp_path / "python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit\n')
    wrapper.chmod(0o755)
    job = registry.submit(ONE if leads_its_group else LocalManager(1, python=str(wrapper)), work)
    element, *family = (psutil.Process(int(pid)) for pid in printed(job, "begun")[1:])
    try:
        assert (os.getpgid(element.pid) == element.pid) == leads_its_group
        assert {os.getpgid(one.pid) for one in family} == {os.getpgid(element.pid)}
        keeper = psutil.Process(os.getpgid(element.pid)).parent()
        keeper.kill()  # or it would clean up, as not every scheduler can
        wait_until(lambda: not alive(keeper.pid))
        element.kill()
        wait_until(lambda: not any(alive(one.pid) for one in (family if leads_its_group else family[:1])))
    finally:
        for one in family:
            with contextlib.suppress(psutil.Error):
                one.kill()
    with pytest.raises(WorkerLost, match="its processes are gone"):
        job.result(PATIENCE)


def test_a_fork_that_outlives_its_runner_does_not_take_the_element_along(registry):
    def leave_a_fork(_):
        if not (pid := os.fork()):
            time.sleep(1000)
        return pid

    forks = registry.map(LocalManager(1, max_calls=1), leave_a_fork, "ab", chunk_size=2).result(PATIENCE)
    wait_until(lambda: not any(map(alive, forks)))


def test_a_signal_to_the_jobs_group_reaches_a_commands_children(registry, tmp_path):
    inner = 'trap "touch heard; exit 1" USR2; echo begun $$; while :; do sleep 0.1; done'
    job = registry.run(ONE, f"test -e heard && exit; trap : USR2; sh -c '{inner}'; exit 1")
    element = psutil.Process(int(printed(job, "begun")[1])).parents()[2]
    os.killpg(element.pid, signal.SIGUSR2)
    assert job.result(PATIENCE) == 0 and (tmp_path / "heard").exists()


@pytest.mark.slow
def test_a_job_outlives_the_job_that_submitted_it(registry, tmp_path):
    def submit():
        registry.submit(LocalManager(1), until_file, "go", name="inner")
        return os.getppid()

    element = registry.submit(ONE, submit).result(PATIENCE)
    wait_until(lambda: not alive(element))
    (tmp_path / "go").write_text("went")
    assert registry["inner"].result(PATIENCE) == "went"
