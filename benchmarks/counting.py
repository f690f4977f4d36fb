"""What the counting behind `workers top` and `report()` costs: `python -m benchmarks.counting`.

Short rounds with and without it take turns in one cluster, so that both meet the same noise.
"""

import contextlib
import statistics
from unittest import mock

from benchmarks import page
from benchmarks.state_check import microseconds, unchecked
from workers import ANY, Cluster, pmap, remote_call, remote_call_fetch
from workers.coordinator.metering.meter import Meter

ROUNDS = 301
ITEMS = list(range(200_000))


def round_trips(f):
    return 300, [remote_call_fetch(f, ANY, n) for n in range(300)]


def burst(f):
    return 4000, [future.result() for future in [remote_call(f, ANY, n) for n in range(4000)]]


def trivial_map(f):
    return len(ITEMS), pmap(f, ITEMS)


def uncounted():
    return mock.patch.multiple(Meter, **dict.fromkeys(("wake", "rest", "answered"), lambda *_: None))


def ratio(work, number):
    ways = [contextlib.nullcontext, uncounted]
    taken = {}
    for way in ways[::-1] if number % 2 else ways:
        with way():
            taken[way] = microseconds(work, unchecked)
    return taken[ways[0]] / taken[ways[1]]


def main():
    lines = ["| case | more time | the middle half of the rounds |", "| --- | --- | --- |"]
    with Cluster(listen="127.0.0.1") as cluster:
        cluster.add_workers(2)
        for title, work in (("no-op round trip", round_trips), ("single calls", burst), ("trivial map", trivial_map)):
            low, median, high = statistics.quantiles([ratio(work, number) - 1 for number in range(ROUNDS)])
            lines.append(f"| {title} | {median:+.1%} | {low:+.1%} to {high:+.1%} |")
    print(table := "\n".join(lines))
    page.write_section("counting", table)


if __name__ == "__main__":
    main()
