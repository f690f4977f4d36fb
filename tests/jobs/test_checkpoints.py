"""Preemptions, crashes and time limits, rehearsed with LocalManager."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from managers import LocalManager
from tests.jobs.support import PATIENCE, count_runs, printed, until_file
from tests.support import wait_until
from workers import Requeue, WorkerLost, WorkersError, load_checkpoint, save_checkpoint, time_left

ONE = LocalManager(1)
QUICK_TO_KILL = LocalManager(1, env={"WORKERS_GRACE": 0.1})


def preempt(job, start):
    os.kill(int(printed(job, start)[-1]), signal.SIGTERM)


@pytest.mark.slow
def test_a_preempted_call_goes_on_from_its_checkpoint_in_the_same_log(registry, tmp_path):
    job = registry.submit(ONE, count_runs, "go")
    preempt(job, "run 1")
    printed(job, "run 2")
    job.cancel()
    (tmp_path / "go").touch()
    (checkpoint,) = registry.folder.rglob("checkpoints/*")
    sound = checkpoint.read_bytes()
    checkpoint.write_bytes(sound[:-1])
    with pytest.raises(WorkersError, match=r"is damaged\. Delete it"):
        job.run_here()
    checkpoint.write_bytes(sound)
    assert job.run_here() == 3
    assert job.resubmit().result(PATIENCE) == 3
    assert [line.split()[1] for line in job.search("^run")[0]] == ["1", "2", "3"]
    wait_until(lambda: not list(registry.folder.rglob("checkpoints/*")))


@pytest.mark.slow
def test_a_call_without_a_checkpoint_is_not_started_twice_but_an_item_is(registry, tmp_path):
    call = registry.submit(QUICK_TO_KILL, until_file, "go")
    items = registry.map(QUICK_TO_KILL, until_file, ["go"])
    for job in (call, items):
        preempt(job, "begun")
    with pytest.raises(WorkerLost, match="before it had saved a checkpoint"):
        call.result(PATIENCE)
    wait_until(lambda: items.logs().count("begun") == 2, PATIENCE)
    (tmp_path / "go").touch()
    assert items.result(PATIENCE) == [""] and call.logs().count("begun") == 1


def crash(times, checkpoints=0):
    """Kills its process on its first `times` tries, and saves a checkpoint on its first `checkpoints`."""
    with open(f"tries-{times}", "a") as file:
        file.write("x")
    tries = os.path.getsize(f"tries-{times}")
    if tries <= checkpoints:
        save_checkpoint(tries)
    if tries <= times:
        os._exit(9)
    return tries


@pytest.mark.slow
def test_an_item_that_crashes_gets_two_tries_and_a_call_one(registry, tmp_path):
    items, call = registry.map(ONE, crash, [1, 5, 0], chunk_size=3), registry.submit(ONE, crash, 6)
    assert items.wait(PATIENCE).counts == {"done": 2, "lost": 1} and call.wait(PATIENCE).state == "lost"
    assert items.results() == {0: 2, 2: 1} and "exited with code 9" in items.errors()[1]
    assert "exited with code 9" in items.logs(0)
    assert [(tmp_path / f"tries-{times}").read_text() for times in (5, 6)] == ["xx", "x"]


@pytest.mark.slow
def test_a_call_that_crashes_goes_on_while_it_saves_new_checkpoints(registry, tmp_path):
    advancing, stuck = registry.submit(ONE, crash, 3, checkpoints=3), registry.submit(ONE, crash, 5, checkpoints=1)
    assert advancing.result(PATIENCE) == 4
    assert stuck.wait(PATIENCE).state == "lost" and (tmp_path / "tries-5").read_text() == "xx"


@pytest.mark.slow
def test_a_crash_still_counts_after_a_requeue(registry, tmp_path):
    def crash_or_requeue(_):
        if crash(0) == 2:
            raise Requeue
        os._exit(9)

    assert registry.map(ONE, crash_or_requeue, [0]).wait(PATIENCE).state == "lost"
    assert (tmp_path / "tries-0").read_text() == "xxx"


def test_a_preempted_command_hears_of_it_and_starts_again(registry):
    line = """
        test -e heard && exit
        trap "touch heard; exit 1" TERM
        echo under $(ps -o ppid= $PPID)
        while :; do sleep 0.1; done
    """
    job = registry.run(ONE, line)
    preempt(job, "under")
    assert job.result(PATIENCE) == 0


class Resumable:
    def __call__(self, resumed):
        print("under", os.getppid())
        time.sleep(0 if resumed else 100)
        return resumed

    def checkpoint(self, resumed):
        return SimpleNamespace(function=self, args=(True,), kwargs={})


@pytest.mark.slow
def test_a_submitit_style_callable_is_honoured_at_the_time_limit(registry):
    job = registry.submit(LocalManager(time="60s", warn_before="59.5s"), Resumable(), False)
    assert job.result(PATIENCE) is True


def test_a_map_takes_no_new_item_once_warned(registry):
    def process(_):
        assert 0 < time_left() < 60
        time.sleep(0.1)
        return os.getppid()

    job = registry.map(LocalManager(1, time="60s", warn_before="59.95s"), process, "ab", chunk_size=2)
    assert len(set(job.result(PATIENCE))) == 2


@pytest.mark.long
def test_the_time_limit_stops_a_deaf_call_which_goes_on_only_if_it_got_further(registry):
    def deaf():
        if not load_checkpoint():
            save_checkpoint(True)
        print("working")
        time.sleep(100)

    job = registry.submit(LocalManager(time="4s"), deaf)
    with pytest.raises(WorkerLost, match="reached its time limit"):
        job.result(PATIENCE)
    assert job.logs().count("begins") == bool(list(registry.folder.rglob("checkpoints/*")))


@pytest.mark.long
@pytest.mark.timeout(600)
def test_requeues_are_bounded(registry):
    def never():
        raise Requeue

    with pytest.raises(WorkersError, match="requeued 100 times"):
        registry.submit(ONE, never).result(550)
