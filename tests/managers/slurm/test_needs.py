"""A call's srun and mpiexec stay on its own workers, on real Slurm and over real SSH."""

import os
import shutil
import sys

import pytest

from managers import SlurmManager
from tests.support import require, run_script
from workers import Command, Needs, WorkersError, add_workers, pmap, remote_call_fetch

OPEN_MPI = "/var/lib/hpc-workers-tests/openmpi/bin/mpiexec"
LAUNCHERS = {"srun": "srun", "mpich": "mpiexec.mpich", "openmpi": f"{OPEN_MPI} --allow-run-as-root"}


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    require(shutil.which(LAUNCHERS[request.param].split()[0]), "needs MPI: tests/labs/install-schedulers")
    return LAUNCHERS[request.param]


def test_ranks_land_on_the_workers_that_their_call_holds(slurm_netns, launcher, tmp_path):
    source = f"""
        import collections, socket, time
        from managers import SlurmManager
        from workers import *

        group = add_workers(SlurmManager(6, options=["--nodes=3", "--ntasks-per-node=2"]))
        where = Command("{launcher} -n {{ranks}} sh -c 'hostname; sleep 1'")

        def timed(ranks):
            return time.time(), where().stdout.split(), time.time(), socket.gethostname()

        runs = pmap(timed, [2, 2, 2, 5, 1], needs=lambda ranks: Needs(ranks=ranks))
        assert [len(hosts) for _, hosts, *_ in runs] == [2, 2, 2, 5, 1], runs
        assert all(set(hosts) == {{own}} for _, hosts, _, own in runs[:3]), runs
        for moment, *_ in runs:
            at_once = [host for start, hosts, end, _ in runs if start <= moment < end for host in hosts]
            assert max(collections.Counter(at_once).values()) <= 2, runs
        for worker in group[1::2]:  # with no needs, a call has its own worker
            said = remote_call_fetch(Command("{launcher} -n 2 hostname"), worker).stdout
            assert said.split() == [worker_info(worker).host] * 2, said
    """
    run_script(tmp_path, source, prefix=slurm_netns.prefix, env=os.environ | slurm_netns.env)


def test_srun_binds_its_tasks_to_the_calls_cores(slurm, cluster):
    core = max(os.sched_getaffinity(0))
    add_workers(SlurmManager(1, setup=[f"taskset -p -c {core} $$"]))
    said = remote_call_fetch(Command("srun -n 2 grep Cpus_allowed_list /proc/self/status"), 2).stdout
    assert said.split()[1::2] == [str(core)] * 2


def test_memory_is_that_of_all_its_workers_under_control_groups(slurm_cgroup, cluster):
    def fill(mebibytes):
        return len(b"x" * (mebibytes << 20)) >> 20, os.environ["OMP_NUM_THREADS"]

    add_workers(SlurmManager(4, memory="200M", options=["--nodes=1"]))
    assert pmap(fill, [500, 500], needs=Needs(memory="700M")) == [(500, "4")] * 2


def test_workers_of_several_jobs_lend_each_other_nothing(slurm, cluster):
    add_workers(SlurmManager(2, mode="array"))
    with pytest.raises(WorkersError, match="one job has at most 1 CPU,"):
        remote_call_fetch(abs, Needs(cpus=2), 1)


def test_a_group_that_adapts_orders_what_is_needed(slurm, cluster):
    add_workers(SlurmManager(1, memory="200M")).adapt(0, 4)
    ask = Command("echo ${SLURM_CPUS_PER_TASK:-1}; srun -n {ranks} echo rank")
    needs = [Needs(cpus=1), Needs(cpus=3), Needs(ranks=2)]
    said = [one.stdout.split() for one in pmap(ask, range(3), needs=needs.__getitem__)]
    assert said == [["1", "rank"], ["3", "rank"], ["2", "rank", "rank"]]


@pytest.mark.parametrize("launcher", ["mpich", "openmpi"], indirect=True)
def test_ranks_span_hosts_over_ssh_with_no_login_between_them(hosts, start_sshd, launcher):
    hosts.lay(2)
    configs = {}
    for number, name in enumerate(("n1", "n2"), 1):
        configs[name] = str(start_sshd(prefix=hosts.named[name].prefix, address=f"10.5.0.{number}").config)
        for other in hosts.named.values():
            with open(other.hosts, "a") as file:
                file.write(f"10.5.0.{number} {name}\n" * (other is not hosts.named[name]))
        hosts.named[name].hosts.write_text(hosts.named[name].hosts.read_text().replace("127.0.1.1", f"10.5.0.{number}"))
    hosts.run(f"""
        from managers import SSHManager
        for config in {list(configs.values())}:
            add_workers(SSHManager([("node", 2)], ssh_config=config, python={sys.executable!r}))
        said = remote_call_fetch(Command("{launcher} -n {{ranks}} hostname"), Needs(ranks=4), timeout=30).stdout
        assert sorted(said.split()) == ["n1", "n1", "n2", "n2"], said
    """)
