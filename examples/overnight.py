"""A scan that goes on without its script. Kill it at any time, and run it again to get the results.

python examples/overnight.py                            on this machine
python examples/overnight.py --slurm --via cluster      from a laptop, on the Slurm behind `ssh cluster`
workers stop scan --remove                              end the cluster, and delete its results
"""

import argparse
import math

from managers import LocalManager, SlurmManager
from workers import add_workers, attach, pmap


def lyapunov(rate, steps):
    """Of the logistic map. It is positive where the map is chaotic."""
    x, total = 0.3, 0.0
    for _ in range(steps):
        x = rate * x * (1 - x)
        total += math.log(abs(rate * (1 - 2 * x)) or 1e-300)
    return total / steps


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--slurm", action="store_true", help="run on Slurm")
parser.add_argument("--via", help="the SSH host on which the cluster is to live")
parser.add_argument("--ssh-config", help="the ssh_config file for that host")
parser.add_argument("--workers", type=int, default=4)
parser.add_argument("--steps", type=int, default=1_000_000)
options = parser.parse_args()

manager = SlurmManager(options.workers, time="4h", replace=True) if options.slurm else LocalManager(options.workers)
rates = [3.5 + step / 1000 for step in range(200)]

with attach("scan", via=options.via, ssh_config=options.ssh_config):
    add_workers(manager, name="cpu")
    exponents = pmap(lyapunov, rates, [options.steps] * len(rates), name="scan-1", progress=True)

print(f"chaos begins at {next(rate for rate, exponent in zip(rates, exponents, strict=True) if exponent > 0.001):.3f}")
