"""Taking unstarted work back from a worker, at awkward moments."""

import os
import time

import pytest

from managers import LocalManager
from tests.api.support import count_run, occupy, runs, until_exists
from tests.support import wait_until, write_script
from workers import ANY, WorkerLost, add_workers, my_id, pmap, remote_call, remote_call_fetch, remove_workers
from workers.protocol import codec, messages
from workers.worker import board, running


def be_slow_to_report_skips():
    encode = codec.Encoder.encode

    def slowly(self, lane, batch):
        time.sleep(0.05 * (batch[0][1] == messages.SKIPPED))
        return encode(self, lane, batch)

    codec.Encoder.encode = slowly


@pytest.mark.slow
def test_a_batch_that_is_skipped_during_a_hand_back_gives_its_results_once(cluster):
    def overrun_now_and_then(n):
        call, give_up = running.process_call, time.monotonic() + 1
        while n % 100 == 50 and call.cells[board.EPOCH] == call.epoch and time.monotonic() < give_up:
            os.sched_yield()
        return n

    add_workers(1)
    remote_call_fetch(be_slow_to_report_skips, 2)
    assert pmap(overrun_now_and_then, range(1500), batch_size=10) == list(range(1500))


def test_a_warning_while_the_runner_is_replaced_does_not_run_its_call_again(cluster, tmp_path):
    warn_while_attaching = """
        import asyncio, os, signal
        from workers.worker.supervisor import Supervisor

        async def attach(self, attach=Supervisor._attach):
            await attach(self)
            if not self._lanes_open:
                os.kill(os.getpid(), signal.SIGTERM)
                await asyncio.sleep(0.1)

        Supervisor._attach = attach
    """

    def crash():
        count_run(tmp_path, "crash")
        until_exists(tmp_path / "go")
        os._exit(1)

    write_script(tmp_path, warn_while_attaching, "sitecustomize.py")
    add_workers(LocalManager(1, env={"PYTHONPATH": str(tmp_path)}))
    future = remote_call(crash, ANY)
    add_workers(1)
    (tmp_path / "go").touch()
    assert isinstance(future.exception(), WorkerLost)
    assert runs(tmp_path, "crash") == 1


@pytest.mark.slow
def test_calls_that_a_removed_worker_had_not_started_run_elsewhere(pair, tmp_path):
    held, release = occupy(3, tmp_path)
    futures = [remote_call(time.sleep, ANY, 0.0002) for _ in range(2000)]
    wait_until(futures[100].done)
    remove_workers(2)
    release.touch()
    assert sum(future.exception() is not None for future in [held, *futures]) <= 1


@pytest.mark.slow
def test_calls_that_each_turn_out_a_little_slow_are_shared_out(cluster):
    def nap(seconds):
        time.sleep(seconds) if seconds else None
        return my_id()

    for worker in add_workers(2):
        for _ in range(30):
            remote_call_fetch(nap, worker, 0)
    with cluster._driver.io.turn:  # so that they come as one burst
        futures = [remote_call(nap, ANY, 0.012) for _ in range(80)]
    places = [future.result() for future in futures]
    assert min(map(places.count, (2, 3))) > 10
