"""Maps on a private Slurm, while runners, supervisors and jobs are killed, links cut and the controller restarted.

Kept and shared values, channels and large results travel all the while, and their bytes are checked.
Then the same for a named cluster, whose script and coordinator are killed as well.
Fails unless every result is right and comes once, nothing hangs, every loss is made good, and nothing is left.
The seed fixes the order of the faults and the pauses between them; what they hit also depends on timing. Needs root.
"""

import argparse
import contextlib
import faulthandler
import itertools
import os
import random
import shutil
import sys
import time
from collections import Counter

import psutil
import pytest

from benchmarks import chaos_named, page
from benchmarks.chaos_values import Traffic
from benchmarks.faults import CUT_LINKS, KINDS, Faults, Missed
from benchmarks.network import loopback_only, restart_in_namespace
from benchmarks.workload import Workload
from managers import SlurmManager
from tests.support import alive
from tests.support.slurm_lab import slurm_lab
from workers import Cluster, add_workers, cluster_folder, worker_ids, worker_info

MODES = ("srun", "sbatch", "array")
GROUP_SIZE = 2
LIVENESS = 8
HANG_SECONDS = 90
CALM_VALUES = 8
"""Of each kind, before the first fault."""


def await_(what, condition, *loads, seconds=HANG_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        raise_errors_of(loads)
        if time.monotonic() > deadline:
            faulthandler.dump_traceback()
            raise SystemExit(f"FAILED: still waiting after {seconds} s for {what}")
        time.sleep(0.05)
    raise_errors_of(loads)


def raise_errors_of(loads):
    for load in loads:
        if load.error:
            raise load.error


def deal(generator, count, kinds):
    """Shuffled decks, so that even a short run has every kind of fault."""
    decks = (generator.sample(kinds, len(kinds)) for _ in itertools.count())
    return [(fault, generator.random()) for fault in itertools.islice(itertools.chain.from_iterable(decks), count)]


def strike(fault, faults, groups, generator):
    """Whether it found a victim."""
    victims = [(group, info) for group in groups for info in map(worker_info, group) if info.state == "ready"]
    if len(victims) < 2:
        return False
    group, worker = generator.choice(victims)
    try:
        fault(faults, group, worker)
    except (Missed, psutil.NoSuchProcess):
        return False
    print(f"{time.strftime('%X')} {fault.__name__}: worker {worker.id}, job {worker.job}", file=sys.stderr)
    return True


def torment(faults, workload, traffic, plan, generator):
    groups = [add_workers(SlurmManager(GROUP_SIZE, mode, replace=True, time="30m")) for mode in MODES]
    loads = workload, traffic
    for load in loads:
        load.start()
    await_("values of each kind", lambda: traffic.losses or min(traffic.checked.values()) >= CALM_VALUES, *loads)
    if traffic.losses or max(worker_ids()) - 1 != len(MODES) * GROUP_SIZE:
        raise SystemExit(f"FAILED: workers or calls were lost before the first fault: {traffic.losses[:1]}")
    for fault, pause in plan:
        faulthandler.dump_traceback_later(3 * HANG_SECONDS, exit=True)  # for a hang in this very thread
        delivered = len(workload.delivered)
        await_("another result", lambda before=delivered: len(workload.delivered) > before, *loads)
        time.sleep(pause)
        workload.blind_faults += fault not in (Faults.kill_runner, *CUT_LINKS)
        await_("a victim", lambda fault=fault: strike(fault, faults, groups, generator), *loads)
    workload.finish.set()
    await_("the last values", traffic.stop, *loads)
    await_("the last map", workload.has_ended, *loads)

    def whole():
        return all(len(group) == GROUP_SIZE for group in groups)

    await_("every group to have its size again", whole)
    return max(worker_ids()) - 1


def run(seed, count, kinds):
    generator = random.Random(seed)
    plan = deal(generator, count, kinds)
    with slurm_lab() as lab, Faults(lab, GROUP_SIZE) as faults:
        os.environ.update(lab.env)
        daemons, helpers = faults.on_nodes(), set(psutil.Process().children(recursive=True))
        workload, traffic, started = Workload(lab.scratch / "runs"), Traffic(), time.monotonic()
        with Cluster(listen="127.0.0.1", liveness=LIVENESS):
            joined = torment(faults, workload, traffic, plan, generator)
        seconds = time.monotonic() - started

        def nothing_left():
            return not (lab.queue() or faults.on_nodes() - daemons or {*psutil.Process().children()} - helpers)

        await_("jobs and processes to be gone", nothing_left, seconds=15)
        repeated = sum(runs > 1 for runs in workload.runs().values())
    faulthandler.cancel_dump_traceback_later()
    if workload.unexplained:
        raise SystemExit(f"FAILED: items {workload.unexplained} were given up, though they did not meet two faults")
    if kinds is CUT_LINKS and (repeated or joined != len(MODES) * GROUP_SIZE):
        raise SystemExit(f"FAILED: only links were cut, yet {repeated} items began again and {joined} workers joined")
    if kinds is CUT_LINKS and traffic.losses:
        raise SystemExit(f"FAILED: only links were cut, yet a value was lost: {traffic.losses[0]}")
    values = ", ".join(f"{way} {times:,}" for way, times in traffic.checked.items())
    return page.paragraph(
        f"Seed {seed}: {count} faults in {seconds:.0f} s ({tally(plan)})."
        f" {len(workload.maps)} maps on {joined} workers, {len(MODES) * GROUP_SIZE} at a time, gave"
        f" {len(workload.delivered):,} results, each right and delivered once. Items that began more than once:"
        f" {repeated:,}. Items that were running at two faults, so failed with `WorkerLost` and were mapped again:"
        f" {len(workload.given_up)}. Large values that arrived with the right bytes: {values}."
        f" Those that failed with `WorkerLost`: {len(traffic.losses):,}."
        " Every group regained its size, and no job or process was left."
    )


def run_named(seed, count):
    generator = random.Random(seed)
    plan, started = deal(generator, count, chaos_named.KINDS), time.monotonic()
    with slurm_lab() as lab, contextlib.ExitStack() as stack:
        os.environ.update(lab.env)
        faults = stack.enter_context(chaos_named.NamedFaults(lab))
        stack.callback(lambda: faults.cluster.close())
        for fault, pause in plan:
            await_("another item", lambda before=faults.progress(): faults.progress() > before)  # noqa: B008
            time.sleep(pause / 2)
            await_("a victim", lambda fault=fault: strike(fault, faults, faults.groups, generator))
        await_("the last map", faults.has_finished)
        await_("every group to have its size", lambda: all(len(one) == chaos_named.GROUP_SIZE for one in faults.groups))
        maps, results, given_up, repeated, recomputed = faults.outcome()
        coordinator = psutil.Process(cluster_folder.look(chaos_named.NAME)["pid"])
        stack.close()

        def nothing_left():
            with contextlib.suppress(psutil.NoSuchProcess):  # one has just gone, so look again
                workers = [one for one in faults.on_nodes() if "python" in one.name()]
                return not (lab.queue() or workers or alive(coordinator.pid))

        await_("jobs and processes to be gone", nothing_left, seconds=15)
    if recomputed:
        raise SystemExit(f"FAILED: items {recomputed} were computed again, though their results were recorded")
    return page.paragraph(
        f"A named cluster, seed {seed}: {count} faults in {time.monotonic() - started:.0f} s ({tally(plan)})."
        f" {maps} maps had {results:,} items. Those that were running at two faults, so failed with `WorkerLost`:"
        f" {given_up}. All other results were right. Items that began more than once: {repeated:,}, none of them after"
        " a coordinator that was then killed had recorded its result."
        " Every group regained its size, and no job or process was left."
    )


def tally(plan):
    dealt = Counter(fault.__name__.replace("_", " ") for fault, _ in plan)
    return ", ".join(f"{name} {times}" for name, times in dealt.most_common())


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=...", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--faults", type=int, default=10 * len(KINDS), help="for each kind of cluster; default: %(default)s"
    )
    parser.add_argument("--links", action="store_true", help="only cut links, and fail if that costs anything")
    parser.add_argument("--only", choices=("ordinary", "named"), help="only this kind of cluster")
    parser.add_argument("--write", action="store_true", help="put the outcome in docs/performance.md")
    arguments = parser.parse_args()
    restart_in_namespace()
    if not (loopback_only() and shutil.which("nft", path=f"{os.environ['PATH']}:/usr/sbin")):
        raise SystemExit("Cutting links needs a network namespace, and so root, and `apt install nftables`.")
    runs = {
        "ordinary": lambda: run(arguments.seed, arguments.faults, CUT_LINKS if arguments.links else KINDS),
        "named": lambda: run_named(arguments.seed, arguments.faults),
    }
    for kind in [only] if (only := "ordinary" if arguments.links else arguments.only) else runs:
        try:
            print(outcome := runs[kind]())
        except pytest.skip.Exception as skip:
            raise SystemExit(f"Cannot start Slurm: {skip.msg}") from None
        if arguments.write:
            page.write_section("chaos" if kind == "ordinary" else "named chaos", outcome)


if __name__ == "__main__":
    main()
