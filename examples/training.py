"""A training run that outlives this script, preemptions and time limits.

python examples/training.py submit     # here, where a time limit of four seconds is rehearsed
python examples/training.py submit --slurm gpu --time 4h
workers jobs training-runs             # any time later
python examples/training.py collect
python examples/training.py direct     # uninterrupted, for comparison: the answer is the same
"""

import argparse
import math
import random
import time

from managers import LocalManager, SlurmManager
from workers import Registry, Requeue, load_checkpoint, save_checkpoint, should_stop


def train(epochs, seconds_per_epoch):
    """Logistic regression by stochastic gradient descent. The pause stands for a model of some size."""
    # The generator is part of the state: without it, a run that was interrupted would see other samples.
    first, weights, generator = load_checkpoint(default=(0, [0.0, 0.0, 0.0], random.Random(1)))
    print(f"starting at epoch {first}")
    for epoch in range(first, epochs):
        for _ in range(100):
            inputs = [1.0, generator.gauss(0, 1), generator.gauss(0, 1)]
            label = generator.random() < chance([0.5, 2.0, -1.0], inputs)
            step = (label - chance(weights, inputs)) * 0.1 / (1 + epoch)
            weights = [weight + step * value for weight, value in zip(weights, inputs, strict=True)]
        time.sleep(seconds_per_epoch)
        save_checkpoint((epoch + 1, weights, generator))
        if should_stop():
            print(f"stopping after epoch {epoch}")
            raise Requeue
    return weights


def chance(weights, inputs):
    return 1 / (1 + math.exp(-sum(weight * value for weight, value in zip(weights, inputs, strict=True))))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("action", choices=["submit", "collect", "direct"])
parser.add_argument("--slurm", metavar="PARTITION", help="submit to Slurm")
parser.add_argument("--time", default="1h", help="the time limit on Slurm")
parser.add_argument("--epochs", type=int, default=30)
options = parser.parse_args()
registry = Registry("training-runs")

if options.action == "submit":
    if options.slurm:
        manager = SlurmManager(partition=options.slurm, time=options.time)
    else:
        manager = LocalManager(time="4s", warn_before="1s")
    job = registry.submit(manager, train, options.epochs, 0.2, name="train")
    print(f"Job {job.id} is {job.state}. You can log out now.")
elif options.action == "collect":
    job = registry["train"]
    weights = job.result()
    print(f"{job.logs()}weights: {weights}")
else:
    print(f"weights: {train(options.epochs, 0)}")
