"""Run hpc-workers and its peers side by side. A complete run writes docs/performance.md and its chart."""

import argparse
import os
import shutil
import subprocess
import sys
import time

from benchmarks import page
from benchmarks.goals import GOALS
from benchmarks.network import restart_in_namespace
from benchmarks.processes import Failed, prepare
from benchmarks.results import Results
from benchmarks.rows import ORDINARY_CASES, PEERS, ROWS
from benchmarks.trial import Bench, Unavailable


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    for option, known in (("--rows", [row.name for row in ROWS]), ("--peers", list(PEERS))):
        parser.add_argument(option, type=_some_of(known), default=known, help=f"some of {','.join(known)}")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--minutes", type=float, default=11, help="later rounds leave out what would not fit")
    parser.add_argument("--julia", default=os.environ.get("JULIA", "julia"), help="default: $JULIA, or from PATH")
    parser.add_argument("--quick", action="store_true", help="one round of tiny sizes, to check the instruments")
    parser.add_argument("--write", action="store_true", help="write the page even if the run is not complete")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def _some_of(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))}: choose among {','.join(known)}")
        return [name for name in known if name in text.split(",")]

    return parse


def affordable(costs, judged, seconds):
    """The trials that fit in `seconds`: those that decide a target before the others, and then the cheapest."""
    chosen = set()
    for trial in sorted(costs, key=lambda trial: (trial not in judged, costs[trial])):
        if costs[trial] <= seconds:
            chosen.add(trial)
            seconds -= costs[trial]
    return chosen


def run_rounds(bench, results, deadline):
    """Returns whether no measurement failed."""
    cases = list(dict.fromkeys(row.case for row in results.rows))
    judged = {(row.case, peer) for row in results.rows if row.target for peer in ("workers", row.target.peer)}
    judged |= {(row.case, goal.figure[1]) for row in results.rows for goal in GOALS if row.name == goal.figure[0]}
    costs = {(case, peer): 0.0 for case in cases for peer in results.peers if peer in case.peers}
    all_well = True
    for done in range(results.rounds):
        chosen = (
            affordable(costs, judged, (deadline - time.monotonic()) / (results.rounds - done)) if done else {*costs}
        )
        peers = results.peers[::-1] if done % 2 else results.peers  # so that none always follows the same other
        for case, peer in [(case, peer) for case in cases for peer in peers if (case, peer) in chosen]:
            started = time.monotonic()
            try:
                figures = bench.measure(case, peer)
            except (Unavailable, Failed) as error:
                failed = isinstance(error, Failed)
                all_well &= not failed
                results.absent[peer, "it failed" if failed else str(error)].append(case.name)
                outcome = f"{'FAILED' if failed else 'skipped'}: {error}"
                del costs[case, peer]
            else:
                costs[case, peer] = time.monotonic() - started
                for name, value in figures.items():
                    results.samples[name, peer].append(value)
                outcome = ", ".join(f"{name} {page.number(value)}" for name, value in figures.items())
            print(f"round {done + 1} {time.monotonic() - started:5.1f} s  {peer:11}{outcome}", file=sys.stderr)
    return all_well


def main():
    arguments = parse_arguments()
    restart_in_namespace()
    prepare()
    rows = [row for row in ROWS if row.name in arguments.rows]
    results = Results(rows, arguments.peers, 1 if arguments.quick else arguments.rounds, arguments.quick)
    if "julia" in results.peers and shutil.which(arguments.julia):
        results.julia_version = subprocess.check_output([arguments.julia, "--version"], text=True).split()[-1]
    with Bench(arguments.julia, arguments.quick) as bench:
        all_well = run_rounds(bench, results, time.monotonic() + 60 * arguments.minutes)
    text = results.markdown()
    print(f"\n{text}")
    complete = all_well and not arguments.quick and len(rows) == len(ROWS) and len(results.peers) == len(PEERS)
    ordinary = results.of_rows([row for row in rows if row.case in ORDINARY_CASES])
    others = results.of_rows([row for row in rows if row.case not in ORDINARY_CASES])
    if (complete or arguments.write) and ordinary.rows:
        page.write_section("ordinary", ordinary.targets_markdown())
    if (complete or arguments.write) and others.rows:
        from benchmarks.chart import draw

        draw(others, page.PAGE.with_suffix(".svg"))
        page.write_section("comparison", f"{others.markdown()}\n\n![The same figures as bars](performance.svg)")
    return 0 if all_well else 1


if __name__ == "__main__":
    sys.exit(main())
