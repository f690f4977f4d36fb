"""Sweep a compiled program over a grid, and make a table from its output files.

python examples/sweep.py                            on this machine
python examples/sweep.py --slurm --via cluster      from a laptop, on the Slurm behind `ssh cluster`

It works in the current folder. Edit a deck or oscillator.c and run it again: only what that affects is computed.
The program is built here, so this machine and the nodes must be of one kind.
"""

import argparse
import itertools
import shutil
import subprocess
from pathlib import Path

from managers import LocalManager, SlurmManager
from workers import Command, File, add_workers, pmap

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--slurm", action="store_true", help="run on Slurm")
parser.add_argument("--via", help="the SSH host from which Slurm is reached")
parser.add_argument("--ssh-config", help="the ssh_config file for that host")
options = parser.parse_args()

decks = {Path("light.in"): "damping 0.1\n", Path("heavy.in"): "damping 0.5\n"}
for deck in [deck for deck in decks if not deck.exists()]:
    deck.write_text(decks[deck])
if not Path("oscillator.c").exists():
    shutil.copy(Path(__file__).with_name("oscillator.c"), ".")
subprocess.run(["cc", "-O2", "-o", "oscillator", "oscillator.c", "-lm"], check=True)

add_workers(
    SlurmManager(4, time="10m", via=options.via, ssh_config=options.ssh_config) if options.slurm else LocalManager(4)
)

drives = [0.5, 0.9, 1.0, 1.1, 2.0]
cases = [{"deck": File(deck), "drive": drive} for deck, drive in itertools.product(decks, drives)]
solve = Command("./oscillator {deck} {drive}", files=["oscillator"])
pmap(solve, cases, folder="runs/{deck.stem}-{drive}", journal="journal", progress=True)

print("drive", *(f"{deck.stem:>8}" for deck in decks))
for drive in drives:
    amplitudes = [float(Path(f"runs/{deck.stem}-{drive}/amplitude.txt").read_text()) for deck in decks]
    print(f"{drive:5}", *(f"{amplitude:8.3f}" for amplitude in amplitudes))
