"""What one size costs the driver: `python -m benchmarks.measure_growth SERIES SIZE SECONDS`."""

import contextlib
import functools
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from statistics import median

import psutil

from benchmarks import peers
from benchmarks.measure import report
from benchmarks.processes import percent_of_a_core
from benchmarks.simulated import ANSWER
from managers import ExternalManager
from workers import (
    ANY,
    Cluster,
    add_workers,
    cluster_folder,
    pimap,
    pmap,
    remote_call,
    remote_call_fetch,
    worker_ids,
)

_SIMULATORS = 2
_CALLS, _LONE_CALLS, _NAPS = 20_000, 2000, 4000


def answer():
    return ANSWER


def answer_too():
    return ANSWER


def nap(number):
    time.sleep(0.02)
    return number


def cost(action, count, clock=time.process_time):
    """The driver's CPU seconds, and the seconds that pass, for each of the `count` things that `action` does."""
    used, started = clock(), time.monotonic()
    action()
    return (clock() - used) / count, (time.monotonic() - started) / count


def check(condition):
    if not condition:
        raise SystemExit("a result was wrong, or a worker was lost")


def burst(calls, functions=(answer,)):
    futures = [remote_call(function, ANY) for function in functions * (calls // len(functions))]
    check(all(future.result() == ANSWER for future in futures))


def unbatched_burst(calls):
    """Only a run of one quick function shares a message. So these travel one by one, as slow calls do."""
    burst(calls, (answer, answer_too))


def one_by_one(calls):
    check(all(remote_call_fetch(answer, ANY) == ANSWER for _ in range(calls)))


def add_real(count):
    add_workers(count, connect_timeout=140)  # hundreds of Pythons start on a few cores


def add_simulated(count):
    group = add_workers(manager := ExternalManager())
    argv = [sys.executable, "-m", "benchmarks.simulated", manager.address, str(count // _SIMULATORS)]
    for _ in range(_SIMULATORS):
        with subprocess.Popen(argv, stdin=subprocess.PIPE, text=True).stdin as secret:
            secret.write(manager.cookie)
    group.wait(count)


def many_workers(add, count, idle_seconds):
    with Cluster(listen="127.0.0.1"):  # so that imports are not charged to the workers
        add(2)
    with Cluster(listen="127.0.0.1") as cluster:
        before = psutil.Process().memory_info().rss
        used, passed = cost(lambda: add(count), count)
        report("join", 1e3 * used)
        report("join-time", passed * count)
        report("memory", (psutil.Process().memory_info().rss - before) / count / 1024)
        for future in [remote_call(answer, worker) for worker in worker_ids()]:
            future.result()
        calls, lone_calls = min(_CALLS, 400 * count), min(_LONE_CALLS, 40 * count)  # fewer in a check of the instrument
        used, passed = sorted(cost(lambda: burst(calls), calls) for _ in range(3))[1]
        report("burst", 1e6 * used)
        report("rate", 1 / passed)
        report("unbatched", 1e6 * sorted(cost(lambda: unbatched_burst(calls), calls)[0] for _ in range(3))[1])
        report("lone", 1e6 * cost(lambda: one_by_one(lone_calls), lone_calls)[0])
        if add is add_real:
            pmap(nap, range(2 * count))
            naps = min(_NAPS, 80 * count)
            report("item", 1e6 * cost(lambda: check(pmap(nap, range(naps)) == list(range(naps))), naps)[0])
        report("idle", *percent_of_a_core([[os.getpid()]], idle_seconds))
        check(len(worker_ids()) == count)
        report("leave", 1e3 * cost(cluster.close, count)[0])


def fleet(count):
    """Only the coordinator's thread counts here."""
    with Cluster(listen="127.0.0.1", liveness=600):  # the simulators share the cores, and may be late
        add_simulated(2)
        thread = next(one for one in threading.enumerate() if one.name == "workers-io")
        clock = functools.partial(time.clock_gettime, time.pthread_getcpuclockid(thread.ident))
        report("fleet-join", 1e3 * cost(lambda: add_simulated(count), count, clock)[0])
        items = 3 * count
        mapping = lambda: check(pmap(time.sleep, [0.5] * items, batch_size=1) == [ANSWER] * items)  # noqa: E731
        report("fleet-item", 1e6 * cost(mapping, items, clock)[0])


def machine(count):
    """A map that would take a minute if nothing cost anything."""
    with Cluster(listen="127.0.0.1", liveness=600):
        add_simulated(count)
        items = [0.1] * count * (600 if count > 1000 else 6)  # fewer in a check of the instrument
        used, passed = cost(lambda: check(pmap(time.sleep, items) == [ANSWER] * len(items)), 1)
        report("efficiency", 100 * sum(items) / count / passed)
        report("machine-load", 100 * used / passed)


def many_items(count):
    add_workers(2)
    used, passed = cost(lambda: check(sum(pimap(abs, (-n for n in range(count)))) == count * (count - 1) // 2), count)
    report("stream", 1e9 * used)
    report("stream-rate", 1 / passed)
    report("stream-memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def many_runs(count):
    """Each run adds ten items to the grid's last ten."""
    add_workers(2)
    with tempfile.TemporaryDirectory() as folder:

        def run(number):
            items = range(10 * number, 10 * number + 20)
            return cost(lambda: check(pmap(abs, items, journal=folder) == list(items)), 1)[1]

        report("run", 1e3 * median([run(number) for number in range(count + 5)][-9:]))


@contextlib.contextmanager
def named_cluster():
    with peers.named_cluster() as cluster:
        add_workers(2)
        yield cluster


def peak_megabytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def named_map(count):
    with named_cluster():
        whole = lambda: check(sum(pmap(abs, range(count), name="map")) == count * (count - 1) // 2)  # noqa: E731
        report("named-item", 1e9 * cost(whole, count)[1])
        report("named-script", peak_megabytes(os.getpid()))
        report("named-coordinator", peak_megabytes(cluster_folder.examine("bench")["pid"]))


def many_names(count):
    with named_cluster() as cluster:

        def save(number):
            cluster.saved[str(number)] = remote_call(abs, ANY, number)

        def load(number):
            check(cluster.saved[str(number)].result() == number)

        for name, action in [("save", save), ("load", load)]:
            seconds = [cost(functools.partial(action, number), 1)[1] for number in range(count)]
            report(name, 1e3 * sum(seconds[-500:]) / len(seconds[-500:]))


BY_SIZE = {
    "items": many_items,
    "fleet": fleet,
    "machine": machine,
    "runs": many_runs,
    "named": named_map,
    "saved": many_names,
}

if __name__ == "__main__":
    kind, size = sys.argv[1], int(sys.argv[2])
    if kind in BY_SIZE:
        BY_SIZE[kind](size)
    else:
        many_workers(add_real if kind == "real" else add_simulated, size, float(sys.argv[3]))
