"""Gangs that run torch.distributed and MPI."""

import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from managers import MPIManager, SlurmManager
from tests.fixtures.schedulers import OPEN_MPI
from tests.support import require, run_script, wait_until
from workers import WorkerLost, add_workers, pmap, remote_gang, worker_info
from workers.observe.notices import flush_notices

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed_training.py"


@pytest.fixture
def torch_is_there(labs_wanted):
    require(importlib.util.find_spec("torch"), "needs `pip install torch`")


@pytest.mark.long
@pytest.mark.timeout(400)
def test_the_example_on_three_nodes_matches_the_serial_loss(torch_is_there, slurm_netns):
    argv = [*slurm_netns.prefix, sys.executable, EXAMPLE, "--slurm", "--steps", "30"]
    printed = subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True, timeout=360).stdout
    start, together, alone = map(float, re.findall(r"loss .*: (\S+)", printed))
    assert sorted(printed.splitlines()[0].removeprefix("ranks on ").split(", ")) == ["n1", "n2", "n3"]
    assert together == pytest.approx(alone, abs=1e-9)
    assert together < start - 0.01
    slurm_netns.wait_until_empty()


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_collective_ends_when_a_rank_fails_and_the_next_gang_works(torch_is_there, pair):
    def add_up(trouble=None):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        if trouble and dist.get_rank() == 1:
            trouble()
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        return total.item()

    for trouble, kind in [(lambda: 1 / 0, ZeroDivisionError), (lambda: os._exit(1), WorkerLost)]:
        with pytest.raises(kind) as caught:
            remote_gang(add_up, pair, trouble).result(150)
        assert caught.value.rank == 1
    assert remote_gang(add_up, pair).result(150) == [3, 3]


def test_the_address_is_one_that_all_nodes_reach_or_the_error_says_who_does_not(slurm_netns, tmp_path):
    source = """
        import os, socket, subprocess
        from managers import SlurmManager
        from workers import add_workers, remote_call_fetch, remote_gang

        def program():
            names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
            return " ".join([socket.gethostname(), *map(os.getenv, names)])

        def route(action):
            subprocess.run(["ip", "route", action, "unreachable", "10.77.0.11"], check=True)

        first = add_workers(SlurmManager(1, options="--nodelist=n1"))
        second = add_workers(SlurmManager(2, options="--nodelist=n2"))
        ids = [*first, *second, *add_workers(SlurmManager(1, options="--nodelist=n1"))]
        print(*remote_gang(program, ids).result(), sep="\\n")
        remote_call_fetch(route, second, "add")
        try:
            print(remote_gang(program, ids).exception())
        finally:
            remote_call_fetch(route, second, "del")
    """
    *ranks, error = run_script(tmp_path, source, prefix=slurm_netns.prefix).stdout.splitlines()
    assert ranks == [f"{place} 2 10.77.0.11" for place in ("n1 0 0", "n1 1 1", "n2 2 0", "n2 3 1")]
    assert "rank 2 on n2 reaches none" in error


@pytest.mark.long
def test_a_gang_that_slurm_requeues_goes_on(slurm, cluster, tmp_path):
    def program():
        from workers import load_checkpoint, save_checkpoint

        if (state := load_checkpoint()) is not None:
            return state, os.environ["SLURM_RESTART_COUNT"]
        save_checkpoint(rank := os.environ["RANK"])
        (tmp_path / rank).touch()
        time.sleep(600)

    group = add_workers(SlurmManager(2, "sbatch"), timeout=60)
    gang, job = remote_gang(program, group), worker_info(group[0]).job
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    slurm.run("scontrol", "requeue", job)
    assert gang.result(100) == [("0", "1"), ("1", "1")]


@pytest.fixture
def mpi_library(mpi, tmp_path):
    """Variables with which mpi4py's wheel finds this MPI, as a site's module would set them."""
    if mpi == "openmpi":
        return {"LD_LIBRARY_PATH": OPEN_MPI.parent / "lib"}
    (tmp_path / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))  # Debian's name for it
    return {"LD_LIBRARY_PATH": tmp_path}


def test_comm_world_spans_the_pool(mpi_library, cluster, capfd):
    def program(fail=False):
        from mpi4py.MPI import COMM_WORLD as world

        if fail and world.rank == 1:
            world.recv(source=0)
            raise KeyError
        if fail:  # sends, and then waits with no return to Python, where the interrupt could still reach it
            world.sendrecv(None, dest=1, source=1)
        return world.rank, os.environ["RANK"], world.allgather(world.rank)

    group = add_workers(MPIManager(2, env=mpi_library), timeout=60)
    for _ in range(2):
        assert remote_gang(program, group).result(60) == [(0, "0", [0, 1]), (1, "1", [0, 1])]
    with pytest.raises(KeyError, match="rank 1"):
        remote_gang(program, group, fail=True).result(60)
    assert pmap(abs, [-1, -2]) == [1, 2]
    assert remote_gang(int, group).result(60) == [0, 0]
    flush_notices()
    assert "If this gang uses MPI" in capfd.readouterr().err
