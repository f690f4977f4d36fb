"""How long the status of 100,000 items takes, and how many queries it costs Slurm.

    python -m benchmarks.registry_status

It starts a private Slurm cluster, so it needs root. The maps are really submitted, and held in the queue. A thousand
jobs would take long on one machine, so the records of the finished ones are written here, as their nodes would.
"""

import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from managers import SlurmManager
from tests.support.slurm_lab import slurm_lab
from workers import Registry
from workers.jobs.layout import Outcome
from workers.store.records import file_of

MAPS, ITEMS, CHUNK = 4, 25_000, 100
UNFINISHED_CHUNKS = 5
ROUNDS = 5


def finish(submission: Path, element: int) -> None:
    folder = submission / str(element)
    folder.mkdir()
    run = [{"job": "1", "process": ["node", 1, "1"], "began": 0.0, "seen": 0.0}, {"called": True}, {"end": "finished"}]
    items = range(element * CHUNK, (element + 1) * CHUNK)
    (folder / "1.0.states").write_bytes(file_of((facts, b"") for facts in run))
    outcomes = (Outcome(item, "done", 1.5, 1 << 30, 80 * item, "", [50 * item, 15, 1 << 31]) for item in items)
    (folder / "1.1.states").write_bytes(file_of((outcome, b"") for outcome in outcomes))


def count_queries(folder: Path) -> Path:
    """Returns a file that gets a line for each run of a command that asks Slurm anything."""
    for name in ("squeue", "sacct", "scontrol", "sinfo"):
        (folder / name).write_text(f'#!/bin/sh\necho {name} >>{folder}/queries\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    return folder / "queries"


def main() -> None:
    with slurm_lab() as lab, tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update(lab.env)
        for number in range(MAPS):
            Registry("registry").map(
                SlurmManager(options="--hold"), abs, range(ITEMS), name=f"{number}", chunk_size=CHUNK
            )
            for element in range(ITEMS // CHUNK - UNFINISHED_CHUNKS):
                finish(Path(f"registry/jobs/{number}/1"), element)
        queries, seconds, cpu_seconds = count_queries(Path(scratch)), [], []
        for _ in range(ROUNDS):
            began, cpu_before = time.perf_counter(), time.process_time()
            statuses = Registry("registry").status()  # a new one has cached nothing
            seconds.append(time.perf_counter() - began)
            cpu_seconds.append(time.process_time() - cpu_before)
        print(f"{MAPS} maps, each {statuses['0'].counts}")
        print(f"status: {statistics.median(seconds):.2f} s, of which CPU {statistics.median(cpu_seconds):.2f} s")
        print(f"queries for each status: {len(queries.read_text().split()) / ROUNDS:g}")


if __name__ == "__main__":
    main()
