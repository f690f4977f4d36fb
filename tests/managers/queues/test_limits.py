"""Memory limits that are meant per core, and limits on a group that changes its size."""

import pytest

from managers import from_queue
from tests.managers.queues.support import slurm_file, templated
from tests.support import wait_until
from workers import Cluster, add_workers, pmap


@pytest.mark.parametrize(
    ("kind", "limit", "directive"),
    [
        ("SLURM", "2G/core", None),
        ("SLURM", "2 GB per CPU", None),
        ("SLURM", "2", "#SBATCH --mem-per-cpu={{memory_max}}G"),
        ("SLURM", "2G", "#SBATCH --mem={{ memory_max * cores }}M"),
        ("SGE", "2G", "#$ -l h_rt=60,mem_free={{memory_max}}"),
        ("TORQUE", "2", "#PBS -l pmem={{ memory_max | int }}gb"),
    ],
)
def test_a_memory_limit_per_core(queue_file, kind, limit, directive):
    queue_file(f"{directive}\n{{{{command}}}}", "job.sh")
    queue_file(f"queue_type: {kind}\nqueues:\n  q: {{memory_max: {limit}, script: {directive and 'job.sh'}}}")
    assert from_queue("q", 8, cpus=2, memory="4G").n == 8
    with pytest.raises(ValueError, match="5G for a worker with 2 cores is more than the 2G per core that queue 'q'"):
        from_queue("q", cpus=2, memory="5G")


def test_a_template_that_divides_by_cores_means_the_whole_job(queue_file):
    templated(queue_file, "#SBATCH --mem-per-cpu={{memory_max // cores}}G\n{{command}}", "memory_max: 2")
    with pytest.raises(ValueError, match=r"is more than the 2G that .* write it as 2G/core"):
        from_queue("q", 2, memory="2G")


def test_a_template_that_wants_memory_per_core_gets_that(queue_file):
    queue_file("#$ -l mem_free={{memory_max}}\n{{command}}", "job.sh")
    queue_file("queue_type: SGE\nqueues: {q: {script: job.sh}}")
    assert "mem_free=1024M" in from_queue("q", cpus=4, memory="4G").script()


@pytest.mark.parametrize("n", [1, 2])
def test_slurm_takes_a_job_from_such_a_template(queue_file, slurm, n):
    templated(queue_file, "#!/bin/bash\n#SBATCH --mem-per-cpu={{memory_max}}M\n{{command}}", "memory_max: 100")
    with Cluster():
        assert len(add_workers(from_queue("q", n, cpus=2, memory="200M"))) == n
    slurm.wait_until_empty()


@pytest.mark.slow
def test_limits_hold_when_a_group_is_resized(queue_file, cluster):
    queue_file("queue_type: LOCAL\nqueues:\n  q: {cores_min: 2, cores_max: 3}")
    group = add_workers(from_queue("q"))
    too_many = r"4 workers are more than the 3 that queue 'q' allows \(cores_max in .*, line 3\)"
    with pytest.raises(ValueError, match=too_many):
        group.scale(4)
    with pytest.raises(ValueError, match=too_many):
        group.adapt(4, 8)
    with pytest.raises(ValueError, match="less than the 2 workers that queue 'q' requires"):
        group.adapt(0, 1)
    group.scale(1).scale(0)
    wait_until(lambda: not group)
    with pytest.raises(ValueError, match="less than the 2 workers"):
        group.scale(1)
    with pytest.warns(UserWarning, match="only to the 3 workers that queue 'q' allows .*, not to 50"):
        group.adapt(0, 50)
    pmap(abs, range(500), batch_size=1)
    assert len(group.wait(timeout=60)) <= 3


def test_a_full_group_is_replaced_and_grows_no_further(queue_file, cluster):
    queue_file("queue_type: LOCAL\nqueues: {q: {cores_max: 2, replace: true}}")
    group = add_workers(from_queue("q", 2))
    first = set(group)
    group.preempt(grace=0)
    wait_until(lambda: group and first.isdisjoint(group), 60)
    assert len(group.wait(timeout=60)) == 2


def test_memory_limits_a_groups_size_too(queue_file, slurm):
    queue_file(slurm_file("cores_max: 8\nmemory_max: 500M"))
    with Cluster(), pytest.raises(ValueError, match=r"more than the 2 that queue 'q' allows \(memory_max"):
        add_workers(from_queue("q", 1, memory="200M"), min_workers=0).scale(3)
    slurm.wait_until_empty()


def test_n_workers_are_spread_over_a_queues_hosts(queue_file):
    queue_file("queue_type: SSH\nqueues: {q: {hosts: [4*a, 2*b], cores_max: 4}, two: {hosts: [4*a, 2*b], n: 2}}")
    assert from_queue("q", 3).hosts == [("a", 2), ("b", 1)]
    assert from_queue("two").hosts == [("a", 1), ("b", 1)]
    for n in (5, None):
        with pytest.raises(ValueError, match="is more than the 4 that queue 'q' allows"):
            from_queue("q", n)
    with pytest.raises(ValueError, match="must be at least 1"):
        from_queue("q", 0)


def test_hosts_that_count_their_own_workers_need_n_for_the_limits(queue_file):
    queue_file("queue_type: SSH\nqueues: {q: {hosts: [auto*a, 2*b], cores_min: 4, cores_max: 6}}")
    with pytest.warns(UserWarning, match="cores_m.. cannot be checked, since a host's count is `auto`. Give n"):
        assert from_queue("q").n is None
    assert from_queue("q", 6).n == 6
    with pytest.raises(ValueError, match="is more than the 6"):
        from_queue("q", 7)
    with pytest.raises(ValueError, match="is more than the 6"):
        from_queue("q", cpus=3)
