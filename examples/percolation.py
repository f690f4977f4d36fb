"""Estimate the site-percolation threshold of the square lattice, which is 0.592746...

python examples/percolation.py            on this machine
python examples/percolation.py --slurm    on eight Slurm workers
"""

import argparse
import random
import socket
import statistics

from managers import SlurmManager
from workers import add_workers, pmap, remote_call


def threshold(size):
    """Open the sites of a size x size grid in random order. Return the share that is open when top meets bottom."""
    top, bottom = size * size, size * size + 1
    parent = {top: top, bottom: bottom}

    def root(site):
        while parent[site] != site:
            parent[site] = parent[parent[site]]
            site = parent[site]
        return site

    for opened, site in enumerate(random.sample(range(top), top), start=1):
        parent[site] = site
        row, column = divmod(site, size)
        above, below = site - size if row else top, site + size if row < size - 1 else bottom
        for neighbour in (above, below, site - (column > 0), site + (column < size - 1)):
            if neighbour in parent:
                parent[root(neighbour)] = root(site)
        if root(top) == root(bottom):
            return opened / top


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--slurm", action="store_true", help="run on Slurm")
parser.add_argument("--partition", help="the Slurm partition")
parser.add_argument("--trials", type=int, default=400)
options = parser.parse_args()

ids = add_workers(SlurmManager(8, partition=options.partition, time="5m", memory="500M") if options.slurm else 4)
hosts = {remote_call(socket.gethostname, worker, timeout=60).result() for worker in ids}
print(f"{len(ids)} workers on {', '.join(sorted(hosts))}")

shares = pmap(threshold, [96] * options.trials, seed=1, progress=True)
error = statistics.stdev(shares) / len(shares) ** 0.5
print(f"threshold: {statistics.mean(shares):.4f} +/- {error:.4f}")
