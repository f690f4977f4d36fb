"""Taking unstarted work back from a worker, at awkward moments."""

import os
import time

from workers import add_workers, board, pmap, remote_call_fetch, running
from workers.wire import codec, messages


def be_slow_to_report_skips():
    encode = codec.Encoder.encode

    def slowly(self, lane, batch):
        time.sleep(0.05 * (batch[0][1] == messages.SKIPPED))
        return encode(self, lane, batch)

    codec.Encoder.encode = slowly


def test_a_batch_that_is_skipped_during_a_hand_back_gives_its_results_once(cluster):
    def overrun_now_and_then(n):
        call, give_up = running.process_call, time.monotonic() + 1
        while n % 100 == 50 and call.cells[board.EPOCH] == call.epoch and time.monotonic() < give_up:
            os.sched_yield()
        return n

    add_workers(1)
    remote_call_fetch(be_slow_to_report_skips, 2)
    assert pmap(overrun_now_and_then, range(1500), batch_size=10) == list(range(1500))
