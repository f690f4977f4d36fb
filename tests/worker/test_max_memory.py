"""Under Slurm's control groups, so the kernel does the killing."""

import os
import signal
import time
from dataclasses import replace

import pytest

from managers import Ending, LocalManager, SlurmManager, State, from_queue
from tests.support import wait_until
from workers import Registry, WorkerLost, add_workers, everywhere, pmap, remote_call_fetch, worker_ids


def one_worker(max_memory, *setup):
    note = "export GRANTED=$((WORKERS_MEMORY >> 20))"
    return add_workers(SlurmManager(1, memory="150M", max_memory=max_memory, setup=[note, *setup]), timeout=60)


def hold(mebibytes):
    """Gives the memory of the job in which it worked."""
    assert len(b"x" * (mebibytes << 20))
    return int(os.environ["GRANTED"].removesuffix("M"))


def test_an_item_gets_twice_as_much_until_it_fits_or_meets_the_limit(slurm_cgroup, cluster):
    group = one_worker("500M")
    *fitting, too_large = pmap(hold, [1, 170, 1, 330, 1, 600], on_error=lambda error: error)
    assert fitting == [150, 300, 150, 500, 150]
    assert isinstance(too_large, WorkerLost)
    assert "ran out of memory (the limit is 500 MiB)" in str(too_large)
    assert worker_ids() == list(group) == [2]
    assert set(pmap(hold, [1] * 20)) == {150}
    wait_until(lambda: slurm_cgroup.queue("%m") == ["150M"], 60, "the large workers to be given back")


@pytest.mark.usefixtures("either_coordinator")
def test_the_others_go_on_while_large_workers_are_awaited(slurm_cgroup, cluster, tmp_path):
    """The large worker cannot start until the last item has run."""
    gate = f"while [ $GRANTED != 150 -a ! -e {tmp_path}/last ]; do sleep 0.1; done"
    group = one_worker("300M", gate)
    everywhere(lambda: setattr(time, "for_all", 1))
    group.everywhere(lambda: setattr(time, "for_the_group", 2))

    def item(mebibytes):
        if mebibytes == 1:
            (tmp_path / "last").touch()
        return hold(mebibytes), time.for_all, time.for_the_group

    assert pmap(item, [170] * 4 + [1], pool=group, batch_size=1) == [(300, 1, 2)] * 4 + [(150, 1, 2)]
    group.close()
    slurm_cgroup.wait_until_empty()


@pytest.mark.long
def test_only_that_item_fails_if_no_larger_worker_can_be_had(slurm_cgroup, cluster):
    one_worker("1G", "[ $GRANTED = 150 ]")
    with pytest.raises(WorkerLost, match="ran out of memory"):  # a call runs at most once
        remote_call_fetch(hold, 2, 170)
    assert len(slurm_cgroup.queue()) == 1
    error, result = pmap(hold, [170, 1], on_error=str)
    assert result == 150
    assert "got no worker with more" in error
    assert "setup line 2 failed" in error


def test_a_scheduler_may_end_the_whole_job_for_it(slurm, cluster):
    class EndsJobs(SlurmManager):
        """Says what PBS, LSF and HTCondor would."""

        def interpret(self, *details):
            status = super().interpret(*details)
            return replace(status, ending=Ending.OUT_OF_MEMORY) if status.state is State.ENDED else status

    def item(is_large):
        if is_large and os.environ["SLURM_MEM_PER_NODE"] == "150":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        return os.environ["SLURM_MEM_PER_NODE"]

    add_workers(EndsJobs(1, "array", memory="150M", max_memory="1G", replace=True), timeout=60)
    assert pmap(item, [False, True, False]) == ["150", "300", "150"]


def test_a_queues_template_asks_for_the_larger_size_within_the_queues_limit(slurm_cgroup, cluster, tmp_path):
    (config := tmp_path / "queue.yaml").write_text(
        "queue_type: SLURM\nqueue_primary: main\nqueues:\n  main: {memory_max: 1G, script: main.sh}\n"
    )
    (tmp_path / "main.sh").write_text("#!/bin/bash\nexport GRANTED={{memory_max}}\n{{command}}\n")
    with pytest.raises(ValueError, match="that queue 'main' allows"):
        from_queue(config=config, memory="150M", max_memory="2G")
    add_workers(from_queue(config=config, memory="150M", max_memory="1G"), timeout=60)
    assert pmap(hold, [170]) == [300]


def test_nonsense_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"max_memory \(1G\) cannot be less than memory \(2G\)"):
        SlurmManager(memory="2G", max_memory="1G")
    with pytest.raises(ValueError, match="pass memory= too"):
        SlurmManager(max_memory="1G")
    with pytest.raises(ValueError, match="max_memory needs a number and a unit"):
        SlurmManager(memory="2G", max_memory=32)
    with pytest.raises(TypeError, match="max_memory"):
        LocalManager(max_memory="1G")
    with pytest.raises(ValueError, match="max_memory needs a driver"):
        Registry(tmp_path).map(SlurmManager(memory="1G", max_memory="2G"), abs, [1])
