"""How the driver's costs grow with workers and items. A complete run writes them into docs/performance.md."""

import argparse
import resource
import sys
from statistics import median
from typing import NamedTuple

from benchmarks import page
from benchmarks.network import restart_in_namespace
from benchmarks.processes import Failed, fresh_process, prepare

ROUNDS = 3
HEARTBEAT_SECONDS = 15
TIME_LIMIT = 300


class Figure(NamedTuple):
    name: str
    title: str
    growth: float | None = None
    """At most this many times the smaller size's figure."""
    limit: float | None = None


class Series(NamedTuple):
    title: str
    sizes: tuple[int, int]
    figures: list[Figure]
    has_targets: bool = True
    rounds: int = ROUNDS


_PER_WORKER = [
    Figure("join", "CPU to add a worker (ms)", growth=1.5),
    Figure("leave", "CPU to remove a worker (ms)", growth=1.5),
    Figure("memory", "memory per worker (KiB)", growth=1.5),
    Figure("burst", "CPU per call, 20,000 at once (µs)", growth=1.5),
    Figure("unbatched", "the same, with a message for each (µs)", growth=1.5),
    Figure("lone", "CPU per call, one at a time (µs)", growth=1.5),
    Figure("item", "CPU per map item of 20 ms (µs)", growth=1.5),
    Figure("idle", "CPU while all are idle (% of a core)", limit=2),
    Figure("rate", "calls per second"),
    Figure("join-time", "time until all have joined (s)"),
]
_PER_FLEET = [
    Figure("fleet-join", "the coordinator's CPU to add a worker (ms)", limit=1),
    Figure("fleet-item", "the coordinator's CPU per map item of 0.5 s (µs)", limit=25),
]
_OF_A_MACHINE = [Figure("efficiency", "workers' time in items (%)"), Figure("machine-load", "CPU (% of a core)")]
_LARGEST_FLEET = min(20_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 1000) // 100 * 100
"""Each worker takes a descriptor."""
_PER_ITEM = [
    Figure("stream", "CPU per item (ns)", growth=1.5),
    Figure("stream-memory", "peak memory (MiB)", growth=1.2),
    Figure("stream-rate", "items per second"),
]
_PER_NAMED_MAP = [
    Figure("named-item", "time per item (ns)", growth=1.5),
    Figure("named-script", "the script's peak memory (MB)", limit=300),
    Figure("named-coordinator", "the coordinator's peak memory (MB)", limit=300),
]
_PER_NAME = [Figure("save", "saving a call (ms)", growth=1.5), Figure("load", "reading its result (ms)", growth=1.5)]
SERIES = {
    "real": Series("local workers", (50, 500), _PER_WORKER),
    "items": Series("items through `pimap`", (1_000_000, 10_000_000), _PER_ITEM),
    "runs": Series("earlier runs in a journal", (50, 500), [Figure("run", "one more run (ms)", growth=1.5)]),
    "named": Series("items in a named map", (100_000, 1_000_000), _PER_NAMED_MAP),
    "saved": Series("names in `saved`", (1000, 10_000), _PER_NAME, rounds=1),
    "simulated": Series("simulated workers", (500, 5000), _PER_WORKER, has_targets=False),
    "machine": Series("simulated workers and items of 0.1 s", (1024, 8192), _OF_A_MACHINE, has_targets=False),
    "fleet": Series("simulated workers on 160 hosts", (2000, _LARGEST_FLEET), _PER_FLEET, rounds=1),
}


def medians(kind, sizes, rounds, idle_seconds):
    """The sizes take turns, since a shared machine's speed drifts. Returns the figures of each."""
    runs = [[measure(kind, size, idle_seconds) for size in sizes] for _ in range(rounds)]
    return [{name: median(run[name] for run in same) for name in same[0]} for same in zip(*runs, strict=True)]


def measure(kind, size, idle_seconds):
    print(f"{kind}: {size:,}", file=sys.stderr)
    argv = [sys.executable, "-m", "benchmarks.measure_growth", kind, str(size), str(idle_seconds)]
    with fresh_process(argv, TIME_LIMIT) as process:
        lines = [line.split() for line in process.stdout if line.startswith("figure ")]
    return {name: float(value) for _, name, value in lines}


def series_table(series, sizes, small, large):
    rows = []
    for name, title, growth, limit in [figure for figure in series.figures if figure.name in large]:
        ratio = large[name] / small[name] if small[name] > 0 else None
        row = [title, page.number(small[name]), page.number(large[name]), f"{page.number(ratio)}x" if ratio else ""]
        if series.has_targets and growth:
            row += [f"at most {growth}x", page.verdict(large[name] <= growth * small[name])]
        elif series.has_targets:
            row += [f"under {limit}", page.verdict(large[name] < limit)] if limit else ["", ""]
        rows.append(row)
    header = [f"the driver, with {series.title}", *(f"{size:,}" for size in sizes), "ratio"]
    return page.table(header + ["target", ""] * series.has_targets, rows)


def ceiling(size, figures):
    return page.paragraph(
        f"**The ceiling.** One driver holds {size:,} workers in {figures['memory'] * size / 1024:,.0f} MiB, and with a"
        f" core to itself has CPU for about {page.number(1e6 / figures['burst'])} quick calls a second, or"
        f" {page.number(1e6 / figures['unbatched'])} that each need a message of their own. To keep that many workers"
        f" busy, a call must therefore last {page.number(size * figures['unbatched'] / 1e6)} s or more."
    )


def main():
    restart_in_namespace()
    parser = argparse.ArgumentParser(prog="make growth ARGS=...", description=__doc__)
    parser.add_argument("--only", choices=SERIES, help="run one series, and only print it")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the instruments")
    arguments = parser.parse_args()
    prepare()
    parts = []
    for kind in [arguments.only] if arguments.only else SERIES:
        sizes = [size // 50 for size in SERIES[kind].sizes] if arguments.quick else SERIES[kind].sizes
        try:
            rounds = SERIES[kind].rounds if SERIES[kind].has_targets and not arguments.quick else 1
            small, large = medians(kind, sizes, rounds, 0.2 if arguments.quick else HEARTBEAT_SECONDS)
        except Failed as error:
            raise SystemExit(f"FAILED: {error}") from None
        parts.append(series_table(SERIES[kind], sizes, small, large))
        if kind == "simulated":
            parts.append(ceiling(sizes[1], large))
    text = "\n\n".join([*parts, f"Measured on {page.machine()}."])
    print(f"\n{text}")
    if not (arguments.only or arguments.quick):
        page.write_section("growth", text)


if __name__ == "__main__":
    main()
