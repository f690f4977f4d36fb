"""Trains one model on three workers with torch's DistributedDataParallel, and compares the loss with a serial run's.

python examples/distributed_training.py            # on this machine
python examples/distributed_training.py --slurm    # on three nodes

It uses gloo, on CPUs. For GPUs, give the manager gpus=1, use "nccl", and move the model and the data to "cuda".
"""

import argparse
import socket

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from managers import LocalManager, SlurmManager
from workers import Requeue, add_workers, load_checkpoint, remote_gang, save_checkpoint, should_stop

RANKS = 3


def problem():
    """The same model and data in every process."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).double()
    inputs = torch.randn(200 * RANKS, 8, dtype=torch.float64)
    return model, inputs, inputs.sum(dim=1, keepdim=True).sin()


def loss_of(model, inputs, targets):
    return torch.nn.functional.mse_loss(model(inputs), targets)


def descend(model, inputs, targets):
    model.zero_grad()
    loss_of(model, inputs, targets).backward()  # DistributedDataParallel averages the ranks' gradients here
    with torch.no_grad():
        for weights in model.parameters():
            weights -= 0.1 * weights.grad


def train_alone(steps):
    model, inputs, targets = problem()
    for _ in range(steps):
        descend(model, inputs, targets)
    return loss_of(model, inputs, targets).item()


def train_together(steps):
    dist.init_process_group("gloo")  # reads the variables that remote_gang has set
    rank, size = dist.get_rank(), dist.get_world_size()
    model, inputs, targets = problem()
    first, weights = load_checkpoint(default=(0, model.state_dict()))
    model.load_state_dict(weights)
    parallel = DistributedDataParallel(model)
    for step in range(first, steps):
        descend(parallel, inputs[rank::size], targets[rank::size])
        if rank == 0 and step % 10 == 9:  # the ranks have the same weights, so one saves for all
            save_checkpoint((step + 1, model.state_dict()))
        if should_stop():
            raise Requeue
    return socket.gethostname(), loss_of(model, inputs, targets).item()


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--slurm", action="store_true")
parser.add_argument("--partition")
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

if options.slurm:
    one_each = f"--nodes={RANKS}"
    manager = SlurmManager(RANKS, memory="2G", time="5m", partition=options.partition, options=one_each, replace=True)
else:
    manager = LocalManager(RANKS)
hosts, losses = zip(*remote_gang(train_together, add_workers(manager), options.steps).result(), strict=True)
print(f"ranks on {', '.join(hosts)}")
print(f"loss at the start: {train_alone(0):.12f}")
print(f"loss together: {losses[0]:.12f}")
print(f"loss alone: {train_alone(options.steps):.12f}")
