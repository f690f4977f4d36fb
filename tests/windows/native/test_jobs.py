import os
import time

import pytest

from managers import LocalManager
from tests.support import alive, wait_until
from workers import Registry, Requeue, load_checkpoint, save_checkpoint


@pytest.mark.long
def test_local_jobs_resume_crash_and_are_cancelled(tmp_path):
    def work(item):
        print(item, os.getpid())
        if item == "resumes" and not load_checkpoint():
            save_checkpoint("grüße")
            raise Requeue
        if item == "crashes":
            os._exit(7)
        time.sleep(300 if item == "hangs" else 0)
        return load_checkpoint()

    job = Registry(tmp_path / "my jobs").map(LocalManager(1), work, ["resumes", "crashes", "hangs"], chunk_size=3)
    pid = int(wait_until(lambda: job.search("hangs"), 100)[2][0].split()[1])
    assert job.cancel()
    wait_until(lambda: not alive(pid))
    assert job.results() == {0: "grüße"} and "exited with code 7" in job.errors()[1]
    assert job.logs().count("resumes") == 2 and job.counts()["cancelled"] == 1


@pytest.mark.long
def test_an_item_that_hangs_times_out(tmp_path):
    job = Registry(tmp_path / "jobs").map(LocalManager(1), time.sleep, [300, 0], chunk_size=2, timeout=1)
    job.wait(100)
    assert job.results() == {1: None} and "CallTimeout" in job.errors()[0]
    assert "ignored the interrupt" not in job.logs()
