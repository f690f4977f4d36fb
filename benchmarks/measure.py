"""One measurement: `python -m benchmarks.measure PEER CASE WORKERS SIZE`. measure.jl is the same for Julia.

The functions that workers run are in `__main__`, as in a user's script. Figures are printed as `figure NAME VALUE`.
"""

import os
import sys
import time

from benchmarks.peers import ADAPTERS, SLURM_ADAPTERS, named_cluster

REPEAT_SECONDS = 0.4
ARRAY_REPEATS = 7
"""A virtual machine's first touch of fresh memory can cost more than the transfer, and each worker has a first."""
DATA = None
DATA_BYTES = {"emcee": 16 << 20, "global": 8 << 20}


def echo(value):
    return value


def sleep(seconds):
    time.sleep(seconds)
    return seconds


def pid_after(seconds):
    time.sleep(seconds)
    return os.getpid()


def spin(seconds):
    """Uses that much of a processor."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


def log_likelihood(point):
    spin(0.005)
    return -0.5 * float(point @ point) + DATA[::512].sum()


def look_up(index):
    return DATA[index]


def report(name, value):
    print("\nfigure", name, value, flush=True)


def median_seconds(action, is_right, least=1):
    """Runs it `least` times, and again until the time is up. Results are checked and dropped off the clock."""
    times, end = [], time.perf_counter() + REPEAT_SECONDS
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - start)
        if not is_right(result):
            raise SystemExit("a result was wrong")
        del result
    return sorted(times)[len(times) // 2]


def worker_pids(peer, count):
    """Returns once every worker has run a call, so that none is still starting."""
    pids = set()
    while len(pids) < count:
        pids.update(peer.calls(pid_after, [0.02] * count))
    return pids


def round_trip(peer, count, size):
    for _ in range(20):
        peer.call(echo, None)
    report("round-trip", 1e6 * median_seconds(lambda: peer.call(echo, None), lambda result: result is None))


def round_trip_with_timeout(peer, count, size):
    call = lambda: peer.call(echo, None, timeout=60)  # noqa: E731
    for _ in range(20):
        call()
    report("round-trip-timeout", 1e6 * median_seconds(call, lambda result: result is None))


def calls(peer, count, size):
    items = list(range(size))
    peer.calls(echo, items[:20])
    report("calls", size / median_seconds(lambda: peer.calls(echo, items), items.__eq__))


def trivial_map(peer, count, size):
    items = list(range(size))
    peer.map(echo, items[:20])
    report("map", size / median_seconds(lambda: peer.map(echo, items), items.__eq__))


def uneven_map(peer, count, size):
    items = [0.001] * (size - size // 20) + [0.1] * (size // 20)
    peer.map(sleep, [0.0] * 20)
    report("uneven", sum(items) / count / median_seconds(lambda: peer.map(sleep, items), items.__eq__))


def sleep_between(cpus, seconds):
    start = time.time()
    time.sleep(seconds)
    return start, time.time()


def packing(peer, count, size):
    import random

    from workers import Needs, pmap

    dice = random.Random(1)
    cpus, seconds = [dice.randint(1, 8) for _ in range(size)], [dice.uniform(0.1, 0.5) for _ in range(size)]
    spans = pmap(sleep_between, cpus, seconds, needs=lambda cpus, _: Needs(cpus=cpus))
    first, last = min(spans)[0], max(spans)[0]
    booked = sum(taken * (min(end, last) - start) for taken, (start, end) in zip(cpus, spans, strict=True))
    report("booked", booked / count / (last - first))
    seconds = [min(dice.lognormvariate(-2, 1), size / 100) for _ in range(2 * size)]
    taken = median_seconds(lambda: pmap(sleep, seconds, needs=lambda time: Needs(time=time)), seconds.__eq__)
    report("longest-first", taken / max(sum(seconds) / count, *seconds))


def array(peer, count, size):
    import resource

    import numpy

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def changed_echo():
        data[0] += 1  # an unchanged array would be sent only once
        return peer.call(echo, data)

    for _ in range(2 * count):  # the workers import numpy
        peer.call(echo, numpy.ones(8))
    if hasattr(peer, "calls"):
        peer.calls(echo, [numpy.ones(8)] * 8 * count)
    data = numpy.arange(size // 8, dtype=float)
    before = peak()
    seconds = median_seconds(changed_echo, lambda back: (back[::-4099] == data[::-4099]).all(), ARRAY_REPEATS)
    report("array", size / seconds / 1e6)
    report("array-memory", (peak() - before) / size)


def short_maps(peer, count, size):
    items = [0.0002] * 32
    maps = lambda: all(peer.map(spin, items) == items for _ in range(size))  # noqa: E731
    report("short-maps", median_seconds(maps, bool))


def sampler(peer, count, size):
    import emcee
    import numpy

    start = numpy.random.default_rng(1).normal(size=(32, 4))
    ensemble = emcee.EnsembleSampler(*start.shape, log_likelihood, pool=peer)
    ensemble.run_mcmc(start, 1)  # the workers import emcee
    report("emcee", median_seconds(lambda: ensemble.run_mcmc(start, size), lambda _: ensemble.iteration >= size))


def large_global(peer, count, size):
    import resource

    if peer.calls(look_up, range(size)) != [0.0] * size:
        raise SystemExit("a result was wrong")
    report("global", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def stored(peer, count, size):
    import itertools
    import tempfile

    from workers import add_workers, pmap

    def seconds(f, items, options):
        """Of a map with the next of these options each time."""
        return median_seconds(lambda: pmap(f, items, **next(options)), items.__eq__, least=3)

    items, slow, fresh = list(range(size)), [0.01] * min(size // 10, 200), map(str, itertools.count())
    with tempfile.TemporaryDirectory() as folder:
        journals = ({"journal": os.path.join(folder, name)} for name in fresh)
        plain, first = seconds(echo, items, itertools.repeat({})), seconds(echo, items, journals)
        report("journal", first / plain)
        report("resume", seconds(echo, items, itertools.repeat({"journal": os.path.join(folder, "0")})) / first)
        report("evidence", seconds(spin, slow, journals) / seconds(spin, slow, itertools.repeat({})))
    with named_cluster():
        add_workers(count)
        worker_pids(peer, count)
        report("named", seconds(echo, items, ({"name": name} for name in fresh)) / plain)


def idle(peer, count, size):
    """Whoever started this process looks at it and its workers, and then closes its input."""
    print("\nidle", *worker_pids(peer, count), flush=True)
    sys.stdin.read()


def script(peer, count, size):
    """Timed from outside."""
    if peer.calls(echo, range(count)) != list(range(count)):
        raise SystemExit("a result was wrong")


def slurm(peer, count, size):
    started = float(os.environ["BENCH_STARTED"])
    report("slurm", time.monotonic() - started)
    peer.call(echo, None)
    report("slurm-result", time.monotonic() - started)


WARM_CASES = {"round-trip": round_trip, "calls": calls, "map": trivial_map, "uneven": uneven_map, "array": array}
WARM_CASES |= {"short-maps": short_maps, "emcee": sampler, "global": large_global, "stored": stored}
WARM_CASES |= {"round-trip-timeout": round_trip_with_timeout, "packing": packing}
CASES = WARM_CASES | {"idle": idle, "script": script, "slurm": slurm}


def main(name, case, count, size):
    if case in DATA_BYTES:  # before the peers fork
        import numpy

        global DATA
        DATA = numpy.full(DATA_BYTES[case] // 8, 0.0)
    peer = (SLURM_ADAPTERS if case == "slurm" else ADAPTERS)[name](count)
    try:
        if case in WARM_CASES and hasattr(peer, "calls"):
            worker_pids(peer, count)
        CASES[case](peer, count, size)
    finally:
        peer.close()


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
