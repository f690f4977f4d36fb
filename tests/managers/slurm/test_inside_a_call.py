"""A call is a program of its own, though its worker is one of srun's tasks."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from managers import SlurmManager
from tests.managers.slurm.support import every_mode
from tests.support import require
from workers import Registry, add_workers, everywhere


@every_mode
def test_srun_runs_in_a_call(slurm, cluster, mode):
    def nested():
        printed = subprocess.check_output(["srun", "echo", "hello"], text=True, timeout=30)
        return set(printed.split()), os.environ["SLURM_PROCID"], os.environ["SLURM_LOCALID"]

    add_workers(SlurmManager(2, mode, memory="300M"))
    ranks = "00" if mode == "array" else "01"
    assert sorted(everywhere(nested).values(), key=str) == [({"hello"}, rank, rank) for rank in ranks]


@pytest.mark.parametrize("mode", ["srun", "sbatch"])
def test_the_usual_mpi_joins_the_tasks_of_a_call_but_not_the_workers(slurm, cluster, mode, monkeypatch):
    def sizes():
        inner = subprocess.check_output(["srun", "-n2", "printenv", "PMI_SIZE"], text=True, timeout=30)
        return os.getenv("PMI_SIZE"), inner.split()

    monkeypatch.setenv("SLURM_MPI_TYPE", "pmi2")
    add_workers(SlurmManager(2, mode, memory="300M"))
    assert list(everywhere(sizes).values()) == [(None, ["2", "2"])] * 2


def test_workers_that_are_given_no_mpi_do_not_pass_that_on(slurm, cluster):
    add_workers(SlurmManager(1))
    assert list(everywhere(os.getenv, "SLURM_MPI_TYPE").values()) == [None]


def test_the_srun_of_a_detached_job_has_all_its_tasks(slurm, tmp_path):
    manager = SlurmManager(options="--ntasks=4")
    job = Registry(tmp_path / "runs").submit(manager, subprocess.check_output, ["srun", "echo", "task"], text=True)
    assert job.result(timeout=60).split() == ["task"] * 4
    slurm.wait_until_empty()


@pytest.mark.parametrize("mode", ["srun", "array"])
def test_fewer_workers_than_a_site_puts_on_a_node(slurm, cluster, mode):
    assert len(add_workers(SlurmManager(1, mode, options="--ntasks-per-node=4"), timeout=40)) == 1


def test_amds_gpus_are_divided(slurm, cluster, tmp_path):
    (prolog := tmp_path / "prolog").write_text("#!/bin/sh\necho export ROCR_VISIBLE_DEVICES=0,1\n")
    prolog.chmod(0o755)
    add_workers(SlurmManager(2, options=f"--task-prolog={prolog}"))
    assert sorted(everywhere(os.getenv, "ROCR_VISIBLE_DEVICES").values()) == ["0", "1"]


@pytest.mark.long
@pytest.mark.timeout(300)
def test_lightning_trains_and_logs_on_every_worker(slurm, cluster, tmp_path):
    require(find_spec("pytorch_lightning"), "needs `pip install pytorch-lightning`")

    def train():
        sys.modules["mpi4py"] = None  # Lightning looks into it, and the tests' copy raises without an MPI library
        import pytorch_lightning as lightning
        import torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                self.log("loss", loss := self.layer(batch).sum())
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        logger = lightning.loggers.CSVLogger(tmp_path, os.environ["SLURM_PROCID"])
        trainer = lightning.Trainer(max_epochs=1, logger=logger, log_every_n_steps=1, enable_progress_bar=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
        return trainer.global_step

    add_workers(SlurmManager(2))
    assert list(everywhere(train).values()) == [4, 4]
    assert len(list(tmp_path.glob("*/*/metrics.csv"))) == 2


@pytest.mark.parametrize(
    ("variables", "shares"),
    [
        ("", ["0,1", "2,3"]),
        ("SLURM_TRES_BIND=gres/gpu:none", ["0,1", "2,3"]),
        ("SLURM_GPUS_PER_TASK=4", ["0,1,2,3"] * 2),
        ("SLURM_TRES_PER_TASK=cpu=1,gres/gpu=4", ["0,1,2,3"] * 2),
        ("SLURM_TRES_PER_TASK=gres/gpu:a100:4", ["0,1,2,3"] * 2),
    ],
)
def test_gpus_that_slurm_has_bound_to_a_task_are_not_divided_again(slurm, cluster, tmp_path, variables, shares):
    """A task prolog sets the variables as versions before and from 23.11 do."""
    prolog = tmp_path / "prolog"
    exports = "".join(f"echo export {one}\n" for one in ["CUDA_VISIBLE_DEVICES=0,1,2,3", *variables.split()])
    prolog.write_text(f"#!/bin/sh\n{exports}")
    prolog.chmod(0o755)
    add_workers(SlurmManager(2, options=f"--task-prolog={prolog}"))
    assert sorted(everywhere(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == shares
